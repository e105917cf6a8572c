//! The identity of a message on a route.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256, digest};

use super::Message;

/// The same for every delivery of one message to one route, on any instance. It prints as 32 hex digits.
///
/// Sinks store it, so the way it is made must never change: see `docs/delivery.md`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeliveryKey(u128);

impl DeliveryKey {
    /// The key of a message on the named route.
    pub fn new(route: &str, message: &Message) -> Self {
        let mut parts = Parts(Vec::with_capacity(256));
        for part in [route, message.origin(), &message.id] {
            parts.push(part.as_bytes());
        }
        match message.publish_time {
            Some(time) => {
                parts.push(b"t");
                parts.push(&time.as_nanosecond().to_be_bytes());
                Self::digest(&[&parts.0])
            }
            // The emulator sends no time, and starts its ids from 1 on every run.
            None => {
                parts.push(b"c");
                parts.push(message.ordering_key.as_deref().unwrap_or_default().as_bytes());
                parts.push(&(message.attributes.len() as u64).to_be_bytes());
                for (key, value) in &message.attributes {
                    parts.push(key.as_bytes());
                    parts.push(value.as_bytes());
                }
                Self::digest(&[&parts.0, &message.data])
            }
        }
    }

    /// The first half of the SHA-256 of the pieces, one after another.
    pub(crate) fn digest(pieces: &[&[u8]]) -> Self {
        let digest = if let [whole] = pieces {
            digest(&SHA256, whole)
        } else {
            let mut context = Context::new(&SHA256);
            pieces.iter().for_each(|piece| context.update(piece));
            context.finish()
        };
        let half = *digest.as_ref().first_chunk().expect("SHA-256 gives 32 bytes");
        Self(u128::from_be_bytes(half))
    }
}

/// Parts with their lengths before them, so that no two lists join to the same bytes.
struct Parts(Vec<u8>);

impl Parts {
    fn push(&mut self, part: &[u8]) {
        self.0.extend_from_slice(&(part.len() as u32).to_be_bytes());
        self.0.extend_from_slice(part);
    }
}

impl fmt::Display for DeliveryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for DeliveryKey {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(subscription: &str, id: &str, data: &'static str) -> Message {
        Message { subscription: Some(subscription.into()), ..Message::new(Some(id.into()), data) }
    }

    #[test]
    fn keys_are_made_as_documented() {
        let mut message = message("projects/p/subscriptions/s", "42", "hi");
        message.attributes.insert("k".into(), "v".into());
        assert_eq!(DeliveryKey::new("orders", &message).to_string(), "ce7eb33a6b4b351b89369021d76caa46");
        message.publish_time = Some("2026-01-02T03:04:05.678Z".parse().unwrap());
        assert_eq!(DeliveryKey::new("orders", &message).to_string(), "721cb1001907b3f690a09f41a5c73077");
    }

    #[test]
    fn parts_cannot_run_into_each_other() {
        assert_ne!(
            DeliveryKey::new("r", &message("ab", "c", "")),
            DeliveryKey::new("r", &message("a", "bc", ""))
        );
    }

    #[test]
    fn content_stands_in_for_a_missing_publish_time() {
        let key = |data| DeliveryKey::new("r", &message("s", "1", data));
        assert_eq!(key("a"), key("a"));
        assert_ne!(key("a"), key("b"));
    }
}
