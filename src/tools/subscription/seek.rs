//! Whether the target of a seek is within the retention period.

use std::time::Duration;

use google_cloud_pubsub::model::Subscription;
use jiff::Timestamp;

use super::{DAY, format_duration, time};

#[derive(Debug, thiserror::Error)]
pub(crate) enum SeekError {
    #[error(
        "{subscription} keeps messages for {}, so nothing from before {earliest:.0} can be replayed; seek to that \
         time or later",
        format_duration(*retention)
    )]
    BeyondRetention { subscription: String, retention: Duration, earliest: Timestamp },
    #[error(
        "neither {subscription} nor its topic keeps acked messages, so there is nothing to replay. From now on it \
         can: gcloud pubsub subscriptions update {subscription} --retain-acked-messages"
    )]
    NotRetained { subscription: String },
}

/// Pub/Sub takes a seek to any time, and replays only what it still has. An error says how far that goes.
pub(crate) fn check_seek(
    subscription: &Subscription,
    target: Timestamp,
    now: Timestamp,
) -> Result<(), SeekError> {
    let own = subscription
        .retain_acked_messages
        .then(|| subscription.message_retention_duration.map_or(DAY * 7, time));
    let retention = own.max(subscription.topic_message_retention_duration.map(time));
    let age = Duration::try_from(now.duration_since(target)).unwrap_or_default();
    // A target of "now" was read a moment before `now`.
    if age <= retention.unwrap_or(Duration::from_secs(30)) {
        return Ok(());
    }
    let subscription = subscription.name.clone();
    Err(match retention {
        Some(retention) => SeekError::BeyondRetention {
            subscription,
            retention,
            earliest: now - retention + Duration::from_mins(1),
        },
        None => SeekError::NotRetained { subscription },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::subscription::duration;

    #[test]
    fn a_seek_reaches_as_far_as_the_subscription_or_its_topic_keeps_acked_messages() {
        let now = Timestamp::now();
        let reaches =
            |subscription: &Subscription, days| check_seek(subscription, now - DAY * days, now).is_ok();
        let plain = Subscription::new().set_message_retention_duration(duration(DAY * 3));
        assert_eq!([0, 1].map(|days| reaches(&plain, days)), [true, false]);
        let retaining = plain.set_retain_acked_messages(true);
        assert_eq!([3, 4].map(|days| reaches(&retaining, days)), [true, false]);
        let on_a_long_topic = retaining.set_topic_message_retention_duration(duration(DAY * 10));
        assert_eq!([10, 11].map(|days| reaches(&on_a_long_topic, days)), [true, false]);
    }
}
