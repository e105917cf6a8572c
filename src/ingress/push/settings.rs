//! The validated `[server]` section.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ServerSettings {
    pub(crate) listen: SocketAddr,
    pub(crate) max_body: usize,
    pub(crate) max_outstanding_bytes: usize,
    pub(crate) max_requests: usize,
    pub(crate) max_remembered_messages: usize,
    pub(crate) shutdown_delay: Duration,
    pub(crate) tls: Option<TlsFiles>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TlsFiles {
    /// The certificate chain, as PEM.
    pub(crate) cert: PathBuf,
    /// The private key, as PEM.
    pub(crate) key: PathBuf,
}
