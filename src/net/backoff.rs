//! Delays between retries.

use std::time::Duration;

/// Exponential backoff with jitter.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backoff {
    /// The delay after the first failure. It doubles with each further one.
    pub(crate) min: Duration,
    pub(crate) max: Duration,
}

impl Backoff {
    /// The delay after `failure_count` consecutive failures, which counts from 1.
    pub(crate) fn delay(self, failure_count: u32) -> Duration {
        jittered(self.delay_without_jitter(failure_count))
    }

    /// The upper bound of [`Self::delay`].
    pub(crate) fn delay_without_jitter(self, failure_count: u32) -> Duration {
        let factor = 2_u32.saturating_pow(failure_count.saturating_sub(1));
        self.min.saturating_mul(factor).min(self.max)
    }
}

/// Up to half is taken off at random, so that instances do not retry in step.
pub(crate) fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(1.0 - fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_maximum_and_is_at_least_half_of_that() {
        let backoff = Backoff { min: Duration::from_secs(1), max: Duration::from_secs(10) };
        for (failure_count, seconds) in [(1, 1.0), (2, 2.0), (4, 8.0), (5, 10.0), (u32::MAX, 10.0)] {
            assert!((seconds / 2.0..=seconds).contains(&backoff.delay(failure_count).as_secs_f64()));
        }
    }
}
