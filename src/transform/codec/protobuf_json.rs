//! Finds what the library would drop or round in Protobuf's JSON encoding. It reports all other mismatches itself.

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::Value as Json;

use super::avro_json::narrow_to_float;
use super::protobuf::find_packed_type;

/// From here on, a number with a fraction or an exponent may have been rounded by the parser.
const MIN_INEXACT_INTEGER: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Debug, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("field {0} is given under both of its names")]
    RepeatedField(String),
    #[error("field {0} has a number that does not fit its type")]
    OutOfRange(String),
    #[error("field {0} has an integer that cannot be read exactly; write it with digits only")]
    InexactInteger(String),
    #[error("a Struct, whose numbers are doubles, would round the integer {0}; write it as a string")]
    RoundedInStruct(i128),
    #[error("{0:?} is finer than a nanosecond or is a leap second, which its type cannot hold")]
    InexactTime(String),
}

pub(super) fn check_message(json: &mut Json, descriptor: &MessageDescriptor) -> Result<(), JsonError> {
    match descriptor.full_name().strip_prefix("google.protobuf.") {
        Some("Any") => check_any(json, descriptor),
        Some("Int64Value" | "UInt64Value" | "FloatValue" | "DoubleValue") => {
            descriptor.fields().try_for_each(|field| check_value(json, &field))
        }
        Some("Timestamp" | "Duration") => check_time(json.as_str().unwrap_or_default()),
        Some("Struct" | "Value" | "ListValue") => check_struct(json),
        _ => check_fields(json, descriptor),
    }
}

fn check_any(json: &mut Json, any: &MessageDescriptor) -> Result<(), JsonError> {
    let Some(packed_type) = json["@type"].as_str().and_then(|url| find_packed_type(any, url)) else {
        return Ok(());
    };
    if packed_type.package_name() != "google.protobuf" {
        return check_fields(json, &packed_type);
    }
    json.get_mut("value").map_or(Ok(()), |value| check_message(value, &packed_type))
}

fn check_time(text: &str) -> Result<(), JsonError> {
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    let is_too_fine = fraction.bytes().take_while(u8::is_ascii_digit).skip(9).any(|digit| digit != b'0');
    if is_too_fine || text.contains(":60") { Err(JsonError::InexactTime(text.into())) } else { Ok(()) }
}

fn check_struct(json: &Json) -> Result<(), JsonError> {
    match json {
        Json::Array(items) => items.iter().try_for_each(check_struct),
        Json::Object(entries) => entries.values().try_for_each(check_struct),
        _ => {
            // A large double is written either in full, or as its shortest digits and then zeros.
            let is_rounded = |&integer: &i128| {
                let double = integer as f64;
                double as i128 != integer && double.to_string() != integer.to_string()
            };
            let rounded = json.as_number().and_then(serde_json::Number::as_i128).filter(is_rounded);
            rounded.map_or(Ok(()), |integer| Err(JsonError::RoundedInStruct(integer)))
        }
    }
}

fn check_fields(json: &mut Json, descriptor: &MessageDescriptor) -> Result<(), JsonError> {
    let Json::Object(object) = json else { return Ok(()) };
    for field in descriptor.fields() {
        let key = if object.contains_key(field.json_name()) { field.json_name() } else { field.name() };
        if key != field.name() && object.contains_key(field.name()) {
            return Err(JsonError::RepeatedField(field.full_name().into()));
        }
        match (object.get_mut(key), field.kind()) {
            (Some(Json::Object(entries)), Kind::Message(entry)) if field.is_map() => {
                let value_field = entry.map_entry_value_field();
                entries.values_mut().try_for_each(|value| check_value(value, &value_field))?;
            }
            (Some(Json::Array(items)), _) if field.is_list() => {
                items.iter_mut().try_for_each(|item| check_value(item, &field))?;
            }
            (Some(value), _) => check_value(value, &field)?,
            (None, _) => {}
        }
    }
    Ok(())
}

fn check_value(json: &mut Json, field: &FieldDescriptor) -> Result<(), JsonError> {
    let out_of_range = || JsonError::OutOfRange(field.full_name().into());
    let read_number = |json: &Json| {
        let digits = json.as_str().filter(|text| text.contains(|letter: char| letter.is_ascii_digit()));
        match json.as_f64().or_else(|| digits?.parse().ok()) {
            Some(number) if !number.is_finite() => Err(out_of_range()),
            number => Ok(number),
        }
    };
    match field.kind() {
        Kind::Message(descriptor) => return check_message(json, &descriptor),
        Kind::Double => _ = read_number(json)?,
        Kind::Float => {
            if let Some(number) = read_number(json)? {
                // Replaced, because the library refuses 3.4028235e38, which is how the largest float is printed.
                *json = f64::from(narrow_to_float(number).ok_or_else(out_of_range)?).into();
            }
        }
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 | Kind::Uint64 | Kind::Fixed64
            if json.is_f64() && json.as_f64().is_some_and(|number| number.abs() >= MIN_INEXACT_INTEGER) =>
        {
            return Err(JsonError::InexactInteger(field.full_name().into()));
        }
        _ => {}
    }
    Ok(())
}
