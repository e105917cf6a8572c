//! A record as the bytes that a sink sends.

mod origin;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::encoding::base64;
use crate::encoding::json::{self, Object};
use crate::message::{Cause, Message, Payload, Record};
pub use origin::Origin;

/// What a sink is sent for each message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Shape {
    /// The payload with its metadata.
    #[default]
    Record,
    /// The payload alone.
    Data,
    /// The message as Pub/Sub pushes it.
    Envelope,
    /// The record of Splunk DSP's Pub/Sub source.
    Dsp,
}

impl Shape {
    /// The record as one line, with its newline.
    pub fn line(self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        let mut line = match (self, record.payload) {
            (Self::Data, Payload::Text(text)) => text_line(text)?,
            _ => self.json(record)?,
        };
        line.push(b'\n');
        Ok(line)
    }

    /// The record as one JSON value, with no line break in it.
    pub fn json(self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        let mut out = Vec::with_capacity(self.likely_size(record));
        self.append(&mut out, record).map(|()| out)
    }

    /// Appends what [`Self::json`] gives. A quarantined record always has the one shape that keeps its reason.
    pub(crate) fn append(self, out: &mut Vec<u8>, record: &Record<'_>) -> Result<(), Cause> {
        match (if record.fault.is_some() { Self::Record } else { self }, record.payload) {
            (Self::Record, _) => write_record(out, record),
            (Self::Envelope, _) => write_envelope(out, record.message, record.body),
            (Self::Dsp, _) => write_dsp(out, record),
            (Self::Data, Payload::Json(json)) => json::append_on_one_line(out, json),
            (Self::Data, Payload::Text(text)) => json::append(out, text),
            (Self::Data, Payload::Bytes(_)) => {
                return Err(Cause::new("the payload is binary, which shape \"data\" cannot write as text"));
            }
        }
        Ok(())
    }

    /// The record as a whole request or message body, and its media type.
    pub fn body(self, record: &Record<'_>) -> Result<(Vec<u8>, &'static str), Cause> {
        Ok(match (self, record.payload) {
            (Self::Data, Payload::Json(json)) => (json.into(), "application/json"),
            (Self::Data, Payload::Text(text)) => (text.into(), "text/plain; charset=utf-8"),
            (Self::Data, Payload::Bytes(bytes)) => (bytes.into(), "application/octet-stream"),
            _ => (self.json(record)?, "application/json"),
        })
    }

    /// Enough to spare a reallocation, which would double a large buffer.
    pub(crate) fn likely_size(self, record: &Record<'_>) -> usize {
        const FIELD_NAMES_AND_TIMES: usize = 320;
        let payload = match (self, record.payload) {
            (Self::Envelope | Self::Dsp, _) => base64::encoded_size(record.body.len()),
            (_, Payload::Bytes(bytes)) => base64::encoded_size(bytes.len()),
            (_, Payload::Json(json)) => json.len(),
            (_, Payload::Text(text)) => text.len() + text.len() / 8,
        };
        let fault = record.fault.map_or(0, |fault| fault.reason.len() + FIELD_NAMES_AND_TIMES);
        payload + fault + record.message.metadata_size() + FIELD_NAMES_AND_TIMES
    }
}

fn text_line(text: &str) -> Result<Vec<u8>, Cause> {
    let text = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text);
    if memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some() {
        return Err(Cause::new("the payload has several lines, which shape \"data\" cannot write as one"));
    }
    let mut line = Vec::with_capacity(text.len() + 1);
    line.extend_from_slice(text.as_bytes());
    Ok(line)
}

fn write_record(out: &mut Vec<u8>, record: &Record<'_>) {
    let message = record.message;
    let mut fields = Object::open(out);
    fields.field("message_id", &message.id);
    fields.time("publish_time", message.publish_time);
    fields.time("receive_time", Some(message.receive_time));
    fields.optional("subscription", &message.subscription);
    fields.optional("topic", &message.topic);
    fields.optional("ordering_key", &message.ordering_key);
    fields.optional("delivery_attempt", &message.delivery_attempt);
    fields.field("attributes", &message.attributes);
    fields.payload(record.payload);
    fields.optional("error", &record.fault);
    fields.close();
}

fn write_dsp(out: &mut Vec<u8>, record: &Record<'_>) {
    let message = record.message;
    let origin = Origin::of(record);
    let mut fields = Object::open(out);
    let nanos = origin.time.as_nanosecond();
    fields.base64("body", record.body);
    fields.field("attributes", &message.attributes);
    fields.field("messageId", &message.id);
    fields.time("publishTime", message.publish_time);
    fields.field("timestamp", &nanos.div_euclid(1_000_000));
    fields.field("nanos", &nanos.rem_euclid(1_000_000_000));
    fields.optional("source", &origin.source);
    fields.field("sourceType", &origin.source_type);
    fields.optional("host", &origin.host);
    fields.close();
}

/// Pub/Sub's wrapped push body, with both spellings of the id and the time as it sends them.
pub(crate) fn write_envelope(out: &mut Vec<u8>, message: &Message, data: &[u8]) {
    let mut envelope = Object::open(out);
    envelope.optional("deliveryAttempt", &message.delivery_attempt);
    let mut fields = Object::open(envelope.key("message"));
    if !message.attributes.is_empty() {
        fields.field("attributes", &message.attributes);
    }
    if !data.is_empty() {
        fields.base64("data", data);
    }
    fields.field("messageId", &message.id);
    fields.field("message_id", &message.id);
    fields.optional("orderingKey", &message.ordering_key);
    fields.time("publishTime", message.publish_time);
    fields.time("publish_time", message.publish_time);
    fields.close();
    envelope.optional("subscription", &message.subscription);
    envelope.close();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::DeliveryKey;

    fn line(shape: Shape, payload: Payload<'_>) -> Result<String, Cause> {
        let mut message = Message::new(Some("1".into()), payload.as_bytes().to_vec());
        message.receive_time = "2026-01-02T03:04:05.702Z".parse().unwrap();
        let record = Record::new("r", DeliveryKey::new("r", &message), &message, payload);
        shape.line(&record).map(|line| String::from_utf8(line).unwrap())
    }

    #[test]
    fn a_record_leaves_out_what_is_unknown_and_keeps_json_as_sent() {
        let line = line(Shape::Record, Payload::Json("{\r\n  \"z\": 1.10,\n  \"a\": \" x\"\n}")).unwrap();
        let expected = r#"{"message_id":"1","receive_time":"2026-01-02T03:04:05.702Z","attributes":{},"data":{"z": 1.10,"a": " x"}}"#;
        assert_eq!(line, format!("{expected}\n"));
    }

    #[test]
    fn data_alone_must_fit_one_line() {
        assert_eq!(line(Shape::Data, Payload::Text("a\r\n")).unwrap(), "a\n");
        assert_eq!(line(Shape::Data, Payload::Json("[1,\n 2]")).unwrap(), "[1,2]\n");
        assert!(line(Shape::Data, Payload::Text("a\nb")).is_err());
        assert!(line(Shape::Data, Payload::Bytes(b"\xFF")).is_err());
    }

    #[test]
    fn an_envelope_holds_the_original_bytes() {
        let expected = r#"{"message":{"data":"aGk=","messageId":"1","message_id":"1"}}"#;
        assert_eq!(line(Shape::Envelope, Payload::Text("hi")).unwrap().trim_end(), expected);
    }
}
