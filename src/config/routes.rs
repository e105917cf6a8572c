//! `[[routes]]` and `[route_defaults]`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::de::DeValue;

use super::auth::{self, Identities};
use super::pubsub::{self, RawPull};
use super::sinks::Sinks;
use super::tables::Tables;
use super::transform::{self, CodecName, SinkChoice};
use super::{privacy, unwrapped};
use crate::encoding::text::choices;
use crate::message::topic_at_end;
use crate::pipeline::{Apply, Format, Pattern, Patterns, RouteSettings, normal_path};
use crate::settings::{Names, Reader, Section, Size, Span};
use crate::sink::shape::Shape;
use crate::transform::codec::Compression;

/// Takes some pushes to some sinks.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawRoute {
    /// Required. It is part of each delivery key, so renaming a route makes its messages new to sinks.
    name: Option<String>,
    /// The request path, such as "/push". Default: any path that no other route names.
    path: Option<String>,
    /// Subscription names, full or short, where `*` is any run of characters. Default: any.
    subscriptions: Option<Names>,
    /// Replaces the audience of `[auth]`.
    audience: Option<Names>,
    /// Replaces the accounts of `[auth]`.
    service_accounts: Option<Names>,
    /// The topic's full name, for the record: a push never names it.
    topic: Option<String>,
    /// How the subscription pushes. Default: "wrapped".
    format: Option<Format>,
    /// Must be the subscription's, from "1s" to "600s".
    ack_deadline: Span,
    /// The most messages held at once. Default: no limit but the process's.
    max_outstanding_messages: Option<usize>,
    /// How the payload is read.
    pub(super) codec: CodecName,
    /// An .avsc file for messages that name no schema revision, or a .proto file for all. Default: none.
    pub(super) schema: Option<PathBuf>,
    /// Schema files by revision id. Others are fetched from Pub/Sub, except for Protobuf with a `schema`.
    pub(super) revisions: BTreeMap<String, PathBuf>,
    /// The Protobuf message, if the schema has several.
    pub(super) message_type: Option<String>,
    /// How payloads are compressed. Default: not at all.
    pub(super) compression: Option<Compression>,
    /// The most that inflating or decoding may make of a payload.
    pub(super) max_inflated: Size,
    /// Ack and drop messages that were published longer ago than this. Default: keep all.
    max_age: Option<Span>,
    /// CEL. A message for which it is false is acked and dropped.
    pub(super) filter: Option<String>,
    /// CEL. Its result is the new data.
    pub(super) transform: Option<String>,
    /// The `[tables.NAME]` that makes each message a typed row.
    pub(super) table: Option<String>,
    /// Whether shape "dsp" takes a Cloud Logging entry's time and source from the entry.
    pub(super) extract_logs: bool,
    /// How long acked messages are remembered, so that their duplicates are dropped. Default: off.
    dedup_window: Option<Span>,
    /// Required. The sinks that must all have a message before it is acked. Each is a name, or `{ name = "…", when = "CEL" }`.
    pub(super) sinks: Option<Vec<SinkChoice>>,
    /// The sink for unusable messages. Default: none, and they stay in Pub/Sub.
    quarantine: Option<String>,
    /// After this many unusable messages in a row, the next stay in Pub/Sub until a usable one comes. Default: never.
    fail_after: Option<u32>,
    /// Nack every push, or hold what is pulled, on every instance.
    paused: bool,
    /// Read the subscriptions by streaming pull, and take no pushes. Default: false.
    #[serde(deserialize_with = "crate::settings::switch")]
    pull: Option<RawPull>,
    /// What `pushweir subscriptions apply` makes of the subscription.
    apply: Apply,
}

impl Default for RawRoute {
    fn default() -> Self {
        Self {
            name: None,
            path: None,
            subscriptions: None,
            audience: None,
            service_accounts: None,
            topic: None,
            format: None,
            ack_deadline: Span(Duration::from_secs(10)),
            max_outstanding_messages: None,
            codec: CodecName::default(),
            schema: None,
            revisions: BTreeMap::new(),
            message_type: None,
            compression: None,
            max_inflated: Size(16 << 20),
            max_age: None,
            filter: None,
            transform: None,
            table: None,
            extract_logs: true,
            dedup_window: None,
            sinks: None,
            quarantine: None,
            fail_after: None,
            paused: false,
            pull: None,
            apply: Apply::default(),
        }
    }
}

