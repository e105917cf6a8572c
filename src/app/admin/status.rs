//! The document at `/api/status`.

use serde_json::{Map, Value, json};
use tokio::time::Instant;

use crate::app::AppState;
use crate::message::Acked;
use crate::pipeline::Route;
use crate::pipeline::status::Failure;

pub(super) fn build_document(state: &AppState) -> Value {
    let snapshot = state.pipeline.snapshot();
    let now = Instant::now();
    let sinks = snapshot.sinks.values().map(|sink| json!(sink.status()));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "started": state.started,
        "now": jiff::Timestamp::now(),
        "ready": state.pipeline.is_ready(),
        "reload_error": *state.reload_error.lock(),
        "keys_age_seconds": snapshot.authenticator.key_age().map(|age| age.as_secs()),
        "routes": snapshot.router.routes().iter().map(|route| describe_route(route, state, now)).collect::<Vec<_>>(),
        "sinks": sinks.collect::<Vec<_>>(),
        "recent": state.pipeline.recent.lists(),
    })
}

fn describe_route(route: &Route, state: &AppState, now: Instant) -> Value {
    let settings = &route.settings;
    let snapshot = route.status.snapshot(now);
    let usage = state.pipeline.route_usage(route);
    let totals = &snapshot.totals;
    let figures = snapshot.window_figures();
    let acks = Acked::ALL.iter().zip(totals.acks).map(|(kind, count)| (kind.name().to_owned(), json!(count)));
    let nacks = totals.nacks.iter().map(|(reason, count)| (reason.code().to_owned(), json!(count)));
    let failure = totals.last_failure.as_ref().map(|Failure { time, nack }| {
        json!({ "time": time, "status": nack.reason.status(), "message": nack.explanation(), "advice": nack.reason.advice() })
    });
    // Rows and not objects, and none for an idle route: there can be a thousand routes.
    let is_idle = snapshot.history.iter().all(|second| second.acks + second.nacks == 0);
    let history = snapshot.history.iter().filter(|_| !is_idle).map(|second| {
        let mean_ms = f64::from(second.seconds) * 1000.0 / f64::from((second.acks + second.nacks).max(1));
        json!([second.acks, second.nacks, (mean_ms * 10.0).round() / 10.0])
    });
    json!({
        "name": settings.name,
        "state": snapshot.state,
        "paused_in_config": settings.paused,
        "path": settings.path,
        "subscriptions": settings.subscriptions.iter().map(|pattern| pattern.as_str()).collect::<Vec<_>>(),
        "sinks": settings.sinks,
        "quarantine": settings.quarantine,
        "acks": acks.collect::<Map<_, _>>(),
        "nacks": nacks.collect::<Map<_, _>>(),
        "redeliveries": totals.redeliveries,
        "held": { "messages": usage.requests, "bytes": usage.bytes },
        "ack_share": figures.map(|figures| figures.ack_ratio),
        "mean_latency_seconds": figures.map(|figures| figures.mean_latency_seconds),
        "last_message": totals.last_message,
        "last_failure": failure,
        "history": history.collect::<Vec<_>>(),
    })
}
