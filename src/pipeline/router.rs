//! Finds the route of a request: by its path, then by its subscription.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{ByPath, Format, Patterns, Route};
use crate::admission::{QuotaKey, QuotaName, ResourceLimiter};

pub(crate) struct Router {
    routes: Vec<Arc<Route>>,
    by_name: HashMap<String, usize>,
    endpoints: ByPath<Endpoint>,
}

/// The routes that share a path.
pub(crate) struct Endpoint {
    pub(crate) format: Format,
    /// The shortest of its routes', which applies until the body names one.
    pub(crate) request_timeout: Duration,
    /// The audiences with which each account may use some route here.
    pub(crate) accounts: HashMap<String, Vec<String>>,
    pub(crate) audiences: Vec<String>,
    /// The quota that requests count against, besides their account's, until their bodies name a route.
    pub(crate) quota_key: QuotaKey,
    routes: Vec<usize>,
    patterns: Patterns,
}

impl Router {
    pub(crate) fn new(routes: Vec<Arc<Route>>, limiter: &ResourceLimiter) -> Self {
        let has_siblings = routes.windows(2).any(|pair| pair[0].settings.path != pair[1].settings.path);
        let endpoint = |indices: Vec<usize>, patterns| {
            let first = &routes[indices[0]];
            let mut request_timeout = first.request_timeout();
            let mut accounts = HashMap::default();
            let mut audiences = Vec::new();
            for route in indices.iter().map(|&index| &routes[index]) {
                request_timeout = request_timeout.min(route.request_timeout());
                extend_unique(&mut audiences, &route.settings.audiences);
                for account in &route.settings.accounts {
                    extend_unique(accounts.entry(account.clone()).or_default(), &route.settings.audiences);
                }
            }
            let quota_key = limiter.quota_key(QuotaName::Path(first.settings.path.clone()), has_siblings);
            Endpoint {
                format: first.settings.format,
                request_timeout,
                accounts,
                audiences,
                quota_key,
                routes: indices,
                patterns,
            }
        };
        Self {
            by_name: routes.iter().enumerate().map(|(index, route)| (route.name().into(), index)).collect(),
            endpoints: ByPath::of(routes.iter().map(|route| &route.settings), endpoint),
            routes,
        }
    }

    pub(crate) fn endpoint(&self, path: &str) -> Option<&Endpoint> {
        self.endpoints.get(path)
    }

    pub(crate) fn route(&self, endpoint: &Endpoint, subscription: Option<&str>) -> Option<&Arc<Route>> {
        endpoint.patterns.find(subscription).map(|index| &self.routes[index])
    }

    /// The route of a path that has only one.
    pub(crate) fn only_route(&self, endpoint: &Endpoint) -> Option<&Arc<Route>> {
        if let [only] = endpoint.routes[..] { self.routes.get(only) } else { None }
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.by_name.get(name).map(|&index| &self.routes[index])
    }

    pub(crate) fn routes(&self) -> &[Arc<Route>] {
        &self.routes
    }
}

fn extend_unique(list: &mut Vec<String>, items: &[String]) {
    for item in items {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
