//! The process's budget, with a wait queue and permits that release their allocation when dropped.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytesize::ByteSize;
use parking_lot::Mutex;

use super::budget::{Allocation, Budget, LimitExceeded, QuotaKey, QuotaName, ResourceUsage, RouteQuota};
use crate::message::{Nack, Reason};

/// How many waiters that do not fit are skipped at each release, to bound its cost.
const MAX_SKIPPED_WAITERS: usize = 64;

pub(crate) struct ResourceLimiter {
    state: Mutex<State>,
}

struct State {
    budget: Budget,
    waiting: BTreeMap<u64, Waiter>,
    granted: BTreeMap<u64, Allocation>,
    last_sequence: u64,
    closed: bool,
}

struct Waiter {
    allocation: Allocation,
    requested: Allocation,
    waker: Option<Waker>,
}

impl ResourceLimiter {
    pub(crate) fn new(max_requests: usize, max_bytes: usize) -> Arc<Self> {
        let budget =
            Budget::new(ResourceUsage { requests: max_requests, bytes: max_bytes, buffered: max_bytes / 2 });
        let waiting = BTreeMap::new();
        let granted = BTreeMap::new();
        Arc::new(Self {
            state: Mutex::new(State { budget, waiting, granted, last_sequence: 0, closed: false }),
        })
    }

    pub(crate) fn quota_key(&self, name: QuotaName, has_siblings: bool) -> QuotaKey {
        self.state.lock().budget.quota_key(name, has_siblings)
    }

    pub(crate) fn usage(&self, quota_key: QuotaKey) -> ResourceUsage {
        self.state.lock().budget.quota_usage(quota_key)
    }

    /// The nack for a request that waited for `bytes` until its `timeout` expired.
    #[cold]
    pub(crate) fn build_timeout_nack(&self, bytes: usize, timeout: Duration) -> Nack {
        let state = self.state.lock();
        let needed = ByteSize(bytes as u64);
        let in_use = ByteSize(state.budget.total_usage().bytes as u64);
        let limit = ByteSize(state.budget.limit().bytes as u64);
        drop(state);
        Nack::new(Reason::NoRoom, "timed out waiting for memory").with_detail(format!(
"{needed} not available after {timeout:.1?}; {in_use} of server.max_outstanding_bytes = {limit} in use; \
             check for a slow sink, or raise the limit"))
    }

    /// The largest allocation that one message can get.
    pub(crate) fn max_bytes(&self) -> usize {
        self.state.lock().budget.limit().bytes
    }

    /// Takes one request and `bytes`, waiting for the bytes if need be. While it waits, the request holds
    /// only the `buffered` bytes that the HTTP layer reads ahead.
    pub(crate) async fn reserve(
        self: &Arc<Self>,
        account: QuotaKey,
        path: Option<QuotaKey>,
        bytes: usize,
        buffered: usize,
    ) -> Result<Permit, Nack> {
        let mut allocation = Allocation::empty(account, path);
        let requested = Allocation { usage: ResourceUsage { requests: 1, bytes, buffered: 0 }, ..allocation };
        let entry = {
            let mut state = self.state.lock();
            match state.budget.change(&mut allocation, requested) {
                Ok(()) => return Ok(self.new_permit(allocation, false)),
                Err(LimitExceeded::Bytes) => {}
                Err(exceeded) => return Err(exceeded.into()),
            }
            let while_waiting =
                Allocation { usage: ResourceUsage { requests: 1, bytes: 0, buffered }, ..allocation };
            state.budget.change(&mut allocation, while_waiting)?;
            state.last_sequence += 1;
            let sequence = state.last_sequence;
            state.waiting.insert(sequence, Waiter { allocation, requested, waker: None });
            WaitQueueEntry { limiter: self, sequence }
        };
        poll_fn(|context| entry.poll(context.waker())).await
    }

    /// Nacks every waiter.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        state.waiting.values_mut().filter_map(|waiter| waiter.waker.take()).for_each(Waker::wake);
    }

    fn new_permit(self: &Arc<Self>, allocation: Allocation, had_to_wait: bool) -> Permit {
        Permit { limiter: Arc::clone(self), allocation: Mutex::new(allocation), had_to_wait }
    }
}

impl State {
    /// Grants waiters in FIFO order. One that does not fit is skipped: its route may be stalled.
    fn grant_waiters(&mut self) {
        let mut after = 0;
        let mut skipped_count = 0;
        while skipped_count < MAX_SKIPPED_WAITERS
            && let Some((&sequence, waiter)) = self.waiting.range_mut(after + 1..).next()
        {
            after = sequence;
            if self.budget.change(&mut waiter.allocation, waiter.requested).is_err() {
                skipped_count += 1;
            } else if let Some(waiter) = self.waiting.remove(&sequence) {
                self.granted.insert(sequence, waiter.allocation);
                waiter.waker.into_iter().for_each(Waker::wake);
            }
        }
    }

    fn release(&mut self, allocation: &Allocation) {
        self.budget.release(allocation);
        self.grant_waiters();
    }
}

/// A position in the wait queue, removed when the request is dropped.
struct WaitQueueEntry<'a> {
    limiter: &'a Arc<ResourceLimiter>,
    sequence: u64,
}

