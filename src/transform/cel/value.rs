//! The values of an evaluation. Cloning one never copies its content, so only making a new one costs memory.

use std::ops::Deref;
use std::rc::Rc;

use cel::common::ast::LiteralValue;
use cel::common::types::{CelDuration, CelTimestamp};

use super::error::EvalError;
use super::number::Number;

pub(super) const TIMESTAMP_TYPE: &str = "google.protobuf.Timestamp";
pub(super) const DURATION_TYPE: &str = "google.protobuf.Duration";
/// What one element of a list, or one key or value of a map, counts against the byte limit.
pub(super) const VALUE_SIZE: usize = 32;

#[derive(Debug, Clone)]
pub(super) enum Value<'a> {
    Null,
    Bool(bool),
    Number(Number<'a>),
    String(Shared<'a, str>),
    Bytes(Shared<'a, [u8]>),
    List(Rc<Vec<Value<'a>>>),
    Map(Rc<Map<'a>>),
    Optional(Option<Rc<Value<'a>>>),
    Timestamp(CelTimestamp),
    Duration(CelDuration),
    Type(&'a str),
}

#[derive(Debug)]
pub(super) enum Shared<'a, T: ?Sized> {
    Borrowed(&'a T),
    Counted(Rc<T>),
}

/// Sorted by key, so that loops and output have the same order on every instance.
#[derive(Debug)]
pub(super) struct Map<'a> {
    entries: Vec<Entry<'a>>,
    /// Whether a key that is missing is looked up again in lower case.
    pub(super) has_lowercase_keys: bool,
}

#[derive(Debug)]
pub(super) struct Entry<'a> {
    pub(super) key: Value<'a>,
    pub(super) value: Value<'a>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key<'a> {
    Bool(bool),
    Integer(i128),
    String(&'a str),
}

impl<T: ?Sized> Clone for Shared<'_, T> {
    fn clone(&self) -> Self {
        match self {
            Self::Borrowed(content) => Self::Borrowed(content),
            Self::Counted(content) => Self::Counted(Rc::clone(content)),
        }
    }
}

impl<T: ?Sized> Deref for Shared<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self {
            Self::Borrowed(content) => content,
            Self::Counted(content) => content,
        }
    }
}

impl<'a> Value<'a> {
    pub(super) fn from_literal(literal: &'a LiteralValue) -> Self {
        match literal {
            LiteralValue::Null => Self::Null,
            LiteralValue::Boolean(flag) => Self::Bool(*flag.inner()),
            LiteralValue::Int(number) => Self::from_int(*number.inner()),
            LiteralValue::UInt(number) => Self::Number(Number::UInt(*number.inner())),
            LiteralValue::Double(number) => Self::Number(Number::Double(*number.inner())),
            LiteralValue::String(text) => Self::borrow_text(text.inner()),
            LiteralValue::Bytes(bytes) => Self::Bytes(Shared::Borrowed(bytes.inner())),
        }
    }

    pub(super) fn from_int(value: i64) -> Self {
        Self::Number(Number::Int(value))
    }

    pub(super) fn from_time(time: jiff::Timestamp) -> Self {
        let whole_seconds = chrono::DateTime::from_timestamp(time.as_second(), 0).unwrap_or_default();
        let fraction = chrono::TimeDelta::nanoseconds(time.subsec_nanosecond().into());
        Self::Timestamp((whole_seconds + fraction).fixed_offset().into())
    }

    pub(super) fn borrow_text(text: &'a str) -> Self {
        Self::String(Shared::Borrowed(text))
    }

    pub(super) fn copy_text(text: &str) -> Self {
        Self::String(Shared::Counted(text.into()))
    }

    pub(super) fn from_option(value: Option<Self>) -> Self {
        Self::Optional(value.map(Rc::new))
    }

    pub(super) fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null_type",
            Self::Bool(_) => "bool",
            Self::Number(number) => number.type_name(),
            Self::String(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "list",
            Self::Map(_) => "map",
            Self::Optional(_) => "optional_type",
            Self::Timestamp(_) => TIMESTAMP_TYPE,
            Self::Duration(_) => DURATION_TYPE,
            Self::Type(_) => "type",
        }
    }

    /// The bytes that an operation on this scalar may have to read.
    pub(super) fn scalar_size(&self) -> usize {
        match self {
            Self::Number(Number::Json(text)) => text.len(),
            Self::String(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 0,
        }
    }

    pub(super) fn wrong_type(&self, operation: &'static str) -> EvalError {
        EvalError::WrongType { operation, type_name: self.type_name() }
    }

    pub(super) fn to_bool(&self, operation: &'static str) -> Result<bool, EvalError> {
        if let Self::Bool(flag) = self { Ok(*flag) } else { Err(self.wrong_type(operation)) }
    }

    pub(super) fn as_key(&self) -> Option<Key<'_>> {
        match self {
            Self::Bool(flag) => Some(Key::Bool(*flag)),
            Self::Number(number) => number.to_index().map(Key::Integer),
            Self::String(text) => Some(Key::String(text)),
            _ => None,
        }
    }
}

impl<'a> Map<'a> {
    /// Of entries with the same key, the last stays.
    pub(super) fn new(mut entries: Vec<Entry<'a>>) -> Self {
        entries.reverse();
        entries.sort_by(|left, right| left.key.as_key().cmp(&right.key.as_key()));
        entries.dedup_by(|left, right| left.key.as_key() == right.key.as_key());
        entries.shrink_to_fit();
        Self { entries, has_lowercase_keys: false }
    }

    pub(super) fn entries(&self) -> &[Entry<'a>] {
        &self.entries
    }

    pub(super) fn get(&self, key: &Value<'_>) -> Option<&Value<'a>> {
        let find = |key: Key<'_>| {
            let key = Some(key);
            let index = self.entries.binary_search_by(|entry| entry.key.as_key().cmp(&key)).ok()?;
            Some(&self.entries[index].value)
        };
        find(key.as_key()?).or_else(|| match key {
            Value::String(name) if self.has_lowercase_keys => find(Key::String(&name.to_ascii_lowercase())),
            _ => None,
        })
    }
}
