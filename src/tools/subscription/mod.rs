//! The real subscriptions of the routes: finding them, making them match, and saying what is wrong with them.

mod desired;
mod findings;
mod plan;
mod seek;

use std::collections::HashMap;
use std::time::Duration;

use google_cloud_pubsub::model::{PushConfig, Subscription};

use crate::config::Config;
use crate::gcp::{Admin, AdminError};
use crate::message::{InvalidResourceName, ResourceName, project_segment};
use crate::pipeline::RouteSettings;
pub(crate) use findings::{Finding, Level};
pub(crate) use seek::check_seek;

/// On a subscription that was paused. Its value stands for the route.
const PAUSED_LABEL: &str = "pushweir-paused";
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Admin(#[from] AdminError),
    #[error(transparent)]
    ResourceName(#[from] InvalidResourceName),
    /// What the configuration lacks.
    #[error("{0}")]
    Config(String),
}

/// The subscriptions of one configuration.
pub(crate) struct SubscriptionManager<'a> {
    pub(crate) admin: Admin,
    config: &'a Config,
    /// By project, so that many routes cost one listing.
    listings: HashMap<String, Vec<Subscription>>,
    agents: HashMap<String, String>,
}

/// A route's subscription, which may not exist.
pub(crate) struct Found {
    pub(crate) name: ResourceName,
    pub(crate) existing: Option<Subscription>,
}

impl<'a> SubscriptionManager<'a> {
    pub(crate) async fn connect(config: &'a Config) -> Result<Self, Error> {
        let admin = Admin::connect(&config.pubsub.access).await?;
        Ok(Self { admin, config, listings: HashMap::new(), agents: HashMap::new() })
    }

    /// Those that it names, those that match its patterns or push to its address, or else its default one.
    pub(crate) async fn find_for_route(&mut self, route: &RouteSettings) -> Result<Vec<Found>, Error> {
        let config = self.config;
        let mut found = Vec::new();
        for name in config.pubsub.named_by(route)? {
            found.push(Found { existing: self.admin.find(&name).await?, name });
        }
        let wildcards =
            route.subscriptions.iter().map(|pattern| pattern.as_str()).filter(|text| text.contains('*'));
        let takes_any = route.subscriptions.is_empty() && found.is_empty() && route.pull.is_none();
        for pattern in wildcards.chain(takes_any.then_some("")) {
            let project = project_segment(pattern).filter(|project| !project.contains('*'));
            let project = project.or(config.pubsub.project(Some(route))).ok_or_else(|| {
                Error::Config("its subscriptions cannot be found with no project; set pubsub.project".into())
            })?;
            if !self.listings.contains_key(project) {
                self.listings.insert(project.into(), self.admin.list(project).await?);
            }
            for subscription in self.listings[project].iter().filter(|listed| belongs(listed, route, config))
            {
                let name = ResourceName::subscription(&subscription.name, None)?;
                if found.iter().all(|known| known.name != name) {
                    found.push(Found { name, existing: Some(subscription.clone()) });
                }
            }
        }
        if let Some(name) = config.pubsub.default_for(route).filter(|_| found.is_empty()).transpose()? {
            found.push(Found { existing: self.admin.find(&name).await?, name });
        }
        Ok(found)
    }

    /// Pub/Sub's own account in a project, as an IAM member.
    async fn get_service_agent(&mut self, project: &str) -> Result<String, Error> {
        if !self.agents.contains_key(project) {
            let number = match self.config.pubsub.project_number.or(project.parse().ok()) {
                Some(number) => number,
                None => self.admin.project_number(project).await?,
            };
            let agent = format!("serviceAccount:service-{number}@gcp-sa-pubsub.iam.gserviceaccount.com");
            self.agents.insert(project.into(), agent);
        }
        Ok(self.agents[project].clone())
    }

    /// Of the two grants that dead-lettering needs, those that are not on their resources: where, what, and to whom.
    async fn missing_grants(
        &mut self,
        name: &ResourceName,
        topic: &ResourceName,
    ) -> Result<Vec<Grant>, Error> {
        let mut missing = Vec::new();
        for (resource, role) in [(topic, "roles/pubsub.publisher"), (name, "roles/pubsub.subscriber")] {
            if self.admin.is_emulator() {
                break;
            }
            let members =
                self.admin.members(resource, &[role, "roles/pubsub.editor", "roles/pubsub.admin"]).await?;
            let member = self.get_service_agent(name.project()).await?;
            missing.extend((!members.contains(&member)).then(|| Grant {
                resource: resource.clone(),
                role,
                member,
            }));
        }
        Ok(missing)
    }

