//! Typed rows, and the tables that they belong to.

use schemars::JsonSchema;
use serde::Deserialize;

use super::UtcTime;
use crate::encoding::base64;
use crate::encoding::json::{append, append_on_one_line};

/// PostgreSQL keeps 63 bytes of a name, and a history table adds 8 to its table's.
pub(crate) const MAX_NAME_BYTES: usize = 55;

/// The columns that come before a typed table's own. Those of whole messages have the same first four.
pub(crate) const METADATA_COLUMNS: [(&str, Kind); 4] = [
    ("_delivery_key", Kind::Text),
    ("_message_id", Kind::Text),
    ("_publish_time", Kind::Timestamp),
    ("_receive_time", Kind::Timestamp),
];

/// A column's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Kind {
    Text,
    Int,
    Float,
    Decimal,
    Bool,
    Timestamp,
    Json,
    Bytes,
}

impl Kind {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// One value of a row.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Cell {
    Null,
    Text(String),
    Int(i64),
    /// May be NaN or infinite.
    Float(f64),
    /// Digits with no exponent, such as `-12.50`.
    Decimal(String),
    Bool(bool),
    Timestamp(UtcTime),
    /// Valid JSON.
    Json(String),
    Bytes(Vec<u8>),
}

impl Cell {
    /// The bytes that it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Decimal(text) | Self::Json(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 8,
        }
    }

    pub(crate) fn append_json(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => out.extend(b"null"),
            Self::Text(text) => append(out, text),
            Self::Int(number) => append(out, number),
            Self::Float(number) if let Some(name) = non_finite_name(*number) => append(out, &name),
            Self::Float(number) => append(out, number),
            Self::Bool(flag) => append(out, flag),
            Self::Timestamp(time) => append(out, time),
            Self::Decimal(json) | Self::Json(json) => append_on_one_line(out, json),
            Self::Bytes(bytes) => append(out, &base64::encode(bytes)),
        }
    }
}

pub(crate) fn non_finite_name(number: f64) -> Option<&'static str> {
    match number {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => number.is_nan().then_some("NaN"),
    }
}

/// What a sink knows of a `[tables.NAME]` block.
#[derive(Debug)]
pub struct TableSchema {
    pub(crate) name: String,
    pub(crate) columns: Vec<ColumnSchema>,
}

/// One column of a [`TableSchema`].
#[derive(Debug)]
pub struct ColumnSchema {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// Whether its cells are encrypted.
    pub(crate) is_personal: bool,
    /// Whether it is required or has a default.
    pub(crate) is_never_null: bool,
}

impl TableSchema {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its columns, in order.
    pub fn columns(&self) -> &[ColumnSchema] {
        &self.columns
    }
}

impl ColumnSchema {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its cells, which for a personal column is text.
    pub fn kind(&self) -> Kind {
        if self.is_personal { Kind::Text } else { self.kind }
    }
}

/// A message as a row of its route's table.
#[derive(Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// The table.
    pub table: &'a TableSchema,
    /// One for each of its columns.
    pub cells: Vec<Cell>,
}

impl Row<'_> {
    /// The row as a JSON object.
    pub fn to_json(&self) -> String {
        let mut json = Vec::with_capacity(self.cells.iter().map(|cell| cell.size() + 24).sum());
        for (index, (column, cell)) in self.table.columns.iter().zip(&self.cells).enumerate() {
            json.push(if index == 0 { b'{' } else { b',' });
            append(&mut json, &column.name);
            json.push(b':');
            cell.append_json(&mut json);
        }
        json.push(b'}');
        String::from_utf8(json).expect("JSON is UTF-8")
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a name is 1 to {MAX_NAME_BYTES} bytes, with no control character")]
pub(crate) struct InvalidIdentifier;

pub(crate) fn check_identifier(name: &str) -> Result<(), InvalidIdentifier> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(InvalidIdentifier);
    }
    Ok(())
}
