//! Delivers one admitted message before its deadline: ordering lock, schema lookup, duplicate check and dispatch.

use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};

use futures_util::FutureExt;
use tokio::time::{Instant, Sleep};

use super::dispatch::Dispatch;
use super::ordering::OrderingScope;
use super::{AdmittedMessage, Format, Pipeline, Route, run_with_timer};
use crate::delivery::tracker::{Ack, Arrival};
use crate::message::{DeliveryKey, Nack, Reason};

impl Pipeline {
    /// Returns within the route's request timeout, to which it sets `timer`. Dropping the future is a nack too.
    pub(crate) async fn deliver(
        &self,
        route: &Route,
        admitted: AdmittedMessage,
        mut timer: Pin<&mut Sleep>,
    ) -> Result<Ack, Nack> {
        let deadline = admitted.arrival + route.request_timeout();
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        let run = pin!(self.run_steps(route, admitted, deadline));
        // Unwinding releases the message's permit, ordering lock and write completions, as cancellation does.
        match run_with_timer(timer, pin!(AssertUnwindSafe(run).catch_unwind())).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => {
                // `Unusable`, so that a pull stream or a replay passes over this message and goes on. The panic's
                // own text can quote the payload.
                let detail =
                    "this is a bug in pushweir or in a custom sink, so the message is not quarantined";
                Err(Nack::new(Reason::Unusable, "decoding, transforming or encoding the message panicked")
                    .with_detail(detail))
            }
            None => {
                let detail = format!(
                    "timed out after {:.1?} with ack_deadline = {:?}; check for a slow or stalled sink. A write in \
                     progress continues, and the redelivery waits for it",
                    route.request_timeout(),
                    route.settings.ack_deadline
                );
                Err(Nack::new(Reason::Deadline, "the message was not stored before its deadline")
                    .with_detail(detail))
            }
        }
    }

    async fn run_steps(
        &self,
        route: &Route,
        admitted: AdmittedMessage,
        deadline: Instant,
    ) -> Result<Ack, Nack> {
        let AdmittedMessage { mut message, resources, key, span, .. } = admitted;
        if route.status.is_paused() {
            return Err(Nack::new(Reason::Paused, "the route is paused"));
        }
        resources.permit.assign(route.quota)?;
        if route.settings.topic.is_some() {
            message.topic.clone_from(&route.settings.topic);
        }
        if let Some(key) = &message.ordering_key {
            // Boxed, like other rare steps: the size of this future is copied for every request.
            let ordering_guard = Box::pin(self.ordering_locks.lock(OrderingScope {
                route: route.name(),
                origin: message.origin(),
                key,
            }))
            .await;
            resources.ordering_guard.get_or_init(|| ordering_guard);
        }
        if route.schema_resolver.is_some()
            && route.settings.format == Format::Unwrapped
            && !message.came_with_id
        {
            // The attributes that name its revision may have been left out, so any schema would be a guess.
            return Err(Nack::new(
                Reason::NoSchema,
                "the push has no metadata, so its schema revision is unknown",
            )
            .with_detail("update the subscription with --push-no-wrapper-write-metadata"));
        }
        let mut fetched_schema = None;
        if let Some(resolver) = &route.schema_resolver
            && let Some(name) =
                route.settings.transformer.find_unlisted_revision(&message, route.settings.max_age)
        {
            fetched_schema = Some(Box::pin(resolver.resolve(name, deadline)).await?);
        }
        let key = key.unwrap_or_else(|| DeliveryKey::new(route.name(), &message));
        let identity = if message.came_with_id { key } else { DeliveryKey::digest(&[&message.data]) };
        let now = Instant::now();
        let attempt = match self.tracker.begin_attempt(key, now, deadline) {
            Arrival::Duplicate(ack) => return Ok(ack),
            Arrival::Unacked(attempt) => attempt,
        };

        Dispatch {
            pipeline: self,
            route,
            key,
            identity,
            attempt,
            resources,
            deadline,
            span,
            fetched_schema,
            preview: None,
        }
        .run(message, now)
        .await
    }
}
