//! The functions that pass values through or depend on how numbers are kept. All others are the library's.

use std::cmp::Ordering;
use std::ops::Range;

use super::budget::Budget;
use super::error::EvalError;
use super::number::Number;
use super::value::Value;
use super::{library, operators};

/// From the year 1 to the end of 9999, as in CEL.
const TIMESTAMP_SECONDS: Range<f64> = -62_135_596_800.0..253_402_300_800.0;
/// Printing a number and parsing its digits.
const CONVERSION_STEPS: usize = 16;

/// With `is_member`, the first argument is the receiver.
pub(super) fn call<'a>(
    name: &str,
    is_member: bool,
    arguments: &[Value<'a>],
    budget: &mut Budget,
) -> Result<Value<'a>, EvalError> {
    // Each use of a payload's number parses its text.
    let numbers = arguments.iter().filter(|argument| matches!(argument, Value::Number(_)));
    budget.charge_scan(numbers.map(Value::scalar_size).sum())?;
    Ok(match (name, arguments) {
        ("dyn", [value]) => value.clone(),
        ("type", [value]) => Value::Type(value.type_name()),
        ("size", [Value::List(items)]) => Value::from_int(items.len() as i64),
        ("size", [Value::Map(map)]) => Value::from_int(map.entries().len() as i64),
        ("string", [Value::Number(number @ (Number::Json(_) | Number::Wide(_)))])
            if let Some(decimal) = number.to_decimal() =>
        {
            let text = decimal.without_trailing_zeros().to_string();
            budget.charge_bytes(text.len())?;
            Value::copy_text(&text)
        }
        // As a double, 0.99999999999999999999 would be 1.
        ("int" | "uint", [Value::Number(number @ (Number::Json(_) | Number::Wide(_)))])
            if number.type_name() == "double"
                && let Some(decimal) = number.to_decimal() =>
        {
            let text = decimal.to_string();
            budget.charge_scan(text.len())?;
            let digits = text.split('.').next().unwrap_or_default();
            let integer = if name == "int" {
                digits.parse().map(Number::Int)
            } else {
                digits.parse().map(Number::UInt)
            };
            Value::Number(integer.map_err(|_| EvalError::Overflow)?)
        }
        ("timestamp", [Value::Number(seconds)]) if seconds.type_name() == "double" => {
            budget.charge_steps(CONVERSION_STEPS)?;
            to_timestamp(*seconds).ok_or(EvalError::TimestampOutOfRange)?
        }
        ("optional.none", []) => Value::Optional(None),
        ("optional.of", [value]) => Value::from_option(Some(value.clone())),
        ("optional.ofNonZeroValue", [value]) => Value::from_option((!is_zero(value)).then(|| value.clone())),
        ("hasValue", [Value::Optional(inner)]) => Value::Bool(inner.is_some()),
        ("value", [Value::Optional(None)]) => return Err(EvalError::EmptyOptional),
        ("value", [Value::Optional(Some(inner))]) => Value::clone(inner),
        ("math.@max", _) => find_extreme(arguments, Ordering::Greater, budget)?,
        ("math.@min", _) => find_extreme(arguments, Ordering::Less, budget)?,
        _ if name.starts_with("math.") => call_math(name, arguments, budget)?,
        _ => library::call(name, is_member, arguments, budget)?,
    })
}

/// Uses the decimal digits, since the double nearest to 1767225600.123 is 93 ns less. Digits past the ninth are dropped.
fn to_timestamp(seconds: Number<'_>) -> Option<Value<'static>> {
    let double = Some(seconds.to_double()).filter(|double| TIMESTAMP_SECONDS.contains(double))?;
    let text = seconds.to_decimal().map_or_else(|| double.to_string(), |decimal| decimal.to_string());
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let nanos: i128 = format!("{whole}{fraction:0<9.9}").parse().ok()?;
    let whole_seconds = nanos.div_euclid(1_000_000_000).try_into().ok()?;
    let time =
        chrono::DateTime::from_timestamp(whole_seconds, nanos.rem_euclid(1_000_000_000).try_into().ok()?)?;
    Some(Value::Timestamp(time.fixed_offset().into()))
}

/// The library has some of these only for doubles, and a payload's whole number is an int.
fn call_math<'a>(name: &str, arguments: &[Value<'a>], budget: &mut Budget) -> Result<Value<'a>, EvalError> {
    if let [Value::Number(number)] = arguments
        && let integer @ (Number::Int(_) | Number::UInt(_) | Number::Wide(_)) = number.resolve()?
    {
        match name {
            "math.ceil" | "math.floor" | "math.round" | "math.trunc" => return Ok(Value::Number(integer)),
            "math.isInf" | "math.isNaN" => return Ok(Value::Bool(false)),
            "math.isFinite" => return Ok(Value::Bool(true)),
            _ => {}
        }
    }
    library::call(name, false, arguments, budget)
}

/// `math.greatest` and `math.least` give one of their arguments unchanged.
fn find_extreme<'a>(
    arguments: &[Value<'a>],
    side: Ordering,
    budget: &mut Budget,
) -> Result<Value<'a>, EvalError> {
    const OPERATION: &str = "math.greatest or math.least";
    let candidates = if let [Value::List(items)] = arguments { items } else { arguments };
    let mut extreme = candidates
        .first()
        .ok_or(EvalError::WrongType { operation: OPERATION, type_name: "an empty list" })?;
    for candidate in candidates {
        if !matches!(candidate, Value::Number(_)) {
            return Err(candidate.wrong_type(OPERATION));
        }
        let ordering = operators::compare(candidate, extreme, budget)?;
        if ordering.ok_or(EvalError::WrongType { operation: OPERATION, type_name: "NaN" })? == side {
            extreme = candidate;
        }
    }
    Ok(extreme.clone())
}

fn is_zero(value: &Value<'_>) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.to_double() == 0.0,
        Value::String(_) | Value::Bytes(_) => value.scalar_size() == 0,
        Value::List(items) => items.is_empty(),
        Value::Map(map) => map.entries().is_empty(),
        Value::Duration(span) => span.inner().is_zero(),
        Value::Timestamp(time) => cel::common::traits::Zeroer::is_zero_value(time),
        Value::Optional(_) | Value::Type(_) => false,
    }
}
