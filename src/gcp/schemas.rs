//! Reads Pub/Sub's schema service.
//!
//! It calls the REST API itself: Google's client has no bound on a reply, and sends `view` as a number, which
//! Google's emulator never answers.

use std::time::Duration;

use google_cloud_auth::credentials::{CacheableResource, Credentials};
use parking_lot::Mutex;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Access;
use crate::message::ResourceName;
use crate::net;

/// For a token and the reply together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Pub/Sub limits a definition to 300 KB, which JSON escapes make longer.
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_QUOTED_BYTES: usize = 300;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum SchemaError {
    #[error(
        "the account needs the permission {permission}, as in roles/pubsub.viewer. Pub/Sub answered: {reply}"
    )]
    PermissionDenied { permission: &'static str, reply: String },
    #[error(
        "no credentials that Pub/Sub accepts; check pubsub.credentials_file or the Application Default Credentials, \
         whose account needs {permission}: {cause}"
    )]
    Unauthenticated { permission: &'static str, cause: String },
    #[error("Pub/Sub answered HTTP {status}: {reply}")]
    Status { status: StatusCode, reply: String },
    #[error("Pub/Sub is unreachable: {0}")]
    Unreachable(String),
    #[error("Pub/Sub did not answer within {}", crate::settings::Span(REQUEST_TIMEOUT))]
    Timeout,
    #[error("the reply is not the requested resource; check pubsub.endpoint: {0}")]
    InvalidReply(String),
}

/// One revision of a schema.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SchemaRevision {
    /// "AVRO" or "PROTOCOL_BUFFER".
    #[serde(rename = "type")]
    pub(crate) schema_type: String,
    pub(crate) definition: String,
    pub(crate) revision_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Topic {
    schema_settings: Option<SchemaSettings>,
}

#[derive(Deserialize)]
struct SchemaSettings {
    schema: String,
}

pub(crate) struct SchemaClient {
    access: Access,
    credentials: Mutex<Credentials>,
}

impl SchemaClient {
    /// Nothing is read or connected until the first request.
    pub(crate) fn new(access: &Access) -> Self {
        Self { access: access.clone(), credentials: access.credentials().into() }
    }

    /// The latest revision if `revision_id` is `None`.
    pub(crate) async fn get_revision(
        &self,
        project: &str,
        schema_id: &str,
        revision_id: Option<&str>,
    ) -> Result<SchemaRevision, SchemaError> {
        let id =
            revision_id.map_or_else(|| schema_id.into(), |revision_id| format!("{schema_id}@{revision_id}"));
        let mut url = self.build_url(project, "schemas", &id);
        url.set_query(Some("view=FULL"));
        let revision: SchemaRevision = self.get_resource(url, "pubsub.schemas.get").await?;
        if revision_id.is_some_and(|expected| expected != revision.revision_id) {
            return Err(SchemaError::InvalidReply("it has another revisionId".into()));
        }
        Ok(revision)
    }

    /// The full name of the topic's schema, if it has one.
    pub(crate) async fn get_topic_schema(&self, topic: &ResourceName) -> Result<Option<String>, SchemaError> {
        let url = self.build_url(topic.project(), "topics", topic.id());
        let topic: Topic = self.get_resource(url, "pubsub.topics.get").await?;
        Ok(topic.schema_settings.map(|settings| settings.schema))
    }

    /// Each argument is percent-encoded as one path segment.
    fn build_url(&self, project: &str, collection: &str, id: &str) -> Url {
        let mut url = self.access.url().clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(["v1", "projects", project, collection, id]);
        }
        url
    }

    async fn get_resource<T: DeserializeOwned>(
        &self,
        url: Url,
        permission: &'static str,
    ) -> Result<T, SchemaError> {
        let body = tokio::time::timeout(REQUEST_TIMEOUT, self.get_body(url, permission))
            .await
            .map_err(|_| SchemaError::Timeout)??;
        if body.len() > MAX_REPLY_BYTES {
            return Err(SchemaError::InvalidReply(format!("it is longer than {MAX_REPLY_BYTES} bytes")));
        }
        serde_json::from_slice(&body).map_err(|error| SchemaError::InvalidReply(error.to_string()))
    }

    async fn get_body(&self, url: Url, permission: &'static str) -> Result<Vec<u8>, SchemaError> {
        let unreachable = |error| SchemaError::Unreachable(net::describe(error));
        let mut request = net::client(&url, Vec::new()).build().map_err(unreachable)?.get(url);
        let credentials = self.credentials.lock().clone();
        let headers = credentials
            .headers(http::Extensions::new())
            .await
            .map_err(|error| SchemaError::Unauthenticated { permission, cause: net::chain(&error) })?;
        if let CacheableResource::New { data, .. } = headers {
            request = request.headers(data);
        }
        let mut response = request.send().await.map_err(unreachable)?;
        let body = net::read(&mut response, MAX_REPLY_BYTES + 1).await.map_err(unreachable)?;
        match response.status() {
            StatusCode::OK => Ok(body),
            StatusCode::FORBIDDEN => {
                Err(SchemaError::PermissionDenied { permission, reply: quote_error(&body) })
            }
            StatusCode::UNAUTHORIZED => {
                // A rotated key file is read again for the next request.
                *self.credentials.lock() = self.access.credentials();
                Err(SchemaError::Unauthenticated { permission, cause: quote_error(&body) })
            }
            status => Err(SchemaError::Status { status, reply: quote_error(&body) }),
        }
    }
}

/// The start of the `message` of a Google API error.
fn quote_error(body: &[u8]) -> String {
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let message = json["error"]["message"].as_str().unwrap_or("no error message");
    message[..message.floor_char_boundary(MAX_QUOTED_BYTES)].into()
}