/// Each route with its section, for the checks that need the sinks.
pub(super) fn read<'t>(
    reader: &mut Reader,
    root: &mut Section<'t>,
    auth: &Identities,
    tables: &Tables,
) -> Vec<(RouteSettings, Section<'t>)> {
    let mut defaults = reader.section(root, "route_defaults");
    if reader.read::<RawRoute>(&mut defaults).is_some_and(|raw| raw.name.is_some()) {
        reader.report(&defaults, "name", "each route needs a name of its own");
    }
    let values = match root.table.get("routes").map(|value| value.get_ref()) {
        Some(DeValue::Array(values)) if !values.is_empty() => values.clone(),
        _ => {
            reader.report(
                root,
                "routes",
                "at least one is needed, each under [[routes]], with double brackets",
            );
            return Vec::new();
        }
    };
    let mut routes = Vec::new();
    let mut conflicts = RouteConflicts::default();
    for (index, value) in values.into_iter().enumerate() {
        let name = value.get_ref().get("name").and_then(|name| name.get_ref().as_str());
        let label = name.map_or_else(|| format!("routes[{index}]"), |name| format!("routes.{name}"));
        let Some(mut section) = reader.as_section(label, value) else { continue };
        for (key, value) in defaults.table.clone() {
            section.table.entry(key).or_insert(value);
        }
        section.dropped.clone_from(&defaults.dropped);
        let raw = reader.read(&mut section).unwrap_or_default();
        let route = validate(reader, &section, raw, auth, tables);
        conflicts.add(reader, &section, &route);
        routes.push((route, section));
    }
    routes
}

fn validate(
    reader: &mut Reader,
    section: &Section<'_>,
    raw: RawRoute,
    auth: &Identities,
    tables: &Tables,
) -> RouteSettings {
    let mut transformer = transform::read(reader, section, &raw, tables);
    privacy::check_transform(reader, section, &transformer);
    if raw.format == Some(Format::Unwrapped) && raw.pull.is_none() {
        unwrapped::adapt_to_headers(reader, section, &mut transformer);
    }
    let transformer = Arc::new(transformer);
    let name = raw.name.unwrap_or_default();
    check_name(reader, section, "name", &name);
    if let Some(path) = &raw.path {
        if !path.starts_with('/') || path.contains(['?', '#', '*', ' ']) {
            reader.report(section, "path", "must be one exact path with no query, such as \"/push\"");
        } else if crate::ingress::push::HEALTH_PATHS.contains(&normal_path(path).as_ref()) {
            reader.report(section, "path", "is a health endpoint; choose another");
        }
    }
    if raw.subscriptions.as_ref().is_some_and(|names| names.0.is_empty()) {
        reader.report(section, "subscriptions", "is empty, so nothing would match; leave it out to take any");
    }
    let patterns = raw.subscriptions.unwrap_or_default().0.into_iter().map(|text| Pattern::new(&text));
    let subscriptions = patterns
        .filter_map(|pattern| pattern.map_err(|error| reader.report(section, "subscriptions", error)).ok())
        .collect();
    if raw.topic.as_deref().is_some_and(|topic| topic_at_end(topic) != Some(topic)) {
        reader.report(section, "topic", "must be a full name such as \"projects/my-project/topics/orders\"");
    }
    let ack_deadline = raw.ack_deadline.0;
    if !(Duration::from_secs(1)..=Duration::from_secs(600)).contains(&ack_deadline) {
        reader.report(section, "ack_deadline", "must be the subscription's ack deadline, from 1s to 600s");
    }
    if raw.max_age.is_some_and(|span| span.0.is_zero()) {
        reader.report(section, "max_age", "would drop every message; leave it out to keep all");
    }
    if raw.fail_after == Some(0) {
        reader.report(section, "fail_after", "must be at least 1; to quarantine nothing, remove quarantine");
    }
    if raw.max_outstanding_messages == Some(0) {
        reader.report(section, "max_outstanding_messages", "must be at least 1");
    }

    let pull = raw.pull.map(|raw| pubsub::read_pull(reader, section, raw));
    let takes_pushes = pull.is_none() && !section.was_dropped("pull");
    let own = auth::read_identities(reader, section, raw.audience, raw.service_accounts);
    let mut required = |key, own: Option<Vec<String>>, shared: &Option<Vec<String>>, reason: &str| {
        own.or_else(|| shared.clone()).unwrap_or_else(|| {
            if takes_pushes {
                reader.report(section, key, format!("is required, here or under [auth]: {reason}"));
            }
            Vec::new()
        })
    };
    let audiences = required(
        "audience",
        own.audiences,
        &auth.audiences,
        "the subscription's audience, by default its URL",
    );
    let reason = "anyone can get a Google token for any audience, so list the subscription's service account";
    let accounts = required("service_accounts", own.accounts, &auth.accounts, reason);
    RouteSettings {
        name,
        path: raw.path.map(|path| normal_path(&path).into_owned()),
        subscriptions,
        audiences,
        accounts,
        topic: raw.topic,
        format: raw.format.unwrap_or_default(),
        ack_deadline,
        max_outstanding_messages: raw.max_outstanding_messages,
        transformer,
        max_age: raw.max_age.map(|span| span.0),
        dedup_window: raw.dedup_window.map_or(Duration::ZERO, |span| span.0),
        sinks: raw.sinks.into_iter().flatten().map(|sink| sink.name).collect(),
        quarantine: raw.quarantine,
        fail_after: raw.fail_after,
        paused: raw.paused,
        pull,
        apply: Arc::new(raw.apply),
    }
}

