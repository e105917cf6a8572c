//! Reads PostgreSQL's catalog, and makes a table fit its layout.

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use super::errors::classify_setup;
use crate::builtin_sinks::sql::Layout;
use crate::builtin_sinks::sql::statements::{Dialect, Existing, quote};
use crate::message::{Cause, Kind};
use crate::sink::Outcome;

/// Taken while tables are changed, since instances start together. It is "pushweir" in ASCII.
const SCHEMA_LOCK: i64 = 0x7075_7368_7765_6972;
/// How often the catalog is read again because another instance has just changed the table.
const MAX_SCHEMA_TRIES: usize = 4;

/// What is true of a table or of any of its partitions and children.
pub(super) struct TableTree {
    /// One that a crash would empty.
    pub(super) unlogged_table: Option<String>,
    /// Without triggers, only a conflict can make PostgreSQL skip a row.
    pub(super) has_triggers: bool,
}

/// Planning this takes 0.3 ms, so a write leaves it out for a plain table.
pub(super) async fn inspect_tree(client: &Client, layout: &Layout) -> Result<TableTree, Outcome> {
    const TREE: &str = "SELECT min(relname::text) FILTER (WHERE relpersistence <> 'p' AND relkind <> 'p'), \
        coalesce(bool_or(relhastriggers), false) FROM pg_class WHERE oid = ANY(ARRAY(\
        WITH RECURSIVE member (id) AS (SELECT to_regclass($1)::oid \
        UNION SELECT inhrelid FROM pg_inherits, member WHERE inhparent = id) SELECT id FROM member))";
    let inspect = async {
        let row = client.query_typed_one(TREE, &[(&quote(&layout.name), Type::TEXT)]).await?;
        Ok(TableTree { unlogged_table: row.try_get(0)?, has_triggers: row.try_get(1)? })
    };
    inspect.await.map_err(|error| classify_setup(&error))
}

pub(super) fn block_unlogged(table: &str) -> Outcome {
    let table = quote(table);
    Outcome::Blocked(Cause::new(format!(
        "table {table} is UNLOGGED, so a crash would delete acked rows. Run: ALTER TABLE {table} SET LOGGED;"
    )))
}

/// The statements that would make the table fit, or why nothing can.
pub(super) async fn plan_changes(
    client: &Client,
    layout: &Layout,
    may_create: bool,
) -> Result<Vec<String>, Outcome> {
    if let Some(table) = inspect_tree(client, layout).await?.unlogged_table {
        return Err(block_unlogged(&table));
    }
    let existing = describe(client, &quote(&layout.name)).await.map_err(|error| classify_setup(&error))?;
    layout.changes::<Postgres>(&existing, may_create).map_err(Outcome::Blocked)
}

pub(super) async fn apply_changes(client: &Client, layout: &Layout, may_create: bool) -> Result<(), Outcome> {
    let mut try_count = 1;
    loop {
        let changes = plan_changes(client, layout, may_create).await?;
        if changes.is_empty() {
            return Ok(());
        }
        let Err(error) = execute_with_schema_lock(client, &changes.join("; ")).await else { return Ok(()) };
        let is_race = [SqlState::DUPLICATE_TABLE, SqlState::DUPLICATE_COLUMN]
            .iter()
            .any(|state| error.code() == Some(state));
        if !is_race || try_count == MAX_SCHEMA_TRIES {
            return Err(match classify_setup(&error) {
                Outcome::Blocked(cause) => {
                    Outcome::Blocked(Cause::new(format!("cannot prepare table {:?}: {cause}", layout.name)))
                }
                other => other,
            });
        }
        try_count += 1;
    }
}

/// One query of several statements is one transaction, also behind a pooler that forbids `BEGIN`.
pub(super) async fn execute_with_schema_lock(client: &Client, statements: &str) -> Result<(), Error> {
    client.batch_execute(&format!("SELECT pg_advisory_xact_lock({SCHEMA_LOCK}); {statements}")).await
}

async fn describe(client: &Client, table: &str) -> Result<Existing, Error> {
    // A row-level BEFORE INSERT trigger, whose type has the bits 1, 2 and 4, may fill any column.
    const COLUMNS: &str = "SELECT attname::text, format_type(atttypid, atttypmod), attrelid, \
        attnotnull AND NOT atthasdef AND attidentity = '' \
        AND (SELECT typdefault IS NULL FROM pg_type WHERE oid = atttypid) \
        AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = attrelid) \
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = attrelid AND tgtype & 7 = 7) \
        FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
    const INDEXES: &str = "SELECT indisunique, \
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY(indkey) ORDER BY attnum) \
        FROM pg_index WHERE indrelid = to_regclass($1) AND indisvalid AND indpred IS NULL AND indexprs IS NULL \
        ORDER BY indexrelid";
    let query = async |statement: &str| client.query_typed(statement, &[(&table, Type::TEXT)]).await;
    let mut existing = Existing::default();
    for row in query(COLUMNS).await? {
        existing.columns.push((row.try_get(0)?, row.try_get(1)?));
        existing.table_id = Some(row.try_get(2)?);
        if row.try_get(3)? {
            existing.required_columns.push(row.try_get(0)?);
        }
    }
    for row in query(INDEXES).await? {
        existing.indexes.push((row.try_get(0)?, row.try_get(1)?));
    }
    Ok(existing)
}

pub(super) struct Postgres;

impl Dialect for Postgres {
    fn type_of(kind: Kind, layout: &Layout) -> &'static str {
        match kind {
            Kind::Text => "text",
            Kind::Int => "bigint",
            Kind::Float => "double precision",
            Kind::Decimal => "numeric",
            Kind::Bool => "boolean",
            Kind::Timestamp => "timestamptz",
            // jsonb refuses \u0000, and forgets the order of keys.
            Kind::Json if layout.is_verbatim => "json",
            Kind::Json => "jsonb",
            Kind::Bytes => "bytea",
        }
    }

    /// A narrower type suits if it refuses what it cannot keep. One that would round does not.
    fn suits(existing: &str, kind: Kind) -> bool {
        match kind {
            Kind::Text => existing == "text" || existing.starts_with("character varying"),
            Kind::Int => ["bigint", "integer", "smallint", "numeric"].contains(&existing),
            Kind::Float => existing == "double precision",
            Kind::Decimal => existing == "numeric",
            Kind::Bool => existing == "boolean",
            Kind::Timestamp => {
                ["timestamp with time zone", "timestamp(6) with time zone"].contains(&existing)
            }
            Kind::Json => existing == "json" || existing == "jsonb",
            Kind::Bytes => existing == "bytea",
        }
    }

    fn is_same_name(one: &str, other: &str) -> bool {
        one == other
    }
}
