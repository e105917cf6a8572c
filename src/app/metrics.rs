//! The counts and levels that are read from the running state whenever metrics are collected.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::AsyncInstrument;
use tokio::time::Instant;

use super::AppState;
use crate::delivery::SinkStatus;
use crate::message::{Acked, Reason};
use crate::pipeline::Route;
use crate::pipeline::status::{RouteSnapshot, RouteState};
use crate::telemetry::{messaging_labels, route_label, sink_label};

type Report<'a> = &'a dyn AsyncInstrument<f64>;

#[derive(Clone, Copy)]
enum Kind {
    Counter,
    Gauge,
}

struct Metric {
    name: &'static str,
    kind: Kind,
    unit: &'static str,
    description: &'static str,
    read: fn(&AppState, Report<'_>),
}

const METRICS: &[Metric] = &[
    Metric {
        name: "messaging.client.consumed.messages",
        kind: Kind::Counter,
        unit: "{message}",
        description: "Messages that reached a route, by what became of them.",
        read: |state, report| {
            for_each_route(state, |route, snapshot| {
                let acks = Acked::ALL.iter().map(|kind| kind.name()).zip(snapshot.totals.acks);
                for (outcome, count) in acks.chain([("refused", snapshot.totals.nacks.values().sum())]) {
                    let labels =
                        [messaging_labels(route.name()), vec![KeyValue::new("outcome", outcome)]].concat();
                    report.observe(count as f64, &labels);
                }
            });
        },
    },
    Metric {
        name: "pushweir.refusals",
        kind: Kind::Counter,
        unit: "{request}",
        description: "Requests that were nacked, by reason. Those that reached no route have no route label.",
        read: |state, report| {
            let observe = |route: Option<&str>, (reason, count): (&Reason, &u64)| {
                let status = KeyValue::new("http.response.status_code", i64::from(reason.status()));
                let labels = [KeyValue::new("reason", reason.code()), status]
                    .into_iter()
                    .chain(route.map(route_label));
                report.observe(*count as f64, &labels.collect::<Vec<_>>());
            };
            state.pipeline.recent.lists().unrouted.iter().for_each(|count| observe(None, count));
            for_each_route(state, |route, snapshot| {
                snapshot.totals.nacks.iter().for_each(|count| observe(Some(route.name()), count))
            });
        },
    },
    Metric {
        name: "pushweir.redeliveries",
        kind: Kind::Counter,
        unit: "{message}",
        description: "Messages past their first attempt. Pub/Sub counts only with a dead-letter policy.",
        read: |state, report| {
            report_by_route(state, report, |_, snapshot| Some(snapshot.totals.redeliveries as f64))
        },
    },
    Metric {
        name: "pushweir.held.messages",
        kind: Kind::Gauge,
        unit: "{message}",
        description: "Outstanding messages.",
        read: |state, report| {
            report_by_route(state, report, |route, _| Some(state.pipeline.route_usage(route).requests as f64))
        },
    },
    Metric {
        name: "pushweir.held.memory",
        kind: Kind::Gauge,
        unit: "By",
        description: "Memory reserved for outstanding messages.",
        read: |state, report| {
            report_by_route(state, report, |route, _| Some(state.pipeline.route_usage(route).bytes as f64))
        },
    },
    Metric {
        name: "pushweir.route.acked",
        kind: Kind::Gauge,
        unit: "1",
        description: "The share of the last minute's answers that were acks. Pub/Sub wants 0.99.",
        read: |state, report| {
            report_by_route(state, report, |_, snapshot| Some(snapshot.window_figures()?.ack_ratio))
        },
    },
    Metric {
        name: "pushweir.route.mean_latency",
        kind: Kind::Gauge,
        unit: "s",
        description: "The mean time to the last minute's answers. Pub/Sub wants under 1 s.",
        read: |state, report| {
            report_by_route(state, report, |_, snapshot| {
                Some(snapshot.window_figures()?.mean_latency_seconds)
            })
        },
    },
    Metric {
        name: "pushweir.route.state",
        kind: Kind::Gauge,
        unit: "",
        description: "1 for the state that the route is in, and 0 for the others.",
        read: |state, report| {
            for_each_route(state, |route, snapshot| {
                for state in RouteState::ALL {
                    let labels = [route_label(route.name()), KeyValue::new("state", state.name())];
                    report.observe(u8::from(state == snapshot.state).into(), &labels);
                }
            });
        },
    },
    Metric {
        name: "pushweir.sink.queued",
        kind: Kind::Gauge,
        unit: "{message}",
        description: "Records that wait for a write.",
        read: |state, report| report_by_sink(state, report, |status| status.queued),
    },
    Metric {
        name: "pushweir.sink.duplicates",
        kind: Kind::Counter,
        unit: "{message}",
        description: "Records that the destination skipped because it had their key.",
        read: |state, report| report_by_sink(state, report, |status| status.duplicates),
    },
    Metric {
        name: "pushweir.sink.breaker",
        kind: Kind::Gauge,
        unit: "",
        description: "The circuit breaker: 0 closed, 1 half-open, 2 open.",
        read: |state, report| report_by_sink(state, report, |status| status.breaker as usize),
    },
    Metric {
        name: "pushweir.sink.writes",
        kind: Kind::Gauge,
        unit: "{write}",
        description: "Writes in progress.",
        read: |state, report| report_by_sink(state, report, |status| status.writes),
    },
    Metric {
        name: "pushweir.sink.concurrency",
        kind: Kind::Gauge,
        unit: "{write}",
        description: "How many writes may now run at once.",
        read: |state, report| report_by_sink(state, report, |status| status.concurrency),
    },
    Metric {
        name: "pushweir.keys.age",
        kind: Kind::Gauge,
        unit: "s",
        description: "Time since the signing keys were fetched.",
        read: |state, report| {
            state
                .pipeline
                .snapshot()
                .authenticator
                .key_age()
                .into_iter()
                .for_each(|age| report.observe(age.as_secs_f64(), &[]));
        },
    },
    Metric {
        name: "pushweir.config.rejected",
        kind: Kind::Gauge,
        unit: "",
        description: "1 while the last reload has failed, and an older configuration is in use.",
        read: |state, report| report.observe(u8::from(state.reload_error.lock().is_some()).into(), &[]),
    },
];

pub(super) fn register(state: &Arc<AppState>) {
    let meter = &state.pipeline.telemetry.meter;
    for &Metric { name, kind, unit, description, read } in METRICS {
        // Weak, since the state owns the provider that owns this callback.
        let state = Arc::downgrade(state);
        let callback =
            move |report: Report<'_>| state.upgrade().into_iter().for_each(|state| read(&state, report));
        match kind {
            Kind::Counter => {
                meter
                    .f64_observable_counter(name)
                    .with_unit(unit)
                    .with_description(description)
                    .with_callback(callback)
                    .build();
            }
            Kind::Gauge => {
                meter
                    .f64_observable_gauge(name)
                    .with_unit(unit)
                    .with_description(description)
                    .with_callback(callback)
                    .build();
            }
        }
    }
}

fn for_each_route(state: &AppState, callback: impl Fn(&Route, &RouteSnapshot)) {
    let now = Instant::now();
    state
        .pipeline
        .snapshot()
        .router
        .routes()
        .iter()
        .for_each(|route| callback(route, &route.status.snapshot(now)));
}

fn report_by_route(
    state: &AppState,
    report: Report<'_>,
    value: impl Fn(&Route, &RouteSnapshot) -> Option<f64>,
) {
    for_each_route(state, |route, snapshot| {
        value(route, snapshot)
            .into_iter()
            .for_each(|value| report.observe(value, &[route_label(route.name())]));
    });
}

fn report_by_sink(state: &AppState, report: Report<'_>, value: fn(&SinkStatus) -> usize) {
    for (name, sink) in &state.pipeline.snapshot().sinks {
        report.observe(value(&sink.status()) as f64, &[sink_label(name)]);
    }
}
