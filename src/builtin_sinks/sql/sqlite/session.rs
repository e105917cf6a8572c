//! One connection to a SQLite file.
//!
//! A commit goes to the write-ahead log, a second file that stays behind when the database is moved or copied. So
//! each write is also checkpointed into the database before its ack.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::fmt::temporal::DateTimePrinter;
use rusqlite::types::Assign;
use rusqlite::{Connection, ErrorCode, ToSql, TransactionBehavior, params_from_iter};

use super::schema::{Sqlite, describe};
use crate::builtin_sinks::sql::{DELIVERY_KEY, Layout, Plan, Row, TableBatch};
use crate::message::{Cause, Cell, UtcTime};
use crate::sink::Outcome;

/// How long to wait for another process's transaction.
pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Session {
    pub(super) connection: Connection,
    path: PathBuf,
    inode: u64,
    /// Whether a reader kept rows in the log at the last checkpoint.
    pub(super) has_rows_in_log: bool,
    /// For each layout, once its table is known to fit.
    inserts: Vec<Option<String>>,
}

impl Session {
    pub(super) fn open(path: &Path) -> Result<Self, Failure> {
        let blocked = |error: &dyn std::error::Error| {
            Failure(Outcome::Blocked(Cause::new(format!("cannot open {}: {error}", path.display()))))
        };
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| blocked(&error))?;
        keep_orphaned_log(path).map_err(|error| blocked(&error))?;
        let connection = Connection::open(path).map_err(|error| blocked(&error))?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // NORMAL can lose commits when the power fails.
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -16384",
        )?;
        connection.set_prepared_statement_cache_capacity(256);
        let inode = fs::metadata(path).map_err(|error| blocked(&error))?.ino();
        Ok(Self { connection, path: path.into(), inode, has_rows_in_log: false, inserts: Vec::new() })
    }

    /// Whether the file was moved, deleted or replaced. Rows written to it would be acked and never seen.
    pub(super) fn has_moved(&self) -> bool {
        fs::metadata(&self.path).ok().is_none_or(|metadata| metadata.ino() != self.inode)
    }

    /// Copies the log into the database, as far as other programs' transactions allow without waiting.
    pub(super) fn checkpoint(&mut self) -> Result<(), Failure> {
        self.has_rows_in_log = true;
        let is_incomplete = |row: &rusqlite::Row<'_>| {
            Ok(row.get::<_, bool>("busy")? || row.get::<_, i64>("checkpointed")? < row.get("log")?)
        };
        self.has_rows_in_log =
            self.connection.prepare_cached("PRAGMA wal_checkpoint(PASSIVE)")?.query_row([], is_incomplete)?;
        Ok(())
    }

    /// Copies all of the log into the open file, wherever that is now, and empties the log. SQLite does neither when
    /// it closes a file that has moved.
    pub(super) fn drain_log(&self) -> Result<(), Failure> {
        match self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))? {
            false => Ok(()),
            true => Err(Failure(Outcome::Retry(Cause::new(format!(
                "{} was moved, and another program's transaction keeps its last rows in the write-ahead log",
                self.path.display()
            ))))),
        }
    }

    /// Makes the next write read the catalog again.
    pub(super) fn forget_tables(&mut self) {
        self.inserts.clear();
    }

    pub(super) fn prepare(&mut self, plan: &Plan, index: usize) -> Result<(), Failure> {
        self.inserts.resize(plan.layouts.len(), None);
        if self.inserts[index].is_none() {
            let layout = &plan.layouts[index];
            let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let changes = layout.changes::<Sqlite>(&describe(&transaction, &layout.name)?, plan.create);
            let changes = changes.map_err(|cause| Failure(Outcome::Blocked(cause.limit_to_table())))?;
            let changed = transaction.execute_batch(&changes.join(";")).and_then(|()| transaction.commit());
            changed.map_err(|error| {
                Failure(
                    Outcome::Blocked(Cause::new(format!("cannot prepare table {:?}: {error}", layout.name)))
                        .limit_to_table(),
                )
            })?;
            self.inserts[index] =
                Some(layout.insert(&format!("VALUES ({})", vec!["?"; layout.columns.len()].join(", "))));
        }
        Ok(())
    }

    /// Gives the number of rows that were there already.
    pub(super) fn write(&mut self, plan: &Plan, batch: &[Arc<Row>]) -> Result<usize, Failure> {
        let tables = plan.group_by_table(batch);
        tables.iter().try_for_each(|table| self.prepare(plan, table.index))?;
        match self.insert(&tables) {
            Ok(duplicate_count) => {
                self.checkpoint()?;
                Ok(duplicate_count)
            }
            Err(Failure(Outcome::Rejected(cause))) => {
                // A new NOT NULL column that pushweir does not write is no fault of the row.
                self.forget_tables();
                tables.iter().try_for_each(|table| self.prepare(plan, table.index))?;
                Err(Failure(Outcome::Rejected(cause)))
            }
            Err(failure) => Err(failure),
        }
    }

    fn insert(&mut self, tables: &[TableBatch<'_>]) -> Result<usize, Failure> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut duplicate_count = 0;
        for TableBatch { index, layout, rows } in tables {
            let mut insert =
                transaction.prepare_cached(self.inserts[*index].as_deref().unwrap_or_default())?;
            let mut delete = layout
                .delete_corrected("= ?")
                .map(|delete| transaction.prepare_cached(&delete))
                .transpose()?;
            for row in rows {
                if let Some(delete) = &mut delete {
                    delete.execute([Bound(&row.cells[DELIVERY_KEY])])?;
                }
                if insert.execute(params_from_iter(row.cells.iter().map(Bound)))? > 0 {
                    continue;
                }
                if !has_stored_row(&transaction, layout, row)? {
                    let summary =
                        "a trigger or an ON CONFLICT IGNORE constraint of its table discarded the row";
                    return Err(Failure(Outcome::Rejected(Cause::new(summary))));
                }
                duplicate_count += usize::from(!layout.is_history);
            }
        }
        transaction.commit()?;
        Ok(duplicate_count)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.has_moved() {
            // If this fails, the next session keeps the log.
            let _ = self.drain_log();
        }
    }
}

