//! Learns a sink's speed from its writes: how large a batch should be, and how long a queue will take.
//!
//! Work is counted in *weight*, the share of a full batch that a record takes by count or by bytes. A write is
//! measured by all the weight that the sink stored while it ran, and not by its own: where writes share one
//! capacity, a small one is slow because of the large ones beside it.

use std::collections::VecDeque;
use std::time::Duration;

/// A batch should take this share of the ack deadline, so that a tenfold slowdown still ends inside it.
const BATCH_SHARE_OF_DEADLINE: f64 = 0.05;
/// But it may take this many times a write's fixed cost, or most of the sink's time would go to that.
const FIXED_COST_MULTIPLE: f64 = 4.0;
/// A batch is cut only when it takes this many times what it should, so that noise changes nothing.
const TOLERANCE: f64 = 1.5;
const MAX_SAMPLES: usize = 128;

/// How much a sink has stored since it was opened.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Progress {
    weight: f64,
    /// Writes of more than one record.
    batches: u64,
}

#[derive(Debug, Clone, Copy)]
struct Sample {
    /// What was stored meanwhile, for each writer.
    weight: f64,
    seconds: f64,
    /// Seconds for a weight of 1, at the batch size that the sink is heading for.
    seconds_per_weight: f64,
}

#[derive(Debug)]
pub(crate) struct LatencyEstimator {
    deadline: f64,
    samples: VecDeque<Sample>,
    /// What a write costs however small it is, as far as is known.
    fixed_cost: f64,
    /// The slowest write since batches were found to be too large.
    too_slow: Option<Sample>,
    batch_weight: f64,
    progress: Progress,
    estimate: Option<LatencyEstimate>,
}

/// A sink's speed.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct LatencyEstimate {
    /// Seconds that one writer needs for a weight of 1.
    pub(crate) seconds_per_weight: f64,
    /// Seconds that a write usually takes.
    pub(crate) mean: f64,
    /// Seconds that a slow write takes.
    pub(crate) slow: f64,
    /// Seconds that a quick write takes.
    pub(crate) fastest: f64,
}

struct Summary {
    mean: f64,
    max: f64,
    min: f64,
}

impl LatencyEstimator {
    /// `deadline` is the shortest ack deadline of the sink's routes.
    pub(crate) fn new(deadline: Duration) -> Self {
        let deadline = deadline.as_secs_f64();
        Self {
            deadline,
            samples: VecDeque::new(),
            fixed_cost: f64::INFINITY,
            too_slow: None,
            batch_weight: 1.0,
            progress: Progress::default(),
            estimate: None,
        }
    }

    /// The most that the next batch should weigh.
    pub(crate) fn batch_weight(&self) -> f64 {
        self.batch_weight
    }

    /// The sink's speed, given that it has had work and answered nothing for `age` seconds.
    pub(crate) fn estimate(&self, age: f64) -> LatencyEstimate {
        match self.estimate {
            None => LatencyEstimate { seconds_per_weight: age, mean: age, slow: age, fastest: 0.0 },
            Some(known) if age <= known.mean => known,
            Some(known) => LatencyEstimate {
                seconds_per_weight: known.seconds_per_weight * age / known.mean,
                mean: age,
                slow: known.slow.max(age),
                fastest: known.fastest,
            },
        }
    }

    /// How long writes that ended usually took.
    pub(crate) fn mean_write_seconds(&self) -> f64 {
        self.estimate.map_or(0.0, |estimate| estimate.mean)
    }

    /// To be noted when a write begins.
    pub(crate) fn progress(&self) -> Progress {
        self.progress
    }

    /// Learns from a write of `count` records, made while up to `writers` ran at once.
    pub(crate) fn observe(
        &mut self,
        weight: f64,
        count: usize,
        since: Progress,
        duration: Duration,
        writers: usize,
    ) {
        self.progress.weight += weight;
        self.progress.batches += u64::from(count > 1);
        let weight = (self.progress.weight - since.weight) / writers as f64;
        let seconds = duration.as_secs_f64().max(1e-6);
        let mut sample = Sample { weight, seconds, seconds_per_weight: seconds };
        self.resize_batches(sample, self.progress.batches == since.batches);
        // While batches can still grow, a small one says little of the rate: assume the best, and let the
        // next batch correct it.
        if self.batch_weight < (2.0 * weight).min(1.0) {
            sample.seconds_per_weight = seconds / weight;
        }
        self.samples.push_back(sample);
        while self.samples.len() > (2 * writers + 1).min(MAX_SAMPLES) {
            self.samples.pop_front();
        }
        let seconds_per_weight = self.summarize(|sample| sample.seconds_per_weight).mean;
        let Summary { mean, max: slow, min: fastest } = self.summarize(|sample| sample.seconds);
        self.estimate = Some(LatencyEstimate { seconds_per_weight, mean, slow, fastest });
    }

