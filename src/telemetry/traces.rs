//! A span for each message, and one for each write.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Link, SpanContext, SpanKind, Status, TraceContextExt, Tracer as _};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;

use super::{messaging_labels, sink_label};
use crate::message::{Acked, Message, Nack};

#[derive(Clone)]
pub(crate) struct Tracer(SdkTracer);

impl Tracer {
    pub(super) fn new(tracer: SdkTracer) -> Self {
        Self(tracer)
    }

    /// Continues the publisher's trace. The request's own trace is Google's front end's, and is only linked.
    pub(crate) fn message(&self, route: &str, message: &Message, request_parent: Option<&str>) -> Context {
        let publisher = publisher(message);
        let request = extract(request_parent, None).span().span_context().clone();
        let mut attributes = messaging_labels(route);
        attributes.extend([
            KeyValue::new("messaging.operation.type", "process"),
            KeyValue::new("messaging.message.id", truncate_text(&message.id)),
        ]);
        let names = [
            ("messaging.destination.name", &message.topic),
            ("messaging.destination.subscription.name", &message.subscription),
        ];
        attributes.extend(
            names
                .into_iter()
                .filter_map(|(key, name)| Some(KeyValue::new(key, truncate_text(name.as_ref()?)))),
        );
        let attempt =
            |attempt| KeyValue::new("messaging.gcp_pubsub.message.delivery_attempt", i64::from(attempt));
        attributes.extend(message.delivery_attempt.map(attempt));
        let span = self
            .0
            .span_builder(format!("process {route}"))
            .with_kind(SpanKind::Consumer)
            .with_start_time(
                std::time::SystemTime::try_from(message.receive_time).unwrap_or(std::time::UNIX_EPOCH),
            )
            .with_attributes(attributes)
            .with_links(request.is_valid().then(|| Link::with_context(request)).into_iter().collect());
        publisher.with_span(span.start_with_context(&self.0, &publisher))
    }

    /// Links the messages' spans. A write of one message is also its child, so that its trace goes on.
    pub(crate) fn write<'a>(
        &self,
        sink: &str,
        count: usize,
        messages: impl Iterator<Item = &'a SpanContext>,
    ) -> Option<Context> {
        let messages: Vec<_> = messages.filter(|span| span.is_sampled() || count == 1).collect();
        let parent = match messages[..] {
            [] => return None,
            [only] if count == 1 => Context::new().with_remote_span_context(only.clone()),
            _ => Context::new(),
        };
        let span = self
            .0
            .span_builder(format!("write {sink}"))
            .with_kind(SpanKind::Client)
            .with_attributes([sink_label(sink), KeyValue::new("messaging.batch.message_count", count as i64)])
            .with_links(messages.into_iter().cloned().map(Link::with_context).collect());
        Some(parent.with_span(span.start_with_context(&self.0, &parent)))
    }
}

pub(crate) fn end_message_span(context: &Context, outcome: Result<Acked, &Nack>) {
    let span = context.span();
    span.set_attribute(KeyValue::new("outcome", outcome.map_or("refused", Acked::name)));
    if let Err(nack) = outcome {
        span.set_attribute(KeyValue::new("error.type", nack.reason.code()));
        span.set_status(Status::error(nack.explanation()));
    }
    span.end();
}

/// The W3C headers that pass the current write's trace on to a destination. None while tracing is off.
pub fn trace_headers() -> HashMap<String, String> {
    let mut headers = HashMap::new();
    Context::map_current(|context| TraceContextPropagator::new().inject_context(context, &mut headers));
    headers.retain(|_, value| !value.is_empty());
    headers
}

fn publisher(message: &Message) -> Context {
    let attribute = |name: &str| message.attributes.get(name).map(String::as_str);
    attribute("googclient_traceparent")
        .map_or_else(Context::new, |parent| extract(Some(parent), attribute("googclient_tracestate")))
}

/// The span in which the message was published, if its client said.
pub(crate) fn publisher_span(message: &Message) -> Option<SpanContext> {
    Some(publisher(message).span().span_context().clone()).filter(SpanContext::is_valid)
}

fn extract(parent: Option<&str>, state: Option<&str>) -> Context {
    let headers = [("traceparent", parent), ("tracestate", state)];
    let headers: HashMap<String, String> =
        headers.into_iter().filter_map(|(name, value)| Some((name.into(), truncate_text(value?)))).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// A span waits in the exporter's queue, outside the memory budget.
fn truncate_text(text: &str) -> String {
    text[..text.floor_char_boundary(512)].into()
}
