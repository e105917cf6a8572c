//! `type = "pubsub"`: publishes each record to another topic.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use google_cloud_gax::retry_policy::{NeverRetry, RetryPolicyExt};
use google_cloud_pubsub::client::BasePublisher;
use google_cloud_pubsub::error::PublishError;
use google_cloud_pubsub::model::Message;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::support::google::{self, Advice};
use super::support::republish::{self, Republish, provenance};
use crate::gcp::{Access, Admin, AdminError};
use crate::message::{Cause, Fault, Record, ResourceName};
use crate::sink::shape::Shape;
use crate::sink::{Encoded, Invalid, Outcome, Probed, Setup, Sink, Written};
use crate::transform::cel::Expression;
use crate::transform::codec::{Data, REPUBLISHED_PREFIX, SCHEMA_KEYS};

/// Pub/Sub's limits. Its 10 MB are a whole request's, topic and framing included.
const MAX_REQUEST_BYTES: usize = 10_000_000;
const MAX_MESSAGES: u32 = 1000;
const MAX_ATTRIBUTES: usize = 100;
const MAX_KEY_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 1024;
/// Room for the topic's name and the framing, where there is a choice of what to add.
const REQUEST_OVERHEAD: usize = 2000;

/// Publishes to a Pub/Sub topic.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PubsubConfig {
    /// Such as "projects/my-project/topics/orders".
    topic: String,
    /// CEL. A map of strings that replaces the attributes. Default: they are kept.
    attributes: Option<String>,
    /// CEL. A string that replaces the ordering key; an empty one removes it. Default: it is kept.
    ordering_key: Option<String>,
    /// Such as a regional one. Default: that of PUBSUB_EMULATOR_HOST, or else Google's.
    endpoint: Option<String>,
    /// A Google credentials file. Default: Application Default Credentials.
    credentials_file: Option<PathBuf>,
    /// A service account to act as.
    impersonate: Option<String>,
}

pub(super) struct PubsubSink {
    topic: ResourceName,
    republish: Republish,
    attributes: Option<Expression>,
    access: Access,
    write_time: Duration,
    advice: Advice,
    client: OnceCell<BasePublisher>,
}

impl Encoded for Message {
    fn size(&self) -> usize {
        const FRAMING: usize = 10;
        let attributes = self.attributes.iter().map(|(key, value)| key.len() + value.len() + FRAMING);
        self.data.len() + self.ordering_key.len() + attributes.sum::<usize>() + FRAMING
    }
}

impl Sink for PubsubSink {
    type Config = PubsubConfig;
    type Item = Message;

    fn new(config: PubsubConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let republish = Republish::new(("ordering_key", config.ordering_key.as_deref()), setup);
        let attributes = republish::compile("attributes", config.attributes.as_deref(), setup);
        let file = config.credentials_file.as_deref();
        let impersonate = config.impersonate.as_deref();
        let account = google::account("credentials_file", file, impersonate, setup);
        let access = Access::to_pubsub(config.endpoint.as_deref(), account, setup.environment());
        let topic = ResourceName::topic(&config.topic, None).map_err(|error| Invalid::new("topic", error))?;
        if setup.uses().topics.contains(&topic.to_string()) {
            let message =
                "is the topic of a route that writes to this sink, so each message would go round for ever";
            setup.report(Invalid::new("topic", message));
        }
        let advice = Advice {
            if_missing: format!("create it: gcloud pubsub topics create {topic}"),
            if_denied: format!("grant the sink's account roles/pubsub.publisher on {topic}"),
        };
        let access = access.map_err(|problem| Invalid::new("endpoint", problem))?;
        let write_time = setup.write_time();
        let client = OnceCell::new();
        Ok(Self { topic, republish, attributes, access, write_time, advice, client })
    }

    fn encode(&self, record: &Record<'_>) -> Result<Message, Cause> {
        if let Some(fault) = record.fault {
            return quarantine_message(record, fault);
        }
        let computed = self.attributes.as_ref().map(|expression| compute(expression, record)).transpose()?;
        let body = self.republish.body(record)?;
        let attributes = select_attributes(record.message, computed.as_ref(), &body);
        let mut message = Message::new()
            .set_data(body)
            .set_ordering_key(self.republish.key(record)?.unwrap_or_default())
            .set_attributes(attributes);
        check(&message)?;
        add_what_fits(&mut message, provenance(record).map(|(key, value)| (key.into(), value)));
        Ok(message)
    }

