//! What a route would make of a message, with nothing stored. `check --sample` and `preview` print it.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::encoding::json::Object;
use crate::message::{Acked, Cause, Cell, DeliveryKey, Message, Stage};
use crate::pipeline::RouteSettings;
use crate::transform::TransformResult;

pub(crate) struct DryRun<'a> {
    config: &'a Config,
    /// Whether any row had a value in the column.
    has_value: BTreeMap<ColumnName, bool>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ColumnName {
    pub(crate) table: String,
    pub(crate) column: String,
}

pub(crate) struct SampleReport {
    /// One line of JSON.
    pub(crate) line: String,
    pub(crate) is_usable: bool,
}

impl<'a> DryRun<'a> {
    pub(crate) fn new(config: &'a Config) -> Self {
        Self { config, has_value: BTreeMap::new() }
    }

    pub(crate) fn run_sample(
        &mut self,
        number: u64,
        message: &Message,
        route: &RouteSettings,
    ) -> SampleReport {
        let mut line = Vec::new();
        let mut fields = Object::open(&mut line);
        fields.field("sample", &number);
        fields.field("route", &route.name);
        let message = Message { topic: route.topic.clone().or(message.topic.clone()), ..message.clone() };
        let result = self.run_route(&message, route, &mut fields);
        if let Err((stage, cause)) = &result {
            fields.field("outcome", "unusable");
            fields.field("stage", stage);
            // The detail can quote a personal value.
            let reason =
                if route.transformer.keyring().is_some() { cause.to_string() } else { cause.in_full() };
            fields.field("reason", &reason);
        }
        fields.close();
        SampleReport { line: String::from_utf8_lossy(&line).into(), is_usable: result.is_ok() }
    }

    /// The columns that were null in every row so far.
    pub(crate) fn empty_columns(&self) -> impl Iterator<Item = &ColumnName> {
        self.has_value.iter().filter(|(_, has_value)| !**has_value).map(|(name, _)| name)
    }

    fn run_route(
        &mut self,
        message: &Message,
        route: &RouteSettings,
        fields: &mut Object<'_>,
    ) -> Result<(), (Stage, Cause)> {
        let transformed = match route.transformer.prepare(message, None, &route.sinks, route.max_age)? {
            TransformResult::Ready(transformed) => transformed,
            TransformResult::Dropped(dropped) => {
                fields.field("outcome", Acked::from(dropped).name());
                return Ok(());
            }
        };
        let record = transformed.record(&route.name, DeliveryKey::new(&route.name, message));
        if let Some(row) = record.row {
            for (column, cell) in row.table.columns().iter().zip(&row.cells) {
                let name = ColumnName { table: row.table.name().into(), column: column.name().into() };
                *self.has_value.entry(name).or_default() |= *cell != Cell::Null;
            }
        }
        let sinks: Vec<_> = route.sinks.iter().filter(|sink| transformed.is_for(sink)).collect();
        for name in &sinks {
            let rejected =
                |cause: Cause| (Stage::Sink, Cause::new(format!("sink \"{name}\" would reject it: {cause}")));
            self.config.sinks[*name].sink.encode(&record).map_err(rejected)?;
        }
        fields.field("outcome", "stored");
        fields.field("sinks", &sinks);
        fields.payload(record.payload);
        Ok(())
    }
}
