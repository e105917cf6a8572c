//! `type = "sqlite"`: rows in a local database.

mod archive;
mod schema;
mod session;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;

use super::statements::TRIM_STEP;
use super::{Plan, Row, TRIM_INTERVAL, config};
use crate::builtin_sinks::file;
use crate::builtin_sinks::support::lines;
use crate::builtin_sinks::support::rows::find_column;
use crate::message::{Cause, Cell, Record};
use crate::sink::{Invalid, Limits, Outcome, Probed, Setup, Sink, Written};
use archive::SqliteQuarantineStore;
use session::{Failure, Session, sortable};

/// How soon rows that a reader kept in the write-ahead log follow into the database.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

config! {
    /// Writes rows to a local SQLite database.
    struct SqliteConfig {
        /// The database file, relative to the configuration file. Its directory is created.
        path: PathBuf,
        /// Says that the path is on a mounted volume, which Cloud Run requires. Default: false.
        #[serde(default)]
        on_volume: bool,
    }
}

pub(in crate::builtin_sinks) struct SqliteSink {
    plan: Arc<Plan>,
    database: Arc<Mutex<Database>>,
}

struct Database {
    path: PathBuf,
    plan: Arc<Plan>,
    /// Dropped after most failures, so that the next write looks at the file and its tables afresh.
    session: Option<Session>,
}

impl Sink for SqliteSink {
    type Config = SqliteConfig;
    type Item = Row;

    fn new(config: SqliteConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        // Absolute, so that ":memory:" and "file:…" are only names of files.
        let path = std::path::absolute(setup.output_path("path", &config.path, config.on_volume));
        let path = path.map_err(|error| Invalid::new("path", error))?;
        let plan = Arc::new(Plan::new(&config.options(), setup));
        setup.archive = Some(Arc::new(SqliteQuarantineStore(path.clone())));
        Ok(Self {
            database: Arc::new(Mutex::new(Database { path, plan: Arc::clone(&plan), session: None })),
            plan,
        })
    }

    fn limits(&self) -> Limits {
        Limits { concurrency: 1, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        run_exclusively(&self.database, |session, plan| {
            for index in 0..plan.layouts.len() {
                // Its routes get the same answer, and other tables' routes work.
                if let Err(Failure(Outcome::Blocked(cause) | Outcome::Retry(cause))) =
                    session.prepare(plan, index)
                {
                    tracing::error!(event = "table_not_ready", "{cause}");
                }
            }
            Ok(())
        })
        .await
        .map_err(|Failure(outcome)| outcome.into_cause())?;
        tokio::spawn(repeat_checkpoints(Arc::downgrade(&self.database)));
        if self.plan.trims() {
            tokio::spawn(trim(Arc::downgrade(&self.database)));
        }
        Ok(())
    }

    fn encode(&self, record: &Record<'_>) -> Result<Row, Cause> {
        match find_column(record, |cell| matches!(cell, Cell::Float(number) if number.is_nan())) {
            Some(name) => Err(Cause::new(format!(
                "column {name:?} is NaN, which SQLite would store as NULL; make the column text to keep it"
            ))),
            None => self.plan.output_tables.row(record, |_| true),
        }
    }

    async fn write(&self, batch: Vec<Arc<Row>>) -> Written {
        match run_exclusively(&self.database, move |session, plan| session.write(plan, &batch)).await {
            Ok(duplicates) => Written::Stored { duplicates },
            Err(Failure(outcome)) => outcome.into(),
        }
    }

    async fn flush(&self) {
        finish_checkpoint(&self.database).await;
    }

    async fn probe(&self) -> Probed {
        file::probe(&self.database.lock().await.path)
    }
}

async fn run_exclusively<T: Send + 'static>(
    database: &Arc<Mutex<Database>>,
    work: impl FnOnce(&mut Session, &Plan) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let run = |database: &mut Database| {
        if let Some(session) = database.session.as_ref().filter(|session| session.has_moved()) {
            // A new database at the path would take over the old one's log.
            session.drain_log()?;
            database.session = None;
        }
        let mut session = database.session.take().map_or_else(|| Session::open(&database.path), Ok)?;
        let result = work(&mut session, &database.plan);
        let is_usable = match &result {
            Ok(_) | Err(Failure(Outcome::Rejected(_))) => true,
            Err(Failure(outcome)) => outcome.cause().is_some_and(Cause::is_limited_to_table),
        };
        if !is_usable {
            session.forget_tables();
        }
        // Only this connection could take the log's rows to a file that is moved.
        database.session = (is_usable || session.has_rows_in_log).then_some(session);
        result
    };
    lines::run_exclusively(database, move |database| Ok(run(database)))
        .await
        .map_err(|error| Failure(Outcome::Retry(Cause::new(error))))?
}

async fn finish_checkpoint(database: &Arc<Mutex<Database>>) {
    if database.lock().await.session.as_ref().is_some_and(|session| session.has_rows_in_log) {
        // The rows are durable in the log, and a failure shows in the next write.
        let _ = run_exclusively(database, |session, _| session.checkpoint()).await;
    }
}

async fn repeat_checkpoints(database: Weak<Mutex<Database>>) {
    loop {
        tokio::time::sleep(CHECKPOINT_INTERVAL).await;
        let Some(database) = database.upgrade() else { return };
        finish_checkpoint(&database).await;
    }
}

async fn trim(database: Weak<Mutex<Database>>) {
    let mut has_more = false;
    loop {
        tokio::time::sleep(if has_more { Duration::ZERO } else { TRIM_INTERVAL }).await;
        let Some(database) = database.upgrade() else { return };
        let trimmed = run_exclusively(&database, |session, plan| {
            let statements =
                plan.layouts.iter().flat_map(|layout| layout.trims(|time| sortable(time.into())));
            statements
                .map(|statement| session.connection.execute(&statement, []))
                .try_fold(0, |limit, count| Ok(count?.max(limit)))
        });
        has_more = trimmed
            .await
            .inspect_err(|Failure(outcome)| crate::telemetry::log_trim_failed(&outcome.clone().into_cause()))
            .is_ok_and(|limit| limit == TRIM_STEP);
    }
}
