//! `pushweir quarantine`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures_util::StreamExt;
use jiff::Timestamp;
use serde::Serialize;

use super::sources::Sources;
use super::{Context, Failure, instant, say, stop_after};
use crate::config::Config;
use crate::message::Stage;
use crate::settings::LoadScope;
use crate::tools::quarantine::{Entry, Error, Journal, Replay, ReplayReport, Selection, Store};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show what was quarantined and not yet replayed, grouped by reason
    List {
        #[command(flatten)]
        scope: Scope,
        /// Print the records themselves, one a line
        #[arg(long)]
        records: bool,
    },
    /// Run what was quarantined through its route again, to the sinks that lack it
    Replay {
        #[command(flatten)]
        scope: Scope,
        /// Send to all of the route's sinks, even those that have the message
        #[arg(long)]
        all_sinks: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Scope {
    /// Quarantine files [default: those of the configuration's routes]
    files: Vec<PathBuf>,
    #[command(flatten)]
    sources: Sources,
    /// Only this route; * is any run of characters
    #[arg(long, value_name = "NAME")]
    route: Option<String>,
    /// Only reasons that contain this text
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Only what was quarantined at or after this time, such as 2026-07-10 or "2h ago"
    #[arg(long, value_name = "TIME", value_parser = instant::parse)]
    since: Option<Timestamp>,
    /// Only what was quarantined before this time
    #[arg(long, value_name = "TIME", value_parser = instant::parse)]
    until: Option<Timestamp>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(command: Command, context: &Context) -> Result<(), Failure> {
    match command {
        Command::List { scope, records } => list(&scope, records, context).await,
        Command::Replay { scope, all_sinks } => replay(&scope, all_sinks, context).await,
    }
}

impl Scope {
    fn selection(&self) -> Selection {
        Selection {
            route: self.route.clone(),
            reason: self.reason.clone(),
            since: self.since,
            until: self.until,
        }
    }

    fn named_stores(&self) -> Result<Vec<Store>, Failure> {
        Store::of_files(&self.files).map_err(Failure::usage)
    }

    fn quarantines<'a>(&self, config: &'a Config) -> BTreeSet<&'a String> {
        let is_wanted =
            |name: &str| self.route.as_ref().is_none_or(|route| crate::pipeline::glob(route, name));
        config
            .routes
            .iter()
            .filter(|route| is_wanted(&route.name))
            .filter_map(|route| route.quarantine.as_ref())
            .collect()
    }

    fn stores(&self, config: &Config) -> Result<Vec<Store>, Failure> {
        if !self.files.is_empty() {
            return self.named_stores();
        }
        super::cloud::routes(config, self.route.as_slice())?;
        let names = self.quarantines(config);
        if names.is_empty() {
            return Err(Failure::usage("the route has no quarantine; set one, or name a quarantine file"));
        }
        let store = |name: &String| {
            let sink = &config.sinks[name];
            let advice = "which cannot be read back; save its records to a file, and name that";
            let unreadable =
                || Failure::usage(format!("quarantine \"{name}\" is of type {}, {advice}", sink.kind));
            sink.archive.clone().map(Store::new).ok_or_else(unreadable)
        };
        names.into_iter().map(store).collect()
    }
}

#[derive(Serialize)]
struct Group {
    count: u64,
    route: String,
    stage: Stage,
    reason: String,
    first: Timestamp,
    last: Timestamp,
    example_message_id: String,
    example_reason: String,
}

