//! The steps from the subscriptions that there are to those that the routes call for.

use std::fmt;

use google_cloud_pubsub::model::Subscription;

use super::{
    DAY, Error, Found, Grant, SubscriptionManager, desired, endpoint, format_duration, is_paused,
    shown_endpoint, time,
};
use crate::gcp::{Admin, AdminError};
use crate::message::ResourceName;
use crate::pipeline::RouteSettings;

const PUSH: &str = "push_config";

struct Field {
    /// Its name in the API.
    path: &'static str,
    /// Its name in a plan.
    label: &'static str,
    /// Its value as text. Two values with the same text are equal.
    show: fn(&Subscription) -> String,
}

const IMMUTABLE_FIELDS: [Field; 3] = [
    Field { path: "topic", label: "topic", show: |subscription| subscription.topic.clone() },
    Field { path: "filter", label: "filter", show: |subscription| format!("{:?}", subscription.filter) },
    Field {
        path: "enable_message_ordering",
        label: "ordered",
        show: |subscription| subscription.enable_message_ordering.to_string(),
    },
];
const MUTABLE_FIELDS: [Field; 7] = [
    Field { path: PUSH, label: "push", show: describe_push },
    Field {
        path: "ack_deadline_seconds",
        label: "ack deadline",
        show: |subscription| format!("{}s", subscription.ack_deadline_seconds),
    },
    Field {
        path: "message_retention_duration",
        label: "retention",
        show: |subscription| format_exact_duration(subscription.message_retention_duration, DAY * 7),
    },
    Field {
        path: "retain_acked_messages",
        label: "retains acked",
        show: |subscription| subscription.retain_acked_messages.to_string(),
    },
    Field {
        path: "retry_policy",
        label: "retries",
        show: |subscription| {
            subscription.retry_policy.as_ref().map_or("at once".into(), |policy| {
                let min_backoff = format_exact_duration(policy.minimum_backoff, desired::MIN_BACKOFF);
                format!(
                    "after {min_backoff} to {}",
                    format_exact_duration(policy.maximum_backoff, desired::MAX_BACKOFF)
                )
            })
        },
    },
    Field {
        path: "dead_letter_policy",
        label: "dead letters",
        show: |subscription| {
            let policy = subscription.dead_letter_policy.as_ref();
            policy.map_or("none".into(), |subscription| {
                format!(
                    "to {} after {} attempts",
                    subscription.dead_letter_topic, subscription.max_delivery_attempts
                )
            })
        },
    },
    Field {
        path: "expiration_policy",
        label: "expires",
        show: |subscription| match &subscription.expiration_policy {
            Some(policy) if policy.ttl.is_none() => "never".into(),
            policy => format!(
                "after {} idle",
                format_exact_duration(policy.as_ref().and_then(|policy| policy.ttl), DAY * 31)
            ),
        },
    },
];

fn format_exact_duration(
    duration: Option<google_cloud_wkt::Duration>,
    default: std::time::Duration,
) -> String {
    let time = duration.map_or(default, time);
    let is_round = format_duration(time).parse::<crate::settings::Span>().is_ok_and(|span| span.0 == time);
    if is_round { format_duration(time) } else { format!("{}s", time.as_secs_f64()) }
}

fn describe_push(subscription: &Subscription) -> String {
    let (Some(push), Some(url)) = (&subscription.push_config, shown_endpoint(subscription)) else {
        return "off".into();
    };
    let wrapper = match push.no_wrapper() {
        None => "wrapped",
        Some(unwrapped) if unwrapped.write_metadata => "unwrapped",
        Some(_) => "unwrapped with no metadata",
    };
    let token =
        push.oidc_token().map(|token| format!("as {} for {:?}", token.service_account_email, token.audience));
    format!("to {url}, {wrapper}, {}", token.as_deref().unwrap_or("with no token"))
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) steps: Vec<Step>,
    /// What no step can fix, for each route that has any.
    pub(crate) obstacles: Vec<String>,
    pub(crate) remarks: Vec<String>,
}

#[derive(PartialEq)]
pub(crate) struct Step(Action);

#[derive(PartialEq)]
enum Action {
    CreateTopic(ResourceName),
    Create(Box<Subscription>),
    Update { old: Box<Subscription>, new: Box<Subscription> },
    Delete(ResourceName),
    Grant(Grant),
}

