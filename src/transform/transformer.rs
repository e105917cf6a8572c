//! What a route makes of a message: decode, filter, choose sinks, transform, make a row. It has no effects, so
//! `check --sample` runs the very same steps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::cel::{Expression, Reads, Scope};
use super::codec::{Data, Decoder, RevisionName, Schema};
use super::table::Table;
use super::table::seal::Keyring;
use crate::message::{Cause, DeliveryKey, Dropped, Message, Record, Row, Stage};

pub(crate) struct Transformer {
    pub(crate) decoder: Decoder,
    pub(crate) filter: Option<Expression>,
    /// By sink.
    pub(crate) conditions: BTreeMap<String, Expression>,
    pub(crate) transform: Option<Expression>,
    /// What the filter, the conditions and the transform read of the payload.
    pub(crate) reads: Reads,
    pub(crate) table: Option<Arc<Table>>,
    pub(crate) extract_logs: bool,
    /// True on an unwrapped route, whose attributes are HTTP headers.
    pub(crate) has_lowercase_attributes: bool,
}

pub(crate) enum TransformResult<'a> {
    Dropped(Dropped),
    Ready(TransformedMessage<'a>),
}

/// All that a message's records are made from.
pub(crate) struct TransformedMessage<'a> {
    message: &'a Message,
    /// Stands in for the message where a column is personal, so that no sink or shape can reach the original.
    redacted: Option<Box<Message>>,
    data: Data<'a>,
    /// Whether `data` is other data, and not just the message's decoded.
    is_new: bool,
    row: Option<Row<'a>>,
    unwanted: Vec<&'a str>,
    extract_logs: bool,
    has_lowercase_attributes: bool,
}

impl Transformer {
    /// The schema revision that must be fetched before [`Self::prepare`] can decode `message`.
    pub(crate) fn find_unlisted_revision(
        &self,
        message: &Message,
        max_age: Option<Duration>,
    ) -> Option<RevisionName> {
        self.decoder.revisions()?.find_unlisted(message).filter(|_| !is_stale(message, max_age))
    }

    /// `sinks` are the route's. Messages older than `max_age` are dropped unread.
    pub(crate) fn prepare<'a>(
        &'a self,
        message: &'a Message,
        fetched_schema: Option<&dyn Schema>,
        sinks: &[String],
        max_age: Option<Duration>,
    ) -> Result<TransformResult<'a>, (Stage, Cause)> {
        if is_stale(message, max_age) {
            return Ok(TransformResult::Dropped(Dropped::Stale));
        }
        let decoded = self
            .decoder
            .decode_with_schema(message, fetched_schema)
            .map_err(|cause| (Stage::Codec, cause))?;
        let mut scope = Scope::new(message, decoded.payload(), &self.reads)
            .with_lowercase_attributes(self.has_lowercase_attributes);
        let mut unwanted = Vec::new();
        if let Some(filter) = &self.filter
            && !scope.test(filter, &"the filter").map_err(|cause| (Stage::Filter, cause))?
        {
            return Ok(TransformResult::Dropped(Dropped::Filtered));
        }
        for (sink, condition) in self.conditions.iter().filter(|(sink, _)| sinks.contains(sink)) {
            if !scope
                .test(condition, &format_args!("the when of sink \"{sink}\""))
                .map_err(|cause| (Stage::Filter, cause))?
            {
                unwanted.push(sink.as_str());
            }
        }
        if unwanted.len() == sinks.len() {
            return Ok(TransformResult::Dropped(Dropped::Filtered));
        }
        let transformed = self.transform.as_ref().map(|transform| scope.compute(transform, "the transform"));
        let transformed = transformed.transpose().map_err(|cause| (Stage::Transform, cause))?;
        drop(scope);

        let is_new = transformed.is_some() || self.table.is_some();
        let data = transformed.unwrap_or(decoded);
        let row = self
            .table
            .as_ref()
            .map(|table| table.row(message, data.payload()))
            .transpose()
            .map_err(|cause| (Stage::Table, cause))?;
        let data = row.as_ref().map_or(data, |row| Data::Json(row.to_json().into()));
        let redacted = self.keyring().map(|_| Box::new(message.without_content()));
        Ok(TransformResult::Ready(TransformedMessage {
            message,
            redacted,
            data,
            is_new,
            row,
            unwanted,
            extract_logs: self.extract_logs,
            has_lowercase_attributes: self.has_lowercase_attributes,
        }))
    }

    /// There if the route has personal columns.
    pub(crate) fn keyring(&self) -> Option<&Keyring> {
        self.table.as_ref()?.keyring.as_deref()
    }
}

fn is_stale(message: &Message, max_age: Option<Duration>) -> bool {
    let age = || Duration::try_from(message.receive_time.duration_since(message.publish_time?)).ok();
    max_age.is_some_and(|max_age| age().is_some_and(|age| age > max_age))
}

impl TransformedMessage<'_> {
    pub(crate) fn is_for(&self, sink: &str) -> bool {
        !self.unwanted.contains(&sink)
    }

    pub(crate) fn record<'a>(&'a self, route: &'a str, key: DeliveryKey) -> Record<'a> {
        let record =
            Record::new(route, key, self.redacted.as_deref().unwrap_or(self.message), self.data.payload());
        let body = if self.is_new { record.payload.as_bytes() } else { record.body };
        Record {
            body,
            row: self.row.as_ref(),
            extract_logs: self.extract_logs,
            has_lowercase_attributes: self.has_lowercase_attributes,
            ..record
        }
    }
}
