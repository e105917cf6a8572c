//! The state that all routes share. A message passes through `submit` (or the push handler), `process`, `deliver` and
//! `dispatch`, in that order.

mod admitted;
mod deliver;
mod dispatch;
mod ordering;
mod paths;
mod pattern;
mod process;
mod route;
mod router;
mod schema_cache;
mod schema_resolver;
mod settings;
mod snapshot;
pub(crate) mod status;
mod submit;
#[cfg(test)]
mod tests;
mod timer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;

use crate::admission::{ResourceLimiter, ResourceUsage};
use crate::delivery::tracker::DeliveryTracker;
use crate::pipeline::status::RecentEvents;
use crate::telemetry::Telemetry;
use admitted::ResourceGuard;
pub(crate) use admitted::{AdmittedMessage, REQUEST_OVERHEAD, reservation_bytes};
use ordering::OrderingLocks;
pub(crate) use paths::{ByPath, normal_path};
pub(crate) use pattern::{Pattern, Patterns, glob};
pub(crate) use route::Route;
pub(crate) use router::{Endpoint, Router};
pub(crate) use schema_cache::{FetchError, SchemaCache};
pub(crate) use schema_resolver::SchemaResolver;
pub(crate) use settings::{Apply, FlowControl, Format, PipelineSettings, PullSettings, RouteSettings};
pub(crate) use snapshot::{ConfigSnapshot, OpenSinkError};
pub(crate) use timer::run_with_timer;

/// What all routes share. It outlives a reload.
pub(crate) struct Pipeline {
    pub(crate) limiter: Arc<ResourceLimiter>,
    pub(crate) recent: RecentEvents,
    pub(crate) telemetry: Telemetry,
    snapshot: ArcSwap<ConfigSnapshot>,
    is_ready: AtomicBool,
    max_bytes: usize,
    tracker: DeliveryTracker,
    ordering_locks: Arc<OrderingLocks>,
}

impl Pipeline {
    pub(crate) fn new(
        limiter: Arc<ResourceLimiter>,
        max_remembered: usize,
        recent: RecentEvents,
        telemetry: Telemetry,
        snapshot: ConfigSnapshot,
    ) -> Self {
        Self {
            telemetry,
            snapshot: ArcSwap::from_pointee(snapshot),
            is_ready: true.into(),
            recent,
            max_bytes: limiter.max_bytes(),
            limiter,
            tracker: DeliveryTracker::new(max_remembered),
            ordering_locks: Arc::default(),
        }
    }

    pub(crate) fn snapshot(&self) -> Arc<ConfigSnapshot> {
        self.snapshot.load_full()
    }

    /// Requests that have begun keep the snapshot that they arrived under.
    pub(crate) fn set_snapshot(&self, snapshot: ConfigSnapshot) {
        self.snapshot.store(Arc::new(snapshot));
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// Fails the readiness probe from now on.
    pub(crate) fn fail_readiness(&self) {
        self.is_ready.store(false, Ordering::Relaxed);
    }

    /// The requests and bytes that count against `route`.
    pub(crate) fn route_usage(&self, route: &Route) -> ResourceUsage {
        self.limiter.usage(route.quota.route)
    }
}
