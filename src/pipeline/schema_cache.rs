//! The schema revisions that have been fetched from Pub/Sub. All routes share it, and it outlives a reload.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::gcp::{Access, SchemaClient, SchemaError};
use crate::transform::codec::{RevisionName, Schema, SchemaFormat};

const MAX_REVISIONS: u32 = 1024;
/// Of the definitions' text.
const MAX_DEFINITION_BYTES: u32 = 4 << 20;
/// How long a failure answers for its revision, so that a backlog does not become a flood of requests.
const FAILURE_TTL: Duration = Duration::from_secs(2);
/// One route's fetches in progress and cached failures together. With [`FAILURE_TTL`], it bounds the rate of failing
/// requests. A schema has at most 20 revisions.
pub(super) const MAX_FETCHES: usize = 32;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum FetchError {
    #[error(transparent)]
    Request(#[from] SchemaError),
    #[error(
        "project {0:?} is not that of the route's topic or subscriptions, so it is not read; name it in the route's \
         topic or subscriptions, or list the revision in revisions"
    )]
    ForeignProject(String),
    #[error("its type is {actual:?}, but the route's codec is {expected}; change the codec")]
    WrongType { actual: String, expected: &'static str },
    #[error("its definition cannot be used: {0}")]
    InvalidDefinition(String),
    #[error("{MAX_FETCHES} other revisions of this route are being fetched or have just failed")]
    TooManyFetches,
    #[error("Pub/Sub has not answered yet")]
    Unfinished,
}

type FetchResult = Result<Arc<dyn Schema>, FetchError>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    name: RevisionName,
    format: SchemaFormat,
}

#[derive(Clone)]
struct CacheEntry {
    schema: Arc<dyn Schema>,
    definition_bytes: u32,
}

pub(crate) struct SchemaCache {
    pub(super) client: SchemaClient,
    /// A revision never changes, so entries do not expire.
    revisions: Cache<CacheKey, CacheEntry>,
    /// The result is `None` while the fetch is in progress.
    fetches: Mutex<HashMap<CacheKey, watch::Receiver<Option<FetchResult>>>>,
    /// Fetches run here, so that one outlives the request that started it.
    runtime: Handle,
}

impl SchemaCache {
    pub(super) fn new(access: &Access) -> Self {
        let revisions = Cache::builder()
            .eviction_policy(EvictionPolicy::lru())
            .max_capacity(MAX_DEFINITION_BYTES.into())
            // The minimum weight bounds the count.
            .weigher(|_, entry: &CacheEntry| entry.definition_bytes.max(MAX_DEFINITION_BYTES / MAX_REVISIONS))
            .build();
        Self {
            client: SchemaClient::new(access),
            revisions,
            fetches: Mutex::default(),
            runtime: Handle::current(),
        }
    }

    /// Concurrent callers share one fetch, which takes one of the first caller's `fetch_permits`.
    pub(super) async fn get_or_fetch(
        self: &Arc<Self>,
        name: &RevisionName,
        format: &SchemaFormat,
        fetch_permits: &Arc<Semaphore>,
    ) -> FetchResult {
        let key = CacheKey { name: name.clone(), format: format.clone() };
        if let Some(entry) = self.revisions.get(&key) {
            return Ok(entry.schema);
        }
        let mut receiver = {
            let mut fetches = self.fetches.lock();
            // A fetch may have ended since the first lookup.
            if let Some(entry) = self.revisions.get(&key) {
                return Ok(entry.schema);
            }
            match fetches.get(&key) {
                Some(receiver) => receiver.clone(),
                None => {
                    let permit = Arc::clone(fetch_permits)
                        .try_acquire_owned()
                        .map_err(|_| FetchError::TooManyFetches)?;
                    let (sender, receiver) = watch::channel(None);
                    fetches.insert(key.clone(), receiver.clone());
                    self.runtime.spawn(Arc::clone(self).run_fetch(key, sender, permit));
                    receiver
                }
            }
        };
        let result = receiver.wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or(Err(FetchError::Unfinished))
    }

    async fn run_fetch(
        self: Arc<Self>,
        key: CacheKey,
        sender: watch::Sender<Option<FetchResult>>,
        _permit: OwnedSemaphorePermit,
    ) {
        match self.fetch_entry(&key).await {
            Ok(entry) => {
                tracing::info!(event = "schema_fetched", "fetched schema revision {}", key.name);
                self.revisions.insert(key.clone(), entry.clone());
                sender.send_replace(Some(Ok(entry.schema)));
            }
            Err(error) => {
                sender.send_replace(Some(Err(error)));
                tokio::time::sleep(FAILURE_TTL).await;
            }
        }
        self.fetches.lock().remove(&key);
    }

    async fn fetch_entry(&self, key: &CacheKey) -> Result<CacheEntry, FetchError> {
        let RevisionName { schema, revision_id } = &key.name;
        let revision = self.client.get_revision(&schema.project, &schema.id, Some(revision_id)).await?;
        let expected_type = if key.format == SchemaFormat::Avro { "AVRO" } else { "PROTOCOL_BUFFER" };
        if revision.schema_type != expected_type {
            return Err(FetchError::WrongType { actual: revision.schema_type, expected: key.format.name() });
        }
        let definition_bytes = u32::try_from(revision.definition.len()).unwrap_or(u32::MAX);
        let format = key.format.clone();
        // No import directory: a fetched definition must not read local files.
        let schema = tokio::task::spawn_blocking(move || format.parse(&revision.definition, None))
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
            .map_err(FetchError::InvalidDefinition)?;
        Ok(CacheEntry { schema, definition_bytes })
    }
}
