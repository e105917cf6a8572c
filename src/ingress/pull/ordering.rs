//! Runs the pulled messages of each ordering key one at a time, in order of arrival.

use std::collections::{HashMap, HashSet, VecDeque};

use super::{Disposition, Pulled};

/// A message and its ack handler.
pub(super) struct Job<H> {
    pub(super) pulled: Pulled,
    pub(super) handler: H,
}

/// What the caller must do after a change to the queues.
pub(super) enum Next<H> {
    Start(Job<H>),
    Wait,
    /// Settle these jobs without running them.
    Release {
        jobs: VecDeque<Job<H>>,
        disposition: Disposition,
    },
}

pub(super) struct KeyQueues<H> {
    /// Has an entry for each key with a running job.
    waiting: HashMap<String, VecDeque<Job<H>>>,
    blocked_keys: HashSet<String>,
}

impl<H> KeyQueues<H> {
    pub(super) fn new() -> Self {
        Self { waiting: HashMap::new(), blocked_keys: HashSet::new() }
    }

    pub(super) fn push(&mut self, job: Job<H>) -> Next<H> {
        let Some(key) = job.pulled.ordering_key() else { return Next::Start(job) };
        if self.blocked_keys.contains(key) {
            Next::Release { jobs: [job].into(), disposition: Disposition::BlockKey }
        } else if let Some(queue) = self.waiting.get_mut(key) {
            queue.push_back(job);
            Next::Wait
        } else {
            self.waiting.insert(key.into(), VecDeque::new());
            Next::Start(job)
        }
    }

    /// Records that the job of `pulled` has ended with `disposition`.
    pub(super) fn complete(
        &mut self,
        pulled: &Pulled,
        disposition: Disposition,
        is_stopping: bool,
    ) -> Next<H> {
        let Some((key, mut jobs)) = pulled.ordering_key().and_then(|key| self.waiting.remove_entry(key))
        else {
            return Next::Wait;
        };
        match disposition {
            Disposition::Ack | Disposition::Retain if !is_stopping => {
                let Some(job) = jobs.pop_front() else { return Next::Wait };
                self.waiting.insert(key, jobs);
                Next::Start(job)
            }
            Disposition::BlockKey => {
                self.blocked_keys.insert(key);
                Next::Release { jobs, disposition }
            }
            _ => Next::Release { jobs, disposition: Disposition::Nack },
        }
    }
}

#[cfg(test)]
mod tests {
    use google_cloud_pubsub::model;

    use super::*;

    fn build_message(key: &str) -> Pulled {
        Pulled::new(model::Message::new().set_ordering_key(key), None)
    }

    fn describe_next(next: Next<u32>) -> String {
        match next {
            Next::Start(job) => format!("start {}", job.handler),
            Next::Wait => "wait".into(),
            Next::Release { jobs, disposition } => {
                format!("{disposition:?} {:?}", jobs.iter().map(|job| job.handler).collect::<Vec<_>>())
            }
        }
    }

    fn push_job(queues: &mut KeyQueues<u32>, key: &str, id: u32) -> String {
        describe_next(queues.push(Job { pulled: build_message(key), handler: id }))
    }

    fn complete_job(queues: &mut KeyQueues<u32>, disposition: Disposition, is_stopping: bool) -> String {
        describe_next(queues.complete(&build_message("a"), disposition, is_stopping))
    }

    /// Key "a" has job 1 running, and jobs 2 and 3 waiting.
    fn build_queues() -> KeyQueues<u32> {
        let mut queues = KeyQueues::new();
        assert_eq!([1, 2, 3].map(|id| push_job(&mut queues, "a", id)), ["start 1", "wait", "wait"]);
        queues
    }

    #[test]
    fn jobs_of_one_key_start_one_at_a_time_in_order_of_arrival() {
        let mut queues = build_queues();
        assert_eq!(complete_job(&mut queues, Disposition::Ack, false), "start 2");
        assert_eq!(push_job(&mut queues, "a", 4), "wait");
        assert_eq!(complete_job(&mut queues, Disposition::Retain, false), "start 3");
        assert_eq!(complete_job(&mut queues, Disposition::Ack, false), "start 4");
        assert_eq!(complete_job(&mut queues, Disposition::Ack, false), "wait");
        assert!(queues.waiting.is_empty());
    }

    #[test]
    fn other_keys_and_messages_without_a_key_do_not_wait() {
        let mut queues = build_queues();
        assert_eq!(["b", "", ""].map(|key| push_job(&mut queues, key, 4)), ["start 4"; 3]);
    }

    #[test]
    fn a_nack_or_a_stop_nacks_the_waiting_jobs_and_their_redelivery_starts() {
        for (disposition, is_stopping) in [(Disposition::Nack, false), (Disposition::Ack, true)] {
            let mut queues = build_queues();
            assert_eq!(complete_job(&mut queues, disposition, is_stopping), "Nack [2, 3]");
            assert_eq!(push_job(&mut queues, "a", 2), "start 2");
        }
    }

    #[test]
    fn a_blocked_key_retains_its_waiting_and_later_jobs() {
        let mut queues = build_queues();
        assert_eq!(complete_job(&mut queues, Disposition::BlockKey, false), "BlockKey [2, 3]");
        assert_eq!(push_job(&mut queues, "a", 4), "BlockKey [4]");
        assert_eq!(push_job(&mut queues, "b", 5), "start 5");
    }
}
