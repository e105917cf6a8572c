//! One message's state in each of its sinks, shared by its requests and its queued writes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::wakers::{Waiter, WakerBatch};
use crate::message::{Cause, DeliveryKey, Nack, Reason};

/// One use of one opened sink. A sink that a reload changes gets new ones, so nothing remembered of the
/// old destination applies to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Destination(u64);

impl Destination {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// How a write ended, after all retries.
#[derive(Debug, Clone)]
pub(crate) enum WriteStatus {
    Stored,
    Rejected(Cause),
    Failed(Arc<Nack>),
}

#[derive(Debug)]
pub(super) struct MessageState {
    pub(super) key: DeliveryKey,
    pub(super) state: Mutex<State>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) writes: SmallVec<WriteState, 2>,
    /// Requests that are waiting for this message.
    pub(super) attempt_count: usize,
    /// The latest of their deadlines.
    pub(super) deadline: Instant,
    pub(super) waiters: SmallVec<Waiter, 1>,
}

#[derive(Debug)]
pub(super) struct WriteState {
    destination: Destination,
    /// `None` while the write is queued or in progress.
    pub(super) status: Option<WriteStatus>,
}

impl State {
    pub(super) fn get(&self, destination: Destination) -> Option<&Option<WriteStatus>> {
        self.writes.iter().find(|write| write.destination == destination).map(|write| &write.status)
    }

    pub(super) fn set(&mut self, destination: Destination, status: Option<WriteStatus>) {
        match self.writes.iter_mut().find(|write| write.destination == destination) {
            Some(write) => write.status = status,
            None => self.writes.push(WriteState { destination, status }),
        }
    }
}

/// Whether a destination has the message or may yet get it, so that it must not be written again.
pub(super) fn is_covered(status: &Option<WriteStatus>) -> bool {
    matches!(status, None | Some(WriteStatus::Stored))
}

/// The pending write of one message to one destination. If it is dropped without a status, the message is nacked.
#[derive(Debug)]
pub(crate) struct WriteCompletion {
    message_state: Arc<MessageState>,
    destination: Destination,
    settled: bool,
}

impl WriteCompletion {
    pub(super) fn new(message_state: Arc<MessageState>, destination: Destination) -> Self {
        Self { message_state, destination, settled: false }
    }

    /// The deadline of the requests that wait for this write. With none left, the write is withdrawn under the same
    /// lock, so that a redelivery cannot start to wait for a write that will not happen.
    pub(crate) fn deadline_or_withdraw(&mut self) -> Option<Instant> {
        let mut state = self.message_state.state.lock();
        if !self.settled && state.attempt_count == 0 {
            state.writes.retain(|write| write.destination != self.destination);
            self.settled = true;
        }
        (!self.settled).then_some(state.deadline)
    }

    pub(crate) fn settle(mut self, status: WriteStatus, wakers: &mut WakerBatch) {
        self.record(status, wakers);
    }

    fn record(&mut self, status: WriteStatus, wakers: &mut WakerBatch) {
        if !std::mem::replace(&mut self.settled, true) {
            let mut state = self.message_state.state.lock();
            state.set(self.destination, Some(status));
            wakers.0.extend(state.waiters.drain(..));
        }
    }
}

impl Drop for WriteCompletion {
    fn drop(&mut self) {
        if !self.settled {
            let nack = Nack::new(Reason::Shutdown, "the write was abandoned");
            let mut wakers = WakerBatch::default();
            self.record(WriteStatus::Failed(Arc::new(nack)), &mut wakers);
            wakers.wake_all();
        }
    }
}
