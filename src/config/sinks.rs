//! `[sinks.NAME]`: the keys that every sink has. Its type reads the rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;
use toml::de::Deserializer;

use crate::message::DeliveryKey;
use crate::pipeline::RouteSettings;
use crate::settings::{Reader, Section, Size, Span};
use crate::sink::shape::Shape;
use crate::sink::{Capped, Limits, Registry, Setup, SinkSettings, Uses};

const SHARED_KEYS: &[&str] = &["type", "shape", "batch", "concurrency", "timeout", "retries"];

/// The keys that every sink has.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawSink {
    /// The kind of destination.
    r#type: Option<String>,
    /// What is sent for each message. Default: "record", unless the type has a form of its own.
    shape: Option<Shape>,
    /// Limits on one write.
    #[serde(default)]
    batch: RawBatch,
    /// The most writes at once. Fewer run while the destination is overloaded.
    concurrency: Option<usize>,
    /// How long one write may take. Default: the type's own, or the longest ack deadline if that is longer.
    timeout: Option<Span>,
    /// How often a failed write is tried again within the deadline.
    #[schemars(extend("default" = Limits::default().retries))]
    retries: Option<u32>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawBatch {
    /// The most records in a batch.
    max_messages: Option<usize>,
    /// The most encoded bytes in a batch. A larger record is written alone.
    max_bytes: Option<Size>,
    /// How long a batch that is not full waits for more.
    linger: Option<Span>,
}

/// Every sink that is named. One with an error has no settings, but routes may still refer to it.
pub(super) struct Sinks(pub(super) BTreeMap<String, Option<SinkSettings>>);

pub(super) fn read(
    reader: &mut Reader,
    root: &mut Section<'_>,
    registry: &Registry,
    routes: &[RouteSettings],
) -> Sinks {
    let mut sinks = BTreeMap::new();
    let mut uses = collect_uses(routes);
    for (name, value) in reader.section(root, "sinks").table {
        let name = name.into_inner().into_owned();
        let section = reader.as_section(format!("sinks.{name}"), value);
        let uses = uses.remove(name.as_str()).unwrap_or_default();
        let settings = section.and_then(|section| read_sink(reader, section, &name, registry, &uses));
        sinks.insert(name, settings);
    }
    Sinks(sinks)
}

fn collect_uses(routes: &[RouteSettings]) -> BTreeMap<&str, Uses> {
    let mut all = BTreeMap::<&str, Uses>::new();
    for route in routes {
        for sink in &route.sinks {
            let uses = all.entry(sink).or_default();
            match &route.transformer.table {
                Some(table) if uses.tables.iter().any(|known| known.name() == table.schema.name()) => {}
                Some(table) => uses.tables.push(Arc::clone(&table.schema)),
                None => uses.messages = true,
            }
        }
        route.quarantine.iter().for_each(|sink| all.entry(sink).or_default().quarantine = true);
        for sink in route.sinks.iter().chain(&route.quarantine) {
            let uses = all.entry(sink).or_default();
            uses.topics.extend(route.topic.clone());
            uses.ack_deadline = uses.ack_deadline.into_iter().chain([route.ack_deadline]).min();
        }
    }
    all
}

fn read_sink(
    reader: &mut Reader,
    mut own: Section<'_>,
    name: &str,
    registry: &Registry,
    uses: &Uses,
) -> Option<SinkSettings> {
    let mut shared = own.split_off(SHARED_KEYS);
    super::routes::check_name(reader, &shared, "", name);
    let raw: RawSink = reader.read(&mut shared).unwrap_or_default();
    let zeros = [
        ("batch", "max_messages must be at least 1", raw.batch.max_messages == Some(0)),
        ("concurrency", "must be at least 1", raw.concurrency == Some(0)),
        ("timeout", "must be above 0s", raw.timeout.is_some_and(|timeout| timeout.0.is_zero())),
    ];
    zeros
        .into_iter()
        .filter(|(_, _, is_zero)| *is_zero)
        .for_each(|(key, message, _)| reader.report(&shared, key, message));
    let kind = raw.r#type.clone().unwrap_or_default();
    let factory = registry.factory(&kind).map_err(|error| reader.report(&shared, "type", error)).ok()?;

    let keys = toml::Table::deserialize(Deserializer::from(Spanned::new(0..0, own.table.clone())))
        .unwrap_or_default();
    let shape = raw.shape.unwrap_or_default();
    reader.secrets_read.clear();
    let mut setup = Setup::new(reader, own, name, (raw.shape, raw.timeout.map(|span| span.0)), uses);
    let sink = factory(&mut setup);
    let Setup { depends_on, caps, archive, lacks_secrets, .. } = setup;
    for (capped, max, reason) in caps {
        let (key, part, value) = match capped {
            Capped::Messages => ("batch", "max_messages ", raw.batch.max_messages),
            Capped::Bytes => ("batch", "max_bytes ", raw.batch.max_bytes.map(|size| size.0)),
            Capped::Concurrency => ("concurrency", "", raw.concurrency),
        };
        if value > Some(max) {
            reader.report(&shared, key, format!("{part}cannot be above {max}: {reason}"));
        }
    }
    let sink = sink?;
    let defaults = sink.limits();
    let limits = Limits {
        max_messages: raw.batch.max_messages.unwrap_or(defaults.max_messages).max(1),
        max_bytes: raw.batch.max_bytes.map_or(defaults.max_bytes, |size| size.0).max(1),
        linger: raw.batch.linger.map_or(defaults.linger, |span| span.0),
        concurrency: raw.concurrency.unwrap_or(defaults.concurrency).clamp(1, 1 << 20),
        timeout: raw.timeout.map_or(defaults.timeout, |span| span.0),
        retries: raw.retries.unwrap_or(defaults.retries),
    };
    let fingerprint = DeliveryKey::digest(&[
        format!("{kind} {:?} {keys:?} {depends_on}", raw.shape).as_bytes(),
        &reader.secrets_read,
    ]);
    let has_own_timeout = raw.timeout.is_some();
    Some(SinkSettings {
        kind,
        sink,
        shape,
        limits,
        deadline: uses.ack_deadline.unwrap_or(Duration::MAX),
        archive,
        lacks_secrets,
        fingerprint,
        expects_rejections: false,
        has_own_timeout,
    })
}

impl Sinks {
    /// The sinks that routes use, each with the deadlines of those routes.
    pub(super) fn fit_to(mut self, routes: &[RouteSettings]) -> BTreeMap<String, SinkSettings> {
        for route in routes {
            for name in route.sinks.iter().chain(&route.quarantine) {
                let Some(Some(sink)) = self.0.get_mut(name) else { continue };
                if !sink.has_own_timeout {
                    sink.limits.timeout = sink.limits.timeout.max(route.ack_deadline);
                }
            }
        }
        let used = |(name, sink): (String, Option<SinkSettings>)| {
            Some((name, sink.filter(|sink| sink.deadline < Duration::MAX)?))
        };
        self.0.into_iter().filter_map(used).collect()
    }
}
