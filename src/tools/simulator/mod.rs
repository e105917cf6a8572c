//! A local stand-in for Pub/Sub's side of a push: a token issuer, and a model of the delivery loop.
//!
//! It knows a receiver only by its statuses, so it can drive any endpoint.

mod backoff;
mod endpoint;
mod issuer;
mod report;
mod subscription;

pub use backoff::Backoff;
pub use endpoint::{Credentials, EndpointError, HttpEndpoint, Transport, Wrapping};
pub use issuer::{Issuer, IssuerError};
pub use report::{Latency, Report};
pub use subscription::{Answer, Event, Subscription};
