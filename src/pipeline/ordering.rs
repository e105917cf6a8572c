//! Lets one message of an ordering key through at a time, so that every sink sees them in the order of their acks.
//!
//! Pub/Sub itself sends one at a time, so this costs a wait only when a write outlasts its request.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// An ordering key is unique only within one route and subscription.
#[derive(Hash)]
pub(super) struct OrderingScope<'a> {
    pub(super) route: &'a str,
    pub(super) origin: &'a str,
    pub(super) key: &'a str,
}

#[derive(Default)]
pub(super) struct OrderingLocks {
    /// Keyed by hash: a collision only serializes two keys with each other.
    locks: Mutex<HashMap<u64, KeyLock>>,
}

struct KeyLock {
    semaphore: Arc<Semaphore>,
    guard_count: usize,
}

/// A position in a key's wait queue, and then ownership of its lock.
pub(super) struct OrderingGuard {
    ordering_locks: Arc<OrderingLocks>,
    hash: u64,
    permit: Option<OwnedSemaphorePermit>,
}

impl OrderingLocks {
    pub(super) async fn lock(self: &Arc<Self>, scope: OrderingScope<'_>) -> OrderingGuard {
        let hash;
        let semaphore = {
            let mut locks = self.locks.lock();
            hash = locks.hasher().hash_one(scope);
            let key_lock = locks
                .entry(hash)
                .or_insert_with(|| KeyLock { semaphore: Arc::new(Semaphore::new(1)), guard_count: 0 });
            key_lock.guard_count += 1;
            Arc::clone(&key_lock.semaphore)
        };
        // Created before the wait, so that a cancelled waiter is removed from the count.
        let mut ordering_guard = OrderingGuard { ordering_locks: Arc::clone(self), hash, permit: None };
        ordering_guard.permit = semaphore.acquire_owned().await.ok();
        ordering_guard
    }
}

impl Drop for OrderingGuard {
    fn drop(&mut self) {
        let mut locks = self.ordering_locks.locks.lock();
        if let Some(key_lock) = locks.get_mut(&self.hash) {
            key_lock.guard_count -= 1;
            if key_lock.guard_count == 0 {
                locks.remove(&self.hash);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_has_one_owner_at_a_time_and_its_entry_is_removed_after_the_last() {
        let ordering_locks = Arc::new(OrderingLocks::default());
        let first = ordering_locks.lock(OrderingScope { route: "r", origin: "s", key: "k" }).await;
        assert!(
            ordering_locks.lock(OrderingScope { route: "r", origin: "s", key: "k" }).now_or_never().is_none()
        );
        assert!(
            ordering_locks
                .lock(OrderingScope { route: "r", origin: "s", key: "other" })
                .now_or_never()
                .is_some()
        );
        drop(first);
        assert!(
            ordering_locks.lock(OrderingScope { route: "r", origin: "s", key: "k" }).now_or_never().is_some()
        );
        assert!(ordering_locks.locks.lock().is_empty());
    }
}
