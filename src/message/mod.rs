//! The values that every layer shares: a message, its records and rows, and the answers to it.

mod ack;
mod cause;
mod key;
mod nack;
mod record;
mod resource_name;
mod row;
mod time;

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;

pub use ack::Acked;
pub(crate) use ack::Dropped;
pub use cause::Cause;
pub use key::DeliveryKey;
pub(crate) use nack::NACK_RETENTION;
#[doc(hidden)]
pub use nack::{Nack, Reason};
pub use record::{Fault, Payload, Record, Stage};
pub(crate) use resource_name::{InvalidResourceName, ResourceName, is_project, project_segment, short_name};
pub use row::{Cell, ColumnSchema, Kind, Row, TableSchema};
pub(crate) use row::{
    InvalidIdentifier, MAX_NAME_BYTES, METADATA_COLUMNS, check_identifier, non_finite_name,
};
pub(crate) use time::TimeError;
pub use time::UtcTime;

/// The parts of a message that expressions and columns can name.
pub(crate) const FIELDS: [&str; 9] = [
    "data",
    "attributes",
    "message_id",
    "publish_time",
    "receive_time",
    "subscription",
    "topic",
    "ordering_key",
    "delivery_attempt",
];

/// One Pub/Sub message, whichever way it came.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Unique within a topic only. A message that came without one has a new random id.
    pub id: String,
    /// When Pub/Sub accepted it.
    pub publish_time: Option<Timestamp>,
    /// When this instance received it.
    pub receive_time: Timestamp,
    /// The subscription's full name, as the sender claims it.
    pub subscription: Option<String>,
    /// The topic's full name, where it is known.
    pub topic: Option<String>,
    /// A CloudEvent's `source`.
    pub source: Option<String>,
    /// Never empty.
    pub ordering_key: Option<String>,
    /// From 1. Pub/Sub counts only on subscriptions with a dead-letter policy.
    pub delivery_attempt: Option<u32>,
    /// The publisher's attributes.
    pub attributes: BTreeMap<String, String>,
    /// The payload, as published.
    pub data: Bytes,
    /// False if `id` was made here.
    pub(crate) came_with_id: bool,
}

impl Message {
    /// A message received now, with no metadata. Without an id it gets a unique one.
    pub fn new(id: Option<String>, data: impl Into<Bytes>) -> Self {
        let now = Timestamp::now();
        let id = id.filter(|id| !id.is_empty());
        Self {
            came_with_id: id.is_some(),
            id: id.unwrap_or_else(unique_id),
            publish_time: None,
            // Microseconds are the finest that databases keep.
            receive_time: Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now),
            subscription: None,
            topic: None,
            source: None,
            ordering_key: None,
            delivery_attempt: None,
            attributes: BTreeMap::new(),
            data: data.into(),
        }
    }

    /// The message with none of what its publisher wrote.
    pub(crate) fn without_content(&self) -> Self {
        Self {
            id: self.id.clone(),
            subscription: self.subscription.clone(),
            topic: self.topic.clone(),
            source: self.source.clone(),
            ordering_key: None,
            attributes: BTreeMap::new(),
            data: Bytes::new(),
            ..*self
        }
    }

    /// Where the message came from: its subscription, else its CloudEvent source.
    pub(crate) fn origin(&self) -> &str {
        self.subscription.as_deref().or(self.source.as_deref()).unwrap_or_default()
    }

    /// The bytes that all but the payload take, give or take the allocator's share.
    pub(crate) fn metadata_size(&self) -> usize {
        const PER_ATTRIBUTE: usize = 96;
        let names = [&self.subscription, &self.topic, &self.source, &self.ordering_key];
        let attributes = self.attributes.iter().map(|(key, value)| key.len() + value.len() + PER_ATTRIBUTE);
        self.id.len() + names.into_iter().flatten().map(String::len).chain(attributes).sum::<usize>()
    }
}

/// An id that no other instance or run will make.
pub(crate) fn unique_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// The `projects/P/topics/T` that ends a path or a CloudEvent source.
pub(crate) fn topic_at_end(path: &str) -> Option<&str> {
    let mut segments = path.rsplit(['/']);
    let topic = segments.next()?;
    let topics = segments.next()?;
    let project = segments.next()?;
    let projects = segments.next()?;
    let length = "projects//topics/".len() + project.len() + topic.len();
    (projects == "projects" && topics == "topics" && !project.is_empty() && !topic.is_empty())
        .then(|| &path[path.len() - length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_is_found_only_at_the_end_of_a_path() {
        assert_eq!(topic_at_end("//pubsub.googleapis.com/projects/p/topics/t"), Some("projects/p/topics/t"));
        assert_eq!(topic_at_end("projects/p/topics/t"), Some("projects/p/topics/t"));
        for path in ["/push", "/projects/p/topics/t/x", "/projects//topics/t", "/myprojects/p/topics/t"] {
            assert_eq!(topic_at_end(path), None, "{path}");
        }
    }
}
