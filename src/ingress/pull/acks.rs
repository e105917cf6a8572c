//! The acks of one stream, and Pub/Sub's confirmation of those on an exactly-once subscription.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use google_cloud_pubsub::error::AckError;
use google_cloud_pubsub::subscriber::handler::Handler;
use tokio::time::timeout;

use crate::message::ResourceName;

/// How long an ending stream waits for confirmations. The client alone would retry for ten minutes.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct AckCounts {
    /// Confirmed on an exactly-once subscription. On any other, sent: Pub/Sub confirms none there.
    pub(crate) acked_count: u64,
    /// Pub/Sub may deliver these messages again.
    pub(crate) unconfirmed_count: u64,
}

impl std::ops::AddAssign for AckCounts {
    fn add_assign(&mut self, other: Self) {
        self.acked_count += other.acked_count;
        self.unconfirmed_count += other.unconfirmed_count;
    }
}

/// At shutdown the client turns each exactly-once ack that it has not yet sent into a nack. A pending
/// `confirmed_ack` delays that shutdown, and a plain `ack` does not.
pub(super) struct AckTracker<'a> {
    subscription: &'a ResourceName,
    pending: FuturesUnordered<BoxFuture<'static, Result<(), AckError>>>,
    counts: AckCounts,
}

impl<'a> AckTracker<'a> {
    pub(super) fn new(subscription: &'a ResourceName) -> Self {
        Self { subscription, pending: FuturesUnordered::new(), counts: AckCounts::default() }
    }

    /// An exactly-once ack is sent when [`Self::wait_for_confirmation`] is next polled.
    pub(super) fn send_ack(&mut self, handler: Handler) {
        match handler {
            Handler::ExactlyOnce(handler) => self.pending.push(Box::pin(handler.confirmed_ack())),
            handler => {
                handler.ack();
                self.counts.acked_count += 1;
            }
        }
    }

    pub(super) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// Counts the result of one pending ack, or returns `None` if none is pending. It is cancel safe.
    pub(super) async fn wait_for_confirmation(&mut self) -> Option<()> {
        match self.pending.next().await? {
            Ok(()) => self.counts.acked_count += 1,
            Err(error) => self.record_unconfirmed(&error),
        }
        Some(())
    }

    pub(super) async fn finish(mut self) -> AckCounts {
        let confirm_all = async { while self.wait_for_confirmation().await.is_some() {} };
        if timeout(CONFIRMATION_TIMEOUT, confirm_all).await.is_err() {
            let reason = format!("timed out after {CONFIRMATION_TIMEOUT:?}");
            (0..self.pending.len()).for_each(|_| self.record_unconfirmed(&reason));
        }
        self.counts
    }

    fn record_unconfirmed(&mut self, reason: &dyn std::fmt::Display) {
        self.counts.unconfirmed_count += 1;
        let total = self.counts.unconfirmed_count;
        // One failed request fails up to 1,000 acks.
        if total.is_power_of_two() {
            let subscription = self.subscription;
            tracing::warn!(
                event = "ack_unconfirmed",
                total,
                "Pub/Sub did not confirm an ack on {subscription}, and may deliver the message again: {reason}"
            );
        }
    }
}
