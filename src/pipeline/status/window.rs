//! A route's answers, second by second, for the last two minutes.

use std::time::Duration;

use serde::Serialize;

const SECONDS: usize = 120;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(crate) struct SecondCounts {
    pub(crate) acks: u32,
    pub(crate) nacks: u32,
    /// The sum of the answers' latencies.
    pub(crate) seconds: f32,
}

#[derive(Debug, Clone, Copy, Default)]
struct Slot {
    second: u64,
    counts: SecondCounts,
}

#[derive(Debug)]
pub(super) struct Window {
    /// Each slot records its second, so that idle time needs no clearing.
    slots: Box<[Slot; SECONDS]>,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { slots: Box::new([Slot::default(); SECONDS]) }
    }

    pub(super) fn add(&mut self, second: u64, is_ack: bool, latency: Duration) {
        let slot = &mut self.slots[second as usize % SECONDS];
        if slot.second != second {
            *slot = Slot { second, counts: SecondCounts::default() };
        }
        slot.counts.acks += u32::from(is_ack);
        slot.counts.nacks += u32::from(!is_ack);
        slot.counts.seconds += latency.as_secs_f32();
    }

    /// Oldest first, ending with `now`, which is not yet over.
    pub(super) fn history(&self, now: u64) -> Vec<SecondCounts> {
        let second = |ago| {
            let second = now.checked_sub(ago)?;
            Some(self.slots[second as usize % SECONDS])
                .filter(|slot| slot.second == second)
                .map(|slot| slot.counts)
        };
        (0..SECONDS as u64).rev().map(|ago| second(ago).unwrap_or_default()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_that_have_passed_out_of_the_window_read_as_empty() {
        let mut window = Window::new();
        for second in [5, 5, 124, 125] {
            window.add(second, true, Duration::ZERO);
        }
        let acks = |now| window.history(now).iter().map(|second| second.acks).collect::<Vec<_>>();
        assert_eq!((acks(125).iter().sum::<u32>(), &acks(125)[118..]), (2, &[1, 1][..]));
        assert_eq!(acks(400), [0; SECONDS]);
    }
}
