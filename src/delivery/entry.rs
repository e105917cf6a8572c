//! A record in a sink's queue.

use std::any::Any;
use std::sync::Arc;

use opentelemetry::trace::SpanContext;
use tokio::time::Instant;

use super::tracker::{WakerBatch, WriteCompletion, WriteStatus};
use crate::message::{DeliveryKey, Nack};
use crate::sink::{Item, Limits};

/// What must live until a record's write ends, even if its request does not: its permit and its ordering lock.
pub(crate) type SharedResources = Arc<dyn Any + Send + Sync>;

/// A record that is ready for a sink's queue.
pub(crate) struct WriteRequest {
    pub(crate) item: Item,
    pub(crate) completion: WriteCompletion,
    pub(crate) resources: SharedResources,
    /// The same on each delivery, even for a message that has no id and so gets a new key each time.
    pub(crate) identity: DeliveryKey,
    /// The message's span, while tracing is on.
    pub(crate) span: Option<Arc<SpanContext>>,
}

pub(super) struct Entry {
    // Declared before `completion`, so that a dropped entry frees its memory before its request is nacked.
    pub(super) item: Item,
    resources: SharedResources,
    pub(super) completion: WriteCompletion,
    /// Its share of a full batch, by count or by bytes.
    pub(super) weight: f64,
    pub(super) queued_at: Instant,
    /// Whether its rejection is its own fault, because the sink has stored another record of its batch.
    pub(super) is_rejection_trusted: bool,
    identity: DeliveryKey,
    pub(super) span: Option<Arc<SpanContext>>,
}

impl Entry {
    pub(super) fn new(
        request: WriteRequest,
        limits: &Limits,
        is_rejection_trusted: bool,
        now: Instant,
    ) -> Self {
        let WriteRequest { item, completion, resources, identity, span } = request;
        let weight = (1.0 / limits.max_messages as f64).max(item.size() as f64 / limits.max_bytes as f64);
        Self {
            item,
            resources,
            completion,
            weight: weight.min(1.0),
            queued_at: now,
            is_rejection_trusted,
            identity,
            span,
        }
    }

    pub(super) fn identity(&self) -> DeliveryKey {
        self.identity
    }

    fn settle(self, status: WriteStatus, wakers: &mut WakerBatch) {
        drop((self.item, self.resources));
        self.completion.settle(status, wakers);
    }
}

pub(super) fn total_weight<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> f64 {
    entries.into_iter().map(|entry| entry.weight).sum()
}

/// Records that are written together.
pub(super) struct Batch {
    pub(super) entries: Vec<Entry>,
    /// How many writes of them have failed.
    pub(super) failures: u32,
    pub(super) not_before: Instant,
}

/// Entries that have left the queue, collected under its lock for [`Self::complete_all`]. If a panic drops them
/// instead, their completions nack.
#[derive(Default)]
#[must_use]
pub(super) struct FinishedEntries(Vec<FinishedEntry>);

struct FinishedEntry {
    entry: Entry,
    /// `None` if the write was withdrawn.
    status: Option<WriteStatus>,
}

impl FinishedEntries {
    pub(super) fn with_capacity(entries: usize) -> Self {
        Self(Vec::with_capacity(entries))
    }

    pub(super) fn settle(&mut self, entry: Entry, status: WriteStatus) {
        self.0.push(FinishedEntry { entry, status: Some(status) });
    }

    pub(super) fn withdrawn(&mut self, entry: Entry) {
        self.0.push(FinishedEntry { entry, status: None });
    }

    pub(super) fn fail(&mut self, entries: impl IntoIterator<Item = Entry>, nack: Nack) {
        let status = WriteStatus::Failed(Arc::new(nack));
        self.0.extend(entries.into_iter().map(|entry| FinishedEntry { entry, status: Some(status.clone()) }));
    }

    /// Records each status and wakes the waiting requests. The queue's lock must not be held.
    pub(super) fn complete_all(self) {
        let mut wakers = WakerBatch::with_capacity(self.0.len());
        for FinishedEntry { entry, status } in self.0 {
            if let Some(status) = status {
                entry.settle(status, &mut wakers);
            }
        }
        wakers.wake_all();
    }
}
