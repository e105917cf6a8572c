//! `pushweir doctor`.

mod schemas;

use std::collections::BTreeSet;
use std::io::Read;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::cloud::{self, Cloud};
use super::{Context, Failure, say};
use crate::auth::Authenticator;
use crate::config::{Config, Span};
use crate::encoding::text::BYTE_ORDER_MARK;
use crate::pipeline::RouteSettings;
use crate::settings::LoadScope;
use crate::sink::{Probed, SinkSettings};
use crate::tools::subscription::{Finding, Level, SubscriptionManager};

const PROBE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(
    after_help = "It changes nothing. The exit status is 1 if it finds a problem; warnings do not count."
)]
pub(super) struct Args {
    /// Only these routes; * is any run of characters
    routes: Vec<String>,
    /// Only read a token from standard input, and say which routes would take it
    #[arg(long)]
    token: bool,
    /// Leave out the sinks, whose secrets and networks this machine may lack
    #[arg(long)]
    no_sinks: bool,
    /// Leave out the subscriptions
    #[arg(long, conflicts_with = "no_sinks")]
    no_subscriptions: bool,
    /// Print a JSON object for each finding
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cloud: Cloud,
}

/// What each finding is about.
type Report = Vec<(String, Vec<Finding>)>;

pub(super) async fn run(args: Args, context: &Context) -> Result<(), Failure> {
    let config = args
        .cloud
        .config(context, if args.token || args.no_sinks { LoadScope::Schemas } else { LoadScope::Secrets })?;
    let routes = cloud::routes(&config, &args.routes)?;
    let mut report = Report::new();
    if args.token {
        report = token(&config, &routes).await?;
    } else {
        if !args.no_subscriptions {
            report.extend(subscriptions(&config, &routes).await?);
        }
        let is_used = |name: &String| {
            routes.iter().any(|route| route.sinks.iter().chain(&route.quarantine).any(|own| own == name))
        };
        let sinks = config.sinks.iter().filter(|(name, _)| !args.no_sinks && is_used(name));
        report.extend(
            join_all(
                sinks.map(async |(name, sink)| {
                    (format!("sink {name} ({})", sink.kind), vec![probe(sink).await])
                }),
            )
            .await,
        );
    }
    report.iter().try_for_each(|(subject, findings)| print(subject, findings, args.json))?;
    match report
        .iter()
        .flat_map(|(_, findings)| findings)
        .filter(|finding| finding.level == Level::Problem)
        .count()
    {
        0 => Ok(()),
        1 => Err(Failure::running("1 problem")),
        count => Err(Failure::running(format!("{count} problems"))),
    }
}

fn print(subject: &str, findings: &[Finding], as_json: bool) -> std::io::Result<()> {
    if !as_json {
        say!("{subject}")?;
    }
    for finding in findings {
        let mut json = serde_json::json!(finding);
        json["subject"] = subject.into();
        if as_json {
            say!("{json}")?;
            continue;
        }
        say!(
            "  {:8} {}",
            json["level"].as_str().unwrap_or_default(),
            finding.text.replace(char::is_control, " ")
        )?;
        finding.fix.iter().try_for_each(|fix| say!("           $ {fix}"))?;
    }
    Ok(())
}

async fn subscriptions(config: &Config, routes: &[&RouteSettings]) -> Result<Report, Failure> {
    let mut manager = SubscriptionManager::connect(config).await?;
    let mut report = Report::new();
    for route in routes {
        let mut topics: BTreeSet<String> = route.topic.iter().cloned().collect();
        let alone = |level, text: String| (format!("route {}", route.name), vec![Finding::new(level, text)]);
        match manager.find_for_route(route).await {
            Err(error) => report.push(alone(Level::Problem, error.to_string())),
            Ok(found) if found.is_empty() => {
                let text = "no subscription was found for it; list it in the route's subscriptions, or set pubsub.url";
                report.push(alone(Level::Problem, text.into()));
            }
            Ok(found) => {
                for found in found {
                    topics.extend(found.existing.iter().map(|subscription| subscription.topic.clone()));
                    let mut findings = manager.examine(route, &found).await;
                    if findings.iter().all(|finding| finding.level == Level::Ok) {
                        findings.insert(0, Finding::new(Level::Ok, "it matches the route"));
                    }
                    report.push((format!("route {}, {}", route.name, found.name), findings));
                }
            }
        }
        report.extend(schemas::check_topics(route, &config.pubsub, &topics).await);
    }
    Ok(report)
}

async fn probe(sink: &SinkSettings) -> Finding {
    match timeout(PROBE_TIMEOUT, sink.sink.probe()).await {
        Ok(Probed::Works(known)) => Finding::new(Level::Ok, known),
        Ok(Probed::Untried) => Finding::new(Level::Ok, "not tried: this type cannot tell without writing"),
        Ok(Probed::Warns(risk)) => Finding::new(Level::Warning, risk),
        Ok(Probed::Fails(cause)) => Finding::new(Level::Problem, cause.in_full()),
        Err(_) => Finding::new(Level::Problem, format!("no answer in {}", Span(PROBE_TIMEOUT))),
    }
}

/// The same checks that a push meets. The token is never printed.
async fn token(config: &Config, routes: &[&RouteSettings]) -> Result<Report, Failure> {
    let mut text = String::new();
    std::io::stdin()
        .take(64 << 10)
        .read_to_string(&mut text)
        .map_err(|_| Failure::usage("the token is not UTF-8 text"))?;
    // It may have been pasted with its header's name, its scheme, or quotes.
    let token =
        text.split_whitespace().next_back().map(|token| token.trim_matches([BYTE_ORDER_MARK, '"', '\'']));
    let header =
        format!("Bearer {}", token.ok_or_else(|| Failure::usage("there is no token on standard input"))?);
    let authenticator = Authenticator::start(config.auth.clone());
    let to_report = |level, text: String| vec![("the token".to_owned(), vec![Finding::new(level, text)])];
    let sender =
        match authenticator.identify(|_| Some(header.as_bytes()), (Instant::now(), Timestamp::now())).await {
            Ok(Some(sender)) => sender,
            Ok(None) => {
                return Ok(to_report(
                    Level::Warning,
                    "authentication is off, so every route takes any push".into(),
                ));
            }
            Err(nack) => return Ok(to_report(Level::Problem, nack.explanation())),
        };
    let pushed = routes.iter().filter(|route| route.pull.is_none());
    let answers: Vec<_> = pushed
        .map(|route| (route, sender.authorize(&route.audiences, route.accounts.contains(&sender.email))))
        .collect();
    let level = if answers.iter().any(|(_, answer)| answer.is_ok()) { Level::Ok } else { Level::Problem };
    let taken = if level == Level::Ok { "" } else { ", but no route takes it" };
    let mut report = to_report(level, format!("it is valid, and from {}{taken}", sender.email));
    report.extend(answers.into_iter().map(|(route, answer)| {
        let finding = answer.map_or_else(
            |nack| Finding::new(Level::Warning, format!("{}: {}", nack.reason.status(), nack.explanation())),
            |()| {
                Finding::new(
                    Level::Ok,
                    format!("takes it, on {}", route.path.as_deref().unwrap_or("any path")),
                )
            },
        );
        (format!("route {}", route.name), vec![finding])
    }));
    Ok(report)
}
