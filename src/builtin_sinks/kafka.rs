//! `type = "kafka"`: a Kafka record for each message, confirmed by all in-sync replicas.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::Deserialize;

use super::support::republish::{Republish, provenance};
use crate::message::{Cause, Record};
use crate::net::is_loopback_host;
use crate::settings::{Names, Secret};
use crate::sink::shape::Shape;
use crate::sink::{Encoded, Invalid, Limits, Outcome, Probed, Setup, Sink, Written};

const DEFAULTS: [(&str, &str); 8] = [
    ("client.id", "pushweir"),
    // The one that Java's producers use.
    ("partitioner", "murmur2_random"),
    ("compression.codec", "lz4"),
    // A whole batch is queued at once, so there is little to wait for.
    ("linger.ms", "1"),
    // The broker knows the topic's limit.
    ("message.max.bytes", "67108864"),
    ("allow.auto.create.topics", "false"),
    // Until then a missing topic looks like a timeout.
    ("topic.metadata.propagation.max.ms", "1000"),
    ("reconnect.backoff.max.ms", "1000"),
];
/// What an ack rests on, under all of its names.
const FIXED: [&str; 7] = [
    "acks",
    "request.required.acks",
    "enable.idempotence",
    "message.timeout.ms",
    "delivery.timeout.ms",
    "delivery.report.only.error",
    "transactional.id",
];

/// Produces to a Kafka topic. Needs the `kafka` feature.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct KafkaConfig {
    /// One or a list, each as "host:port".
    brokers: Names,
    /// It must exist.
    topic: String,
    /// CEL. A string for the record's key. Default: the ordering key.
    key: Option<String>,
    /// Default: true, unless every broker is on loopback.
    tls: Option<bool>,
    /// PEM certificates to trust in place of the system's.
    ca_file: Option<PathBuf>,
    /// How to sign in. Default: not at all.
    sasl: Option<Sasl>,
    /// More of librdkafka's properties, with their names in quotes. Each value can be a secret.
    #[serde(default)]
    properties: BTreeMap<String, Secret>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Sasl {
    /// "PLAIN", "SCRAM-SHA-256" or "SCRAM-SHA-512". Default: "PLAIN".
    mechanism: Option<String>,
    username: Secret,
    password: Secret,
}

pub(super) struct KafkaSink {
    topic: String,
    republish: Republish,
    settings: ClientConfig,
    last_error: LastConnectionError,
    producer: Mutex<Option<FutureProducer<LastConnectionError>>>,
}

pub(super) struct KafkaRecord {
    key: Option<String>,
    value: Vec<u8>,
    headers: Vec<(String, String)>,
}

impl Encoded for KafkaRecord {
    /// The library keeps a copy while it writes, which a batch's limit bounds.
    fn size(&self) -> usize {
        let headers = self.headers.iter().map(|(key, value)| key.len() + value.len());
        self.key.as_ref().map_or(0, String::len) + self.value.len() + headers.sum::<usize>()
    }
}

impl Sink for KafkaSink {
    type Config = KafkaConfig;
    type Item = KafkaRecord;

    fn new(config: KafkaConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let republish = Republish::new(("key", config.key.as_deref()), setup);
        let settings = settings(&config, setup);
        setup.caps.push((
            crate::sink::Capped::Concurrency,
            1,
            "a broker's refusal of one write would reject another's records",
        ));
        let is_legal = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        if !(1..=249).contains(&config.topic.len()) || !config.topic.chars().all(is_legal) {
            setup.report(Invalid::new("topic", "must be at most 249 letters, digits and the signs . _ -"));
        }
        // The library's own message quotes the value, which may be a secret.
        settings.create_native_config().map_err(|error| match error {
            KafkaError::ClientConfig(_, _, name, _) => Invalid::new(
                "properties",
                format!("librdkafka has no property {name:?}, or not with this value"),
            ),
            _ => Invalid::new("properties", "librdkafka does not take them"),
        })?;
        Ok(Self {
            topic: config.topic,
            republish,
            settings,
            last_error: LastConnectionError::default(),
            producer: None.into(),
        })
    }

