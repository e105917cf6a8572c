//! Text to validated settings, with every error located.

mod auth;
mod offline;
mod privacy;
mod pubsub;
mod routes;
pub(crate) mod schema;
mod server;
mod sinks;
mod tables;
#[cfg(test)]
mod tests;
mod transform;
mod unwrapped;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::auth::AuthSettings;
use crate::gcp::PubsubSettings;
use crate::ingress::push::ServerSettings;
use crate::pipeline::{ByPath, Patterns, PipelineSettings, RouteSettings};
#[doc(hidden)]
pub use crate::settings::{Diagnostic, Diagnostics, Environment, Source};
use crate::settings::{LoadScope, Reader, merge};
pub use crate::settings::{ParseSpanError, Secret, Size, Span};
use crate::sink::Registry;
use crate::sink::SinkSettings;
use crate::transform::table::seal::Keyring;
pub(crate) use server::AdminSettings;

const SECTIONS: [&str; 8] =
    ["server", "admin", "auth", "pubsub", "route_defaults", "routes", "sinks", "tables"];

/// A configuration that is known to be valid.
#[doc(hidden)]
pub struct Config {
    pub(crate) server: ServerSettings,
    pub(crate) admin: AdminSettings,
    pub(crate) admin_token: Option<String>,
    pub(crate) auth: AuthSettings,
    pub(crate) pubsub: PubsubSettings,
    pub(crate) routes: Vec<RouteSettings>,
    pub(crate) sinks: BTreeMap<String, SinkSettings>,
    /// The files, besides its own, that it has read.
    pub(crate) secret_files: Vec<PathBuf>,
    /// The keys of all tables, for reading what they have encrypted.
    pub(crate) keyring: Keyring,
    route_index: OnceLock<ByPath<Patterns>>,
}

impl Config {
    /// Reads the sources in order. It reads the secrets that they name, and opens no sink and no socket.
    pub fn load(
        sources: &[Source],
        environment: &Environment,
        registry: &Registry,
    ) -> Result<Self, Diagnostics> {
        Self::read(sources, environment, registry, LoadScope::Secrets)
    }

    /// For a command that is given no routes.
    pub(crate) fn read_pubsub(
        sources: &[Source],
        environment: &Environment,
    ) -> Result<PubsubSettings, Diagnostics> {
        let mut reader = Reader::new(sources, environment, LoadScope::Secrets);
        let mut root = merge::parse(sources, &mut reader);
        let pubsub = pubsub::read(&mut reader, &mut root);
        reader.check_errors().map(|()| pubsub)
    }

    pub(crate) fn into_pipeline_settings(self) -> PipelineSettings {
        PipelineSettings { auth: self.auth, pubsub: self.pubsub, routes: self.routes, sinks: self.sinks }
    }

    /// The route that a push to this path from this subscription would meet.
    pub(crate) fn find_route(&self, path: &str, subscription: &str) -> Option<&RouteSettings> {
        let route_index = self.route_index.get_or_init(|| ByPath::of(&self.routes, |_, patterns| patterns));
        self.routes.get(route_index.get(path)?.find(Some(subscription))?)
    }

    pub(crate) fn read(
        sources: &[Source],
        environment: &Environment,
        registry: &Registry,
        scope: LoadScope,
    ) -> Result<Self, Diagnostics> {
        let mut reader = Reader::new(sources, environment, scope);
        let mut root = merge::parse(sources, &mut reader);
        // After a syntax error, what seems to be missing may only be unread.
        reader.check_errors()?;
        reader.allow_only(&root, &SECTIONS);
        let (mut auth, identities) = auth::read(&mut reader, &mut root);
        let server::Listeners { server, admin, admin_token } =
            server::read(&mut reader, &mut root, auth.mode);
        let mut keyrings = Vec::new();
        let tables = tables::read(&mut reader, &mut root, &mut keyrings);
        let (routes, sections): (Vec<_>, Vec<_>) =
            routes::read(&mut reader, &mut root, &identities, &tables).into_iter().unzip();
        let sinks = sinks::read(&mut reader, &mut root, registry, &routes);
        let pubsub = pubsub::read(&mut reader, &mut root);
        for (route, section) in routes.iter().zip(&sections) {
            routes::check_sinks(&mut reader, section, route, &sinks);
            unwrapped::check_optional_columns(&mut reader, section, route, &routes);
            pubsub::check_route(&mut reader, section, route, &pubsub);
        }
        auth.takes_pushes = routes.iter().any(|route| route.pull.is_none());
        reader.check_errors()?;
        let sinks = sinks.fit_to(&routes);
        let keyring = Keyring::merged(keyrings.iter().map(|ring| &**ring));
        Ok(Self {
            server,
            admin,
            admin_token,
            auth,
            pubsub,
            routes,
            sinks,
            secret_files: reader.secret_files,
            keyring,
            route_index: OnceLock::new(),
        })
    }
}
