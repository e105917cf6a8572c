//! The keys of a route that say what is made of a message.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::routes::RawRoute;
use super::tables::Tables;
use crate::encoding::text::choices;
use crate::settings::{Reader, Section};
use crate::transform::Transformer;
use crate::transform::cel::{Expression, Reads};
use crate::transform::codec::{Codec, Decoder, Revisions, SchemaFormat};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum CodecName {
    /// A JSON object or array, else text, else bytes.
    #[default]
    Auto,
    /// Any JSON value.
    Json,
    /// UTF-8.
    Text,
    /// Anything.
    Bytes,
    /// Avro, of the schema revision that each message names.
    Avro,
    /// Protocol Buffers, of the route's `schema`, else of the revision that each message names.
    Protobuf,
}

/// One of a route's sinks: `"name"`, or `{ name = "…", when = "…" }`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub(super) struct SinkChoice {
    pub(super) name: String,
    when: Option<String>,
}

impl<'de> Deserialize<'de> for SinkChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ChoiceVisitor;
        impl<'de> Visitor<'de> for ChoiceVisitor {
            type Value = SinkChoice;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a sink's name, or { name = \"…\", when = \"…\" }")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<SinkChoice, E> {
                Ok(SinkChoice { name: name.trim().into(), when: None })
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<SinkChoice, M::Error> {
                SinkChoice::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(ChoiceVisitor)
    }
}

pub(super) fn read(
    reader: &mut Reader,
    section: &Section<'_>,
    raw: &RawRoute,
    tables: &Tables,
) -> Transformer {
    let mut compile = |key: &str, prefix: &str, text: &Option<String>| {
        Expression::compile(text.as_ref()?)
            .map_err(|error| reader.report(section, key, format!("{prefix}{error}")))
            .ok()
    };
    let filter = compile("filter", "", &raw.filter);
    let transform = compile("transform", "", &raw.transform);
    let condition = |sink: &SinkChoice| {
        Some((sink.name.clone(), compile("sinks", &format!("the when of \"{}\": ", sink.name), &sink.when)?))
    };
    let conditions: BTreeMap<_, _> = raw.sinks.iter().flatten().filter_map(condition).collect();
    let reads = Reads::of(filter.iter().chain(conditions.values()).chain(&transform));
    let table = raw.table.as_ref().and_then(|name| {
        let known = tables.keys().map(String::as_str);
        tables.get(name).cloned().unwrap_or_else(|| {
            reader.report(section, "table", format!("there is no [tables.{name}]; {}", choices(name, known)));
            None
        })
    });
    let max_inflated = raw.max_inflated.0;
    let decoder =
        Decoder { compression: raw.compression, max_inflated, codec: read_codec(reader, section, raw) };
    Transformer {
        decoder,
        filter,
        conditions,
        transform,
        reads,
        table,
        extract_logs: raw.extract_logs,
        has_lowercase_attributes: false,
    }
}

fn read_codec(reader: &mut Reader, section: &Section<'_>, raw: &RawRoute) -> Codec {
    let name = raw.codec;
    let has_schema = raw.schema.is_some() || !raw.revisions.is_empty();
    if has_schema && !matches!(name, CodecName::Avro | CodecName::Protobuf) {
        reader.report(section, "codec", "must be \"avro\" or \"protobuf\" on a route with a schema");
    }
    let format = match name {
        CodecName::Auto => return Codec::Auto,
        CodecName::Json => return Codec::Json,
        CodecName::Text => return Codec::Text,
        CodecName::Bytes => return Codec::Bytes,
        CodecName::Avro => SchemaFormat::Avro,
        CodecName::Protobuf => SchemaFormat::Protobuf { message_type: raw.message_type.clone() },
    };
    Codec::Schema(read_revisions(reader, section, raw, format))
}

fn read_revisions(
    reader: &mut Reader,
    section: &Section<'_>,
    raw: &RawRoute,
    format: SchemaFormat,
) -> Revisions {
    let mut load = |key: &str, path: &PathBuf| {
        let bytes = reader.file(section, key, path)?;
        let path = reader.path(section, key, path);
        let directory = path.parent().unwrap_or(&path);
        let schema = str::from_utf8(&bytes)
            .map_err(|_| "it is not UTF-8; save it as UTF-8".to_owned())
            .and_then(|text| format.parse(text, Some(directory)))
            .map_err(|error| reader.report(section, key, format!("{}: {error}", path.display())))
            .ok()?;
        reader.secret_files.extend(schema.imports().iter().map(|name| directory.join(name)));
        Some(schema)
    };
    let listed =
        raw.revisions.iter().filter_map(|(id, path)| Some((id.clone(), load("revisions", path)?))).collect();
    let default = raw.schema.as_ref().and_then(|path| load("schema", path));
    Revisions::new(format, default, listed)
}
