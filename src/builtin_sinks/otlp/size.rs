//! The size of a log record as JSON, which is the form that an intake's limit applies to.

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::resource::v1::Resource;

/// For the times, the severity and the trace ids, with their names.
const FIXED_FIELDS_SIZE: usize = 512;
/// The longest `f64`.
const MAX_SCALAR_SIZE: usize = 24;

/// An upper estimate. Protobuf's size would be too low, because it has no escapes and no base64.
pub(super) fn estimate_json_size(resource: &Resource, log: &LogRecord) -> usize {
    FIXED_FIELDS_SIZE
        + measure_object(&resource.attributes)
        + measure_object(&log.attributes)
        + measure_value(log.body.as_ref())
}

fn measure_object(members: &[KeyValue]) -> usize {
    let sizes =
        members.iter().map(|member| measure_string(&member.key) + measure_value(member.value.as_ref()) + 2);
    sizes.sum::<usize>() + 2
}

fn measure_value(value: Option<&AnyValue>) -> usize {
    match value.and_then(|value| value.value.as_ref()) {
        Some(Value::StringValue(text)) => measure_string(text),
        Some(Value::BytesValue(bytes)) => bytes.len().div_ceil(3) * 4 + 2,
        Some(Value::KvlistValue(object)) => measure_object(&object.values),
        Some(Value::ArrayValue(array)) => {
            array.values.iter().map(|element| measure_value(Some(element)) + 1).sum::<usize>() + 2
        }
        Some(Value::IntValue(number)) => number.unsigned_abs().checked_ilog10().unwrap_or(0) as usize + 2,
        _ => MAX_SCALAR_SIZE,
    }
}

fn measure_string(text: &str) -> usize {
    let sizes = text.bytes().map(|byte| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => 6,
        _ => 1,
    });
    sizes.sum::<usize>() + 2
}
