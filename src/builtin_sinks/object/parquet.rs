//! Rows as a Parquet file.

use std::sync::Arc;

use arrow_schema::extension::Json;
use arrow_schema::{Field, Schema};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

use super::{Content, Part};
use crate::builtin_sinks::support::arrow;
use crate::builtin_sinks::support::rows::{OutputTable, OutputTables};
use crate::message::{Cause, Kind};

/// The parts are rows of one output table.
pub(super) async fn file(
    output_tables: &Arc<OutputTables>,
    parts: &[Arc<Part>],
    compress: bool,
) -> Result<Vec<u8>, Cause> {
    let output_tables = Arc::clone(output_tables);
    let parts = parts.to_vec();
    let work = move || encode(&output_tables.0[parts[0].table_index], &parts, compress);
    tokio::task::spawn_blocking(work).await.map_err(Cause::new)?
}

fn encode(output: &OutputTable, parts: &[Arc<Part>], compress: bool) -> Result<Vec<u8>, Cause> {
    let compression =
        if compress { Compression::ZSTD(Default::default()) } else { Compression::UNCOMPRESSED };
    let mut properties = WriterProperties::builder().set_compression(compression);
    let mut fields = Vec::new();
    for (field, (name, kind)) in arrow::schema(output).fields().iter().zip(&output.columns) {
        // Whole payloads seldom repeat, and are not searched by range.
        if matches!(kind, Kind::Json | Kind::Bytes) || name == "data_text" {
            properties = properties
                .set_column_dictionary_enabled(name.clone().into(), false)
                .set_column_statistics_enabled(name.clone().into(), EnabledStatistics::None);
        }
        let field = Field::clone(field);
        fields.push(if *kind == Kind::Json { field.with_extension_type(Json::default()) } else { field });
    }
    let rows =
        parts.iter().filter_map(|part| if let Content::Row(row) = &part.content { Some(row) } else { None });
    let batch = arrow::batch(&Schema::new(fields).into(), &rows.collect::<Vec<_>>())?;
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).map_err(Cause::new)?;
    writer.write(&batch).and_then(|()| writer.into_inner()).map_err(Cause::new)
}
