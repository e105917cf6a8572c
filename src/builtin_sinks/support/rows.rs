//! What the sinks with tables share: which table a record goes to, and the row that it becomes.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::message::{
    Cause, Cell, DeliveryKey, Kind, METADATA_COLUMNS, Payload, Record, TableSchema, check_identifier,
};
use crate::sink::shape::Shape;
use crate::sink::{Encoded, Invalid, Setup};

const MESSAGE_COLUMNS: [(&str, Kind); 9] = [
    ("route", Kind::Text),
    ("subscription", Kind::Text),
    ("topic", Kind::Text),
    ("ordering_key", Kind::Text),
    ("delivery_attempt", Kind::Int),
    ("attributes", Kind::Json),
    ("data", Kind::Json),
    ("data_text", Kind::Text),
    ("data_bytes", Kind::Bytes),
];
pub(crate) const QUARANTINE: &str = "quarantine";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnConflict {
    /// The first one stays.
    Ignore,
    /// The new one replaces it.
    Update,
}

/// One table, and the records that go to it.
pub(crate) struct OutputTable {
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) columns: Vec<(String, Kind)>,
}

pub(crate) enum Source {
    Messages,
    Quarantine,
    Rows(Arc<TableSchema>),
}

/// All the tables of one sink.
pub(crate) struct OutputTables(pub(crate) Vec<OutputTable>);

pub(crate) struct Row {
    /// Its index in [`OutputTables`].
    pub(crate) table_index: usize,
    pub(crate) key: DeliveryKey,
    pub(crate) cells: Vec<Cell>,
}

impl Encoded for Row {
    fn size(&self) -> usize {
        self.cells.iter().map(|cell| cell.size() + size_of::<Cell>()).sum()
    }
}

impl OutputTables {
    /// `messages` is the sink's `table`: the one for routes that have none of their own.
    pub(crate) fn new(messages: Option<&str>, setup: &mut Setup<'_>) -> Self {
        let uses = setup.uses().clone();
        let messages = messages.unwrap_or("messages");
        if let Err(problem) = check_identifier(messages) {
            setup.report(Invalid::new("table", problem));
        }
        let describe = |name: &str, source, columns: &mut dyn Iterator<Item = (&str, Kind)>| OutputTable {
            name: name.into(),
            source,
            columns: columns.map(|(name, kind)| (name.into(), kind)).collect(),
        };
        let whole =
            || METADATA_COLUMNS.map(|(name, kind)| (&name[1..], kind)).into_iter().chain(MESSAGE_COLUMNS);
        let mut output_tables = Vec::new();
        if uses.messages {
            output_tables.push(describe(messages, Source::Messages, &mut whole()));
        }
        if uses.quarantine {
            output_tables.push(describe(
                QUARANTINE,
                Source::Quarantine,
                &mut whole().chain([("error", Kind::Json)]),
            ));
        }
        for table in &uses.tables {
            let own = table.columns().iter().map(|column| (column.name(), column.kind()));
            output_tables.push(describe(
                table.name(),
                Source::Rows(Arc::clone(table)),
                &mut METADATA_COLUMNS.into_iter().chain(own),
            ));
        }
        check_names(output_tables.iter().map(|output| output.name.as_str()), setup);
        Self(output_tables)
    }

    pub(crate) fn find(&self, record: &Record<'_>) -> Result<usize, Cause> {
        let table_index = self.0.iter().position(|output| match (&output.source, record.fault, record.row) {
            (Source::Quarantine, Some(_), _) | (Source::Messages, None, None) => true,
            (Source::Rows(table), None, Some(row)) => table.name() == row.table.name(),
            _ => false,
        });
        table_index.ok_or_else(|| Cause::new("the sink has no table for this record"))
    }

    /// `holds` says whether the destination can keep a payload in the form that it has. If not, it gets a plainer one.
    pub(crate) fn row(&self, record: &Record<'_>, holds: fn(Payload<'_>) -> bool) -> Result<Row, Cause> {
        let table_index = self.find(record)?;
        let message = record.message;
        // A NUL is never part of a real name or id, and PostgreSQL's text has no room for it.
        let text = |text: &str| {
            Cell::Text(if holds(Payload::Text(text)) { text.into() } else { text.replace('\0', "\\u0000") })
        };
        let optional = |value: &Option<String>| value.as_deref().map_or(Cell::Null, text);
        let times = [message.publish_time, Some(message.receive_time)]
            .map(|time| time.map_or(Cell::Null, |time| Cell::Timestamp(time.into())));
        let mut cells = Vec::with_capacity(
            METADATA_COLUMNS.len() + record.row.map_or(MESSAGE_COLUMNS.len() + 1, |row| row.cells.len()),
        );
        cells.extend([Cell::Text(record.key.to_string()), text(&message.id)].into_iter().chain(times));
        if let Some(row) = record.row {
            cells.extend(row.cells.iter().cloned());
            return Ok(Row { table_index, key: record.key, cells });
        }
        let data = match record.payload {
            Payload::Json(json) if holds(record.payload) => [Cell::Json(json.into()), Cell::Null, Cell::Null],
            Payload::Json(text) | Payload::Text(text) if holds(Payload::Text(text)) => {
                [Cell::Null, Cell::Text(text.into()), Cell::Null]
            }
            other => [Cell::Null, Cell::Null, Cell::Bytes(other.as_bytes().into())],
        };
        cells.extend([
            text(record.route),
            optional(&message.subscription),
            optional(&message.topic),
            optional(&message.ordering_key),
        ]);
        cells.push(message.delivery_attempt.map_or(Cell::Null, |attempt| Cell::Int(attempt.into())));
        cells.push(Cell::Json(serde_json::to_string(&message.attributes).map_err(Cause::new)?));
        cells.extend(
            data.into_iter()
                .chain(record.fault.map(|fault| Cell::Json(serde_json::json!(fault).to_string()))),
        );
        Ok(Row { table_index, key: record.key, cells })
    }
}

/// The name of the first column of the record's typed row whose cell matches `predicate`.
pub(crate) fn find_column<'a>(record: &Record<'a>, predicate: impl Fn(&Cell) -> bool) -> Option<&'a str> {
    let row = record.row?;
    Some(row.table.columns()[row.cells.iter().position(predicate)?].name())
}

pub(crate) fn check_names<'a>(mut names: impl Iterator<Item = &'a str>, setup: &mut Setup<'_>) {
    let mut seen = std::collections::HashSet::new();
    if let Some(name) = names.find(|name| !seen.insert(name.to_lowercase())) {
        setup.report(Invalid::new(
            "table",
            format!("two kinds of record would share the table {name:?}; rename one"),
        ));
    }
}

pub(crate) fn forbid_shape(setup: &mut Setup<'_>) {
    if setup.shape() != Shape::Record {
        setup.report(Invalid::new("shape", "a table has columns, and no shape; remove it"));
    }
}
