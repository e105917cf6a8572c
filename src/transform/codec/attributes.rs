//! The attributes with which Pub/Sub names the schema revision and the encoding of a payload.

use std::collections::BTreeMap;
use std::fmt;

use crate::message::Cause;

/// Pub/Sub reserves keys that begin with "goog", so the `pubsub` sink republishes them with this prefix.
pub(crate) const REPUBLISHED_PREFIX: &str = "source_";
/// The keys of the schema name, the revision id and the encoding.
pub(crate) const SCHEMA_KEYS: [&str; 3] =
    ["googclient_schemaname", "googclient_schemarevisionid", "googclient_schemaencoding"];
const REPUBLISHED_SCHEMA_KEYS: [&str; 3] = [
    "source_googclient_schemaname",
    "source_googclient_schemarevisionid",
    "source_googclient_schemaencoding",
];
const MAX_SEGMENT_LENGTH: usize = 255;

#[derive(Clone, Copy)]
pub(super) struct SchemaAttributes<'a> {
    name: Option<&'a str>,
    pub(super) revision_id: Option<&'a str>,
    pub(super) encoding: Option<&'a str>,
}

impl<'a> SchemaAttributes<'a> {
    /// Pub/Sub's own attributes, else the republished ones. The two sets describe different topics and never mix.
    pub(super) fn read(attributes: &'a BTreeMap<String, String>) -> Self {
        let has_own = SCHEMA_KEYS.iter().any(|key| attributes.contains_key(*key));
        let keys = if has_own { SCHEMA_KEYS } else { REPUBLISHED_SCHEMA_KEYS };
        let [name, revision_id, encoding] = keys.map(|key| attributes.get(key).map(String::as_str));
        Self { name, revision_id, encoding }
    }

    pub(super) fn to_revision_name(self) -> Result<RevisionName, Cause> {
        let schema = self.name.and_then(SchemaName::parse).ok_or_else(|| {
            Cause::new(
                "its schema revision is not in the route's revisions, and cannot be fetched because \
                 googclient_schemaname is not projects/PROJECT/schemas/SCHEMA",
            )
            .with_detail(self.revision_id.unwrap_or_default())
        })?;
        let revision_id = self.revision_id.filter(|id| is_segment(id, b"-_")).ok_or_else(|| {
            Cause::new("googclient_schemarevisionid is not a valid revision id")
                .with_detail(self.revision_id.unwrap_or_default())
        })?;
        Ok(RevisionName { schema, revision_id: revision_id.into() })
    }
}

/// `projects/PROJECT/schemas/ID`. Each part is safe to log, and to use as a percent-encoded URL path segment.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct SchemaName {
    pub(crate) project: String,
    pub(crate) id: String,
}

impl SchemaName {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (project, id) = text.strip_prefix("projects/")?.split_once("/schemas/")?;
        let is_valid = is_segment(project, b"-_.:") && is_segment(id, b"-_.~+%");
        is_valid.then(|| Self { project: project.into(), id: id.into() })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct RevisionName {
    pub(crate) schema: SchemaName,
    pub(crate) revision_id: String,
}

fn is_segment(text: &str, punctuation: &[u8]) -> bool {
    text.len() <= MAX_SEGMENT_LENGTH
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

impl fmt::Display for SchemaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "projects/{}/schemas/{}", self.project, self.id)
    }
}

impl fmt::Display for RevisionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.schema, self.revision_id)
    }
}
