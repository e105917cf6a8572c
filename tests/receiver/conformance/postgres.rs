use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Fault, Rig, config};
use crate::harness::*;

/// A real server, behind a relay that can lose or spoil its answers.
struct Relayed {
    database: Postgres,
    fault: Arc<Mutex<Fault>>,
}

async fn rig() -> Relayed {
    Relayed { database: Postgres::start().await, fault: Arc::new(Mutex::new(Fault::None)) }
}

async fn relay(client: TcpStream, port: u16, fault: Arc<Mutex<Fault>>) -> std::io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.into_split(), TcpStream::connect(("127.0.0.1", port)).await?.into_split());
    let answers = async {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let count = from_server.read(&mut buffer).await?;
            // The name of a column of the insert's result.
            let is_success = buffer[..count].windows(10).any(|name| name == b"set_config");
            let fault = if is_success { *fault.lock() } else { Fault::None };
            match fault {
                _ if count == 0 => return Ok(()),
                Fault::CutAfterWrite => return Ok(()),
                Fault::Timeout => {}
                Fault::UnreadableSuccess => to_client.write_all(b"?\0\0\0\x08junk").await?,
                _ => to_client.write_all(&buffer[..count]).await?,
            }
        }
    };
    tokio::select! {
        ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
        ended = answers => ended,
    }
}

impl Rig for Relayed {
    async fn start(&mut self) -> Receiver {
        self.database.query("CREATE TABLE messages (data_text text CHECK (data_text NOT LIKE 'poison%')); ALTER TABLE messages OWNER TO app").await;
        let (listener, port, fault) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.database.port, Arc::clone(&self.fault));
        let url = format!("postgres://app:secret@{}/postgres", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, port, Arc::clone(&fault)));
            }
        });
        Receiver::start(&config(&format!("[sinks.out]\ntype = 'postgres'\nurl = '{url}'"))).await
    }

    fn bad_payload(&self, marker: &str) -> String {
        format!("poison {marker}")
    }

    async fn set(&mut self, _: &Receiver, fault: Fault) {
        *self.fault.lock() = fault;
        let role = match fault {
            Fault::BadCredentials => "PASSWORD 'changed'",
            Fault::Overload => "CONNECTION LIMIT 0",
            _ => "PASSWORD 'secret' CONNECTION LIMIT -1",
        };
        self.database.query(&format!("ALTER ROLE app {role}")).await;
        if matches!(fault, Fault::BadCredentials | Fault::Overload) {
            self.database
                .query("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = 'app'")
                .await;
        }
    }

    async fn contents(&mut self, _: &Receiver) -> String {
        self.database.query("SELECT data, data_text FROM messages").await.concat()
    }
}

mod with_servers {
    crate::conformance::conforms!(#[ignore = "needs PostgreSQL: run tests/servers/run"] all super::rig().await);
}
