//! PostgreSQL's quarantine table as records again.
//!
//! It is read a page at a time. One long query would outlast a `statement_timeout`, and would keep a pooler's
//! connection from the replay's own writes.

use std::pin::pin;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use super::Database;
use super::errors::classify_setup;
use super::schema::execute_with_schema_lock;
use crate::builtin_sinks::sql::archive::{
    JOURNAL, create_journal, line, record_columns, select, since_condition,
};
use crate::message::Cause;
use crate::sink::{Line, Outcome, QuarantineStore};

const MAX_PAGE_ROWS: usize = 500;
const MAX_PAGE_BYTES: i64 = 8 << 20;

impl Database {
    /// A table that is not there yet gives the default.
    async fn read<T: Default>(
        &self,
        query: impl AsyncFnOnce(&Client) -> Result<T, Error>,
    ) -> Result<T, Cause> {
        let read = async |client: &Client| match query(client).await {
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(T::default()),
            result => result.map_err(|error| classify_setup(&error)),
        };
        async { self.connect().await?.run(read).await }.await.map_err(Outcome::into_cause)
    }
}

/// The delivery keys of each page.
async fn list_pages(client: &Client, since: Option<Timestamp>) -> Result<Vec<Vec<String>>, Error> {
    let columns = "delivery_key, coalesce(octet_length(data_bytes), octet_length(data_text), 0)::bigint";
    let rows =
        client.query_typed_raw(&select(columns, &since_condition(since)), [(0, Type::INT4); 0]).await?;
    let mut rows = pin!(rows);
    let mut pages = Vec::new();
    let mut page = Vec::new();
    let mut page_bytes = 0;
    while let Some(row) = rows.try_next().await? {
        page.push(row.try_get(0)?);
        page_bytes += row.try_get::<_, i64>(1)?;
        if page.len() == MAX_PAGE_ROWS || page_bytes >= MAX_PAGE_BYTES {
            pages.push(std::mem::take(&mut page));
            page_bytes = 0;
        }
    }
    pages.extend((!page.is_empty()).then_some(page));
    Ok(pages)
}

async fn read_page(client: &Client, keys: Vec<String>) -> Result<Vec<Line>, Error> {
    let columns = record_columns(|column| match column.ends_with("_time") {
        true => format!("to_json({column}) #>> '{{}}'"),
        false => format!("{column}::text"),
    });
    let rows =
        client.query_typed(&select(&columns, "delivery_key = ANY($1)"), &[(&keys, Type::TEXT_ARRAY)]).await?;
    rows.into_iter().map(|row| line(|index| row.try_get(index), |index| row.try_get(index))).collect()
}

async fn append_to_journal(client: &Client, lines: &str) -> Result<(), Outcome> {
    let statement = format!("INSERT INTO {JOURNAL} VALUES ($1)");
    let insert = async || client.execute_typed(&statement, &[(&lines, Type::TEXT)]).await;
    let inserted = match insert().await {
        Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => {
            execute_with_schema_lock(client, &create_journal()).await.map_err(|error| {
                let cause = classify_setup(&error).into_cause();
                Outcome::Blocked(Cause::new(format!("{cause}. Run: {};", create_journal())))
            })?;
            insert().await
        }
        inserted => inserted,
    };
    inserted.map(drop).map_err(|error| classify_setup(&error))
}

impl QuarantineStore for Database {
    fn lines(&self, since: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>> {
        let pages = stream::once(self.read(async move |client| list_pages(client, since).await));
        pages
            .map_ok(|pages| stream::iter(pages).map(Ok))
            .try_flatten()
            .and_then(|keys| self.read(async move |client| read_page(client, keys).await))
            .map_ok(|lines| stream::iter(lines).map(Ok))
            .try_flatten()
            .boxed()
    }

    fn journal(&self) -> BoxFuture<'_, Result<String, Cause>> {
        Box::pin(self.read(async |client| {
            let rows = client.query_typed(&format!("SELECT lines FROM {JOURNAL}"), &[]).await?;
            rows.iter().map(|row| row.try_get::<_, &str>(0)).collect()
        }))
    }

    fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>> {
        let append = async move {
            self.connect().await?.run(async |client| append_to_journal(client, &lines).await).await
        };
        Box::pin(async { append.await.map_err(Outcome::into_cause) })
    }
}
