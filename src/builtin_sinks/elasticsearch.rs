//! `type = "elasticsearch"`: documents for Elasticsearch or OpenSearch, through `_bulk`.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::fmt::strtime;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::support::client::{Client, REPLY_LIMIT, Reply, config, content_type};
use super::support::rows::OnConflict;
use crate::encoding::base64;
use crate::encoding::json::{self, Object, members};
use crate::message::{Cause, DeliveryKey, Payload, Record};
use crate::settings::Secret;
use crate::sink::shape::{Origin, Shape};
use crate::sink::{Encoded, Invalid, Outcome, Probed, Setup, Sink, Written};

/// Every field of [`Item`] must be here: one that is filtered out reads as absent.
const BULK: &str = "/_bulk?filter_path=items.*._id,items.*.status,items.*.result,items.*.failure_store,\
                    items.*.error.type,items.*.error.reason,items.*.error.caused_by.reason";
/// The types of error that are about one document.
const BAD_DOCUMENT: [&str; 10] = [
    "mapper_parsing_exception",
    "mapper_exception",
    "document_parsing_exception",
    "strict_dynamic_mapping_exception",
    "illegal_argument_exception",
    "json_parse_exception",
    "x_content_parse_exception",
    "not_x_content_exception",
    // An ingest pipeline's.
    "script_exception",
    "parse_exception",
];
/// How the reasons begin of the `illegal_argument_exception`s that are about the sink's settings, or a full cluster.
const BAD_SETTING: [&str; 4] = [
    "only write ops with an op_type",
    "no write index",
    "pipeline with id",
    "Validation Failed: 1: this action would add",
];

config! {
    /// Indexes documents in Elasticsearch or OpenSearch.
    struct ElasticsearchConfig {
        /// Such as "https://search.example.com:9200".
        url: Secret,
        /// An index, an alias or a data stream. %Y, %m, %d and the like stand for the publish time, in UTC.
        index: String,
        /// An Elasticsearch API key, in its encoded form.
        api_key: Option<Secret>,
        /// For basic authentication.
        username: Option<String>,
        /// For basic authentication.
        password: Option<Secret>,
        /// An ingest pipeline for the documents.
        pipeline: Option<String>,
        /// What becomes of a message that is there already. A data stream needs "ignore", the default.
        on_conflict: Option<OnConflict>,
        /// Whether to compress requests. Default: true.
        gzip: Option<bool>,
    }
}

pub(super) struct ElasticsearchSink {
    name: String,
    client: Client,
    shape: Shape,
    index: String,
    action: &'static str,
    path: String,
}

/// An action line and its source line.
pub(super) struct Document {
    lines: Vec<u8>,
    key: DeliveryKey,
}

impl Encoded for Document {
    fn size(&self) -> usize {
        self.lines.len()
    }
}

#[derive(Deserialize)]
struct Answer<'a> {
    #[serde(borrow)]
    items: Vec<BTreeMap<&'a str, Item>>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(rename = "_id")]
    id: Option<String>,
    status: u16,
    result: Option<String>,
    failure_store: Option<String>,
    error: Option<Problem>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Problem {
    r#type: String,
    reason: Option<String>,
    caused_by: Option<Box<Problem>>,
}

impl Sink for ElasticsearchSink {
    type Config = ElasticsearchConfig;
    type Item = Document;

    fn new(config: ElasticsearchConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let is_legal = |name: &String| {
            !name.contains(|letter: char| letter.is_uppercase() || "\\/*?\"<>|,#: ".contains(letter))
                && !name.starts_with(['-', '_', '+'])
                && (1..=255).contains(&name.len())
        };
        if !strtime::format(&config.index, Timestamp::UNIX_EPOCH).is_ok_and(|name| is_legal(&name)) {
            let rule = "must be in lower case, with no space and none of \\ / * ? \" < > | , # : as in \"events-%Y.%m\"";
            setup.report(Invalid::new("index", rule));
        }
        let mut client = config.client(config.gzip.unwrap_or(true), setup)?;
        client.cut_path_at("/_bulk");
        match (&config.api_key, &config.username, &config.password) {
            (None, None, None) => {}
            (Some(key), None, None) => {
                let key = setup.secret("api_key", key).unwrap_or_default();
                client.authorize("api_key", &format!("ApiKey {key}"))?;
            }
            (None, Some(username), Some(password)) => {
                let pair = format!("{username}:{}", setup.secret("password", password).unwrap_or_default());
                client.authorize("password", &format!("Basic {}", base64::encode(pair.as_bytes())))?;
            }
            _ => return Err(Invalid::new("username", "give both username and password, or else api_key")),
        }
        let pipeline =
            config.pipeline.map(|name| format!("&pipeline={}", utf8_percent_encode(&name, NON_ALPHANUMERIC)));
        Ok(Self {
            name: setup.name().into(),
            client,
            shape: setup.shape(),
            index: config.index,
            action: if config.on_conflict == Some(OnConflict::Update) { "index" } else { "create" },
            path: format!("{BULK}{}", pipeline.unwrap_or_default()),
        })
    }

