//! What the sinks that publish to another broker share: the new message's body, key and provenance.

use crate::message::{Cause, Record};
use crate::sink::shape::Shape;
use crate::sink::{Invalid, Setup};
use crate::transform::cel::Expression;
use crate::transform::codec::Data;

pub(crate) struct Republish {
    shape: Option<Shape>,
    key: Option<Expression>,
}

impl Republish {
    /// `key` is the name and the text of the expression that computes a message's key.
    pub(crate) fn new((name, key): (&str, Option<&str>), setup: &mut Setup<'_>) -> Self {
        Self { shape: setup.chosen_shape(), key: compile(name, key, setup) }
    }

    /// With no `shape`, the bytes as they were published or as the route has remade them.
    pub(crate) fn body(&self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        self.shape.map_or_else(|| Ok(record.body.into()), |shape| Ok(shape.body(record)?.0))
    }

    /// Never empty. No expression runs on a quarantined record, whose payload may be why it is here.
    pub(crate) fn key(&self, record: &Record<'_>) -> Result<Option<String>, Cause> {
        let Some(expression) = self.key.as_ref().filter(|_| record.fault.is_none()) else {
            return Ok(record.message.ordering_key.clone());
        };
        match expression.compute(record, "the sink's key")? {
            Data::Text(key) => Ok((!key.is_empty()).then(|| key.into())),
            _ => Err(Cause::new("the sink's key is not a string; put string() around it")),
        }
    }
}

pub(crate) fn compile(key: &str, text: Option<&str>, setup: &mut Setup<'_>) -> Option<Expression> {
    Expression::compile(text?).map_err(|problem| setup.report(Invalid::new(key, problem))).ok()
}

/// What the new message has lost of the old one's identity, most needed first.
pub(crate) fn provenance(record: &Record<'_>) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let published = record.message.publish_time.map(|time| ("pushweir_publish_time", time.to_string()));
    [("pushweir_delivery_key", record.key.to_string()), ("pushweir_message_id", record.message.id.clone())]
        .into_iter()
        .chain(published)
}
