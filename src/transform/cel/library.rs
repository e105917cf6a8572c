//! Calls into the `cel` crate's functions, each charged to the budget before it runs.

use std::collections::HashMap;

use cel::common::types::{
    CelBool, CelBytes, CelDouble, CelDuration, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString,
    CelTimestamp, CelUInt,
};
use cel::common::value::{CowVal, Val};

use super::budget::Budget;
use super::error::EvalError;
use super::language::ENV;
use super::number::Number;
use super::value::{Shared, VALUE_SIZE, Value};

/// Finding the overload and boxing the arguments.
const CALL_STEPS: usize = 8;
/// A part of a split string, as the library's value and then as ours.
const SPLIT_PART_SIZE: usize = 3 * VALUE_SIZE;
/// The largest double, with the largest precision that `format` allows.
const MAX_FORMATTED_NUMBER_SIZE: usize = 420;

/// With `is_member`, the first argument is the receiver.
pub(super) fn call<'a>(
    name: &str,
    is_member: bool,
    arguments: &[Value<'a>],
    budget: &mut Budget,
) -> Result<Value<'a>, EvalError> {
    charge_call(name, arguments, budget)?;
    let converted = arguments.iter().map(|argument| to_library(argument, budget).map(CowVal::Owned));
    let converted = converted.collect::<Result<Vec<_>, _>>()?;
    let function = ENV.function(name).and_then(|function| function.find_overload(is_member, &converted));
    let function = function.ok_or_else(|| EvalError::NoSuchOverload(name.into()))?;
    from_library(&*function(converted).map_err(|error| EvalError::from_library(name, &error))?, budget)
}

/// A function that is not named here must take time and memory in proportion to its arguments.
fn charge_call(name: &str, arguments: &[Value<'_>], budget: &mut Budget) -> Result<(), EvalError> {
    budget.charge_steps(CALL_STEPS)?;
    if let ("startsWith" | "endsWith", [_, affix]) = (name, arguments) {
        return budget.charge_scan(affix.scalar_size());
    }
    budget.charge_scan(arguments.iter().map(Value::scalar_size).sum())?;
    // A negative count is no limit.
    let max_count = |rest: &[Value<'_>]| match rest {
        [Value::Number(count)] => {
            count.to_index().and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX)
        }
        _ => usize::MAX,
    };
    match (name, arguments) {
        ("indexOf" | "lastIndexOf", [Value::String(text), Value::String(needle), ..]) => {
            // It compares at every offset of a copy with four bytes for each character.
            budget.charge_scan(text.len().saturating_mul(4 + needle.len() / 8))?;
            budget.check_bytes(4 * (text.len() + needle.len()))
        }
        ("replace", [Value::String(text), Value::String(old), Value::String(new), rest @ ..]) => {
            let count = text.matches(&**old).take(max_count(rest)).count();
            budget.charge_steps(count)?;
            budget.check_bytes(count.saturating_mul(new.len()).saturating_add(text.len()))
        }
        ("split", [Value::String(text), Value::String(separator), rest @ ..]) => {
            let count = text.split(&**separator).take(max_count(rest)).count();
            budget.charge_steps(count)?;
            budget.check_bytes(count * SPLIT_PART_SIZE + text.len())
        }
        ("join", [Value::List(items), separator @ ..]) => {
            budget.charge_steps(items.len())?;
            let separator_size = separator.first().map_or(0, Value::scalar_size);
            let sizes = items.iter().map(|item| item.scalar_size() + separator_size);
            budget.check_bytes(sizes.fold(0, usize::saturating_add))
        }
        ("format", [template, values]) => {
            let size = max_formatted_size(values, budget)?;
            budget.charge_scan(size)?;
            budget.check_bytes(size.saturating_add(template.scalar_size()))
        }
        _ => Ok(()),
    }
}

