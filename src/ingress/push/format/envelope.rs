//! Pub/Sub's wrapped push body, as production, the emulator, other JSON libraries and people write it.
//!
//! The visitors are written out because a derived one would take a list for an object, refuse a body that has
//! both `messageId` and `message_id` as aliases, and copy the data before decoding it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{MOST_ATTRIBUTES, time, without_byte_order_mark};
use crate::encoding::base64;
use crate::encoding::text::without_values;
use crate::message::{Message, Nack};

#[derive(Default)]
pub(super) struct Envelope {
    pub(super) id: Option<String>,
    pub(super) publish_time: Option<Timestamp>,
    ordering_key: Option<String>,
    attributes: BTreeMap<String, String>,
    data: Option<Vec<u8>>,
    subscription: Option<String>,
    delivery_attempt: Option<u32>,
}

impl Envelope {
    pub(super) fn into_message(self) -> Message {
        Message {
            publish_time: self.publish_time,
            subscription: self.subscription,
            ordering_key: self.ordering_key,
            delivery_attempt: self.delivery_attempt,
            attributes: self.attributes,
            ..Message::new(self.id, self.data.unwrap_or_default())
        }
    }
}

pub(super) fn read(body: &[u8]) -> Result<Envelope, Nack> {
    let mut json = serde_json::Deserializer::from_slice(without_byte_order_mark(body));
    let mut envelope = Envelope::default();
    json.deserialize_map(EnvelopeVisitor(&mut envelope)).and_then(|()| json.end()).map(|()| envelope).map_err(
        |error| {
            let message = match error.classify() {
                _ if body.is_empty() => "the body is empty".into(),
                serde_json::error::Category::Data => {
                    format!("not a push envelope: {}", without_values(&error.to_string()))
                }
                _ => format!("the body is not JSON: {error}"),
            };
            Nack::bad_request(message)
                .with_detail("if the subscription unwraps payloads, set format = \"unwrapped\" on its route")
        },
    )
}

struct EnvelopeVisitor<'a>(&'a mut Envelope);

impl<'de> Visitor<'de> for EnvelopeVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with \"message\" in it")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let envelope = self.0;
        let mut has_message = false;
        let mut attempt = None;
        while let Some(key) = map.next_key()? {
            match key {
                Field::Message if std::mem::replace(&mut has_message, true) => {
                    return Err(de::Error::custom("it has two messages"));
                }
                Field::Message => map.next_value_seed(MessageVisitor(envelope))?,
                Field::Subscription => {
                    envelope.subscription = text(&mut map, "subscription")?.map(Cow::into_owned)
                }
                Field::DeliveryAttempt => attempt = text(&mut map, "deliveryAttempt")?,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        if !has_message {
            return Err(de::Error::custom("it has no \"message\""));
        }
        // Some libraries hold every number as a float, and write 2.0.
        let attempt = attempt.map(|text| text.strip_suffix(".0").unwrap_or(&text).parse::<u32>()).transpose();
        let attempt = attempt.map_err(|_| de::Error::custom("deliveryAttempt is not a whole number"))?;
        envelope.delivery_attempt = attempt.filter(|&attempt| attempt > 0);
        Ok(())
    }
}

/// Reads the inner `message`.
struct MessageVisitor<'a>(&'a mut Envelope);

