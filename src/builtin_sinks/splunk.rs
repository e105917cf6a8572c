//! `type = "splunk"`: events for Splunk's HTTP Event Collector.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::Url;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::support::client::{Client, REPLY_LIMIT, Reply, config};
use crate::encoding::json::{self, Object};
use crate::message::{Cause, Payload, Record};
use crate::net::backoff::Backoff;
use crate::settings::Secret;
use crate::sink::shape::{Origin, Shape};
use crate::sink::{Invalid, Limits, Outcome, Probed, Setup, Sink, Written};

const COLLECTOR: &str = "/services/collector";
const CHANNEL: HeaderName = HeaderName::from_static("x-splunk-request-channel");
/// An index that no token lists.
const UNLISTED_INDEX: &str = "pushweir_doctor_unlisted";
const POLL_BACKOFF: Backoff = Backoff { min: Duration::from_millis(50), max: Duration::from_secs(1) };

config! {
    /// Sends events to Splunk's HTTP Event Collector.
    struct SplunkConfig {
        /// Such as "https://splunk.example.com:8088".
        url: Secret,
        /// The collector's token.
        token: Secret,
        /// Default: the token's own.
        index: Option<String>,
        /// Default: the topic's name, or a Cloud Logging entry's log.
        source: Option<String>,
        /// Default: "google:gcp:pubsub:message", or that of a Cloud Logging entry's log.
        sourcetype: Option<String>,
        /// Default: the project.
        host: Option<String>,
        /// Whether attributes become indexed fields. Default: true.
        attributes: Option<bool>,
        /// Whether to wait for indexer acknowledgement. Default: if the token has it turned on.
        acknowledge: Option<bool>,
        /// Whether to compress requests. Default: true.
        gzip: Option<bool>,
    }
}

pub(super) struct SplunkSink {
    client: Client,
    shape: Shape,
    config: SplunkConfig,
    /// Those that no write is using.
    channels: Mutex<Vec<Channel>>,
}

/// Serves one write at a time, and is used again only if that left no acknowledgement unread. Ids count up on
/// each server by itself, so behind a balancer a shared channel could confirm one write with another's id.
struct Channel {
    id: HeaderValue,
    /// A balancer's, to reach the same server again.
    cookies: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Answer {
    code: u16,
    #[serde(default)]
    text: String,
    #[serde(rename = "invalid-event-number")]
    culprit: Option<usize>,
    #[serde(rename = "ackId", alias = "ackID")]
    ack_id: Option<u64>,
}

impl Sink for SplunkSink {
    type Config = SplunkConfig;
    type Item = Vec<u8>;

    fn new(config: SplunkConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let token = setup.secret("token", &config.token).unwrap_or_default();
        let mut client = config.client(config.gzip.unwrap_or(true), setup)?;
        client.authorize("token", &format!("Splunk {}", token.trim_start_matches("Splunk ")))?;
        client.cut_path_at(COLLECTOR);
        if config.headers.keys().any(|name| CHANNEL == name.as_str()) {
            setup.report(Invalid::new("headers", "each write has a channel of its own; remove that header"));
        }
        let shape = setup.chosen_shape().unwrap_or(Shape::Data);
        Ok(Self { client, shape, config, channels: Mutex::default() })
    }

