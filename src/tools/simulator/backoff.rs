//! How long a nack pauses the whole subscription.
//!
//! Google publishes no formula, only a range of 100 ms to 60 s and two examples. At five messages a second,
//! one nack a second gives about 500 ms, and five give 30 to 60 s. Both models are exponentials through those
//! two points; they differ in whether it is the nacks' number or their share that counts.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const MIN_PAUSE_SECONDS: f64 = 0.1;
const MAX_PAUSE_SECONDS: f64 = 60.0;
const AT_ONE_IN_FIVE: f64 = 0.5;
const AT_FIVE_IN_FIVE: f64 = 45.0;
/// The examples' five messages. A share of fewer answers would say too little.
const MIN_ANSWER_COUNT: usize = 5;

/// A model of Pub/Sub's push backoff.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Backoff {
    /// By the number of nacks in the last second.
    #[default]
    Count,
    /// By their share of the last second's answers.
    Share,
    /// No pause, unlike Pub/Sub.
    Off,
}

pub(super) struct PushBackoff {
    model: Backoff,
    /// When each recent answer came, and whether it was a nack.
    answers: VecDeque<(Instant, bool)>,
    nacks: usize,
}

impl PushBackoff {
    pub(super) fn new(model: Backoff) -> Self {
        Self { model, answers: VecDeque::new(), nacks: 0 }
    }

    /// Notes an answer, and gives the pause that it causes.
    pub(super) fn record_answer(&mut self, is_nack: bool, now: Instant) -> Duration {
        self.answers.push_back((now, is_nack));
        self.nacks += usize::from(is_nack);
        let kept = if self.model == Backoff::Share { MIN_ANSWER_COUNT } else { 0 };
        while self.answers.len() > kept
            && let Some((_, was_nack)) =
                self.answers.pop_front_if(|(at, _)| now - *at >= Duration::from_secs(1))
        {
            self.nacks -= usize::from(was_nack);
        }
        let in_five = match self.model {
            Backoff::Count if is_nack => self.nacks as f64,
            Backoff::Share if is_nack => {
                5.0 * self.nacks as f64 / self.answers.len().max(MIN_ANSWER_COUNT) as f64
            }
            _ => return Duration::ZERO,
        };
        let seconds = AT_ONE_IN_FIVE * (AT_FIVE_IN_FIVE / AT_ONE_IN_FIVE).powf((in_five - 1.0) / 4.0);
        Duration::from_secs_f64(seconds.clamp(MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest pause in the last second of ten, with `nacks` of each `rate` answers a second.
    fn pause(model: Backoff, rate: u32, nacks: u32) -> f64 {
        let mut push_backoff = PushBackoff::new(model);
        let start = Instant::now();
        let pauses = (0..10 * rate)
            .map(|n| push_backoff.record_answer(n % rate < nacks, start + Duration::from_secs(1) * n / rate));
        pauses.collect::<Vec<_>>()[9 * rate as usize..].iter().max().unwrap().as_secs_f64()
    }

    #[test]
    fn both_models_fit_googles_two_examples() {
        for model in [Backoff::Count, Backoff::Share] {
            assert!((pause(model, 5, 1) - 0.5).abs() < 0.01);
            assert!((30.0..=60.0).contains(&pause(model, 5, 5)));
        }
    }

    #[test]
    fn they_differ_on_a_few_nacks_among_many_acks() {
        assert!(pause(Backoff::Count, 1000, 5) > 30.0);
        assert!(pause(Backoff::Share, 1000, 5) < 0.2);
    }
}
