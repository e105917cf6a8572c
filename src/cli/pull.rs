//! `pushweir pull`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use google_cloud_gax::error::rpc::Code;
use jiff::Timestamp;

use super::cloud::{self, Cloud, Consent};
use super::{Context, Failure, instant, stop_after};
use crate::app::App;
use crate::gcp::Admin;
use crate::ingress::pull::{AckCounts, Disposition, End, Pull, PullError, Pulled};
use crate::message::{DeliveryKey, Message, Reason, Record, ResourceName};
use crate::pipeline::FlowControl;
use crate::settings::{LoadScope, Span};
use crate::sink::shape::Shape;
use crate::tools::subscription::endpoint;

/// How long a route's sinks may fail before the run gives up.
const RETRY_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_PEEK_COUNT: u64 = 10;
/// The most unusable messages that a drain skips.
const MAX_RETAINED_MESSAGES: u64 = 100_000;

#[derive(clap::Args)]
#[command(
    after_help = "Without --ack or --route the messages stay in the subscription, and each spends a delivery attempt."
)]
pub(super) struct Args {
    /// Its short or full name
    subscription: String,
    /// Ack each message once it is printed
    #[arg(long)]
    ack: bool,
    /// Send the messages through this route of the configuration, and ack those that it stores
    #[arg(long, value_name = "NAME", conflicts_with = "ack")]
    route: Option<String>,
    /// Stop after this many [default: 10 if they are not acked, else all]
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Stop when none has come for this long
    #[arg(long, value_name = "TIME", default_value = "10s")]
    idle: Span,
    /// The most outstanding messages at once
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..))]
    batch_size: u32,
    /// First seek to this time, such as 2026-07-10 or "2h ago"
    #[arg(long, value_name = "TIME", value_parser = instant::parse)]
    seek: Option<Timestamp>,
    /// First seek to this snapshot
    #[arg(long, value_name = "NAME", conflicts_with = "seek")]
    snapshot: Option<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    cloud: Cloud,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<(), Failure> {
    let (pubsub, config) = args.cloud.load(context)?;
    let name = ResourceName::subscription(&args.subscription, cloud::project(&pubsub, config.as_ref()))?;
    let route = match &args.route {
        Some(route) => Some(open_route(route, &args.cloud, context).await?),
        None => None,
    };
    let admin = Admin::connect(&pubsub.access).await?;
    if args.seek.is_some() || args.snapshot.is_some() {
        if endpoint(&admin.get(&name).await?).is_some() {
            return Err(Failure::running(format!(
                "{name} pushes, so it cannot be pulled; `pushweir subscriptions pause` stops that"
            )));
        }
        eprintln!(
            "{}",
            cloud::seek(&admin, &name, (args.seek, args.snapshot.as_deref()), &args.consent).await?
        );
    }
    let acks = args.ack || route.is_some();
    let limit = args.count.or((!acks).then_some(DEFAULT_PEEK_COUNT));
    let max_outstanding = limit.unwrap_or(u64::MAX).min(if acks { args.batch_size.into() } else { u64::MAX });
    let max_retained =
        if args.ack { 0 } else { limit.map_or(MAX_RETAINED_MESSAGES, |limit| limit - max_outstanding) };
    // What is only looked at stays outstanding until the end.
    let max_bytes = if acks { FlowControl::default().max_bytes } else { usize::MAX };
    let max_messages = max_outstanding as usize;
    let max_retained = max_retained as usize;
    let flow = FlowControl {
        max_messages,
        max_bytes,
        max_retained,
        idle_timeout: args.idle.0,
        ..FlowControl::default()
    };
    let output = Output::new();
    let outcomes = RefCell::new(BTreeMap::<_, u64>::new());
    let stop = stop_after(args.timeout.map(|span| span.0))?;
    let subscription = name.to_string();

    let done = Cell::new(0_u64);
    let unusable = RefCell::new(BTreeMap::<String, u64>::new());
    let failure = Cell::new(None);
    let fail = |reason: Failure| {
        stop.cancel();
        failure.set(failure.take().or(Some(reason)));
        Disposition::BlockKey
    };
    let handle = async |pulled: Pulled| {
        let disposition = match &route {
            None if stop.is_cancelled() => Disposition::BlockKey,
            None => match print(&pulled.to_message(&subscription)) {
                Ok(()) if acks => {
                    output.sync().await.map_or_else(|error| fail(error.into()), |()| Disposition::Ack)
                }
                printed => printed.map_or_else(|error| fail(error.into()), |()| Disposition::Retain),
            },
            Some(OpenRoute { app, name: route }) => {
                match app
                    .pipeline()
                    .submit_with_retry(route, || pulled.to_original(&subscription), RETRY_TIMEOUT, &stop)
                    .await
                {
                    Ok(ack) => {
                        *outcomes.borrow_mut().entry(ack.kind().name()).or_default() += 1;
                        Disposition::Ack
                    }
                    Err(nack) if nack.reason == Reason::Unusable => {
                        *unusable.borrow_mut().entry(nack.explanation()).or_default() += 1;
                        Disposition::BlockKey
                    }
                    Err(nack) => fail(Failure::running(format!(
                        "the rest stay in the subscription: {}",
                        nack.explanation()
                    ))),
                }
            }
        };
        done.set(done.get() + u64::from(disposition != Disposition::BlockKey));
        (pulled, disposition)
    };
    let pull = Pull { access: &pubsub.access, subscription: &name, flow, limit, stop: &stop };
    let mut ack_counts = AckCounts::default();
    let end = loop {
        let left = limit.map(|limit| limit - done.get());
        let result = Pull { limit: left, ..pull }.run(&handle).await;
        ack_counts += result.acks;
        match result.end {
            Ok(End::Closed) if acks && unusable.borrow().is_empty() => {}
            Err(PullError::Refused(error)) if error.code == Code::NotFound => {
                return Err(admin.missing(&name).await.into());
            }
            end => break end,
        }
    };

    if let Some(route) = &route {
        route.app.close().await;
    }
    if acks {
        eprintln!("acked {}", ack_counts.acked_count);
    } else {
        eprintln!("printed, and did not ack, {}", done.get());
    }
    outcomes.take().iter().for_each(|(outcome, count)| eprintln!("{count:>7}  {outcome}"));
    let unusable = unusable.take();
    unusable.iter().for_each(|(reason, count)| {
        eprintln!("{count:>7}  unusable: {}", reason.replace(char::is_control, " "))
    });
    end.map_err(Failure::running)?;
    let left = (!unusable.is_empty()).then(|| {
        Failure::running(
            "unusable messages stay in the subscription, as do those after them in an ordering key",
        )
    });
    let unconfirmed = (ack_counts.unconfirmed_count > 0).then(|| {
        Failure::running(format!(
            "Pub/Sub did not confirm {} acks on {name}; those messages were written, and may be delivered again",
            ack_counts.unconfirmed_count
        ))
    });
    failure.take().or(unconfirmed).or(left).map_or(Ok(()), Err)
}