    /// Splunk Cloud and older servers take 1 MB a request. Writes spend most of their time waiting for indexers.
    fn limits(&self) -> Limits {
        Limits { max_bytes: 1_000_000, concurrency: 16, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        self.client.open().map(drop)
    }

    fn encode(&self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        let config = &self.config;
        let message = record.message;
        let origin = Origin::of(record);
        let mut out = Vec::with_capacity(self.shape.likely_size(record));
        let mut event = Object::open(&mut out);
        let micros = origin.time.as_microsecond().max(0);
        let _ = write!(event.key("time"), "{}.{:06}", micros / 1_000_000, micros % 1_000_000);
        event.optional("host", &config.host.as_deref().or(origin.host.as_deref()));
        event.optional("source", &config.source.as_deref().or(origin.source.as_deref()));
        event.field("sourcetype", config.sourcetype.as_deref().unwrap_or(&origin.source_type));
        event.optional("index", &config.index);
        let mut fields = Object::open(event.key("fields"));
        fields.field("message_id", &message.id);
        fields.field("delivery_key", &format_args!("{}", record.key));
        for (key, value) in message.attributes.iter().filter(|_| config.attributes.unwrap_or(true)) {
            json::append(fields.any_key(&format_args!("attributes.{key}")), value);
        }
        fields.close();
        // An event is an object or a string, and not a blank one. A record is always that.
        let is_blank = |text: &str| text.trim_matches(['{', '}', ' ', '\t', '\r', '\n']).is_empty();
        match (self.shape, record.payload) {
            (Shape::Data, Payload::Bytes(_)) => Shape::Record.append(event.key("event"), record)?,
            (Shape::Data, Payload::Json(text) | Payload::Text(text)) if is_blank(text) => {
                Shape::Record.append(event.key("event"), record)?;
            }
            (Shape::Data, Payload::Json(json)) if !json.starts_with('{') => event.field("event", json),
            (shape, _) => shape.append(event.key("event"), record)?,
        }
        event.close();
        out.push(b'\n');
        Ok(out)
    }

    async fn write(&self, batch: Vec<Arc<Vec<u8>>>) -> Written {
        let mut channel = self.channel();
        let body = batch.iter().map(|event| event.as_slice()).collect::<Vec<_>>().concat();
        let reply = match self.post(&mut channel, "event", body).await {
            Ok(reply) => reply,
            Err(lost) => return lost.into(),
        };
        let outcome = match (classify(&reply), self.config.acknowledge) {
            (Err(refusal), _) => return refusal,
            (Ok(None), Some(true)) => self.block_without_acknowledgement(),
            (Ok(None), _) | (Ok(_), Some(false)) => Outcome::Stored,
            (Ok(Some(id)), _) => self.acknowledged(&mut channel, id).await,
        };
        // A refusal too can use up an id.
        if outcome == Outcome::Stored {
            self.channels.lock().push(channel);
        }
        outcome.into()
    }

    async fn probe(&self) -> Probed {
        match self.find_risks().await {
            Ok(risks) if risks.is_empty() => Probed::Works("the collector takes the token".into()),
            Ok(risks) => {
                Probed::Warns(format!("the collector takes the token, but {}", risks.join(". Also, ")))
            }
            Err(outcome) => Probed::Fails(outcome.into_cause()),
        }
    }
}

impl SplunkSink {
    /// The ways in which Splunk could lose an event after its success. No request here has an event.
    async fn find_risks(&self) -> Result<Vec<String>, Outcome> {
        // An empty request is checked as any other, and then refused with code 5.
        let reply = self.post(&mut self.channel(), "event", Vec::new()).await?;
        if parse_code(&reply) != Some(5) {
            return Err(to_failure(&reply));
        }
        let mut risks = Vec::new();
        let poll = self.poll(&mut self.channel(), 0).await?;
        match (parse_code(&poll) == Some(14), self.config.acknowledge) {
            (true, Some(true)) => return Err(self.block_without_acknowledgement()),
            (true, None) => risks.push(format!(
                "the token has no indexer acknowledgement, so a crash of Splunk loses acked events; {}",
                self.advise_on_acknowledgement()
            )),
            _ => {}
        }
        if let Some(index) = &self.config.index {
            let reply = self.try_index(index).await?;
            if parse_code(&reply) == Some(7) {
                return Err(to_failure(&reply));
            }
            if parse_code(&self.try_index(UNLISTED_INDEX).await?) != Some(7) {
                risks.push(format!(
                    "index = {index:?} is not verified. Unless the token lists its allowed indexes, Splunk accepts \
                     and drops events for an index that does not exist; list the index on the token, or make it the \
                     token's default and remove index"
                ));
            }
        }
        Ok(risks)
    }

    /// Splunk refuses an object with no `event`, so it indexes nothing. Code 7 means that it refused the index.
    async fn try_index(&self, index: &str) -> Result<Reply, Outcome> {
        self.post(&mut self.channel(), "event", json!({ "index": index }).to_string().into()).await
    }

    fn advise_on_acknowledgement(&self) -> &'static str {
        if is_splunk_cloud(self.client.url()) {
            "Splunk Cloud offers it only for Amazon Data Firehose, so add an archive sink to the route and set \
             acknowledge = false"
        } else {
            "turn indexer acknowledgement on for the token, or set acknowledge = false"
        }
    }

    fn block_without_acknowledgement(&self) -> Outcome {
        let advice = self.advise_on_acknowledgement();
        Outcome::Blocked(Cause::new(format!(
            "acknowledge = true, but the token has no indexer acknowledgement; {advice}"
        )))
    }

    fn channel(&self) -> Channel {
        self.channels.lock().pop().unwrap_or_else(|| Channel {
            id: uuid::Uuid::new_v4().to_string().try_into().expect("hex digits make a header value"),
            cookies: BTreeMap::new(),
        })
    }

    async fn post(&self, channel: &mut Channel, endpoint: &str, body: Vec<u8>) -> Result<Reply, Outcome> {
        let mut headers = HeaderMap::from_iter([
            (CHANNEL, channel.id.clone()),
            (header::CONTENT_TYPE, HeaderValue::from_static("application/json")),
        ]);
        let cookies = channel.cookies.iter().map(|(name, value)| format!("{name}={value}"));
        let cookies = HeaderValue::try_from(cookies.collect::<Vec<_>>().join("; ")).ok();
        headers
            .extend(cookies.filter(|cookies| !cookies.is_empty()).map(|cookies| (header::COOKIE, cookies)));
        let reply = self.client.post(&format!("{COLLECTOR}/{endpoint}"), headers, body, REPLY_LIMIT).await?;
        let set = reply.headers.get_all(header::SET_COOKIE).iter();
        let set = set.filter_map(|cookie| cookie.to_str().ok()?.split(';').next()?.split_once('='));
        let room = channel.cookies.len() < 16;
        channel.cookies.extend(set.filter(|_| room).map(|(name, value)| (name.trim().into(), value.into())));
        Ok(reply)
    }

