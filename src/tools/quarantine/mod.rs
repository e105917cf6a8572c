//! Reads back what was quarantined, and runs it through its route again.
//!
//! A quarantine is never changed. What has been replayed is noted in a journal beside it.

mod journal;
mod lease;
mod replay;
mod sender;
mod store;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;

use crate::encoding::base64;
use crate::encoding::text::without_values;
use crate::message::{DeliveryKey, Fault, Message, Payload, Record};
use crate::sink::shape::Shape;
use crate::transform::table::seal::{Keyring, SealError};
pub(crate) use journal::Journal;
pub(crate) use replay::{Replay, ReplayReport};
pub(crate) use store::Store;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{}", .0.in_full())]
    Unreachable(#[from] crate::message::Cause),
    #[error("{location}: not a quarantined record: {source}")]
    Unreadable { location: String, source: InvalidRecord },
    #[error(transparent)]
    Start(#[from] crate::app::StartError),
    #[error("the replay stopped, and can be run again: {0}")]
    Refused(String),
    #[error("another replay of this quarantine is running; run this one again when it has ended")]
    Locked,
    #[error("interrupted; run it again to go on")]
    Interrupted,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum InvalidRecord {
    #[error("it is not UTF-8")]
    Encoding(#[from] std::str::Utf8Error),
    #[error("{}", without_values(&.0.to_string()))]
    Json(#[from] serde_json::Error),
    #[error("its data_base64 is not base64")]
    Base64,
    #[error("it has no data_base64")]
    NoData,
}

/// One quarantined record.
#[derive(Debug, Clone)]
pub(crate) struct Entry {
    /// Of this record and not of its message, which can be quarantined again after a seek.
    pub(crate) id: DeliveryKey,
    pub(crate) message: Message,
    pub(crate) fault: Fault,
    /// The record as it is stored.
    pub(crate) line: String,
}

/// The record format, of which every release must read every earlier version.
#[derive(Deserialize)]
struct StoredRecord {
    message_id: String,
    publish_time: Option<Timestamp>,
    receive_time: Timestamp,
    subscription: Option<String>,
    topic: Option<String>,
    ordering_key: Option<String>,
    delivery_attempt: Option<u32>,
    #[serde(default)]
    attributes: BTreeMap<String, String>,
    data_base64: Option<String>,
    /// In an encrypted record.
    data_text: Option<String>,
    error: Option<Fault>,
}

impl Entry {
    /// `None` for an ordinary record: a sink can be both a quarantine and one of a route's sinks.
    pub(crate) fn parse(line: &str) -> Result<Option<Self>, InvalidRecord> {
        let stored: StoredRecord = serde_json::from_str(line)?;
        let Some(fault) = stored.error else { return Ok(None) };
        let data = match (stored.data_base64, stored.data_text) {
            (Some(data), _) => base64::decode(data.as_bytes()).map_err(|_| InvalidRecord::Base64)?,
            (None, Some(token)) if fault.encrypted => token.into(),
            _ => return Err(InvalidRecord::NoData),
        };
        let message = Message {
            publish_time: stored.publish_time,
            receive_time: stored.receive_time,
            subscription: stored.subscription,
            topic: stored.topic,
            ordering_key: stored.ordering_key,
            delivery_attempt: stored.delivery_attempt,
            attributes: stored.attributes,
            ..Message::new(Some(stored.message_id), data)
        };
        let identity =
            format!("{} {} {} {}", fault.route, fault.delivery_key, message.receive_time, message.id);
        Ok(Some(Self { id: DeliveryKey::digest(&[identity.as_bytes()]), message, fault, line: line.into() }))
    }

    /// All that can be told without a key.
    pub(crate) fn reason(&self) -> &str {
        if self.fault.encrypted { &self.fault.summary } else { &self.fault.reason }
    }

    /// Makes an encrypted record the one that it would have been without personal columns.
    pub(crate) fn decrypt(&mut self, keyring: &Keyring) -> Result<(), SealError> {
        if self.fault.encrypted {
            keyring.open_record(&mut self.message, &mut self.fault)?;
            let record =
                Record::new(&self.fault.route, self.id, &self.message, Payload::Bytes(&self.message.data));
            let json = Shape::Record.json(&Record { fault: Some(&self.fault), ..record }).unwrap_or_default();
            self.line = String::from_utf8_lossy(&json).into();
        }
        Ok(())
    }
}

/// Which records a command is about.
#[derive(Debug, Default)]
pub(crate) struct Selection {
    pub(crate) route: Option<String>,
    /// Part of the reason, in any letter case.
    pub(crate) reason: Option<String>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
}

impl Selection {
    pub(crate) fn matches(&self, entry: &Entry) -> bool {
        let time = entry.message.receive_time;
        self.route.as_ref().is_none_or(|route| crate::pipeline::glob(route, &entry.fault.route))
            && self
                .reason
                .as_ref()
                .is_none_or(|part| entry.reason().to_lowercase().contains(&part.to_lowercase()))
            && self.since.is_none_or(|since| time >= since)
            && self.until.is_none_or(|until| time < until)
    }
}