    async fn write(&self, batch: Vec<Arc<Message>>) -> Written {
        let build = || {
            BasePublisher::builder()
                .with_endpoint(self.access.endpoint())
                .with_credentials(self.access.credentials())
                .with_retry_policy(NeverRetry.with_time_limit(self.write_time))
                .build()
        };
        let client = match self.client.get_or_try_init(build).await {
            Ok(client) => client,
            Err(error) => return Outcome::Blocked(Cause::new(crate::net::chain(&error))).into(),
        };
        // One for each batch: a publisher keeps a task for every ordering key that it has seen, and shuts a key
        // after an error. Dropping it sends what it holds.
        let publisher = client
            .publisher(self.topic.to_string())
            .set_message_count_threshold(MAX_MESSAGES)
            .set_byte_threshold(MAX_REQUEST_BYTES as u32 * 4 / 5)
            .set_delay_threshold(self.write_time)
            .build();
        let sent: Vec<_> = batch.iter().map(|message| publisher.publish(Message::clone(message))).collect();
        drop(publisher);
        classify_results(&join_all(sent).await, &self.advice)
    }

    async fn probe(&self) -> Probed {
        let result = async {
            let admin = Admin::connect(&self.access).await?;
            if !admin.may_publish(&self.topic).await? {
                return Ok(Probed::Fails(Cause::new(&self.advice.if_denied)));
            }
            // A publisher's role cannot list subscriptions, so an error here is no finding.
            Ok(match admin.subscribers(&self.topic).await {
                Ok(Some(names)) if names.is_empty() => Probed::Warns(format!(
                    "{} has no subscription, so it discards acked records unless it has message retention; create one",
                    self.topic
                )),
                _ => Probed::Works("the topic exists, and the account may publish to it".into()),
            })
        };
        result.await.unwrap_or_else(|error: AdminError| Probed::Fails(Cause::new(error)))
    }
}

/// Stored needs the message's own id. The client pairs ids with messages by index, so after a reply that lacks
/// one, no id of the batch is evidence.
fn classify_results(results: &[Result<String, PublishError>], advice: &Advice) -> Written {
    let lacks_id = |result: &Result<String, PublishError>| match result {
        Ok(id) => id.is_empty(),
        Err(error) => matches!(error, PublishError::Shutdown),
    };
    if results.iter().any(lacks_id) {
        return Outcome::Retry(Cause::new("the reply to Publish lacks the id of a message")).into();
    }
    let outcomes = results.iter().map(|result| match result {
        Ok(_) => Outcome::Stored,
        Err(PublishError::Rpc(error)) => advice.classify(error),
        Err(error) => Outcome::Retry(Cause::new(error)),
    });
    Written::InGroups(outcomes.collect())
}

fn compute(expression: &Expression, record: &Record<'_>) -> Result<BTreeMap<String, String>, Cause> {
    match expression.compute(record, "the sink's attributes")? {
        Data::Json(json) => serde_json::from_str(&json).ok(),
        _ => None,
    }
    .ok_or_else(|| Cause::new("the sink's attributes are not a map of strings"))
}

/// The schema attributes go with `body` exactly when it is the payload that they describe: a reader would
/// otherwise decode it with the wrong revision.
fn select_attributes(
    original: &crate::message::Message,
    computed: Option<&BTreeMap<String, String>>,
    body: &[u8],
) -> BTreeMap<String, String> {
    let kept = publishable(&original.attributes)
        .filter(|(key, _)| if is_schema_key(key) { body == original.data } else { computed.is_none() });
    computed.into_iter().flat_map(publishable).chain(kept).map(|(key, value)| (key, value.clone())).collect()
}

fn is_schema_key(key: &str) -> bool {
    SCHEMA_KEYS.contains(&key.trim_start_matches(REPUBLISHED_PREFIX))
}

