//! How many writes may run at once: halved when the destination is overloaded, and regained step by step.

use tokio::time::Instant;

#[derive(Debug)]
pub(super) struct Concurrency {
    max: usize,
    limit: f64,
    lowered_at: Option<Instant>,
}

impl Concurrency {
    pub(super) fn new(max: usize) -> Self {
        Self { max, limit: max as f64, lowered_at: None }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit as usize
    }

    /// One more writer for each round of successes.
    pub(super) fn succeeded(&mut self) {
        self.limit = (self.limit + 1.0 / self.limit).min(self.max as f64);
    }

    /// Writes that began before the last reduction report the same overload, and are not counted again.
    pub(super) fn overloaded(&mut self, began: Instant, now: Instant) {
        if self.lowered_at.is_none_or(|lowered_at| began >= lowered_at) {
            self.limit = (self.limit / 2.0).max(1.0);
            self.lowered_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn one_overload_halves_once_and_success_regains_the_limit() {
        let mut concurrency = Concurrency::new(8);
        let began = Instant::now();
        (0..8).for_each(|_| concurrency.overloaded(began, began + Duration::from_secs(1)));
        assert_eq!(concurrency.limit(), 4);
        (0..100).for_each(|_| concurrency.succeeded());
        assert_eq!(concurrency.limit(), 8);
    }
}
