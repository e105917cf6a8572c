//! Each sink's outcome for a message, and what is remembered of it. Only this module can make an [`Ack`].

mod state;
#[cfg(test)]
mod tests;
mod wakers;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::message::{Acked, Cause, DeliveryKey, Dropped, NACK_RETENTION, Nack, Reason};
pub(crate) use state::{Destination, WriteCompletion, WriteStatus};
use state::{MessageState, State, is_covered};
use wakers::Waiter;
pub(crate) use wakers::{WakerBatch, run_waker_dispatcher};

/// Proof that a message may be acked.
#[derive(Debug)]
#[must_use]
pub struct Ack(Acked);

impl Ack {
    /// Why the message may be acked.
    pub fn kind(&self) -> Acked {
        self.0
    }
}

/// The state of outstanding messages, and of those that were recently acked or partly stored.
pub(crate) struct DeliveryTracker {
    tracker_state: Mutex<TrackerState>,
}

// A plain map and not moka: an insert there costs 2.3 µs, and its clock cannot be paused.
struct TrackerState {
    entries: HashMap<DeliveryKey, TrackerEntry>,
    expiries: BinaryHeap<Reverse<Expiry>>,
    max_remembered: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    expires: Instant,
    key: DeliveryKey,
}

struct TrackerEntry {
    /// None once the message is acked.
    message_state: Option<Arc<MessageState>>,
    expires: Option<Instant>,
}

/// What the tracker knows of an arriving message.
pub(crate) enum Arrival<'a> {
    Duplicate(Ack),
    Unacked(DeliveryAttempt<'a>),
}

impl DeliveryTracker {
    pub(crate) fn new(max_remembered: usize) -> Self {
        let tracker_state =
            TrackerState { entries: HashMap::default(), expiries: BinaryHeap::new(), max_remembered };
        Self { tracker_state: Mutex::new(tracker_state) }
    }

    pub(crate) fn begin_attempt(&self, key: DeliveryKey, now: Instant, deadline: Instant) -> Arrival<'_> {
        let mut tracker_state = self.tracker_state.lock();
        tracker_state.evict(now);
        let entry = tracker_state.entries.entry(key).or_insert_with(|| {
            let state =
                State { writes: SmallVec::new(), attempt_count: 0, deadline, waiters: SmallVec::new() };
            TrackerEntry {
                message_state: Some(Arc::new(MessageState { key, state: Mutex::new(state) })),
                expires: None,
            }
        });
        let Some(message_state) = entry.message_state.clone() else {
            return Arrival::Duplicate(Ack(Acked::Duplicate));
        };
        let mut state = message_state.state.lock();
        state.attempt_count += 1;
        state.deadline = state.deadline.max(deadline);
        drop(state);
        Arrival::Unacked(DeliveryAttempt { tracker: self, message_state, acked: None })
    }
}

impl TrackerState {
    /// Drops what has expired and, past the limit, what would expire first.
    fn evict(&mut self, now: Instant) {
        while let Some(&Reverse(Expiry { expires, key })) = self.expiries.peek()
            && (expires <= now || self.expiries.len() > self.max_remembered)
        {
            self.expiries.pop();
            if self.entries.get(&key).is_some_and(|entry| entry.expires == Some(expires)) {
                self.entries.remove(&key);
            }
        }
    }

    fn retain_for(&mut self, key: DeliveryKey, message_state: Option<Arc<MessageState>>, time: Duration) {
        let expires = Instant::now() + time;
        self.entries.insert(key, TrackerEntry { message_state, expires: Some(expires) });
        self.expiries.push(Reverse(Expiry { expires, key }));
    }
}

/// One delivery of a message. If it is dropped without an ack, its completed writes stay recorded.
pub(crate) struct DeliveryAttempt<'a> {
    tracker: &'a DeliveryTracker,
    message_state: Arc<MessageState>,
    /// How long to remember the ack, once there is one.
    acked: Option<Duration>,
}

/// How a set of writes ended.
pub(crate) enum Settled {
    Stored(StoredToken),
    /// These destinations can never take the message. All the others have it.
    Rejected(Vec<SinkRejection>),
    Failed(Nack),
}

