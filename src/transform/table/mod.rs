//! Typed rows.

mod cell;
pub(crate) mod infer;
mod number;
pub(crate) mod seal;
mod source;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::message::{Cause, Cell, ColumnSchema, Kind, Message, Payload, Row, TableSchema};
pub(crate) use cell::{TimeUnit, Value};
pub(crate) use number::Number;
use seal::Keyring;
use source::Paths;
pub(crate) use source::Source;

/// A `[tables.NAME]` block.
#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) columns: Vec<Column>,
    paths: Paths,
    has_lowercase_attributes: bool,
    /// There when a column is personal.
    pub(crate) keyring: Option<Arc<Keyring>>,
}

/// One column of a [`Table`].
#[derive(Debug, Clone)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    pub(crate) source: Source,
    pub(crate) unit: Option<TimeUnit>,
    pub(crate) is_required: bool,
    pub(crate) default: Option<Cell>,
    pub(crate) min: Option<Number>,
    pub(crate) is_personal: bool,
}

/// It quotes no value, since it is logged and the value may be personal.
#[derive(Debug, thiserror::Error)]
enum CellError {
    #[error("{0}")]
    Conversion(&'static str),
    #[error("it is required, and missing or null")]
    Missing,
    #[error("the value is below min")]
    BelowMin,
}

impl Column {
    fn cell(&self, value: Option<Value<'_>>) -> Result<Cell, CellError> {
        let cell = value
            .map_or(Ok(Cell::Null), |value| self.kind.convert(value, self.unit))
            .map_err(CellError::Conversion)?;
        match (&cell, &self.default) {
            (Cell::Null, Some(default)) => Ok(default.clone()),
            (Cell::Null, None) if self.is_required => Err(CellError::Missing),
            _ if self.is_below_min(&cell) => Err(CellError::BelowMin),
            _ => Ok(cell),
        }
    }

    pub(crate) fn is_below_min(&self, cell: &Cell) -> bool {
        self.min.as_ref().is_some_and(|min| match cell {
            // NaN is not at least any minimum.
            Cell::Float(number) if !number.is_finite() => *number != f64::INFINITY,
            _ => cell.number().is_some_and(|number| number.is_below(min)),
        })
    }
}

impl Table {
    pub(crate) fn new(name: &str, columns: Vec<Column>, keyring: Option<Arc<Keyring>>) -> Self {
        let describe = |column: &Column| ColumnSchema {
            name: column.name.clone(),
            kind: column.kind,
            is_personal: column.is_personal,
            is_never_null: column.is_required || column.default.is_some(),
        };
        Self {
            schema: Arc::new(TableSchema {
                name: name.into(),
                columns: columns.iter().map(describe).collect(),
            }),
            paths: Paths::of(columns.iter().map(|column| &column.source)),
            has_lowercase_attributes: false,
            columns,
            keyring,
        }
    }

    /// The same table, in which `@attributes.eventType` also finds `eventtype`.
    pub(crate) fn with_lowercase_attributes(&self) -> Self {
        Self {
            has_lowercase_attributes: true,
            ..Self::new(&self.schema.name, self.columns.clone(), self.keyring.clone())
        }
    }

    pub(crate) fn row(&self, message: &Message, payload: Payload<'_>) -> Result<Row<'_>, Cause> {
        let mut found = vec![None; self.columns.len()];
        if !self.paths.find(payload, &mut found) {
            let reason = match payload {
                Payload::Json(json) if json.starts_with('{') => "",
                Payload::Json(json) if json.starts_with('[') => {
                    ": it is a JSON array; publish each element as a message"
                }
                _ => ": it is not one JSON object",
            };
            return Err(Cause::new(format!(
                "the payload has no field that is a column of table \"{}\"{reason}",
                self.schema.name
            )));
        }
        let cell = |(column, found): (&Column, Option<&str>)| {
            let read = || column.source.read(message, payload, self.has_lowercase_attributes);
            let cell = column.cell(found.map(Value::Json).or_else(read));
            let cell =
                cell.map_err(|problem| Cause::new(format!("column \"{}\": {problem}", column.name)))?;
            match &self.keyring {
                Some(keyring) if column.is_personal && cell != Cell::Null => {
                    keyring.seal(&cell).map(Cell::Text)
                }
                _ => Ok(cell),
            }
        };
        Ok(Row {
            table: &self.schema,
            cells: self.columns.iter().zip(found).map(cell).collect::<Result<_, _>>()?,
        })
    }
}
