//! The two databases behind one face, so that one set of tests covers both.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::until;

pub(crate) trait Database {
    /// The keys of a sink that writes here.
    fn keys(&self) -> String;
    /// Each row as text, with `|` between its values.
    async fn try_query(&self, sql: &str) -> Result<Vec<String>, String>;

    async fn query(&self, sql: &str) -> Vec<String> {
        self.try_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    fn sink(&self, more: &str) -> String {
        format!("[sinks.out]\n{}\n{more}\n", self.keys())
    }
}

pub(crate) struct Sqlite(TempDir);

impl Sqlite {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.0.path().join("out.db")
    }
}

impl Database for Sqlite {
    fn keys(&self) -> String {
        format!("type = 'sqlite'\npath = '{}'", self.path().display())
    }

    async fn try_query(&self, sql: &str) -> Result<Vec<String>, String> {
        use rusqlite::fallible_iterator::FallibleIterator;
        use rusqlite::types::Value;
        let text = |value| match value {
            Value::Null => String::new(),
            Value::Integer(number) => number.to_string(),
            Value::Real(number) => number.to_string(),
            Value::Text(text) => text,
            Value::Blob(bytes) => bytes.iter().fold("\\x".into(), |hex, byte| format!("{hex}{byte:02x}")),
        };
        let run = || -> rusqlite::Result<_> {
            let (connection, mut rows) = (rusqlite::Connection::open(self.path())?, Vec::new());
            let mut statements = rusqlite::Batch::new(&connection, sql);
            while let Some(mut statement) = statements.next()? {
                let columns = 0..statement.column_count();
                let row = |row: &rusqlite::Row<'_>| {
                    columns.clone().map(|column| row.get(column).map(text)).collect::<Result<Vec<_>, _>>()
                };
                rows.extend(statement.query_map([], row)?.map(|row| row.unwrap().join("|")));
            }
            Ok(rows)
        };
        run().map_err(|error| error.to_string())
    }
}

/// A server of its own. The user `app` needs the password `secret` over TCP, and none over the socket.
pub(crate) struct Postgres {
    folder: TempDir,
    pub(crate) port: u16,
    server: Child,
}

impl Postgres {
    pub(crate) async fn start() -> Self {
        Self::with_files(&[]).await
    }

    /// Puts the files in its data folder. With `server.key` among them it offers TLS.
    pub(crate) async fn with_files(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let own = |path: &PathBuf| std::os::unix::fs::chown(path, Self::owner(), Self::owner()).unwrap();
        own(&folder.path().into());
        let mut initdb = Self::command("initdb", &folder);
        let flags = [
            "--username=postgres",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        ];
        assert!(initdb.args(flags).status().expect("PostgreSQL is installed").success());
        for (name, text) in files {
            let path = folder.path().join("data").join(name);
            std::fs::write(&path, text).unwrap();
            std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
            own(&path);
        }
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let postgres = Self { server: Self::spawn(&folder, port), folder, port };
        postgres.wait().await;
        postgres.query("CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT ALL ON SCHEMA public TO app").await;
        postgres
    }

    /// It refuses to run as root.
    fn owner() -> Option<u32> {
        rustix::process::geteuid().is_root().then_some(65534)
    }

    fn command(program: &str, folder: &TempDir) -> Command {
        let mut command = Command::new(program);
        command
            .arg("-D")
            .arg(folder.path().join("data"))
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if let Some(id) = Self::owner() {
            command.uid(id).gid(id);
        }
        command
    }

    fn spawn(folder: &TempDir, port: u16) -> Child {
        let (mut command, tls) =
            (Self::command("postgres", folder), folder.path().join("data/server.key").exists());
        command
            .args(["-h", "127.0.0.1", "-p", &port.to_string(), "-c", &format!("ssl={tls}"), "-k"])
            .arg(folder.path())
            .spawn()
            .unwrap()
    }

    async fn wait(&self) {
        until("PostgreSQL answers", async || self.try_query("SELECT 1").await.is_ok()).await;
    }

    /// With no checkpoint and no goodbye, as in a crash.
    pub(crate) fn crash(&mut self) {
        let _ = kill_process(Pid::from_child(&self.server), Signal::QUIT);
        let _ = self.server.wait();
    }

    pub(crate) async fn recover(&mut self) {
        self.server = Self::spawn(&self.folder, self.port);
        self.wait().await;
    }

    pub(crate) fn socket(&self, user: &str) -> String {
        format!("host={} port={} user={user} dbname=postgres", self.folder.path().display(), self.port)
    }
}

impl Database for Postgres {
    /// Over a socket in a folder, as to Cloud SQL.
    fn keys(&self) -> String {
        format!("type = 'postgres'\nurl = '{}'", self.socket("postgres"))
    }

    async fn try_query(&self, sql: &str) -> Result<Vec<String>, String> {
        let (client, connection) = tokio_postgres::connect(&self.socket("postgres"), NoTls)
            .await
            .map_err(|error| error.to_string())?;
        tokio::spawn(connection);
        let rows =
            client.simple_query(sql).await.map_err(|error| format!("{error:?}"))?.into_iter().filter_map(
                |message| {
                    let SimpleQueryMessage::Row(row) = message else { return None };
                    Some(
                        (0..row.len())
                            .map(|column| row.get(column).unwrap_or_default())
                            .collect::<Vec<_>>()
                            .join("|"),
                    )
                },
            );
        Ok(rows.collect())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if self.server.try_wait().is_ok_and(|ended| ended.is_none()) {
            self.crash();
        }
    }
}

/// PgBouncer before a [`Postgres`], with one server connection, which all of its clients share in turn.
pub(crate) struct PgBouncer {
    _directory: TempDir,
    port: u16,
    server: Child,
}

impl PgBouncer {
    pub(crate) async fn start(database: &Postgres, pool_mode: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::chown(&directory, Postgres::owner(), Postgres::owner()).unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        // In session mode, a client keeps its server connection until it disconnects.
        let pool_size = if pool_mode == "session" { 20 } else { 1 };
        let settings = format!(
            "[databases]\npostgres = {}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = {pool_mode}\ndefault_pool_size = {pool_size}\n",
            database.socket("postgres")
        );
        let path = directory.path().join("pgbouncer.ini");
        std::fs::write(&path, settings).unwrap();
        let mut command = Command::new("pgbouncer");
        command.arg(path).stderr(Stdio::null());
        if let Some(id) = Postgres::owner() {
            command.uid(id).gid(id);
        }
        let pooler =
            Self { _directory: directory, port, server: command.spawn().expect("PgBouncer is installed") };
        until("PgBouncer listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        pooler
    }

    /// The keys of a sink that writes through it.
    pub(crate) fn keys(&self) -> String {
        format!("type = 'postgres'\nurl = 'postgres://postgres@127.0.0.1:{}/postgres'", self.port)
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
