//! SQLite's quarantine table as records again.

use std::path::{Path, PathBuf};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};
use tokio::sync::mpsc;

use super::session::BUSY_TIMEOUT;
use crate::builtin_sinks::sql::archive::{
    JOURNAL, create_journal, line, record_columns, select, since_condition,
};
use crate::builtin_sinks::support::rows::QUARANTINE;
use crate::message::Cause;
use crate::sink::{Line, QuarantineStore};

pub(super) struct SqliteQuarantineStore(pub(super) PathBuf);

/// `None` if the database or the table is not there yet.
fn open_sqlite(path: &Path, table: &str) -> rusqlite::Result<Option<Connection>> {
    if !path.exists() {
        return Ok(None);
    }
    let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection.table_exists(None::<&str>, table)?.then_some(connection))
}

impl SqliteQuarantineStore {
    fn failed(&self) -> impl Fn(rusqlite::Error) -> Cause {
        |error| Cause::new(format!("{}: {error}", self.0.display()))
    }
}

impl QuarantineStore for SqliteQuarantineStore {
    fn lines(&self, since: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>> {
        let path = self.0.clone();
        let (sender, mut receiver) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let read = || {
                let Some(connection) = open_sqlite(&path, QUARANTINE)? else { return Ok(()) };
                let columns = record_columns(|column| format!("CAST({column} AS TEXT)"));
                let mut statement = connection.prepare(&select(&columns, &since_condition(since)))?;
                let mut lines = statement.query_map([], |row| line(|at| row.get(at), |at| row.get(at)))?;
                // The reader may have had enough.
                let _ = lines.try_for_each(|line| sender.blocking_send(line).map_err(drop));
                Ok(())
            };
            read().or_else(|error| sender.blocking_send(Err(error)).map_err(drop))
        });
        stream::poll_fn(move |context| receiver.poll_recv(context)).map_err(self.failed()).boxed()
    }

    fn journal(&self) -> BoxFuture<'_, Result<String, Cause>> {
        let read = || {
            let Some(connection) = open_sqlite(&self.0, JOURNAL)? else { return Ok(String::new()) };
            let mut statement = connection.prepare(&format!("SELECT lines FROM {JOURNAL}"))?;
            statement.query_map([], |row| row.get::<_, String>(0))?.collect()
        };
        Box::pin(async move { read().map_err(self.failed()) })
    }

    fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>> {
        let write = move || {
            let connection =
                open_sqlite(&self.0, QUARANTINE)?.ok_or(rusqlite::Error::InvalidPath(self.0.clone()))?;
            connection.execute_batch(&format!("PRAGMA synchronous = FULL; {}", create_journal()))?;
            connection.execute(&format!("INSERT INTO {JOURNAL} VALUES (?)"), [&lines]).map(drop)
        };
        Box::pin(async move { write().map_err(self.failed()) })
    }
}
