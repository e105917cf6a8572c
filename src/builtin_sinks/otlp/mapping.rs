//! A record as an OpenTelemetry log record. A Cloud Logging entry is mapped as the appendix of OpenTelemetry's log
//! data model says, and a field that is not as expected is kept as an attribute.

use std::collections::BTreeMap;

use jiff::Timestamp;
use opentelemetry::trace::{SpanId, TraceId};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue, KeyValueList};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use opentelemetry_proto::tonic::resource::v1::Resource;

use crate::encoding::json::members;
use crate::message::{Cause, Cell, Kind, Payload, Record, short_name};
use crate::sink::shape::{Origin, Shape};
use crate::transform::table;

/// Protobuf's readers stop at 100 levels, and each level of JSON takes three. What is deeper stays JSON text.
const DEEPEST: usize = 24;
const EVENT_TIME_ATTRIBUTE: &str = "pubsub.event_time";
/// For an entry's label whose name is that of another attribute.
const LABEL_PREFIX: &str = "gcp.labels.";

pub(super) struct Mapping {
    /// If one is set, it is the body of every record.
    pub(super) shape: Option<Shape>,
    pub(super) resource: BTreeMap<String, String>,
}

pub(super) struct MappedLog {
    pub(super) resource: Resource,
    pub(super) log: LogRecord,
    pub(super) event_time: Timestamp,
}

impl Mapping {
    pub(super) fn map(&self, record: &Record<'_>) -> Result<MappedLog, Cause> {
        let origin = Origin::of(record);
        let mut resource = Vec::new();
        let mut log = LogRecord {
            time_unix_nano: nanoseconds(origin.time),
            observed_time_unix_nano: nanoseconds(record.message.receive_time),
            attributes: metadata(record),
            ..LogRecord::default()
        };
        let shape = if record.fault.is_some() { Some(Shape::Record) } else { self.shape };
        match origin.entry {
            Some(entry) => read_entry(entry, &mut log, &mut resource),
            None => continue_trace(record, &mut log),
        }
        let body = match (shape, record.payload) {
            (None, _) if origin.entry.is_some() => None,
            (None | Some(Shape::Data), Payload::Bytes(bytes)) => Some(Value::BytesValue(bytes.into())),
            (None | Some(Shape::Data), Payload::Json(text) | Payload::Text(text)) => {
                Some(Value::StringValue(text.into()))
            }
            (Some(shape), _) => {
                Some(Value::StringValue(String::from_utf8_lossy(&shape.json(record)?).into()))
            }
        };
        log.body = body.map(|body| AnyValue { value: Some(body) }).or(log.body);

        resource.push(text_pair("service.name", record.route));
        resource.retain(|own| !self.resource.contains_key(&own.key));
        resource.extend(self.resource.iter().map(|(key, value)| text_pair(key, value)));
        Ok(MappedLog {
            resource: Resource { attributes: resource, ..Resource::default() },
            log,
            event_time: origin.time,
        })
    }
}

/// Gives the record the time `now`, and keeps `event_time` as an attribute.
pub(super) fn replace_time(log: &mut LogRecord, event_time: Timestamp, now: Timestamp) {
    log.time_unix_nano = nanoseconds(now);
    log.observed_time_unix_nano = log.time_unix_nano;
    for label in log.attributes.iter_mut().filter(|attribute| attribute.key == EVENT_TIME_ATTRIBUTE) {
        label.key.insert_str(0, LABEL_PREFIX);
    }
    log.attributes.push(text_pair(EVENT_TIME_ATTRIBUTE, event_time.to_string()));
}

fn metadata(record: &Record<'_>) -> Vec<KeyValue> {
    let message = record.message;
    let fields = [
        ("messaging.message.id", Some(message.id.as_str())),
        ("messaging.destination.name", message.topic.as_deref().map(short_name)),
        ("messaging.destination.subscription.name", message.subscription.as_deref().map(short_name)),
        ("messaging.gcp_pubsub.message.ordering_key", message.ordering_key.as_deref()),
    ];
    let fields = fields.into_iter().filter_map(|(key, value)| Some(text_pair(key, value?)));
    let attributes =
        message.attributes.iter().map(|(key, value)| text_pair(["pubsub.attributes.", key].concat(), value));
    fields.chain([text_pair("log.record.uid", record.key.to_string())]).chain(attributes).collect()
}

fn continue_trace(record: &Record<'_>, log: &mut LogRecord) {
    if let Some(span) = crate::telemetry::publisher_span(record.message) {
        (log.trace_id, log.span_id) = (span.trace_id().to_bytes().into(), span.span_id().to_bytes().into());
        log.flags = span.trace_flags().to_u8().into();
    }
}

