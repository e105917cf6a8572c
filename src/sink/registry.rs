//! The sink types that a configuration can name.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde_json::Value;

use super::{AnySink, Setup, Sink};
use crate::encoding::text::choices;

/// Types that are built in only with the Cargo feature of their name.
const OPTIONAL: [&str; 2] = ["bigquery", "kafka"];

type Factory = fn(&mut Setup<'_>) -> Option<Arc<dyn AnySink>>;

/// Sink types by name.
#[derive(Clone)]
pub struct Registry {
    types: BTreeMap<&'static str, Factory>,
    schemas: BTreeMap<&'static str, fn() -> Value>,
}

impl Registry {
    pub(crate) fn empty() -> Self {
        Self { types: BTreeMap::new(), schemas: BTreeMap::new() }
    }

    /// Makes `type = "<name>"` mean `S`.
    pub fn with<S: Sink>(mut self, name: &'static str) -> Self {
        self.schemas.remove(name);
        self.types.insert(name, |setup| {
            let config = setup.config()?;
            let sink = S::new(config, setup).map_err(|invalid| setup.report(invalid)).ok()?;
            Some(Arc::new(sink))
        });
        self
    }

    /// Like [`Self::with`], and `pushweir schema config` then describes the type's keys too.
    pub fn with_schema<S: Sink<Config: JsonSchema>>(self, name: &'static str) -> Self {
        let mut registry = self.with::<S>(name);
        registry.schemas.insert(name, crate::settings::schema_of::<S::Config>);
        registry
    }

    pub(crate) fn schemas(&self) -> impl Iterator<Item = (&'static str, Option<Value>)> {
        self.names().map(|name| (name, self.schemas.get(name).map(|schema| schema())))
    }

    /// An error says why there is none.
    pub(crate) fn factory(&self, name: &str) -> Result<Factory, String> {
        self.types.get(name).copied().ok_or_else(|| match name {
            _ if OPTIONAL.contains(&name) => lacks_feature(name),
            "" => format!("is required; {}", choices(name, self.names())),
            _ => format!("unknown type {name:?}; {}", choices(name, self.names())),
        })
    }

    fn names(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.types.keys().copied()
    }
}

pub(crate) fn lacks_feature(name: &str) -> String {
    format!(
        "this build has no {name:?}; build with `--features {name}` or `--features full`, or use the image"
    )
}
