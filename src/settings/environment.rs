//! The process's environment, as a value that can be passed in.

use std::collections::HashMap;
use std::sync::Arc;

/// Environment variables.
#[derive(Clone, Default)]
pub struct Environment {
    variables: Arc<HashMap<String, String>>,
    is_remote: bool,
}

impl Environment {
    /// The variable's value, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .filter(|(_, value)| !value.is_empty())
    }

    /// For a command that takes no pushes itself, with the configuration of a receiver that runs elsewhere.
    pub(crate) fn remote(&self) -> Self {
        Self { is_remote: true, ..self.clone() }
    }

    pub(crate) fn is_remote(&self) -> bool {
        self.is_remote
    }

    /// Cloud Run sets one of these in a service, a job and a worker pool. This only ever makes pushweir stricter.
    pub(crate) fn is_cloud_run(&self) -> bool {
        ["K_SERVICE", "CLOUD_RUN_JOB", "CLOUD_RUN_WORKER_POOL"].iter().any(|name| self.get(name).is_some())
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self { variables: Arc::new(variables.collect()), is_remote: false }
    }
}
