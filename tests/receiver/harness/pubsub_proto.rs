//! The fields of `google.pubsub.v1` that the gRPC proxy reads. Google's crate keeps its wire types private.

use std::collections::HashMap;

#[derive(prost::Message)]
pub(super) struct PubsubMessage {
    #[prost(bytes = "bytes", tag = "1")]
    data: bytes::Bytes,
    #[prost(map = "string, string", tag = "2")]
    attributes: HashMap<String, String>,
    #[prost(string, tag = "3")]
    pub(super) message_id: String,
    #[prost(string, tag = "5")]
    ordering_key: String,
}

#[derive(prost::Message)]
pub(super) struct PublishRequest {
    #[prost(message, repeated, tag = "2")]
    pub(super) messages: Vec<PubsubMessage>,
}

impl PublishRequest {
    /// Pub/Sub's documented limits, which the emulator does not enforce. Data that starts with `poison` stands for
    /// a message that the topic's schema rejects.
    pub(super) fn is_valid(&self) -> bool {
        let is_valid_attribute = |(key, value): (&String, &String)| {
            let is_reserved = key.starts_with("goog") && !key.starts_with("googclient_trace");
            !is_reserved && key.len() <= 256 && value.len() <= 1024
        };
        let is_valid_message = |message: &PubsubMessage| {
            message.ordering_key == self.messages[0].ordering_key
                && message.attributes.len() <= 100
                && message.attributes.iter().all(is_valid_attribute)
                && !message.data.starts_with(b"poison")
        };
        self.messages.len() <= 1000 && self.messages.iter().all(is_valid_message)
    }
}

#[derive(prost::Message)]
pub(super) struct PublishResponse {
    #[prost(string, repeated, tag = "1")]
    pub(super) message_ids: Vec<String>,
}

#[derive(prost::Message)]
pub(super) struct StreamingPullRequest {
    #[prost(int64, tag = "7")]
    pub(super) max_outstanding_messages: i64,
}

#[derive(prost::Message)]
pub(super) struct StreamingPullResponse {
    #[prost(message, repeated, tag = "1")]
    pub(super) received_messages: Vec<ReceivedMessage>,
}

#[derive(prost::Message)]
pub(super) struct ReceivedMessage {
    #[prost(string, tag = "1")]
    pub(super) ack_id: String,
    #[prost(message, optional, tag = "2")]
    pub(super) message: Option<PubsubMessage>,
}

#[derive(prost::Message)]
pub(super) struct AcknowledgeRequest {
    #[prost(string, repeated, tag = "2")]
    pub(super) ack_ids: Vec<String>,
}

#[derive(prost::Message)]
pub(super) struct ModifyAckDeadlineRequest {
    #[prost(int32, tag = "3")]
    pub(super) ack_deadline_seconds: i32,
    #[prost(string, repeated, tag = "4")]
    pub(super) ack_ids: Vec<String>,
}
