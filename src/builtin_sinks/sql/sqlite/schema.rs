//! Reads SQLite's catalog, and knows its column types.

use rusqlite::Connection;

use crate::builtin_sinks::sql::Layout;
use crate::builtin_sinks::sql::statements::{Dialect, Existing};
use crate::message::Kind;

pub(super) fn describe(connection: &Connection, table: &str) -> rusqlite::Result<Existing> {
    let mut columns = connection.prepare("SELECT name, type FROM pragma_table_info(?)")?;
    let mut indexes = connection.prepare(
        "SELECT list.\"unique\", json_group_array(coalesce(info.name, '')) \
         FROM pragma_index_list(?) AS list, pragma_index_info(list.name) AS info WHERE NOT list.partial GROUP BY list.name",
    )?;
    // An INTEGER PRIMARY KEY fills itself.
    let mut required_columns = connection.prepare(
        "SELECT name FROM pragma_table_info(?) WHERE \"notnull\" AND dflt_value IS NULL AND NOT (pk AND upper(type) = 'INTEGER')",
    )?;
    let index = |row: &rusqlite::Row<'_>| {
        Ok((row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?).unwrap_or_default()))
    };
    Ok(Existing {
        columns: columns.query_map([table], |row| row.try_into())?.collect::<Result<_, _>>()?,
        indexes: indexes.query_map([table], index)?.collect::<Result<_, _>>()?,
        required_columns: required_columns.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?,
        table_id: None,
    })
}

pub(super) struct Sqlite;

impl Dialect for Sqlite {
    fn type_of(kind: Kind, _: &Layout) -> &'static str {
        match kind {
            Kind::Int | Kind::Bool => "INTEGER",
            Kind::Float => "REAL",
            Kind::Bytes => "BLOB",
            // A NUMERIC column would turn a decimal into a float.
            Kind::Text | Kind::Decimal | Kind::Timestamp | Kind::Json => "TEXT",
        }
    }

    /// By SQLite's rules of affinity.
    fn suits(existing: &str, kind: Kind) -> bool {
        let has = |parts: &[&str]| parts.iter().any(|part| existing.to_uppercase().contains(part));
        let is_text = !has(&["INT"]) && has(&["CHAR", "CLOB", "TEXT"]);
        let is_real = !has(&["INT"]) && has(&["REAL", "FLOA", "DOUB"]);
        let converts_nothing = existing.is_empty() || !has(&["INT"]) && has(&["BLOB"]);
        match kind {
            _ if converts_nothing => true,
            Kind::Text | Kind::Decimal | Kind::Json => is_text,
            Kind::Int | Kind::Bool => !is_text && !is_real,
            Kind::Float => !is_text,
            Kind::Timestamp | Kind::Bytes => true,
        }
    }

    fn is_same_name(one: &str, other: &str) -> bool {
        one.eq_ignore_ascii_case(other)
    }
}
