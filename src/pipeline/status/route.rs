//! One route's counts and state. They outlive a reload.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::window::{SecondCounts, Window};
use crate::message::{Acked, NACK_RETENTION, Nack, Reason};

/// A route is failing after this many consecutive failures, or after one with no ack for `MIN_FAILING_DURATION`.
const MAX_CONSECUTIVE_FAILURES: u32 = 5;
/// Keeps mixed traffic from logging a change of state for each message.
const MIN_FAILING_DURATION: Duration = Duration::from_secs(5);
/// Early nacks come in bursts, so a route counts as throttled for this long after a 429.
const THROTTLED_DURATION: Duration = Duration::from_secs(30);
/// Over which the share of acks and the mean latency are taken.
const RECENT_SECONDS: usize = 60;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RouteState {
    /// No message has come yet.
    Waiting,
    Consuming,
    /// Pub/Sub is being asked to send less.
    Throttled,
    Paused,
    Failing,
}

impl RouteState {
    pub(crate) const ALL: [Self; 5] =
        [Self::Waiting, Self::Consuming, Self::Throttled, Self::Paused, Self::Failing];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Consuming => "consuming",
            Self::Throttled => "throttled",
            Self::Paused => "paused",
            Self::Failing => "failing",
        }
    }
}

pub(crate) struct RouteStatus {
    name: String,
    epoch: Instant,
    counts: Mutex<Counts>,
    paused_by_admin: AtomicBool,
    paused_in_config: AtomicBool,
    consecutive_unusable: AtomicU32,
}

struct Counts {
    totals: Totals,
    window: Window,
    /// Never `Paused`, which the pause flags override it with.
    state: RouteState,
    changed_at: Instant,
    consecutive_failures: u32,
    last_ack: Option<Instant>,
    last_throttle: Option<Instant>,
    last_failure: Option<Instant>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Totals {
    /// In the order of [`Acked::ALL`].
    pub(crate) acks: [u64; Acked::ALL.len()],
    pub(crate) nacks: BTreeMap<Reason, u64>,
    pub(crate) redeliveries: u64,
    pub(crate) last_message: Option<Timestamp>,
    pub(crate) last_failure: Option<Failure>,
}

#[derive(Debug, Clone)]
pub(crate) struct Failure {
    pub(crate) time: Timestamp,
    pub(crate) nack: Nack,
}

/// The two figures that determine Pub/Sub's push window.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct WindowFigures {
    pub(crate) ack_ratio: f64,
    pub(crate) mean_latency_seconds: f64,
}

/// The result of one delivery to a route.
pub(crate) struct MessageOutcome<'a> {
    pub(crate) outcome: Result<Acked, &'a Nack>,
    pub(crate) received: Timestamp,
    pub(crate) is_redelivery: bool,
    pub(crate) latency: Duration,
}

pub(crate) struct RouteSnapshot {
    pub(crate) state: RouteState,
    pub(crate) totals: Totals,
    pub(crate) history: Vec<SecondCounts>,
}

impl RouteStatus {
    pub(crate) fn new(name: &str) -> Self {
        let epoch = Instant::now();
        let counts = Counts {
            totals: Totals::default(),
            window: Window::new(),
            state: RouteState::Waiting,
            changed_at: epoch,
            consecutive_failures: 0,
            last_ack: None,
            last_throttle: None,
            last_failure: None,
        };

        Self {
            name: name.into(),
            epoch,
            counts: Mutex::new(counts),
            paused_by_admin: false.into(),
            paused_in_config: false.into(),
            consecutive_unusable: 0.into(),
        }
    }

    pub(crate) fn record(&self, result: &MessageOutcome<'_>, now: Instant) {
        let mut counts = self.counts.lock();
        counts.window.add((now - self.epoch).as_secs(), result.outcome.is_ok(), result.latency);
        counts.totals.redeliveries += u64::from(result.is_redelivery);
        counts.totals.last_message = Some(result.received);
        match result.outcome {
            Ok(kind) => {
                counts.totals.acks[kind as usize] += 1;
                counts.consecutive_failures = 0;
                counts.last_ack = Some(now);
            }
            Err(nack) => {
                *counts.totals.nacks.entry(nack.reason).or_default() += 1;
                if matches!(nack.reason, Reason::Paused | Reason::Shutdown) {
                    return;
                }
                counts.totals.last_failure =
                    Some(Failure { time: result.received + result.latency, nack: nack.clone() });
                if nack.reason.status() == 429 {
                    counts.last_throttle = Some(now);
                } else {
                    counts.consecutive_failures = counts.consecutive_failures.saturating_add(1);
                    counts.last_failure = Some(now);
                }
            }
        }
        self.update(&mut counts, now);
    }

