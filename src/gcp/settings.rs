//! The validated `[pubsub]` section.

use reqwest::Url;

use super::Access;

#[derive(Debug, Clone)]
pub(crate) struct PubsubSettings {
    pub(crate) url: Option<Url>,
    pub(crate) project: Option<String>,
    /// The environment's.
    pub(crate) usual_project: Option<String>,
    pub(crate) project_number: Option<u64>,
    pub(crate) access: Access,
}
