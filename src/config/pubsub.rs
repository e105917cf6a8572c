//! `[pubsub]`, and the keys of a route that are about its subscription: `apply` and `pull`.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::gcp::{Access, Account, PubsubSettings};
use crate::message::{ResourceName, is_project};
use crate::pipeline::{FlowControl, PullSettings, RouteSettings};
use crate::settings::{Reader, Section, Size, Span};

const DAY: Duration = Duration::from_secs(86_400);

/// How pull routes and the commands that manage subscriptions reach Pub/Sub.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawPubsub {
    /// Where Pub/Sub reaches this service. A route's path, or "/push", is added to it.
    url: Option<String>,
    /// The project of subscriptions with short names. Default: that of the route's topic, else GOOGLE_CLOUD_PROJECT.
    project: Option<String>,
    /// Its number, which names Pub/Sub's own account. Default: it is looked up.
    project_number: Option<u64>,
    /// Such as a regional one. Default: that of PUBSUB_EMULATOR_HOST, or else Google's.
    endpoint: Option<String>,
    /// A Google credentials file. Default: Application Default Credentials.
    credentials_file: Option<PathBuf>,
    /// A service account to act as.
    impersonate: Option<String>,
}

/// Read the route's subscriptions by streaming pull, and take no pushes.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("title" = "true or table", "type" = ["boolean", "object"]))]
pub(super) struct RawPull {
    /// Streams for each subscription. One carries 10 MB a second.
    parallelism: usize,
    /// The most unacked messages of each subscription.
    max_outstanding_messages: usize,
    /// The most unacked bytes of each subscription.
    max_outstanding_bytes: Size,
    /// How long a message waits for its sinks before it is nacked.
    max_lease: Span,
    /// How long each extension of a lease lasts, and so the wait after a crash: "10s" to "600s".
    lease: Span,
    /// A stream that has been silent this long is opened anew.
    idle_timeout: Span,
}

impl Default for RawPull {
    fn default() -> Self {
        let flow = FlowControl::default();
        Self {
            parallelism: 1,
            max_outstanding_messages: flow.max_messages,
            max_outstanding_bytes: Size(flow.max_bytes),
            max_lease: Span(flow.max_lease),
            lease: Span(flow.lease),
            idle_timeout: Span(flow.idle_timeout),
        }
    }
}

pub(super) fn read(reader: &mut Reader, root: &mut Section<'_>) -> PubsubSettings {
    let mut section = reader.section(root, "pubsub");
    let raw: RawPubsub = reader.read(&mut section).unwrap_or_default();
    let key =
        raw.credentials_file.as_ref().and_then(|path| reader.secret_file(&section, "credentials_file", path));
    if let Some(Err(error)) = key.map(|key| Account::parse(&key)) {
        reader.report(&section, "credentials_file", error);
    }
    let file = raw.credentials_file.map(|path| reader.path(&section, "credentials_file", &path));
    let account = Account { file, impersonate: raw.impersonate };
    let access =
        Access::to_pubsub(raw.endpoint.as_deref(), account, reader.environment()).unwrap_or_else(|error| {
            reader.report(&section, "endpoint", error);
            Access::new("localhost", Account::default()).expect("a valid endpoint")
        });
    let url = raw.url.as_ref().and_then(|url| Url::parse(url.trim()).ok());
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
    if raw.url.is_some() && url.is_none() {
        reader.report(&section, "url", "must be a whole URL such as \"https://hooks.example.com\"");
    }
    let project = raw.project.map(|project| project.trim().trim_start_matches("projects/").to_owned());
    if project.as_deref().is_some_and(|project| !is_project(project)) {
        reader.report(&section, "project", "must be a project's id, such as \"my-project\"");
    }
    let usual_project =
        reader.environment().get("GOOGLE_CLOUD_PROJECT").filter(|id| is_project(id)).map(Into::into);
    PubsubSettings { url, project, usual_project, project_number: raw.project_number, access }
}

pub(super) fn read_pull(reader: &mut Reader, section: &Section<'_>, raw: RawPull) -> PullSettings {
    let parallelism = raw.parallelism;
    let flow = FlowControl {
        max_messages: raw.max_outstanding_messages / parallelism.max(1),
        max_bytes: raw.max_outstanding_bytes.0.div_ceil(parallelism.max(1)),
        max_lease: raw.max_lease.0,
        lease: raw.lease.0,
        idle_timeout: raw.idle_timeout.0,
        max_retained: 0,
    };
    let rules = [
        ((1..=64).contains(&parallelism), "parallelism must be from 1 to 64"),
        (flow.max_messages > 0, "max_outstanding_messages must be at least 1 for each stream"),
        ((10..=600).contains(&flow.lease.as_secs()), "lease must be from 10s to 600s"),
        (
            flow.max_lease.min(flow.idle_timeout).as_secs() > 0,
            "max_lease and idle_timeout must be at least 1s",
        ),
    ];
    rules
        .into_iter()
        .filter(|(is_met, _)| !is_met)
        .for_each(|(_, rule)| reader.report(section, "pull", rule));
    PullSettings { parallelism, flow }
}

pub(super) fn check_route(
    reader: &mut Reader,
    section: &Section<'_>,
    route: &RouteSettings,
    pubsub: &PubsubSettings,
) {
    let apply = &route.apply;
    let within = |span: Option<Span>, range: std::ops::RangeInclusive<Duration>| {
        span.is_none_or(|span| range.contains(&span.0))
    };
    let backoff = apply.max_backoff.map_or(Duration::from_secs(600), |span| span.0);
    let rules = [
        (route.topic.is_some() || !section.table.contains_key("apply"), "needs the route to name its topic"),
        (within(apply.retention, DAY / 144..=DAY * 31), "retention must be from 10m to 31d"),
        (within(apply.max_backoff, Duration::ZERO..=DAY / 144), "max_backoff must be at most 600s"),
        (
            within(apply.min_backoff, Duration::ZERO..=backoff),
            "min_backoff must be at most max_backoff, and 600s",
        ),
        (
            apply.max_attempts.is_none_or(|attempts| attempts == 0 || (5..=100).contains(&attempts)),
            "max_attempts must be 5 to 100, or 0",
        ),
        (
            within(apply.expiry, apply.retention.map_or(DAY * 7, |span| span.0.max(DAY))..=Duration::MAX),
            "expiry must be at least 1d, and no shorter than retention",
        ),
        (apply.filter.as_ref().is_none_or(|filter| filter.len() <= 256), "filter must be at most 256 bytes"),
    ];
    rules
        .into_iter()
        .filter(|(is_met, _)| !is_met)
        .for_each(|(_, rule)| reader.report(section, "apply", rule));
    let project = pubsub.project(Some(route)).or(Some("project"));
    let names = [
        (&apply.name, ResourceName::subscription as fn(_, _) -> _),
        (&apply.dead_letter_topic, ResourceName::topic),
    ];
    for error in names.into_iter().filter_map(|(text, parse)| parse(text.as_deref()?, project).err()) {
        reader.report(section, "apply", error);
    }
    if route.pull.is_none() {
        return;
    }
    let message = match pubsub.pulled_by(route) {
        _ if route.subscriptions.iter().any(|pattern| pattern.as_str().contains('*')) => {
            "cannot have a * with pull".into()
        }
        Ok(names) if names.is_empty() => "is required with pull, unless the route names its topic".into(),
        Ok(_) => return,
        Err(error) => error.to_string(),
    };
    reader.report(section, "subscriptions", message);
}
