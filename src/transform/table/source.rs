//! Where a column's value comes from, and how it is found without building a tree of the payload.

use std::collections::BTreeMap;

use super::Value;
use crate::encoding::json::{members, unescape};
use crate::encoding::text::choices;
use crate::message::{FIELDS, Message, Payload};

const MAX_PATH_DEPTH: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Source {
    /// Keys or list positions, from the top of the payload.
    Path(Vec<String>),
    Attribute(String),
    /// One of [`FIELDS`].
    Metadata(&'static str),
}

impl Source {
    /// `a.b`, `items.0.sku`, `labels."k8s.io/app"`, `@attributes.KEY` or `@FIELD`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if let Some(key) = text.strip_prefix("@attributes.") {
            return Ok(Self::Attribute(unescape(key).unwrap_or(key.into()).into()));
        }
        if let Some(name) = text.strip_prefix('@') {
            let unknown = || {
                format!(
                    "there is no @{name}; {}. A key that begins with @ goes in double quotes",
                    choices(name, FIELDS.into_iter())
                )
            };
            return FIELDS.into_iter().find(|field| *field == name).map(Self::Metadata).ok_or_else(unknown);
        }
        let mut segments = Vec::new();
        let mut rest = text;
        loop {
            let malformed = || {
                format!("{text:?} is not a path such as payment.total, items.0.sku or labels.\"k8s.io/app\"")
            };
            let length = if rest.starts_with('"') {
                let mut quoted = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                segments.push(quoted.next().and_then(Result::ok).ok_or_else(malformed)?);
                quoted.byte_offset()
            } else {
                let plain =
                    rest.split('.').next().filter(|plain| !plain.is_empty() && !plain.contains(['[', '"']));
                segments.push(plain.ok_or_else(malformed)?.into());
                plain.map_or(0, str::len)
            };
            match &rest[length..] {
                "" if segments.len() <= MAX_PATH_DEPTH => return Ok(Self::Path(segments)),
                more => rest = more.strip_prefix('.').ok_or_else(malformed)?,
            }
        }
    }

    /// What [`Self::parse`] reads as this path.
    pub(super) fn write(path: &[String]) -> String {
        let is_plain = |key: &str| !key.is_empty() && !key.contains(['.', '[', '"', '@']);
        let segment = |key: &String| {
            if is_plain(key) { key.clone() } else { serde_json::Value::from(key.as_str()).to_string() }
        };
        path.iter().map(segment).collect::<Vec<_>>().join(".")
    }

    /// Whether one holds all or part of what the other does.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path(one), Self::Path(other)) => one.starts_with(other) || other.starts_with(one),
            (Self::Metadata("data"), Self::Path(_)) | (Self::Metadata("attributes"), Self::Attribute(_)) => {
                true
            }
            (Self::Path(_) | Self::Attribute(_), Self::Metadata(_)) => other.overlaps(self),
            // An unwrapped route finds an attribute in any letter case.
            (Self::Attribute(one), Self::Attribute(other)) => one.eq_ignore_ascii_case(other),
            _ => self == other,
        }
    }

    /// The value, unless it is a path's: [`Paths`] finds those.
    pub(super) fn read<'a>(
        &self,
        message: &'a Message,
        payload: Payload<'a>,
        has_lowercase_attributes: bool,
    ) -> Option<Value<'a>> {
        let text = |text: &'a String| Value::Text(text.into());
        let made = |text: String| Value::Text(text.into());
        match self {
            Self::Path(_) => None,
            Self::Attribute(key) => {
                let in_lower_case =
                    || has_lowercase_attributes.then(|| message.attributes.get(&key.to_ascii_lowercase()))?;
                message.attributes.get(key).or_else(in_lower_case).map(text)
            }
            Self::Metadata("data") => Some(Value::Payload(payload)),
            Self::Metadata("attributes") => Some(Value::Attributes(&message.attributes)),
            Self::Metadata("message_id") => Some(text(&message.id)),
            Self::Metadata("publish_time") => message.publish_time.map(|time| made(time.to_string())),
            Self::Metadata("receive_time") => Some(made(message.receive_time.to_string())),
            Self::Metadata("subscription") => message.subscription.as_ref().map(text),
            Self::Metadata("topic") => message.topic.as_ref().map(text),
            Self::Metadata("ordering_key") => message.ordering_key.as_ref().map(text),
            Self::Metadata(_) => message.delivery_attempt.map(|attempt| made(attempt.to_string())),
        }
    }
}

/// The columns' paths as one tree, so that each level of the payload is read once.
#[derive(Debug, Default)]
pub(super) struct Paths {
    /// The columns whose path ends here.
    columns: Vec<usize>,
    children: BTreeMap<String, Paths>,
    /// At the top: whether a column takes the whole payload.
    has_payload_column: bool,
}

impl Paths {
    pub(super) fn of<'a>(sources: impl Iterator<Item = &'a Source>) -> Self {
        let mut root = Self::default();
        for (column, source) in sources.enumerate() {
            root.has_payload_column |= *source == Source::Metadata("data");
            if let Source::Path(path) = source {
                path.iter()
                    .fold(&mut root, |node, key| node.children.entry(key.clone()).or_default())
                    .columns
                    .push(column);
            }
        }
        root
    }

    /// Puts each column's JSON in `found`. False if there are paths and the payload has none of them, which
    /// would make a row with nothing of the message in it. An object is still kept by an `@data` column, since its
    /// nulls are true. Those of an array, or of JSON Lines, would hide the values inside.
    pub(super) fn find<'a>(&self, payload: Payload<'a>, found: &mut [Option<&'a str>]) -> bool {
        let any = matches!(payload, Payload::Json(json) if self.descend(json, found));
        let is_object = matches!(payload, Payload::Json(json) if json.starts_with('{'));
        any || (self.has_payload_column && is_object) || self.children.is_empty()
    }

    fn descend<'a>(&self, json: &'a str, found: &mut [Option<&'a str>]) -> bool {
        self.columns.iter().for_each(|&column| found[column] = Some(json));
        let mut any = !self.columns.is_empty();
        if !self.children.is_empty() {
            members(json, |key, value| {
                // A null or an empty parent says as much of the columns below it as their own null would.
                let is_empty =
                    || value == "null" || value.starts_with(['{', '[']) && value[1..].trim_start().len() == 1;
                any |= self.children.get(key).is_some_and(|child| child.descend(value, found) || is_empty());
            });
        }
        any
    }
}
