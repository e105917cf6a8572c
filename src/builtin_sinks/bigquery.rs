//! `type = "bigquery"`: rows through the Storage Write API's default stream.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::SchemaRef;
use futures_util::future::join_all;
use google_cloud_bigquery::client::Write;
use google_cloud_bigquery::error::AppendError;
use google_cloud_bigquery::model::{ArrowRecordBatch, ArrowSchema};
use google_cloud_bigquery::write::DefaultWriter;
use google_cloud_bigquery::write::format::Arrow;
use google_cloud_gax::retry_policy::NeverRetry;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::support::arrow;
use super::support::google::{self, Advice};
use super::support::rows::{self, OutputTable, OutputTables, Row};
use crate::gcp::{Access, explain};
use crate::message::{Cause, Cell, Kind, Record};
use crate::net::chain;
use crate::sink::{Encoded, Invalid, Outcome, Probed, Setup, Sink, Written};

/// A request must be under 20 MB.
const MAX_ROW_BYTES: usize = 19_000_000;

/// Appends rows to BigQuery tables. Needs the `bigquery` feature.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BigqueryConfig {
    /// Such as "my-project.events".
    dataset: String,
    /// The table for whole messages, from routes with no `table` of their own. Default: "messages".
    table: Option<String>,
    /// Such as a regional one. Default: Google's.
    endpoint: Option<String>,
    /// A Google credentials file. Default: Application Default Credentials.
    credentials_file: Option<PathBuf>,
    /// A service account to act as.
    impersonate: Option<String>,
}

pub(super) struct BigquerySink {
    output_tables: OutputTables,
    /// One for each output table.
    tables: Vec<Table>,
    access: Access,
    write_time: Duration,
    client: OnceCell<Write>,
}

struct Table {
    path: String,
    schema: SchemaRef,
    advice: Advice,
    writer: OnceCell<DefaultWriter<Arrow>>,
}

impl Sink for BigquerySink {
    type Config = BigqueryConfig;
    type Item = Row;

    fn new(config: BigqueryConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        rows::forbid_shape(setup);
        setup.caps.push((crate::sink::Capped::Bytes, MAX_ROW_BYTES, "BigQuery takes 20 MB a request"));
        let output_tables = OutputTables::new(config.table.as_deref(), setup);
        let is_plain = |name: &str| !name.is_empty() && !name.contains(['/', '`', '\\', ' ']);
        if let Some(output) =
            output_tables.0.iter().find(|output| !is_plain(&output.name) || output.name.contains('.'))
        {
            let message = format!(
                "{:?} is not a table's own name; the project and the dataset go in dataset",
                output.name
            );
            setup.report(Invalid::new("table", message));
        }
        let file = config.credentials_file.as_deref();
        let impersonate = config.impersonate.as_deref();
        let account = google::account("credentials_file", file, impersonate, setup);
        let access =
            Access::new(config.endpoint.as_deref().unwrap_or("bigquerystorage.googleapis.com"), account);
        let names = config.dataset.trim().rsplit_once(['.', ':']);
        let (project, dataset) =
            names.filter(|(project, dataset)| is_plain(project) && is_plain(dataset)).ok_or_else(|| {
                Invalid::new("dataset", "must be a project and a dataset, as in \"my-project.events\"")
            })?;
        let table = |output: &OutputTable| Table {
            path: format!("projects/{project}/datasets/{dataset}/tables/{}", output.name),
            schema: arrow::schema(output).into(),
            advice: advice(&format!("`{project}.{dataset}.{}`", output.name), output),
            writer: OnceCell::new(),
        };
        let tables = output_tables.0.iter().map(table).collect();
        let access = access.map_err(|why| Invalid::new("endpoint", why))?;
        Ok(Self { output_tables, tables, access, write_time: setup.write_time(), client: OnceCell::new() })
    }

    fn encode(&self, record: &Record<'_>) -> Result<Row, Cause> {
        let is_too_early =
            |cell: &Cell| matches!(cell, Cell::Timestamp(time) if time.to_datetime().year() < 1);
        if let Some(name) = rows::find_column(record, is_too_early) {
            return Err(Cause::new(format!(
                "column {name:?} is before the year 1, where BigQuery's TIMESTAMP starts"
            )));
        }
        let row = arrow::row(&self.output_tables, record)?;
        if row.size() > MAX_ROW_BYTES { Err(Cause::new("the row is over BigQuery's 20 MB")) } else { Ok(row) }
    }

    async fn write(&self, batch: Vec<Arc<Row>>) -> Written {
        let append = async |(table_index, table): (usize, &Table)| {
            let (indexes, rows): (Vec<_>, Vec<_>) = batch
                .iter()
                .map(Arc::as_ref)
                .enumerate()
                .filter(|(_, row)| row.table_index == table_index)
                .unzip();
            Some((self.append(table, rows.first().map(|_| &rows)?).await, indexes))
        };
        let mut appended: Vec<_> =
            join_all(self.tables.iter().enumerate().map(append)).await.into_iter().flatten().collect();
        if appended.len() == 1 {
            return appended.remove(0).0;
        }
        // Other tables have their rows by now, so those beside a culprit are split off and not all sent again.
        let mut outcomes = vec![Outcome::Retry(Cause::new("the row has no table")); batch.len()];
        for (written, indexes) in appended {
            let outcome = match written {
                Written::All(outcome) => outcome,
                Written::Culprits(mut culprits) => Outcome::Rejected(culprits.swap_remove(0).1),
                _ => continue,
            };
            indexes.into_iter().for_each(|index| outcomes[index] = outcome.clone());
        }
        Written::InGroups(outcomes)
    }