impl SubscriptionManager<'_> {
    /// For each of the routes that names a topic. With `replace`, a subscription that cannot be changed is deleted.
    pub(crate) async fn plan(
        &mut self,
        routes: &[&RouteSettings],
        replace: bool,
    ) -> Result<Plan, AdminError> {
        let mut plan = Plan::default();
        for route in routes.iter().filter(|route| route.topic.is_some()) {
            let before = plan.steps.len();
            match self.plan_route(route, replace, &mut plan).await {
                Ok(()) => {}
                Err(Error::Admin(error)) => return Err(error),
                Err(error) => {
                    plan.steps.truncate(before);
                    plan.obstacles.push(format!("route {}: {error}", route.name));
                }
            }
        }
        Ok(plan)
    }

    async fn plan_route(
        &mut self,
        route: &RouteSettings,
        replace: bool,
        plan: &mut Plan,
    ) -> Result<(), Error> {
        let mut found = self.find_for_route(route).await?;
        if let Some(only) = &route.apply.name {
            let only = ResourceName::subscription(only, self.config.pubsub.project(Some(route)))?;
            let is_twin = |found: &&Found| {
                found.name != only
                    && found.existing.as_ref().is_some_and(|old| Some(&old.topic) == route.topic.as_ref())
            };
            let remark = |twin: &Found| {
                format!("{} has the topic of {only}, so a message that both take is stored twice", twin.name)
            };
            plan.remarks.extend(found.iter().filter(is_twin).map(remark));
            found.retain(|found| found.name == only);
        }
        // Two new subscriptions of one topic would store each message twice.
        if found.is_empty() || (found.len() > 1 && found.iter().any(|found| found.existing.is_none())) {
            return Err(Error::Config(
                "its subscriptions do not say which one to make; set apply.name".into(),
            ));
        }
        for Found { name, existing } in found {
            let receiving_route = self
                .config
                .find_route(desired::path(route), &name.to_string())
                .map(|receiving_route| &receiving_route.name);
            if route.pull.is_none() && receiving_route != Some(&route.name) {
                return Err(Error::Config(match receiving_route {
                    Some(receiving_route) => {
                        format!(
                            "pushes from {name} would go to route {receiving_route}; give this one its own path"
                        )
                    }
                    None => {
                        format!("pushes from {name} would go to no route; add it to this one's subscriptions")
                    }
                }));
            }
            self.plan_subscription(route, &name, existing, replace, plan).await?;
        }
        Ok(())
    }

    async fn plan_subscription(
        &mut self,
        route: &RouteSettings,
        name: &ResourceName,
        mut existing: Option<Subscription>,
        replace: bool,
        plan: &mut Plan,
    ) -> Result<(), Error> {
        let new = desired::build_subscription(name, route, self.config, existing.as_ref())?;
        if let Some(old) = &existing {
            if old.bigquery_config.is_some()
                || old.cloud_storage_config.is_some()
                || old.bigtable_config.is_some()
            {
                return Err(Error::Config(format!(
                    "{name} exports to another service; name a new subscription"
                )));
            }
            if is_paused(old) {
                plan.remarks
                    .push(format!("{name} is paused, and stays so until `pushweir subscriptions resume`"));
            }
        }
        let differs = |old: &Subscription| {
            IMMUTABLE_FIELDS.into_iter().find(|Field { show, .. }| show(old) != show(&new))
        };
        let is_replaced = match existing.as_ref().and_then(|old| Some((old, differs(old)?))) {
            Some((old, Field { label, show, .. })) if !replace => {
                return Err(Error::Config(format!(
                    "{name} has {label} {}, not {}, and that cannot be changed. Set apply.name to a new subscription, list \
                     both in subscriptions, and delete the old one once it has caught up; or give --replace, which discards its messages",
                    show(old),
                    show(&new)
                )));
            }
            conflict => conflict.is_some(),
        };
        let topic = ResourceName::topic(&new.topic, None)?;
        if (existing.is_none() || is_replaced) && self.admin.has_topic(&topic).await? == Some(false) {
            if !self.admin.is_emulator() {
                return Err(Error::Config(format!(
                    "there is no topic {topic}; create it: gcloud pubsub topics create {topic}"
                )));
            }
            plan.add(Action::CreateTopic(topic));
        }
        let dead_letters = new
            .dead_letter_policy
            .as_ref()
            .map(|policy| ResourceName::topic(&policy.dead_letter_topic, None));
        let dead_letters = dead_letters.transpose()?;
        if let Some(topic) = &dead_letters {
            let subscribers = self.admin.subscribers(topic).await?;
            subscribers.is_none().then(|| plan.add(Action::CreateTopic(topic.clone())));
            if subscribers.unwrap_or_default().is_empty() {
                let namesake = self.admin.find(&topic.as_subscription()).await?;
                if let Some(other) = namesake.filter(|other| other.topic != topic.to_string()) {
                    return Err(Error::Config(format!(
                        "{topic} would drop dead letters: it has no subscription, and {} is that of {}. Drain and delete \
                         that one, or set apply.dead_letter_topic",
                        other.name, other.topic
                    )));
                }
                plan.add(Action::Create(desired::build_dead_letter_subscription(topic, self.config).into()));
            }
        }
        if existing.take_if(|_| is_replaced).is_some() {
            plan.add(Action::Delete(name.clone()));
        }
        match existing {
            None => plan.add(Action::Create(new.into())),
            Some(old) if list_changes(&old, &new).next().is_none() => {}
            Some(old) => plan.add(Action::Update { old: old.into(), new: new.into() }),
        }
        if let Some(topic) = &dead_letters {
            let mut grants = self.missing_grants(name, topic).await?;
            // Its grants go with the old one.
            if is_replaced && !self.admin.is_emulator() && grants.iter().all(|grant| grant.resource != *name)
            {
                let member = self.get_service_agent(name.project()).await?;
                grants.push(Grant { resource: name.clone(), role: "roles/pubsub.subscriber", member });
            }
            grants.into_iter().for_each(|grant| plan.add(Action::Grant(grant)));
        }
        Ok(())
    }
}

