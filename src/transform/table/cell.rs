//! Column types, and the conversions to them that lose nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Number;
use crate::encoding::base64;
use crate::encoding::json::unescape;
use crate::message::{Cell, Kind, Payload, TimeError, UtcTime, non_finite_name};

/// What a number counts since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum TimeUnit {
    S = 9,
    Ms = 6,
    Us = 3,
    Ns = 0,
}

/// What a column's source holds.
#[derive(Debug, Clone)]
pub(crate) enum Value<'a> {
    /// One JSON value, with no white space around it.
    Json(&'a str),
    Text(Cow<'a, str>),
    Payload(Payload<'a>),
    Attributes(&'a BTreeMap<String, String>),
}

impl Kind {
    /// An error says why not, and quotes nothing.
    pub(crate) fn convert(self, value: Value<'_>, unit: Option<TimeUnit>) -> Result<Cell, &'static str> {
        let (text, is_string) = match (value, self) {
            (Value::Json("null"), _) => return Ok(Cell::Null),
            (Value::Payload(payload), Self::Bytes) => return Ok(Cell::Bytes(payload.as_bytes().into())),
            (Value::Payload(Payload::Bytes(_)), _) => return Err("the payload is binary"),
            (Value::Payload(Payload::Json(json)), _) => return self.convert(Value::Json(json), unit),
            (Value::Payload(Payload::Text(text)), _) => return self.convert(Value::Text(text.into()), unit),
            (Value::Attributes(map), _) => {
                return self.convert(Value::Json(&serde_json::json!(map).to_string()), unit);
            }
            (Value::Json(json), Self::Json) => return Ok(Cell::Json(json.into())),
            (Value::Text(text), Self::Json) => {
                return Ok(Cell::Json(serde_json::Value::from(text).to_string()));
            }
            (Value::Text(text), _) => (text, true),
            (Value::Json(json), _) if json.starts_with('"') => {
                (unescape(json).ok_or("the text is not valid Unicode")?, true)
            }
            (Value::Json(json), _) => (json.into(), false),
        };
        let number = || Number::parse(&text).ok_or("the value is not a number");
        Ok(match self {
            Self::Text | Self::Json => Cell::Text(text.into()),
            Self::Int => match text.parse() {
                Ok(whole) if !is_string => Cell::Int(whole),
                _ => Cell::Int(
                    number()?
                        .to_whole(0)
                        .and_then(|whole| whole.try_into().ok())
                        .ok_or("the number is not a whole one of 64 bits")?,
                ),
            },
            Self::Float if let Some(number) = parse_non_finite(&text) => Cell::Float(number),
            Self::Float => Cell::Float(
                number()?.to_float().ok_or("the number has more digits than a float keeps; use decimal")?,
            ),
            Self::Decimal => Cell::Decimal(number()?.to_string()),
            Self::Bool if text.eq_ignore_ascii_case("true") || text == "1" => Cell::Bool(true),
            Self::Bool if text.eq_ignore_ascii_case("false") || text == "0" => Cell::Bool(false),
            Self::Bool => return Err("the value is not true or false"),
            Self::Timestamp => Cell::Timestamp(parse_timestamp(&text, unit)?),
            Self::Bytes => Cell::Bytes(
                base64::decode(text.as_bytes())
                    .ok()
                    .filter(|_| is_string)
                    .ok_or("the value is not base64")?,
            ),
        })
    }
}

fn parse_timestamp(text: &str, unit: Option<TimeUnit>) -> Result<UtcTime, &'static str> {
    match (Number::parse(text), unit) {
        (Some(_), None) => Err("a number could count seconds or milliseconds; set the column's unit"),
        (Some(count), Some(unit)) => count
            .to_whole(unit as i64)
            .and_then(|nanos| UtcTime::from_nanosecond(nanos).ok())
            .ok_or("the number is out of range for a time"),
        (None, _) => UtcTime::parse(text).map_err(TimeError::as_str),
    }
}

/// JSON has no such numbers. These strings are Protobuf's for them, and what the codecs write.
pub(super) fn parse_non_finite(text: &str) -> Option<f64> {
    [f64::NAN, f64::INFINITY, f64::NEG_INFINITY]
        .into_iter()
        .find(|number| non_finite_name(*number) == Some(text))
}

impl Cell {
    pub(super) fn number(&self) -> Option<Number> {
        match self {
            Self::Int(number) => Number::parse(&number.to_string()),
            Self::Float(number) => Number::parse(&format!("{number:e}")),
            Self::Decimal(text) => Number::parse(text),
            _ => None,
        }
    }
}