impl WaitQueueEntry<'_> {
    fn poll(&self, waker: &Waker) -> Poll<Result<Permit, Nack>> {
        let mut state = self.limiter.state.lock();
        if let Some(allocation) = state.granted.remove(&self.sequence) {
            return Poll::Ready(Ok(self.limiter.new_permit(allocation, true)));
        }
        if state.closed {
            return Poll::Ready(Err(Nack::shutdown()));
        }
        if let Some(waiter) = state.waiting.get_mut(&self.sequence) {
            waiter.waker = Some(waker.clone());
        }
        Poll::Pending
    }
}

impl Drop for WaitQueueEntry<'_> {
    fn drop(&mut self) {
        let mut state = self.limiter.state.lock();
        let waiting = state.waiting.remove(&self.sequence).map(|waiter| waiter.allocation);
        if let Some(allocation) = waiting.or_else(|| state.granted.remove(&self.sequence)) {
            state.release(&allocation);
        }
    }
}

/// One request's allocation. Changes never wait: waiting for bytes while holding some can deadlock.
pub(crate) struct Permit {
    limiter: Arc<ResourceLimiter>,
    allocation: Mutex<Allocation>,
    had_to_wait: bool,
}

impl Permit {
    pub(crate) fn had_to_wait(&self) -> bool {
        self.had_to_wait
    }

    /// Counts the request against its route, now that the body has named one.
    pub(crate) fn assign(&self, route_quota: RouteQuota) -> Result<(), Nack> {
        self.change(|allocation| allocation.route_quota = Some(route_quota))
    }

    pub(crate) fn resize(&self, bytes: usize) -> Result<(), Nack> {
        self.change(|allocation| allocation.usage.bytes = bytes)
    }

    fn change(&self, edit: impl FnOnce(&mut Allocation)) -> Result<(), Nack> {
        let mut allocation = self.allocation.lock();
        let mut requested = *allocation;
        edit(&mut requested);
        let shrinks = requested.usage.bytes < allocation.usage.bytes;
        let mut state = self.limiter.state.lock();
        state.budget.change(&mut allocation, requested)?;
        if shrinks {
            state.grant_waiters();
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.state.lock().release(self.allocation.get_mut());
    }
}

impl From<LimitExceeded> for Nack {
    fn from(exceeded: LimitExceeded) -> Self {
        let (message, setting) = match exceeded {
            LimitExceeded::Requests => ("too many requests are in progress", "server.max_requests"),
            LimitExceeded::Bytes => ("the memory limit is reached", "server.max_outstanding_bytes"),
            LimitExceeded::Messages => {
                ("too many of this route's messages are outstanding", "max_outstanding_messages")
            }
        };
        Nack::new(Reason::NoRoom, message).with_detail(format!("check for a slow sink, or raise {setting}"))
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    fn new_limiter() -> Arc<ResourceLimiter> {
        ResourceLimiter::new(10, 100)
    }

    #[test]
    fn a_timeout_names_the_setting_and_the_amounts() {
        let limiter = new_limiter();
        let account = limiter.quota_key(QuotaName::Anonymous, false);
        let _permit = limiter.reserve(account, None, 80, 0).now_or_never().unwrap().unwrap();
        let text = limiter.build_timeout_nack(50, Duration::from_secs(9)).explanation();
        assert!(
            text.contains("50 B not available after 9.0s; 80 B of server.max_outstanding_bytes = 100 B"),
            "{text}"
        );
    }

    #[tokio::test]
    async fn a_request_waits_for_bytes_and_smaller_ones_pass_it() {
        let limiter = new_limiter();
        let account = limiter.quota_key(QuotaName::Anonymous, false);
        let first = limiter.reserve(account, None, 80, 0).await.unwrap();
        let mut large = pin!(limiter.reserve(account, None, 50, 1));
        assert!(large.as_mut().now_or_never().is_none());
        assert!(limiter.reserve(account, None, 20, 0).await.is_ok());
        first.resize(50).unwrap();
        assert!(large.await.is_ok());
    }

    #[tokio::test]
    async fn a_cancelled_waiter_releases_its_allocation() {
        let limiter = new_limiter();
        let account = limiter.quota_key(QuotaName::Anonymous, false);
        let first = limiter.reserve(account, None, 100, 0).await.unwrap();
        let mut cancelled_after_grant = Box::pin(limiter.reserve(account, None, 100, 1));
        assert!(cancelled_after_grant.as_mut().now_or_never().is_none());
        for _ in 0..20 {
            assert!(limiter.reserve(account, None, 100, 40).now_or_never().is_none());
        }
        drop((first, cancelled_after_grant));
        assert!(limiter.reserve(account, None, 100, 0).now_or_never().unwrap().is_ok());
    }

    #[tokio::test]
    async fn the_wait_queue_is_bounded_and_a_resize_never_waits() {
        let limiter = new_limiter();
        let account = limiter.quota_key(QuotaName::Anonymous, false);
        let permit = limiter.reserve(account, None, 90, 0).await.unwrap();
        assert_eq!(permit.resize(101).unwrap_err().reason, Reason::NoRoom);
        assert_eq!(limiter.reserve(account, None, 90, 51).await.err().unwrap().reason, Reason::NoRoom);
    }

    #[tokio::test]
    async fn closing_nacks_all_waiters() {
        let limiter = new_limiter();
        let account = limiter.quota_key(QuotaName::Anonymous, false);
        let _all = limiter.reserve(account, None, 100, 0).await.unwrap();
        let mut waiter = pin!(limiter.reserve(account, None, 1, 0));
        assert!(waiter.as_mut().now_or_never().is_none());
        limiter.close();
        assert_eq!(waiter.await.err().unwrap().reason, Reason::Shutdown);
    }
}
