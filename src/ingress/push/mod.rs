//! The push port: the server, the request formats, and outcomes as statuses.

mod body;
mod connection;
pub(crate) mod format;
mod handler;
mod response;
mod server;
mod settings;
pub(crate) mod tls;

pub(crate) use server::{Listening, listen};
pub(crate) use settings::{ServerSettings, TlsFiles};

const LIVE_PATH: &str = "/health/live";
const READY_PATH: &str = "/health/ready";
pub(crate) const HEALTH_PATHS: [&str; 2] = [LIVE_PATH, READY_PATH];

/// The most that the HTTP layer reads of a request's body before anyone asks for it: an HTTP/2 stream's
/// window, and about what actix-web buffers for HTTP/1.
const READ_AHEAD: usize = 256 << 10;
