//! The subscription that a route calls for. The defaults are those of the Terraform module.

use std::time::Duration;

use google_cloud_pubsub::model::push_config::{NoWrapper, OidcToken};
use google_cloud_pubsub::model::{DeadLetterPolicy, ExpirationPolicy, PushConfig, RetryPolicy, Subscription};

use super::{DAY, Error, duration, is_paused, time};
use crate::auth::Mode;
use crate::config::Config;
use crate::message::ResourceName;
use crate::pipeline::{Format, RouteSettings};

pub(super) const MIN_BACKOFF: Duration = Duration::from_secs(10);
pub(super) const MAX_BACKOFF: Duration = Duration::from_secs(600);
pub(super) const MAX_ATTEMPTS: u8 = 100;
const RETENTION: Duration = Duration::from_secs(7 * 86_400);

/// The path that the route's pushes go to.
pub(super) fn path(route: &RouteSettings) -> &str {
    route.path.as_deref().unwrap_or("/push")
}

pub(super) fn endpoint(route: &RouteSettings, config: &Config) -> Result<String, Error> {
    let advice = "where Pub/Sub reaches this service is unknown; set pubsub.url, or give --url";
    let mut url = config.pubsub.url.clone().ok_or_else(|| Error::Config(advice.into()))?;
    let base = url.path().trim_end_matches('/').to_owned();
    // The whole endpoint may have been pasted.
    if !base.ends_with(path(route)) && (route.path.is_some() || base.is_empty()) {
        url.set_path(&format!("{base}{}", path(route)));
    }
    Ok(url.into())
}

pub(super) fn build_push_config(
    route: &RouteSettings,
    config: &Config,
    existing: Option<&PushConfig>,
) -> Result<PushConfig, Error> {
    if route.pull.is_some() {
        return Ok(PushConfig::new());
    }
    let endpoint = endpoint(route, config)?;
    if !endpoint.starts_with("https:") && !config.pubsub.access.is_emulator {
        return Err(Error::Config("Pub/Sub pushes only to https; change pubsub.url".into()));
    }
    let push = push_to(endpoint, route, config, existing);
    if push.oidc_token().is_some_and(|token| token.audience.is_empty()) {
        return Err(Error::Config(
            "behind IAP the audience is the OAuth client's id; set apply.audience".into(),
        ));
    }
    Ok(push)
}

/// Of several accounts or audiences, one that is in use stays.
pub(super) fn push_to(
    endpoint: String,
    route: &RouteSettings,
    config: &Config,
    existing: Option<&PushConfig>,
) -> PushConfig {
    let mut push = PushConfig::new().set_push_endpoint(endpoint);
    if route.format == Format::Unwrapped {
        push = push.set_no_wrapper(NoWrapper::new().set_write_metadata(true));
    }
    if config.auth.mode == Mode::None || config.pubsub.access.is_emulator {
        return push;
    }
    let old = existing.and_then(PushConfig::oidc_token);
    let choose = |allowed: &[String], old: Option<&String>| {
        old.filter(|old| allowed.contains(old)).or(allowed.first()).cloned().unwrap_or_default()
    };
    let audience = match (&route.apply.audience, config.auth.mode) {
        (Some(audience), _) => audience.clone(),
        (None, Mode::Iap) => old.map(|old| old.audience.clone()).unwrap_or_default(),
        (None, _) => choose(&route.audiences, old.map(|old| &old.audience)),
    };
    let account = choose(&route.accounts, old.map(|old| &old.service_account_email));
    push.set_oidc_token(OidcToken::new().set_service_account_email(account).set_audience(audience))
}

/// Pub/Sub's least is 10 s.
pub(super) fn ack_deadline(route: &RouteSettings) -> i32 {
    (route.ack_deadline.as_secs_f64().ceil() as i32).max(10)
}

pub(super) fn dead_letter_topic(name: &ResourceName) -> String {
    format!("{}.dead-letter", name.as_topic())
}

/// What the route does not speak of is as in `existing`.
pub(super) fn build_subscription(
    name: &ResourceName,
    route: &RouteSettings,
    config: &Config,
    existing: Option<&Subscription>,
) -> Result<Subscription, Error> {
    let apply = &route.apply;
    let mut desired = existing.cloned().unwrap_or_default();
    desired.name = name.to_string();
    desired.topic = route.topic.clone().unwrap_or_default();
    desired.ack_deadline_seconds = ack_deadline(route);
    desired.filter = apply.filter.clone().unwrap_or(desired.filter);
    desired.enable_message_ordering = apply.ordered.unwrap_or(desired.enable_message_ordering);
    if !is_paused(&desired) {
        desired.push_config = Some(build_push_config(route, config, desired.push_config.as_ref())?);
    }
    let max_backoff = apply.max_backoff.map_or(MAX_BACKOFF, |span| span.0);
    let min_backoff = apply.min_backoff.map_or(MIN_BACKOFF.min(max_backoff), |span| span.0);
    desired.retry_policy = Some(
        RetryPolicy::new()
            .set_minimum_backoff(duration(min_backoff))
            .set_maximum_backoff(duration(max_backoff)),
    );

    let old_topic = desired.dead_letter_policy.take().map(|policy| policy.dead_letter_topic);
    let topic = apply.dead_letter_topic.clone().or(old_topic).unwrap_or_else(|| dead_letter_topic(name));
    let attempts = apply.max_attempts.unwrap_or(MAX_ATTEMPTS);
    if attempts > 0 {
        let topic = ResourceName::topic(&topic, Some(name.project()))?;
        desired.dead_letter_policy =
            Some(DeadLetterPolicy::new().set_dead_letter_topic(&topic).set_max_delivery_attempts(attempts));
    }
    desired.retain_acked_messages = apply.retain_acked.unwrap_or(true);
    // The emulator refuses a retention over 7 days, and any update of the expiration policy.
    if !config.pubsub.access.is_emulator {
        let at_least_a_week =
            desired.message_retention_duration.map_or(RETENTION, |old| time(old).max(RETENTION));
        desired.message_retention_duration =
            Some(duration(apply.retention.map_or(at_least_a_week, |span| span.0)));
        desired.expiration_policy =
            Some(ExpirationPolicy::new().set_or_clear_ttl(apply.expiry.map(|span| duration(span.0))));
    }
    Ok(desired)
}

/// A topic with no subscription drops what it is sent.
pub(super) fn build_dead_letter_subscription(
    dead_letter_topic: &ResourceName,
    config: &Config,
) -> Subscription {
    let subscription =
        Subscription::new().set_name(&dead_letter_topic.as_subscription()).set_topic(dead_letter_topic);
    if config.pubsub.access.is_emulator {
        return subscription;
    }
    subscription
        .set_message_retention_duration(duration(DAY * 31))
        .set_expiration_policy(ExpirationPolicy::new())
}
