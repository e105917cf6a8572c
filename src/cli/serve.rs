//! `pushweir serve`.

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::serve_apply::apply;
use super::sources::Settings;
use super::watch::Watcher;
use super::{Context, Failure, interrupted};
use crate::app::App;
use crate::auth::{Mode, confirm_platform};
use crate::config::Config;
use crate::settings::{Diagnostic, Diagnostics};
use crate::telemetry::Telemetry;

#[derive(clap::Args)]
#[command(
    after_help = "With no configuration, the flags make one route to standard output. With one, they override it.\n\
                        SIGHUP reloads the configuration."
)]
pub(super) struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Reload when the configuration or one of its secret files changes
    #[arg(long, env = "PUSHWEIR_WATCH", value_parser = clap::builder::BoolishValueParser::new())]
    watch: bool,
    /// Make the routes' subscriptions match them, as `subscriptions apply` does, but for steps that discard messages
    #[arg(long, env = "PUSHWEIR_APPLY", value_parser = clap::builder::BoolishValueParser::new())]
    apply: bool,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<(), Failure> {
    let stop = interrupted()?;
    let hangups = signal(SignalKind::hangup())?;
    let mut watcher =
        Watcher::new(if args.watch { args.settings.files().to_vec() } else { Vec::new() }).await;
    let config = args.settings.load(context, true)?;
    confirm_platform(&config.auth).await.map_err(|error| Failure::usage(error.explain()))?;
    if args.watch {
        watcher.also(&config.secret_files).await;
    }
    let routes = config.routes.len();
    let is_open = config.auth.mode == Mode::None && config.auth.takes_pushes;
    let to_apply = args.apply.then(|| args.settings.load(context, false)).transpose()?;
    let telemetry = Telemetry::new(&context.environment).map_err(Failure::usage)?;
    let app = App::open_with(config, telemetry).await.map_err(Failure::running)?;
    let server = app.listen().map_err(Failure::running)?;
    let address = server.address();
    let admin = server.admin_address().map(|address| format!("http://{address}"));
    tracing::info!(
        event = "server_listening",
        routes,
        admin,
        version = env!("CARGO_PKG_VERSION"),
        "listening on {address}"
    );
    if is_open {
        tracing::warn!(
            event = "authentication_disabled",
            "authentication is off: anyone who can reach {address} can push"
        );
    }
    tokio::select! {
        ended = server.run(stop) => Ok(ended?),
        never = reload(&app, &args, context, hangups, watcher) => never,
        never = apply(to_apply) => never,
    }
}

async fn reload(app: &App, args: &Args, context: &Context, mut hangups: Signal, mut watcher: Watcher) -> ! {
    loop {
        tokio::select! {
            Some(()) = hangups.recv() => {}
            () = watcher.changed(), if args.watch => {}
            else => std::future::pending().await,
        }
        let load = || Config::load(&args.settings.sources(context)?, &context.environment, &context.registry);
        match load() {
            Ok(config) => {
                watcher.also(&config.secret_files).await;
                match confirm_platform(&config.auth).await {
                    // It has logged why.
                    Ok(()) => drop(app.reload(config).await),
                    Err(error) => {
                        let diagnostic =
                            Diagnostic { source: "[auth]".into(), position: None, message: error.explain() };
                        app.report_reload_failure(&Diagnostics(vec![diagnostic]));
                    }
                }
            }
            Err(diagnostics) => app.report_reload_failure(&diagnostics),
        }
    }
}
