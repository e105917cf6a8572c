//! Numbers in expressions. A result depends on a payload number's value, and never on its spelling.

use std::cmp::Ordering;

use super::error::EvalError;
use super::origin::Origin;
use crate::transform::table::Number as Decimal;

/// Above this, a double does not keep every integer.
const MAX_EXACT_INTEGER: f64 = ((1_u64 << f64::MANTISSA_DIGITS) - 1) as f64;

#[derive(Debug, Clone, Copy)]
pub(super) enum Number<'a> {
    /// As the payload spells it, so that moving it loses no digit.
    Json(&'a str),
    Int(i64),
    UInt(u64),
    /// A whole number beyond 64 bits. Its CEL type is `double`, but arithmetic keeps its digits.
    Wide(i128),
    Double(f64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Number<'_> {
    /// The first of `int` and `uint` that fits.
    fn from_integer(value: i128) -> Number<'static> {
        let signed = i64::try_from(value).map(Number::Int);
        signed.or_else(|_| u64::try_from(value).map(Number::UInt)).unwrap_or(Number::Wide(value))
    }

    /// The number to compute with, which is never [`Self::Json`].
    pub(super) fn resolve(self) -> Result<Number<'static>, EvalError> {
        let text = match self {
            Self::Json(text) => text,
            Self::Int(value) => return Ok(Number::Int(value)),
            Self::UInt(value) => return Ok(Number::UInt(value)),
            Self::Wide(value) => return Ok(Number::Wide(value)),
            Self::Double(value) => return Ok(Number::Double(value)),
        };
        if let Ok(value) = text.parse() {
            return Ok(Number::Int(value));
        }
        let double = text.parse().ok().filter(|double: &f64| double.is_finite());
        let double = double.ok_or(EvalError::NumberOutOfRange)?;
        let integer = (double.fract() == 0.0).then(|| Decimal::parse(text)?.to_whole(0)).flatten();
        Ok(integer.map_or(Number::Double(double), Self::from_integer))
    }

    /// `None` for a double, and for an unresolved number.
    pub(super) fn as_integer(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value.into()),
            Self::UInt(value) => Some(value.into()),
            Self::Wide(value) => Some(value),
            Self::Json(_) | Self::Double(_) => None,
        }
    }

    /// As a list index or a map key, which a whole double may be.
    pub(super) fn to_index(self) -> Option<i128> {
        match self.resolve().ok()? {
            Number::Double(value) => (value.fract() == 0.0).then_some(value as i128),
            integer => integer.as_integer(),
        }
    }

    pub(super) fn to_double(self) -> f64 {
        match self {
            Self::Json(text) => text.parse().unwrap_or(f64::NAN),
            Self::Int(value) => value as f64,
            Self::UInt(value) => value as f64,
            Self::Wide(value) => value as f64,
            Self::Double(value) => value,
        }
    }

    /// `None` for a double that an expression spelled or computed, which has no exact decimal meaning.
    pub(super) fn to_decimal(self) -> Option<Decimal> {
        match self {
            Self::Json(text) => Decimal::parse(text),
            other => Decimal::parse(&other.as_integer()?.to_string()),
        }
    }

    pub(super) fn type_name(self) -> &'static str {
        match self.resolve() {
            Ok(Number::Int(_)) => "int",
            Ok(Number::UInt(_)) => "uint",
            _ => "double",
        }
    }

    /// `None` if one is NaN.
    pub(super) fn compare(self, other: Number<'_>) -> Result<Option<Ordering>, EvalError> {
        let left = self.resolve()?;
        let right = other.resolve()?;
        if let (Some(left), Some(right)) = (left.as_integer(), right.as_integer()) {
            return Ok(Some(left.cmp(&right)));
        }
        let ordering = left.to_double().partial_cmp(&right.to_double());
        // Two long ids can round to the same double.
        if ordering == Some(Ordering::Equal)
            && let (Some(left), Some(right)) = (self.to_decimal(), other.to_decimal())
        {
            return Ok(Some(right.is_below(&left).cmp(&left.is_below(&right))));
        }
        Ok(ordering)
    }

    pub(super) fn negate(self, origin: Origin) -> Result<Number<'static>, EvalError> {
        match self.resolve()? {
            Number::Double(value) => Ok(Number::Double(-value)),
            integer => Self::Int(0).apply(Arithmetic::Subtract, integer, origin),
        }
    }

    pub(super) fn apply(
        self,
        operation: Arithmetic,
        other: Number<'_>,
        origin: Origin,
    ) -> Result<Number<'static>, EvalError> {
        let left = self.resolve()?;
        let right = other.resolve()?;
        if matches!(operation, Arithmetic::Divide | Arithmetic::Remainder) && right.as_integer() == Some(0) {
            return Err(EvalError::DivisionByZero);
        }
        let apply_to_doubles =
            || operation.apply_to_doubles(left.to_double(), right.to_double()).map(Number::Double);
        let (Some(left_integer), Some(right_integer)) = (left.as_integer(), right.as_integer()) else {
            return apply_to_doubles();
        };
        let value = operation.apply_to_integers(left_integer, right_integer);
        let result = match (origin, left, right) {
            (Origin::Payload, ..) => {
                let is_exact =
                    operation != Arithmetic::Divide || left_integer.checked_rem(right_integer) == Some(0);
                return value.filter(|_| is_exact).map(Self::from_integer).map_or_else(apply_to_doubles, Ok);
            }
            (_, Number::Int(_), Number::Int(_)) => {
                value.and_then(|value| value.try_into().ok()).map(Number::Int)
            }
            _ => value.and_then(|value| value.try_into().ok()).map(Number::UInt),
        };
        result.ok_or(EvalError::Overflow)
    }
}

impl Arithmetic {
    pub(super) fn symbol(self) -> &'static str {
        match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::Remainder => "%",
        }
    }

    fn apply_to_integers(self, left: i128, right: i128) -> Option<i128> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::Remainder => left.checked_rem(right),
        }
    }

    fn apply_to_doubles(self, left: f64, right: f64) -> Result<f64, EvalError> {
        Ok(match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            // The remainder depends on the digits that rounding has dropped.
            Self::Remainder if left.abs() > MAX_EXACT_INTEGER => return Err(EvalError::InexactRemainder),
            Self::Remainder => left % right,
        })
    }
}
