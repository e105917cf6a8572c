//! JSON as values, and values as JSON. A number keeps its text in both directions.

use std::borrow::Cow;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Reads;
use super::budget::Budget;
use super::error::EvalError;
use super::number::Number;
use super::value::{Entry, Key, Map, Value};
use crate::encoding::base64;
use crate::encoding::json::{append, unescape};
use crate::message::UtcTime;

/// Each takes some tens of bytes in the tree, however few it takes in the payload.
const MAX_VALUES: usize = 1_000_000;
const MAX_DEPTH: usize = 128;

#[derive(Debug, thiserror::Error)]
pub(super) enum ReadError {
    #[error("it has more than {MAX_VALUES} values")]
    TooManyValues,
    #[error("it is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("a string is not valid Unicode")]
    InvalidUnicode,
    #[error("it is not valid JSON")]
    Malformed,
}

/// Builds only the parts that `reads` names.
pub(super) fn read<'a>(json: &'a str, reads: &Reads) -> Result<Value<'a>, ReadError> {
    Reader { rest: json, value_count: 0 }.read_value(reads, 0)
}

/// Follows the punctuation itself, because a serde visitor never gets a number's text.
struct Reader<'a> {
    rest: &'a str,
    value_count: usize,
}

impl<'a> Reader<'a> {
    fn read_value(&mut self, reads: &Reads, depth: usize) -> Result<Value<'a>, ReadError> {
        self.value_count += 1;
        if self.value_count > MAX_VALUES {
            return Err(ReadError::TooManyValues);
        }
        if depth > MAX_DEPTH {
            return Err(ReadError::TooDeep);
        }
        if self.consume('{') {
            return self.read_object(reads, depth);
        }
        if reads.is_whole() && self.consume('[') {
            let mut items = Vec::new();
            while !self.consume(']') {
                items.push(self.read_value(reads, depth + 1)?);
                self.consume(',');
            }
            items.shrink_to_fit();
            return Ok(Value::List(items.into()));
        }
        let token = self.read_raw()?;
        Ok(match token.as_bytes().first() {
            Some(b'"') => to_text(unescape(token).ok_or(ReadError::InvalidUnicode)?),
            Some(b't') => Value::Bool(true),
            Some(b'f') => Value::Bool(false),
            Some(b'n') => Value::Null,
            // Only keys are asked of this list, and a list has none.
            Some(b'[') => Value::List(Rc::default()),
            _ => Value::Number(Number::Json(token)),
        })
    }

    fn read_object(&mut self, reads: &Reads, depth: usize) -> Result<Value<'a>, ReadError> {
        let mut entries = Vec::new();
        while !self.consume('}') {
            let key = unescape(self.read_raw()?).ok_or(ReadError::InvalidUnicode)?;
            self.consume(':');
            match reads.member(&key) {
                Some(reads) => {
                    entries.push(Entry { key: to_text(key), value: self.read_value(reads, depth + 1)? })
                }
                None => drop(self.read_raw()?),
            }
            self.consume(',');
        }
        Ok(Value::Map(Map::new(entries).into()))
    }

    fn consume(&mut self, punctuation: char) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(punctuation).map(|rest| self.rest = rest).is_some()
    }

    /// The text of the next value.
    fn read_raw(&mut self) -> Result<&'a str, ReadError> {
        let rest = self.rest.trim_ascii_start();
        let raw = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(rest));
        let raw = raw.map_err(|_| ReadError::Malformed)?.get();
        self.rest = &rest[raw.len()..];
        Ok(raw)
    }
}

fn to_text(text: Cow<'_, str>) -> Value<'_> {
    match text {
        Cow::Borrowed(text) => Value::borrow_text(text),
        Cow::Owned(text) => Value::copy_text(&text),
    }
}

/// With sorted keys. The output counts against the budget, since a value can hold one list many times over.
pub(super) fn write(value: &Value<'_>, budget: &mut Budget) -> Result<String, EvalError> {
    let mut out = Vec::with_capacity(256);
    write_value(&mut out, value, budget)?;
    budget.charge_bytes(out.len())?;
    String::from_utf8(out).map_err(|_| EvalError::NotJson("invalid text"))
}

fn write_value(out: &mut Vec<u8>, value: &Value<'_>, budget: &mut Budget) -> Result<(), EvalError> {
    budget.charge_steps(1)?;
    budget.check_bytes(out.len() + value.scalar_size())?;
    match value {
        Value::Null => out.extend(b"null"),
        Value::Bool(flag) => append(out, flag),
        Value::Number(Number::Json(text)) => out.extend(text.as_bytes()),
        Value::Number(Number::Int(value)) => append(out, value),
        Value::Number(Number::UInt(value)) => append(out, value),
        Value::Number(Number::Wide(value)) => append(out, value),
        Value::Number(Number::Double(value)) if value.is_finite() => append(out, value),
        Value::Number(Number::Double(_)) => return Err(EvalError::NotJson("NaN or an infinity")),
        Value::String(text) => {
            // A control character takes six bytes as JSON.
            if budget.check_bytes(out.len() + 6 * text.len()).is_err() {
                budget.check_bytes(out.len() + text.bytes().map(escaped_size).sum::<usize>())?;
            }
            append(out, &&**text);
        }
        Value::Bytes(bytes) => append(out, &base64::encode(bytes)),
        Value::Timestamp(time) => {
            let time = time.inner();
            let nanos =
                i128::from(time.timestamp()) * 1_000_000_000 + i128::from(time.timestamp_subsec_nanos());
            let time =
                UtcTime::from_nanosecond(nanos).map_err(|_| EvalError::NotJson("a time after 9999"))?;
            append(out, &time);
        }
        Value::Duration(span) => append(out, &format_duration(*span.inner())),
        Value::List(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                write_value(out, item, budget)?;
            }
            out.push(b']');
        }
        Value::Map(map) => {
            out.push(b'{');
            for (index, entry) in map.entries().iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                match entry.key.as_key() {
                    Some(Key::Bool(flag)) => append(out, &flag.to_string()),
                    Some(Key::Integer(number)) => append(out, &number.to_string()),
                    _ => write_value(out, &entry.key, budget)?,
                }
                out.push(b':');
                write_value(out, &entry.value, budget)?;
            }
            out.push(b'}');
        }
        Value::Optional(_) => return Err(EvalError::NotJson("an optional")),
        Value::Type(_) => return Err(EvalError::NotJson("a type")),
    }
    Ok(())
}

/// Seconds, with every digit of the fraction.
fn format_duration(duration: chrono::TimeDelta) -> String {
    let sign = if duration < chrono::TimeDelta::zero() { "-" } else { "" };
    let magnitude = duration.abs();
    let seconds = format!("{}.{:09}", magnitude.num_seconds(), magnitude.subsec_nanos());
    format!("{sign}{}s", seconds.trim_end_matches('0').trim_end_matches('.'))
}

fn escaped_size(byte: u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..0x20 => 6,
        _ => 1,
    }
}
