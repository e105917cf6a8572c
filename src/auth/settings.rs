//! The validated `[auth]` section.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Mode {
    /// Verify the token that Pub/Sub sends.
    #[default]
    Oidc,
    /// Verify Identity-Aware Proxy's assertion.
    Iap,
    /// Check the claims of a token whose signature Cloud Run has verified and removed.
    CloudRunIam,
    /// Let anyone push. For the emulator.
    None,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct AuthSettings {
    pub(crate) mode: Mode,
    /// In lower case.
    pub(crate) header: String,
    pub(crate) keys: KeySource,
    pub(crate) keys_max_stale: Duration,
    /// If not, no keys are fetched.
    pub(crate) takes_pushes: bool,
    /// Where `cloud-run-iam` confirms that this is Cloud Run.
    pub(crate) metadata_host: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum KeySource {
    Url(Url),
    File(PathBuf),
}
