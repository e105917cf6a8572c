//! Which routes a request's path leads to: those that name it, else those that name none.

use std::borrow::Cow;

use foldhash::HashMap;

use super::{Patterns, RouteSettings};

/// One value for each group of push routes that share a path.
pub(crate) struct ByPath<T> {
    named: HashMap<String, T>,
    any: Option<T>,
}

#[derive(Default)]
struct RouteGroup {
    indices: Vec<usize>,
    patterns: Patterns,
}

impl<T> ByPath<T> {
    /// `make` receives one group's indices in `routes`, never empty, and its patterns.
    pub(crate) fn of<'a>(
        routes: impl IntoIterator<Item = &'a RouteSettings>,
        make: impl Fn(Vec<usize>, Patterns) -> T,
    ) -> Self {
        let mut sets = HashMap::<_, RouteGroup>::default();
        for (index, route) in routes.into_iter().enumerate().filter(|(_, route)| route.pull.is_none()) {
            let RouteGroup { indices, patterns } = sets.entry(route.path.as_deref()).or_default();
            indices.push(index);
            patterns.add(index, &route.subscriptions);
        }
        let make = |RouteGroup { indices, patterns }| make(indices, patterns);
        Self {
            any: sets.remove(&None).map(make),
            named: sets.into_iter().filter_map(|(path, set)| Some((path?.into(), make(set)))).collect(),
        }
    }

    /// `path` is as [`normal_path`] gives it.
    pub(crate) fn get(&self, path: &str) -> Option<&T> {
        self.named.get(path).or(self.any.as_ref())
    }
}

/// The path without escapes, some of which Cloud Run decodes on the way, and without a last slash.
pub(crate) fn normal_path(path: &str) -> Cow<'_, str> {
    let path = path.strip_suffix('/').filter(|path| !path.is_empty()).unwrap_or(path);
    if path.contains('%') {
        percent_encoding::percent_decode_str(path).decode_utf8_lossy()
    } else {
        path.into()
    }
}
