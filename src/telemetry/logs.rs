//! Log lines on standard error: readable on a terminal, and Cloud Logging's JSON elsewhere.

use std::fmt::{self, Write as _};
use std::sync::OnceLock;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use opentelemetry::trace::{SpanContext, TraceContextExt};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const MAX_QUEUED_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(300);

/// A server's lines go through a thread, since a stalled reader of standard error must hold up no request.
static QUEUE: OnceLock<SyncSender<Queued>> = OnceLock::new();

enum Queued {
    Line(String),
    /// Signalled once every earlier line is written.
    Flush(SyncSender<()>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    /// For people.
    Text,
    /// For Cloud Logging.
    Json,
}

/// Libraries get to log only their errors: below that they quote requests.
pub(crate) fn init_logs(format: LogFormat, level: LevelFilter, is_server: bool, project: Option<&str>) {
    if is_server {
        QUEUE.get_or_init(|| {
            let (queue, queued) = mpsc::sync_channel(MAX_QUEUED_LINES);
            std::thread::spawn(move || {
                for item in queued {
                    match item {
                        Queued::Line(line) => write_line(&line),
                        // The caller may have timed out.
                        Queued::Flush(done) => done.send(()).unwrap_or_default(),
                    }
                }
            });
            queue
        });
    }
    let targets = Targets::new().with_target("pushweir", level).with_default(level.min(LevelFilter::ERROR));
    let subscriber = tracing_subscriber::registry()
        .with(Lines { format, project: project.map(Into::into) }.with_filter(targets));
    // A program that embeds pushweir may have its own.
    if tracing::subscriber::set_global_default(subscriber).is_ok() && (is_server || format == LogFormat::Json)
    {
        std::panic::set_hook(Box::new(log_panic));
    }
}

/// Only a literal message is logged. A formatted one, as from a failed slice or `unwrap`, can quote a payload.
fn log_panic(panic: &std::panic::PanicHookInfo<'_>) {
    let location = panic.location().map(ToString::to_string).unwrap_or_default();
    let message = panic.payload().downcast_ref::<&str>().unwrap_or(&"its message is withheld");
    tracing::error!(event = "panicked", "panicked at {location}: {message}");
}

/// Waits a moment for queued lines to be written.
pub(crate) fn flush_logs() {
    let (done_sender, done_receiver) = mpsc::sync_channel(1);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Queued::Flush(done_sender)).is_ok()) {
        let _ = done_receiver.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn write_line(line: &str) {
    // There is nowhere to report a failure to log.
    let _ = crate::stdio::write_stderr(line);
}

struct Lines {
    format: LogFormat,
    /// The Google Cloud project that holds the traces.
    project: Option<String>,
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        // An unauthenticated sender can make the HTTP layer log, any number of times.
        let metadata = event.metadata();
        if !metadata.target().starts_with("pushweir")
            && super::THROTTLE.admit(metadata.callsite(), tokio::time::Instant::now()).is_none()
        {
            return;
        }
        let mut fields = Fields::default();
        event.record(&mut fields);
        opentelemetry::Context::map_current(|context| {
            fields.add_trace(context.span().span_context(), self.project.as_deref())
        });
        if metadata.target().starts_with("opentelemetry") {
            // The SDK names its events, and leaves their message empty.
            fields.0.insert(
                "message".into(),
                "cannot export telemetry; check the collector, and OTEL_EXPORTER_OTLP_ENDPOINT".into(),
            );
            fields.0.insert("event".into(), "telemetry_export_failed".into());
        } else if !metadata.target().starts_with("pushweir") {
            fields.0.entry("event").or_insert_with(|| "library_error".into());
        }
        let level = *event.metadata().level();
        let time = jiff::Timestamp::now();
        let mut line = match self.format {
            LogFormat::Json => fields.json(level, time),
            LogFormat::Text => fields.text(level, time),
        };
        line.push('\n');
        match QUEUE.get() {
            Some(queue) => drop(queue.try_send(Queued::Line(line))),
            None => write_line(&line),
        }
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn add_trace(&mut self, span: &SpanContext, project: Option<&str>) {
        if span.is_valid() {
            let id = span.trace_id();
            let trace = project.map_or(id.to_string(), |project| format!("projects/{project}/traces/{id}"));
            let fields = [
                ("trace", trace.into()),
                ("spanId", span.span_id().to_string().into()),
                ("trace_sampled", span.is_sampled().into()),
            ];
            self.0.extend(fields.map(|(name, value)| (format!("logging.googleapis.com/{name}"), value)));
        }
    }

    fn json(mut self, level: Level, time: jiff::Timestamp) -> String {
        let severity = match level {
            Level::WARN => "WARNING",
            Level::TRACE => "DEBUG",
            other => other.as_str(),
        };
        self.0.insert("severity".into(), severity.into());
        self.0.insert("time".into(), time.to_string().into());
        self.0.entry("message").or_insert_with(|| "".into());
        Value::Object(self.0).to_string()
    }

    fn text(mut self, level: Level, time: jiff::Timestamp) -> String {
        let mut line = format!("{} {level:>5} ", time.strftime("%H:%M:%S"));
        // Part of a message can be a sender's, and must not move the cursor or forge a line.
        for character in self.0.remove("message").iter().filter_map(Value::as_str).flat_map(str::chars) {
            if character.is_control() {
                line.extend(character.escape_default())
            } else {
                line.push(character)
            }
        }
        for (name, value) in &self.0 {
            let _ = write!(line, " {name}={value}");
        }
        line
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }
}
