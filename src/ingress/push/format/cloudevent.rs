//! CloudEvents in binary and structured mode, as Eventarc sends them.

use std::collections::BTreeMap;
use std::fmt;

use actix_web::http::header::{CONTENT_TYPE, HeaderMap, HeaderName};
use bytes::Bytes;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::envelope::{self, scalar};
use super::{MOST_ATTRIBUTES, time, unquoted, without_byte_order_mark};
use crate::encoding::base64;
use crate::encoding::text::without_values;
use crate::message::{Message, Nack, topic_at_end};

const PUBSUB_TYPE: &str = "google.cloud.pubsub.topic.v1.messagePublished";
static SPEC_VERSION: HeaderName = HeaderName::from_static("ce-specversion");
static TYPE: HeaderName = HeaderName::from_static("ce-type");

pub(super) enum Mode {
    Binary,
    Structured,
    Batch,
}

impl Mode {
    /// `None` if the request is not a CloudEvent.
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let media_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let begins = |prefix: &[u8]| {
            media_type.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
        };
        if begins(b"application/cloudevents-batch") {
            Some(Self::Batch)
        } else if begins(b"application/cloudevents") {
            Some(Self::Structured)
        } else {
            (headers.contains_key(&SPEC_VERSION) || headers.contains_key(&TYPE)).then_some(Self::Binary)
        }
    }
}

#[derive(Default)]
struct Event {
    /// By their names as headers: `ce-id` and so on.
    fields: BTreeMap<String, String>,
    data: Bytes,
}

pub(super) fn read(mode: Mode, headers: &HeaderMap, body: Bytes) -> Result<Message, Nack> {
    let event = match mode {
        Mode::Binary => binary(headers, body),
        Mode::Structured => structured(&body),
        Mode::Batch => {
            Err("batches are not supported, since one status cannot answer for many; send each alone".into())
        }
    };
    let bad = |message: String| Nack::bad_request(format!("not a usable CloudEvent: {message}"));
    let Event { fields, data } = event.map_err(bad)?;
    let id = fields.get("ce-id").cloned();
    let source = fields.get("ce-source").cloned();
    let event_time = fields.get("ce-time").map(|text| time("its time", text)).transpose().map_err(bad)?;
    let topic = source.as_deref().and_then(topic_at_end).map(Into::into);
    let message = match fields.get("ce-type").map(String::as_str) {
        None => return Err(bad("it has no type".into())),
        Some(PUBSUB_TYPE) => {
            let mut envelope = envelope::read(&data)?;
            envelope.id = envelope.id.or(id);
            envelope.publish_time = envelope.publish_time.or(event_time);
            envelope.into_message()
        }
        Some(_) => Message { publish_time: event_time, attributes: fields, ..Message::new(id, data) },
    };
    Ok(Message { topic, source, ..message })
}

fn binary(headers: &HeaderMap, data: Bytes) -> Result<Event, String> {
    let mut fields = BTreeMap::new();
    for (name, value) in headers.iter().filter(|(name, _)| name.as_str().starts_with("ce-")) {
        let text = str::from_utf8(value.as_bytes()).ok().map(unquoted);
        let text = text.and_then(|text| percent_encoding::percent_decode_str(text).decode_utf8().ok());
        fields
            .insert(name.to_string(), text.ok_or_else(|| format!("the header {name} is not UTF-8"))?.into());
    }
    // This mode has `datacontenttype` as the Content-Type, which is not percent-encoded.
    if let Some(media_type) = headers.get(CONTENT_TYPE).filter(|value| !value.is_empty()) {
        let media_type =
            str::from_utf8(media_type.as_bytes()).map_err(|_| "the header content-type is not UTF-8")?;
        fields.entry("ce-datacontenttype".into()).or_insert_with(|| media_type.into());
    }
    Ok(Event { fields, data })
}

fn structured(body: &[u8]) -> Result<Event, String> {
    let mut json = serde_json::Deserializer::from_slice(without_byte_order_mark(body));
    let event = json.deserialize_map(Event::default()).and_then(|event| json.end().map(|()| event));
    event.map_err(|error| without_values(&error.to_string()))
}

impl<'de> Visitor<'de> for Event {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        let mut data = None;
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            if name == "data" {
                data = Some(value).filter(|value| value.get() != "null");
                continue;
            }
            match scalar(value, "a field besides data").map_err(de::Error::custom)? {
                Some(text) if name == "data_base64" => {
                    let bytes = base64::decode(text.as_bytes());
                    self.data = bytes.map_err(|_| de::Error::custom("data_base64 is not base64"))?.into();
                }
                Some(text) => drop(self.fields.insert(format!("ce-{}", name.to_lowercase()), text.into())),
                None => {}
            }
            if self.fields.len() > MOST_ATTRIBUTES {
                return Err(de::Error::custom(format_args!("it has more than {MOST_ATTRIBUTES} fields")));
            }
        }
        if let Some(value) = data {
            if !self.data.is_empty() {
                return Err(de::Error::custom("it has both data and data_base64"));
            }
            // A string is the data itself, unless the data is said to be JSON.
            let is_json =
                self.fields.get("ce-datacontenttype").is_none_or(|kind| kind.to_lowercase().contains("json"));
            let text = (!is_json).then(|| serde_json::from_str::<String>(value.get()).ok()).flatten();
            self.data = text.unwrap_or_else(|| value.get().into()).into();
        }
        Ok(self)
    }
}
