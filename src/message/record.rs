//! What a sink is given.

use serde::{Deserialize, Serialize};

use super::{DeliveryKey, Message, Row};
use crate::encoding::json::{Object, append_on_one_line};

/// A message with its decoded payload, on its way to a sink.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The message's metadata. On a route with personal columns it has no data, attributes or ordering key.
    pub message: &'a Message,
    /// The data, as the route's codec, transform and table have made it.
    pub payload: Payload<'a>,
    /// The data as bytes: the message's own, unless a transform or a table has made new data.
    pub body: &'a [u8],
    /// The typed row, if the route has a table. `payload` is then the same row as JSON.
    pub row: Option<&'a Row<'a>>,
    /// Whether a Cloud Logging entry is mapped as one.
    pub(crate) extract_logs: bool,
    /// Whether the attributes were HTTP headers, so that an expression's `attributes.eventType` finds `eventtype`.
    pub(crate) has_lowercase_attributes: bool,
    /// The name of the route.
    pub route: &'a str,
    /// The same on every delivery of this message. Use it as the destination's unique key.
    pub key: DeliveryKey,
    /// Why the message was quarantined, if this sink is acting as the route's quarantine.
    pub fault: Option<&'a Fault>,
}

impl<'a> Record<'a> {
    /// A record of a usable message.
    pub fn new(route: &'a str, key: DeliveryKey, message: &'a Message, payload: Payload<'a>) -> Self {
        Self {
            message,
            payload,
            body: &message.data,
            row: None,
            extract_logs: true,
            has_lowercase_attributes: false,
            route,
            key,
            fault: None,
        }
    }
}

/// A decoded payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// Valid JSON, with its numbers and key order as sent. It may span lines.
    Json(&'a str),
    /// Any other UTF-8.
    Text(&'a str),
    /// Anything else.
    Bytes(&'a [u8]),
}

impl<'a> Payload<'a> {
    /// The payload's bytes, whichever kind it is.
    pub fn as_bytes(&self) -> &'a [u8] {
        match *self {
            Self::Json(text) | Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// The `error` of a quarantined record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    /// The route that quarantined the message.
    pub route: String,
    /// The step that failed.
    pub stage: Stage,
    /// What was wrong. It may quote the message.
    pub reason: String,
    /// The start of `reason`, which quotes nothing and is the same for faults of one kind.
    #[serde(default)]
    pub summary: String,
    /// The sinks that lack the message. Empty when no sink has it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sinks: Vec<String>,
    /// The message's delivery key, which a replay keeps.
    #[serde(default)]
    pub delivery_key: String,
    /// Whether the record's data, attributes, ordering key and reason are encrypted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub encrypted: bool,
}

/// The step of a route at which a message turned out to be unusable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// The payload is not what the route's codec reads.
    Codec,
    /// The route's `filter`, or a sink's `when`, failed.
    Filter,
    /// The route's `transform` failed.
    Transform,
    /// The data does not fit the route's table.
    Table,
    /// A sink can never take the record.
    Sink,
}

impl Stage {
    /// The name in a quarantined record.
    pub fn name(self) -> &'static str {
        match self {
            Self::Codec => "codec",
            Self::Filter => "filter",
            Self::Transform => "transform",
            Self::Table => "table",
            Self::Sink => "sink",
        }
    }
}

impl Object<'_> {
    /// As `data`, `data_text` or `data_base64`.
    pub(crate) fn payload(&mut self, payload: Payload<'_>) {
        match payload {
            Payload::Json(json) => append_on_one_line(self.key("data"), json),
            Payload::Text(text) => self.field("data_text", text),
            Payload::Bytes(bytes) => self.base64("data_base64", bytes),
        }
    }
}
