//! The circuit breaker: decides when a sink is down, as opposed to slow or failing on a few messages.

use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use crate::message::{DeliveryKey, Nack, Reason};

/// Shorter failures are covered by retries, with no nack.
const MIN_FAILURE_DURATION: Duration = Duration::from_secs(2);
/// How long an open breaker refuses before it lets requests try the sink again.
pub(super) const OPEN_DURATION: Duration = Duration::from_secs(1);
/// Longer than any wait between retries. Failures further apart than this are not one outage.
const MAX_FAILURE_GAP: Duration = Duration::from_secs(3);
/// How many distinct messages must fail for the first time before the breaker opens.
const MIN_DISTINCT_FAILURES: usize = 3;
const MAX_TRACKED_FAILURES: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Breaker {
    failure_window: Option<FailureWindow>,
    /// Set from when the breaker opens until the sink next answers.
    open_state: Option<Open>,
    /// Messages that were nacked for failing. Pub/Sub redelivers a poison message many times, and its repeated
    /// failures say nothing about the sink.
    recent_failures: HashSet<DeliveryKey>,
    /// The previous `recent_failures`, replaced when that is full.
    older_failures: HashSet<DeliveryKey>,
}

/// Failed writes with no success between them.
#[derive(Debug)]
struct FailureWindow {
    since: Instant,
    latest: Instant,
    /// The messages that were in every failed write. While there is one, it may be the only cause.
    common_keys: HashSet<DeliveryKey>,
    distinct_failed_keys: HashSet<DeliveryKey>,
}

#[derive(Debug)]
struct Open {
    until: Instant,
    nack: Nack,
}

impl Breaker {
    /// The refusal to give at once, while the breaker is open.
    pub(super) fn refusal(&self, now: Instant) -> Option<&Nack> {
        self.open_state
            .as_ref()
            .filter(|open_state| now < open_state.until)
            .map(|open_state| &open_state.nack)
    }

    /// The failure that opened the breaker, while it is open or half-open.
    pub(super) fn unresolved_failure(&self) -> Option<&Nack> {
        self.open_state.as_ref().map(|open_state| &open_state.nack)
    }

    /// Closes the breaker, since the sink has responded. True if it was open or half-open.
    pub(super) fn record_response(&mut self) -> bool {
        self.failure_window = None;
        self.open_state.take().is_some()
    }

    /// A write that began at `began` stored nothing. True if that opens the breaker.
    pub(super) fn record_failure(
        &mut self,
        keys: HashSet<DeliveryKey>,
        nack: &Nack,
        began: Instant,
        now: Instant,
    ) -> bool {
        let earlier = self
            .failure_window
            .take()
            .filter(|failure_window| began <= failure_window.latest + MAX_FAILURE_GAP);
        let mut failure_window = earlier.unwrap_or(FailureWindow {
            since: began,
            latest: now,
            common_keys: keys.clone(),
            distinct_failed_keys: HashSet::default(),
        });
        failure_window.latest = now;
        failure_window.common_keys.retain(|key| keys.contains(key));
        if failure_window.distinct_failed_keys.len() < MIN_DISTINCT_FAILURES {
            let is_new = |key: &&DeliveryKey| {
                !self.recent_failures.contains(key) && !self.older_failures.contains(key)
            };
            failure_window
                .distinct_failed_keys
                .extend(keys.iter().filter(is_new).take(MIN_DISTINCT_FAILURES));
        }
        let has_lasted = self.open_state.is_some()
            || nack.reason == Reason::SinkBlocked
            || now - failure_window.since >= MIN_FAILURE_DURATION;
        let opens = has_lasted
            && failure_window.common_keys.is_empty()
            && failure_window.distinct_failed_keys.len() >= MIN_DISTINCT_FAILURES;
        if opens {
            self.record_nacked(failure_window.distinct_failed_keys);
            self.open(nack.clone(), now);
        } else {
            self.failure_window = Some(failure_window);
        }
        opens
    }

    /// These messages were nacked because their writes failed.
    pub(super) fn record_nacked(&mut self, keys: impl IntoIterator<Item = DeliveryKey>) {
        for key in keys {
            if self.recent_failures.len() >= MAX_TRACKED_FAILURES {
                self.older_failures = std::mem::take(&mut self.recent_failures);
            }
            self.recent_failures.insert(key);
        }
    }

    pub(super) fn open(&mut self, nack: Nack, now: Instant) {
        self.failure_window = None;
        self.open_state = Some(Open { until: now + OPEN_DURATION, nack });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(numbers: &[u8]) -> HashSet<DeliveryKey> {
        numbers.iter().map(|&number| DeliveryKey::digest(&[&[number]])).collect()
    }

    /// Whether each failure opens the breaker, given as (second, messages).
    fn opens(breaker: &mut Breaker, reason: Reason, failures: &[(u64, &[u8])]) -> Vec<bool> {
        let start = Instant::now();
        let nack = Nack::new(reason, "failed");
        let at = |second| start + Duration::from_secs(second);
        failures
            .iter()
            .map(|&(second, numbers)| breaker.record_failure(keys(numbers), &nack, at(second), at(second)))
            .collect()
    }

    #[test]
    fn failures_that_one_message_explains_never_open_it() {
        for reason in [Reason::SinkDown, Reason::SinkBlocked] {
            let failures: [(u64, &[u8]); 4] = [(0, &[0, 1, 2]), (1, &[0, 3]), (2, &[0, 4]), (3, &[0])];
            assert_eq!(opens(&mut Breaker::default(), reason, &failures), [false; 4]);
        }
    }

    #[test]
    fn an_outage_opens_it_after_two_seconds_and_a_blocked_sink_at_once() {
        let failures: [(u64, &[u8]); 4] = [(0, &[1]), (0, &[2]), (1, &[3]), (2, &[1])];
        assert_eq!(opens(&mut Breaker::default(), Reason::SinkDown, &failures), [false, false, false, true]);
        assert_eq!(opens(&mut Breaker::default(), Reason::SinkBlocked, &failures[..3]), [false, false, true]);
    }

    #[test]
    fn poison_that_comes_back_and_failures_far_apart_are_no_outage() {
        let mut breaker = Breaker::default();
        breaker.record_nacked(keys(&[1, 2, 3]));
        let failures: [(u64, &[u8]); 6] =
            [(0, &[1]), (1, &[2]), (2, &[3]), (10, &[4]), (20, &[5]), (30, &[6])];
        assert_eq!(opens(&mut breaker, Reason::SinkDown, &failures), [false; 6]);
    }
}
