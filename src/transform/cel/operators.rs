//! The operators whose operands are all evaluated first.

use std::cmp::Ordering;
use std::rc::Rc;

use super::budget::Budget;
use super::error::{EvalError, excerpt};
use super::library::{from_library, to_library};
use super::number::Arithmetic;
use super::origin::Origin;
use super::value::{Shared, VALUE_SIZE, Value};

fn wrong_types(operation: &'static str, left: &Value<'_>, right: &Value<'_>) -> EvalError {
    EvalError::WrongTypes { operation, left: left.type_name(), right: right.type_name() }
}

pub(super) fn are_equal(left: &Value<'_>, right: &Value<'_>, budget: &mut Budget) -> Result<bool, EvalError> {
    budget.charge_steps(1)?;
    match (left, right) {
        (Value::Null, Value::Null) | (Value::Optional(None), Value::Optional(None)) => Ok(true),
        (Value::Optional(Some(left)), Value::Optional(Some(right))) => are_equal(left, right, budget),
        (Value::Type(left), Value::Type(right)) => Ok(left == right),
        (Value::List(left), Value::List(right)) if left.len() == right.len() => {
            are_all_equal(left.iter().zip(right.iter()), budget)
        }
        (Value::Map(left), Value::Map(right)) if left.entries().len() == right.entries().len() => {
            let entries = left.entries().iter().zip(right.entries());
            let pairs =
                entries.flat_map(|(left, right)| [(&left.key, &right.key), (&left.value, &right.value)]);
            are_all_equal(pairs, budget)
        }
        _ if std::mem::discriminant(left) != std::mem::discriminant(right) => Ok(false),
        (Value::List(_) | Value::Map(_) | Value::Optional(_), _) => Ok(false),
        _ => Ok(compare(left, right, budget)? == Some(Ordering::Equal)),
    }
}

fn are_all_equal<'v, 'l: 'v, 'r: 'v>(
    pairs: impl Iterator<Item = (&'v Value<'l>, &'v Value<'r>)>,
    budget: &mut Budget,
) -> Result<bool, EvalError> {
    for (left, right) in pairs {
        if !are_equal(left, right, budget)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `None` if one is NaN.
pub(super) fn compare(
    left: &Value<'_>,
    right: &Value<'_>,
    budget: &mut Budget,
) -> Result<Option<Ordering>, EvalError> {
    budget.charge_scan(match (left, right) {
        (Value::String(_), Value::String(_)) => left.scalar_size().min(right.scalar_size()),
        _ => left.scalar_size() + right.scalar_size(),
    })?;
    Ok(Some(match (left, right) {
        (Value::Number(left), Value::Number(right)) => return left.compare(*right),
        (Value::Bool(left), Value::Bool(right)) => left.cmp(right),
        (Value::String(left), Value::String(right)) => (**left).cmp(right),
        (Value::Bytes(left), Value::Bytes(right)) => (**left).cmp(right),
        (Value::Timestamp(left), Value::Timestamp(right)) => left.inner().cmp(right.inner()),
        (Value::Duration(left), Value::Duration(right)) => left.inner().cmp(right.inner()),
        _ => return Err(wrong_types("a comparison", left, right)),
    }))
}

pub(super) fn contains(
    container: &Value<'_>,
    item: &Value<'_>,
    budget: &mut Budget,
) -> Result<bool, EvalError> {
    match container {
        Value::Map(map) => budget.charge_scan(item.scalar_size()).map(|()| map.get(item).is_some()),
        Value::List(items) => {
            for other in items.iter() {
                if are_equal(item, other, budget)? {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        other => Err(other.wrong_type("in")),
    }
}

/// `None` if the container has no such key or index.
pub(super) fn find<'a>(
    container: &Value<'a>,
    key: &Value<'_>,
    budget: &mut Budget,
) -> Result<Option<Value<'a>>, EvalError> {
    budget.charge_scan(key.scalar_size())?;
    match (container, key) {
        (Value::Map(map), Value::Bool(_) | Value::Number(_) | Value::String(_)) => Ok(map.get(key).cloned()),
        (Value::List(items), Value::Number(number)) if let Some(index) = number.to_index() => {
            Ok(usize::try_from(index).ok().and_then(|index| items.get(index)).cloned())
        }
        _ => Err(wrong_types("selection", container, key)),
    }
}

/// `a.b` and `a[b]`, or with `is_optional` `a.?b` and `a[?b]`. Selecting from an optional gives an optional.
pub(super) fn select<'a>(
    container: &Value<'a>,
    key: &Value<'_>,
    is_optional: bool,
    budget: &mut Budget,
) -> Result<Value<'a>, EvalError> {
    match container {
        Value::Optional(None) => Ok(Value::Optional(None)),
        Value::Optional(Some(inner)) => find(inner, key, budget).map(Value::from_option),
        _ if is_optional => find(container, key, budget).map(Value::from_option),
        _ => find(container, key, budget)?.ok_or_else(|| match (container, key) {
            (Value::List(_), _) => EvalError::IndexOutOfRange,
            (_, Value::String(key)) => EvalError::NoSuchKey(excerpt(key)),
            _ => EvalError::NoSuchKey(Rc::default()),
        }),
    }
}

pub(super) fn apply<'a>(
    operation: Arithmetic,
    origin: Origin,
    left: &Value<'a>,
    right: &Value<'a>,
    budget: &mut Budget,
) -> Result<Value<'a>, EvalError> {
    let size = left.scalar_size() + right.scalar_size();
    budget.charge_scan(size)?;
    let is_sum = operation == Arithmetic::Add;
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => {
            left.apply(operation, *right, origin).map(Value::Number)
        }
        (Value::String(left), Value::String(right)) if is_sum => {
            budget.charge_bytes(size)?;
            Ok(Value::copy_text(&[&**left, right].concat()))
        }
        (Value::Bytes(left), Value::Bytes(right)) if is_sum => {
            budget.charge_bytes(size)?;
            Ok(Value::Bytes(Shared::Counted([&**left, right].concat().into())))
        }
        (Value::List(left), Value::List(right)) if is_sum => {
            budget.charge_bytes((1 + left.len() + right.len()) * VALUE_SIZE)?;
            Ok(Value::List([&left[..], right].concat().into()))
        }
        (Value::Timestamp(_) | Value::Duration(_), Value::Timestamp(_) | Value::Duration(_)) => {
            let first = to_library(left, budget)?;
            let second = to_library(right, budget)?;
            let result = match operation {
                Arithmetic::Add => first.as_adder().map(|adder| adder.add(&*second)),
                Arithmetic::Subtract => first.as_subtractor().map(|subtractor| subtractor.sub(&*second)),
                _ => None,
            };
            let result = result.ok_or_else(|| wrong_types(operation.symbol(), left, right))?;
            from_library(
                &*result.map_err(|error| EvalError::from_library(operation.symbol(), &error))?,
                budget,
            )
        }
        _ => Err(wrong_types(operation.symbol(), left, right)),
    }
}
