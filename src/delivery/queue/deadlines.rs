//! Admission by deadline: a record is queued while it can still be stored in time, and nacked once it cannot.

use std::time::Duration;

use tokio::time::Instant;

use super::{Phase, Queue, ROUNDING};
use crate::delivery::breaker::OPEN_DURATION;
use crate::delivery::entry::{Entry, FinishedEntries, total_weight};
use crate::delivery::latency::LatencyEstimate;
use crate::message::{Nack, Reason};

/// A write that has taken this many times a slow one, and a second more, is not counted on.
const HUNG_MULTIPLE: f64 = 4.0;

/// The factor by which an estimate is increased before it is compared with the deadline.
const SAFETY_FACTOR: f64 = 1.05;

impl Queue {
    pub(in crate::delivery) fn admit(&self, now: Instant, deadline: Instant) -> Result<Duration, Nack> {
        if self.phase == Phase::Aborted {
            return Err(Nack::shutdown());
        }
        if let Some(nack) = self.breaker.refusal(now) {
            return Err(nack.clone());
        }
        let unanswered_seconds = self.writes.unanswered_seconds(now);
        // A half-open sink that does not respond admits only one new request each second.
        if let Some(nack) = self.breaker.unresolved_failure()
            && unanswered_seconds > OPEN_DURATION.as_secs_f64().max(2.0 * self.estimator.mean_write_seconds())
            && !(self.has_free_writer()
                && self.is_empty()
                && self.writes.older_than(OPEN_DURATION, now) == self.writes.count())
        {
            return Err(nack.clone());
        }
        let estimate = self.estimator.estimate(unanswered_seconds);
        let wait = self.wait(self.weight, &estimate, now);
        // A record that can start at once always may, or a sink once thought slow would never be tried again.
        if wait > 0.0 && (wait + estimate.slow) * SAFETY_FACTOR > seconds_until(deadline, now) {
            return Err(self.overloaded(wait + estimate.slow));
        }
        Ok(Duration::try_from_secs_f64(wait).unwrap_or_default())
    }

    /// Seconds until the write of a record starts, with `ahead` of weight before it.
    fn wait(&self, ahead: f64, estimate: &LatencyEstimate, now: Instant) -> f64 {
        let pause = self.resume_at.map_or(0.0, |resume_at| seconds_until(resume_at, now));
        let writers = self.concurrency.limit() as f64;
        let batch = self.estimator.batch_weight();
        let batches_ahead = (ahead / batch + ROUNDING).floor();
        let free_writers = (writers - self.writes.count() as f64).max(0.0);
        if batches_ahead < free_writers {
            return pause;
        }
        let wait_for_writer = if free_writers == 0.0 { estimate.mean } else { 0.0 };
        let hung = self.writes.older_than(Duration::from_secs_f64(estimate.slow * HUNG_MULTIPLE + 1.0), now);
        pause
            + (wait_for_writer + batches_ahead * batch * estimate.seconds_per_weight)
                / (writers - hung as f64).max(1.0)
    }

    /// Drops what nobody waits for, and nacks what will miss its deadline, so that the rest does not.
    pub(super) fn sweep(&mut self, now: Instant, finished: &mut FinishedEntries) {
        let mut retries = std::mem::take(&mut self.retries);
        for batch in &mut retries {
            let withdrawn =
                batch.entries.extract_if(.., |entry| entry.completion.deadline_or_withdraw().is_none());
            withdrawn.for_each(|entry| finished.withdrawn(entry));
        }
        retries.retain(|batch| !batch.entries.is_empty());
        let mut ahead = total_weight(retries.iter().flat_map(|batch| &batch.entries));
        self.retries = retries;

        // Writes that are merely late may end at any moment, so only those that have ended count here.
        let estimate = self.estimator.estimate(0.0);
        let mut late = Vec::new();
        let mut worst = 0.0_f64;
        for mut entry in std::mem::take(&mut self.fresh) {
            let Some(deadline) = entry.completion.deadline_or_withdraw() else {
                finished.withdrawn(entry);
                continue;
            };
            // A looser test than at admission, so that noise does not nack a record that was just admitted.
            let wait = self.wait(ahead, &estimate, now);
            let needs = (wait - estimate.mean / self.concurrency.limit() as f64).max(0.0) + estimate.mean;
            if wait > 0.0 && needs > seconds_until(deadline, now) {
                worst = worst.max(needs);
                late.push(entry);
            } else {
                ahead += entry.weight;
                self.fresh.push_back(entry);
            }
        }
        self.weight = ahead;
        if !late.is_empty() {
            finished.fail(late, self.overloaded(worst));
        }
    }

    /// The entry, if its write is still worth starting.
    pub(super) fn check_deadline(
        &self,
        mut entry: Entry,
        now: Instant,
        finished: &mut FinishedEntries,
    ) -> Option<Entry> {
        let Some(deadline) = entry.completion.deadline_or_withdraw() else {
            finished.withdrawn(entry);
            return None;
        };
        // A handler that always outlasts the deadline still gets its message: the redelivery shares the write.
        let left = seconds_until(deadline, now);
        let fastest = self.estimator.estimate(0.0).fastest;
        if left <= fastest && (left == 0.0 || seconds_until(deadline, entry.queued_at) > fastest) {
            finished.fail([entry], self.overloaded(fastest));
            return None;
        }
        Some(entry)
    }

    fn overloaded(&self, seconds: f64) -> Nack {
        let why = match self.resume_at {
            Some(_) => "it has asked for a pause with Retry-After",
            None => "speed it up, or raise the subscription's ack deadline and the route's ack_deadline",
        };
        Nack::new(Reason::Overloaded, "the message could not be stored before its deadline")
            .with_detail(format!("sink \"{}\" needs about {seconds:.1} s; {why}", self.name))
    }
}

fn seconds_until(then: Instant, now: Instant) -> f64 {
    then.saturating_duration_since(now).as_secs_f64()
}
