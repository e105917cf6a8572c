//! The part of the running state that comes from one reading of the configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use tokio_util::task::TaskTracker;

use super::status::RouteStatus;
use super::{PipelineSettings, Route, RouteSettings, Router, SchemaCache, SchemaResolver};
use crate::admission::{QuotaKey, QuotaName, ResourceLimiter, RouteQuota};
use crate::auth::Authenticator;
use crate::delivery::SinkHandle;
use crate::gcp::PubsubSettings;
use crate::message::Cause;
use crate::sink::SinkSettings;
use crate::telemetry::Telemetry;

#[derive(Debug, thiserror::Error)]
#[error("sink \"{name}\": {cause}")]
pub(crate) struct OpenSinkError {
    pub(crate) name: String,
    pub(crate) cause: Cause,
}

pub(crate) struct ConfigSnapshot {
    pub(crate) router: Router,
    pub(crate) authenticator: Arc<Authenticator>,
    pub(crate) sinks: BTreeMap<String, Arc<SinkHandle>>,
    pub(crate) pubsub: PubsubSettings,
    /// Present if any route fetches schema revisions.
    schema_cache: Option<Arc<SchemaCache>>,
    accounts: HashMap<String, QuotaKey>,
    /// For messages that come with no token.
    anonymous: QuotaKey,
}

impl ConfigSnapshot {
    /// What has not changed since `previous` is taken over from it.
    pub(crate) async fn open(
        config: PipelineSettings,
        limiter: &ResourceLimiter,
        workers: &TaskTracker,
        telemetry: &Telemetry,
        previous: Option<&Self>,
    ) -> Result<Self, OpenSinkError> {
        let unchanged =
            previous.map(|previous| &previous.authenticator).filter(|old| *old.settings() == config.auth);
        let authenticator = unchanged.cloned().unwrap_or_else(|| Arc::new(Authenticator::start(config.auth)));
        let mut sinks = BTreeMap::new();
        for (name, settings) in config.sinks {
            let old = previous.and_then(|previous| previous.sinks.get(&name));
            let sink = open_sink(&name, settings, old, |settings| {
                SinkHandle::start(&name, settings, workers, telemetry)
            })
            .await?;
            sinks.insert(name, sink);
        }

        let emails: BTreeSet<&String> = config.routes.iter().flat_map(|route| &route.accounts).collect();
        let quota_key =
            |email: &String| limiter.quota_key(QuotaName::Account(email.clone()), emails.len() > 1);
        let accounts = emails.iter().map(|&email| (email.clone(), quota_key(email))).collect();
        let quotas = build_route_quotas(&config.routes, limiter);
        let mut schema_cache = previous
            .filter(|previous| previous.pubsub.access == config.pubsub.access)
            .and_then(|previous| previous.schema_cache.clone());
        let route = |(settings, quota): (RouteSettings, RouteQuota)| {
            let route_sinks = settings.sinks.iter().map(|name| Arc::clone(&sinks[name])).collect();
            let quarantine = settings.quarantine.as_ref().map(|name| Arc::clone(&sinks[name]));
            let old = previous.and_then(|previous| previous.router.named(&settings.name));
            let status =
                old.map_or_else(|| Arc::new(RouteStatus::new(&settings.name)), |old| Arc::clone(&old.status));
            status.set_paused_in_config(settings.paused);
            let instruments = telemetry.instruments.route(&settings.name);
            let schema_resolver = SchemaResolver::new(&settings, &config.pubsub, &mut schema_cache);
            Arc::new(Route {
                settings,
                sinks: route_sinks,
                quarantine,
                schema_resolver,
                status,
                instruments,
                quota,
                last_early_nack: None.into(),
            })
        };
        let router = Router::new(config.routes.into_iter().zip(quotas).map(route).collect(), limiter);
        Ok(Self {
            router,
            authenticator,
            sinks,
            pubsub: config.pubsub,
            schema_cache,
            accounts,
            anonymous: limiter.quota_key(QuotaName::Anonymous, false),
        })
    }

    /// The quota that a sender's requests count against.
    pub(crate) fn account(&self, email: Option<&str>) -> QuotaKey {
        email.and_then(|email| self.accounts.get(email)).copied().unwrap_or(self.anonymous)
    }
}

async fn open_sink(
    name: &str,
    mut settings: SinkSettings,
    old: Option<&Arc<SinkHandle>>,
    start: impl FnOnce(SinkSettings) -> SinkHandle,
) -> Result<Arc<SinkHandle>, OpenSinkError> {
    let Some(old) = old.filter(|old| old.settings().fingerprint == settings.fingerprint) else {
        settings.sink.open().await.map_err(|cause| OpenSinkError { name: name.into(), cause })?;
        return Ok(Arc::new(start(settings)));
    };
    if (old.settings().limits, old.settings().deadline) == (settings.limits, settings.deadline) {
        return Ok(Arc::clone(old));
    }
    // Only the limits or the deadline changed: the sink stays open, and its tracked writes stay valid.
    settings.sink = Arc::clone(&old.settings().sink);
    let mut sink = start(settings);
    sink.destination = old.destination;
    sink.quarantine = old.quarantine;
    Ok(Arc::new(sink))
}

/// Routes with the same sinks stall together, so they share one quota.
fn build_route_quotas(routes: &[RouteSettings], limiter: &ResourceLimiter) -> Vec<RouteQuota> {
    let group = |route: &RouteSettings| QuotaName::Sinks(route.sinks.iter().cloned().collect());
    let mut members = HashMap::<QuotaName, usize>::default();
    routes.iter().for_each(|route| *members.entry(group(route)).or_default() += 1);
    let quota = |route: &RouteSettings| RouteQuota {
        sinks: limiter.quota_key(group(route), members.len() > 1),
        route: limiter.quota_key(QuotaName::Route(route.name.clone()), members[&group(route)] > 1),
        max_messages: route.max_outstanding_messages,
    };
    routes.iter().map(quota).collect()
}
