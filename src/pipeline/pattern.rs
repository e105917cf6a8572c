//! Patterns of subscription names.

use crate::message::short_name;
use foldhash::HashMap;

/// A full or short subscription name, where `*` is any run of characters within one segment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pattern(String);

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadPattern {
    #[error("{0:?} names a topic; a push names only its subscription, so list that")]
    Topic(String),
    #[error("{0:?} is neither a short name such as \"orders-*\" nor \"projects/PROJECT/subscriptions/NAME\"")]
    Shape(String),
}

impl Pattern {
    pub(crate) fn new(text: &str) -> Result<Self, BadPattern> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [_, _, "topics", _] => Err(BadPattern::Topic(text.into())),
            [name] if !name.is_empty() => Ok(Self(text.into())),
            [projects, project, kind, name]
                if glob(projects, "projects")
                    && glob(kind, "subscriptions")
                    && !project.is_empty()
                    && !name.is_empty() =>
            {
                Ok(Self(text.into()))
            }
            _ => Err(BadPattern::Shape(text.into())),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        if !self.0.contains('/') {
            return glob(&self.0, short_name(name));
        }
        let mut segments = name.split('/');
        self.0.split('/').all(|pattern| segments.next().is_some_and(|segment| glob(pattern, segment)))
            && segments.next().is_none()
    }
}

/// Whether `text` fits `pattern`, where `*` is any run of characters.
pub(crate) fn glob(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |inner, part| Some(inner.split_once(part)?.1)))
        .is_some()
}

/// The patterns of the routes on one path. Exact names are looked up, so a thousand routes cost what one does.
#[derive(Default)]
pub(crate) struct Patterns {
    exact: HashMap<String, usize>,
    wildcards: Vec<Wildcard>,
    any: Option<usize>,
}

struct Wildcard {
    route: usize,
    /// What a matching short name starts with, which excludes most names cheaply.
    prefix: String,
    pattern: Pattern,
}

impl Patterns {
    /// Routes are added in rising order. One with no patterns takes anything.
    pub(crate) fn add(&mut self, route: usize, patterns: &[Pattern]) {
        if patterns.is_empty() {
            self.any.get_or_insert(route);
        }
        for pattern in patterns {
            if pattern.0.contains('*') {
                let prefix = short_name(&pattern.0).split('*').next().unwrap_or_default();
                self.wildcards.push(Wildcard { route, prefix: prefix.into(), pattern: pattern.clone() });
            } else {
                self.exact.entry(pattern.0.clone()).or_insert(route);
            }
        }
    }

    /// The first route that takes the subscription.
    pub(crate) fn find(&self, subscription: Option<&str>) -> Option<usize> {
        let has_patterns = !self.exact.is_empty() || !self.wildcards.is_empty();
        let Some(name) = subscription.filter(|_| has_patterns) else { return self.any };
        let short = short_name(name);
        let exact = [name, short].into_iter().filter_map(|name| self.exact.get(name).copied());
        let best = exact.chain(self.any).min();
        let mut earlier =
            self.wildcards.iter().take_while(|wildcard| best.is_none_or(|best| wildcard.route < best));
        let has_prefix = |prefix: &str| {
            short.len() >= prefix.len() && short.bytes().zip(prefix.bytes()).all(|(one, other)| one == other)
        };
        earlier
            .find(|wildcard| has_prefix(&wildcard.prefix) && wildcard.pattern.matches(name))
            .map(|wildcard| wildcard.route)
            .or(best)
    }

    /// A route that comes first for all that `patterns` match, if they match nothing new.
    pub(crate) fn hiding(&self, patterns: &[Pattern]) -> Option<usize> {
        // Read as a name, a pattern's `*` can be matched only by a `*`, which then covers all that it does.
        let cover = |pattern: &Pattern| match pattern.0.contains('/') {
            true => self.find(Some(&pattern.0)),
            false => self.find(Some(&format!("projects/*/subscriptions/{}", pattern.0))),
        };
        self.any.or_else(|| patterns.iter().map(cover).collect::<Option<Vec<_>>>()?.first().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(texts: &[&str]) -> Vec<Pattern> {
        texts.iter().map(|text| Pattern::new(text).unwrap()).collect()
    }

    fn index(routes: &[&[&str]]) -> Patterns {
        let mut patterns = Patterns::default();
        routes.iter().enumerate().for_each(|(route, texts)| patterns.add(route, &list(texts)));
        patterns
    }

    #[test]
    fn a_star_is_any_run_within_one_segment() {
        for (pattern, name, expected) in [
            ("orders-*", "projects/p/subscriptions/orders-eu", true),
            ("orders-*", "orders-", true),
            ("a*a", "a", false),
            ("*b*c*", "abxc", true),
            ("*c*b*", "abxc", false),
            ("projects/*/subscriptions/s", "projects/p/subscriptions/s", true),
            ("projects/*/subscriptions/s", "projects/p/q/subscriptions/s", false),
            ("projects/p/subscriptions/*", "projects/p/subscriptions/s/more", false),
        ] {
            assert_eq!(Pattern::new(pattern).unwrap().matches(name), expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn the_first_route_that_matches_wins_whatever_its_kind() {
        let patterns = index(&[&["a-*"], &["a-1", "b-1"], &["b-*"], &[]]);
        let find = |name| patterns.find(Some(&format!("projects/p/subscriptions/{name}")));
        assert_eq!(["a-1", "b-1", "b-2", "c"].map(find), [0, 1, 2, 3].map(Some));
        assert_eq!(patterns.find(None), Some(3));
    }

    #[test]
    fn a_route_is_hidden_only_if_all_of_its_patterns_are() {
        let patterns = index(&[&["a-*"], &["projects/p/subscriptions/b"]]);
        assert_eq!(patterns.hiding(&list(&["a-1*", "projects/p/subscriptions/b"])), Some(0));
        for open in [&["a-1", "c"][..], &["b"], &["a*"], &[]] {
            assert_eq!(patterns.hiding(&list(open)), None, "{open:?}");
        }
    }
}