    /// False if it was so already. A resumed one pushes as its route says now.
    pub(crate) async fn set_paused(
        &self,
        route: &RouteSettings,
        existing: &Subscription,
        paused: bool,
    ) -> Result<bool, Error> {
        // Also before a pause, which must not be one that cannot be undone.
        let push = desired::build_push_config(route, self.config, existing.push_config.as_ref())?;
        let mut labelled = existing.clone();
        if is_paused(existing) == paused && endpoint(existing).is_none() == paused {
            return Ok(false);
        }
        if self.admin.is_emulator() {
            let paused_push = PushConfig::new().set_attributes([(PAUSED_LABEL, pause_label_value(route))]);
            self.admin.set_push(&existing.name, if paused { paused_push } else { push }).await?;
            return Ok(true);
        }
        // The label is there whenever pushes are off, so that `apply` never resumes them.
        if paused {
            labelled.labels.insert(PAUSED_LABEL.into(), pause_label_value(route));
            self.admin.update(&labelled, &["labels"]).await?;
        }
        self.admin.set_push(&existing.name, if paused { Default::default() } else { push }).await?;
        if !paused && labelled.labels.remove(PAUSED_LABEL).is_some() {
            self.admin.update(&labelled, &["labels"]).await?;
        }
        Ok(true)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Grant {
    resource: ResourceName,
    role: &'static str,
    member: String,
}

/// Whether the route is the one that gets this subscription's messages.
pub(crate) fn belongs(subscription: &Subscription, route: &RouteSettings, config: &Config) -> bool {
    let name = subscription.name.as_str();
    if route.pull.is_some() {
        return config
            .pubsub
            .pulled_by(route)
            .is_ok_and(|names| names.iter().any(|own| own.to_string() == name));
    }
    let matching = || route.subscriptions.iter().filter(|pattern| pattern.matches(name));
    let own = desired::endpoint(route, config).ok();
    // A `*` can match a dead-letter subscription or another consumer's, which must not be taken over.
    let is_ours = match endpoint(subscription) {
        _ if matching().any(|pattern| !pattern.as_str().contains('*')) => true,
        Some(url) if matching().next().is_some() => own.is_none_or(|own| parse_host(&own) == parse_host(url)),
        Some(url) => {
            own.is_some_and(|own| without_query(url) == without_query(&own))
                && route.topic.as_ref().is_none_or(|topic| *topic == subscription.topic)
        }
        None => find_pause_marker(subscription) == Some(&pause_label_value(route)),
    };
    is_ours
        && config
            .find_route(desired::path(route), name)
            .is_some_and(|receiving_route| receiving_route.name == route.name)
}

fn parse_host(url: &str) -> Option<&str> {
    url.split(['/', '?']).nth(2)
}

fn without_query(url: &str) -> &str {
    url.split('?').next().unwrap_or(url).trim_end_matches('/')
}

/// A label's value is at most 63 lower-case letters, digits, `-` and `_`.
fn pause_label_value(route: &RouteSettings) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '-' };
    route.name.chars().map(plain).take(63).collect()
}

/// The emulator cannot update labels, so there the marker is an attribute of the push configuration.
fn find_pause_marker(subscription: &Subscription) -> Option<&String> {
    let attribute = || subscription.push_config.as_ref()?.attributes.get(PAUSED_LABEL);
    subscription.labels.get(PAUSED_LABEL).or_else(attribute)
}

pub(crate) fn is_paused(subscription: &Subscription) -> bool {
    find_pause_marker(subscription).is_some()
}

pub(crate) fn endpoint(subscription: &Subscription) -> Option<&str> {
    subscription.push_config.as_ref().map(|push| push.push_endpoint.as_str()).filter(|url| !url.is_empty())
}

/// The endpoint without its query, which may hold a secret.
pub(crate) fn shown_endpoint(subscription: &Subscription) -> Option<&str> {
    endpoint(subscription).and_then(|url| url.split('?').next())
}

fn time(duration: google_cloud_wkt::Duration) -> Duration {
    Duration::new(duration.seconds().max(0) as u64, duration.nanos().max(0) as u32)
}

pub(crate) fn duration(time: Duration) -> google_cloud_wkt::Duration {
    google_cloud_wkt::Duration::clamp(time.as_secs() as i64, time.subsec_nanos() as i32)
}

/// In its two largest units, such as "16h 20m".
fn format_duration(time: Duration) -> String {
    let units = [
        ("d", 86_400_000, u128::MAX),
        ("h", 3_600_000, 24),
        ("m", 60_000, 60),
        ("s", 1000, 60),
        ("ms", 1, 1000),
    ];
    let counts = units.map(|(unit, size, wrap)| (time.as_millis() / size % wrap, unit));
    let largest = counts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let text = largest.map(|(count, unit)| format!("{count}{unit}")).collect::<Vec<_>>().join(" ");
    if text.is_empty() { "0s".into() } else { text }
}
