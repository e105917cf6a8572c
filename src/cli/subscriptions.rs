//! `pushweir subscriptions`.

use jiff::Timestamp;
use serde_json::json;

use super::cloud::{self, Cloud, Consent};
use super::{Context, Failure, instant, say};
use crate::config::Config;
use crate::gcp::{Admin, PubsubSettings};
use crate::message::ResourceName;
use crate::settings::LoadScope;
use crate::tools::subscription::{SubscriptionManager, belongs, is_paused, shown_endpoint};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show what `apply` would change
    Plan(Routes),
    /// Create or update the subscriptions of the routes that name a topic
    Apply {
        #[command(flatten)]
        routes: Routes,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show a project's subscriptions, and their routes if a configuration is given
    List(Listing),
    /// Stop pushes at Pub/Sub, so that messages wait and spend no delivery attempts
    Pause(Switch),
    /// Start pushes again
    Resume(Switch),
    /// Keep a subscription's present state, to seek back to
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Deliver messages again from a time or a snapshot
    #[command(group = clap::ArgGroup::new("target").required(true))]
    Seek {
        #[command(flatten)]
        one: One,
        /// Such as 2026-07-10T10:10:00+02:00, 2026-07-10T10:10:00 or 2026-07-10 (both UTC), "2h ago" or "now"
        #[arg(group = "target", value_parser = instant::parse)]
        time: Option<Timestamp>,
        /// A snapshot of the same topic
        #[arg(long, group = "target", value_name = "NAME")]
        snapshot: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a subscription, with its messages
    Delete {
        #[command(flatten)]
        one: One,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum SnapshotCommand {
    /// Make one
    Create {
        #[command(flatten)]
        one: One,
        /// [default: the subscription's, with the time]
        name: Option<String>,
    },
    /// Show a project's
    List(Listing),
}

#[derive(clap::Args)]
pub(super) struct Routes {
    /// Only these routes; * is any run of characters
    routes: Vec<String>,
    /// Delete and make anew a subscription whose topic, filter or ordering differs
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    cloud: Cloud,
}

#[derive(clap::Args)]
pub(super) struct Switch {
    /// The routes; * is any run of characters
    #[arg(required = true)]
    routes: Vec<String>,
    #[command(flatten)]
    cloud: Cloud,
}

#[derive(clap::Args)]
pub(super) struct Listing {
    /// Print a JSON object for each
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cloud: Cloud,
}

#[derive(clap::Args)]
pub(super) struct One {
    /// Its short or full name
    subscription: String,
    #[command(flatten)]
    cloud: Cloud,
}

pub(super) async fn run(command: Command, context: &Context) -> Result<(), Failure> {
    match command {
        Command::Plan(routes) => apply(&routes, None, context).await,
        Command::Apply { routes, consent } => apply(&routes, Some(&consent), context).await,
        Command::List(listing) => list(&listing, context).await,
        Command::Pause(switch) => set_paused(&switch, true, context).await,
        Command::Resume(switch) => set_paused(&switch, false, context).await,
        Command::Snapshot(SnapshotCommand::List(listing)) => list_snapshots(&listing, context).await,
        Command::Snapshot(SnapshotCommand::Create { one, name }) => {
            let (admin, subscription) = one.open(context).await?;
            let dated = || format!("{}-{}", subscription.id(), Timestamp::now().strftime("%Y%m%d-%H%M%S"));
            let name = ResourceName::snapshot(&name.unwrap_or_else(dated), Some(subscription.project()))?;
            admin.get(&subscription).await?;
            let until = admin.create_snapshot(&name, &subscription).await?.expire_time.map(expiry);
            Ok(say!("{name}{}", until.map(|time| format!(" is kept until {time}")).unwrap_or_default())?)
        }
        Command::Seek { one, time, snapshot, consent } => {
            let (admin, name) = one.open(context).await?;
            Ok(say!("{}", cloud::seek(&admin, &name, (time, snapshot.as_deref()), &consent).await?)?)
        }
        Command::Delete { one, consent } => {
            let (admin, name) = one.open(context).await?;
            let topic = admin.get(&name).await?.topic;
            consent.ask(&format!("Deleting {name} discards all that it holds of {topic}"))?;
            admin.delete(&name).await?;
            Ok(say!("deleted {name}")?)
        }
    }
}

impl One {
    async fn open(&self, context: &Context) -> Result<(Admin, ResourceName), Failure> {
        let (pubsub, config) = self.cloud.load(context)?;
        let name = ResourceName::subscription(&self.subscription, cloud::project(&pubsub, config.as_ref()))?;
        Ok((Admin::connect(&pubsub.access).await?, name))
    }
}

/// With no `consent` it only shows the steps.
async fn apply(args: &Routes, consent: Option<&Consent>, context: &Context) -> Result<(), Failure> {
    let config = args.cloud.config(context, LoadScope::Schemas)?;
    let routes = cloud::routes(&config, &args.routes)?;
    if routes.iter().all(|route| route.topic.is_none()) {
        return Err(Failure::usage(
            "no such route names its topic; set topic = \"projects/PROJECT/topics/NAME\"",
        ));
    }
    let mut manager = SubscriptionManager::connect(&config).await?;
    let plan = manager.plan(&routes, args.replace).await?;
    let losses: Vec<_> = plan.steps.iter().filter_map(|step| step.describe_loss()).collect();
    if let Some(consent) = consent.filter(|_| !losses.is_empty()) {
        consent.ask(&format!("With this change, {}", losses.join("; ")))?;
    }
    for step in &plan.steps {
        if consent.is_some() {
            step.execute(&manager.admin).await?;
        }
        // A reader that has gone must not leave the steps half taken.
        let _ = say!("{step}");
    }
    plan.remarks
        .iter()
        .chain(losses.iter().filter(|_| consent.is_none()))
        .try_for_each(|remark| say!("note: {remark}"))?;
    match (plan.steps.len(), consent) {
        _ if !plan.obstacles.is_empty() => return Err(Failure::running(plan.obstacles.join("\n"))),
        (0, _) => say!("Nothing to change.")?,
        (_, None) => say!("Nothing was changed. `pushweir subscriptions apply` takes these steps.")?,
        (_, Some(_)) => say!("Done. A change to pushes can take a few minutes to show.")?,
    }
    Ok(())
}

async fn set_paused(args: &Switch, paused: bool, context: &Context) -> Result<(), Failure> {
    let config = args.cloud.config(context, LoadScope::Schemas)?;
    let mut manager = SubscriptionManager::connect(&config).await?;
    let mut failures = Vec::new();
    let state = if paused { "paused" } else { "pushing" };
    for route in cloud::routes(&config, &args.routes)? {
        let mut fail = |why: &dyn std::fmt::Display| failures.push(format!("route {}: {why}", route.name));
        let found = match manager.find_for_route(route).await {
            _ if route.pull.is_some() => Err("it pulls, so set or remove paused = true on it".into()),
            Ok(found) if found.is_empty() => {
                Err("no subscription was found; list it in the route's subscriptions".into())
            }
            found => found.map_err(|error| error.to_string()),
        };
        for found in found.unwrap_or_else(|error| {
            fail(&error);
            Vec::new()
        }) {
            let Some(existing) = &found.existing else {
                fail(&manager.admin.missing(&found.name).await);
                continue;
            };
            match manager.set_paused(route, existing, paused).await {
                Ok(is_new) => drop(say!("{} is {}{state}", found.name, if is_new { "" } else { "already " })),
                Err(error) => fail(&error),
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(Failure::running(failures.join("\n"))) }
}

impl Listing {
    async fn open(&self, context: &Context) -> Result<(Admin, String, Option<Config>), Failure> {
        let (pubsub, config): (PubsubSettings, _) = self.cloud.load(context)?;
        let project = cloud::project(&pubsub, config.as_ref())
            .ok_or_else(|| Failure::usage("name a project with --project"))?;
        Ok((Admin::connect(&pubsub.access).await?, project.into(), config))
    }

    /// Each row has a value for each column.
    fn print<const N: usize>(&self, columns: [&str; N], mut rows: Vec<[String; N]>) -> Result<(), Failure> {
        rows.sort();
        if self.json {
            let object = |row: &[String; N]| {
                json!(columns.iter().zip(row).collect::<std::collections::BTreeMap<_, _>>())
            };
            return Ok(rows.iter().try_for_each(|row| say!("{}", object(row)))?);
        }
        rows.insert(0, columns.map(str::to_uppercase));
        let widths: [usize; N] =
            std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
        let line = |row: &[String; N]| {
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
        };
        Ok(rows.iter().try_for_each(|row| say!("{}", line(row).trim_end()))?)
    }

    /// Within the listed project, the short name is enough for people.
    fn name(&self, full: &str, project: &str) -> String {
        let short = full.strip_prefix(&format!("projects/{project}/")).and_then(|rest| rest.split_once('/'));
        short.filter(|_| !self.json).map_or(full, |(_, short)| short).into()
    }
}

async fn list(args: &Listing, context: &Context) -> Result<(), Failure> {
    let (admin, project, config) = args.open(context).await?;
    let rows = admin.list(&project).await?.into_iter().map(|it| {
        let exports =
            it.bigquery_config.is_some() || it.cloud_storage_config.is_some() || it.bigtable_config.is_some();
        let idle = if is_paused(&it) {
            "paused"
        } else if exports {
            "export"
        } else {
            "pull"
        };
        let route =
            config.as_ref().and_then(|config| config.routes.iter().find(|route| belongs(&it, route, config)));
        let delivery = shown_endpoint(&it).unwrap_or(idle).into();
        let route = route.map(|route| route.name.clone());
        [args.name(&it.name, &project), args.name(&it.topic, &project), delivery, route.unwrap_or_default()]
    });
    args.print(["subscription", "topic", "delivery", "route"], rows.collect())
}

async fn list_snapshots(args: &Listing, context: &Context) -> Result<(), Failure> {
    let (admin, project, _) = args.open(context).await?;
    let rows = admin.snapshots(&project).await?.into_iter().map(|it| {
        [
            args.name(&it.name, &project),
            args.name(&it.topic, &project),
            it.expire_time.map(expiry).unwrap_or_default(),
        ]
    });
    args.print(["snapshot", "topic", "expires"], rows.collect())
}

fn expiry(time: google_cloud_wkt::Timestamp) -> String {
    Timestamp::from_second(time.seconds()).unwrap_or(Timestamp::MAX).to_string()
}
