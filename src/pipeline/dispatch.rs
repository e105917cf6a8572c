//! Transforms one message and writes it to its sinks, or to the quarantine.

use std::sync::Arc;

use futures_util::future::join;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::status::RecordPreview;
use super::{Pipeline, REQUEST_OVERHEAD, ResourceGuard, Route};
use crate::delivery::tracker::{Ack, DeliveryAttempt, Destination, Settled, SinkRejection};
use crate::delivery::{NotifyOnDrop, SinkHandle, WriteRequest};
use crate::message::{
    Acked, Cause, DeliveryKey, Dropped, Fault, Message, Nack, Payload, Reason, Record, Stage,
};
use crate::sink::Item;
use crate::transform::TransformResult;
use crate::transform::codec::Schema;

/// Most routes have one or two sinks.
type PerSink<T> = SmallVec<T, 2>;

pub(super) struct Dispatch<'a> {
    pub(super) pipeline: &'a Pipeline,
    pub(super) route: &'a Route,
    pub(super) key: DeliveryKey,
    /// See [`WriteRequest::identity`].
    pub(super) identity: DeliveryKey,
    pub(super) attempt: DeliveryAttempt<'a>,
    pub(super) resources: Arc<ResourceGuard>,
    pub(super) deadline: Instant,
    pub(super) span: Option<Arc<SpanContext>>,
    /// The message's schema revision, if the route does not list it.
    pub(super) fetched_schema: Option<Arc<dyn Schema>>,
    /// For the console's tail, if that is on.
    pub(super) preview: Option<Box<RecordPreview>>,
}

/// The writes that a message waits for.
struct QueuedWrites<'a> {
    notifiers: PerSink<NotifyOnDrop<'a>>,
    /// Every destination that must store the message, including those that an earlier delivery wrote to.
    destinations: PerSink<Destination>,
}

/// Why a message did not get to all of its sinks.
enum DispatchError {
    Nack(Nack),
    Dropped(Dropped),
    Unusable(Unusable),
}

struct Unusable {
    stage: Stage,
    cause: Cause,
    /// The sinks that lack the message, if others have it.
    sinks: Vec<String>,
}

impl From<Nack> for DispatchError {
    fn from(nack: Nack) -> Self {
        Self::Nack(nack)
    }
}

impl DispatchError {
    fn unusable(stage: Stage, cause: Cause) -> Self {
        Self::Unusable(Unusable { stage, cause, sinks: Vec::new() })
    }
}

impl<'a> Dispatch<'a> {
    pub(super) async fn run(mut self, message: Box<Message>, now: Instant) -> Result<Ack, Nack> {
        let queued = self.enqueue_all(&message, now);
        // Only a quarantine needs the original bytes once the records are made.
        let original = self.route.quarantine.as_deref().map(|quarantine| (quarantine, message));
        let unusable = match queued {
            Err(DispatchError::Nack(nack)) => return Err(nack),
            Err(DispatchError::Unusable(unusable)) => unusable,
            Err(DispatchError::Dropped(dropped)) => {
                if dropped == Dropped::Filtered {
                    self.count_usable();
                }
                return Ok(self.attempt.ack_dropped(dropped));
            }
            Ok(QueuedWrites { notifiers, destinations }) => match self
                .wait_for_writes(notifiers, &destinations)
                .await
            {
                Settled::Stored(token) => {
                    self.count_usable();
                    self.preview.into_iter().for_each(|preview| self.pipeline.recent.record_stored(*preview));
                    return Ok(self.attempt.ack(token, Acked::Stored, self.route.settings.dedup_window));
                }
                Settled::Failed(nack) => return Err(nack),
                Settled::Rejected(rejections) => self.describe_rejections(&rejections),
            },
        };
        if let Some(fail_after) = self.route.settings.fail_after
            && self.route.status.count_unusable() >= fail_after
        {
            let mut nack = Nack::from(unusable);
            let limit = format!(
                "fail_after = {fail_after} reached: unusable messages are nacked, not quarantined, until a usable one arrives"
            );
            nack.detail = Some(nack.detail.into_iter().chain([limit]).collect::<Vec<_>>().join("; "));
            return Err(nack);
        }
        match original {
            Some((quarantine, message)) => {
                Box::pin(self.quarantine_message(quarantine, *message, unusable)).await
            }
            None => Err(unusable.into()),
        }
    }

