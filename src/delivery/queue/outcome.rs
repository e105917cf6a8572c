//! What the result of a write means for its records and for the sink.

use std::time::Duration;

use tokio::time::Instant;

use super::Queue;
use crate::delivery::entry::{Batch, Entry, FinishedEntries, total_weight};
use crate::delivery::latency::Progress;
use crate::delivery::rejections::Failure;
use crate::message::{Cause, DeliveryKey, Nack, Reason};
use crate::net::backoff::Backoff;
use crate::sink::RecordKind;

const BACKOFF: Backoff = Backoff { min: Duration::from_millis(50), max: Duration::from_secs(2) };
/// The cap on `Retry-After`, so that one response cannot pause a sink for long.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// One call of a sink's `write`.
#[derive(Debug, Clone, Copy)]
pub(in crate::delivery) struct Attempt {
    pub(in crate::delivery) began: Instant,
    pub(in crate::delivery) ended: Instant,
    /// What the sink had stored when it began.
    pub(in crate::delivery) since: Progress,
    /// How many earlier writes of these records failed.
    pub(in crate::delivery) failures: u32,
    /// Whether the sink stored or rejected any record, and so is alive.
    pub(in crate::delivery) answered: bool,
    pub(in crate::delivery) timed_out: bool,
}

impl Queue {
    pub(in crate::delivery) fn progress(&self) -> Progress {
        self.estimator.progress()
    }

    /// The sink stored or rejected at least one record.
    pub(in crate::delivery) fn on_answer(&mut self, now: Instant) {
        self.writes.answered(now);
        if self.breaker.record_response() {
            tracing::info!(event = "sink_recovered", sink = self.name, "the sink has recovered");
        }
    }

    /// The sink stored `count` records of `weight`.
    pub(in crate::delivery) fn on_stored(&mut self, weight: f64, count: usize, attempt: Attempt) {
        self.estimator.observe(
            weight,
            count,
            attempt.since,
            attempt.ended - attempt.began,
            self.concurrency.limit(),
        );
        self.concurrency.succeeded();
        self.last_failure = None;
    }

    /// The sink cannot take these records until an operator fixes it.
    pub(in crate::delivery) fn on_blocked(
        &mut self,
        entries: Vec<Entry>,
        cause: &Cause,
        attempt: Attempt,
        finished: &mut FinishedEntries,
    ) {
        let nack = self.nack(Reason::SinkBlocked, cause, attempt.ended);
        if !cause.is_limited_to_table() {
            self.count_failure(&entries, &nack, attempt, finished);
            return self.nack_entries(entries, nack, finished);
        }
        // The breaker would refuse the records of the sink's other tables too.
        self.on_answer(attempt.ended);
        for entry in &entries {
            self.rejections.block(entry.item.kind(), nack.clone(), attempt.ended);
        }
        finished.fail(entries, nack);
    }

    /// A write that started at `began` stored `count` records of `kind`.
    pub(in crate::delivery) fn on_kind_stored(&mut self, kind: RecordKind, count: usize, began: Instant) {
        if self.rejections.record_stored(kind, count, began) {
            tracing::info!(event = "sink_unblocked", sink = self.name, "the sink stores records again");
        }
    }

    /// The sink rejected these records of `kind`, each alone, and has stored none since. Gives the nack for them if
    /// the run of rejections is so long that the destination is more likely at fault than the records.
    pub(in crate::delivery) fn on_consecutive_rejections(
        &mut self,
        kind: RecordKind,
        identities: impl IntoIterator<Item = DeliveryKey>,
        cause: &Cause,
        now: Instant,
    ) -> Option<Nack> {
        let run_length = self.rejections.extend_run(kind, identities)?;
        let nack = Nack::new(Reason::SinkBlocked, "a sink is blocked").with_detail(format!(
            "sink \"{}\" rejected {run_length} or more consecutive records, so check the destination and the \
             sink's settings: {cause}",
            self.name
        ));
        if self.rejections.block(kind, nack.clone(), now) {
            tracing::error!(
                event = "sink_blocked",
                sink = self.name,
                "{}. Rejected messages are nacked, and not quarantined, until it stores a record",
                nack.explanation()
            );
        }
        Some(nack)
    }