    fn resize_batches(&mut self, sample: Sample, only_single_records: bool) {
        let Sample { weight, seconds, .. } = sample;
        let smaller_was_no_quicker = self.too_slow.is_some_and(|slow| {
            weight <= slow.weight * 0.6 && (0.85..1.15).contains(&(seconds / slow.seconds))
        });
        self.fixed_cost = if only_single_records || smaller_was_no_quicker {
            seconds
        } else {
            self.fixed_cost.min(seconds)
        };
        let target = (self.deadline * BATCH_SHARE_OF_DEADLINE)
            .max((self.fixed_cost * FIXED_COST_MULTIPLE).min(self.deadline / 3.0))
            .max(self.fixed_cost * 1.25);
        // Safe even if all of the time is spent per record.
        let fitting = weight * target / seconds;
        if seconds > target * TOLERANCE {
            self.too_slow = self.too_slow.filter(|slow| seconds < slow.seconds * 1.15).or(Some(sample));
            // Halved again, so that the next write shows whether size matters at all.
            self.batch_weight = fitting / 2.0;
        } else {
            self.too_slow = None;
            self.batch_weight =
                if self.samples.is_empty() { fitting } else { self.batch_weight.max(fitting) };
        }
        self.batch_weight = self.batch_weight.min(1.0);
    }

    /// Leaves out the largest sample, so that one outlier does not move the estimate.
    fn summarize(&self, of: fn(&Sample) -> f64) -> Summary {
        let mut sum = 0.0;
        let mut largest = 0.0_f64;
        let mut second = 0.0_f64;
        let mut smallest = f64::INFINITY;
        for value in self.samples.iter().map(of) {
            sum += value;
            second = second.max(value.min(largest));
            largest = largest.max(value);
            smallest = smallest.min(value);
        }
        match self.samples.len() {
            1 => Summary { mean: largest, max: largest, min: smallest },
            count => Summary {
                mean: ((sum - largest) / (count - 1) as f64).max(smallest),
                max: second,
                min: smallest,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the estimator full batches, of at most 1,000 records, from a sink with the given cost.
    fn saturate(estimator: &mut LatencyEstimator, rounds: usize, seconds: impl Fn(f64) -> f64) -> f64 {
        let mut count = 1.0;
        for _ in 0..rounds {
            count = if estimator.estimate.is_some() {
                (estimator.batch_weight() * 1000.0).round().max(1.0)
            } else {
                1.0
            };
            estimator.observe(
                count / 1000.0,
                count as usize,
                estimator.progress(),
                Duration::from_secs_f64(seconds(count)),
                1,
            );
        }
        count
    }

    fn new_estimator() -> LatencyEstimator {
        LatencyEstimator::new(Duration::from_secs(60))
    }

    #[test]
    fn a_first_batch_of_one_is_not_taken_for_the_rate() {
        let mut estimator = new_estimator();
        saturate(&mut estimator, 1, |_| 0.1);
        assert!(estimator.estimate(0.0).seconds_per_weight <= 0.1);
    }

    #[test]
    fn a_sink_that_pays_per_record_gets_batches_that_fit_the_deadline() {
        let mut estimator = new_estimator();
        assert_eq!(saturate(&mut estimator, 6, |count| count * 0.05), 60.0);
        assert!((estimator.estimate(0.0).seconds_per_weight - 50.0).abs() < 0.1);
        assert_eq!(saturate(&mut estimator, 6, |count| count * 0.5), 6.0);
        assert!((estimator.estimate(0.0).seconds_per_weight - 500.0).abs() < 1.0);
    }

    #[test]
    fn a_sink_that_pays_per_write_gets_full_batches_however_slow_it_turns() {
        let mut estimator = new_estimator();
        assert_eq!(saturate(&mut estimator, 4, |_| 0.1), 1000.0);
        assert_eq!(saturate(&mut estimator, 6, |_| 8.0), 1000.0);
    }

    #[test]
    fn one_outlier_changes_no_estimate_but_a_stall_does() {
        let mut estimator = new_estimator();
        saturate(&mut estimator, 5, |_| 0.1);
        saturate(&mut estimator, 1, |_| 4.0);
        assert!(estimator.estimate(0.0).slow < 0.11);
        assert_eq!(estimator.estimate(20.0).mean, 20.0);
    }
}
