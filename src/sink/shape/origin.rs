//! An event's time, source and severity: a Cloud Logging entry's own, or else the message's.

use std::borrow::Cow;

use jiff::Timestamp;

use crate::encoding::json::members;
use crate::message::{Payload, Record, short_name};
use crate::transform::codec::Data;

/// Cloud Logging's sinks set this on every entry.
const LOG_ATTRIBUTE: &str = "logging.googleapis.com/timestamp";

/// Where and when a record's event happened, for any sink that has such fields.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin<'a> {
    /// The entry's time, else the publish time, else the time of arrival.
    pub time: Timestamp,
    /// The entry's `logName`, else the short name of the topic or the subscription.
    pub source: Option<Cow<'a, str>>,
    /// Such as `google:gcp:audit:activity:pubsub.googleapis.com`.
    pub source_type: Cow<'a, str>,
    /// The id of the project, folder or organisation.
    pub host: Option<Cow<'a, str>>,
    /// The entry's, such as `ERROR`.
    pub severity: Option<String>,
    /// The Cloud Logging entry as JSON, if the record is one.
    pub entry: Option<&'a str>,
}

impl<'a> Origin<'a> {
    /// An entry that cannot be read as one is taken for a plain message.
    pub fn of(record: &Record<'a>) -> Self {
        let message = record.message;
        let name = message.topic.as_deref().or(message.subscription.as_deref());
        let plain = Self {
            time: message.publish_time.unwrap_or(message.receive_time),
            source: name.map(|name| short_name(name).into()),
            source_type: "google:gcp:pubsub:message".into(),
            host: name.and_then(|name| name.strip_prefix("projects/")?.split('/').next()).map(Into::into),
            severity: None,
            entry: None,
        };
        let is_entry = record.extract_logs && message.attributes.contains_key(LOG_ATTRIBUTE);
        is_entry.then(|| Self::of_entry(record, plain.time)).flatten().unwrap_or(plain)
    }

    /// Each field is read by itself, so that an odd one costs only what it would have given.
    fn of_entry(record: &Record<'a>, fallback_time: Timestamp) -> Option<Self> {
        let text = |json| serde_json::from_str::<String>(json).ok();
        let mut log_name = None;
        let mut time = None;
        let mut severity = None;
        let mut proto_payload = "";
        let entry = match record.payload {
            Payload::Json(json) => json,
            other => match crate::transform::codec::guess(other.as_bytes()) {
                Data::Json(Cow::Borrowed(json)) => json,
                _ => return None,
            },
        };
        members(entry, |key, value| match key {
            "logName" => log_name = text(value),
            "timestamp" => time = text(value).and_then(|time| time.parse().ok()),
            "severity" => severity = text(value),
            "protoPayload" => proto_payload = value,
            _ => {}
        });
        let log_name = log_name?;
        let (parent, log_id) = log_name.split_once("/logs/")?;
        let log_id = percent_encoding::percent_decode_str(log_id).decode_utf8_lossy();
        let source_type = match log_id.split_once(".googleapis.com/") {
            Some(("cloudaudit", kind)) => {
                let mut service = None;
                members(proto_payload, |key, value| {
                    service = text(value).filter(|_| key == "serviceName").or(service.take())
                });
                format!(
                    "google:gcp:audit:{kind}{}",
                    service.map(|service| format!(":{service}")).unwrap_or_default()
                )
            }
            Some((service, kind)) => format!("google:gcp:{service}:{kind}"),
            None => format!("google:gcp:logging:{log_id}"),
        };
        Some(Self {
            time: time
                .or_else(|| record.message.attributes.get(LOG_ATTRIBUTE)?.parse().ok())
                .unwrap_or(fallback_time),
            host: Some(short_name(parent).to_owned().into()),
            source_type: source_type.into(),
            source: Some(log_name.into()),
            severity,
            entry: Some(entry),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{DeliveryKey, Message};

    fn origin(entry: &str, extract_logs: bool) -> String {
        let message = Message {
            attributes: [(LOG_ATTRIBUTE.into(), "2026-01-01T00:00:02Z".into())].into(),
            publish_time: Some("2026-01-01T00:00:03Z".parse().unwrap()),
            subscription: Some("projects/p/subscriptions/s".into()),
            ..Message::new(None, "")
        };
        let record = Record::new("r", DeliveryKey::new("r", &message), &message, Payload::Text(entry));
        let Origin { time, source_type, host, severity, .. } = Origin::of(&Record { extract_logs, ..record });
        format!("{} {source_type} {} {}", time.as_second() % 60, host.unwrap(), severity.unwrap_or_default())
            .trim()
            .into()
    }

    #[test]
    fn an_entry_gives_its_own_time_and_source_and_an_odd_field_costs_only_itself() {
        let audit = r#"{"logName":"organizations/12/logs/cloudaudit.googleapis.com%2Factivity","severity":"NOTICE",
            "timestamp":"2026-01-01T00:00:01Z","protoPayload":{"serviceName":"iam.googleapis.com","methodName":"x"}}"#;
        for (entry, expected) in [
            (audit, "1 google:gcp:audit:activity:iam.googleapis.com 12 NOTICE"),
            (
                r#"{"logName":"folders/3/logs/cloudaudit.googleapis.com%2Fpolicy","protoPayload":7,"timestamp":{},"severity":4}"#,
                "2 google:gcp:audit:policy 3",
            ),
            (
                r#"{"logName":"projects/x/logs/run.googleapis.com%2Fvarlog%2Fsystem"}"#,
                "2 google:gcp:run:varlog/system x",
            ),
            (r#"{"logName":"projects/x/logs/stderr","\ud800":"\ud800"}"#, "2 google:gcp:logging:stderr x"),
            (r#"{"logName":7}"#, "3 google:gcp:pubsub:message p"),
            ("not JSON", "3 google:gcp:pubsub:message p"),
        ] {
            assert_eq!(origin(entry, true), expected);
        }
        assert_eq!(origin(audit, false), "3 google:gcp:pubsub:message p");
    }
}
