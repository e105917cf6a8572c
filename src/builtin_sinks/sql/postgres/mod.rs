//! `type = "postgres"`: rows in PostgreSQL, directly or behind a connection pooler.

mod archive;
mod errors;
mod insert;
mod pool;
mod schema;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use rustls::RootCertStore;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::statements::TRIM_STEP;
use super::{Plan, Row, TRIM_INTERVAL, TableBatch, config};
use crate::builtin_sinks::support::rows::find_column;
use crate::message::{Cause, Cell, Payload, Record};
use crate::settings::Secret;
use crate::sink::{Invalid, Limits, Outcome, Probed, Setup, Sink, Written};
use errors::{classify_setup, classify_write};
use pool::{Connection, Pool};

/// The server's parser runs out of stack at about ten times this.
const MAX_JSON_DEPTH: usize = 1000;

config! {
    /// Writes rows to PostgreSQL.
    struct PostgresConfig {
        /// Such as "postgres://user@host/database", or "host=/cloudsql/PROJECT:REGION:INSTANCE user=… dbname=…".
        url: Secret,
        /// The password, if it is not in the URL.
        password: Option<Secret>,
        /// PEM certificates to trust in place of the system's.
        ca_file: Option<PathBuf>,
    }
}

pub(in crate::builtin_sinks) struct PostgresSink(Arc<Database>);

struct Database {
    plan: Plan,
    settings: tokio_postgres::Config,
    roots: Option<RootCertStore>,
    pool: OnceLock<Result<Pool, Cause>>,
    /// For each layout, whether its table is known to fit.
    is_ready: Vec<AtomicBool>,
}

impl Sink for PostgresSink {
    type Config = PostgresConfig;
    type Item = Row;

    fn new(config: PostgresConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let plan = Plan::new(&config.options(), setup);
        let url = setup.secret("url", &config.url).unwrap_or("host=localhost".into());
        let password = config.password.and_then(|password| setup.secret("password", &password));
        let roots =
            config.ca_file.and_then(|path| setup.secret_file("ca_file", &path)).map(|pem| pool::roots(&pem));
        let settings = pool::settings(&url, password)?;
        let roots = roots.transpose()?;
        let is_ready = plan.layouts.iter().map(|_| AtomicBool::new(false)).collect();
        let database = Arc::new(Database { plan, settings, roots, pool: OnceLock::new(), is_ready });
        setup.archive = Some(Arc::clone(&database) as _);
        Ok(Self(database))
    }

    /// The writers then hold half of an instance's 1,000 requests while the rest are prepared. With larger batches,
    /// the database and the instance take turns to wait.
    fn limits(&self) -> Limits {
        Limits { max_messages: 125, ..Limits::default() }
    }

    /// The database is not waited for: while it is down, other routes must work.
    async fn open(&self) -> Result<(), Cause> {
        self.0.pool().map_err(Clone::clone)?;
        tokio::spawn(maintain_tables(Arc::downgrade(&self.0)));
        Ok(())
    }

    fn encode(&self, record: &Record<'_>) -> Result<Row, Cause> {
        let row = self.0.plan.output_tables.row(record, holds)?;
        let has_nul = |cell: &Cell| matches!(cell, Cell::Text(text) if !holds(Payload::Text(text)));
        match find_column(record, has_nul) {
            Some(name) => {
                Err(Cause::new(format!("column {name:?} holds a NUL, which PostgreSQL's text cannot")))
            }
            None => Ok(row),
        }
    }

    async fn write(&self, batch: Vec<Arc<Row>>) -> Written {
        let written = async {
            self.0
                .connect()
                .await?
                .run(async |client| self.0.write(client, &batch).await.map_err(Outcome::limit_to_table))
                .await
        };
        written.await.unwrap_or_else(Written::All)
    }

    async fn probe(&self) -> Probed {
        let check_tables = async |client: &Client| {
            for layout in &self.0.plan.layouts {
                schema::plan_changes(client, layout, self.0.plan.create).await?;
            }
            Ok(())
        };
        let checked = async { self.0.connect().await?.run(check_tables).await };
        Probed::of(checked.await, "the database takes the credentials, and its tables can keep the rows")
    }
}

/// Makes the tables ready before the first message, and then trims them.
async fn maintain_tables(database: Weak<Database>) {
    if let Some(database) = database.upgrade() {
        for (index, layout) in database.plan.layouts.iter().enumerate() {
            let prepare = async |client: &Client| database.prepare(client, index).await;
            if let Err(outcome) = async { database.connect().await?.run(prepare).await }.await {
                tracing::error!(
                    event = "table_not_ready",
                    "cannot prepare table {:?} yet: {}",
                    layout.name,
                    outcome.into_cause()
                );
            }
        }
    }
    while let Some(database) = database.upgrade().filter(|database| database.plan.trims()) {
        if let Err(outcome) = database.trim().await {
            crate::telemetry::log_trim_failed(&outcome.into_cause());
        }
        drop(database);
        tokio::time::sleep(TRIM_INTERVAL).await;
    }
}

