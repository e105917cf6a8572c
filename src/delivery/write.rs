//! Writes one batch, and splits it to find the records that the sink rejects.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use opentelemetry::trace::{FutureExt as _, Status, TraceContextExt};
use smallvec::SmallVec;
use tokio::time::{Instant, timeout};

use super::Shared;
use super::entry::{Batch, Entry, FinishedEntries, total_weight};
use super::queue::Attempt;
use super::rejections::MIN_REJECTION_LIMIT;
use super::tracker::WriteStatus;
use crate::message::Cause;
use crate::sink::{Outcome, RecordKind, Written};

/// The most writes spent on finding the rejected records of one batch.
const MAX_WRITES: usize = 128;
/// With this many parts and nothing stored, halving gives way to writes of single records.
const MAX_PARTS_BEFORE_PROBING: usize = 16;

pub(super) async fn run(shared: Arc<Shared>, batch: Batch, began: Instant) {
    let mut job = BatchWrite {
        shared,
        began: Some(began),
        failures: batch.failures,
        undecided: Vec::new(),
        parts: VecDeque::from([batch.entries]),
    };
    let mut last_rejection = None;
    for _ in 0..MAX_WRITES {
        let Some(part) = job.next_part() else { break };
        last_rejection = job.write(part).await.or(last_rejection);
    }
    if let Some(cause) = last_rejection {
        job.conclude(&cause);
    }
}

struct BatchWrite {
    shared: Arc<Shared>,
    /// Taken when the writer is given back.
    began: Option<Instant>,
    failures: u32,
    /// Rejections that may be the destination's fault, since no record of their kind has been stored.
    undecided: Vec<Rejection>,
    /// What is still to be written.
    parts: VecDeque<Vec<Entry>>,
}

struct WriteResult {
    written: Written,
    timed_out: bool,
}

/// A record that was rejected alone.
struct Rejection {
    entry: Entry,
    cause: Cause,
    time: Instant,
}

impl Rejection {
    fn kind(&self) -> RecordKind {
        self.entry.item.kind()
    }
}

impl BatchWrite {
    /// Halves are tried breadth first, which soon finds a good one. If that fails to, single records from all
    /// over the batch are: with one bad record in four, every part is rejected until it is tiny.
    fn next_part(&mut self) -> Option<Vec<Entry>> {
        // More writes would only load a destination that is known to reject everything.
        if let Some(rejection) = self.undecided.get(MIN_REJECTION_LIMIT - 1)
            && self.shared.queue.lock().rejections.is_blocked(rejection.kind())
        {
            return None;
        }
        let is_probing = self.parts.len() >= MAX_PARTS_BEFORE_PROBING || !self.undecided.is_empty();
        let mut part = self.parts.pop_front()?;
        if is_probing && part.len() > 1 && !part[0].is_rejection_trusted {
            let probe = part.swap_remove(fastrand::usize(..part.len()));
            self.parts.push_back(std::mem::replace(&mut part, vec![probe]));
        }
        Some(part)
    }

    /// Gives the cause if anything was rejected, or is left to be written in smaller parts.
    async fn write(&mut self, mut entries: Vec<Entry>) -> Option<Cause> {
        entries.retain_mut(|entry| entry.completion.deadline_or_withdraw().is_some());
        if entries.is_empty() {
            return None;
        }
        let began = Instant::now();
        let since = self.shared.queue.lock().progress();
        let WriteResult { written, timed_out } = self.call_sink(&entries).await;
        let attempt = Attempt {
            began,
            since,
            ended: Instant::now(),
            failures: self.failures,
            answered: false,
            timed_out,
        };
        let count = entries.len();
        self.shared.instruments.record_write(count, attempt.ended - began);
        match written {
            Written::All(Outcome::Rejected(cause)) if count > 1 => {
                self.split(entries);
                Some(cause)
            }
            Written::All(Outcome::Blocked(cause))
                if cause.is_limited_to_table()
                    && entries.iter().any(|entry| entry.item.kind() != entries[0].item.kind()) =>
            {
                self.split(entries);
                Some(cause)
            }
            Written::InGroups(outcomes) if outcomes.len() == count => {
                self.apply_group_outcomes(entries, outcomes, attempt)
            }
            Written::Culprits(culprits)
                if !culprits.is_empty() && culprits.iter().all(|(at, _)| *at < count) =>
            {
                let mut causes = vec![None; count];
                culprits.into_iter().for_each(|(at, cause)| causes[at] = Some(Outcome::Rejected(cause)));
                let mut is_accepted = causes.iter().map(Option::is_none);
                let accepted: Vec<_> = entries.extract_if(.., |_| is_accepted.next() == Some(true)).collect();
                if !accepted.is_empty() {
                    self.parts.push_front(accepted);
                }
                self.apply_outcomes(entries, causes.into_iter().flatten(), attempt)
            }
            Written::Stored { duplicates } => {
                self.shared.count_duplicates(duplicates);
                let outcome = if duplicates < count { Outcome::Stored } else { Outcome::Skipped };
                self.apply_outcomes(entries, std::iter::repeat(outcome), attempt)
            }
            Written::All(outcome) => self.apply_outcomes(entries, std::iter::repeat(outcome), attempt),
            Written::Each(outcomes) if outcomes.len() == count => {
                self.apply_outcomes(entries, outcomes, attempt)
            }
            Written::Each(_) | Written::InGroups(_) | Written::Culprits(_) => {
                let cause = Cause::new(format!(
                    "Sink::write returned outcomes that do not match its batch of {count} records"
                ));
                self.apply_outcomes(entries, std::iter::repeat(Outcome::Retry(cause)), attempt)
            }
        }
    }

