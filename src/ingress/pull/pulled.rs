//! A message as Google's client gives it.

use google_cloud_pubsub::model;
use jiff::Timestamp;

use crate::message::Message;

pub(crate) struct Pulled {
    message: model::Message,
    attempt: Option<u32>,
}

impl Pulled {
    pub(super) fn new(message: model::Message, attempt: Option<i32>) -> Self {
        Self { message, attempt: attempt.and_then(|attempt| attempt.try_into().ok()) }
    }

    /// The same as a push of it would give, so that both have one delivery key.
    pub(crate) fn to_message(&self, subscription: &str) -> Message {
        let pulled = &self.message;
        Message {
            publish_time: pulled
                .publish_time
                .and_then(|time| Timestamp::new(time.seconds(), time.nanos()).ok()),
            subscription: Some(subscription.into()),
            ordering_key: self.ordering_key().map(Into::into),
            delivery_attempt: self.attempt,
            attributes: pulled.attributes.iter().map(|(key, value)| (key.clone(), value.clone())).collect(),
            ..Message::new(Some(pulled.message_id.clone()), pulled.data.clone())
        }
    }

    /// With the subscription and publish time that it had before it was dead-lettered, if it was. Filters and
    /// updates go by those.
    pub(crate) fn to_original(&self, subscription: &str) -> Message {
        let mut message = self.to_message(subscription);
        let source = |part: &str| self.message.attributes.get(&format!("CloudPubSubDeadLetterSource{part}"));
        if let (Some(project), Some(id)) = (source("SubscriptionProject"), source("Subscription")) {
            message.subscription = Some(format!("projects/{project}/subscriptions/{id}"));
            message.publish_time =
                source("TopicPublishTime").and_then(|time| time.parse().ok()).or(message.publish_time);
        }
        message
    }

    pub(super) fn id(&self) -> &str {
        &self.message.message_id
    }

    pub(super) fn ordering_key(&self) -> Option<&str> {
        Some(self.message.ordering_key.as_str()).filter(|key| !key.is_empty())
    }

    pub(super) fn size(&self) -> usize {
        self.message.data.len()
            + self.message.attributes.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
    }
}
