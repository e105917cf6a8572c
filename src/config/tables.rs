//! `[tables.NAME]`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::privacy::ENCRYPTABLE_FIELDS;
use crate::message::{InvalidIdentifier, Kind, METADATA_COLUMNS, check_identifier, non_finite_name};
use crate::settings::{Reader, Secret, Section};
use crate::transform::table::infer::MAX_COLUMNS;
use crate::transform::table::seal::Keyring;
use crate::transform::table::{Column, Number, Source, Table, TimeUnit, Value};

/// One with an error is `None`, but routes may still name it.
pub(super) type Tables = BTreeMap<String, Option<Arc<Table>>>;

/// Typed rows, for every sink of the routes that name it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawTable {
    /// The columns, in order.
    columns: Vec<RawColumn>,
    /// The base64 of 32 bytes. Needed by personal columns.
    encryption_key: Option<Secret>,
    /// Earlier keys, for `decrypt` and `quarantine replay`.
    #[serde(default)]
    old_encryption_keys: Vec<Secret>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawColumn {
    /// Required. The column's name.
    name: Option<String>,
    /// Required. The column's type.
    r#type: Option<Kind>,
    /// A path in the data such as "payment.total", "@attributes.KEY", or a field such as "@publish_time". Default: the name, as a key.
    from: Option<String>,
    /// Whether a message without it is unusable.
    #[serde(default)]
    required: bool,
    /// The value where it is missing or null.
    #[schemars(with = "Option<serde_json::Value>")]
    default: Option<toml::Value>,
    /// The least that a number may be.
    #[schemars(with = "Option<f64>")]
    min: Option<toml::Value>,
    /// What a number in a timestamp column counts since 1970.
    unit: Option<TimeUnit>,
    /// Whether to encrypt it.
    #[serde(default)]
    personal: bool,
}

#[derive(Debug, thiserror::Error)]
enum ColumnError {
    #[error("needs a name and a type")]
    Incomplete,
    #[error(transparent)]
    Name(#[from] InvalidIdentifier),
    #[error("another has the same name, letter case aside")]
    DuplicateName,
    #[error("this name is taken by a column that pushweir adds")]
    ReservedName,
    #[error("only a timestamp has a unit")]
    UnexpectedUnit,
    #[error(transparent)]
    Source(Box<dyn std::error::Error>),
    #[error("default: {0}")]
    Default(#[source] Box<dyn std::error::Error>),
    #[error("min must be a number, on a column of type int, float or decimal")]
    Min,
    #[error("with a default it is never missing; remove required or default")]
    RequiredWithDefault,
    #[error("default is below min")]
    DefaultBelowMin,
    #[error("every record has this field in clear, so it cannot be personal")]
    AlwaysClear,
    #[error(
        "it overlaps column {other:?}, so the personal value would be stored in clear too; make both personal"
    )]
    Overlap { other: String },
}

/// Adds each table's keys to `keyrings`.
pub(super) fn read(reader: &mut Reader, root: &mut Section<'_>, keyrings: &mut Vec<Arc<Keyring>>) -> Tables {
    let mut tables = Tables::new();
    for (name, value) in reader.section(root, "tables").table {
        let name = name.into_inner().into_owned();
        let section = reader.as_section(format!("tables.{name}"), value);
        tables.insert(
            name.clone(),
            section.and_then(|section| read_table(reader, section, &name, keyrings)).map(Arc::new),
        );
    }
    tables
}