    fn count_usable(&self) {
        if self.route.settings.fail_after.is_some() {
            self.route.status.count_usable();
        }
    }

    /// Queues the message for the sinks that lack it: for all that can encode it, or for none.
    fn enqueue_all(&mut self, message: &Message, now: Instant) -> Result<QueuedWrites<'a>, DispatchError> {
        let route = self.route;
        let settings = &route.settings;
        let schema = self.fetched_schema.take();
        let ready =
            match settings.transformer.prepare(message, schema.as_deref(), &settings.sinks, settings.max_age)
            {
                Ok(TransformResult::Ready(ready)) => ready,
                Ok(TransformResult::Dropped(dropped)) => return Err(DispatchError::Dropped(dropped)),
                Err((stage, cause)) => return Err(DispatchError::unusable(stage, cause)),
            };
        let selected = route.sinks.iter().map(|sink| &**sink).filter(|sink| ready.is_for(sink.name()));
        let destinations = selected.clone().map(|sink| sink.destination).collect();
        let sinks: PerSink<&SinkHandle> =
            selected.filter(|sink| self.attempt.needs_write(sink.destination)).collect();
        for sink in &sinks {
            let wait = sink.admit(now, self.deadline)?;
            if route.should_nack_early(message, wait, now) {
                let detail = format!(
                    "sink \"{}\" has a queue of {wait:.1?}; nacking early so that Pub/Sub sends less",
                    sink.name()
                );
                return Err(Nack::new(Reason::Overloaded, "a sink is behind").with_detail(detail).into());
            }
        }