/// Pub/Sub reserves keys that begin with "goog", apart from its clients' trace context, so they get a prefix. A key
/// from an earlier republication that one would replace gets another.
fn publishable(attributes: &BTreeMap<String, String>) -> impl Iterator<Item = (String, &String)> {
    let has_schema = SCHEMA_KEYS.iter().any(|key| attributes.contains_key(*key));
    attributes.iter().map(move |(key, value)| {
        let base = key.trim_start_matches(REPUBLISHED_PREFIX);
        let is_reserved = base.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("goog"))
            && !base.starts_with("googclient_trace");
        // The schema attributes move as a set.
        let needs_prefix =
            is_reserved && (attributes.contains_key(base) || (has_schema && is_schema_key(base)));
        (if needs_prefix { format!("{REPUBLISHED_PREFIX}{key}") } else { key.clone() }, value)
    })
}

fn check(message: &Message) -> Result<(), Cause> {
    let is_odd = |(key, value): (&String, &String)| {
        !(1..=MAX_KEY_BYTES).contains(&key.len()) || value.len() > MAX_VALUE_BYTES
    };
    let problem = match message {
        _ if message.attributes.len() > MAX_ATTRIBUTES => "more than 100 attributes",
        _ if message.attributes.iter().any(is_odd) => {
            "an attribute with an empty key, a key over 256 bytes or a value over 1,024"
        }
        _ if message.ordering_key.len() > MAX_VALUE_BYTES => "an ordering key over 1,024 bytes",
        _ if message.data.len() > MAX_REQUEST_BYTES => "more than 10 MB",
        _ => return Ok(()),
    };
    Err(Cause::new(format!("the message has {problem}, which Pub/Sub does not take")))
}

/// True if all did. They replace a sender's attributes of the same names.
fn add_what_fits(message: &mut Message, attributes: impl Iterator<Item = (String, String)>) -> bool {
    let mut size = message.size() + REQUEST_OVERHEAD;
    attributes.fold(true, |all_fit, (key, value)| {
        size += key.len() + value.len();
        let has_room = message.attributes.len() < MAX_ATTRIBUTES || message.attributes.contains_key(&key);
        let fits = has_room && size <= MAX_REQUEST_BYTES && value.len() <= MAX_VALUE_BYTES;
        message.attributes.extend(fits.then_some((key, value)));
        all_fit && fits
    })
}

