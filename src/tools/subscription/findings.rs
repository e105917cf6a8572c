//! Where a subscription and its route disagree, or would lose or hold up messages, and the command that mends it.

use std::time::Duration;

use google_cloud_pubsub::model::{PushConfig, Subscription};
use serde::Serialize;

use super::{
    DAY, Error, Found, Grant, SubscriptionManager, desired, endpoint, format_duration, is_paused, time,
    without_query,
};
use crate::auth::Mode;
use crate::config::Config;
use crate::gcp::Access;
use crate::message::ResourceName;
use crate::net::backoff::Backoff;
use crate::pipeline::{Format, RouteSettings, normal_path};

/// All that delays a redelivery when there is no retry policy.
const PUSH_BACKOFF: Backoff = Backoff { min: Duration::from_millis(100), max: Duration::from_secs(60) };
/// A deploy or a failover takes this long.
const SHORT_OUTAGE: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) level: Level,
    pub(crate) text: String,
    /// A shell command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fix: Option<String>,
}

impl Finding {
    pub(crate) fn new(level: Level, text: impl ToString) -> Self {
        Self { level, text: text.to_string(), fix: None }
    }

    /// `words` follow `gcloud pubsub`. Several calls chain their commands.
    fn with_fix(mut self, words: &[&str]) -> Self {
        let is_plain =
            |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:=@".contains(&byte));
        let quote = |word: &&str| {
            if is_plain(word) {
                (*word).into()
            } else {
                shlex::try_quote(word).unwrap_or_default().into_owned()
            }
        };
        let command = format!("gcloud pubsub {}", words.iter().map(quote).collect::<Vec<_>>().join(" "));
        self.fix = Some(self.fix.into_iter().chain([command]).collect::<Vec<_>>().join(" && "));
        self
    }

    fn with_update(self, subscription: &Subscription, flags: &[&str]) -> Self {
        self.with_fix(&[&["subscriptions", "update", &subscription.name], flags].concat())
    }

    fn keep_dead_letters(self, topic: &ResourceName, is_emulator: bool) -> Self {
        let name = topic.as_subscription().to_string();
        let topic_flag = format!("--topic={topic}");
        let mut words = vec!["subscriptions", "create", &name, &topic_flag];
        if !is_emulator {
            words.extend(["--expiration-period=never", "--message-retention-duration=31d"]);
        }
        self.with_fix(&words)
    }

    /// `gcloud` ignores PUBSUB_EMULATOR_HOST, and would change the real project of the same name.
    fn target_emulator(&mut self, access: &Access) {
        if let Some(fix) = self.fix.as_mut().filter(|fix| fix.starts_with("gcloud ")) {
            let endpoint = access.url();
            *fix = format!(
                "(export CLOUDSDK_API_ENDPOINT_OVERRIDES_PUBSUB={endpoint} CLOUDSDK_AUTH_DISABLE_CREDENTIALS=true; {fix})"
            );
        }
    }
}