/// Names go into logs, metrics, URLs and records.
pub(super) fn check_name(reader: &mut Reader, section: &Section<'_>, key: &str, name: &str) {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_.~+%".contains(letter) || !letter.is_ascii();
    if name.is_empty() {
        reader.report(section, key, "a name is required");
    } else if name.len() > 255 || !name.chars().all(is_plain) {
        reader.report(section, key, "a name is at most 255 letters, digits and the signs - _ . ~ + %");
    }
}

pub(super) fn check_sinks(reader: &mut Reader, section: &Section<'_>, route: &RouteSettings, sinks: &Sinks) {
    let known = sinks.0.keys().map(String::as_str);
    if route.sinks.is_empty() {
        reader.report(
            section,
            "sinks",
            format!("needs at least one [sinks.NAME]; {}", choices("", known.clone())),
        );
    }
    for (index, name) in route.sinks.iter().chain(&route.quarantine).enumerate() {
        let is_quarantine = index == route.sinks.len();
        let key = if is_quarantine { "quarantine" } else { "sinks" };
        let message = match sinks.0.get(name) {
            None => format!("there is no [sinks.{name}]; {}", choices(name, known.clone())),
            Some(_) if !is_quarantine && route.sinks[..index].contains(name) => {
                format!("lists \"{name}\" twice")
            }
            Some(Some(sink)) if is_quarantine && sink.shape != Shape::Record => {
                format!("sink \"{name}\" must have shape \"record\", the only one that keeps the reason")
            }
            Some(Some(sink)) if sink.limits.linger * 2 > route.ack_deadline => {
                format!("sink \"{name}\" lingers for more than half of ack_deadline; lower its batch.linger")
            }
            Some(_) => continue,
        };
        reader.report(section, key, message);
    }
}

/// What earlier routes have taken.
#[derive(Default)]
struct RouteConflicts {
    names: Vec<String>,
    positions: HashMap<String, usize>,
    paths: HashMap<Option<String>, PathRoutes>,
}

/// The routes that share one path.
struct PathRoutes {
    first_index: usize,
    format: Format,
    patterns: Patterns,
}

impl RouteConflicts {
    fn add(&mut self, reader: &mut Reader, section: &Section<'_>, route: &RouteSettings) {
        if let Some(first) = self.positions.insert(route.name.clone(), section.position("name"))
            && !route.name.is_empty()
        {
            reader.report(
                section,
                "name",
                format!("is also the name of the route at {}", reader.format_location(first)),
            );
        }
        let index = self.names.len();
        self.names.push(route.name.clone());
        // A route whose path or subscriptions could not be read would seem to take everything.
        let is_unread = section.table.contains_key("subscriptions") && route.subscriptions.is_empty();
        if is_unread
            || route.pull.is_some()
            || ["path", "subscriptions", "format", "pull"].iter().any(|key| section.was_dropped(key))
        {
            return;
        }
        let PathRoutes { first_index, format, patterns } =
            self.paths.entry(route.path.clone()).or_insert(PathRoutes {
                first_index: index,
                format: route.format,
                patterns: Patterns::default(),
            });
        if *format != route.format {
            let first = &self.names[*first_index];
            reader.report(
                section,
                "format",
                format!("differs from that of route \"{first}\" on the same path; give each its own path"),
            );
        }
        if let Some(earlier) = patterns.hiding(&route.subscriptions) {
            let message = format!(
                "can never match, since route \"{}\" comes first and takes all of them; move this route above it",
                self.names[earlier]
            );
            reader.report(section, "subscriptions", message);
        }
        patterns.add(index, &route.subscriptions);
    }
}
