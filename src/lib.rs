//! The endpoint for Google Cloud Pub/Sub push subscriptions.
//!
//! pushweir verifies each push's token, decodes it, hands the record to the sinks of its route, and acks
//! only once they have it. To add a sink of your own, implement [`sink::Sink`], add it to a
//! [`sink::Registry`] and pass that to [`cli::main`].

// Each module imports only modules of lower layers. `tests/receiver/layers.rs` lists them, and enforces it.
mod admission;
mod auth;
mod builtin_sinks;
pub mod cli;
pub mod config;
mod delivery;
mod encoding;
mod gcp;
mod ingress;
pub mod message;
mod net;
mod pipeline;
mod settings;
pub mod sink;
mod stdio;
mod telemetry;
mod transform;

pub use sink::shape;

// For this package's tests, benchmarks and fuzz targets. They can change in any release.
#[doc(hidden)]
pub mod app;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
#[doc(hidden)]
pub mod tools;
