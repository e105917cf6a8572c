//! Fakes of the HTTP protocols that have no server to install, written from their documentation.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::resource::v1::Resource;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};

use super::{Reply, Request, json_lines};

pub(crate) type Shared<T> = Arc<Mutex<T>>;

pub(crate) fn json_reply(status: u16, body: &Value) -> Reply {
    Reply::with(status, "Content-Type: application/json\r\n", &body.to_string())
}

/// Splunk's HTTP Event Collector, whose token is `token`.
#[derive(Default)]
pub(crate) struct Collector {
    pub(crate) events: Vec<Value>,
    /// Whether the token has indexer acknowledgement.
    pub(crate) acknowledges: bool,
    pub(crate) is_indexing_stalled: bool,
    /// Whether the events before a bad one are indexed.
    pub(crate) keeps_the_start: bool,
    /// The token's allowed indexes. With none, any index is accepted.
    pub(crate) indexes: Vec<&'static str>,
    pub(crate) polls: usize,
    /// For each channel, its ids so far and whether each has been read.
    pub(crate) channels: BTreeMap<String, Vec<bool>>,
}

impl Collector {
    pub(crate) fn answer(&mut self, request: &Request) -> Reply {
        let refuse = |status, code: u8| json_reply(status, &json!({ "text": "No", "code": code }));
        if request.headers.get("authorization").is_none_or(|value| value != "Splunk token") {
            return refuse(403, 4);
        }
        let Some(channel) = request.headers.get("x-splunk-request-channel") else { return refuse(400, 10) };
        let ids = self.channels.entry(channel.clone()).or_default();
        if request.path == "/services/collector/ack" {
            if !self.acknowledges {
                return refuse(400, 14);
            }
            if ids.is_empty() {
                return json_reply(200, &json!({ "acks": { "0": false } }));
            }
            assert_eq!(request.headers["cookie"], "server=7");
            self.polls += 1;
            let id = json_lines(request.text())[0]["acks"][0].as_u64().unwrap() as usize;
            let is_indexed = !self.is_indexing_stalled && !std::mem::replace(&mut ids[id], true);
            return json_reply(200, &json!({ "acks": { id.to_string(): is_indexed } }));
        }
        assert_eq!(request.path, "/services/collector/event");
        let mut events = json_lines(request.text());
        let mut named_indexes = events.iter().filter_map(|event| event["index"].as_str());
        if !self.indexes.is_empty() && named_indexes.any(|index| !self.indexes.contains(&index)) {
            return refuse(400, 7);
        }
        let is_bad = |event: &Value| match &event["event"] {
            Value::String(text) => text.trim().is_empty() || text.starts_with("poison"),
            other => other.as_object().is_none_or(|fields| fields.is_empty()),
        };
        if let Some(number) = events.iter().position(is_bad) {
            self.events.extend(events.drain(..if self.keeps_the_start { number } else { 0 }));
            return json_reply(
                400,
                &json!({ "text": "Invalid data format", "code": 6, "invalid-event-number": number }),
            );
        }
        if events.is_empty() {
            return refuse(400, 5);
        }
        self.events.extend(events);
        let mut answer = json!({ "text": "Success", "code": 0 });
        if self.acknowledges {
            answer["ackId"] = ids.len().into();
            ids.push(false);
        }
        Reply::with(200, "Set-Cookie: server=7; Path=/\r\n", &answer.to_string())
    }
}

/// The records of an OTLP request, read with the official types.
pub(crate) fn otlp_logs(request: &Request) -> Vec<(Resource, LogRecord)> {
    assert_eq!(
        (request.path.as_str(), request.headers["content-type"].as_str()),
        ("/v1/logs", "application/x-protobuf")
    );
    let groups = ExportLogsServiceRequest::decode(&request.body[..]).unwrap().resource_logs.into_iter();
    let records = groups.flat_map(|group| {
        let records = group.scope_logs.into_iter().flat_map(|scope| scope.log_records);
        records.map(move |record| (group.resource.clone().unwrap(), record))
    });
    records.collect()
}

/// Cloud Storage's XML API, with the one bucket `bucket`.
#[derive(Default)]
pub(crate) struct Storage {
    pub(crate) objects: BTreeMap<String, Vec<u8>>,
    pub(crate) authorization: Option<String>,
}

impl Storage {
    pub(crate) fn answer(&mut self, request: &Request) -> Reply {
        const HEADERS: &str = "ETag: \"1\"\r\nLast-Modified: Fri, 02 Jan 2099 03:04:05 GMT\r\n";
        self.authorization = request.headers.get("authorization").cloned();
        let path = percent_encoding::percent_decode_str(&request.path).decode_utf8().unwrap();
        let Some(name) = path.strip_prefix("/bucket") else { return Reply::status(404) };
        match (request.method.as_str(), name.strip_prefix('/')) {
            ("PUT", Some(name)) if self.objects.contains_key(name) => Reply::status(412),
            ("PUT", Some(name)) => {
                assert_eq!(request.headers["x-goog-if-generation-match"], "0");
                self.objects.insert(name.into(), request.body.clone());
                Reply::with(200, HEADERS, "")
            }
            (_, Some(name)) => Reply::bytes(200, HEADERS, &self.objects[name]),
            (_, None) => {
                let prefix =
                    name.split(['?', '&']).find_map(|pair| pair.strip_prefix("prefix=")).unwrap_or_default();
                let entry = |(name, bytes): (&String, &Vec<u8>)| {
                    let size = bytes.len();
                    format!(
                        "<Contents><Key>{name}</Key><Size>{size}</Size><LastModified>2099-01-02T03:04:05Z</LastModified></Contents>"
                    )
                };
                let entries: String =
                    self.objects.iter().filter(|(name, _)| name.starts_with(prefix)).map(entry).collect();
                Reply::with(200, "", &format!("<ListBucketResult>{entries}</ListBucketResult>"))
            }
        }
    }

    /// All of its gzipped objects, inflated.
    pub(crate) fn text(&self) -> String {
        let mut text = String::new();
        for (_, bytes) in self.objects.iter().filter(|(name, _)| name.ends_with(".gz")) {
            flate2::read::GzDecoder::new(&bytes[..]).read_to_string(&mut text).unwrap();
        }
        text
    }
}

/// A credentials file whose access token comes from the server at `url`.
pub(crate) fn user_credentials(url: &str) -> String {
    json!({ "type": "authorized_user", "client_id": "c", "client_secret": "s", "refresh_token": "r", "token_uri": url }).to_string()
}

pub(crate) fn access_token(token: &str) -> Reply {
    json_reply(200, &json!({ "access_token": token, "token_type": "Bearer", "expires_in": 3600 }))
}
