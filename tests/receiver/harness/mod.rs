//! Drives the real binary over sockets. Every server here is on loopback, and started by a test.

mod admin_proxy;
mod database;
mod emulator;
mod grpc_proxy;
mod mock;
mod process;
mod pubsub_proto;
mod pull_source;
mod push;
mod servers;
mod vendors;

use std::time::Duration;

pub(crate) use admin_proxy::AdminProxy;
pub(crate) use database::{Database, PgBouncer, Postgres, Sqlite};
pub(crate) use emulator::Emulator;
pub(crate) use grpc_proxy::{GrpcFault, GrpcProxy};
pub(crate) use mock::{Destination, KeyServer, Mock, Reply, Request};
pub(crate) use process::{Receiver, Workspace, project_path};
pub(crate) use pull_source::PullSource;
pub(crate) use push::{ACCOUNT, AUDIENCE, Push, issuer, other_issuer, token};
pub(crate) use servers::*;
pub(crate) use vendors::*;

/// Long enough for a busy machine. A test that passes never waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) const FILE_SINK: &str = "[sinks.out]\ntype = 'file'\npath = 'out.ndjson'\n";
pub(crate) const QUARANTINE: &str = "[sinks.bad]\ntype = 'file'\npath = 'bad.ndjson'\n";

/// A column of each type, named for it.
#[cfg(feature = "arrow")]
pub(crate) const EVERY_TYPE: &str = "[tables.orders]\ncolumns = [\
    { name = 'text', type = 'text' }, { name = 'int', type = 'int' }, { name = 'float', type = 'float' }, \
    { name = 'decimal', type = 'decimal' }, { name = 'bool', type = 'bool' }, { name = 'timestamp', type = 'timestamp' }, \
    { name = 'json', type = 'json' }, { name = 'bytes', type = 'bytes' }]\n";
#[cfg(feature = "arrow")]
pub(crate) const EVERY_VALUE: &str = r#"{"text":"é","int":"-7","float":1.5,"decimal":12.50,"bool":true,
    "timestamp":"2026-01-02T03:04:05.000006Z","json":{"a":[1]},"bytes":"/w=="}"#;
#[cfg(feature = "bigquery")]
pub(crate) const BIGQUERY_MESSAGES: &str = "CREATE TABLE `p.d.messages` (delivery_key STRING, message_id STRING, \
    publish_time TIMESTAMP, receive_time TIMESTAMP, route STRING, subscription STRING, topic STRING, ordering_key STRING, \
    delivery_attempt INT64, attributes JSON, data JSON, data_text STRING, data_bytes BYTES)";

/// A route to the sink `out`, with more keys.
pub(crate) fn route(more: &str) -> String {
    format!("[[routes]]\nname = 'main'\nsinks = ['out']\n{more}\n")
}

/// Waits until the condition holds.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, poll).await.is_ok(), "never happened: {what}");
}

pub(crate) fn json_lines(text: &str) -> Vec<serde_json::Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")))
        .collect()
}

pub(crate) fn ids(records: &[serde_json::Value]) -> Vec<&str> {
    records.iter().map(|record| record["message_id"].as_str().unwrap()).collect()
}