    async fn open(&self) -> Result<(), Cause> {
        self.client.open().map(drop)
    }

    fn encode(&self, record: &Record<'_>) -> Result<Document, Cause> {
        let mut has_time = false;
        match (self.shape, record.payload) {
            (Shape::Data, Payload::Json(json)) if json.starts_with('{') => {
                members(json, |key, _| has_time |= key == "@timestamp");
            }
            (Shape::Data, _) => {
                return Err(Cause::new("the payload is not a JSON object, as a document must be"));
            }
            _ => {}
        }
        let mut out = Vec::with_capacity(self.shape.likely_size(record));
        // By the message's time and not the clock's, so that a redelivery meets its own id.
        let time = record.message.publish_time.unwrap_or(record.message.receive_time);
        let _ = write!(out, r#"{{"{}":{{"_id":"{}","_index":"#, self.action, record.key);
        json::append(&mut out, &strtime::format(&self.index, time).map_err(Cause::new)?);
        out.extend(b"}}\n");
        let start = out.len();
        self.shape.append(&mut out, record)?;
        if !has_time {
            out.pop();
            let is_empty = out[start + 1..].trim_ascii().is_empty();
            let mut document = Object::reopen(&mut out, is_empty);
            document.time("@timestamp", Some(Origin::of(record).time));
            document.close();
        }
        out.push(b'\n');
        Ok(Document { lines: out, key: record.key })
    }

    async fn write(&self, batch: Vec<Arc<Document>>) -> Written {
        let body = batch.iter().map(|document| &document.lines[..]).collect::<Vec<_>>().concat();
        // A reason can quote its document twice.
        let limit = REPLY_LIMIT + 2 * body.len() + 2048 * batch.len();
        let reply = self.client.post(&self.path, content_type("application/x-ndjson"), body, limit).await;
        match reply.and_then(|reply| parse_items(&reply, batch.len())) {
            Ok(items) => {
                let dropped_count = items.iter().filter(|item| item.is_dropped()).count();
                let reason = "an ingest pipeline dropped documents, and their messages were acked; \
                              check the drop processors of the sink's pipeline and of the index's pipelines";
                crate::telemetry::count_dropped(&self.name, dropped_count, reason);
                classify_items(&items, batch.iter().map(|document| document.key))
            }
            Err(outcome) => outcome.into(),
        }
    }

    /// A user that may only write is forbidden this, and has still been recognised.
    async fn probe(&self) -> Probed {
        let result = self.client.get("/").await.and_then(|reply| {
            let body: serde_json::Value = serde_json::from_slice(&reply.body).unwrap_or_default();
            match reply.status.as_u16() {
                200 if body["version"].is_object() => Ok(()),
                200 => Err(reply.unreadable()),
                403 if body["error"]["type"] == "security_exception" => Ok(()),
                _ => Err(reply.failure()),
            }
        });
        Probed::of(result, "the cluster answers, and takes the credentials")
    }
}

/// One item for each document, or else the outcome of the whole batch.
fn parse_items(reply: &Reply, document_count: usize) -> Result<Vec<Item>, Outcome> {
    let answer = match reply.status.as_u16() {
        200 => serde_json::from_slice::<Answer<'_>>(&reply.body).ok(),
        413 => return Err(Outcome::Rejected(reply.cause(""))),
        // Documents are judged one by one, and the action lines are this sink's own.
        400 => return Err(Outcome::Blocked(reply.cause("; check the sink's url, index and pipeline"))),
        _ => return Err(reply.failure()),
    };
    let items = answer.and_then(|answer| {
        answer.items.into_iter().map(|by_action| by_action.into_values().next()).collect::<Option<Vec<_>>>()
    });
    items.filter(|items| items.len() == document_count).ok_or_else(|| reply.unreadable())
}

fn classify_items(items: &[Item], keys: impl Iterator<Item = DeliveryKey>) -> Written {
    let outcomes: Vec<_> = items.iter().zip(keys).map(|(item, key)| item.classify(key)).collect();
    if outcomes.iter().all(|outcome| *outcome == Outcome::Stored) {
        let duplicates = items.iter().filter(|item| item.status == 409).count();
        if duplicates == items.len() || items.iter().any(|item| item.is_success() && !item.is_dropped()) {
            return Written::Stored { duplicates };
        }
    }
    let mark_skipped = |(outcome, item): (Outcome, &Item)| match outcome {
        Outcome::Stored if item.status == 409 || item.is_dropped() => Outcome::Skipped,
        other => other,
    };
    Written::Each(outcomes.into_iter().zip(items).map(mark_skipped).collect())
}

impl Item {
    fn is_success(&self) -> bool {
        matches!(self.status, 200 | 201) && self.error.is_none()
    }

