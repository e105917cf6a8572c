//! Rows as Arrow, for Parquet and for BigQuery.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BinaryArray, BooleanArray, Decimal128Array, Float64Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};

use super::rows::{OutputTable, OutputTables, Row};
use crate::message::{Cause, Cell, Kind, Record};
use crate::transform::table::Number;

/// Those of BigQuery's NUMERIC.
const PRECISION: u8 = 38;
const SCALE: i8 = 9;

pub(crate) fn schema(output: &OutputTable) -> Schema {
    let field = |(name, kind): &(String, Kind)| {
        let data_type = match kind {
            Kind::Text | Kind::Json => DataType::Utf8,
            Kind::Int => DataType::Int64,
            Kind::Float => DataType::Float64,
            Kind::Decimal => DataType::Decimal128(PRECISION, SCALE),
            Kind::Bool => DataType::Boolean,
            Kind::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Kind::Bytes => DataType::Binary,
        };
        Field::new(name, data_type, true)
    };
    Schema::new(output.columns.iter().map(field).collect::<Vec<_>>())
}

/// The record's row, if Arrow's types keep all of it.
pub(crate) fn row(output_tables: &OutputTables, record: &Record<'_>) -> Result<Row, Cause> {
    let row = output_tables.row(record, |_| true)?;
    match row.cells.iter().position(|cell| matches!(cell, Cell::Decimal(text) if unscaled(text).is_none())) {
        Some(index) => Err(Cause::new(format!(
            "column {:?} has more than 29 digits before the point or 9 after it; make it text",
            output_tables.0[row.table_index].columns[index].0
        ))),
        None => Ok(row),
    }
}

fn unscaled(decimal: &str) -> Option<i128> {
    Number::parse(decimal)?.to_whole(SCALE.into()).filter(|whole| whole.abs() < 10_i128.pow(PRECISION.into()))
}

pub(crate) fn batch(schema: &SchemaRef, rows: &[&Row]) -> Result<RecordBatch, Cause> {
    let column = |(index, field): (usize, &Arc<Field>)| -> ArrayRef {
        macro_rules! array {
            ($array:ty, $pattern:pat => $value:expr) => {
                <$array>::from_iter(
                    rows.iter().map(|row| if let $pattern = &row.cells[index] { $value } else { None }),
                )
            };
        }
        match field.data_type() {
            DataType::Int64 => Arc::new(array!(Int64Array, Cell::Int(number) => Some(*number))),
            DataType::Float64 => Arc::new(array!(Float64Array, Cell::Float(number) => Some(*number))),
            DataType::Boolean => Arc::new(array!(BooleanArray, Cell::Bool(flag) => Some(*flag))),
            DataType::Binary => Arc::new(array!(BinaryArray, Cell::Bytes(bytes) => Some(bytes))),
            exact @ DataType::Decimal128(..) => Arc::new(
                array!(Decimal128Array, Cell::Decimal(text) => unscaled(text)).with_data_type(exact.clone()),
            ),
            exact @ DataType::Timestamp(..) => Arc::new(
                array!(TimestampMicrosecondArray, Cell::Timestamp(time) => Some(time.as_microsecond()))
                    .with_data_type(exact.clone()),
            ),
            _ => Arc::new(array!(StringArray, Cell::Text(text) | Cell::Json(text) => Some(text))),
        }
    };
    RecordBatch::try_new(Arc::clone(schema), schema.fields().iter().enumerate().map(column).collect())
        .map_err(Cause::new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_timestamp_and_non_finite_floats_are_kept() {
        let columns = vec![("until".into(), Kind::Timestamp), ("ratio".into(), Kind::Float)];
        let output = OutputTable {
            name: "rows".into(),
            source: crate::builtin_sinks::support::rows::Source::Messages,
            columns,
        };
        let until = crate::message::UtcTime::parse("9999-12-31T23:59:59.9999999Z").unwrap();
        let cells = vec![Cell::Timestamp(until), Cell::Float(f64::NAN)];
        let row = Row { table_index: 0, key: crate::message::DeliveryKey::digest(&[]), cells };
        let batch = batch(&schema(&output).into(), &[&row]).unwrap();
        let times: &TimestampMicrosecondArray = batch.column(0).as_any().downcast_ref().unwrap();
        let ratios: &Float64Array = batch.column(1).as_any().downcast_ref().unwrap();
        assert_eq!(times.value(0), 253_402_300_799_999_999);
        assert!(ratios.value(0).is_nan());
    }

    #[test]
    fn a_decimal_is_kept_exactly_or_not_at_all() {
        assert_eq!(unscaled("-12.50"), Some(-12_500_000_000));
        assert_eq!(unscaled(&"9".repeat(29)).map(i128::ilog10), Some(37));
        assert_eq!([unscaled("0.0000000001"), unscaled(&format!("1{}", "0".repeat(29)))], [None, None]);
    }
}
