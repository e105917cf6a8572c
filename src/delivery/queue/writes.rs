//! The writes in progress.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Writes {
    /// Oldest first.
    starts: VecDeque<Instant>,
    last_answer: Option<Instant>,
}

impl Writes {
    pub(super) fn count(&self) -> usize {
        self.starts.len()
    }

    pub(super) fn begin(&mut self, now: Instant) {
        self.starts.push_back(now);
    }

    pub(super) fn end(&mut self, began: Instant) {
        if let Ok(index) = self.starts.binary_search(&began) {
            self.starts.remove(index);
        }
    }

    pub(super) fn answered(&mut self, now: Instant) {
        self.last_answer = Some(now);
    }

    /// The age in seconds of the oldest write that began after the sink's last answer. Older ones do not count:
    /// two that hang would make a sink look slow that answers all others at once.
    pub(super) fn unanswered_seconds(&self, now: Instant) -> f64 {
        let oldest = self.starts.get(self.starts.partition_point(|&start| Some(start) < self.last_answer));
        oldest.map_or(0.0, |&start| now.saturating_duration_since(start).as_secs_f64())
    }

    /// How many have run for longer than `age`.
    pub(super) fn older_than(&self, age: Duration, now: Instant) -> usize {
        self.starts.partition_point(|&start| now.saturating_duration_since(start) > age)
    }
}
