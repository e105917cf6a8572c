//! The SQL of both databases. Names are always quoted, and values are always parameters.

use super::{DELIVERY_KEY, Layout, PUBLISH_TIME, RECEIVE_TIME};
use crate::message::{Cause, DeliveryKey, Kind};

/// Rows deleted in one statement, so that a first trim does not hold up writes for long.
pub(super) const TRIM_STEP: usize = 10_000;

pub(super) trait Dialect {
    /// The type that a new column gets.
    fn type_of(kind: Kind, layout: &Layout) -> &'static str;
    /// Whether a column of this existing type keeps such values unchanged.
    fn suits(existing: &str, kind: Kind) -> bool;
    fn is_same_name(one: &str, other: &str) -> bool;
}

/// What the database has under a layout's name.
#[derive(Default)]
pub(super) struct Existing {
    /// Names and types. None if there is no such table.
    pub(super) columns: Vec<(String, String)>,
    /// Whether each is unique, and its columns.
    pub(super) indexes: Vec<(bool, Vec<String>)>,
    /// The NOT NULL columns that nothing fills if an insert leaves them out.
    pub(super) required_columns: Vec<String>,
    /// The database's own id of the table, which a rename keeps.
    pub(super) table_id: Option<u32>,
}

impl Existing {
    /// Instances that see the same table give its new index the same name, so only one of them creates it. The name
    /// is not the table's, since a table that was renamed keeps its indexes' names.
    fn name_index(&self, columns: &str) -> String {
        let seed = match self.table_id {
            Some(id) => serde_json::json!([id, self.columns, self.indexes, columns]).to_string(),
            None => crate::message::unique_id(),
        };
        format!("pushweir_{}", DeliveryKey::digest(&[seed.as_bytes()]))
    }
}

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Layout {
    pub(super) fn column(&self, index: usize) -> String {
        quote(&self.columns[index].0)
    }

    pub(super) fn list(&self, indexes: impl IntoIterator<Item = usize>) -> String {
        indexes.into_iter().map(|index| self.column(index)).collect::<Vec<_>>().join(", ")
    }

    /// The statements that would make the table fit. None of them drops or changes what is there.
    pub(super) fn changes<D: Dialect>(
        &self,
        existing: &Existing,
        may_create: bool,
    ) -> Result<Vec<String>, Cause> {
        let table = quote(&self.name);
        let mut missing = Vec::new();
        for (name, kind) in &self.columns {
            match existing.columns.iter().find(|(other, _)| D::is_same_name(name, other)) {
                None => missing.push(format!("{} {}", quote(name), D::type_of(*kind, self))),
                Some((_, actual)) if D::suits(actual, *kind) => {}
                Some((_, actual)) => {
                    return Err(Cause::new(format!(
                        "column {name:?} of table {table} is {actual}, which would change {} values. Columns are never \
                         retyped: alter it yourself, or use a new name",
                        kind.name()
                    )));
                }
            }
        }
        let is_written = |name: &&String| self.columns.iter().any(|(own, _)| D::is_same_name(own, name));
        if let Some(name) = existing.required_columns.iter().find(|name| !is_written(name)) {
            return Err(Cause::new(format!(
                "column {name:?} of table {table} is NOT NULL with no default, and pushweir does not write it; give \
                 it a default, or allow NULL"
            )));
        }
        let mut changes = match existing.columns.is_empty() {
            true => vec![format!("CREATE TABLE {table} ({})", missing.join(", "))],
            false => {
                missing.iter().map(|column| format!("ALTER TABLE {table} ADD COLUMN {column}")).collect()
            }
        };
        let own_key = self.has_own_key().then_some((true, &self.key[..]));
        let by_time = self.is_trimmed().then_some((false, &[RECEIVE_TIME][..]));
        for (is_unique, columns) in [(true, &[DELIVERY_KEY][..])].into_iter().chain(own_key).chain(by_time) {
            let is_on_them = |names: &[String]| {
                names.len() == columns.len()
                    && columns.iter().all(|&column| {
                        names.iter().any(|name| D::is_same_name(name, &self.columns[column].0))
                    })
            };
            if !existing.indexes.iter().any(|(unique, names)| (*unique || !is_unique) && is_on_them(names)) {
                let list = self.list(columns.iter().copied());
                let name = existing.name_index(&list);
                changes.push(format!(
                    "CREATE {}INDEX {name} ON {table} ({list})",
                    if is_unique { "UNIQUE " } else { "" }
                ));
            }
        }
        if !may_create && !changes.is_empty() {
            return Err(Cause::new(format!(
                "table {table} is not ready, and create = false. Run: {};",
                changes.join("; ")
            )));
        }
        Ok(changes)
    }

    /// `rows` is a VALUES clause or a SELECT that gives every column in order.
    pub(super) fn insert(&self, rows: &str) -> String {
        let all = 0..self.columns.len();
        let published = self.column(PUBLISH_TIME);
        let action = if self.updates {
            let set = all.clone().map(|index| format!("{0} = excluded.{0}", self.column(index)));
            // A redelivery of an old message must not undo a newer one.
            format!(
                "UPDATE SET {} WHERE (excluded.{published} < stored.{published}) IS NOT TRUE",
                set.collect::<Vec<_>>().join(", ")
            )
        } else {
            "NOTHING".into()
        };
        format!(
            "INSERT INTO {} AS stored ({}) {rows} ON CONFLICT ({}) DO {action}",
            quote(&self.name),
            self.list(all),
            self.list(self.key.clone())
        )
    }

    /// Finds the stored row that justifies skipping a new one. `value` gives the SQL for the new row's value in a
    /// column. A trigger can skip a row too, and then there is none.
    pub(super) fn select_stored(&self, value: impl Fn(usize) -> String) -> String {
        let equals = |&index: &usize| format!("stored.{} = {}", self.column(index), value(index));
        let mut conditions: Vec<_> = self.key.iter().map(equals).collect();
        if self.updates {
            conditions.push(format!(
                "(stored.{} < {}) IS NOT TRUE",
                self.column(PUBLISH_TIME),
                value(PUBLISH_TIME)
            ));
        }
        format!("SELECT 1 FROM {} AS stored WHERE {}", quote(&self.name), conditions.join(" AND "))
    }

    /// Where a fix may have changed a row's own key, this removes the row that its message made before.
    /// `is_among` tests against the delivery keys.
    pub(super) fn delete_corrected(&self, is_among: &str) -> Option<String> {
        (self.updates && self.has_own_key()).then(|| {
            format!("DELETE FROM {} WHERE {} {is_among}", quote(&self.name), self.column(DELIVERY_KEY))
        })
    }

    /// Each statement deletes up to [`TRIM_STEP`] rows. `time` writes an instant as a literal.
    pub(super) fn trims(&self, time: fn(jiff::Timestamp) -> String) -> Vec<String> {
        let table = quote(&self.name);
        let key = self.column(DELIVERY_KEY);
        let received = self.column(RECEIVE_TIME);
        let cutoff = self.retention.and_then(|retention| jiff::Timestamp::now().checked_sub(retention).ok());
        let too_old = cutoff.map(|cutoff| format!("WHERE {received} < '{}' LIMIT {TRIM_STEP}", time(cutoff)));
        let too_many = self.max_rows.map(|limit| {
            format!("WHERE {received} IS NOT NULL ORDER BY {received} DESC LIMIT {TRIM_STEP} OFFSET {limit}")
        });
        too_old
            .into_iter()
            .chain(too_many)
            .map(|which| format!("DELETE FROM {table} WHERE {key} IN (SELECT {key} FROM {table} {which})"))
            .collect()
    }
}
