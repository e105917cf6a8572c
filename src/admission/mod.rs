//! Limits on memory and requests, with fair shares. No I/O, and no clock of its own.

mod budget;
mod limiter;

pub(crate) use budget::{QuotaKey, QuotaName, ResourceUsage, RouteQuota};
pub(crate) use limiter::{Permit, ResourceLimiter};
