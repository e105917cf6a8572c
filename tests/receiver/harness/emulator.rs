//! Google's Pub/Sub emulator, started for one test. Short names are in the project `p`.

use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::servers::call;
use super::{Fake, Server, Workspace, free_ports, project_path};

pub(crate) struct Emulator {
    pub(crate) address: String,
    /// Google's Python client, started by the first publish.
    publisher: Mutex<Option<Fake>>,
    _server: Server,
}

impl Emulator {
    /// With no resources.
    pub(crate) async fn start() -> Self {
        #[expect(clippy::disallowed_methods, reason = "a test's own setting")]
        let jar_path = std::env::var("PUBSUB_EMULATOR_JAR")
            .expect("PUBSUB_EMULATOR_JAR is not set: run tests/servers/run, or source tests/servers/install");
        let directory = tempfile::tempdir().unwrap();
        let [port] = free_ports();
        // No other host name resolves, so a push endpoint in a test cannot lead off this machine.
        std::fs::write(directory.path().join("hosts"), "127.0.0.1 localhost\n").unwrap();
        let mut command = Command::new("java");
        command.args(["-Djdk.net.hosts.file=hosts", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]);
        command.args(["-jar", &jar_path, "--host=127.0.0.1", &format!("--port={port}")]);
        let server = Server::start(&mut command, directory, port).await;
        Self { address: server.address.clone(), publisher: Mutex::default(), _server: server }
    }

    /// With the topic `orders`, and its subscription `orders` with these `settings`.
    pub(crate) async fn start_with_subscription(settings: Value) -> Self {
        let emulator = Self::start().await;
        emulator.create_topic("orders");
        emulator.create_subscription("orders", "orders", settings);
        emulator
    }

    /// A workspace whose commands use this emulator and the project `p`.
    pub(crate) async fn create_workspace(&self, config: &str) -> Workspace {
        let workspace = Workspace::new(config).await;
        workspace.with_env("PUBSUB_EMULATOR_HOST", &self.address).with_env("GOOGLE_CLOUD_PROJECT", "p")
    }

    /// Makes a REST call such as `PUT topics/orders`, whose path is below `/v1/projects/p/`. A null `body` is not sent.
    pub(crate) fn try_call(&self, request: &str, body: &Value) -> Result<Value, String> {
        let request_line = request.replacen(' ', " /v1/projects/p/", 1);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, response) = call(&self.address, &request_line, &body).unwrap();
        if status != 200 {
            return Err(format!("{request}: HTTP {status} {}", String::from_utf8_lossy(&response)));
        }
        Ok(serde_json::from_slice(&response).unwrap())
    }

    /// Like [`Self::try_call`], for a call that must succeed.
    pub(crate) fn call(&self, request: &str, body: &Value) -> Value {
        self.try_call(request, body).unwrap_or_else(|error| panic!("{error}"))
    }

    pub(crate) fn create_topic(&self, topic_id: &str) {
        self.call(&format!("PUT topics/{topic_id}"), &json!({}));
    }

    /// `settings` has the other fields of a `Subscription`.
    pub(crate) fn create_subscription(&self, subscription_id: &str, topic_id: &str, mut settings: Value) {
        settings["topic"] = format!("projects/p/topics/{topic_id}").into();
        self.call(&format!("PUT subscriptions/{subscription_id}"), &settings);
    }

    /// A message in the JSON form of the REST API. An empty `ordering_key` is none.
    pub(crate) fn build_message(data: impl AsRef<[u8]>, ordering_key: &str) -> Value {
        json!({ "data": STANDARD.encode(data), "orderingKey": ordering_key })
    }

    /// Publishes with Google's Python client, and returns the message IDs.
    pub(crate) fn publish(&self, topic_id: &str, messages: &[Value]) -> Vec<String> {
        self.publish_repeatedly(topic_id, messages, 1)
    }

    pub(crate) fn publish_repeatedly(
        &self,
        topic_id: &str,
        messages: &[Value],
        repeat_count: usize,
    ) -> Vec<String> {
        let start_publisher = || {
            let mut command = Command::new("python3");
            command.arg(project_path("tests/servers/publisher.py"));
            Fake::start(command.env("PUBSUB_EMULATOR_HOST", &self.address).env("no_grpc_proxy", "127.0.0.1"))
        };
        let topic = format!("projects/p/topics/{topic_id}");
        let request = json!({ "topic": topic, "messages": messages, "repeat_count": repeat_count });
        serde_json::from_value(self.publisher.lock().get_or_insert_with(start_publisher).ask(request))
            .unwrap()
    }

    /// Pulls and acks the messages that are available now. Their `data` is decoded to text.
    pub(crate) fn drain(&self, subscription_id: &str) -> Vec<Value> {
        let pull_request = json!({ "maxMessages": 1000, "returnImmediately": true });
        let mut messages = Vec::new();
        loop {
            let response = self.call(&format!("POST subscriptions/{subscription_id}:pull"), &pull_request);
            let Some(received) = response["receivedMessages"].as_array() else { return messages };
            let ack_ids: Vec<_> = received.iter().map(|received| &received["ackId"]).collect();
            self.call(
                &format!("POST subscriptions/{subscription_id}:acknowledge"),
                &json!({ "ackIds": ack_ids }),
            );
            messages.extend(received.iter().map(|received| {
                let mut message = received["message"].clone();
                let data = STANDARD.decode(message["data"].as_str().unwrap_or_default()).unwrap();
                message["data"] = String::from_utf8_lossy(&data).into();
                message
            }));
        }
    }
}
