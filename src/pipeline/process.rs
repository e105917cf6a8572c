//! Records the metrics, the trace and the log of each message's delivery.

use std::pin::Pin;

use opentelemetry::trace::TraceContextExt;
use tokio::time::{Instant, Sleep};

use super::status::MessageOutcome;
use super::{AdmittedMessage, Pipeline, Route};
use crate::delivery::tracker::Ack;
use crate::message::Nack;
use crate::telemetry;

impl Pipeline {
    /// `authorization` says whether the sender may use `route`. `request_parent` is the request's `traceparent`.
    pub(crate) async fn process(
        &self,
        route: &Route,
        mut admitted: AdmittedMessage,
        authorization: Result<(), Nack>,
        request_parent: Option<Box<str>>,
        timer: Pin<&mut Sleep>,
    ) -> Result<Ack, Nack> {
        let message = &admitted.message;
        let received = message.receive_time;
        let arrival = admitted.arrival;
        let is_redelivery = message.delivery_attempt.is_some_and(|attempt| attempt > 1);
        if let Some(published) = message.publish_time {
            route.instruments.record_age(received.duration_since(published));
        }
        let trace = self
            .telemetry
            .tracer
            .as_ref()
            .map(|tracer| Box::new(tracer.message(route.name(), message, request_parent.as_deref())));
        admitted.span = trace.as_ref().map(|trace| trace.span().span_context().clone().into());

        let result = match authorization {
            Ok(()) => self.deliver(route, admitted, timer).await,
            Err(nack) => Err(nack),
        };

        // What is logged from here on carries the trace.
        let _current = trace.as_deref().map(|trace| trace.clone().attach());
        let now = Instant::now();
        let outcome = result.as_ref().map(Ack::kind);
        let latency = now - arrival;
        match outcome {
            Ok(_) => route.instruments.record_ack(latency),
            Err(nack) => self.record_nack(Some(route.name()), nack),
        }
        route.status.record(&MessageOutcome { outcome, received, is_redelivery, latency }, now);
        if let Some(trace) = &trace {
            telemetry::end_message_span(trace, outcome);
        }
        result
    }

    /// A request that was meant for this route was refused before it became a message.
    pub(crate) fn record_early_nack(&self, route: &Route, nack: &Nack, arrival: Instant) {
        let now = Instant::now();
        let received = jiff::Timestamp::now() - arrival.elapsed();
        self.record_nack(Some(route.name()), nack);
        route.status.record(
            &MessageOutcome { outcome: Err(nack), received, is_redelivery: false, latency: now - arrival },
            now,
        );
    }

    pub(crate) fn record_nack(&self, route: Option<&str>, nack: &Nack) {
        self.recent.record_nack(route, nack);
        telemetry::log_nack(route, nack);
    }
}
