//! A batch as one unnamed statement, with an array for each column.
//!
//! Behind a connection pooler, each statement can reach another session. So the statement is its own transaction,
//! and rests on no prepared statement and no setting of the session.

use std::collections::HashSet;
use std::time::SystemTime;

use bytes::BytesMut;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Error};

use super::schema::Postgres;
use crate::builtin_sinks::sql::statements::{Dialect, quote};
use crate::builtin_sinks::sql::{DELIVERY_KEY, PUBLISH_TIME, TableBatch};
use crate::message::{Cell, Kind};

/// Local to the transaction, and set even if it is on: a reload can turn it off before the commit.
const REQUIRE_DURABLE_COMMIT: &str = "set_config('synchronous_commit', \
    coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)";

/// What a committed statement reports.
pub(super) struct Inserted {
    /// For each table, the rows that were inserted or updated.
    pub(super) row_counts: Vec<usize>,
    /// Whether every table is logged, and has no trigger and no partition. Only then is the result known to be final.
    pub(super) are_tables_plain: bool,
}

/// A statement's parameters, in order.
#[derive(Default)]
struct Parameters<'a>(Vec<(Box<dyn ToSql + Sync + Send + 'a>, Type)>);

impl<'a> Parameters<'a> {
    /// Gives the placeholder.
    fn push(&mut self, value: impl ToSql + Sync + Send + 'a, sql_type: Type) -> String {
        self.0.push((Box::new(value), sql_type));
        format!("${}", self.0.len())
    }

    /// Gives a placeholder for each of the table's columns.
    fn push_columns(&mut self, table: &TableBatch<'a>) -> Vec<String> {
        let push_column = |(index, (_, kind)): (usize, &(String, Kind))| {
            let cells: Vec<_> = table.rows.iter().map(|row| Bound(&row.cells[index])).collect();
            self.push(cells, array_type(*kind))
        };
        table.layout.columns.iter().enumerate().map(push_column).collect()
    }

    async fn query(&self, client: &Client, statement: &str) -> Result<Vec<tokio_postgres::Row>, Error> {
        let values =
            self.0.iter().map(|(value, sql_type)| (&**value as &(dyn ToSql + Sync), sql_type.clone()));
        client.query_typed(statement, &values.collect::<Vec<_>>()).await
    }
}

/// `None` if the server gave no result row.
pub(super) async fn insert(client: &Client, tables: &[TableBatch<'_>]) -> Result<Option<Inserted>, Error> {
    let mut parameters = Parameters::default();
    let mut steps = Vec::new();
    let mut counts = Vec::new();
    let mut checks = Vec::new();
    for (index, table) in tables.iter().enumerate() {
        let arrays = parameters.push_columns(table);
        let mut source = unnest(&arrays);
        if let Some(delete) = table.layout.delete_corrected(&format!("= ANY({})", arrays[DELIVERY_KEY])) {
            steps.push(format!("deleted{index} AS ({delete} RETURNING 1)"));
            // Reading the count makes the delete run before the insert.
            source += &format!(" WHERE (SELECT count(*) FROM deleted{index}) >= 0");
        }
        steps.push(format!(
            "written{index} AS ({} RETURNING 1)",
            table.layout.insert(&select(table, &source))
        ));
        counts.push(format!("(SELECT count(*) FROM written{index})"));
        checks.push(format!(
            "(SELECT relpersistence = 'p' AND NOT (relhastriggers OR relhassubclass) FROM pg_class \
             WHERE oid = to_regclass({}))",
            parameters.push(quote(&table.layout.name), Type::TEXT)
        ));
    }
    let statement = format!(
        "WITH {} SELECT ARRAY[{}], ({}) IS TRUE, {REQUIRE_DURABLE_COMMIT}",
        steps.join(", "),
        counts.join(", "),
        checks.join(" AND "),
    );
    // This ends only when the server is ready for the next query, so after the commit.
    let rows = parameters.query(client, &statement).await?;
    let read = |row: &tokio_postgres::Row| {
        Ok(Inserted {
            row_counts: row.try_get::<_, Vec<i64>>(0)?.into_iter().map(|count| count as usize).collect(),
            are_tables_plain: row.try_get(1)?,
        })
    };
    rows.first().map(read).transpose()
}

/// The delivery keys of the rows that the table has neither stored nor a reason to skip.
pub(super) async fn find_discarded(
    client: &Client,
    table: &TableBatch<'_>,
) -> Result<HashSet<String>, Error> {
    let mut parameters = Parameters::default();
    let statement = format!(
        "SELECT c{DELIVERY_KEY} FROM {} WHERE NOT EXISTS ({})",
        unnest(&parameters.push_columns(table)),
        table.layout.select_stored(|index| cast(table, index)),
    );
    parameters.query(client, &statement).await?.iter().map(|row| row.try_get(0)).collect()
}

/// The relation `batch`, with the columns `c0`, `c1` and so on, and `position`.
fn unnest(arrays: &[String]) -> String {
    let names: Vec<_> = (0..arrays.len()).map(|index| format!("c{index}")).collect();
    format!("unnest({}) WITH ORDINALITY AS batch ({}, position)", arrays.join(", "), names.join(", "))
}

fn cast(table: &TableBatch<'_>, index: usize) -> String {
    format!("batch.c{index}::{}", Postgres::type_of(table.layout.columns[index].1, table.layout))
}

fn select(table: &TableBatch<'_>, source: &str) -> String {
    let layout = table.layout;
    let values: Vec<_> = (0..layout.columns.len()).map(|index| cast(table, index)).collect();
    let rows = format!("{} FROM {source}", values.join(", "));
    if !layout.has_own_key() {
        return format!("SELECT {rows}");
    }
    // One statement may not touch a row twice, so each key keeps only the row that would have won.
    let key = layout.key.iter().map(|&index| values[index].as_str()).collect::<Vec<_>>().join(", ");
    let winner = match layout.updates {
        true => format!("batch.c{PUBLISH_TIME} DESC, batch.position DESC"),
        false => "batch.position".into(),
    };
    format!("SELECT DISTINCT ON ({key}) {rows} ORDER BY {key}, {winner}")
}

fn array_type(kind: Kind) -> Type {
    match kind {
        Kind::Text | Kind::Decimal | Kind::Json => Type::TEXT_ARRAY,
        Kind::Int => Type::INT8_ARRAY,
        Kind::Float => Type::FLOAT8_ARRAY,
        Kind::Bool => Type::BOOL_ARRAY,
        Kind::Timestamp => Type::TIMESTAMPTZ_ARRAY,
        Kind::Bytes => Type::BYTEA_ARRAY,
    }
}

#[derive(Debug)]
struct Bound<'a>(&'a Cell);

impl ToSql for Bound<'_> {
    fn to_sql(
        &self,
        kind: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self.0 {
            Cell::Null => Ok(IsNull::Yes),
            Cell::Text(text) | Cell::Decimal(text) | Cell::Json(text) => text.to_sql_checked(kind, out),
            Cell::Int(number) => number.to_sql_checked(kind, out),
            Cell::Float(number) => number.to_sql_checked(kind, out),
            Cell::Bool(flag) => flag.to_sql_checked(kind, out),
            Cell::Timestamp(time) => SystemTime::from(*time).to_sql_checked(kind, out),
            Cell::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    /// Each cell checks the type for itself.
    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