    /// Splits by kind first, so that a table which rejects everything does not delay the others.
    fn split(&mut self, mut entries: Vec<Entry>) {
        let kind = entries[0].item.kind();
        let mut rest: Vec<_> = entries.extract_if(.., |entry| entry.item.kind() != kind).collect();
        if rest.is_empty() {
            rest = entries.split_off(entries.len() / 2);
        }
        self.parts.extend([entries, rest]);
    }

    /// A record that was rejected along with others may be valid.
    fn apply_group_outcomes(
        &mut self,
        mut entries: Vec<Entry>,
        mut outcomes: Vec<Outcome>,
        attempt: Attempt,
    ) -> Option<Cause> {
        let is_rejected = |outcome: &Outcome| matches!(outcome, Outcome::Rejected(_));
        let mut rejections = outcomes.iter().filter(|outcome| is_rejected(outcome));
        let Some(cause) = rejections.nth(1).and_then(Outcome::cause).cloned() else {
            return self.apply_outcomes(entries, outcomes, attempt);
        };
        let mut is_suspect = outcomes.iter().map(is_rejected);
        self.split(entries.extract_if(.., |_| is_suspect.next() == Some(true)).collect());
        outcomes.retain(|outcome| !is_rejected(outcome));
        self.apply_outcomes(entries, outcomes, attempt);
        Some(cause)
    }

    /// A panic or a timeout is never a success.
    async fn call_sink(&self, entries: &[Entry]) -> WriteResult {
        let shared = &self.shared;
        let limit = self.shared.settings.limits.timeout;
        let spans = entries.iter().filter_map(|entry| entry.span.as_deref());
        let trace =
            shared.tracer.as_ref().and_then(|tracer| tracer.write(&shared.name, entries.len(), spans));
        let mut write = shared.settings.sink.write(entries.iter().map(|entry| entry.item.clone()).collect());
        if let Some(trace) = &trace {
            write = Box::pin(write.with_context(trace.clone()));
        }
        let result = timeout(limit, AssertUnwindSafe(write).catch_unwind()).await;
        let timed_out = result.is_err();
        let written = match result {
            Ok(Ok(written)) => written,
            Ok(Err(_)) => Outcome::Retry(Cause::new(format!(
                "Sink::write panicked on a batch of {} records",
                entries.len()
            )))
            .into(),
            Err(_) => Outcome::Retry(Cause::new(format!(
                "no answer within sinks.{}.timeout = {limit:?}",
                shared.name
            )))
            .into(),
        };
        if let (Some(trace), Written::All(outcome)) = (trace, &written)
            && let Some(cause) = outcome.cause()
        {
            trace.span().set_status(Status::error(cause.to_string()));
        }
        WriteResult { written, timed_out }
    }