pub(crate) struct SinkRejection {
    pub(crate) destination: Destination,
    pub(crate) cause: Cause,
}

/// Proof that some destinations have a message.
pub(crate) struct StoredToken(());

impl DeliveryAttempt<'_> {
    /// Whether the destination neither has the message nor is being sent it.
    pub(crate) fn needs_write(&self, destination: Destination) -> bool {
        !self.message_state.state.lock().get(destination).is_some_and(is_covered)
    }

    /// Takes on the write, unless another delivery of the message just did.
    pub(crate) fn claim(&self, destination: Destination) -> Option<WriteCompletion> {
        let mut state = self.message_state.state.lock();
        (!state.get(destination).is_some_and(is_covered)).then(|| {
            state.set(destination, None);
            WriteCompletion::new(Arc::clone(&self.message_state), destination)
        })
    }

    /// Notes that a sink refused the record before any write.
    pub(crate) fn reject(&self, destination: Destination, cause: Cause) {
        if let Some(completion) = self.claim(destination) {
            let mut wakers = WakerBatch::default();
            completion.settle(WriteStatus::Rejected(cause), &mut wakers);
            wakers.wake_all();
        }
    }

    /// Waits until every destination has a status, or one has failed.
    pub(crate) async fn wait_until_settled(&self, destinations: &[Destination]) -> Settled {
        poll_fn(|context| self.poll_settled(destinations, context.waker())).await
    }

    fn poll_settled(&self, destinations: &[Destination], waker: &Waker) -> Poll<Settled> {
        let mut state = self.message_state.state.lock();
        let mut rejections = Vec::new();
        let mut pending = false;
        for &destination in destinations {
            match state.get(destination) {
                Some(Some(WriteStatus::Stored)) => {}
                Some(Some(WriteStatus::Rejected(cause))) => {
                    rejections.push(SinkRejection { destination, cause: cause.clone() })
                }
                Some(Some(WriteStatus::Failed(nack))) => {
                    return Poll::Ready(Settled::Failed(Nack::clone(nack)));
                }
                Some(None) => pending = true,
                None => {
                    return Poll::Ready(Settled::Failed(Nack::new(Reason::SinkDown, "nothing was written")));
                }
            }
        }
        if pending {
            if !state.waiters.iter().any(|known| known.waker.will_wake(waker)) {
                state.waiters.push(Waiter::on_current_thread(waker));
            }
            return Poll::Pending;
        }
        Poll::Ready(if rejections.is_empty() {
            Settled::Stored(StoredToken(()))
        } else {
            Settled::Rejected(rejections)
        })
    }

    /// Acks a message that no sink is to have. It is not remembered, so that a changed route can take it.
    pub(crate) fn ack_dropped(mut self, dropped: Dropped) -> Ack {
        self.acked = Some(Duration::ZERO);
        Ack(dropped.into())
    }

    /// Acks the message, and remembers that for `window`.
    pub(crate) fn ack(mut self, _: StoredToken, kind: Acked, window: Duration) -> Ack {
        self.acked = Some(window);
        Ack(kind)
    }
}

impl Drop for DeliveryAttempt<'_> {
    fn drop(&mut self) {
        let key = self.message_state.key;
        let mut tracker_state = self.tracker.tracker_state.lock();
        let mut state = self.message_state.state.lock();
        state.attempt_count -= 1;
        // Another delivery may have acked the message, and a replay may have created a new entry since.
        let is_current = |entry: &&TrackerEntry| {
            entry
                .message_state
                .as_ref()
                .is_some_and(|message_state| Arc::ptr_eq(message_state, &self.message_state))
        };
        let Some(expires) = tracker_state.entries.get(&key).filter(is_current).map(|entry| entry.expires)
        else {
            return;
        };
        match self.acked {
            Some(window) if !window.is_zero() => tracker_state.retain_for(key, None, window),
            None if state.attempt_count > 0 => {}
            None if state.writes.iter().any(|write| is_covered(&write.status)) => {
                if expires.is_none() {
                    tracker_state.retain_for(key, Some(Arc::clone(&self.message_state)), NACK_RETENTION);
                }
            }
            _ => drop(tracker_state.entries.remove(&key)),
        }
    }
}
