//! One validated `[sinks.NAME]` table.

use std::sync::Arc;
use std::time::Duration;

use super::shape::Shape;
use super::{AnySink, Limits, QuarantineStore};
use crate::message::DeliveryKey;

#[derive(Clone)]
pub(crate) struct SinkSettings {
    pub(crate) kind: String,
    pub(crate) sink: Arc<dyn AnySink>,
    pub(crate) shape: Shape,
    pub(crate) limits: Limits,
    /// The shortest ack deadline of the routes that use it.
    pub(crate) deadline: Duration,
    /// How its quarantine is read back, if it can be.
    pub(crate) archive: Option<Arc<dyn QuarantineStore>>,
    /// Whether it was configured without a secret that it needs.
    pub(crate) lacks_secrets: bool,
    /// Changes when a key or a secret of the sink's own type does.
    pub(crate) fingerprint: DeliveryKey,
    /// In a replay, where a whole batch of bad records says nothing against the sink.
    pub(crate) expects_rejections: bool,
    pub(crate) has_own_timeout: bool,
}