fn read_entry(entry: &str, log: &mut LogRecord, resource: &mut Vec<KeyValue>) {
    let mut labels = Vec::new();
    members(entry, |key, json| {
        let text = || serde_json::from_str::<String>(json).ok();
        let last_part =
            |length| text().map(|text| short_name(&text).to_owned()).filter(|id| id.len() == length);
        let mapped = match key {
            "timestamp" => text().and_then(|time| time.parse::<Timestamp>().ok()).map(drop),
            "jsonPayload" | "protoPayload" | "textPayload" if log.body.is_none() => {
                log.body = Some(value(json, 0));
                Some(())
            }
            "severity" => {
                text().map(|name| (log.severity_number, log.severity_text) = (severity(&name).into(), name))
            }
            "trace" => last_part(32)
                .and_then(|id| TraceId::from_hex(&id).ok())
                .map(|id| log.trace_id = id.to_bytes().into()),
            "spanId" => last_part(16)
                .and_then(|id| SpanId::from_hex(&id).ok())
                .map(|id| log.span_id = id.to_bytes().into()),
            "traceSampled" => json.parse::<bool>().ok().map(|is_sampled| log.flags = is_sampled.into()),
            "labels" if json.starts_with('{') => {
                labels = pairs(json, 0);
                Some(())
            }
            "resource" if json.starts_with('{') => {
                read_resource(json, resource);
                Some(())
            }
            _ => None,
        };
        if mapped.is_none() {
            log.attributes.push(pair(gcp_name(key), value(json, 0)));
        }
    });
    // Keys must be unique, and a label must not pass for the entry's own field.
    let taken: std::collections::HashSet<_> = log.attributes.iter().map(|own| own.key.clone()).collect();
    labels
        .iter_mut()
        .filter(|label| taken.contains(&label.key))
        .for_each(|label| label.key.insert_str(0, LABEL_PREFIX));
    log.attributes.extend(labels);
}

fn read_resource(json: &str, resource: &mut Vec<KeyValue>) {
    resource.push(text_pair("cloud.provider", "gcp"));
    members(json, |key, json| match key {
        "labels" if json.starts_with('{') => {
            members(json, |key, json| resource.push(pair(gcp_name(key), value(json, 0))));
        }
        _ => resource.push(pair(gcp_name(&format!("resource_{key}")), value(json, 0))),
    });
}

/// `httpRequest` becomes `gcp.http_request`.
fn gcp_name(key: &str) -> String {
    key.chars().fold("gcp.".into(), |mut name: String, letter| {
        name.extend(letter.is_ascii_uppercase().then_some('_'));
        name.push(letter.to_ascii_lowercase());
        name
    })
}

/// Cloud Logging's levels are syslog's.
fn severity(name: &str) -> SeverityNumber {
    match name.to_ascii_uppercase().as_str() {
        "DEBUG" => SeverityNumber::Debug,
        "INFO" => SeverityNumber::Info,
        "NOTICE" => SeverityNumber::Info2,
        "WARNING" => SeverityNumber::Warn,
        "ERROR" => SeverityNumber::Error,
        "CRITICAL" => SeverityNumber::Error2,
        "ALERT" => SeverityNumber::Error3,
        "EMERGENCY" => SeverityNumber::Fatal,
        _ => SeverityNumber::Unspecified,
    }
}

/// What no OTLP type holds exactly, such as a number of thirty digits, stays as its JSON text.
fn value(json: &str, depth: usize) -> AnyValue {
    let as_kind = |kind: Kind| kind.convert(table::Value::Json(json), None);
    let cell = match json.as_bytes().first() {
        Some(b'{') if depth < DEEPEST => {
            return AnyValue {
                value: Some(Value::KvlistValue(KeyValueList { values: pairs(json, depth + 1) })),
            };
        }
        Some(b'[') if depth < DEEPEST => {
            let mut values = Vec::new();
            members(json, |_, json| values.push(value(json, depth + 1)));
            return AnyValue { value: Some(Value::ArrayValue(ArrayValue { values })) };
        }
        Some(b't' | b'f') => as_kind(Kind::Bool),
        Some(b'-' | b'0'..=b'9') => json.parse().map(Cell::Int).or_else(|_| as_kind(Kind::Float)),
        _ => as_kind(Kind::Text),
    };
    let value = match cell {
        Ok(Cell::Null) => None,
        Ok(Cell::Bool(flag)) => Some(Value::BoolValue(flag)),
        Ok(Cell::Int(number)) => Some(Value::IntValue(number)),
        Ok(Cell::Float(number)) => Some(Value::DoubleValue(number)),
        Ok(Cell::Text(text)) => Some(Value::StringValue(text)),
        _ => Some(Value::StringValue(json.into())),
    };
    AnyValue { value }
}

fn pairs(object: &str, depth: usize) -> Vec<KeyValue> {
    let mut pairs = Vec::new();
    members(object, |key, json| pairs.push(pair(key, value(json, depth))));
    pairs
}

fn pair(key: impl Into<String>, value: AnyValue) -> KeyValue {
    KeyValue { key: key.into(), value: Some(value), ..KeyValue::default() }
}

fn text_pair(key: impl Into<String>, text: impl Into<String>) -> KeyValue {
    pair(key, AnyValue { value: Some(Value::StringValue(text.into())) })
}

/// 0 is OTLP's "unknown".
fn nanoseconds(time: Timestamp) -> u64 {
    time.as_nanosecond().try_into().unwrap_or(0)
}
