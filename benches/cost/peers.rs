//! The two baselines, written for this comparison. They run as this same program, in the receiver's folder.
//!
//! `floor` is bare actix-web: it reads the body and answers 204. `plain` does the job as one would first write it:
//! it verifies every token, parses into owned values, and acks from a buffer that is flushed every 100 ms.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Mutex;
use std::time::Duration;

use actix_web::{App, HttpRequest, HttpResponse, HttpServer, web};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

use crate::harness::{ACCOUNT, AUDIENCE, Receiver, Workspace, issuer};

pub(crate) async fn start(mut workspace: Workspace, name: &str) -> Receiver {
    workspace.write("keys.json", issuer().key_set().to_string());
    workspace.program = std::env::current_exe().unwrap();
    let command = workspace.command(&format!("peer {name}"));
    workspace.start(command).await
}

pub(crate) fn serve(name: &str) {
    let plain: &'static Plain = Box::leak(Box::new(Plain::new()));
    let is_floor = name == "floor";
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_millis(100));
            plain.out.lock().unwrap().flush().unwrap();
        }
    });
    let push = move |request: HttpRequest, body: web::Bytes| async move {
        let is_taken = is_floor || plain.take(&request, &body).is_some();
        if is_taken { HttpResponse::NoContent().finish() } else { HttpResponse::BadRequest().finish() }
    };
    actix_web::rt::System::new().block_on(async {
        let app = move || {
            App::new().app_data(web::PayloadConfig::new(16 << 20)).route("/push", web::post().to(push))
        };
        let server = HttpServer::new(app).workers(1).backlog(4096);
        let server = match PrivateKeyDer::from_pem_file("key.pem") {
            Ok(key) => {
                let chain = vec![CertificateDer::from_pem_file("cert.pem").unwrap()];
                let tls = rustls::ServerConfig::builder_with_provider(
                    rustls::crypto::aws_lc_rs::default_provider().into(),
                )
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(chain, key);
                server.bind_rustls_0_23("127.0.0.1:0", tls.unwrap())
            }
            Err(_) => server.bind("127.0.0.1:0"),
        };
        let server = server.unwrap();
        eprintln!("listening on {}\"", server.addrs()[0]);
        server.run().await.unwrap();
    });
}

struct Plain {
    keys: BTreeMap<String, DecodingKey>,
    validation: Validation,
    out: Mutex<BufWriter<File>>,
}

#[derive(Deserialize)]
struct Sender {
    email: String,
    email_verified: bool,
}

#[derive(Deserialize, Serialize)]
struct Envelope<Data> {
    message: Message<Data>,
    subscription: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Message<Data> {
    message_id: String,
    publish_time: String,
    attributes: BTreeMap<String, String>,
    data: Data,
}

impl Plain {
    fn new() -> Self {
        let set: JwkSet = serde_json::from_slice(&fs::read("keys.json").unwrap()).unwrap();
        let keys = set
            .keys
            .iter()
            .map(|key| (key.common.key_id.clone().unwrap(), DecodingKey::from_jwk(key).unwrap()));
        let mut validation = Validation::new(Algorithm::RS256);
        validation.set_audience(&[AUDIENCE]);
        validation.set_issuer(&["https://accounts.google.com"]);
        validation.set_required_spec_claims(&["exp", "aud", "iss"]);
        let out = File::options().append(true).create(true).open("out.ndjson").unwrap();
        let out = BufWriter::with_capacity(64 << 10, out);
        Self { keys: keys.collect(), validation, out: out.into() }
    }

    fn take(&self, request: &HttpRequest, body: &[u8]) -> Option<()> {
        let token = request.headers().get("authorization")?.to_str().ok()?.strip_prefix("Bearer ")?;
        let key = self.keys.get(&jsonwebtoken::decode_header(token).ok()?.kid?)?;
        let sender = jsonwebtoken::decode::<Sender>(token, key, &self.validation).ok()?.claims;
        (sender.email_verified && sender.email == ACCOUNT).then_some(())?;
        let Envelope::<String> { message, subscription } = serde_json::from_slice(body).ok()?;
        let Message { message_id, publish_time, attributes, data } = message;
        let data: serde_json::Value = serde_json::from_slice(&STANDARD.decode(data).ok()?).ok()?;
        let mut line = serde_json::to_vec(&Envelope {
            message: Message { message_id, publish_time, attributes, data },
            subscription,
        })
        .ok()?;
        line.push(b'\n');
        self.out.lock().unwrap().write_all(&line).ok()
    }
}