    /// The library merges writes that run at once, and a broker that refuses a record refuses those sent with it.
    fn limits(&self) -> Limits {
        Limits { concurrency: 1, max_messages: 5000, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        self.producer().map(drop)
    }

    fn encode(&self, record: &Record<'_>) -> Result<KafkaRecord, Cause> {
        let own: Vec<_> = provenance(record).map(|(key, value)| (key.to_owned(), value)).collect();
        let kept = record.message.attributes.iter().filter(|(key, _)| own.iter().all(|(own, _)| own != *key));
        let mut headers: Vec<_> = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
        headers.extend(own);
        let value =
            if record.fault.is_some() { Shape::Record.json(record) } else { self.republish.body(record) };
        Ok(KafkaRecord { key: self.republish.key(record)?, value: value?, headers })
    }

    async fn write(&self, batch: Vec<Arc<KafkaRecord>>) -> Written {
        let producer = match self.producer() {
            Ok(producer) => producer,
            Err(cause) => return Outcome::Blocked(cause).into(),
        };
        let send = |item: &Arc<KafkaRecord>| {
            let headers = item.headers.iter().fold(OwnedHeaders::new(), |headers, (key, value)| {
                headers.insert(Header { key, value: Some(value) })
            });
            // An empty value is sent as such. None would be a tombstone.
            let record = FutureRecord::to(&self.topic).payload(&item.value).headers(headers);
            producer
                .send_result(FutureRecord { key: item.key.as_ref(), ..record })
                .map_err(|(error, _)| error)
        };
        let mut outcomes = Vec::with_capacity(batch.len());
        // From the last, so that this task is woken about once.
        for sent in batch.iter().map(send).collect::<Vec<_>>().into_iter().rev() {
            let report = async { sent?.await.map_err(|_| KafkaError::Canceled)?.map_err(|(error, _)| error) };
            outcomes.push(report.await.map_or_else(|error| self.classify(&error), |_| Outcome::Stored));
        }
        outcomes.reverse();
        if outcomes.contains(&Outcome::Stored) {
            *self.last_error.0.lock() = None;
        }
        Written::InGroups(outcomes)
    }

    async fn probe(&self) -> Probed {
        let (producer, topic) = match self.producer() {
            Ok(producer) => (producer, self.topic.clone()),
            Err(cause) => return Probed::Fails(cause),
        };
        let ask = move || {
            let metadata = producer.client().fetch_metadata(Some(&topic), Duration::from_secs(5))?;
            let error = metadata.topics().iter().find_map(|topic| topic.error());
            error.map_or(Ok(()), |error| Err(KafkaError::MetadataFetch(error.into())))
        };
        let result = tokio::task::spawn_blocking(ask).await.unwrap_or(Err(KafkaError::Canceled));
        Probed::of(result.map_err(|error| self.classify(&error)), "a broker answers, and the topic exists")
    }
}

impl KafkaSink {
    /// A producer whose sequence numbers have gone wrong can only be replaced.
    fn producer(&self) -> Result<FutureProducer<LastConnectionError>, Cause> {
        let mut slot = self.producer.lock();
        let working = slot.take().filter(|producer| producer.client().fatal_error().is_none());
        let create = || self.settings.create_with_context(self.last_error.clone()).map_err(Cause::new);
        Ok(slot.insert(working.map_or_else(create, Ok)?).clone())
    }