    /// The write may work if it is tried again.
    pub(in crate::delivery) fn on_retry(
        &mut self,
        mut entries: Vec<Entry>,
        cause: &Cause,
        attempt: Attempt,
        finished: &mut FinishedEntries,
    ) {
        let now = attempt.ended;
        if cause.is_overload() || attempt.timed_out {
            self.concurrency.overloaded(attempt.began, now);
        }
        if attempt.timed_out && entries.len() > 1 {
            self.estimator.observe(
                total_weight(&entries),
                entries.len(),
                attempt.since,
                now - attempt.began,
                self.concurrency.limit(),
            );
        }
        // With any other failure the wait may be meant for these records only.
        let asked_for = cause.retry_after().map(|pause| now + pause.min(MAX_RETRY_AFTER));
        if cause.is_overload() {
            self.resume_at = self.resume_at.max(asked_for);
        }
        // A destination that says "slow down" is alive.
        let nack =
            self.nack(if cause.is_overload() { Reason::Overloaded } else { Reason::SinkDown }, cause, now);
        if cause.is_overload() {
            self.on_answer(now);
        } else {
            self.count_failure(&entries, &nack, attempt, finished);
        }
        let failures = attempt.failures + 1;
        if failures > self.limits.retries || self.breaker.unresolved_failure().is_some() {
            return self.nack_entries(entries, nack, finished);
        }
        let not_before = asked_for.unwrap_or(now).max(now + BACKOFF.delay(failures));
        let start = self.resume_at.map_or(not_before, |resume_at| resume_at.max(not_before));
        let late = entries
            .extract_if(.., |entry| entry.completion.deadline_or_withdraw().is_none_or(|end| end <= start));
        self.nack_entries(late.collect(), nack, finished);
        self.weight += total_weight(&entries);
        // After a second failure one record may be the cause. Halving frees the others from it.
        if failures > 1 && entries.len() > 1 {
            let half = entries.split_off(entries.len() / 2);
            self.retries.push(Batch { entries: half, failures, not_before });
        }
        if !entries.is_empty() {
            self.retries.push(Batch { entries, failures, not_before });
        }
    }

    fn nack_entries(&mut self, entries: Vec<Entry>, nack: Nack, finished: &mut FinishedEntries) {
        if nack.reason != Reason::Overloaded {
            self.breaker.record_nacked(entries.iter().map(Entry::identity));
        }
        finished.fail(entries, nack);
    }

    fn count_failure(
        &mut self,
        entries: &[Entry],
        nack: &Nack,
        attempt: Attempt,
        finished: &mut FinishedEntries,
    ) {
        let was_unhealthy = self.breaker.unresolved_failure().is_some();
        let keys = entries.iter().map(Entry::identity).collect();
        if !attempt.answered && self.breaker.record_failure(keys, nack, attempt.began, attempt.ended) {
            self.on_breaker_opened(nack, was_unhealthy, finished);
        }
    }

    fn on_breaker_opened(&mut self, nack: &Nack, was_unhealthy: bool, finished: &mut FinishedEntries) {
        if !was_unhealthy {
            tracing::error!(
                event = "breaker_opened",
                sink = self.name,
                "{}. Its messages are nacked, except for a new try every second",
                nack.explanation()
            );
        }
        self.fail_all(nack.clone(), finished);
    }

    /// The refusal for a failure, which is also the sink's last.
    fn nack(&mut self, reason: Reason, cause: &Cause, now: Instant) -> Nack {
        let message = match reason {
            Reason::SinkBlocked => "a sink is blocked",
            Reason::Overloaded => "a sink is overloaded",
            _ => "a sink is failing",
        };
        let nack = Nack::new(reason, message).with_detail(format!("sink \"{}\": {cause}", self.name));
        self.last_failure = Some(Failure { time: now, nack: nack.clone() });
        nack
    }
}
