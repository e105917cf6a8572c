//! The messages of one stream that are not yet acked or nacked.

use std::collections::HashSet;

use google_cloud_pubsub::subscriber::handler::Handler;

use super::Disposition;
use super::acks::{AckCounts, AckTracker};
use super::ordering::{Job, KeyQueues, Next};
use crate::message::ResourceName;
use crate::pipeline::FlowControl;

pub(super) struct OutstandingMessages<'a> {
    pub(super) acks: AckTracker<'a>,
    message_count: usize,
    byte_count: usize,
    queues: KeyQueues<Handler>,
    retained: Vec<Handler>,
    retained_ids: HashSet<String>,
}

impl<'a> OutstandingMessages<'a> {
    pub(super) fn new(subscription: &'a ResourceName) -> Self {
        Self {
            acks: AckTracker::new(subscription),
            message_count: 0,
            byte_count: 0,
            queues: KeyQueues::new(),
            retained: Vec::new(),
            retained_ids: HashSet::new(),
        }
    }

    pub(super) fn has_capacity(&self, flow: &FlowControl) -> bool {
        self.message_count + self.acks.pending_count() < flow.max_messages && self.byte_count < flow.max_bytes
    }

    pub(super) fn is_retained(&self, message_id: &str) -> bool {
        self.retained_ids.contains(message_id)
    }

    pub(super) fn retain_redelivery(&mut self, handler: Handler) {
        self.retained.push(handler);
    }

    /// Returns the job if it may start now.
    pub(super) fn add(&mut self, job: Job<Handler>) -> Option<Job<Handler>> {
        self.message_count += 1;
        self.byte_count += job.pulled.size();
        let next = self.queues.push(job);
        self.apply(next)
    }

    /// Returns the next job of the same ordering key, if that may start.
    pub(super) fn settle(
        &mut self,
        job: Job<Handler>,
        disposition: Disposition,
        is_stopping: bool,
    ) -> Option<Job<Handler>> {
        let next = self.queues.complete(&job.pulled, disposition, is_stopping);
        self.release(job, disposition);
        self.apply(next)
    }

    /// Waits for the pending confirmations, and then nacks the retained messages.
    pub(super) async fn finish(self) -> AckCounts {
        let counts = self.acks.finish().await;
        self.retained.into_iter().for_each(Handler::nack);
        counts
    }

    fn apply(&mut self, next: Next<Handler>) -> Option<Job<Handler>> {
        match next {
            Next::Start(job) => return Some(job),
            Next::Wait => {}
            Next::Release { jobs, disposition } => {
                jobs.into_iter().for_each(|job| self.release(job, disposition))
            }
        }
        None
    }

    fn release(&mut self, Job { pulled, handler }: Job<Handler>, disposition: Disposition) {
        self.message_count -= 1;
        self.byte_count -= pulled.size();
        match disposition {
            Disposition::Ack => self.acks.send_ack(handler),
            Disposition::Nack => handler.nack(),
            Disposition::Retain | Disposition::BlockKey => {
                self.retained_ids.insert(pulled.id().into());
                self.retained.push(handler);
            }
        }
    }
}