    /// A `drop` processor is an instruction of the cluster's operator, like a route's `filter`, so it is acked.
    fn is_dropped(&self) -> bool {
        self.is_success() && self.result.as_deref() == Some("noop")
    }

    fn classify(&self, key: DeliveryKey) -> Outcome {
        if !self.is_success() {
            return self.classify_error(key);
        }
        match self.failure_store.as_deref() {
            None | Some("not_applicable_or_unknown" | "not_enabled") => Outcome::Stored,
            Some("used") => Outcome::Rejected(Cause::new(format!(
                "the document failed the data stream's mapping or ingest pipeline (failure_store: used); \
                 search DATA_STREAM::failures for document.id {key} to get the error"
            ))),
            Some(state) => Outcome::Retry(
                Cause::new(format!("it answered {} with an unexpected failure_store", self.status))
                    .with_detail(state),
            ),
        }
    }

    /// With `failure_store: failed` the document is in neither index, and the error decides as it does without one.
    fn classify_error(&self, key: DeliveryKey) -> Outcome {
        let error = self.error.as_ref();
        let kind = error.map_or("", |error| &error.r#type);
        let reason = error.and_then(|error| error.reason.as_deref()).unwrap_or_default();
        let to_cause =
            |advice: &str| Cause::new(format!("it answered {} {kind}: {reason}{advice}", self.status));
        // These reasons can quote the document.
        let to_detailed_cause = |advice: &str| {
            let inner = error.and_then(|error| error.caused_by.as_ref()?.reason.as_deref());
            Cause::new(format!("it answered {} {kind}{advice}", self.status))
                .with_detail([reason].into_iter().chain(inner).collect::<Vec<_>>().join(": "))
        };
        match self.status {
            409 if kind == "version_conflict_engine_exception"
                && self.failure_store.as_deref() != Some("failed") =>
            {
                let key = key.to_string();
                if self.id.as_ref().map_or_else(|| reason.contains(&key), |id| *id == key) {
                    return Outcome::Stored;
                }
                Outcome::Rejected(to_detailed_cause(
                    " for an _id that is not the delivery key, so the existing document may be another message's; \
                     remove the pipeline's processor that sets _id, or set on_conflict = \"update\"",
                ))
            }
            400 if BAD_SETTING.iter().any(|start| reason.starts_with(start)) => {
                Outcome::Blocked(to_cause("; check the sink's index, pipeline and on_conflict"))
            }
            400 if BAD_DOCUMENT.contains(&kind) => Outcome::Rejected(to_detailed_cause("")),
            _ if kind == "fail_processor_exception" => Outcome::Rejected(to_detailed_cause("")),
            400 if ["index_closed_exception", "validation_exception", "invalid_index_name_exception"]
                .contains(&kind) =>
            {
                Outcome::Blocked(to_cause(""))
            }
            401 | 403 => Outcome::Blocked(to_cause("; let the sink's user create documents in the index")),
            404 => Outcome::Blocked(to_cause("; create the index, or a template for the data stream")),
            429 => Outcome::Retry(to_detailed_cause("").overload()),
            _ => Outcome::Retry(to_detailed_cause("")),
        }
    }
}

#[cfg(test)]
mod tests;
