//! Counts and logs the records that a destination reports as dropped on purpose.

use std::collections::BTreeMap;

use opentelemetry::metrics::Meter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{THROTTLE, sink_label};

/// By sink name. It is static because a sink has no meter, and so that a total survives a reload.
static DROPPED_COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// `reason` is logged, so it must quote no record.
pub(crate) fn count_dropped(sink: &str, record_count: usize, reason: &str) {
    if record_count == 0 {
        return;
    }
    let total = add_to_total(sink, record_count as u64);
    if THROTTLE.admit((sink, "dropped"), Instant::now()).is_some() {
        tracing::warn!(event = "records_dropped", sink, total, "{reason}");
    }
}

/// Starts the sink's series at 0, so that a rate over it shows the first drop.
pub(super) fn register_sink(sink: &str) {
    add_to_total(sink, 0);
}

fn add_to_total(sink: &str, record_count: u64) -> u64 {
    let mut counts = DROPPED_COUNTS.lock();
    let total = counts.entry(sink.into()).or_default();
    *total += record_count;
    *total
}

pub(super) fn register_counter(meter: &Meter) {
    meter
        .u64_observable_counter("pushweir.sink.dropped")
        .with_unit("{message}")
        .with_description("Records that were acked because the destination's ingest pipeline dropped them.")
        .with_callback(|observer| {
            for (sink, total) in DROPPED_COUNTS.lock().iter() {
                observer.observe(*total, &[sink_label(sink)]);
            }
        })
        .build();
}