async fn list(scope: &Scope, records: bool, context: &Context) -> Result<(), Failure> {
    let stores = if scope.files.is_empty() {
        // Other sinks' secrets are asked for only if a quarantine needs its own.
        let config = scope.sources.load_offline(context, LoadScope::Schemas)?;
        let needs_secrets = scope.quarantines(&config).iter().any(|name| config.sinks[*name].lacks_secrets);
        scope.stores(&if needs_secrets {
            scope.sources.load_offline(context, LoadScope::Secrets)?
        } else {
            config
        })?
    } else {
        scope.named_stores()?
    };
    let selection = scope.selection();
    let mut groups = BTreeMap::new();
    let mut unreadable = 0;
    for store in stores {
        let journal = Journal::read(&store).await.map_err(Failure::running)?;
        let mut entries = store.entries(&selection);
        while let Some(entry) = entries.next().await {
            match entry {
                Ok(entry) if !selection.matches(&entry) || journal.is_done(entry.id) => {}
                Ok(entry) if records => say!("{}", entry.line)?,
                Ok(entry) => add_to_group(&mut groups, entry),
                Err(error @ Error::Unreadable { .. }) => {
                    unreadable += 1;
                    if unreadable <= 10 {
                        tracing::warn!(event = "quarantine_line_unreadable", "{error}");
                    }
                }
                Err(error) => return Err(Failure::running(error)),
            }
        }
    }
    let mut groups: Vec<Group> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    match (records, scope.json) {
        (true, _) => {}
        (false, true) => say!("{}", serde_json::json!(groups))?,
        (false, false) if groups.is_empty() && unreadable == 0 => {
            say!("Nothing is waiting in the quarantine.")?
        }
        (false, false) => groups.iter().try_for_each(print_group)?,
    }
    if unreadable > 0 {
        Err(Failure::running(format!("{unreadable} lines could not be read")))
    } else {
        Ok(())
    }
}

fn add_to_group(groups: &mut BTreeMap<(String, Stage, String), Group>, entry: Entry) {
    let example_reason = entry.reason().to_owned();
    let Entry { message, fault, .. } = entry;
    let time = message.receive_time;
    let kind = if fault.summary.is_empty() { fault.reason.clone() } else { fault.summary };
    let group = groups.entry((fault.route.clone(), fault.stage, kind.clone())).or_insert(Group {
        count: 0,
        route: fault.route,
        stage: fault.stage,
        reason: kind,
        first: time,
        last: time,
        example_message_id: message.id,
        example_reason,
    });
    group.count += 1;
    group.first = group.first.min(time);
    group.last = group.last.max(time);
}

fn print_group(group: &Group) -> std::io::Result<()> {
    // Reasons quote senders and destinations, whose text must not steer the terminal.
    let plain = |text: &str| text.replace(char::is_control, " ");
    let [first, last] = [group.first, group.last].map(|time| time.strftime("%Y-%m-%d %H:%M:%S"));
    say!(
        "{:>7}  route {}, {}: {}",
        group.count,
        plain(&group.route),
        group.stage.name(),
        plain(&group.reason)
    )?;
    say!("         from {first} to {last} UTC")?;
    say!("         such as message {}: {}", plain(&group.example_message_id), plain(&group.example_reason))
}

async fn replay(scope: &Scope, all_sinks: bool, context: &Context) -> Result<(), Failure> {
    let config = scope.sources.load_offline(context, LoadScope::Secrets)?;
    let stores = scope.stores(&config)?;
    let interrupt = stop_after(None)?;
    let mut report = ReplayReport::default();
    let result = Replay { selection: &scope.selection(), all_sinks, interrupt }
        .run(config, &stores, &mut report)
        .await;

    report.interrupted = matches!(result, Err(Error::Interrupted));

    // On standard error, since a sink may be writing records to standard output.
    let left: u64 = report.left.values().sum();
    if scope.json {
        eprintln!("{}", serde_json::json!(report));
    } else {
        let rest = if result.is_err() { " and those that it did not reach" } else { "" };
        let filtered =
            if report.filtered > 0 { format!(", filtered {}", report.filtered) } else { String::new() };
        eprintln!("replayed {}{filtered}, left {left}{rest}", report.replayed);
        report
            .left
            .iter()
            .for_each(|(why, count)| eprintln!("{count:>7}  {}", why.replace(char::is_control, " ")));
    }
    result.map_err(Failure::running)?;
    match left {
        0 => Ok(()),
        _ => Err(Failure::running(format!("{left} messages stay in the quarantine"))),
    }
}
