//! Keeps a flood of one event from becoming a flood of log lines.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_secs(10);

/// Its keys must come from the program and the configuration, never from a sender, so that they are few.
#[derive(Default)]
pub(super) struct Throttle {
    kinds: Mutex<HashMap<u64, KindState>>,
}

struct KindState {
    next_allowed: Instant,
    skipped_count: u64,
}

impl Throttle {
    /// If this event may be logged, how many like it were not since the last one that was.
    pub(super) fn admit(&self, kind: impl Hash, now: Instant) -> Option<u64> {
        let mut kinds = self.kinds.lock();
        let kind = kinds.hasher().hash_one(kind);
        let KindState { next_allowed, skipped_count } =
            kinds.entry(kind).or_insert(KindState { next_allowed: now, skipped_count: 0 });
        if now < *next_allowed {
            *skipped_count += 1;
            return None;
        }
        *next_allowed = now + INTERVAL;
        Some(std::mem::take(skipped_count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_counted_and_other_kinds_pass() {
        let throttle = Throttle::default();
        let now = Instant::now();
        assert_eq!(
            ["a", "a", "b", "a"].map(|kind| throttle.admit(kind, now)),
            [Some(0), None, Some(0), None]
        );
        assert_eq!(throttle.admit("a", now + INTERVAL), Some(2));
    }
}
