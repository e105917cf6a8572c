//! What the process tells its operator.

mod dropped;
mod export;
mod instruments;
mod logs;
mod throttle;
mod traces;

use std::sync::LazyLock;

use tokio::time::Instant;

use crate::message::{Cause, Nack};
pub(crate) use dropped::count_dropped;
pub(crate) use export::Telemetry;
pub(crate) use instruments::{
    Instruments, RouteInstruments, SinkInstruments, messaging_labels, route_label, sink_label,
};
pub(crate) use logs::{LogFormat, flush_logs, init_logs};
use throttle::Throttle;
pub use traces::trace_headers;
pub(crate) use traces::{Tracer, end_message_span, publisher_span};

const MAX_LOGGED_ID_BYTES: usize = 128;

static THROTTLE: LazyLock<Throttle> = LazyLock::new(Throttle::default);

/// Logs a refusal, unless one like it was logged a moment ago.
pub(crate) fn log_nack(route: Option<&str>, nack: &Nack) {
    if let Some(more) = THROTTLE.admit((route, nack.kind()), Instant::now()) {
        let status = nack.reason.status();
        let error = nack.reason.code();
        let more = (more > 0).then_some(more);
        tracing::warn!(
            event = "request_refused",
            route,
            status,
            error,
            more,
            "refused: {}",
            nack.explanation()
        );
    }
}

pub(crate) fn log_quarantined(route: &str, sink: &str, message_id: &str, cause: &Cause) {
    if let Some(more) = THROTTLE.admit((route, "quarantined"), Instant::now()) {
        let more = (more > 0).then_some(more);
        // The sender chooses the id.
        let id = &message_id[..message_id.floor_char_boundary(MAX_LOGGED_ID_BYTES)];
        tracing::warn!(
            event = "message_quarantined",
            route,
            sink,
            more,
            "quarantined message {id} of route {route} in sink {sink}: {cause}. See `pushweir quarantine list`"
        );
    }
}

pub(crate) fn log_duplicates(sink: &str, total: usize) {
    if THROTTLE.admit((sink, "duplicates"), Instant::now()).is_some() {
        tracing::info!(
            event = "duplicates_skipped",
            sink,
            total,
            "skipped rows whose key already exists. To correct rows by a replay, set on_conflict = \"update\""
        );
    }
}

pub(crate) fn log_trim_failed(cause: &Cause) {
    if THROTTLE.admit("trim", Instant::now()).is_some() {
        tracing::warn!(event = "table_trim_failed", "cannot trim a table: {cause}");
    }
}
