//! Requests as Pub/Sub writes them, made here with none of the receiver's code, and sent over a plain socket.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pushweir::tools::simulator::Issuer;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::PATIENCE;

pub(crate) const AUDIENCE: &str = "https://hooks.example.com/push";
pub(crate) const ACCOUNT: &str = "push@example-project.iam.gserviceaccount.com";

/// The one whose key the key server has.
pub(crate) fn issuer() -> &'static Arc<Issuer> {
    static ISSUER: LazyLock<Arc<Issuer>> = LazyLock::new(|| Arc::new(Issuer::generate().unwrap()));
    &ISSUER
}

pub(crate) fn other_issuer() -> &'static Arc<Issuer> {
    static ISSUER: LazyLock<Arc<Issuer>> = LazyLock::new(|| Arc::new(Issuer::generate().unwrap()));
    &ISSUER
}

/// A token with some claims changed. A null removes its claim.
pub(crate) fn token(issuer: &Issuer, changes: &Value) -> String {
    let mut claims = Issuer::claims(AUDIENCE, ACCOUNT);
    let fields = claims.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    issuer.sign(&claims).unwrap()
}

#[derive(Clone)]
pub(crate) struct Push {
    method: &'static str,
    path: String,
    headers: Vec<(String, String)>,
    envelope: Value,
    body: Option<Vec<u8>>,
}

impl Push {
    /// A signed, wrapped push with a new id.
    pub(crate) fn of(data: impl AsRef<[u8]>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1_000_000);
        static TOKEN: LazyLock<String> = LazyLock::new(|| token(issuer(), &json!({})));
        let time = "2026-01-02T03:04:05.678Z";
        let envelope = json!({ "message": { "data": STANDARD.encode(data), "publishTime": time, "publish_time": time } });
        let push = Self { method: "POST", path: "/push".into(), headers: Vec::new(), envelope, body: None };
        push.id(NEXT_ID.fetch_add(1, Ordering::Relaxed)).subscription("orders").token(&TOKEN)
    }

    pub(crate) fn new() -> Self {
        Self::of(r#"{"n":1}"#)
    }

    pub(crate) fn raw(body: impl Into<Vec<u8>>) -> Self {
        Self { body: Some(body.into()), ..Self::new() }
    }

    pub(crate) fn get(path: &str) -> Self {
        Self { method: "GET", ..Self::raw("").path(path).without("Authorization") }
    }

    pub(crate) fn post(path: &str) -> Self {
        Self { method: "POST", ..Self::get(path) }
    }

    pub(crate) fn id(self, id: impl ToString) -> Self {
        self.field("messageId", id.to_string()).field("message_id", id.to_string())
    }

    pub(crate) fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.envelope["message"][name] = value.into();
        self
    }

    pub(crate) fn subscription(mut self, name: &str) -> Self {
        self.envelope["subscription"] = format!("projects/example-project/subscriptions/{name}").into();
        self
    }

    pub(crate) fn path(self, path: &str) -> Self {
        Self { path: path.into(), ..self }
    }

    pub(crate) fn token(self, token: &str) -> Self {
        self.header("Authorization", &format!("Bearer {token}"))
    }

    pub(crate) fn header(self, name: &str, value: &str) -> Self {
        let mut push = self.without(name);
        push.headers.push((name.into(), value.into()));
        push
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self
    }

    pub(crate) fn body(&self) -> Vec<u8> {
        self.body.clone().unwrap_or_else(|| self.envelope.to_string().into_bytes())
    }

    /// Connects and sends the head, with `framing` as its last header.
    pub(crate) async fn begin(&self, address: &str, framing: &str) -> std::io::Result<TcpStream> {
        let host = ("Host".to_owned(), address.to_owned());
        let host = self.headers.iter().all(|(name, _)| name != "Host").then_some(&host);
        let headers: String =
            self.headers.iter().chain(host).map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!(
            "{} {} HTTP/1.1\r\nConnection: close\r\n{headers}{framing}\r\n\r\n",
            self.method, self.path
        );
        let mut stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        stream.write_all(head.as_bytes()).await?;
        Ok(stream)
    }

    /// The status and the body. The status is 0 if there was no answer.
    pub(crate) async fn send(&self, address: &str) -> (u16, String) {
        let body = self.body();
        let Ok(mut stream) = self.begin(address, &format!("Content-Length: {}", body.len())).await else {
            return (0, String::new());
        };
        // An early refusal can close the socket while the body is still going out.
        let _ = stream.write_all(&body).await;
        Self::answer(&mut stream).await
    }

    pub(crate) async fn answer(stream: &mut TcpStream) -> (u16, String) {
        let mut bytes = Vec::new();
        let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut bytes))
            .await
            .expect("an answer or a close");
        let text = String::from_utf8(bytes).unwrap();
        let status = text.split(' ').nth(1).map_or(0, |status| status.parse().unwrap());
        (status, text.split_once("\r\n\r\n").map_or("", |(_, body)| body).into())
    }
}