        let record = ready.record(route.name(), self.key);
        self.preview = self.pipeline.recent.build_preview(&record);
        let retained_bytes =
            if route.quarantine.is_some() { message.data.len() + message.metadata_size() } else { 0 };
        let mut bytes = REQUEST_OVERHEAD + retained_bytes;
        let mut items = PerSink::new();
        let mut rejections = Vec::new();
        for sink in sinks {
            match sink.encode(&record) {
                Ok(item) => {
                    bytes += item.size();
                    items.push((sink, item));
                }
                Err(cause) => rejections.push(SinkRejection { destination: sink.destination, cause }),
            }
            if bytes > self.pipeline.max_bytes {
                let cause = Cause::new("its records are larger than server.max_outstanding_bytes");
                return Err(DispatchError::unusable(Stage::Sink, cause));
            }
        }
        // It will be nacked, so writing it to the other sinks would only make duplicates.
        if !rejections.is_empty() && route.quarantine.is_none() {
            return Err(DispatchError::Unusable(self.describe_rejections(&rejections)));
        }
        self.resources.permit.resize(bytes)?;
        rejections
            .into_iter()
            .for_each(|SinkRejection { destination, cause }| self.attempt.reject(destination, cause));
        let notifiers =
            items.into_iter().filter_map(|(sink, item)| self.enqueue(sink, sink.destination, item, now));
        Ok(QueuedWrites { notifiers: notifiers.collect(), destinations })
    }

    fn enqueue(
        &self,
        sink: &'a SinkHandle,
        destination: Destination,
        item: Item,
        now: Instant,
    ) -> Option<NotifyOnDrop<'a>> {
        let completion = self.attempt.claim(destination)?;
        let resources = Arc::clone(&self.resources) as _;
        sink.enqueue(
            WriteRequest { item, completion, resources, identity: self.identity, span: self.span.clone() },
            now,
        )
    }

    async fn wait_for_writes(
        &self,
        notifiers: PerSink<NotifyOnDrop<'_>>,
        destinations: &[Destination],
    ) -> Settled {
        let notify = async move {
            if !notifiers.is_empty() {
                // HTTP/2 reads requests in one iteration of the event loop, and their handlers run in the next.
                tokio::task::yield_now().await;
                tokio::task::yield_now().await;
            }
            drop(notifiers);
        };
        // The waker is registered before the worker is notified. Otherwise the sink's thread could write the whole
        // batch first, and this response would be sent ahead of the others, in a socket write of its own.
        join(self.attempt.wait_until_settled(destinations), notify).await.0
    }

    fn describe_rejections(&self, rejections: &[SinkRejection]) -> Unusable {
        let name = |destination| {
            self.route.sinks.iter().find(|sink| sink.destination == destination).map(|sink| sink.name())
        };
        let sinks: Vec<String> =
            rejections.iter().filter_map(|rejection| name(rejection.destination)).map(Into::into).collect();
        let each = sinks.iter().zip(rejections);
        let summaries =
            each.map(|(sink, SinkRejection { cause, .. })| format!("sink \"{sink}\" rejected it: {cause}"));
        let details = rejections.iter().filter_map(|rejection| rejection.cause.detail());
        let cause = Cause::new(summaries.collect::<Vec<_>>().join("; "))
            .with_detail(details.collect::<Vec<_>>().join("; "));
        Unusable { stage: Stage::Sink, cause, sinks }
    }

    async fn quarantine_message(
        self,
        sink: &'a SinkHandle,
        message: Message,
        unusable: Unusable,
    ) -> Result<Ack, Nack> {
        let build_nack = |cause: &Cause| {
            let detail = format!("quarantine \"{}\" rejected it too: {cause}", sink.name());
            Nack::new(Reason::SinkBlocked, "the message is unusable, and could not be quarantined")
                .with_detail(detail)
        };
        let mut notifiers = PerSink::new();
        if self.attempt.needs_write(sink.quarantine) {
            let now = Instant::now();
            sink.admit(now, self.deadline)?;
            let mut fault = Fault {
                route: self.route.name().into(),
                stage: unusable.stage,
                reason: unusable.cause.in_full(),
                summary: unusable.cause.summary().into(),
                sinks: unusable.sinks,
                delivery_key: self.key.to_string(),
                encrypted: false,
            };
            let keyring = self.route.settings.transformer.keyring();
            let sealed = keyring
                .map(|keyring| keyring.seal_record(&message, &mut fault))
                .transpose()
                .map_err(|cause| build_nack(&cause))?;
            let token = sealed.as_ref().and_then(|sealed| str::from_utf8(&sealed.data).ok());
            let payload = token.map_or(Payload::Bytes(&message.data), Payload::Text);
            let record =
                Record::new(self.route.name(), self.key, sealed.as_ref().unwrap_or(&message), payload);
            let item =
                sink.encode(&Record { fault: Some(&fault), ..record }).map_err(|cause| build_nack(&cause))?;
            self.resources.permit.resize(REQUEST_OVERHEAD + item.size())?;
            notifiers.extend(self.enqueue(sink, sink.quarantine, item, now));
        }
        let Message { id, .. } = { message };
        match self.wait_for_writes(notifiers, &[sink.quarantine]).await {
            Settled::Stored(token) => {
                self.pipeline.recent.record_quarantined(
                    self.route.name(),
                    &id,
                    unusable.stage,
                    unusable.cause.summary(),
                );
                let _current = self.span.as_deref().map(|span| {
                    opentelemetry::Context::new().with_remote_span_context(span.clone()).attach()
                });
                crate::telemetry::log_quarantined(self.route.name(), sink.name(), &id, &unusable.cause);
                // Not remembered as a duplicate: after a fix, a seek must bring it through.
                Ok(self.attempt.ack(token, Acked::Quarantined, std::time::Duration::ZERO))
            }
            Settled::Failed(nack) => Err(nack),
            Settled::Rejected(rejections) => Err(build_nack(&rejections[0].cause)),
        }
    }
}

impl From<Unusable> for Nack {
    fn from(unusable: Unusable) -> Self {
        match unusable.stage {
            // Sinks' names are part of the configuration, which an answer does not tell.
            Stage::Sink => Nack::new(Reason::Unusable, "a sink permanently rejected this message")
                .with_detail(unusable.cause.summary()),
            _ => Nack::new(Reason::Unusable, unusable.cause.summary().to_owned()),
        }
    }
}
