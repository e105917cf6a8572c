//! Gets the schema revisions that a route does not list, before the synchronous steps decode a message.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::RouteSettings;
use super::schema_cache::{FetchError, MAX_FETCHES, SchemaCache};
use crate::gcp::{PubsubSettings, SchemaClient};
use crate::message::{Nack, Reason, ResourceName, project_segment};
use crate::transform::codec::{RevisionName, Schema, SchemaFormat, SchemaName};

/// A wait for a fetch ends this long before the message's deadline, whose nack would blame a sink.
const DEADLINE_MARGIN: Duration = Duration::from_millis(50);

pub(crate) struct SchemaResolver {
    cache: Arc<SchemaCache>,
    format: SchemaFormat,
    /// The route's own, so that a publisher who names revisions that do not exist delays no other route.
    fetch_permits: Arc<Semaphore>,
    /// From the configuration alone: a message cannot add one, not even by the subscription that it claims.
    allowed_projects: BTreeSet<String>,
}

impl SchemaResolver {
    /// `None` if the route fetches nothing. The first route that does creates `cache`.
    pub(crate) fn new(
        route: &RouteSettings,
        pubsub: &PubsubSettings,
        cache: &mut Option<Arc<SchemaCache>>,
    ) -> Option<Self> {
        let revisions =
            route.transformer.decoder.revisions().filter(|revisions| revisions.fetches_unlisted())?;
        Some(Self {
            cache: Arc::clone(cache.get_or_insert_with(|| Arc::new(SchemaCache::new(&pubsub.access)))),
            format: revisions.format.clone(),
            fetch_permits: Arc::new(Semaphore::new(MAX_FETCHES)),
            allowed_projects: list_projects(route, pubsub),
        })
    }

    pub(crate) fn client(&self) -> &SchemaClient {
        &self.cache.client
    }

    /// Every failure is a nack: the message is not at fault, so it must not be quarantined.
    pub(super) async fn resolve(
        &self,
        name: RevisionName,
        deadline: Instant,
    ) -> Result<Arc<dyn Schema>, Nack> {
        let fetched = timeout_at(deadline - DEADLINE_MARGIN, self.fetch(&name)).await;
        fetched.unwrap_or(Err(FetchError::Unfinished)).map_err(|error| {
            Nack::new(Reason::NoSchema, "the message's schema revision could not be fetched")
                .with_detail(format!("{name}: {error}"))
        })
    }

    pub(crate) async fn fetch(&self, name: &RevisionName) -> Result<Arc<dyn Schema>, FetchError> {
        self.check_project(&name.schema)?;
        self.cache.get_or_fetch(name, &self.format, &self.fetch_permits).await
    }

    pub(crate) fn check_project(&self, schema: &SchemaName) -> Result<(), FetchError> {
        let is_allowed = self.allowed_projects.contains(&schema.project);
        is_allowed.ok_or_else(|| FetchError::ForeignProject(schema.project.clone()))
    }
}

/// The projects of the route's topic and subscriptions. A project with a `*` matches no schema's.
fn list_projects(route: &RouteSettings, pubsub: &PubsubSettings) -> BTreeSet<String> {
    let default_project = pubsub.project(Some(route));
    let mut projects: BTreeSet<String> = route
        .subscriptions
        .iter()
        .map(|pattern| pattern.as_str())
        .chain(route.topic.as_deref())
        .filter_map(|name| project_segment(name).or(default_project))
        .chain(default_project.filter(|_| route.subscriptions.is_empty()))
        .map(String::from)
        .collect();
    let applied =
        route.apply.name.as_deref().and_then(|name| ResourceName::subscription(name, default_project).ok());
    projects.extend(applied.map(|name| name.project().to_owned()));
    projects
}
