//! The command line. This is the only module that reads the environment.

mod check;
mod cloud;
mod decrypt;
mod demo;
mod doctor;
mod failure;
mod instant;
mod keygen;
mod preview;
mod pull;
mod push;
mod quarantine;
mod samples;
mod schema;
mod serve;
mod serve_apply;
mod sources;
mod subscriptions;
mod temporary_subscription;
mod watch;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;

use crate::settings::Environment;
use crate::sink::Registry;
use crate::telemetry::{self, LogFormat};
use failure::Failure;

/// The endpoint for Google Cloud Pub/Sub push subscriptions.
#[derive(Parser)]
#[command(name = "pushweir", version, after_help = "Start with `pushweir demo`.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of log lines [default: text on a terminal, else json for `serve`]
    #[arg(long, global = true, env = "PUSHWEIR_LOG_FORMAT", help_heading = "Logging")]
    log_format: Option<LogFormat>,
    /// off, error, warn or info [default: info for `serve`, else warn]
    #[arg(long, global = true, env = "PUSHWEIR_LOG_LEVEL", help_heading = "Logging")]
    log_level: Option<LevelFilter>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the receiver
    Serve(serve::Args),
    /// Watch signed pushes land, with no set-up and no network
    Demo(demo::Args),
    /// Validate a configuration offline
    Check(check::Args),
    /// Make a local signing key and its key set
    Keygen(keygen::Args),
    /// Send messages to an endpoint as Pub/Sub would
    Push(Box<push::Args>),
    /// List quarantined messages, and replay them through their routes
    #[command(subcommand)]
    Quarantine(quarantine::Command),
    /// Make, list, pause, seek and delete the real subscriptions
    #[command(subcommand)]
    Subscriptions(Box<subscriptions::Command>),
    /// Compare the configuration with the real subscriptions, and try each sink
    Doctor(doctor::Args),
    /// Read a subscription for a while: print its messages, or drain it through a route
    Pull(Box<pull::Args>),
    /// Watch a topic's live messages, as a route would shape them
    Preview(preview::Args),
    /// Turn personal values back into text
    Decrypt(decrypt::Args),
    /// Infer a table from samples, or describe the configuration
    #[command(subcommand)]
    Schema(schema::Command),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

/// What a command needs from outside.
struct Context {
    environment: Environment,
    registry: Registry,
}

/// The whole program, with the given sink types.
///
/// The exit status is 0, 1 for a failure while running, or 2 for bad usage or configuration.
pub fn main(registry: Registry) -> ExitCode {
    let cli = Cli::parse();
    let is_server = matches!(cli.command, Command::Serve(_));
    let wants_json = is_server && !std::io::stderr().is_terminal();
    let format = cli.log_format.unwrap_or(if wants_json { LogFormat::Json } else { LogFormat::Text });
    let level = match &cli.command {
        Command::Serve(_) => LevelFilter::INFO,
        // Its refusals are on purpose, and in its summary.
        Command::Demo(_) => LevelFilter::OFF,
        _ => LevelFilter::WARN,
    };
    #[expect(clippy::disallowed_methods, reason = "the one place")]
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let context = Context { environment: variables.collect(), registry };
    telemetry::init_logs(
        format,
        cli.log_level.unwrap_or(level),
        is_server,
        context.environment.get("GOOGLE_CLOUD_PROJECT"),
    );
    prepare_process();

    let status =
        run(cli.command, &context).map_or_else(|failure| failure.report(format), |()| ExitCode::SUCCESS);
    telemetry::flush_logs();
    status
}

fn run(command: Command, context: &Context) -> Result<(), Failure> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().thread_name("pushweir-sinks").enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(args) => serve::run(args, context).await,
            Command::Demo(args) => demo::run(args, context).await,
            Command::Check(args) => check::run(&args, context),
            Command::Keygen(args) => keygen::run(&args),
            Command::Push(args) => push::run(*args).await,
            Command::Quarantine(command) => quarantine::run(command, context).await,
            Command::Decrypt(args) => decrypt::run(&args, context),
            Command::Schema(command) => schema::run(command, context).await,
            Command::Subscriptions(command) => subscriptions::run(*command, context).await,
            Command::Doctor(args) => doctor::run(args, context).await,
            Command::Pull(args) => pull::run(*args, context).await,
            Command::Preview(args) => preview::run(args, context).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "pushweir", &mut script);
                Ok(say!("{}", String::from_utf8_lossy(&script))?)
            }
        }
    });
    // A write that is stuck in the kernel was never acked, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn prepare_process() {
    // rustls panics if it has to choose, and a program with its own sinks may link a second provider.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    // The usual soft limit of 1,024 files is below Pub/Sub's 3,000 connections. Failing to raise it is no reason to stop.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Ends at SIGTERM or SIGINT. The handlers are in place when this returns.
fn interrupted() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Cancelled at SIGTERM or SIGINT, or after `timeout`.
fn stop_after(timeout: Option<Duration>) -> std::io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    let interrupt = interrupted()?;
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            () = interrupt => {}
            () = tokio::time::sleep(timeout.unwrap_or(Duration::MAX)) => {}
        }
        drop(guard);
    });
    Ok(stop)
}

/// Like `println!`, but a closed pipe is an error to return and not a panic.
macro_rules! say {
    ($($arguments:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($arguments)*)
    }};
}
use say;
