//! `pushweir push`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use indicatif::{ProgressBar, ProgressStyle};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::keygen::{KEY_FILE, LOCAL_ACCOUNT};
use super::samples::{self, Split, Unreadable};
use super::{Failure, interrupted, say};
use crate::message::Message;
use crate::settings::Span;
use crate::tools::simulator::{
    Answer, Backoff, Credentials, Event, HttpEndpoint, Issuer, Subscription, Transport, Wrapping,
};

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 unless every message was acked.")]
pub(super) struct Args {
    /// The endpoint
    url: String,
    /// Files of messages; - is standard input, and the default
    files: Vec<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Stop after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    #[command(flatten, next_help_heading = "Messages")]
    messages: MessageArgs,
    #[command(flatten, next_help_heading = "Requests")]
    requests: RequestArgs,
    #[command(flatten, next_help_heading = "Subscription")]
    model: ModelArgs,
}

#[derive(clap::Args)]
struct MessageArgs {
    /// How a file is cut into messages
    #[arg(long, default_value = "auto")]
    split: Split,
    /// Send this many made-up JSON messages in place of files
    #[arg(long, value_name = "COUNT", conflicts_with = "files")]
    generate: Option<u64>,
    /// The size of each made-up message
    #[arg(long, default_value = "1KiB", value_parser = message_size)]
    size: usize,
    /// Publish this many messages a second [default: all are a backlog]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// An attribute for every message; can repeat
    #[arg(long, value_name = "KEY=VALUE", value_parser = attribute)]
    attribute: Vec<(String, String)>,
    /// An ordering key; repeat it to use several in turn
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    ordering_key: Vec<String>,
    /// The subscription's name, full or short
    #[arg(long, default_value = "local", value_name = "NAME")]
    subscription: String,
    /// The topic's name, which only CloudEvents carry
    #[arg(long, default_value = "local", value_name = "NAME")]
    topic: String,
}

