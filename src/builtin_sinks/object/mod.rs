//! `type = "object"`: each batch as new objects in Cloud Storage, S3 or a directory.

mod archive;
mod bucket;
#[cfg(feature = "parquet")]
mod parquet;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use object_store::path::Path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::support::client;
use super::support::rows::OutputTables;
use crate::message::{Cause, DeliveryKey, Record, unique_id};
use crate::settings::Secret;
use crate::sink::shape::Shape;
use crate::sink::{Encoded, Invalid, Limits, Outcome, Probed, Setup, Sink, Written};
use bucket::Bucket;

/// A batch from a backlog can span many partitions.
const PUTS_AT_ONCE: usize = 16;

/// Writes each batch as a new object in Cloud Storage, S3 or a directory.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ObjectConfig {
    /// "gs://BUCKET/PREFIX", "s3://BUCKET/PREFIX" or "file://FOLDER".
    url: String,
    /// Default: "ndjson".
    format: Option<Format>,
    /// Whether to compress: lines with gzip, Parquet with zstd. Default: true.
    compress: Option<bool>,
    /// How objects are sorted into directories by publish time. Default: "hour".
    partition: Option<Partition>,
    /// The directory for whole messages, from routes with no `table` of their own. Default: "messages".
    table: Option<String>,
    /// For another server that speaks the same protocol.
    endpoint: Option<String>,
    /// For gs://, a Google credentials file. Default: Application Default Credentials.
    credentials_file: Option<PathBuf>,
    /// For gs://, a service account to act as.
    impersonate: Option<String>,
    /// For s3://. Default: AWS_REGION, or else "us-east-1".
    region: Option<String>,
    /// For s3://. Default: as the AWS_* variables say, or else the machine's role.
    access_key_id: Option<Secret>,
    /// For s3://.
    secret_access_key: Option<Secret>,
    /// For file://. Says that the directory is on a mounted volume, which Cloud Run requires. Default: false.
    #[serde(default)]
    on_volume: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    /// A line for each record.
    Ndjson,
    /// Typed columns. Needs the `parquet` feature.
    Parquet,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Partition {
    /// `dt=2026-01-02/hour=03`.
    Hour = 3600,
    /// `dt=2026-01-02`.
    Day = 86_400,
}

pub(super) struct ObjectSink {
    bucket: Arc<Bucket>,
    output_tables: Arc<OutputTables>,
    shape: Shape,
    #[cfg(feature = "parquet")]
    is_parquet: bool,
    compress: bool,
    partition: Partition,
}

pub(super) struct Part {
    table_index: usize,
    /// Which hour or day it was published in, counted from 1970.
    period: i64,
    received: Timestamp,
    content: Content,
}

enum Content {
    Line(Vec<u8>),
    #[cfg(feature = "parquet")]
    Row(super::support::rows::Row),
}

impl Encoded for Part {
    fn size(&self) -> usize {
        match &self.content {
            Content::Line(line) => line.len(),
            #[cfg(feature = "parquet")]
            Content::Row(row) => row.size(),
        }
    }
}

impl Part {
    fn line(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Line(line) => Some(line),
            #[cfg(feature = "parquet")]
            Content::Row(_) => None,
        }
    }
}

impl Sink for ObjectSink {
    type Config = ObjectConfig;
    type Item = Part;

    fn new(config: ObjectConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let is_parquet = config.format == Some(Format::Parquet);
        if is_parquet {
            super::support::rows::forbid_shape(setup);
            if !cfg!(feature = "parquet") {
                setup.report(Invalid::new("format", crate::sink::lacks_feature("parquet")));
            }
        }
        let output_tables = Arc::new(OutputTables::new(config.table.as_deref(), setup));
        let bucket = Arc::new(Bucket::new(&config, setup)?);
        setup.archive = Some(Arc::clone(&bucket) as _);
        Ok(Self {
            bucket,
            output_tables,
            shape: setup.shape(),
            #[cfg(feature = "parquet")]
            is_parquet,
            compress: config.compress.unwrap_or(true),
            partition: config.partition.unwrap_or(Partition::Hour),
        })
    }

    /// Each write is paid for, and small objects are slow to query.
    fn limits(&self) -> Limits {
        Limits {
            max_messages: 10_000,
            max_bytes: 16 << 20,
            linger: Duration::from_millis(500),
            ..Limits::default()
        }
    }

    fn encode(&self, record: &Record<'_>) -> Result<Part, Cause> {
        let message = record.message;
        let table_index = self.output_tables.find(record)?;
        let content = match record.fault {
            // A quarantine is always lines, which are what can be read back.
            #[cfg(feature = "parquet")]
            None if self.is_parquet => Content::Row(super::support::arrow::row(&self.output_tables, record)?),
            _ => Content::Line(self.shape.line(record)?),
        };
        let period = message
            .publish_time
            .unwrap_or(message.receive_time)
            .as_second()
            .div_euclid(self.partition as i64);
        Ok(Part { table_index, period, received: message.receive_time, content })
    }

    async fn write(&self, batch: Vec<Arc<Part>>) -> Written {
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        batch.iter().for_each(|part| {
            objects.entry((part.table_index, part.period)).or_default().push(Arc::clone(part))
        });
        let puts: Vec<_> =
            objects.into_iter().map(async |(partition, parts)| (partition, self.put(parts).await)).collect();
        let outcomes: BTreeMap<_, _> = stream::iter(puts).buffer_unordered(PUTS_AT_ONCE).collect().await;
        Written::Each(batch.iter().map(|part| outcomes[&(part.table_index, part.period)].clone()).collect())
    }

    async fn probe(&self) -> Probed {
        self.bucket.probe().await
    }
}

impl ObjectSink {
    async fn put(&self, parts: Vec<Arc<Part>>) -> Outcome {
        let path = |extension| self.path(&parts, extension);
        let lines: Vec<_> = parts.iter().filter_map(|part| part.line()).collect();
        let (path, bytes) = match lines.concat() {
            #[cfg(feature = "parquet")]
            _ if lines.is_empty() => {
                (path("parquet"), parquet::file(&self.output_tables, &parts, self.compress).await)
            }
            lines if self.compress => (path("ndjson.gz"), client::compress(lines).await.map_err(Cause::new)),
            lines => (path("ndjson"), Ok(lines)),
        };
        match bytes {
            Ok(bytes) => self.bucket.create(&path, bytes).await.err().unwrap_or(Outcome::Stored),
            Err(cause) => Outcome::Retry(cause),
        }
    }

    /// New on each try, as [`Bucket::create`] requires. No text of a message is in it.
    fn path(&self, parts: &[Arc<Part>], extension: &str) -> Path {
        let first = &parts[0];
        let start = Timestamp::from_second(first.period * self.partition as i64).unwrap_or(Timestamp::MIN);
        let hour = matches!(self.partition, Partition::Hour).then(|| start.strftime("hour=%H").to_string());
        let name = DeliveryKey::digest(&[unique_id().as_bytes()]);
        let name = format!("{}-{name}.{extension}", first.received.strftime("%Y%m%dT%H%M%S%6fZ"));
        let directories =
            [self.output_tables.0[first.table_index].name.clone(), start.strftime("dt=%Y-%m-%d").to_string()];
        self.bucket.path(directories.into_iter().chain(hour).chain([name]))
    }
}