struct OpenRoute {
    app: App,
    name: String,
}

/// `dedup_window` stays in force: there is one route, so a duplicate is a message that all of its sinks have.
async fn open_route(pattern: &str, cloud: &Cloud, context: &Context) -> Result<OpenRoute, Failure> {
    let config = cloud.config(context, LoadScope::Secrets)?;
    let route = cloud::route(&config, pattern)?.clone();
    let name = route.name.clone();
    let config = config.into_offline([route]);
    Ok(OpenRoute { app: App::open(config).await.map_err(Failure::running)?, name })
}

/// Standard output, if it is a file. What has been written to a pipe is its reader's to keep.
struct Output {
    /// `None` after a failure too, since a second sync can report a success that is none.
    file: RefCell<Option<File>>,
    is_file: bool,
    /// How many syncs have been asked for, and how many of them are covered.
    asked: Cell<u64>,
    covered: Cell<u64>,
}

impl Output {
    fn new() -> Self {
        let file = std::io::stdout().as_fd().try_clone_to_owned().map(File::from).ok();
        let file = file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.is_file()));
        Self { is_file: file.is_some(), file: file.into(), asked: 0.into(), covered: 0.into() }
    }

    /// One sync serves all that were printed in a turn of the event loop.
    async fn sync(&self) -> std::io::Result<()> {
        if !self.is_file {
            return Ok(());
        }
        self.asked.update(|asked| asked + 1);
        let number = self.asked.get();
        tokio::task::yield_now().await;
        if self.covered.get() < number {
            let file = self.file.take().ok_or_else(|| std::io::Error::other("an earlier sync failed"))?;
            tokio::task::block_in_place(|| file.sync_data())?;
            self.file.replace(Some(file));
            self.covered.set(self.asked.get());
        }
        Ok(())
    }
}

/// The leases of other messages are extended meanwhile, however slow the reader.
pub(super) fn print(message: &Message) -> std::io::Result<()> {
    let data = crate::transform::codec::guess(&message.data);
    let line = Shape::Record.line(&Record::new("", DeliveryKey::new("", message), message, data.payload()));
    let line = line.map_err(std::io::Error::other)?;
    tokio::task::block_in_place(|| {
        std::io::stdout().write_all(&line).and_then(|()| std::io::stdout().flush())
    })
}
