//! The sink types that come with pushweir: a file or a directory for each.

#[cfg(feature = "bigquery")]
mod bigquery;
mod elasticsearch;
pub(crate) mod file;
mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod object;
mod otlp;
mod pubsub;
mod splunk;
mod sql;
mod stdout;
mod support;

use crate::sink::Registry;
use elasticsearch::ElasticsearchSink;
use file::FileSink;
use http::HttpSink;
use object::ObjectSink;
use otlp::OtlpSink;
use pubsub::PubsubSink;
use splunk::SplunkSink;
use sql::{PostgresSink, SqliteSink};
use stdout::StdoutSink;

impl Registry {
    /// The types that come with pushweir.
    pub fn builtin() -> Self {
        let registry = Self::empty()
            .with_schema::<ElasticsearchSink>("elasticsearch")
            .with_schema::<FileSink>("file")
            .with_schema::<HttpSink>("http")
            .with_schema::<ObjectSink>("object")
            .with_schema::<OtlpSink>("otlp")
            .with_schema::<PostgresSink>("postgres")
            .with_schema::<PubsubSink>("pubsub")
            .with_schema::<SplunkSink>("splunk")
            .with_schema::<SqliteSink>("sqlite");
        #[cfg(feature = "bigquery")]
        let registry = registry.with_schema::<bigquery::BigquerySink>("bigquery");
        #[cfg(feature = "kafka")]
        let registry = registry.with_schema::<kafka::KafkaSink>("kafka");
        registry.with_schema::<StdoutSink>("stdout")
    }
}
