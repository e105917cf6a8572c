//! A topic's schema and its revisions, chosen by the attributes that Pub/Sub adds to each message.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;

use super::attributes::{RevisionName, SchemaAttributes};
use super::avro::Avro;
use super::error::DecodeError;
use super::protobuf::Protobuf;
use crate::encoding::text::strip_bom;
use crate::message::{Cause, Message};

/// One revision of a schema. It turns a payload into JSON, and its errors may quote the payload.
pub(crate) trait Schema: Send + Sync {
    fn read_binary(&self, data: &[u8], out: &mut Bounded) -> Result<(), DecodeError>;
    fn read_json(&self, text: &str, out: &mut Bounded) -> Result<(), DecodeError>;

    /// The local files that it imports, directly or not, relative to its own directory.
    fn imports(&self) -> Vec<String> {
        Vec::new()
    }
}

/// How a schema definition is parsed.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum SchemaFormat {
    Avro,
    Protobuf { message_type: Option<String> },
}

impl SchemaFormat {
    /// Without an `import_directory`, no file is opened.
    pub(crate) fn parse(
        &self,
        definition: &str,
        import_directory: Option<&Path>,
    ) -> Result<Arc<dyn Schema>, String> {
        let definition = strip_bom(definition);
        Ok(match self {
            Self::Avro => Arc::new(Avro::parse(definition)?),
            Self::Protobuf { message_type } => {
                Arc::new(Protobuf::parse(definition, import_directory, message_type.as_deref())?)
            }
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Avro => "Avro",
            Self::Protobuf { .. } => "Protobuf",
        }
    }
}

pub(crate) struct Revisions {
    pub(crate) format: SchemaFormat,
    /// The route's `schema`.
    default: Option<Arc<dyn Schema>>,
    /// The route's `revisions`, by id.
    listed: RwLock<BTreeMap<String, Arc<dyn Schema>>>,
}

enum Selection {
    Local(Arc<dyn Schema>),
    Remote(RevisionName),
}

impl Revisions {
    pub(crate) fn new(
        format: SchemaFormat,
        default: Option<Arc<dyn Schema>>,
        listed: BTreeMap<String, Arc<dyn Schema>>,
    ) -> Self {
        Self { format, default, listed: listed.into() }
    }

    /// False for Protobuf with a `schema`: its fields are numbered, so another revision cannot swap them.
    pub(crate) fn fetches_unlisted(&self) -> bool {
        self.format == SchemaFormat::Avro || self.default.is_none()
    }

    pub(crate) fn has_default(&self) -> bool {
        self.default.is_some()
    }

    pub(crate) fn has_listed(&self) -> bool {
        !self.listed.read().is_empty()
    }

    /// Lists one more revision. The list has no bound, so this is for commands and not for a receiver.
    pub(crate) fn insert(&self, revision_id: String, schema: Arc<dyn Schema>) {
        self.listed.write().insert(revision_id, schema);
    }

    /// The revision that must be fetched before `message` can be decoded.
    pub(crate) fn find_unlisted(&self, message: &Message) -> Option<RevisionName> {
        match self.select(SchemaAttributes::read(&message.attributes)) {
            Ok(Selection::Remote(name)) => Some(name),
            Ok(Selection::Local(_)) | Err(_) => None,
        }
    }

    /// Binary Avro read with another revision gives wrong values and no error, so nothing is guessed.
    fn select(&self, attributes: SchemaAttributes<'_>) -> Result<Selection, Cause> {
        let listed = self.listed.read();
        let revision_id = attributes.revision_id.filter(|_| self.fetches_unlisted() || !listed.is_empty());
        let Some(revision_id) = revision_id else {
            return self.default.clone().map(Selection::Local).ok_or_else(|| {
                Cause::new("it has no googclient_schemarevisionid; set the route's schema for such messages")
            });
        };
        match listed.get(revision_id) {
            Some(schema) => Ok(Selection::Local(Arc::clone(schema))),
            None if self.fetches_unlisted() => attributes.to_revision_name().map(Selection::Remote),
            None => {
                Err(Cause::new("its schema revision is not among the route's revisions")
                    .with_detail(revision_id))
            }
        }
    }

    /// `fetched` is the revision that [`Self::find_unlisted`] names. Only an offline command lacks it.
    pub(super) fn decode(
        &self,
        data: &[u8],
        message: &Message,
        fetched: Option<&dyn Schema>,
        limit: usize,
    ) -> Result<String, Cause> {
        // A `pubsub` quarantine wraps what it cannot publish unchanged, and the wrapper names no revision.
        if message.attributes.get("pushweir_shape").is_some_and(|shape| shape == "record") {
            return Err(Cause::new(
                "the payload is a quarantined record (pushweir_shape = record); save it to a file, and pass that \
                 to `pushweir quarantine replay`",
            ));
        }
        let attributes = SchemaAttributes::read(&message.attributes);
        let selection = self.select(attributes)?;
        let schema = match &selection {
            Selection::Local(schema) => &**schema,
            Selection::Remote(name) => fetched.ok_or_else(|| {
                Cause::new(format!(
                    "schema revision {name} is not in the route's revisions. A receiver would fetch it from \
                     Pub/Sub, but this command is offline: list its file in revisions, or use `pushweir preview`"
                ))
            })?,
        };
        let mut out =
            Bounded { bytes: Vec::with_capacity(limit.min(data.len() * 2 + 64)), limit, is_over: false };
        let encoding = attributes.encoding.unwrap_or("BINARY");
        let (encoding, read) = match encoding.to_ascii_uppercase().as_str() {
            "BINARY" => ("binary", schema.read_binary(data, &mut out)),
            "JSON" => {
                let text = super::trim(super::text(data)?);
                (
                    "JSON",
                    super::unique_keys::check(text)
                        .map_err(DecodeError::from)
                        .and_then(|()| schema.read_json(text, &mut out)),
                )
            }
            _ => {
                return Err(
                    Cause::new("googclient_schemaencoding is neither BINARY nor JSON").with_detail(encoding)
                );
            }
        };
        match read.and_then(|()| Ok(String::from_utf8(out.bytes)?)) {
            Err(_) if out.is_over => Err(super::too_large()),
            Err(error) => {
                let format = self.format.name();
                Err(Cause::new(format!("the payload is not {encoding} {format} of the route's schema"))
                    .with_detail(error.to_string()))
            }
            Ok(json) => Ok(json),
        }
    }
}

/// A buffer with a limit: a few bytes of input can stand for many field names.
pub(crate) struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
    is_over: bool,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.is_over |= self.bytes.len() + bytes.len() > self.limit;
        if self.is_over {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
