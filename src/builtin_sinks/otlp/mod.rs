//! `type = "otlp"`: OpenTelemetry log records, over HTTP with protobuf.

mod mapping;
mod response;
mod size;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use prost::Message;

use super::support::client::{Client, REPLY_LIMIT, Reply, config, content_type};
use super::support::intake::{self, IntakeLimits};
use crate::message::{Cause, Record};
use crate::settings::{Secret, Size, Span};
use crate::sink::{Encoded, Invalid, Limits, Outcome, Probed, Setup, Sink, Written};
use mapping::{MappedLog, Mapping};

const PATH: &str = "/v1/logs";
/// The `max_event_age` after a server has refused a record's time. Loki accepts one hour behind its stream.
const FALLBACK_MAX_EVENT_AGE: Duration = Duration::from_mins(30);

config! {
    /// Exports OpenTelemetry logs over HTTP.
    struct OtlpConfig {
        /// Such as "http://localhost:4318". "/v1/logs" is added unless it is there.
        url: Secret,
        /// Attributes for every record's resource. Default: "service.name" is the route's name.
        #[serde(default)]
        resource: BTreeMap<String, String>,
        /// Whether a record's time is that of its arrival, for a server that refuses old ones. Default: false.
        #[serde(default)]
        use_receive_time: bool,
        /// An older record is sent with the current time, and its own as "pubsub.event_time". Default: "17h" if the URL is Datadog's; else none.
        max_event_age: Option<Span>,
        /// A larger record is rejected, for a destination that would truncate it. Default: "1 MB" if the URL is Datadog's; else none.
        max_record_size: Option<Size>,
        /// Whether to compress requests. Default: true.
        gzip: Option<bool>,
    }
}

pub(super) struct OtlpSink {
    client: Client,
    mapping: Mapping,
    intake_limits: IntakeLimits,
    use_receive_time: bool,
}

/// A `LogRecord` and its `Resource`, both encoded.
pub(super) struct Log {
    resource: Bytes,
    record: Bytes,
    /// The record's time, unless it has been replaced.
    event_time: Option<Timestamp>,
}

impl Log {
    /// A copy with the time `now`, if the record's own is not within `FALLBACK_MAX_EVENT_AGE` of that.
    fn with_current_time(&self, now: Timestamp) -> Option<Self> {
        let event_time =
            self.event_time.filter(|time| intake::is_out_of_range(*time, now, FALLBACK_MAX_EVENT_AGE))?;
        let mut record = LogRecord::decode(self.record.clone()).ok()?;
        mapping::replace_time(&mut record, event_time, now);
        Some(Self {
            resource: self.resource.clone(),
            record: record.encode_to_vec().into(),
            event_time: None,
        })
    }
}

impl Encoded for Log {
    fn size(&self) -> usize {
        self.resource.len() + self.record.len()
    }
}

/// `ExportLogsServiceRequest`, around parts that are already encoded. On the wire, bytes and messages are alike.
#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = "1")]
    resource_logs: Vec<ResourceLogs>,
}

#[derive(Message)]
struct ResourceLogs {
    #[prost(bytes = "bytes", tag = "1")]
    resource: Bytes,
    #[prost(message, required, tag = "2")]
    scope_logs: ScopeLogs,
}

#[derive(Message)]
struct ScopeLogs {
    #[prost(message, required, tag = "1")]
    scope: InstrumentationScope,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    log_records: Vec<Bytes>,
}

impl Sink for OtlpSink {
    type Config = OtlpConfig;
    type Item = Log;

    fn new(config: OtlpConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let mut client = config.client(config.gzip.unwrap_or(true), setup)?;
        client.cut_path_at(PATH);
        Ok(Self {
            intake_limits: IntakeLimits::new(client.url(), config.max_event_age, config.max_record_size),
            client,
            mapping: Mapping { shape: setup.chosen_shape(), resource: config.resource },
            use_receive_time: config.use_receive_time,
        })
    }

    /// Loki refuses for ever a request that is larger than its burst.
    fn limits(&self) -> Limits {
        Limits { max_bytes: 1 << 20, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        self.client.open().map(drop)
    }

    fn encode(&self, record: &Record<'_>) -> Result<Log, Cause> {
        let MappedLog { resource, mut log, event_time } = self.mapping.map(record)?;
        // Not the message's `receive_time`, which is days old in a replay from the quarantine.
        let now = Timestamp::now();
        let replaces_time = self.use_receive_time || self.intake_limits.is_out_of_range(event_time, now);
        if replaces_time {
            mapping::replace_time(&mut log, event_time, now);
        }
        self.intake_limits.check_size(|| size::estimate_json_size(&resource, &log))?;
        Ok(Log {
            resource: resource.encode_to_vec().into(),
            record: log.encode_to_vec().into(),
            event_time: (!replaces_time).then_some(event_time),
        })
    }

    async fn write(&self, mut batch: Vec<Arc<Log>>) -> Written {
        let mut reply = self.export(&batch).await;
        // A backlog is not a bad message, so it is sent again with a time that the server accepts.
        if reply.as_ref().is_ok_and(response::is_timestamp_error) && replace_old_times(&mut batch) {
            reply = self.export(&batch).await;
        }
        reply.map_or_else(|lost| lost, |reply| response::classify(&reply)).into()
    }

    async fn probe(&self) -> Probed {
        let outcome = self.export(&[]).await.map_or_else(|lost| lost, |reply| response::classify(&reply));
        let url = self.client.url();
        // Loki's base path is /otlp. Nothing in a response identifies a collector.
        let is_backend = intake::is_datadog_intake(url) || url.path().ends_with("/otlp");
        match outcome {
            Outcome::Retry(cause) | Outcome::Blocked(cause) => Probed::Fails(cause),
            _ if is_backend => Probed::Works("it answers an export of no records".into()),
            _ => Probed::Warns(
                "it answers an export of no records. If url is a collector, its default queue drops acked records \
                 on a restart or after max_elapsed_time: set sending_queue.enabled = false on its exporter and \
                 remove the batch processor. If it exports to Datadog, set max_event_age and max_record_size"
                    .into(),
            ),
        }
    }
}

/// Returns whether any record was changed.
fn replace_old_times(batch: &mut [Arc<Log>]) -> bool {
    let now = Timestamp::now();
    let mut is_changed = false;
    for log in batch {
        if let Some(replacement) = log.with_current_time(now) {
            *log = Arc::new(replacement);
            is_changed = true;
        }
    }
    is_changed
}

impl OtlpSink {
    async fn export(&self, batch: &[Arc<Log>]) -> Result<Reply, Outcome> {
        let mut by_resource = BTreeMap::<&Bytes, Vec<Bytes>>::new();
        batch.iter().for_each(|log| by_resource.entry(&log.resource).or_default().push(log.record.clone()));
        let group = |(resource, log_records): (&Bytes, _)| {
            let scope = InstrumentationScope { name: "pushweir".into(), ..Default::default() };
            ResourceLogs { resource: resource.clone(), scope_logs: ScopeLogs { scope, log_records } }
        };
        let body = Request { resource_logs: by_resource.into_iter().map(group).collect() }.encode_to_vec();
        self.client.post(PATH, content_type("application/x-protobuf"), body, REPLY_LIMIT).await
    }
}
