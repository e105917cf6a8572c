//! A message that has passed admission, and the memory that is reserved for it.

use std::sync::{Arc, OnceLock};

use opentelemetry::trace::SpanContext;
use tokio::time::Instant;

use super::ordering::OrderingGuard;
use crate::admission::Permit;
use crate::message::{DeliveryKey, Message};

/// A request's memory apart from its body: its head, its task and its tracking state.
pub(crate) const REQUEST_OVERHEAD: usize = 4 << 10;

/// The bytes to reserve for a body: it and its data are in memory together, and then its data and its record.
pub(crate) fn reservation_bytes(body: usize) -> usize {
    body.saturating_mul(2).saturating_add(REQUEST_OVERHEAD)
}

/// A message with its permit.
pub(crate) struct AdmittedMessage {
    /// Boxed, since it would enlarge each future that it passes through.
    pub(crate) message: Box<Message>,
    pub(super) resources: Arc<ResourceGuard>,
    pub(crate) arrival: Instant,
    pub(crate) span: Option<Arc<SpanContext>>,
    /// The key that the message had when it first came, if this is a replay.
    pub(crate) key: Option<DeliveryKey>,
}

impl AdmittedMessage {
    pub(crate) fn new(message: Box<Message>, permit: Permit, arrival: Instant) -> Self {
        Self {
            message,
            resources: Arc::new(ResourceGuard { permit, ordering_guard: OnceLock::new() }),
            arrival,
            span: None,
            key: None,
        }
    }
}

/// What a message holds until its last write ends.
pub(super) struct ResourceGuard {
    pub(super) permit: Permit,
    pub(super) ordering_guard: OnceLock<OrderingGuard>,
}