impl Plan {
    /// Routes can share a topic.
    fn add(&mut self, action: Action) {
        let step = Step(action);
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
    }
}

fn list_changes<'a>(old: &'a Subscription, new: &'a Subscription) -> impl Iterator<Item = Field> + 'a {
    MUTABLE_FIELDS.into_iter().filter(|Field { path, show, .. }| {
        show(old) != show(new) || (*path == PUSH && endpoint(old) != endpoint(new))
    })
}

impl Step {
    /// What would be lost, if anything.
    pub(crate) fn describe_loss(&self) -> Option<String> {
        let retention =
            |subscription: &Subscription| subscription.message_retention_duration.map_or(DAY * 7, time);
        match &self.0 {
            Action::Delete(name) => Some(format!("deleting {name} discards all of its messages")),
            Action::Update { old, new } => {
                let older = format!("its messages older than {}", format_duration(retention(new)));
                let losses = [
                    (retention(new) < retention(old), older.as_str()),
                    (
                        old.retain_acked_messages && !new.retain_acked_messages,
                        "its acked messages, which a seek could replay",
                    ),
                ];
                let losses: Vec<_> =
                    losses.into_iter().filter_map(|(is_lost, loss)| is_lost.then_some(loss)).collect();
                (!losses.is_empty()).then(|| format!("{} discards {}", new.name, losses.join(" and ")))
            }
            _ => None,
        }
    }

    pub(crate) async fn execute(&self, admin: &Admin) -> Result<(), AdminError> {
        match &self.0 {
            Action::CreateTopic(name) => admin.create_topic(name).await,
            Action::Create(subscription) => admin.create(subscription).await,
            Action::Delete(name) => admin.delete(name).await,
            Action::Grant(Grant { resource, role, member }) => admin.grant(resource, role, member).await,
            Action::Update { old, new } => {
                let (push, rest): (Vec<_>, Vec<_>) =
                    list_changes(old, new).map(|field| field.path).partition(|path| *path == PUSH);
                if !rest.is_empty() {
                    admin.update(new, &rest).await?;
                }
                // Last, so that pushes begin under the new policies.
                if push.is_empty() {
                    Ok(())
                } else {
                    admin.set_push(&new.name, new.push_config.clone().unwrap_or_default()).await
                }
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Action::CreateTopic(name) => write!(f, "create {name}"),
            Action::Delete(name) => write!(f, "delete {name}"),
            Action::Grant(Grant { resource, role, member }) => {
                write!(f, "grant {role} on {resource} to {member}")
            }
            Action::Create(new) => {
                write!(f, "create {}", new.name)?;
                let mut set = IMMUTABLE_FIELDS
                    .into_iter()
                    .chain(MUTABLE_FIELDS)
                    .filter(|Field { show, .. }| show(new) != show(&Subscription::new()));
                set.try_for_each(|Field { label, show, .. }| write!(f, "\n    {label}: {}", show(new)))
            }
            Action::Update { old, new } => {
                write!(f, "update {}", new.name)?;
                list_changes(old, new).try_for_each(|Field { label, show, .. }| {
                    write!(f, "\n    {label}: {} (was {})", show(new), show(old))
                })
            }
        }
    }
}
