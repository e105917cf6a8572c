//! `pushweir check`.

use std::path::PathBuf;

use super::samples::{self, Split};
use super::sources::Settings;
use super::{Context, Failure, say};
use crate::config::Config;
use crate::message::Message;
use crate::pipeline::{Patterns, RouteSettings};
use crate::tools::dry_run::{ColumnName, DryRun};
use crate::tools::quarantine::Entry;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Do not read secrets or certificates, for a machine that lacks them
    #[arg(long)]
    no_secrets: bool,
    /// Show what the routes would make of these messages: payloads, pushes or records. Nothing is stored
    #[arg(long, value_name = "FILE", help_heading = "Samples")]
    sample: Vec<PathBuf>,
    /// Only this route [default: the one that takes a sample's subscription, or else each]
    #[arg(long, value_name = "NAME", requires = "sample", help_heading = "Samples")]
    route: Option<String>,
    /// How a file is cut into messages. For a route with a table, `auto` also takes each object of an array
    #[arg(long, default_value = "auto", help_heading = "Samples")]
    split: Split,
    /// An attribute for every sample; can repeat
    #[arg(long, value_name = "KEY=VALUE", value_parser = super::push::attribute, requires = "sample", help_heading = "Samples")]
    attribute: Vec<(String, String)>,
}

pub(super) fn run(args: &Args, context: &Context) -> Result<(), Failure> {
    let config = args.settings.load(context, !args.no_secrets)?;
    if !args.sample.is_empty() {
        return run_samples(args, &config);
    }
    for route in &config.routes {
        say!("{}", describe_route(route, &config))?;
    }
    Ok(say!("The configuration is valid.")?)
}

fn describe_route(route: &RouteSettings, config: &Config) -> String {
    let sink = |name: &String| format!("{name} ({})", config.sinks[name].kind);
    let subscriptions: Vec<_> = route.subscriptions.iter().map(|pattern| pattern.as_str()).collect();
    let source = if route.pull.is_some() {
        let names = config.pubsub.pulled_by(route).unwrap_or_default();
        format!("pulls {}", names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
    } else {
        let names =
            if subscriptions.is_empty() { "any subscription".into() } else { subscriptions.join(", ") };
        format!("{names} on {}", route.path.as_deref().unwrap_or("any path"))
    };
    format!(
        "route {}: {source} -> {}; unusable messages {}",
        route.name,
        route.sinks.iter().map(sink).collect::<Vec<_>>().join(", "),
        route.quarantine.as_ref().map_or("stay in Pub/Sub".into(), |name| format!("-> {}", sink(name))),
    )
}

fn run_samples(args: &Args, config: &Config) -> Result<(), Failure> {
    let routes = super::cloud::routes(config, args.route.as_slice())?;
    let mut patterns = Patterns::default();
    routes.iter().enumerate().for_each(|(index, route)| patterns.add(index, &route.subscriptions));
    let mut count = 0;
    let mut unusable = 0;
    let mut dry_run = DryRun::new(config);
    // A table's samples are read as `schema infer` reads them.
    let reads_rows =
        args.split == Split::Auto && routes.iter().any(|route| route.transformer.table.is_some());
    let read_samples = |path: &PathBuf| -> Box<dyn Iterator<Item = _>> {
        if reads_rows {
            Box::new(samples::limit_size(path, samples::read_rows(path, args.split)))
        } else {
            Box::new(samples::read(path, args.split))
        }
    };
    for sample in args.sample.iter().flat_map(read_samples) {
        let mut message = parse_sample(sample.map_err(Failure::usage)?, config)?;
        message.attributes.extend(args.attribute.iter().cloned());
        count += 1;
        let route_index = message.subscription.as_deref().and_then(|name| patterns.find(Some(name)));
        for route in route_index.map_or(&routes[..], |index| &routes[index..=index]) {
            let report = dry_run.run_sample(count, &message, route);
            unusable += u64::from(!report.is_usable);
            say!("{}", report.line)?;
        }
    }
    for ColumnName { table, column } in dry_run.empty_columns() {
        tracing::warn!(
            event = "sample_column_empty",
            "no sample has a value for column {column:?} of table {table:?}; check its `from`"
        );
    }
    match (count, unusable) {
        (0, _) => Err(Failure::usage("there are no samples")),
        (_, 0) => Ok(()),
        _ => Err(Failure::running(format!("{unusable} would be unusable"))),
    }
}

/// An encrypted record of a quarantine is read as a replay would read it.
fn parse_sample(sample: Vec<u8>, config: &Config) -> Result<Message, Failure> {
    match str::from_utf8(&sample).ok().and_then(|line| Entry::parse(line).ok()?) {
        Some(mut entry) => entry.decrypt(&config.keyring).map(|()| entry.message).map_err(Failure::usage),
        None => Ok(samples::message(sample)),
    }
}
