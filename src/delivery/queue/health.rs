//! A sink's condition, for the operator.

use serde::Serialize;
use tokio::time::Instant;

use super::Queue;
use crate::message::{NACK_RETENTION, Reason};

#[derive(Debug, Clone, Serialize)]
pub(crate) struct SinkStatus {
    name: String,
    pub(in crate::delivery) r#type: String,
    health: &'static str,
    /// What is wrong, while something is.
    problem: Option<String>,
    pub(crate) breaker: BreakerState,
    pub(crate) queued: usize,
    pub(crate) writes: usize,
    pub(crate) concurrency: usize,
    /// Records that the destination skipped because it had them.
    pub(crate) duplicates: usize,
    usual_write_seconds: f64,
}

#[derive(Debug, Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BreakerState {
    Closed = 0,
    #[serde(rename = "trial")]
    HalfOpen = 1,
    Open = 2,
}

impl Queue {
    pub(in crate::delivery) fn status(&self, now: Instant) -> SinkStatus {
        let is_recent = |instant: Instant| now.saturating_duration_since(instant) < NACK_RETENTION;
        let failure =
            self.last_failure.as_ref().filter(|failure| is_recent(failure.time)).map(|failure| &failure.nack);
        let block = self
            .rejections
            .latest_block()
            .filter(|failure| is_recent(failure.time))
            .map(|failure| &failure.nack);
        let current_failure = block.or(failure);
        // A sink that rejects everything is tried with each record, as a half-open one is.
        let unresolved_failure = block.or(failure.and(self.breaker.unresolved_failure()));
        let is_concurrency_reduced = self.concurrency.limit() < self.limits.concurrency;
        let unanswered_seconds = self.writes.unanswered_seconds(now);
        let is_stalled = unanswered_seconds > 5.0_f64.max(4.0 * self.estimator.mean_write_seconds());
        let mut problem = current_failure.and_then(|nack| nack.detail.clone());
        let health = match current_failure.map(|nack| nack.reason) {
            Some(Reason::SinkBlocked) => "blocked",
            Some(Reason::Overloaded) => "overloaded",
            Some(_) if unresolved_failure.is_some() => "down",
            Some(_) => "failing",
            None if is_stalled => {
                problem = Some(format!("no answer for {unanswered_seconds:.0} s"));
                "stalled"
            }
            None if is_concurrency_reduced => {
                problem = Some("fewer writes run at once since it was last overloaded".into());
                "overloaded"
            }
            None if self.estimator.mean_write_seconds() > 0.0 && self.last_failure.is_none() => "healthy",
            None => "untried",
        };
        let breaker = match (self.breaker.refusal(now), unresolved_failure) {
            (Some(_), _) => BreakerState::Open,
            (None, Some(_)) => BreakerState::HalfOpen,
            (None, None) => BreakerState::Closed,
        };
        SinkStatus {
            name: self.name.clone(),
            r#type: String::new(),
            health,
            problem,
            breaker,
            queued: self.fresh.len() + self.retries.iter().map(|batch| batch.entries.len()).sum::<usize>(),
            writes: self.writes.count(),
            concurrency: self.concurrency.limit(),
            duplicates: 0,
            usual_write_seconds: self.estimator.mean_write_seconds(),
        }
    }
}