impl<'de> DeserializeSeed<'de> for MessageVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for MessageVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("\"message\" to be an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        let message = self.0;
        while let Some(key) = map.next_key()? {
            match key {
                Field::Data if message.data.is_some() => {
                    return Err(de::Error::custom("message.data is there twice"));
                }
                Field::Data => message.data = map.next_value::<Option<Data>>()?.map(|data| data.0),
                Field::Attributes => message
                    .attributes
                    .append(&mut map.next_value::<Option<Attributes>>()?.unwrap_or_default().0),
                Field::MessageId if message.id.is_none() => {
                    message.id = text(&mut map, "messageId")?.map(Cow::into_owned)
                }
                Field::OrderingKey if message.ordering_key.is_none() => {
                    message.ordering_key = text(&mut map, "orderingKey")?.map(Cow::into_owned);
                }
                Field::PublishTime if message.publish_time.is_none() => {
                    let parsed = text(&mut map, "publishTime")?.map(|text| time("publishTime", &text));
                    message.publish_time = parsed.transpose().map_err(de::Error::custom)?;
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        // Some other JSON with a "message" in it would be acked as an empty record, and so lost.
        if message.data.is_none() && message.attributes.is_empty() && message.id.is_none() {
            return Err(de::Error::custom("\"message\" has neither data nor attributes"));
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Field {
    Message,
    Subscription,
    DeliveryAttempt,
    Data,
    Attributes,
    MessageId,
    PublishTime,
    OrderingKey,
    Other,
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(BytesVisitor("a key", |key: &[u8]| Ok(Field::named(key))))
    }
}

impl Field {
    /// As Pub/Sub spells them.
    const NAMES: [(&[u8], Self); 10] = [
        (b"data", Self::Data),
        (b"message", Self::Message),
        (b"messageId", Self::MessageId),
        (b"message_id", Self::MessageId),
        (b"attributes", Self::Attributes),
        (b"publishTime", Self::PublishTime),
        (b"publish_time", Self::PublishTime),
        (b"subscription", Self::Subscription),
        (b"orderingKey", Self::OrderingKey),
        (b"deliveryAttempt", Self::DeliveryAttempt),
    ];

    /// In camel, snake or Pascal case alike.
    fn named(key: &[u8]) -> Self {
        fn folded(name: &[u8]) -> impl Iterator<Item = u8> {
            name.iter().filter(|&&letter| letter != b'_').map(u8::to_ascii_lowercase)
        }
        let exact = Self::NAMES.iter().find(|(name, _)| *name == key);
        let alike = || Self::NAMES.iter().find(|(name, _)| folded(name).eq(folded(key)));
        exact.or_else(alike).map_or(Self::Other, |&(_, field)| field)
    }
}

struct Data(Vec<u8>);

impl<'de> Deserialize<'de> for Data {
    /// As bytes, which serde_json finds with memchr and does not check for UTF-8.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decode = |text: &[u8]| base64::decode(text).map(Data).map_err(|_| "message.data is not base64");
        deserializer.deserialize_bytes(BytesVisitor("message.data to be a base64 string", decode))
    }
}

struct BytesVisitor<F>(&'static str, F);

impl<T, F: FnOnce(&[u8]) -> Result<T, &'static str>> Visitor<'_> for BytesVisitor<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<T, E> {
        self.1(bytes).map_err(E::custom)
    }
}

#[derive(Default)]
struct Attributes(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Attributes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Attributes::default())
    }
}

impl<'de> Visitor<'de> for Attributes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("message.attributes to be an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self, M::Error> {
        let mut pairs = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            if pairs.len() == MOST_ATTRIBUTES {
                return Err(de::Error::custom(format_args!("it has more than {MOST_ATTRIBUTES} attributes")));
            }
            let value = scalar(map.next_value()?, "an attribute").map_err(de::Error::custom)?;
            pairs.push((key, value.unwrap_or_default().into_owned()));
        }
        // Built at once, since each insert would search the tree.
        Ok(Self(pairs.into_iter().collect()))
    }

    /// PHP and Lua write an empty map as `[]`.
    fn visit_seq<S: de::SeqAccess<'de>>(self, mut items: S) -> Result<Self, S::Error> {
        match items.next_element::<IgnoredAny>()? {
            None => Ok(self),
            Some(_) => Err(de::Error::invalid_type(de::Unexpected::Seq, &self)),
        }
    }
}

/// The next value as text, unless it is null or empty.
fn text<'de, M: MapAccess<'de>>(map: &mut M, field: &str) -> Result<Option<Cow<'de, str>>, M::Error> {
    Ok(scalar(map.next_value()?, field).map_err(de::Error::custom)?.filter(|text| !text.is_empty()))
}

/// A string's text, or a number or boolean exactly as it is written.
pub(super) fn scalar<'de>(value: &'de RawValue, field: &str) -> Result<Option<Cow<'de, str>>, String> {
    let json = value.get();
    match json.as_bytes().first() {
        Some(b'"') if !json.contains('\\') => Ok(Some(Cow::Borrowed(&json[1..json.len() - 1]))),
        Some(b'"') => serde_json::from_str(json).map_err(|_| format!("{field} is not valid Unicode")),
        Some(b'{' | b'[') => Err(format!("{field} is not a string")),
        Some(b'n') => Ok(None),
        _ => Ok(Some(Cow::Borrowed(json))),
    }
}