fn read_table(
    reader: &mut Reader,
    mut section: Section<'_>,
    name: &str,
    keyrings: &mut Vec<Arc<Keyring>>,
) -> Option<Table> {
    let raw: RawTable = reader.read(&mut section)?;
    if let Err(error) = check_identifier(name) {
        reader.report(&section, "", error);
    }
    if !(1..=MAX_COLUMNS).contains(&raw.columns.len()) {
        reader.report(&section, "columns", format!("a table has from 1 to {MAX_COLUMNS}"));
        return None;
    }
    let mut columns = Vec::<Column>::new();
    let mut names = HashSet::new();
    for (index, raw) in raw.columns.into_iter().enumerate() {
        let label =
            raw.name.as_ref().map_or(format!("column {}", index + 1), |name| format!("column {name:?}"));
        let checked = read_column(raw, &section).and_then(|column| match column {
            Some(column) if !names.insert(column.name.to_lowercase()) => Err(ColumnError::DuplicateName),
            Some(column) => check_privacy(&column, &columns).map(|()| columns.push(column)),
            None => Ok(()),
        });
        if let Err(error) = checked {
            reader.report_at(
                section.item_position("columns", index),
                format!("{}: {label}: {error}", section.label),
            );
        }
    }

    let is_personal = columns.iter().any(|column| column.is_personal);
    if is_personal && raw.encryption_key.is_none() {
        reader.report(
            &section,
            "encryption_key",
            "is required by personal columns; make one with `openssl rand -base64 32`",
        );
    }
    let mut keyring = Keyring::default();
    let old = raw.old_encryption_keys.iter().map(|secret| ("old_encryption_keys", secret));
    for (key, secret) in raw.encryption_key.iter().map(|secret| ("encryption_key", secret)).chain(old) {
        match reader.secret(&section, key, secret) {
            Some(text) => keyring.add(&text).unwrap_or_else(|error| reader.report(&section, key, error)),
            None => keyring.add_throwaway(),
        }
    }
    let keyring = Arc::new(keyring);
    keyrings.push(Arc::clone(&keyring));
    Some(Table::new(name, columns, is_personal.then_some(keyring)))
}

/// `None` if an error in it is already reported.
fn read_column(raw: RawColumn, section: &Section<'_>) -> Result<Option<Column>, ColumnError> {
    let (Some(name), Some(kind)) = (raw.name, raw.r#type) else {
        return if section.was_dropped("name") || section.was_dropped("type") {
            Ok(None)
        } else {
            Err(ColumnError::Incomplete)
        };
    };
    check_identifier(&name)?;
    if METADATA_COLUMNS.iter().any(|(reserved, _)| reserved.eq_ignore_ascii_case(&name)) {
        return Err(ColumnError::ReservedName);
    }
    if raw.unit.is_some() && kind != Kind::Timestamp {
        return Err(ColumnError::UnexpectedUnit);
    }
    let is_numeric = matches!(kind, Kind::Int | Kind::Float | Kind::Decimal);
    let min = raw.min.map(|min| Number::parse(to_json(&min).trim_matches('"')).filter(|_| is_numeric));
    let default = raw.default.map(|default| kind.convert(Value::Json(&to_json(&default)), raw.unit));
    let column = Column {
        source: raw
            .from
            .map_or_else(|| Ok(Source::Path(vec![name.clone()])), |from| Source::parse(&from))
            .map_err(|error| ColumnError::Source(error.into()))?,
        name,
        kind,
        unit: raw.unit,
        is_required: raw.required,
        default: default.transpose().map_err(|error| ColumnError::Default(error.into()))?,
        min: min.map(|min| min.ok_or(ColumnError::Min)).transpose()?,
        is_personal: raw.personal,
    };
    match &column.default {
        Some(_) if column.is_required => Err(ColumnError::RequiredWithDefault),
        Some(default) if column.is_below_min(default) => Err(ColumnError::DefaultBelowMin),
        _ => Ok(Some(column)),
    }
}

fn check_privacy(column: &Column, earlier: &[Column]) -> Result<(), ColumnError> {
    if column.is_personal
        && matches!(column.source, Source::Metadata(field) if !ENCRYPTABLE_FIELDS.contains(&field))
    {
        return Err(ColumnError::AlwaysClear);
    }
    match earlier
        .iter()
        .find(|other| other.is_personal != column.is_personal && other.source.overlaps(&column.source))
    {
        Some(other) => Err(ColumnError::Overlap { other: other.name.clone() }),
        None => Ok(()),
    }
}

fn to_json(value: &toml::Value) -> String {
    match value {
        toml::Value::Datetime(time) => format!("\"{time}\""),
        toml::Value::Float(number) if let Some(name) = non_finite_name(*number) => format!("\"{name}\""),
        other => serde_json::to_string(other).unwrap_or_default(),
    }
}
