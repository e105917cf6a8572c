//! The names of topics, subscriptions and snapshots.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ResourceName {
    project: String,
    /// "topics", "subscriptions" or "snapshots".
    collection: &'static str,
    id: String,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidResourceName {
    #[error("{text:?} names a {given}, and a {expected} belongs here")]
    Kind { text: String, given: String, expected: &'static str },
    #[error("{id:?} needs its project: write projects/PROJECT/{collection}/{id}, or set the project")]
    NoProject { id: String, collection: &'static str },
    #[error("{text:?} is neither a short name nor projects/PROJECT/{collection}/NAME")]
    Malformed { text: String, collection: &'static str },
    // Pub/Sub allows % too, but Google's client would take it for an escape and reach another resource.
    #[error(
        "{0:?} must be 3 to 255 letters, digits and the signs - _ . ~ +, and begin with a letter but not \"goog\""
    )]
    Id(String),
}

impl ResourceName {
    pub(crate) fn topic(text: &str, project: Option<&str>) -> Result<Self, InvalidResourceName> {
        Self::parse("topics", text, project)
    }

    pub(crate) fn subscription(text: &str, project: Option<&str>) -> Result<Self, InvalidResourceName> {
        Self::parse("subscriptions", text, project)
    }

    pub(crate) fn snapshot(text: &str, project: Option<&str>) -> Result<Self, InvalidResourceName> {
        Self::parse("snapshots", text, project)
    }

    fn parse(
        collection: &'static str,
        text: &str,
        project: Option<&str>,
    ) -> Result<Self, InvalidResourceName> {
        let text = text.trim().trim_start_matches("//pubsub.googleapis.com/");
        let (project, id) = match text.split('/').collect::<Vec<_>>()[..] {
            [id] => {
                (project.ok_or_else(|| InvalidResourceName::NoProject { id: id.into(), collection })?, id)
            }
            ["projects", project, given, id] if given == collection => (project, id),
            ["projects", _, given @ ("topics" | "subscriptions" | "snapshots"), _] => {
                let given = given.trim_end_matches('s').into();
                let expected = collection.trim_end_matches('s');
                return Err(InvalidResourceName::Kind { text: text.into(), given, expected });
            }
            _ => return Err(InvalidResourceName::Malformed { text: text.into(), collection }),
        };
        if !is_project(project) {
            return Err(InvalidResourceName::Malformed {
                text: format!("projects/{project}/{collection}/{id}"),
                collection,
            });
        }
        let is_valid = id.starts_with(|first: char| first.is_ascii_alphabetic())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~+".contains(&byte))
            && (3..=255).contains(&id.len())
            && !id.starts_with("goog");
        is_valid
            .then(|| Self { project: project.into(), collection, id: id.into() })
            .ok_or(InvalidResourceName::Id(id.into()))
    }

    pub(crate) fn project(&self) -> &str {
        &self.project
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn collection(&self) -> &'static str {
        self.collection
    }

    pub(crate) fn as_topic(&self) -> Self {
        Self { collection: "topics", ..self.clone() }
    }

    pub(crate) fn as_subscription(&self) -> Self {
        Self { collection: "subscriptions", ..self.clone() }
    }
}

/// An id, a number, or an id after a domain and a colon.
pub(crate) fn is_project(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
}

impl fmt::Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "projects/{}/{}/{}", self.project, self.collection, self.id)
    }
}

impl From<&ResourceName> for String {
    fn from(name: &ResourceName) -> Self {
        name.to_string()
    }
}

/// The project in a full name or a pattern, which is not validated. `None` for a short name.
pub(crate) fn project_segment(name: &str) -> Option<&str> {
    name.split('/').nth(1)
}

/// The last segment of a name, which is not validated.
pub(crate) fn short_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_short_or_full_and_cannot_leave_its_path() {
        for text in [
            " orders ",
            "projects/p/subscriptions/orders",
            "//pubsub.googleapis.com/projects/p/subscriptions/orders",
        ] {
            assert_eq!(
                ResourceName::subscription(text, Some("p")).unwrap().to_string(),
                "projects/p/subscriptions/orders"
            );
        }
        for text in ["../x", "ab", "abc?x", "abc%2F", "abc:seek", "projects/../subscriptions/abc", "google"] {
            assert!(ResourceName::subscription(text, Some("p")).is_err(), "{text}");
        }
        let error = ResourceName::subscription("projects/p/topics/abc", None).unwrap_err().to_string();
        assert!(error.contains("names a topic, and a subscription belongs here"), "{error}");
    }
}