    fn apply_outcomes(
        &mut self,
        entries: Vec<Entry>,
        outcomes: impl IntoIterator<Item = Outcome>,
        mut attempt: Attempt,
    ) -> Option<Cause> {
        let count = entries.len();
        let weight = total_weight(&entries);
        let mut finished = FinishedEntries::with_capacity(count);
        let mut retry = Group::default();
        let mut blocked = Group::default();
        let mut stored_counts = SmallVec::<(RecordKind, usize), 2>::new();
        let mut any_skipped = false;
        let mut rejection = None;
        for (entry, outcome) in entries.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Stored => {
                    match stored_counts.iter_mut().find(|(kind, _)| *kind == entry.item.kind()) {
                        Some((_, count)) => *count += 1,
                        None => stored_counts.push((entry.item.kind(), 1)),
                    }
                    finished.settle(entry, WriteStatus::Stored);
                }
                Outcome::Skipped => {
                    any_skipped = true;
                    finished.settle(entry, WriteStatus::Stored);
                }
                Outcome::Retry(cause) => retry.push(entry, cause),
                Outcome::Blocked(cause) => blocked.push(entry, cause),
                Outcome::Rejected(cause) => {
                    rejection = Some(cause.clone());
                    self.undecided.push(Rejection { entry, cause, time: attempt.ended });
                }
            }
        }
        let any_stored = any_skipped || !stored_counts.is_empty();
        attempt.answered = any_stored || rejection.is_some();
        let undecided = self.undecided.iter_mut().map(|rejection| &mut rejection.entry);
        for entry in undecided.chain(self.parts.iter_mut().flatten()) {
            entry.is_rejection_trusted |= stored_counts.iter().any(|(kind, _)| *kind == entry.item.kind());
        }

        let mut queue = self.shared.queue.lock();
        // Before any reply, so that the sender's next message does not find this writer busy.
        if let Some(began) = self.began.take_if(|_| self.parts.is_empty()) {
            queue.write_ended(began);
        }
        if attempt.answered {
            queue.on_answer(attempt.ended);
        }
        for Rejection { entry, cause, .. } in
            self.undecided.extract_if(.., |rejection| rejection.entry.is_rejection_trusted)
        {
            queue.rejections.record_rejected(entry.item.kind(), 1);
            finished.settle(entry, WriteStatus::Rejected(cause));
        }
        if any_stored {
            queue.on_stored(weight, count, attempt);
        }
        for (kind, count) in stored_counts {
            queue.on_kind_stored(kind, count, attempt.began);
        }
        if let Some(cause) = blocked.cause {
            queue.on_blocked(blocked.entries, &cause, attempt, &mut finished);
        }
        if let Some(cause) = retry.cause {
            queue.on_retry(retry.entries, &cause, attempt, &mut finished);
        }
        drop(queue);
        finished.complete_all();
        rejection
    }

    /// Settles the undecided rejections, and queues again the parts that splitting did not reach.
    fn conclude(&mut self, cause: &Cause) {
        let now = Instant::now();
        let mut finished = FinishedEntries::default();
        let mut queue = self.shared.queue.lock();
        while let Some(kind) = self.undecided.first().map(Rejection::kind) {
            let rejections: Vec<_> = self.undecided.extract_if(.., |other| other.kind() == kind).collect();
            let first = &rejections[0];
            let identities = rejections.iter().map(|rejection| rejection.entry.identity());
            let nack = match queue.rejections.has_stored_after(kind, first.time) {
                true => None,
                false => queue.on_consecutive_rejections(kind, identities, &first.cause, now),
            };
            let Some(nack) = nack else {
                queue.rejections.record_rejected(kind, rejections.len());
                for Rejection { entry, cause, .. } in rejections {
                    finished.settle(entry, WriteStatus::Rejected(cause));
                }
                continue;
            };
            let untried =
                self.parts.iter_mut().flat_map(|part| part.extract_if(.., |entry| entry.item.kind() == kind));
            finished.fail(rejections.into_iter().map(|rejection| rejection.entry).chain(untried), nack);
        }
        let attempt = Attempt {
            began: now,
            since: queue.progress(),
            ended: now,
            failures: self.failures,
            answered: true,
            timed_out: false,
        };
        for part in self.parts.drain(..).filter(|part| !part.is_empty()) {
            queue.on_retry(part, cause, attempt, &mut finished);
        }
        drop(queue);
        finished.complete_all();
    }
}

/// Frees the concurrency slot on every exit, including a panic and an abort.
impl Drop for BatchWrite {
    fn drop(&mut self) {
        if let Some(began) = self.began {
            self.shared.queue.lock().write_ended(began);
        }
    }
}

/// Records with the same kind of outcome, and the first one's cause.
#[derive(Default)]
struct Group {
    entries: Vec<Entry>,
    cause: Option<Cause>,
}

impl Group {
    fn push(&mut self, entry: Entry, cause: Cause) {
        self.entries.push(entry);
        self.cause.get_or_insert(cause);
    }
}