fn has_stored_row(connection: &Connection, layout: &Layout, row: &Row) -> rusqlite::Result<bool> {
    let mut select = connection.prepare_cached(&layout.select_stored(|index| format!("?{}", index + 1)))?;
    let parameter_count = select.parameter_count();
    select.exists(params_from_iter(row.cells.iter().take(parameter_count).map(Bound)))
}

/// A log without its database may hold rows of a file that was moved while pushweir was not running. SQLite would
/// delete it on creating the new database.
fn keep_orphaned_log(path: &Path) -> io::Result<()> {
    let add_suffix = |suffix: &str| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        PathBuf::from(name)
    };
    if fs::exists(path)? {
        return Ok(());
    }
    let log = add_suffix("-wal");
    if fs::metadata(&log).is_ok_and(|metadata| metadata.len() > 0) {
        let kept = add_suffix(&format!("-wal.{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%6fZ")));
        fs::rename(&log, &kept)?;
        tracing::warn!(
            event = "sqlite_log_kept",
            "{} is gone, and its write-ahead log is kept as {}. If the database was moved to FILE and has not been \
             written since, rename the log to FILE-wal to get its last rows",
            path.display(),
            kept.display()
        );
    }
    // Another connection to the moved file may still use both, so the new database must get its own.
    for path in [log, add_suffix("-shm")] {
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// With all nine places, so that text order is time order.
pub(super) fn sortable(time: UtcTime) -> String {
    DateTimePrinter::new().precision(Some(9)).datetime_to_string(&time.to_datetime()) + "Z"
}

struct Bound<'a>(&'a Cell);

impl ToSql for Bound<'_> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        match self.0 {
            Cell::Null => parameter.assign_null(),
            Cell::Text(text) | Cell::Decimal(text) | Cell::Json(text) => text.to_sql(parameter),
            Cell::Int(number) => number.to_sql(parameter),
            Cell::Bool(flag) => flag.to_sql(parameter),
            Cell::Float(number) => number.to_sql(parameter),
            Cell::Bytes(bytes) => bytes.to_sql(parameter),
            Cell::Timestamp(time) => sortable(*time).into_sql(parameter),
        }
    }
}

pub(super) struct Failure(pub(super) Outcome);

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        Self(match error.sqlite_error_code() {
            // A trigger's message can quote the row.
            Some(ConstraintViolation | TooBig | TypeMismatch) => Outcome::Rejected(
                Cause::new("the row breaks a constraint of its table").with_detail(error.to_string()),
            ),
            Some(DiskFull | ReadOnly | PermissionDenied | CannotOpen | NotADatabase | DatabaseCorrupt) => {
                Outcome::Blocked(Cause::new(error))
            }
            _ => Outcome::Retry(Cause::new(error)),
        })
    }
}
