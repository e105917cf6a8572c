//! One sink's queue: a state machine that is given its clock and does no I/O.
//!
//! This file forms batches. `deadlines` decides which records may wait, and `outcome` applies a write's result.

mod deadlines;
mod health;
mod outcome;
mod writes;

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::breaker::Breaker;
use super::concurrency::Concurrency;
use super::entry::{Batch, Entry, FinishedEntries, total_weight};
use super::latency::LatencyEstimator;
use super::rejections::{Failure, RejectionGuard};
use crate::message::Nack;
use crate::sink::Limits;
pub(crate) use health::SinkStatus;
pub(super) use outcome::Attempt;
use writes::Writes;

/// How often waiting records are checked against their deadlines.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// Weights are fractions, and their sums are not exact.
const ROUNDING: f64 = 1e-9;

pub(super) struct Queue {
    name: String,
    limits: Limits,
    fresh: VecDeque<Entry>,
    retries: Vec<Batch>,
    /// Of `fresh` and `retries` together.
    weight: f64,
    writes: Writes,
    estimator: LatencyEstimator,
    breaker: Breaker,
    pub(super) rejections: RejectionGuard,
    /// Until the sink next stores something.
    last_failure: Option<Failure>,
    concurrency: Concurrency,
    /// The end of the destination's `Retry-After`.
    resume_at: Option<Instant>,
    next_sweep: Option<Instant>,
    /// Whether the worker has been notified, and has not yet read the queue.
    is_notify_pending: bool,
    phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Running,
    Flushing,
    /// Nothing more will be queued.
    Retired,
    Aborted,
}

/// What the worker is to do.
pub(super) enum Step {
    Continue { start: Vec<Batch>, wake_at: Option<Instant> },
    Stop,
}

impl Queue {
    pub(super) fn new(name: &str, limits: Limits, deadline: Duration) -> Self {
        Self {
            name: name.into(),
            limits,
            fresh: VecDeque::new(),
            retries: Vec::new(),
            weight: 0.0,
            writes: Writes::default(),
            estimator: LatencyEstimator::new(deadline),
            breaker: Breaker::default(),
            rejections: RejectionGuard::default(),
            last_failure: None,
            concurrency: Concurrency::new(limits.concurrency),
            resume_at: None,
            next_sweep: None,
            is_notify_pending: false,
            phase: Phase::Running,
        }
    }

    /// True if the worker must be woken. After an abort the entry is dropped, which is a nack.
    pub(super) fn push(&mut self, entry: Entry) -> bool {
        if self.phase == Phase::Aborted {
            return false;
        }
        self.weight += entry.weight;
        self.fresh.push_back(entry);
        // A worker with every writer busy looks again when one ends, and a lingering one has its timer.
        let worker_has_work = self.has_free_writer() && (self.fresh.len() == 1 || !self.lingers());
        worker_has_work && !std::mem::replace(&mut self.is_notify_pending, true)
    }

    pub(super) fn flush(&mut self) {
        self.phase = self.phase.max(Phase::Flushing);
    }

    pub(super) fn retire(&mut self) {
        self.phase = self.phase.max(Phase::Retired);
    }

    pub(super) fn abort(&mut self) {
        self.phase = Phase::Aborted;
    }

    /// Hands out the batches that may start now, and says when to ask again.
    pub(super) fn advance(&mut self, now: Instant, finished: &mut FinishedEntries) -> Step {
        self.is_notify_pending = false;
        if self.phase == Phase::Aborted {
            self.fail_all(Nack::shutdown(), finished);
            return Step::Stop;
        }
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            self.sweep(now, finished);
        }
        self.resume_at.take_if(|resume_at| *resume_at <= now);
        let mut start = Vec::new();
        while self.resume_at.is_none()
            && self.has_free_writer()
            && let Some(batch) = self.next_batch(now, finished)
        {
            self.writes.begin(now);
            start.push(batch);
        }
        if self.is_empty() {
            self.weight = 0.0;
        }
        if !self.is_empty() || self.writes.count() > 0 {
            self.next_sweep.get_or_insert(now + SWEEP_INTERVAL);
        } else if self.phase == Phase::Retired {
            return Step::Stop;
        }
        Step::Continue { start, wake_at: self.next_sweep.into_iter().chain(self.next_start()).min() }
    }

    /// A write that [`Self::advance`] handed out at `began` has ended.
    pub(super) fn write_ended(&mut self, began: Instant) {
        self.writes.end(began);
    }

    /// When time alone will let a write start.
    fn next_start(&self) -> Option<Instant> {
        if self.resume_at.is_some() || !self.has_free_writer() {
            return self.resume_at;
        }
        let lingering = self.fresh.front().map(|oldest| oldest.queued_at + self.limits.linger);
        self.retries.iter().map(|batch| batch.not_before).chain(lingering).min()
    }

    fn next_batch(&mut self, now: Instant, finished: &mut FinishedEntries) -> Option<Batch> {
        while let Some(due) = self.retries.iter().position(|batch| batch.not_before <= now) {
            let mut batch = self.retries.remove(due);
            self.weight -= total_weight(&batch.entries);
            batch.entries = batch
                .entries
                .into_iter()
                .filter_map(|entry| self.check_deadline(entry, now, finished))
                .collect();
            if !batch.entries.is_empty() {
                return Some(batch);
            }
        }
        if self.lingers() && self.fresh.front()?.queued_at + self.limits.linger > now {
            return None;
        }
        let entries = self.take_batch(now, finished);
        (!entries.is_empty()).then_some(Batch { entries, failures: 0, not_before: now })
    }

    /// The oldest records, up to the limits. A record over `max_bytes` goes alone.
    fn take_batch(&mut self, now: Instant, finished: &mut FinishedEntries) -> Vec<Entry> {
        let mut batch = Vec::with_capacity(self.fresh.len().min(self.limits.max_messages));
        let mut remaining_weight = self.estimator.batch_weight() + ROUNDING;
        while let Some(entry) =
            self.fresh.pop_front_if(|next| batch.is_empty() || next.weight <= remaining_weight)
        {
            self.weight -= entry.weight;
            if let Some(entry) = self.check_deadline(entry, now, finished) {
                remaining_weight -= entry.weight;
                batch.push(entry);
            }
        }
        batch
    }

    fn lingers(&self) -> bool {
        let is_full = self.weight + ROUNDING >= self.estimator.batch_weight();
        self.phase == Phase::Running && !self.limits.linger.is_zero() && !is_full
    }

    fn has_free_writer(&self) -> bool {
        self.writes.count() < self.concurrency.limit()
    }

    fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.retries.is_empty()
    }

    fn fail_all(&mut self, nack: Nack, finished: &mut FinishedEntries) {
        let retries = self.retries.drain(..).flat_map(|batch| batch.entries);
        finished.fail(retries.chain(self.fresh.drain(..)), nack);
        self.weight = 0.0;
    }
}
