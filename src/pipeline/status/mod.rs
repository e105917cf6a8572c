//! What the routes have been doing: the facts behind the metrics, the console and the log's changes of state.

mod recent;
mod route;
mod window;

pub(crate) use recent::{RecentEvents, RecordPreview};
pub(crate) use route::{Failure, MessageOutcome, RouteSnapshot, RouteState, RouteStatus};
