//! The histograms, which alone are written as things happen. Counts and levels are read when they are collected.
//!
//! Binding the labels once makes a record 7 ns and not 60. That API is experimental, and stays in this file.

use std::sync::OnceLock;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{BoundHistogram, Histogram, Meter};

/// The semantic conventions' bounds, and more for ack deadlines beyond 10 s.
const SECONDS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];
const AGES: &[f64] = &[0.1, 0.25, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 21_600.0, 86_400.0, 604_800.0];
const SIZES: &[f64] = &[1.0, 2.0, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0, 1000.0, 10_000.0];

pub(crate) struct Instruments {
    ack_latency: Histogram<f64>,
    age: Histogram<f64>,
    write_latency: Histogram<f64>,
    batch_size: Histogram<f64>,
}

pub(crate) struct RouteInstruments {
    ack_latency: Series,
    age: Series,
}

pub(crate) struct SinkInstruments {
    write_latency: Series,
    batch_size: Series,
}

/// Bound at its first use, so that an idle route exports no empty buckets: samples are paid for.
struct Series {
    histogram: Histogram<f64>,
    labels: Vec<KeyValue>,
    bound: OnceLock<BoundHistogram<f64>>,
}

impl Series {
    fn new(histogram: &Histogram<f64>, labels: Vec<KeyValue>) -> Self {
        Self { histogram: histogram.clone(), labels, bound: OnceLock::new() }
    }

    fn record(&self, value: f64) {
        self.bound.get_or_init(|| self.histogram.bind(&self.labels)).record(value);
    }
}

impl Instruments {
    pub(super) fn new(meter: &Meter) -> Self {
        super::dropped::register_counter(meter);
        let histogram = |name, unit, bounds: &[f64], description| {
            meter
                .f64_histogram(name)
                .with_unit(unit)
                .with_boundaries(bounds.into())
                .with_description(description)
                .build()
        };
        Self {
            ack_latency: histogram(
                "messaging.process.duration",
                "s",
                SECONDS,
                "Time from a message's arrival to its ack.",
            ),
            age: histogram(
                "pushweir.message.age",
                "s",
                AGES,
                "Time from a message's publication to its arrival.",
            ),
            write_latency: histogram(
                "pushweir.sink.write.duration",
                "s",
                SECONDS,
                "Time that one write to a sink took.",
            ),
            batch_size: histogram(
                "pushweir.sink.batch.size",
                "{message}",
                SIZES,
                "Records in one write to a sink.",
            ),
        }
    }

    pub(crate) fn route(&self, name: &str) -> RouteInstruments {
        RouteInstruments {
            ack_latency: Series::new(&self.ack_latency, messaging_labels(name)),
            age: Series::new(&self.age, vec![route_label(name)]),
        }
    }

    pub(crate) fn sink(&self, name: &str) -> SinkInstruments {
        super::dropped::register_sink(name);
        let series = |histogram| Series::new(histogram, vec![sink_label(name)]);
        SinkInstruments { write_latency: series(&self.write_latency), batch_size: series(&self.batch_size) }
    }
}

impl RouteInstruments {
    pub(crate) fn record_age(&self, age: jiff::SignedDuration) {
        self.age.record(age.as_secs_f64().max(0.0));
    }

    pub(crate) fn record_ack(&self, latency: Duration) {
        self.ack_latency.record(latency.as_secs_f64());
    }
}

impl SinkInstruments {
    pub(crate) fn record_write(&self, records: usize, duration: Duration) {
        self.batch_size.record(records as f64);
        self.write_latency.record(duration.as_secs_f64());
    }
}

pub(crate) fn route_label(name: &str) -> KeyValue {
    KeyValue::new("route", name.to_owned())
}

pub(crate) fn sink_label(name: &str) -> KeyValue {
    KeyValue::new("sink", name.to_owned())
}

/// What the semantic conventions require of their messaging metrics and spans.
pub(crate) fn messaging_labels(route: &str) -> Vec<KeyValue> {
    vec![
        route_label(route),
        KeyValue::new("messaging.system", "gcp_pubsub"),
        KeyValue::new("messaging.operation.name", "process"),
    ]
}