    /// Moves to the state that the counts call for, and logs a change.
    fn update(&self, counts: &mut Counts, now: Instant) {
        let within =
            |then: Option<Instant>, time| then.is_some_and(|then| now.saturating_duration_since(then) < time);
        if counts.consecutive_failures > 0 && !within(counts.last_failure, NACK_RETENTION) {
            counts.consecutive_failures = 0;
        }
        let is_failing = counts.state == RouteState::Failing;
        let state = match counts.consecutive_failures {
            MAX_CONSECUTIVE_FAILURES.. => RouteState::Failing,
            1.. if is_failing || !within(counts.last_ack, MIN_FAILING_DURATION) => RouteState::Failing,
            _ if is_failing && within(Some(counts.changed_at), MIN_FAILING_DURATION) => RouteState::Failing,
            _ if within(counts.last_throttle, THROTTLED_DURATION) => RouteState::Throttled,
            _ if counts.last_ack.is_some() => RouteState::Consuming,
            _ => RouteState::Waiting,
        };
        if std::mem::replace(&mut counts.state, state) == state {
            return;
        }
        counts.changed_at = now;
        let route = self.name.as_str();
        let name = state.name();
        let reason = counts
            .totals
            .last_failure
            .as_ref()
            .map(|Failure { nack, .. }| format!("{}. {}", nack.explanation(), nack.reason.advice()));
        match (state, reason) {
            (RouteState::Failing, Some(reason)) => {
                tracing::error!(
                    event = "route_failing",
                    route,
                    state = name,
                    "the route is failing: {reason}"
                )
            }
            (RouteState::Throttled, Some(reason)) => {
                tracing::warn!(
                    event = "route_throttled",
                    route,
                    state = name,
                    "the route is throttled: {reason}"
                )
            }
            _ => tracing::info!(event = "route_state_changed", route, state = name, "the route is {name}"),
        }
    }

    pub(crate) fn snapshot(&self, now: Instant) -> RouteSnapshot {
        let mut counts = self.counts.lock();
        self.update(&mut counts, now);
        RouteSnapshot {
            state: if self.is_paused() { RouteState::Paused } else { counts.state },
            totals: counts.totals.clone(),
            history: counts.window.history((now - self.epoch).as_secs()),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.paused_by_admin.load(Ordering::Relaxed) || self.paused_in_config.load(Ordering::Relaxed)
    }

    /// On this instance only.
    pub(crate) fn set_paused_by_admin(&self, paused: bool) {
        self.pause(&self.paused_by_admin, paused, "on the admin port");
    }

    pub(crate) fn set_paused_in_config(&self, paused: bool) {
        self.pause(&self.paused_in_config, paused, "in the configuration");
    }

    fn pause(&self, flag: &AtomicBool, paused: bool, by: &str) {
        let route = self.name.as_str();
        let was_paused = self.is_paused();
        flag.store(paused, Ordering::Relaxed);
        match (was_paused, self.is_paused()) {
            (false, true) => tracing::warn!(
                event = "route_paused",
                route,
                state = "paused",
                "the route was paused {by}. {}",
                Reason::Paused.advice()
            ),
            (true, false) => tracing::info!(event = "route_resumed", route, "the route was resumed {by}"),
            _ => {}
        }
    }

    /// Counts an unusable message, and gives how many came before it since the last usable one.
    pub(crate) fn count_unusable(&self) -> u32 {
        let count = |previous: u32| Some(previous.saturating_add(1));
        self.consecutive_unusable.try_update(Ordering::Relaxed, Ordering::Relaxed, count).unwrap_or(u32::MAX)
    }

    pub(crate) fn count_usable(&self) {
        self.consecutive_unusable.store(0, Ordering::Relaxed);
    }
}

impl RouteSnapshot {
    /// `None` if there was no response in the last `RECENT_SECONDS`.
    pub(crate) fn window_figures(&self) -> Option<WindowFigures> {
        let recent = self.history.iter().rev().take(RECENT_SECONDS);
        let sum = |of: fn(&SecondCounts) -> f64| recent.clone().map(of).sum::<f64>();
        let response_count = sum(|second| f64::from(second.acks + second.nacks));
        (response_count > 0.0).then(|| WindowFigures {
            ack_ratio: sum(|second| second.acks.into()) / response_count,
            mean_latency_seconds: sum(|second| second.seconds.into()) / response_count,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::RouteState::*;
    use super::*;

    #[test]
    fn a_state_follows_the_answers_without_flapping() {
        let status = RouteStatus::new("r");
        let start = Instant::now();
        assert_eq!(status.snapshot(start).state, Waiting);
        let down = Nack::new(Reason::SinkDown, "down");
        let busy = Nack::new(Reason::Overloaded, "busy");
        let ack = Ok(Acked::Stored);
        for (second, outcome, state) in [
            (0, ack, Consuming),
            (1, Err(&down), Consuming),
            (2, ack, Consuming),
            (10, Err(&down), Failing),
            (11, ack, Failing),
            (15, ack, Consuming),
            (16, Err(&busy), Throttled),
            (40, ack, Throttled),
            (46, ack, Consuming),
        ] {
            let now = start + Duration::from_secs(second);
            status.record(
                &MessageOutcome {
                    outcome,
                    received: Timestamp::now(),
                    is_redelivery: false,
                    latency: Duration::from_secs(2),
                },
                now,
            );
            assert_eq!(status.snapshot(now).state, state, "at {second} s");
        }
        assert_eq!(
            status.snapshot(start + Duration::from_secs(50)).window_figures(),
            Some(WindowFigures { ack_ratio: 6.0 / 9.0, mean_latency_seconds: 2.0 })
        );

        let failed = start + Duration::from_secs(60);
        status.record(
            &MessageOutcome {
                outcome: Err(&down),
                received: Timestamp::now(),
                is_redelivery: false,
                latency: Duration::ZERO,
            },
            failed,
        );
        assert_eq!(
            [NACK_RETENTION / 2, NACK_RETENTION].map(|later| status.snapshot(failed + later).state),
            [Failing, Consuming]
        );
    }
}
