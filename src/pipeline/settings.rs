//! The validated settings of routes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Pattern;
use crate::auth::AuthSettings;
use crate::gcp::PubsubSettings;
use crate::message::{InvalidResourceName, ResourceName, project_segment};
use crate::settings::Span;
use crate::sink::SinkSettings;
use crate::transform::Transformer;

/// The part of a configuration that a reload can change.
pub(crate) struct PipelineSettings {
    pub(crate) auth: AuthSettings,
    pub(crate) pubsub: PubsubSettings,
    pub(crate) routes: Vec<RouteSettings>,
    pub(crate) sinks: BTreeMap<String, SinkSettings>,
}

#[derive(Clone)]
pub(crate) struct RouteSettings {
    pub(crate) name: String,
    pub(crate) path: Option<String>,
    /// Empty for any subscription.
    pub(crate) subscriptions: Vec<Pattern>,
    pub(crate) audiences: Vec<String>,
    pub(crate) accounts: Vec<String>,
    pub(crate) topic: Option<String>,
    pub(crate) format: Format,
    pub(crate) ack_deadline: Duration,
    pub(crate) max_outstanding_messages: Option<usize>,
    pub(crate) transformer: Arc<Transformer>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) dedup_window: Duration,
    pub(crate) sinks: Vec<String>,
    pub(crate) quarantine: Option<String>,
    pub(crate) fail_after: Option<u32>,
    pub(crate) paused: bool,
    pub(crate) pull: Option<PullSettings>,
    pub(crate) apply: Arc<Apply>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    /// Pub/Sub's envelope, or a CloudEvent.
    #[default]
    Wrapped,
    /// The body is the payload, and headers are the metadata.
    Unwrapped,
}

/// What `pushweir subscriptions apply` makes of the route's subscription. A default never takes away from one that
/// exists.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Apply {
    /// Default: the one in `subscriptions`, else "pushweir-ROUTE".
    pub(crate) name: Option<String>,
    /// Deliver in order for each ordering key. Default: false.
    pub(crate) ordered: Option<bool>,
    /// Pub/Sub's own filter on attributes, which is not CEL. Default: none.
    pub(crate) filter: Option<String>,
    /// From "10m" to "31d". Default: "7d".
    pub(crate) retention: Option<Span>,
    /// Keep acked messages, so that a seek can replay them. Default: true.
    pub(crate) retain_acked: Option<bool>,
    /// The first delay before a redelivery. Default: "10s".
    pub(crate) min_backoff: Option<Span>,
    /// The longest. Default: "600s".
    pub(crate) max_backoff: Option<Span>,
    /// Before a message is dead-lettered: 5 to 100, or 0 for never. Default: 100.
    pub(crate) max_attempts: Option<u8>,
    /// Default: "SUBSCRIPTION.dead-letter", which is made.
    pub(crate) dead_letter_topic: Option<String>,
    /// Delete the subscription when it has been idle this long. Default: never.
    pub(crate) expiry: Option<Span>,
    /// For `auth.mode = "iap"`: the OAuth client's id. Default: the route's audience.
    pub(crate) audience: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) struct PullSettings {
    pub(crate) parallelism: usize,
    /// For each stream.
    pub(crate) flow: FlowControl,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FlowControl {
    pub(crate) max_messages: usize,
    pub(crate) max_bytes: usize,
    pub(crate) max_lease: Duration,
    pub(crate) lease: Duration,
    pub(crate) idle_timeout: Duration,
    /// How many messages may be retained unacked. Pub/Sub counts them as outstanding, so they are added to its limit.
    pub(crate) max_retained: usize,
}

impl Default for FlowControl {
    fn default() -> Self {
        Self {
            max_messages: 2000,
            max_bytes: 32 << 20,
            max_lease: Duration::from_secs(3600),
            lease: Duration::from_secs(60),
            idle_timeout: Duration::from_secs(300),
            max_retained: 0,
        }
    }
}

impl PubsubSettings {
    /// The project in which short names are resolved.
    pub(crate) fn project<'a>(&'a self, route: Option<&'a RouteSettings>) -> Option<&'a str> {
        let of_topic = route.and_then(|route| project_segment(route.topic.as_ref()?));
        self.project.as_deref().or(of_topic).or(self.usual_project.as_deref())
    }

    /// The subscriptions that a route names outright.
    pub(crate) fn named_by(&self, route: &RouteSettings) -> Result<Vec<ResourceName>, InvalidResourceName> {
        let exact =
            route.subscriptions.iter().map(|pattern| pattern.as_str()).filter(|text| !text.contains('*'));
        let names = exact
            .chain(route.apply.name.as_deref())
            .map(|text| ResourceName::subscription(text, self.project(Some(route))));
        Ok(names.collect::<Result<std::collections::BTreeSet<_>, _>>()?.into_iter().collect())
    }

    /// The subscription of a route that names a topic and nothing more.
    pub(crate) fn default_for(
        &self,
        route: &RouteSettings,
    ) -> Option<Result<ResourceName, InvalidResourceName>> {
        (route.topic.is_some() && route.subscriptions.is_empty() && route.apply.name.is_none()).then(|| {
            ResourceName::subscription(&format!("pushweir-{}", route.name), self.project(Some(route)))
        })
    }

    /// What a pull route reads.
    pub(crate) fn pulled_by(&self, route: &RouteSettings) -> Result<Vec<ResourceName>, InvalidResourceName> {
        self.default_for(route).map_or_else(|| self.named_by(route), |name| Ok(vec![name?]))
    }
}