impl SubscriptionManager<'_> {
    pub(crate) async fn examine(&mut self, route: &RouteSettings, found: &Found) -> Vec<Finding> {
        let Some(subscription) = &found.existing else {
            let fix = route.topic.is_some().then(|| "pushweir subscriptions apply".into());
            return vec![Finding {
                fix,
                ..Finding::new(Level::Problem, self.admin.missing(&found.name).await)
            }];
        };
        let mut findings = check_delivery(subscription, route, self.config);
        findings.extend(check_policies(subscription, &found.name, route, self.admin.is_emulator()));
        if let Some(policy) = &subscription.dead_letter_policy {
            let checked =
                self.check_dead_letters(&found.name, &policy.dead_letter_topic, &mut findings).await;
            let unknown =
                |error| Finding::new(Level::Warning, format!("dead-lettering could not be checked: {error}"));
            findings.extend(checked.err().map(unknown));
        }
        if self.admin.is_emulator() {
            findings.iter_mut().for_each(|finding| finding.target_emulator(&self.config.pubsub.access));
        }
        findings
    }

    async fn check_dead_letters(
        &mut self,
        name: &ResourceName,
        topic: &str,
        findings: &mut Vec<Finding>,
    ) -> Result<(), Error> {
        let topic = ResourceName::topic(topic, None)?;
        match self.admin.subscribers(&topic).await? {
            Some(subscribers) if !subscribers.is_empty() => {}
            Some(_) => findings.push(
                Finding::new(
                    Level::Problem,
                    format!("{topic} has no subscription, so dead letters are lost"),
                )
                .keep_dead_letters(&topic, self.admin.is_emulator()),
            ),
            None => findings.push(
                Finding::new(Level::Problem, format!("its dead-letter topic {topic} does not exist"))
                    .with_fix(&["topics", "create", &topic.to_string()])
                    .keep_dead_letters(&topic, self.admin.is_emulator()),
            ),
        }
        for Grant { resource, role, member } in self.missing_grants(name, &topic).await? {
            let text = format!(
                "Pub/Sub lacks {role} on {resource}; unless it has it on the project, nothing is dead-lettered"
            );
            let name = resource.to_string();
            let member = format!("--member={member}");
            let role = format!("--role={role}");
            findings.push(Finding::new(Level::Problem, text).with_fix(&[
                resource.collection(),
                "add-iam-policy-binding",
                &name,
                &member,
                &role,
            ]));
        }
        Ok(())
    }
}

/// Whether its messages get to the route, and past its checks.
fn check_delivery(subscription: &Subscription, route: &RouteSettings, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if subscription.detached || subscription.topic == "_deleted-topic_" {
        findings.push(Finding::new(
            Level::Problem,
            "it is detached from its topic, and gets no messages; make a new one",
        ));
    } else if let Some(topic) = route.topic.as_ref().filter(|topic| **topic != subscription.topic) {
        let text = format!(
            "its topic is {}, and the route's records say {topic}; mend the route's topic",
            subscription.topic
        );
        findings.push(Finding::new(Level::Problem, text));
    }
    let modify = ["subscriptions", "modify-push-config", &subscription.name];
    let (push, url) = match (subscription.push_config.as_ref().zip(endpoint(subscription)), &route.pull) {
        (None, Some(_)) => return findings,
        (Some(_), Some(_)) => {
            let finding = Finding::new(Level::Problem, "it pushes, and the route pulls");
            findings.push(finding.with_fix(&[&modify[..], &["--push-endpoint="]].concat()));
            return findings;
        }
        (None, None) => {
            let (level, text) = if is_paused(subscription) {
                (Level::Warning, "it is paused")
            } else {
                (Level::Problem, "it does not push")
            };
            let fix = shlex::try_join(["pushweir", "subscriptions", "resume", &route.name]).ok();
            findings.push(Finding { fix, ..Finding::new(level, text) });
            return findings;
        }
        (Some(pushing), None) => pushing,
    };
    if config.pubsub.access.is_emulator && config.auth.mode != Mode::None {
        let text = "the emulator sends no token, so each push gets 401; set auth.mode = \"none\"";
        findings.push(Finding::new(Level::Problem, text));
    }
    let own_url =
        desired::endpoint(route, config).ok().filter(|own| without_query(own) != without_query(url));
    let mut mismatches = push_mismatches(subscription, push, route, config);
    let reached =
        reqwest::Url::parse(url).ok().map(|url| normal_path(url.path()).into_owned()).unwrap_or_default();
    let receiving_route = config.find_route(&reached, &subscription.name);
    let corrected_url = match own_url {
        Some(own) => {
            mismatches.push(format!("it pushes to {}, not to {}", without_query(url), without_query(&own)));
            own
        }
        None if config.pubsub.url.is_none()
            && receiving_route.is_none_or(|receiving_route| receiving_route.name != route.name) =>
        {
            mismatches
                .push(format!("it pushes to the path {reached}, where this route does not get its messages"));
            reqwest::Url::parse(url)
                .and_then(|url| url.join(desired::path(route)))
                .map_or(url.into(), Into::into)
        }
        None => url.into(),
    };
    let flags = push_flags(&desired::push_to(corrected_url, route, config, Some(push)));
    let command: Vec<_> = modify.into_iter().chain(flags.iter().map(String::as_str)).collect();
    findings.extend(mismatches.into_iter().map(|text| Finding::new(Level::Problem, text).with_fix(&command)));

    let actual = subscription.ack_deadline_seconds;
    let expected = desired::ack_deadline(route);
    let (level, effect) = match actual.cmp(&expected) {
        std::cmp::Ordering::Equal => return findings,
        std::cmp::Ordering::Less => (Level::Problem, "so Pub/Sub gives up on pushes that are still held"),
        std::cmp::Ordering::Greater => {
            (Level::Warning, "so pushes are refused sooner than need be; raise the route's ack_deadline, or")
        }
    };
    let text = format!("its ack deadline is {actual}s and the route's is {expected}s, {effect}");
    findings
        .push(Finding::new(level, text).with_update(subscription, &[&format!("--ack-deadline={expected}")]));
    findings
}

