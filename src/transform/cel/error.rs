//! Why an evaluation failed.

use std::rc::Rc;

use cel::ExecutionError;

/// It is cheap to clone, since `||`, `&&` and loops carry an error until they know whether it matters.
/// `Display` quotes no value, so it may be logged.
#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum EvalError {
    #[error("it exceeded the limit of {0} steps for one evaluation")]
    StepLimit(usize),
    #[error("it exceeded the limit of {0} bytes of new values for one evaluation")]
    ByteLimit(usize),
    #[error("a key is missing; test for it with has()")]
    NoSuchKey(Rc<str>),
    #[error("a list index is out of range")]
    IndexOutOfRange,
    #[error("a map has the same key twice")]
    DuplicateKey,
    #[error("a value has the wrong type: {operation} does not take {type_name}")]
    WrongType { operation: &'static str, type_name: &'static str },
    #[error("a value has the wrong type: {operation} does not take {left} with {right}")]
    WrongTypes { operation: &'static str, left: &'static str, right: &'static str },
    #[error("a value has the wrong type: no function {0} takes these arguments")]
    NoSuchOverload(Rc<str>),
    #[error("division by zero")]
    DivisionByZero,
    #[error("integer overflow; convert an operand with double() to accept rounding")]
    Overflow,
    #[error("integer overflow; the left operand of % has more digits than a double keeps")]
    InexactRemainder,
    #[error("a timestamp is outside the years 1 to 9999, or is a leap second")]
    TimestampOutOfRange,
    #[error("a number is outside the range of a double")]
    NumberOutOfRange,
    #[error("value() was called on an empty optional")]
    EmptyOptional,
    #[error("the result holds {0}, which cannot be JSON")]
    NotJson(&'static str),
    #[error("it uses a name or a message type that is not defined")]
    Undefined,
    #[error("{function} refused its arguments")]
    Function { function: Rc<str>, detail: Rc<str> },
}

impl EvalError {
    pub(super) fn from_library(function: &str, error: &ExecutionError) -> Self {
        Self::Function { function: function.into(), detail: excerpt(&error.to_string()) }
    }

    /// No operator may absorb such an error.
    pub(super) fn is_limit(&self) -> bool {
        matches!(self, Self::StepLimit(_) | Self::ByteLimit(_))
    }

    /// What may quote a value.
    pub(super) fn detail(&self) -> Option<&str> {
        match self {
            Self::NoSuchKey(detail) | Self::Function { detail, .. } => Some(detail),
            _ => None,
        }
    }
}

/// The start of a value, for an error.
pub(super) fn excerpt(text: &str) -> Rc<str> {
    text[..text.floor_char_boundary(300)].into()
}