/// As it came, with why in its attributes. If that does not fit, as a record; and if that does not either, as it
/// came with all of why that does.
fn quarantine_message(record: &Record<'_>, fault: &Fault) -> Result<Message, Cause> {
    let reason = if fault.encrypted { &fault.summary } else { &fault.reason };
    let why = || {
        let mut rest = reason.as_str();
        let parts = (1..).map_while(move |number| {
            let part = rest.split_at(rest.floor_char_boundary(MAX_VALUE_BYTES));
            rest = part.1;
            let suffix = if number == 1 { String::new() } else { format!("_{number}") };
            (!part.0.is_empty()).then(|| (format!("pushweir_reason{suffix}"), part.0.to_owned()))
        });
        let fields = [("pushweir_route", fault.route.clone()), ("pushweir_stage", fault.stage.name().into())];
        let sinks = (!fault.sinks.is_empty()).then(|| ("pushweir_sinks", fault.sinks.join(",")));
        let fields = fields.into_iter().chain(sinks).chain(provenance(record));
        parts.chain(fields.map(|(key, value)| (key.into(), value)))
    };
    let mut original = Message::new()
        .set_data(record.message.data.clone())
        .set_ordering_key(record.message.ordering_key.clone().unwrap_or_default())
        .set_attributes(publishable(&record.message.attributes));
    let is_valid = !fault.encrypted && check(&original).is_ok();
    if is_valid && add_what_fits(&mut original, why()) {
        return Ok(original);
    }
    let mut wrapped =
        Message::new().set_data(Shape::Record.json(record)?).set_attributes([("pushweir_shape", "record")]);
    if is_valid && wrapped.size() + REQUEST_OVERHEAD > MAX_REQUEST_BYTES {
        return Ok(original);
    }
    add_what_fits(&mut wrapped, why());
    check(&wrapped).map(|()| wrapped)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{DeliveryKey, Payload, Stage};

    fn quarantined(size: usize, attributes: usize, reason: &str) -> Message {
        let mut message = crate::message::Message::new(Some("1".into()), vec![0xFF; size]);
        message.attributes = (0..attributes).map(|number| (format!("key{number}"), "v".into())).collect();
        let record =
            Record::new("r", DeliveryKey::new("r", &message), &message, Payload::Bytes(&message.data));
        let fault = Fault {
            route: "r".into(),
            stage: Stage::Codec,
            reason: reason.into(),
            summary: String::new(),
            sinks: Vec::new(),
            delivery_key: String::new(),
            encrypted: false,
        };
        let published = quarantine_message(&Record { fault: Some(&fault), ..record }, &fault).unwrap();
        assert!(check(&published).is_ok() && published.size() <= MAX_REQUEST_BYTES);
        published
    }

    fn to_map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn schema_attributes_are_published_exactly_with_the_payload_that_they_describe() {
        let mut original = crate::message::Message::new(None, &b"avro"[..]);
        original.attributes = to_map(&[("env", "prod"), ("googclient_schemarevisionid", "a1")]);
        let revision = ("source_googclient_schemarevisionid", "a1");
        let computed = to_map(&[("v", "2")]);
        assert_eq!(select_attributes(&original, None, b"avro"), to_map(&[("env", "prod"), revision]));
        assert_eq!(select_attributes(&original, Some(&computed), b"avro"), to_map(&[("v", "2"), revision]));
        assert_eq!(select_attributes(&original, None, b"{}"), to_map(&[("env", "prod")]));
        assert_eq!(select_attributes(&original, Some(&computed), b"{}"), computed);
    }

    #[test]
    fn attributes_of_an_earlier_republication_neither_replace_new_ones_nor_are_lost() {
        let mut original = crate::message::Message::new(None, &b"avro"[..]);
        original.attributes = to_map(&[
            ("googclient_schemarevisionid", "new"),
            ("source_googclient_schemarevisionid", "old"),
            ("source_googclient_schemaencoding", "JSON"),
            ("source_google_id", "7"),
        ]);
        let expected = to_map(&[
            ("source_googclient_schemarevisionid", "new"),
            ("source_source_googclient_schemarevisionid", "old"),
            ("source_source_googclient_schemaencoding", "JSON"),
            ("source_google_id", "7"),
        ]);
        assert_eq!(select_attributes(&original, None, b"avro"), expected);
    }

    #[test]
    fn a_reply_that_lacks_an_id_stores_no_message_of_the_batch() {
        let advice = Advice { if_missing: String::new(), if_denied: String::new() };
        for missing in [Ok(String::new()), Err(PublishError::Shutdown)] {
            let written = classify_results(&[Ok("1".into()), missing], &advice);
            assert!(matches!(written, Written::All(Outcome::Retry(_))), "{written:?}");
        }
        let written = classify_results(&[Ok("1".into()), Err(PublishError::OrderingKeyPaused)], &advice);
        let Written::InGroups(outcomes) = written else { panic!("{written:?}") };
        assert!(matches!(outcomes[..], [Outcome::Stored, Outcome::Retry(_)]), "{outcomes:?}");
    }

    #[test]
    fn a_long_reason_is_kept_whole_in_several_attributes() {
        let reason = "é".repeat(1200);
        let attributes = quarantined(1, 1, &reason).attributes;
        let parts =
            ["pushweir_reason", "pushweir_reason_2", "pushweir_reason_3"].map(|key| &*attributes[key]);
        assert_eq!(parts.concat(), reason);
    }

    #[test]
    fn a_message_with_no_room_for_attributes_is_set_aside_as_a_record() {
        let record: serde_json::Value = serde_json::from_slice(&quarantined(1, 100, "why").data).unwrap();
        assert_eq!(
            (record["attributes"].as_object().unwrap().len(), &record["error"]["reason"]),
            (100, &"why".into())
        );
    }

    #[test]
    fn a_message_that_is_full_in_every_way_is_set_aside_as_it_came() {
        let published = quarantined(9_998_000, 100, "why");
        assert_eq!((published.data.len(), published.attributes.len()), (9_998_000, 100));
    }
}
