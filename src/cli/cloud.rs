//! What the commands that talk to Pub/Sub share: their flags, their configuration, and asking before a loss.

use std::io::IsTerminal;
use std::path::PathBuf;

use google_cloud_pubsub::model::seek_request::Target;
use jiff::Timestamp;
use toml::{Table, Value};

use super::sources::Sources;
use super::{Context, Failure};
use crate::config::Config;
use crate::encoding::text::choices;
use crate::gcp::{Admin, PubsubSettings};
use crate::message::ResourceName;
use crate::pipeline::{RouteSettings, glob};
use crate::settings::{LoadScope, Source};
use crate::tools::subscription::check_seek;

#[derive(clap::Args)]
pub(super) struct Cloud {
    #[command(flatten)]
    sources: Sources,
    /// The project of short names [default: the configuration's, else GOOGLE_CLOUD_PROJECT]
    #[arg(long, value_name = "ID", help_heading = "Pub/Sub")]
    project: Option<String>,
    /// Where Pub/Sub reaches this service
    #[arg(long, help_heading = "Pub/Sub")]
    url: Option<String>,
    /// [default: that of PUBSUB_EMULATOR_HOST, else Google's]
    #[arg(long, value_name = "URL", help_heading = "Pub/Sub")]
    endpoint: Option<String>,
    /// [default: Application Default Credentials]
    #[arg(long, value_name = "FILE", help_heading = "Pub/Sub")]
    credentials_file: Option<PathBuf>,
    /// A service account to act as
    #[arg(long, value_name = "EMAIL", help_heading = "Pub/Sub")]
    impersonate: Option<String>,
}

impl Cloud {
    fn flags(&self) -> Source {
        let file = self.credentials_file.as_ref().map(|path| path.to_string_lossy().into_owned());
        let keys = [
            ("project", &self.project),
            ("url", &self.url),
            ("endpoint", &self.endpoint),
            ("credentials_file", &file),
            ("impersonate", &self.impersonate),
        ];
        let set =
            keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), Value::from(value.clone()?))));
        Source::settings("flags", &Table::from_iter([("pubsub".into(), Value::Table(set.collect()))]))
    }

    /// The configuration of a receiver that may be running elsewhere.
    pub(super) fn config(&self, context: &Context, scope: LoadScope) -> Result<Config, Failure> {
        let mut sources = self.sources.required(context)?;
        sources.push(self.flags());
        Ok(Config::read(&sources, &context.environment.remote(), &context.registry, scope)?)
    }

    /// For a command that can do without routes.
    pub(super) fn load(&self, context: &Context) -> Result<(PubsubSettings, Option<Config>), Failure> {
        if self.sources.read(context)?.is_empty() {
            return Ok((Config::read_pubsub(&[self.flags()], &context.environment)?, None));
        }
        let config = self.config(context, LoadScope::Schemas)?;
        Ok((config.pubsub.clone(), Some(config)))
    }
}

/// The project for a name on the command line: that of the routes, if they agree on one.
pub(super) fn project<'a>(pubsub: &'a PubsubSettings, config: Option<&'a Config>) -> Option<&'a str> {
    let mut projects =
        config.into_iter().flat_map(|config| &config.routes).filter_map(|route| pubsub.project(Some(route)));
    projects.next().filter(|first| projects.all(|other| other == *first)).or(pubsub.project(None))
}

/// All of them for no patterns. Each pattern must match one.
pub(super) fn routes<'a>(config: &'a Config, patterns: &[String]) -> Result<Vec<&'a RouteSettings>, Failure> {
    let names = config.routes.iter().map(|route| route.name.as_str());
    if let Some(pattern) = patterns.iter().find(|pattern| !names.clone().any(|name| glob(pattern, name))) {
        return Err(Failure::usage(format!("there is no route {pattern:?}; {}", choices(pattern, names))));
    }
    let is_wanted = |route: &&RouteSettings| {
        patterns.is_empty() || patterns.iter().any(|pattern| glob(pattern, &route.name))
    };
    Ok(config.routes.iter().filter(is_wanted).collect())
}

pub(super) fn route<'a>(config: &'a Config, name: &str) -> Result<&'a RouteSettings, Failure> {
    match routes(config, &[name.into()])?[..] {
        [only] => Ok(only),
        _ => Err(Failure::usage(format!("{name:?} matches several routes; name one"))),
    }
}

#[derive(clap::Args)]
pub(super) struct Consent {
    /// Do not ask before discarding messages
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    pub(super) fn ask(&self, loss: &str) -> Result<(), Failure> {
        if self.yes {
            eprintln!("{loss}.");
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            return Err(Failure::usage(format!("{loss}. Nothing was changed; give --yes to go on")));
        }
        eprint!("{loss}. Go on? [y/N] ");
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        let agrees = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
        if agrees { Ok(()) } else { Err(Failure::running("nothing was changed")) }
    }
}

/// Moves a subscription to a time or else a snapshot, and says where it is now.
pub(super) async fn seek(
    admin: &Admin,
    name: &ResourceName,
    (time, snapshot): (Option<Timestamp>, Option<&str>),
    consent: &Consent,
) -> Result<String, Failure> {
    let subscription = admin.get(name).await?;
    if admin.is_emulator() && subscription.enable_message_ordering && time.is_some() {
        return Err(Failure::running(format!(
            "{name} has message ordering, and the emulator cannot seek such a subscription to a time"
        )));
    }
    let (target, position, loss) = match time {
        Some(time) => {
            let refusal = |error| Failure::running(format!("understood {time} (UTC), but {error}"));
            check_seek(&subscription, time, Timestamp::now()).map_err(refusal)?;
            let target = google_cloud_wkt::Timestamp::clamp(time.as_second(), time.subsec_nanosecond());
            (Target::Time(target.into()), format!("{time} (UTC)"), "published before then")
        }
        None => {
            let snapshot = ResourceName::snapshot(snapshot.unwrap_or_default(), Some(name.project()))?;
            (Target::Snapshot(snapshot.to_string()), snapshot.to_string(), "that it does not hold")
        }
    };
    consent.ask(&format!(
        "Seeking {name} to {position} discards the waiting messages {loss}, and delivers the rest again"
    ))?;
    admin.seek(name, target).await?;
    Ok(format!("{name} is at {position}. It can take a minute to show."))
}