    async fn poll(&self, channel: &mut Channel, id: u64) -> Result<Reply, Outcome> {
        self.post(channel, "ack", json!({ "acks": [id] }).to_string().into()).await
    }

    /// It goes on until the sink's `timeout`, since giving up means indexing the events again.
    async fn acknowledged(&self, channel: &mut Channel, id: u64) -> Outcome {
        let mut poll_count = 0;
        loop {
            poll_count += 1;
            sleep(POLL_BACKOFF.delay(poll_count)).await;
            // A poll that fails says nothing of the events, so it is only repeated.
            let Ok(reply) = self.poll(channel, id).await else { continue };
            let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
            match classify(&reply) {
                _ if reply.status == 200 && answer["acks"][id.to_string()] == true => return Outcome::Stored,
                Err(Written::All(blocked @ Outcome::Blocked(_))) => return blocked,
                _ => {}
            }
        }
    }
}

fn is_splunk_cloud(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    [".splunkcloud.com", ".splunkcloudgc.com", ".splunkcloudfed.com"]
        .iter()
        .any(|domain| host.ends_with(domain))
}

fn parse_code(reply: &Reply) -> Option<u16> {
    serde_json::from_slice::<Answer>(&reply.body).ok().map(|answer| answer.code)
}

/// For a response that is known not to be the expected one.
fn to_failure(reply: &Reply) -> Outcome {
    match classify(reply) {
        Err(Written::All(outcome)) => outcome,
        _ => reply.failure(),
    }
}

/// A success, with its acknowledgement's id if it has one; or else what the answer means for the batch.
fn classify(reply: &Reply) -> Result<Option<u64>, Written> {
    let Ok(answer) = serde_json::from_slice::<Answer>(&reply.body) else {
        return Err(match reply.status.as_u16() {
            413 => Outcome::Rejected(reply.cause("")),
            200..=299 => reply.unreadable(),
            _ => reply.failure(),
        }
        .into());
    };
    // HEC's texts are fixed, and quote no event.
    let text = &answer.text[..answer.text.floor_char_boundary(100)];
    let to_cause = |advice: &str| Cause::new(format!("it answered code {}, {text:?}{advice}", answer.code));
    Err(match (answer.code, answer.culprit) {
        (0 | 24 | 25, None) if reply.status == 200 => return Ok(answer.ack_id),
        _ if reply.status == 413 => Outcome::Rejected(reply.cause("")),
        (1..=4 | 21 | 22, _) => Outcome::Blocked(to_cause("; check the sink's token")),
        (7, _) => Outcome::Blocked(to_cause("; create the sink's index, and allow it for the token")),
        (10 | 11 | 14 | 16, _) => Outcome::Blocked(to_cause("; check the token's settings")),
        // Those before it may or may not have been indexed, so they are sent again.
        (6 | 12 | 13 | 15, Some(index)) => return Err(Written::Culprits(vec![(index, to_cause(""))])),
        (6 | 12 | 13 | 15, None) => Outcome::Rejected(to_cause("")),
        (9 | 26 | 27, _) => Outcome::Retry(to_cause("").overload().with_retry_after(reply.retry_after())),
        (8 | 18..=20 | 23, _) => Outcome::Retry(to_cause("")),
        _ => reply.failure(),
    }
    .into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(status: u16, body: &str) -> &'static str {
        match classify(&Reply::of(status, body)) {
            Ok(_) => "accepted",
            Err(Written::All(outcome)) => outcome.kind(),
            Err(_) => "culprit",
        }
    }

    #[test]
    fn splunk_cloud_is_recognised_by_its_host() {
        let urls = ["https://http-inputs-stack.splunkcloud.com", "https://splunkcloud.com.example:8088"];
        assert_eq!(urls.map(|url| is_splunk_cloud(&url.parse().unwrap())), [true, false]);
    }

    #[test]
    fn the_code_decides_and_not_the_status() {
        let table: [(&str, u16, &[u16]); 5] = [
            ("accepted", 200, &[0, 24, 25]),
            ("blocked", 400, &[7, 10, 11, 14, 16, 21, 22]),
            ("rejected", 400, &[6, 12, 13, 15]),
            ("retry", 503, &[0, 8, 9, 18, 23, 26]),
            ("retry", 400, &[5, 99]),
        ];
        for (expected, status, codes) in table {
            for code in codes {
                assert_eq!(kind(status, &format!(r#"{{"code":{code}}}"#)), expected, "{code}");
            }
        }
        assert_eq!(kind(400, r#"{"code":7,"invalid-event-number":1}"#), "blocked");
        assert_eq!(kind(400, r#"{"code":6,"invalid-event-number":1}"#), "culprit");
        assert_eq!([kind(200, ""), kind(200, "<html>"), kind(200, "{}")], ["retry"; 3]);
    }
}
