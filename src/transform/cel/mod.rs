//! CEL expressions: filters, conditions and transforms.

mod budget;
mod comparisons;
mod error;
mod evaluate;
mod flow;
mod functions;
mod json;
mod language;
mod library;
mod number;
mod operators;
mod origin;
mod pattern;
mod reads;
#[cfg(test)]
mod tests;
mod value;

use std::fmt::Display;

use cel::Program;

use super::codec::Data;
use crate::message::{Cause, FIELDS, Message, Payload, Record};
use budget::Budget;
pub(crate) use comparisons::AttributeName;
use error::EvalError;
use evaluate::{Evaluator, Variable};
pub(crate) use flow::{Flow, Input};
use origin::Origins;
pub(crate) use reads::Reads;
use value::{Entry, Map, Shared, Value};

pub(crate) struct Expression {
    program: Program,
    /// Only these are made, so the payload is parsed only for an expression that reads it.
    variables: Vec<&'static str>,
    reads: Reads,
    origins: Origins,
    attribute_names: Vec<AttributeName>,
    text: String,
}

impl Expression {
    /// An error says what is wrong and where.
    pub(crate) fn compile(text: &str) -> Result<Self, String> {
        let program = language::compile(text).map_err(|error| error.to_string())?;
        let attribute_names = comparisons::check(program.expression()).map_err(|error| error.to_string())?;
        let variables = FIELDS.into_iter().filter(|name| program.references().has_variable(name)).collect();
        let reads = Reads::in_trees(vec![program.expression()]);
        let origins = Origins::of(program.expression());
        Ok(Self { program, variables, reads, origins, attribute_names, text: text.into() })
    }

    /// What this expression alone makes of a record.
    pub(crate) fn compute(&self, record: &Record<'_>, role: &str) -> Result<Data<'static>, Cause> {
        Scope::new(record.message, record.payload, &self.reads)
            .with_lowercase_attributes(record.has_lowercase_attributes)
            .compute(self, role)
    }

    pub(crate) fn attribute_names(&self) -> &[AttributeName] {
        &self.attribute_names
    }

    /// Where the parts of its result can come from.
    pub(crate) fn analyze_flow(&self) -> Flow {
        Flow::of(self.program.expression())
    }

    fn to_cause(&self, error: &EvalError, role: &dyn Display) -> Cause {
        let mut words = self.text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let cause = match error {
            // A key that the expression computed may be a value of the message's.
            EvalError::NoSuchKey(key) if !key.is_empty() && words.any(|word| word == &**key) => {
                return Cause::new(format!(
                    "{role} failed: there is no key {key:?}; if it is optional, test for it with has()"
                ));
            }
            _ => Cause::new(format!("{role} failed: {error}")),
        };
        match error.detail() {
            Some(detail) => cause.with_detail(detail),
            None => cause,
        }
    }
}

/// One message, as expressions see it.
pub(crate) struct Scope<'a> {
    message: &'a Message,
    payload: Payload<'a>,
    reads: &'a Reads,
    variables: Vec<Variable<'a>>,
    has_lowercase_attributes: bool,
}

impl<'a> Scope<'a> {
    /// `reads` must be of all the expressions that will be evaluated.
    pub(crate) fn new(message: &'a Message, payload: Payload<'a>, reads: &'a Reads) -> Self {
        Self { message, payload, reads, variables: Vec::new(), has_lowercase_attributes: false }
    }

    /// If true, `attributes.eventType` also finds `eventtype`.
    pub(crate) fn with_lowercase_attributes(self, has_lowercase_attributes: bool) -> Self {
        Self { has_lowercase_attributes, ..self }
    }

    /// `role` names the expression in an error.
    pub(crate) fn test(&mut self, expression: &Expression, role: &dyn Display) -> Result<bool, Cause> {
        let result = self.evaluate(expression, role, |value, _| {
            Ok(if let Value::Bool(flag) = value { Ok(*flag) } else { Err(value.type_name()) })
        })?;
        result.map_err(|type_name| Cause::new(format!("{role} gave a {type_name}, not true or false")))
    }

    pub(crate) fn compute(&mut self, expression: &Expression, role: &str) -> Result<Data<'static>, Cause> {
        self.evaluate(expression, &role, |value, budget| match value {
            Value::String(text) => Ok(Data::Text(String::from(&**text).into())),
            Value::Bytes(bytes) => Ok(Data::Bytes(bytes.to_vec().into())),
            other => Ok(Data::Json(json::write(other, budget)?.into())),
        })
    }

    fn evaluate<T>(
        &mut self,
        expression: &Expression,
        role: &dyn Display,
        convert: impl FnOnce(&Value<'_>, &mut Budget) -> Result<T, EvalError>,
    ) -> Result<T, Cause> {
        for &name in &expression.variables {
            if !self.variables.iter().any(|variable| variable.name == name) {
                let value = self.build_variable(name);
                let value =
                    value.map_err(|error| Cause::new(format!("{role} cannot read the payload: {error}")))?;
                self.variables.push(Variable { name, value: Ok(value) });
            }
        }
        let mut budget = Budget::new(self.payload.as_bytes().len());
        let value = Evaluator::new(&self.variables, &expression.origins, &mut budget)
            .evaluate(expression.program.expression());
        value
            .and_then(|value| convert(&value, &mut budget))
            .map_err(|error| expression.to_cause(&error, role))
    }

    fn build_variable(&self, name: &str) -> Result<Value<'a>, json::ReadError> {
        let message = self.message;
        let text = |text: &'a Option<String>| Value::borrow_text(text.as_deref().unwrap_or_default());
        Ok(match name {
            "data" => match self.payload {
                Payload::Text(text) => Value::borrow_text(text),
                Payload::Bytes(bytes) => Value::Bytes(Shared::Borrowed(bytes)),
                Payload::Json(json) => json::read(json, self.reads)?,
            },
            "attributes" => {
                let entries = message.attributes.iter().map(|(key, value)| Entry {
                    key: Value::borrow_text(key),
                    value: Value::borrow_text(value),
                });
                let mut map = Map::new(entries.collect());
                map.has_lowercase_keys = self.has_lowercase_attributes;
                Value::Map(map.into())
            }
            "message_id" => Value::borrow_text(&message.id),
            "publish_time" => message.publish_time.map_or(Value::Null, Value::from_time),
            "receive_time" => Value::from_time(message.receive_time),
            "subscription" => text(&message.subscription),
            "topic" => text(&message.topic),
            "ordering_key" => text(&message.ordering_key),
            _ => Value::from_int(message.delivery_attempt.unwrap_or(0).into()),
        })
    }
}
