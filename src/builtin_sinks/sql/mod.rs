//! What the database sinks share: their keys, and how their tables are laid out.

mod archive;
mod postgres;
mod sqlite;
mod statements;

use std::sync::Arc;
use std::time::Duration;

use super::support::rows::{self, OnConflict, OutputTable, OutputTables, Row, Source};
use crate::message::{Kind, METADATA_COLUMNS, TableSchema};
use crate::settings::Span;
use crate::sink::{Invalid, Setup};
pub(super) use postgres::PostgresSink;
pub(super) use sqlite::SqliteSink;

const DELIVERY_KEY: usize = 0;
const PUBLISH_TIME: usize = 2;
const RECEIVE_TIME: usize = 3;
const TRIM_INTERVAL: Duration = Duration::from_secs(5);

/// Declares a database sink's configuration with the keys that they all have. serde's `flatten` would turn off
/// the check for unknown keys.
macro_rules! config {
    ($(#[$about:meta])* struct $name:ident { $($own:tt)* }) => {
        $(#[$about])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(in crate::builtin_sinks) struct $name {
            $($own)*
            /// The table for whole messages, from routes with no `table` of their own. Default: "messages".
            table: Option<String>,
            /// Whether to create tables and add columns. If not, what is missing is logged as SQL. Default: true.
            create: Option<bool>,
            /// What becomes of a row whose key is there already. An update never goes back in publish time. Default: "ignore".
            on_conflict: Option<super::OnConflict>,
            /// Columns of a typed table that identify a row. Default: the delivery key.
            #[serde(default)]
            key: Vec<String>,
            /// Delete rows that arrived longer ago than this. Default: keep all.
            retention: Option<crate::settings::Span>,
            /// Delete the oldest rows beyond this many. Default: keep all.
            max_rows: Option<u64>,
            /// Also keep every row in TABLE_history, which is never trimmed. Default: false.
            history: Option<bool>,
        }

        impl $name {
            fn options(&self) -> super::Options {
                super::Options {
                    table: self.table.clone(),
                    create: self.create.unwrap_or(true),
                    on_conflict: self.on_conflict.unwrap_or(super::OnConflict::Ignore),
                    key: self.key.clone(),
                    retention: self.retention,
                    max_rows: self.max_rows,
                    history: self.history.unwrap_or(false),
                }
            }
        }
    };
}
use config;

struct Options {
    table: Option<String>,
    create: bool,
    on_conflict: OnConflict,
    key: Vec<String>,
    retention: Option<Span>,
    max_rows: Option<u64>,
    history: bool,
}

/// One table in the database.
#[derive(Debug, Clone)]
struct Layout {
    name: String,
    /// Its index in [`Plan::output_tables`].
    table_index: usize,
    columns: Vec<(String, Kind)>,
    /// The columns that identify a row.
    key: Vec<usize>,
    updates: bool,
    retention: Option<Duration>,
    max_rows: Option<u64>,
    is_history: bool,
    /// Whether its JSON must be kept as it was sent, whatever is in it.
    is_verbatim: bool,
}

/// The rows of a batch that go to one table.
struct TableBatch<'a> {
    /// The layout's index in [`Plan::layouts`].
    index: usize,
    layout: &'a Layout,
    rows: Vec<&'a Row>,
}

/// All the tables of one sink.
struct Plan {
    output_tables: OutputTables,
    layouts: Vec<Layout>,
    create: bool,
}

impl Plan {
    fn new(options: &Options, setup: &mut Setup<'_>) -> Self {
        rows::forbid_shape(setup);
        let output_tables = OutputTables::new(options.table.as_deref(), setup);
        let violations = [
            ("max_rows", options.max_rows == Some(0), "must be at least 1"),
            ("retention", options.retention.is_some_and(|span| span.0.is_zero()), "must be above 0s"),
            (
                "key",
                setup.uses().messages && !options.key.is_empty(),
                "needs every route of this sink to have a table",
            ),
        ];
        for (key, _, message) in violations.into_iter().filter(|violation| violation.1) {
            setup.report(Invalid::new(key, message));
        }
        let mut layouts = Vec::new();
        for (index, output) in output_tables.0.iter().enumerate() {
            let mut layout = Layout::new(index, output, options);
            if let Source::Rows(table) = &output.source {
                layout.key = key_columns(table, &options.key)
                    .map_err(|invalid| setup.report(invalid))
                    .unwrap_or_default();
            }
            if options.history && !matches!(output.source, Source::Quarantine) {
                let name = format!("{}_history", output.name);
                let key = vec![DELIVERY_KEY];
                layouts.push(Layout {
                    name,
                    key,
                    retention: None,
                    max_rows: None,
                    is_history: true,
                    ..layout.clone()
                });
            }
            layouts.push(layout);
        }
        rows::check_names(layouts.iter().map(|layout| layout.name.as_str()).chain([archive::JOURNAL]), setup);
        Self { output_tables, layouts, create: options.create }
    }

    fn trims(&self) -> bool {
        self.layouts.iter().any(Layout::is_trimmed)
    }

    /// Each table that the batch has rows for, and those rows.
    fn group_by_table<'a>(&'a self, batch: &'a [Arc<Row>]) -> Vec<TableBatch<'a>> {
        let select_rows = |(index, layout): (usize, &'a Layout)| {
            let rows =
                batch.iter().filter(|row| row.table_index == layout.table_index).map(Arc::as_ref).collect();
            TableBatch { index, layout, rows }
        };
        self.layouts.iter().enumerate().map(select_rows).filter(|table| !table.rows.is_empty()).collect()
    }
}

impl Layout {
    /// A quarantine is never trimmed, and its latest reason is the one to keep.
    fn new(index: usize, output: &OutputTable, options: &Options) -> Self {
        let options = (!matches!(output.source, Source::Quarantine)).then_some(options);
        Self {
            name: output.name.clone(),
            table_index: index,
            columns: output.columns.clone(),
            key: vec![DELIVERY_KEY],
            updates: options.is_none_or(|options| options.on_conflict == OnConflict::Update),
            retention: options.and_then(|options| Some(options.retention?.0)),
            max_rows: options.and_then(|options| options.max_rows),
            is_history: false,
            is_verbatim: !matches!(output.source, Source::Rows(_)),
        }
    }

    fn is_trimmed(&self) -> bool {
        self.retention.is_some() || self.max_rows.is_some()
    }

    fn has_own_key(&self) -> bool {
        self.key != [DELIVERY_KEY]
    }
}

fn key_columns(table: &TableSchema, names: &[String]) -> Result<Vec<usize>, Invalid> {
    let position = |name: &String| {
        let invalid =
            |problem| Invalid::new("key", format!("column {name:?} of table {:?} {problem}", table.name()));
        let position = table
            .columns()
            .iter()
            .position(|column| column.name == *name)
            .ok_or_else(|| invalid("does not exist"))?;
        match &table.columns()[position] {
            column if column.is_personal => {
                Err(invalid("is personal, and so differs each time it is encrypted"))
            }
            column if !column.is_never_null => Err(invalid("must be required, since a null matches no row")),
            _ => Ok(METADATA_COLUMNS.len() + position),
        }
    };
    if names.is_empty() { Ok(vec![DELIVERY_KEY]) } else { names.iter().map(position).collect() }
}