fn push_mismatches(
    subscription: &Subscription,
    push: &PushConfig,
    route: &RouteSettings,
    config: &Config,
) -> Vec<String> {
    let mut mismatches = Vec::from_iter(match (push.no_wrapper(), route.format) {
        (Some(_), Format::Wrapped) => {
            Some("it unwraps payloads, and the route's format is \"wrapped\"".to_owned())
        }
        (None, Format::Unwrapped) => {
            Some("it wraps payloads, so the route would store envelopes as data".into())
        }
        (Some(unwrapped), _) if !unwrapped.write_metadata => {
            Some("it sends no metadata, so messages lose their ids, attributes and subscription".into())
        }
        _ => None,
    });
    if config.auth.mode == Mode::None || config.pubsub.access.is_emulator {
        return mismatches;
    }
    let Some(token) = push.oidc_token() else {
        mismatches.push("it sends no token, so each push gets 401".into());
        return mismatches;
    };
    let audience =
        if token.audience.is_empty() { endpoint(subscription).unwrap_or_default() } else { &token.audience };
    let is_expected = match (&route.apply.audience, config.auth.mode) {
        (Some(expected), Mode::Iap) => expected == audience,
        (None, Mode::Iap) => true,
        _ => route.audiences.iter().any(|expected| expected == audience),
    };
    if !is_expected {
        mismatches.push(format!(
            "its audience is {audience:?}, and the route expects {:?}, so each push gets 401",
            route.audiences
        ));
    }
    if !route.accounts.contains(&token.service_account_email.to_lowercase()) {
        let account = &token.service_account_email;
        mismatches.push(format!(
            "its account {account} is not in the route's service_accounts, so each push gets 403"
        ));
    }
    mismatches
}

fn push_flags(push: &PushConfig) -> Vec<String> {
    // A query may hold a secret.
    let endpoint = push.push_endpoint.split_once('?').map(|(url, _)| format!("{url}?PUT-ITS-QUERY-HERE"));
    let mut flags = vec![format!("--push-endpoint={}", endpoint.as_ref().unwrap_or(&push.push_endpoint))];
    if let Some(token) = push.oidc_token() {
        flags.push(format!("--push-auth-service-account={}", token.service_account_email));
        flags.push(format!("--push-auth-token-audience={}", token.audience));
    }
    if push.no_wrapper().is_some() {
        flags.extend(["--push-no-wrapper", "--push-no-wrapper-write-metadata"].map(Into::into));
    }
    flags
}