    fn classify(&self, error: &KafkaError) -> Outcome {
        let code = error.rdkafka_error_code().unwrap_or(Code::Unknown);
        let to_cause = |advice: &str| Cause::new(format!("{code}{advice}"));
        match code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord => {
                Outcome::Rejected(to_cause(""))
            }
            Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::InvalidTopic => {
                Outcome::Blocked(to_cause(&format!("; create the topic {:?}", self.topic)))
            }
            Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
                Outcome::Blocked(to_cause(&format!("; let the sink's user write to {:?}", self.topic)))
            }
            Code::QueueFull => Outcome::Retry(to_cause("").overload()),
            _ => match &*self.last_error.0.lock() {
                Some((true, why)) => {
                    Outcome::Blocked(Cause::new(format!("{why}; check the sink's sasl, tls and ca_file")))
                }
                Some((false, why)) => Outcome::Retry(to_cause(&format!(", after: {why}"))),
                None => Outcome::Retry(to_cause("")),
            },
        }
    }
}

fn settings(config: &KafkaConfig, setup: &mut Setup<'_>) -> ClientConfig {
    let mut settings: ClientConfig =
        DEFAULTS.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let brokers: Vec<_> = config.brokers.0.iter().flat_map(|list| list.split(',')).map(str::trim).collect();
    let host = |broker: &&str| {
        let (host, port) = broker.rsplit_once(':')?;
        (port.parse::<u16>().is_ok() && !host.contains('/')).then(|| host.to_owned())
    };
    let hosts = brokers.iter().map(host).collect::<Option<Vec<_>>>().unwrap_or_default();
    if hosts.is_empty() {
        setup.report(Invalid::new("brokers", "needs at least one, and each as \"host:port\""));
    }
    let tls =
        config.tls.unwrap_or(config.ca_file.is_some() || !hosts.iter().all(|host| is_loopback_host(host)));
    let protocol = match (config.sasl.is_some(), tls) {
        (true, true) => "sasl_ssl",
        (true, false) => "sasl_plaintext",
        (false, true) => "ssl",
        (false, false) => "plaintext",
    };
    settings.set("bootstrap.servers", brokers.join(",")).set("security.protocol", protocol);
    if let Some(pem) = config.ca_file.as_ref().and_then(|path| setup.secret_file("ca_file", path)) {
        settings.set("ssl.ca.pem", String::from_utf8_lossy(&pem));
    }
    if let Some(sasl) = &config.sasl {
        let mechanism = sasl.mechanism.as_deref().unwrap_or("PLAIN").trim().to_uppercase();
        if !["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].contains(&mechanism.as_str()) {
            setup.report(Invalid::new("sasl", "mechanism must be PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"));
        }
        settings.set("sasl.mechanism", mechanism);
        for (name, secret) in [("sasl.username", &sasl.username), ("sasl.password", &sasl.password)] {
            settings.set(name, setup.secret("sasl", secret).unwrap_or_default());
        }
    }
    for (name, secret) in &config.properties {
        if FIXED.contains(&name.strip_prefix("topic.").unwrap_or(name)) {
            setup.report(Invalid::new(
                "properties",
                format!("{name:?} is set by pushweir, since acks rest on it"),
            ));
        } else if let Some(value) = setup.secret("properties", secret) {
            settings.set(name, value);
        }
    }
    settings.set("acks", "all").set("enable.idempotence", "true");
    // The library looks for timeouts once a second. 0 would mean no limit.
    let time = setup.write_time();
    let timeout = time.saturating_sub(Duration::from_secs(1)).max(time / 2);
    settings.set("message.timeout.ms", timeout.as_millis().max(100).to_string());
    settings
}

/// The last trouble with a connection, which a record's timeout hides, and whether it needs an operator.
#[derive(Clone, Default)]
struct LastConnectionError(Arc<Mutex<Option<(bool, String)>>>);

impl ClientContext for LastConnectionError {
    /// Whatever matters comes to [`Self::error`] too.
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        if code != Some(Code::AllBrokersDown) {
            *self.0.lock() = Some((matches!(code, Some(Code::Authentication | Code::SSL)), reason.into()));
        }
    }
}
