//! Bytes to data.

mod attributes;
mod avro;
mod avro_json;
mod error;
mod protobuf;
mod protobuf_json;
mod protobuf_wire;
mod revisions;
#[cfg(test)]
mod tests;
mod unique_keys;

use std::borrow::Cow;
use std::io::Read;

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::encoding::text::strip_bom;
use crate::message::{Cause, Message, Payload};
pub(crate) use attributes::{REPUBLISHED_PREFIX, RevisionName, SCHEMA_KEYS, SchemaName};
pub(crate) use revisions::{Revisions, Schema, SchemaFormat};

/// A route's way from a message to its data.
pub(crate) struct Decoder {
    pub(crate) compression: Option<Compression>,
    /// The most that a payload may grow to.
    pub(crate) max_inflated: usize,
    pub(crate) codec: Codec,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Compression {
    Gzip,
    Zlib,
}

pub(crate) enum Codec {
    /// A JSON object or array, else text, else bytes.
    Auto,
    Json,
    Text,
    Bytes,
    /// Avro or Protobuf.
    Schema(Revisions),
}

/// A payload that is either the message's own bytes or was made from them.
#[derive(Debug)]
pub(crate) enum Data<'a> {
    Json(Cow<'a, str>),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

impl Data<'_> {
    pub(crate) fn payload(&self) -> Payload<'_> {
        match self {
            Self::Json(json) => Payload::Json(json),
            Self::Text(text) => Payload::Text(text),
            Self::Bytes(bytes) => Payload::Bytes(bytes),
        }
    }

    fn into_owned(self) -> Data<'static> {
        match self {
            Self::Json(json) => Data::Json(json.into_owned().into()),
            Self::Text(text) => Data::Text(text.into_owned().into()),
            Self::Bytes(bytes) => Data::Bytes(bytes.into_owned().into()),
        }
    }
}

impl Decoder {
    pub(crate) fn revisions(&self) -> Option<&Revisions> {
        if let Codec::Schema(revisions) = &self.codec { Some(revisions) } else { None }
    }

    /// With the route's own schemas only.
    pub(crate) fn decode<'a>(&self, message: &'a Message) -> Result<Data<'a>, Cause> {
        self.decode_with_schema(message, None)
    }

    /// `fetched` is the revision that [`Revisions::find_unlisted`] names, if it names one.
    pub(crate) fn decode_with_schema<'a>(
        &self,
        message: &'a Message,
        fetched: Option<&dyn Schema>,
    ) -> Result<Data<'a>, Cause> {
        match self.compression {
            // A message of attributes alone has nothing to inflate.
            Some(compression) if !message.data.is_empty() => {
                self.read(&self.inflate(compression, &message.data)?, message, fetched).map(Data::into_owned)
            }
            _ => self.read(&message.data, message, fetched),
        }
    }

    fn read<'a>(
        &self,
        data: &'a [u8],
        message: &Message,
        fetched: Option<&dyn Schema>,
    ) -> Result<Data<'a>, Cause> {
        let made = match &self.codec {
            Codec::Auto => return Ok(guess(data)),
            Codec::Json => return json(text(data)?).map(|json| Data::Json(json.into())),
            Codec::Text => return text(data).map(|text| Data::Text(text.into())),
            Codec::Bytes => return Ok(Data::Bytes(data.into())),
            Codec::Schema(revisions) => revisions.decode(data, message, fetched, self.max_inflated)?,
        };
        Ok(Data::Json(made.into()))
    }

    fn inflate(&self, compression: Compression, mut data: &[u8]) -> Result<Vec<u8>, Cause> {
        let mut inflated = Vec::new();
        let limit = self.max_inflated as u64 + 1;
        let (name, read) = match compression {
            Compression::Gzip => {
                ("gzip", MultiGzDecoder::new(&mut data).take(limit).read_to_end(&mut inflated))
            }
            Compression::Zlib => ("zlib", ZlibDecoder::new(&mut data).take(limit).read_to_end(&mut inflated)),
        };
        let broken =
            |detail: String| Err(Cause::new(format!("the payload is not {name}")).with_detail(detail));
        match read {
            Err(error) => broken(error.to_string()),
            Ok(size) if size > self.max_inflated => Err(too_large()),
            Ok(_) if !data.is_empty() => broken(format!("{} bytes follow its end", data.len())),
            Ok(_) => Ok(inflated),
        }
    }
}

fn too_large() -> Cause {
    Cause::new("the decoded payload is larger than max_inflated")
}

/// What the `auto` codec makes of some bytes.
pub(crate) fn guess(data: &[u8]) -> Data<'_> {
    // Unlike `basic`, this stops at the first bad byte.
    let Ok(text) = simdutf8::compat::from_utf8(data) else { return Data::Bytes(data.into()) };
    let nested = trim(text).starts_with(['{', '[']);
    nested.then(|| json(text).ok()).flatten().map_or(Data::Text(text.into()), |json| Data::Json(json.into()))
}

fn text(data: &[u8]) -> Result<&str, Cause> {
    simdutf8::compat::from_utf8(data)
        .map_err(|error| Cause::new("the payload is not UTF-8").with_detail(error.to_string()))
}

/// Validates without building a tree, which would cost four times as much and round large numbers.
fn json(text: &str) -> Result<&str, Cause> {
    let text = trim(text);
    match serde_json::from_str::<IgnoredAny>(text) {
        Ok(_) => Ok(text),
        Err(error) => Err(Cause::new("the payload is not JSON").with_detail(error.to_string())),
    }
}

fn trim(text: &str) -> &str {
    strip_bom(text).trim_matches([' ', '\t', '\r', '\n'])
}