/// What becomes of its messages when things go wrong.
fn check_policies(
    subscription: &Subscription,
    name: &ResourceName,
    route: &RouteSettings,
    is_emulator: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let ttl = subscription.expiration_policy.as_ref().map_or(Some(DAY * 31), |policy| policy.ttl.map(time));
    if let Some(ttl) = ttl.filter(|_| !is_emulator) {
        let text =
            format!("it is deleted, with its messages, after {} with no activity", format_duration(ttl));
        findings.push(
            Finding::new(Level::Warning, text).with_update(subscription, &["--expiration-period=never"]),
        );
    }
    let backoff = ["--min-retry-delay=10s", "--max-retry-delay=600s"];
    if subscription.retry_policy.is_none() {
        let text = "it has no retry policy, so a nacked message comes straight back";
        findings.push(Finding::new(Level::Warning, text).with_update(subscription, &backoff));
    }
    let attempts = format!("--max-delivery-attempts={}", desired::MAX_ATTEMPTS);
    if let Some(policy) = &subscription.dead_letter_policy {
        let RetryBudget { attempts: count, outage } = estimate_retry_budget(subscription);
        let text =
            format!("its {count} attempts last through an outage of about {}", format_duration(outage));
        findings.push(if outage < SHORT_OUTAGE && route.pull.is_none() {
            let topic = format!("--dead-letter-topic={}", policy.dead_letter_topic);
            Finding::new(Level::Warning, text + "; then good messages are dead-lettered")
                .with_update(subscription, &[&topic, &attempts, backoff[0], backoff[1]])
        } else {
            Finding::new(Level::Ok, text)
        });
    } else if let (None, Ok(topic)) =
        (&route.quarantine, ResourceName::topic(&desired::dead_letter_topic(name), None))
    {
        let text = "it has no dead-letter policy and the route has no quarantine, so one unusable message slows it until \
                    retention ends, and is then lost. Give the route a quarantine, or";
        let finding = Finding::new(Level::Warning, text).with_fix(&["topics", "create", &topic.to_string()]);
        findings.push(
            finding
                .keep_dead_letters(&topic, is_emulator)
                .with_update(subscription, &[&format!("--dead-letter-topic={topic}"), &attempts]),
        );
    }
    findings
}

struct RetryBudget {
    attempts: u32,
    /// The time from the first attempt to the last.
    outage: Duration,
}

/// Assumes that the delay doubles. Google says only that it grows exponentially.
fn estimate_retry_budget(subscription: &Subscription) -> RetryBudget {
    let attempts = subscription.dead_letter_policy.as_ref().map_or(0, |policy| policy.max_delivery_attempts);
    let attempts = attempts.clamp(5, 100) as u32;
    let policy = subscription.retry_policy.as_ref();
    let min =
        policy.map_or(Duration::ZERO, |policy| policy.minimum_backoff.map_or(desired::MIN_BACKOFF, time));
    let max =
        policy.map_or(PUSH_BACKOFF.max, |policy| policy.maximum_backoff.map_or(desired::MAX_BACKOFF, time));
    let backoff = Backoff { min: min.max(PUSH_BACKOFF.min), max };
    let outage = (1..attempts).map(|failure_count| backoff.delay_without_jitter(failure_count)).sum();
    RetryBudget { attempts, outage }
}

#[cfg(test)]
mod tests {
    use google_cloud_pubsub::model::{DeadLetterPolicy, RetryPolicy};

    use super::*;

    #[test]
    fn googles_defaults_last_seconds_and_ours_most_of_a_day() {
        let with = |attempts| {
            Subscription::new()
                .set_dead_letter_policy(DeadLetterPolicy::new().set_max_delivery_attempts(attempts))
        };
        assert_eq!(format_duration(estimate_retry_budget(&with(0)).outage), "1s 500ms");
        assert_eq!(
            format_duration(estimate_retry_budget(&with(100).set_retry_policy(RetryPolicy::new())).outage),
            "15h 40m"
        );
    }
}