fn max_formatted_size(value: &Value<'_>, budget: &mut Budget) -> Result<usize, EvalError> {
    budget.charge_steps(1)?;
    let mut add = |size: usize, value| Ok(size.saturating_add(max_formatted_size(value, budget)?));
    match value {
        Value::List(items) => items.iter().try_fold(2, add),
        Value::Map(map) => map.entries().iter().try_fold(2, |size, entry| {
            let size = add(size, &entry.key)?;
            add(size, &entry.value)
        }),
        Value::Number(_) => Ok(MAX_FORMATTED_NUMBER_SIZE),
        // Hexadecimal doubles a string.
        other => Ok(2 * other.scalar_size() + VALUE_SIZE),
    }
}

/// Strings are borrowed. Lists and maps are copied, at the budget's cost.
pub(super) fn to_library<'v>(
    value: &'v Value<'_>,
    budget: &mut Budget,
) -> Result<Box<dyn Val + 'v>, EvalError> {
    budget.charge_steps(1)?;
    Ok(match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(flag) => Box::new(CelBool::from(*flag)),
        Value::Number(number) => {
            budget.charge_scan(value.scalar_size())?;
            match number.resolve()? {
                Number::Int(value) => Box::new(CelInt::from(value)),
                Number::UInt(value) => Box::new(CelUInt::from(value)),
                other => Box::new(CelDouble::from(other.to_double())),
            }
        }
        Value::String(text) => Box::new(CelString::from(&**text)),
        Value::Type(name) => Box::new(CelString::from(*name)),
        Value::Bytes(bytes) => Box::new(CelBytes::from(&**bytes)),
        Value::Timestamp(time) => Box::new(CelTimestamp::from(*time.inner())),
        Value::Duration(span) => Box::new(CelDuration::from(*span.inner())),
        Value::List(items) => {
            budget.charge_bytes(items.len() * VALUE_SIZE)?;
            let items = items.iter().map(|item| to_library(item, budget));
            Box::new(CelList::from(items.collect::<Result<Vec<_>, _>>()?))
        }
        Value::Map(map) => {
            budget.charge_bytes(map.entries().len() * 2 * VALUE_SIZE)?;
            let mut entries = HashMap::new();
            for entry in map.entries() {
                budget.charge_scan(entry.key.scalar_size())?;
                let key = CelMapKey::try_from(CowVal::Owned(to_library(&entry.key, budget)?));
                let key = key.map_err(|_| entry.key.wrong_type("a map key"))?;
                entries.insert(key, to_library(&entry.value, budget)?);
            }
            Box::new(CelMap::from(entries))
        }
        Value::Optional(_) => return Err(value.wrong_type("this function")),
    })
}

pub(super) fn from_library(value: &dyn Val, budget: &mut Budget) -> Result<Value<'static>, EvalError> {
    Ok(if let Some(flag) = value.downcast_ref::<CelBool>() {
        Value::Bool(*flag.inner())
    } else if let Some(text) = value.downcast_ref::<CelString>() {
        budget.charge_bytes(text.inner().len())?;
        Value::copy_text(text.inner())
    } else if let Some(number) = value.downcast_ref::<CelInt>() {
        Value::from_int(*number.inner())
    } else if let Some(number) = value.downcast_ref::<CelUInt>() {
        Value::Number(Number::UInt(*number.inner()))
    } else if let Some(number) = value.downcast_ref::<CelDouble>() {
        Value::Number(Number::Double(*number.inner()))
    } else if let Some(bytes) = value.downcast_ref::<CelBytes>() {
        budget.charge_bytes(bytes.inner().len())?;
        Value::Bytes(Shared::Counted(bytes.inner().into()))
    } else if let Some(time) = value.downcast_ref::<CelTimestamp>() {
        // chrono's form of a leap second, which would be written as the next second.
        if time.inner().timestamp_subsec_nanos() >= 1_000_000_000 {
            return Err(EvalError::TimestampOutOfRange);
        }
        Value::Timestamp((*time.inner()).into())
    } else if let Some(span) = value.downcast_ref::<CelDuration>() {
        Value::Duration((*span.inner()).into())
    } else if let Some(list) = value.downcast_ref::<CelList>() {
        budget.charge_bytes(list.inner().len() * VALUE_SIZE)?;
        let items = list.inner().iter().map(|item| from_library(&**item, budget));
        Value::List(items.collect::<Result<Vec<_>, _>>()?.into())
    } else {
        return Err(EvalError::Undefined);
    })
}