    /// A writer that shares its connection first asks for its table's stream, and sends nothing yet.
    async fn probe(&self) -> Probed {
        let result = async {
            for table in &self.tables {
                let stream = self.client().await?.open_default_stream(&table.path).with_multiplexing(true);
                let opened: Result<DefaultWriter<Arrow>, _> = stream.build_arrow(ArrowSchema::new()).await;
                opened.map_err(|error| {
                    match std::error::Error::source(&error).and_then(|source| source.downcast_ref()) {
                        Some(error) => table.advice.classify(error),
                        None => Outcome::Blocked(Cause::new(error)),
                    }
                })?;
            }
            Ok(())
        };
        Probed::of(result.await, "its tables exist, and the account can see them")
    }
}

impl BigquerySink {
    async fn client(&self) -> Result<&Write, Outcome> {
        let build = || {
            Write::builder()
                .with_endpoint(self.access.endpoint())
                .with_credentials(self.access.credentials())
                .build()
        };
        self.client.get_or_try_init(build).await.map_err(|error| Outcome::Blocked(Cause::new(chain(&error))))
    }

    async fn append(&self, table: &Table, rows: &[&Row]) -> Written {
        let sent = async {
            let batch = arrow::batch(&table.schema, rows).and_then(|batch| serialize(&batch));
            let (schema, rows) = batch.map_err(Outcome::Blocked)?;
            let stream = self.client().await?.open_default_stream(&table.path);
            let stream = stream.with_retry_policy(NeverRetry).with_attempt_timeout(self.write_time);
            let writer = table.writer.get_or_try_init(|| stream.build_arrow(schema)).await;
            Ok(writer.map_err(|error| Outcome::Blocked(Cause::new(error)))?.append(rows).send().await)
        };
        sent.await.map_or_else(Written::All, |answer| {
            answer.map_or_else(|error| table.classify(error), |_| Outcome::Stored.into())
        })
    }
}

impl Table {
    fn classify(&self, error: AppendError) -> Written {
        match error {
            AppendError::RowErrors { row_errors, .. } => {
                let cause = Cause::new("the row does not fit its table");
                let culprit = |error: google_cloud_bigquery::model::RowError| {
                    (error.index.try_into().unwrap_or(usize::MAX), cause.clone().with_detail(error.message))
                };
                Written::Culprits(row_errors.into_iter().map(culprit).collect())
            }
            AppendError::Rpc { source, .. } => match self.advice.classify(&source) {
                // An error that names no row is about the columns.
                Outcome::Rejected(_) => {
                    Outcome::Blocked(Cause::new(format!("{}; {}", explain(&source), self.advice.if_missing)))
                }
                other => other,
            }
            .limit_to_table()
            .into(),
            other => Outcome::Retry(Cause::new(other)).into(),
        }
    }
}

/// BigQuery takes the two messages of an IPC stream apart, and without its end.
fn serialize(batch: &RecordBatch) -> Result<(ArrowSchema, ArrowRecordBatch), Cause> {
    let buffer = Vec::with_capacity(batch.get_array_memory_size() + 4096);
    let mut writer = StreamWriter::try_new(buffer, batch.schema_ref()).map_err(Cause::new)?;
    let schema_size = writer.get_ref().len();
    writer.write(batch).map_err(Cause::new)?;
    let mut bytes = bytes::Bytes::from(std::mem::take(writer.get_mut()));
    // A copy, since the writer keeps the schema and would keep the whole buffer with it.
    let schema = ArrowSchema::new().set_serialized_schema(bytes.split_to(schema_size).to_vec());
    Ok((schema, ArrowRecordBatch::new().set_serialized_record_batch(bytes)))
}

fn advice(table: &str, output: &OutputTable) -> Advice {
    let column = |(name, kind): &(String, Kind)| {
        let kind = match kind {
            Kind::Text => "STRING".into(),
            Kind::Int => "INT64".into(),
            Kind::Float => "FLOAT64".into(),
            Kind::Decimal => "NUMERIC".into(),
            Kind::Bool | Kind::Timestamp | Kind::Json | Kind::Bytes => kind.name().to_uppercase(),
        };
        format!("`{}` {kind}", name.replace('\\', "\\\\").replace('`', "\\`"))
    };
    let columns = output.columns.iter().map(column).collect::<Vec<_>>().join(", ");
    Advice {
        if_missing: format!("the table must be as from: CREATE TABLE {table} ({columns})"),
        if_denied: format!(
            "check that {table} exists, and grant the sink's account roles/bigquery.dataEditor on it"
        ),
    }
}