impl Database {
    fn pool(&self) -> Result<&Pool, &Cause> {
        self.pool.get_or_init(|| Pool::new(&self.settings, self.roots.as_ref())).as_ref()
    }

    async fn connect(&self) -> Result<Connection, Outcome> {
        self.pool().map_err(|cause| Outcome::Blocked(cause.clone()))?.connect().await
    }

    async fn prepare(&self, client: &Client, index: usize) -> Result<(), Outcome> {
        if !self.is_ready[index].load(Ordering::Relaxed) {
            schema::apply_changes(client, &self.plan.layouts[index], self.plan.create).await?;
            self.is_ready[index].store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Makes the next write read the catalog again, since a table may have been dropped or altered.
    fn invalidate(&self, tables: &[TableBatch<'_>]) {
        tables.iter().for_each(|table| self.is_ready[table.index].store(false, Ordering::Relaxed));
    }

    async fn write(&self, client: &Client, batch: &[Arc<Row>]) -> Result<Written, Outcome> {
        let mut tables = self.plan.group_by_table(batch);
        for table in &mut tables {
            self.prepare(client, table.index).await?;
            // Instances that insert the same keys in the same order cannot deadlock. Own keys are sorted in SQL.
            if !table.layout.has_own_key() {
                table.rows.sort_unstable_by_key(|row| row.key);
                table.rows.dedup_by_key(|row| row.key);
            }
        }
        let inserted = match insert::insert(client, &tables).await {
            Ok(Some(inserted)) => inserted,
            Ok(None) => return Err(Outcome::Retry(Cause::new("the database gave no result for the insert"))),
            Err(error) => return Err(self.diagnose(client, &tables, &error).await),
        };
        let mut written_count = 0;
        let mut discarded = HashSet::new();
        for (table, &row_count) in tables.iter().zip(&inserted.row_counts) {
            written_count += if table.layout.is_history { 0 } else { row_count };
            if inserted.are_tables_plain {
                continue;
            }
            let tree = schema::inspect_tree(client, table.layout).await?;
            if let Some(table) = &tree.unlogged_table {
                self.invalidate(&tables);
                return Err(schema::block_unlogged(table));
            }
            if tree.has_triggers && row_count < table.rows.len() {
                let keys = insert::find_discarded(client, table).await;
                discarded.extend(keys.map_err(|error| classify_setup(&error))?);
            }
        }
        if discarded.is_empty() {
            return Ok(Written::Stored { duplicates: batch.len().saturating_sub(written_count) });
        }
        let to_outcome = |row: &Arc<Row>| match discarded.contains(&row.key.to_string()) {
            true => Outcome::Rejected(Cause::new("a trigger of its table discarded the row")),
            false => Outcome::Stored,
        };
        Ok(Written::Each(batch.iter().map(to_outcome).collect()))
    }

    async fn diagnose(
        &self,
        client: &Client,
        tables: &[TableBatch<'_>],
        error: &tokio_postgres::Error,
    ) -> Outcome {
        let outcome = classify_write(error);
        if error.code() == Some(&SqlState::NOT_NULL_VIOLATION) {
            // A new NOT NULL column that pushweir does not write is no fault of the row.
            self.invalidate(tables);
            for table in tables {
                if let Err(outcome) = self.prepare(client, table.index).await {
                    return outcome;
                }
            }
        } else if !matches!(outcome, Outcome::Rejected(_)) {
            self.invalidate(tables);
        }
        outcome
    }

    async fn trim(&self) -> Result<(), Outcome> {
        let trim = async |client: &Client| {
            for statement in self.plan.layouts.iter().flat_map(|layout| layout.trims(|time| time.to_string()))
            {
                while client.execute_typed(&statement, &[]).await.map_err(|error| classify_setup(&error))?
                    == TRIM_STEP as u64
                {}
            }
            Ok(())
        };
        self.connect().await?.run(trim).await
    }
}

fn holds(payload: Payload<'_>) -> bool {
    match payload {
        Payload::Text(text) => memchr::memchr(0, text.as_bytes()).is_none(),
        Payload::Json(json) if json.len() > 2 * MAX_JSON_DEPTH => {
            let step = |depth: usize, byte| match byte {
                b'[' | b'{' => Some(depth + 1).filter(|&depth| depth <= MAX_JSON_DEPTH),
                b']' | b'}' => Some(depth.saturating_sub(1)),
                _ => Some(depth),
            };
            json.bytes().try_fold(0, step).is_some()
        }
        _ => true,
    }
}
