//! The configuration of a command that delivers messages itself: `quarantine replay` and `pull --route`.

use super::Config;
use crate::pipeline::RouteSettings;

impl Config {
    /// Replaces the routes with `routes`, and keeps only their sinks, since a running receiver may hold the others.
    pub(crate) fn into_offline(mut self, routes: impl IntoIterator<Item = RouteSettings>) -> Self {
        // The operator has asked for these messages, however old they are and even if the route is paused.
        self.routes =
            routes.into_iter().map(|route| RouteSettings { paused: false, max_age: None, ..route }).collect();
        self.route_index.take();
        self.sinks.retain(|name, _| {
            self.routes
                .iter()
                .any(|route| route.sinks.contains(name) || route.quarantine.as_ref() == Some(name))
        });
        for sink in self.sinks.values_mut() {
            sink.expects_rejections = true;
        }
        // No token is verified, so no signing key is fetched.
        self.auth.takes_pushes = false;
        self
    }
}
