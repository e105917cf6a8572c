//! Decides whether rejections are the fault of the records or of the destination.
//!
//! A destination that rejects everything, such as a table with a new constraint, must not drain its subscription
//! into the quarantine. Unlike the breaker, this refuses nothing in advance: each record is still written, so the
//! first one that the destination accepts is acked.

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::message::{DeliveryKey, Nack};
use crate::sink::RecordKind;

/// The consecutive rejections that block a destination which usually accepts its records.
pub(super) const MIN_REJECTION_LIMIT: usize = 16;
const MAX_REJECTION_LIMIT: usize = 1024;
/// About how many recent records the ratio of rejected to stored ones covers.
const RATIO_WINDOW: f64 = 2048.0;

/// Each kind of record is judged apart: a sink that is also the quarantine stores the very records that it rejects.
#[derive(Default)]
pub(super) struct RejectionGuard {
    kinds: HashMap<RecordKind, History>,
}

#[derive(Default)]
struct History {
    stored_count: f64,
    rejected_count: f64,
    /// When the latest write that stored a record began.
    last_store: Option<Instant>,
    /// The messages rejected since a record was last stored. A set, so that redeliveries count once.
    consecutive: HashSet<DeliveryKey>,
    /// `rejected_count / stored_count` at the last store, so that a run does not raise its own limit.
    ratio: f64,
    block: Option<Failure>,
}

/// A nack, and when it was last given.
pub(super) struct Failure {
    pub(super) time: Instant,
    pub(super) nack: Nack,
}

impl History {
    /// Sixteen times the mean run of rejections. A longer run has a probability of about e^-16.
    fn limit(&self) -> usize {
        ((MIN_REJECTION_LIMIT as f64 * (1.0 + self.ratio)) as usize).min(MAX_REJECTION_LIMIT)
    }
}

impl RejectionGuard {
    /// A write that started at `began` stored `count` records. True if that ends a block.
    pub(super) fn record_stored(&mut self, kind: RecordKind, count: usize, began: Instant) -> bool {
        let history = self.kinds.entry(kind).or_default();
        history.stored_count += count as f64;
        let scale = (RATIO_WINDOW / (history.stored_count + history.rejected_count)).min(1.0);
        history.stored_count *= scale;
        history.rejected_count *= scale;
        history.ratio = history.rejected_count / history.stored_count;
        history.last_store = history.last_store.max(Some(began));
        history.consecutive.clear();
        history.block.take().is_some()
    }

    /// `count` rejections were attributed to their records.
    pub(super) fn record_rejected(&mut self, kind: RecordKind, count: usize) {
        self.kinds.entry(kind).or_default().rejected_count += count as f64;
    }

    /// Whether a write that started after `instant` stored a record, so that the destination worked at `instant`.
    pub(super) fn has_stored_after(&self, kind: RecordKind, instant: Instant) -> bool {
        self.kinds.get(&kind).is_some_and(|history| history.last_store > Some(instant))
    }

    /// Adds rejections that no store has followed. Gives the length of the run if it has reached the limit.
    pub(super) fn extend_run(
        &mut self,
        kind: RecordKind,
        identities: impl IntoIterator<Item = DeliveryKey>,
    ) -> Option<usize> {
        let history = self.kinds.entry(kind).or_default();
        let limit = history.limit();
        for identity in identities {
            if history.consecutive.len() < limit {
                history.consecutive.insert(identity);
            }
        }
        (history.consecutive.len() >= limit).then_some(limit)
    }

    /// Blocks the kind until one of its records is stored. True if it was not blocked.
    pub(super) fn block(&mut self, kind: RecordKind, nack: Nack, now: Instant) -> bool {
        self.kinds.entry(kind).or_default().block.replace(Failure { time: now, nack }).is_none()
    }

    pub(super) fn is_blocked(&self, kind: RecordKind) -> bool {
        self.kinds.get(&kind).is_some_and(|history| history.block.is_some())
    }

    /// The latest nack of any blocked kind, and when it was given.
    pub(super) fn latest_block(&self) -> Option<&Failure> {
        let blocks = self.kinds.values().filter_map(|history| history.block.as_ref());
        blocks.max_by_key(|block| block.time)
    }
}
