//! The emulator's subscription `orders`, read through a [`GrpcProxy`].

use serde_json::{Value, json};

use super::{Emulator, GrpcProxy, Workspace};

pub(crate) struct PullSource {
    pub(crate) emulator: Emulator,
    pub(crate) proxy: GrpcProxy,
}

impl PullSource {
    /// `settings` are the subscription's.
    pub(crate) async fn start(settings: Value) -> Self {
        let emulator = Emulator::start_with_subscription(settings).await;
        Self { proxy: GrpcProxy::start(&emulator).await, emulator }
    }

    pub(crate) async fn create_workspace(&self, config: &str) -> Workspace {
        self.emulator.create_workspace(config).await.with_env("PUBSUB_EMULATOR_HOST", &self.proxy.address)
    }

    /// Each message is its ordering key and its data, and gets the attribute `env`. Returns the message IDs.
    pub(crate) fn publish(&self, messages: &[(&str, &str)], repeat_count: usize) -> Vec<String> {
        let build_message = |(ordering_key, data): &(&str, &str)| {
            let mut message = Emulator::build_message(data, ordering_key);
            message["attributes"] = json!({ "env": "prod" });
            message
        };
        let messages: Vec<_> = messages.iter().map(build_message).collect();
        self.emulator.publish_repeatedly("orders", &messages, repeat_count)
    }
}