#[derive(clap::Args)]
struct RequestArgs {
    /// The signing key, from `pushweir keygen`
    #[arg(long, default_value = KEY_FILE, value_name = "FILE")]
    key: PathBuf,
    /// The token's audience [default: the URL, as in Pub/Sub]
    #[arg(long)]
    audience: Option<String>,
    /// The token's e-mail address
    #[arg(long, default_value = LOCAL_ACCOUNT, value_name = "EMAIL")]
    service_account: String,
    /// Send no token
    #[arg(long)]
    no_auth: bool,
    /// The form of each request
    #[arg(long, default_value = "wrapped")]
    format: Wrapping,
    /// Use HTTP/2; without TLS that is h2c
    #[arg(long)]
    http2: bool,
    /// PEM certificates to trust in place of the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

#[derive(clap::Args)]
struct ModelArgs {
    /// How long a request may take
    #[arg(long, default_value = "10s", value_name = "TIME")]
    ack_deadline: Span,
    /// The retry policy's first wait, which doubles with each attempt
    #[arg(long, default_value = "0s", value_name = "TIME")]
    min_retry_delay: Span,
    /// The retry policy's longest wait
    #[arg(long, default_value = "600s", value_name = "TIME")]
    max_retry_delay: Span,
    /// Deliveries before a message is dead-lettered; 0 for no limit
    #[arg(long, default_value = "5", value_name = "COUNT")]
    max_attempts: u32,
    /// The model of the pause that nacks cause
    #[arg(long, default_value = "count")]
    backoff: Backoff,
    /// The most requests at once
    #[arg(long, default_value = "3000", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_window: u32,
}

pub(super) async fn run(args: Args) -> Result<(), Failure> {
    let endpoint = args.requests.endpoint(&args.url)?;
    let interrupt = interrupted()?;
    let limit = args.timeout.map_or(Duration::MAX, |span| span.0);
    let stop = async {
        tokio::select! {
            () = interrupt => {}
            () = sleep(limit) => {}
        }
    };
    let mut progress = Progress::new(args.messages.generate);
    // Few, since each can be 10 MB.
    let (sender, mut receiver) =
        mpsc::channel(if args.messages.generate.is_some() && args.messages.size < 65536 { 256 } else { 16 });
    // A thread of its own, since standard input can block for ever.
    std::thread::spawn(move || args.messages.publish(args.files, &sender));
    let mut unreadable = None;
    let mut is_complete = false;
    let source = stream::poll_fn(|context| {
        receiver.poll_recv(context).map(|next| {
            is_complete = next.is_none();
            next?.map_err(|error| unreadable = Some(error)).ok()
        })
    });
    let subscription = args.model.subscription();
    let report =
        subscription.run(source, |message| endpoint.push(message), |event| progress.show(&event), stop).await;
    progress.bar.finish_and_clear();

    if args.json {
        say!("{}", serde_json::json!(report))?;
    } else if report.messages > 0 {
        say!("{report}")?;
    }
    match unreadable {
        Some(error) => Err(Failure::usage(error)),
        None if !is_complete => {
            Err(Failure::running(format!("stopped after {} acks, with more to send", report.acks)))
        }
        None if report.acks < report.messages => Err(Failure::running(format!(
            "{} of {} messages were not acked",
            report.messages - report.acks,
            report.messages
        ))),

        None if report.messages == 0 => Err(Failure::usage("the input has no messages")),
        None => Ok(()),
    }
}

impl MessageArgs {
    /// Ends at the first error, or when nobody listens.
    fn publish(&self, mut files: Vec<PathBuf>, sender: &mpsc::Sender<Result<Message, Unreadable>>) {
        if files.is_empty() && self.generate.is_none() {
            files.push("-".into());
        }
        let made_up = (0..self.generate.unwrap_or(0)).map(|number| Ok(made_up(number, self.size)));
        let payloads = files.iter().flat_map(|path| samples::read(path, self.split)).chain(made_up);
        let full_name = |kind: &str, name: &str| match name.contains('/') {
            true => name.to_owned(),
            false => format!("projects/local/{kind}/{name}"),
        };
        let subscription = full_name("subscriptions", &self.subscription);
        let topic = full_name("topics", &self.topic);
        let attributes: BTreeMap<_, _> = self.attribute.iter().cloned().collect();
        let first_id = fastrand::u64(1..9_000_000) * 1_000_000_000;
        let started_at = Instant::now();
        let mut keys = self.ordering_key.iter().cycle();
        for (number, payload) in (0..).zip(payloads) {
            if let Some(rate) = self.rate {
                std::thread::sleep(
                    Duration::from_secs_f64(number as f64 / f64::from(rate))
                        .saturating_sub(started_at.elapsed()),
                );
            }
            let message = payload.map(|data| Message {
                publish_time: Timestamp::from_millisecond(Timestamp::now().as_millisecond()).ok(),
                subscription: Some(subscription.clone()),
                topic: Some(topic.clone()),
                ordering_key: keys.next().cloned(),
                attributes: attributes.clone(),
                ..Message::new(Some((first_id + number).to_string()), data)
            });
            if message.is_err() | sender.blocking_send(message).is_err() {
                return;
            }
        }
    }
}

fn made_up(number: u64, size: usize) -> Vec<u8> {
    let mut json = format!(r#"{{"n":{number},"filler":""#).into_bytes();
    json.resize(json.len().max(size.saturating_sub(2)), b'x');
    json.extend(b"\"}");
    json
}

impl RequestArgs {
    fn endpoint(&self, url: &str) -> Result<HttpEndpoint, Failure> {
        let read = |path: &PathBuf, advice: &str| {
            std::fs::read_to_string(path)
                .map_err(|error| Failure::usage(format!("cannot read {}: {error}{advice}", path.display())))
        };
        let credentials = (!self.no_auth).then(|| {
            let pem = read(&self.key, "; make a key with `pushweir keygen`, or pass --no-auth")?;
            let issuer = Issuer::from_pem(&pem)
                .map_err(|error| Failure::usage(format!("{}: {error}", self.key.display())))?;
            let audience = self.audience.clone().unwrap_or_else(|| url.into());
            Ok::<_, Failure>(Credentials {
                issuer: Arc::new(issuer),
                audience,
                account: self.service_account.clone(),
            })
        });
        let roots = self.ca_file.as_ref().map(|path| read(path, "")).transpose()?.unwrap_or_default();
        let transport = Transport { wrapping: self.format, http2: self.http2, roots: roots.into() };
        HttpEndpoint::new(url, &transport, credentials.transpose()?).map_err(Failure::usage)
    }
}

impl ModelArgs {
    fn subscription(&self) -> Subscription {
        Subscription {
            ack_deadline: self.ack_deadline.0,
            retry_policy: Some((self.min_retry_delay.0, self.max_retry_delay.0)),
            max_attempts: Some(self.max_attempts).filter(|&max| max > 0),
            backoff: self.backoff,
            max_window: self.max_window as usize,
        }
    }
}

/// On standard error, and only on a terminal, apart from the first nack of each kind.
struct Progress {
    bar: ProgressBar,
    kinds_shown: HashSet<String>,
}

impl Progress {
    fn new(total: Option<u64>) -> Self {
        let (bar, template) = match total {
            Some(total) => (ProgressBar::new(total), "{bar:30} {pos}/{len} acked, {per_sec:1} {msg}"),
            None => (ProgressBar::no_length(), "{spinner} {pos} acked, {per_sec:1} {msg}"),
        };
        bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        bar.enable_steady_tick(Duration::from_millis(200));
        Self { bar, kinds_shown: HashSet::new() }
    }

    fn show(&mut self, event: &Event<'_>) {
        self.bar.set_position(event.report.acks);
        if event.answer.is_ack()
            && !event.report.acks.is_power_of_two()
            && !event.report.acks.is_multiple_of(100)
        {
            return;
        }
        let nacks: u64 = event.report.nacks.values().sum();
        let pause = if event.pause.is_zero() {
            String::new()
        } else {
            format!(", pausing {:.1}s", event.pause.as_secs_f64())
        };
        self.bar.set_message(format!("({nacks} nacks, window {}{pause})", event.window));
        if !event.answer.is_ack() && self.kinds_shown.insert(event.answer.kind()) {
            let reason = match event.answer {
                Answer::Status(_, text) | Answer::Unreachable(text) => text,
                Answer::Deadline => "no answer within the ack deadline",
            };
            self.bar
                .suspend(|| tracing::warn!(event = "push_nacked", "nack, {}: {reason}", event.answer.kind()));
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidArgument {
    #[error("write it as KEY=VALUE")]
    Attribute,
    /// The `bytesize` crate's errors are strings.
    #[error("{0}")]
    Size(String),
    #[error("Pub/Sub's limit is 10 MB")]
    TooLarge,
}

pub(super) fn attribute(text: &str) -> Result<(String, String), InvalidArgument> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or(InvalidArgument::Attribute)?;
    Ok((key.into(), value.into()))
}

fn message_size(text: &str) -> Result<usize, InvalidArgument> {
    let size = text.parse::<bytesize::ByteSize>().map_err(InvalidArgument::Size)?.as_u64();
    if size <= samples::MAX_MESSAGE_BYTES as u64 { Ok(size as usize) } else { Err(InvalidArgument::TooLarge) }
}
