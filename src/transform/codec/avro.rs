//! Avro as plain JSON: unions unwrapped, bytes as base64, times as RFC 3339 and decimals exact.

use std::collections::BTreeMap;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Names, ResolvedSchema};
use apache_avro::types::Value;
use jiff::SignedDuration;
use jiff::civil::{self, DateTime, Time};
use serde::ser::{Error, Serialize, Serializer};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::avro_json;
use super::error::DecodeError;
use super::revisions::{Bounded, Schema};
use crate::encoding::base64;

/// The library's default lets one length prefix allocate 512 MiB.
const MAX_ALLOCATION_SIZE: usize = 64 << 20;
/// Turning a decimal into digits takes time in the square of its length.
const MAX_DECIMAL_BITS: u64 = 4096;
const EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const DAY: SignedDuration = SignedDuration::from_hours(24);

pub(crate) struct Avro {
    root: apache_avro::Schema,
    names: Names,
}

impl Avro {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        apache_avro::util::max_allocation_bytes(MAX_ALLOCATION_SIZE);
        let mut definition =
            serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        prepare_logical_types(&mut definition).map_err(|error| error.to_string())?;
        let root = apache_avro::Schema::parse(definition).map_err(|error| error.to_string())?;
        let resolved = ResolvedSchema::new(&root).map_err(|error| error.to_string())?;
        let names =
            resolved.get_names().iter().map(|(name, &schema)| (name.clone(), schema.clone())).collect();
        Ok(Self { root, names })
    }

    fn write(&self, value: &Value, out: &mut Bounded) -> Result<(), DecodeError> {
        let plain = Plain { value, schema: &self.root, names: &self.names };
        Ok(serde_json::to_writer(out, &plain)?)
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a decimal has precision {precision} and scale {scale}; set precision to an integer of at least 1, and scale to one from 0 to precision"
)]
struct InvalidDecimal {
    precision: Json,
    scale: Json,
}

/// Makes each `uuid` string a plain string, since the library would rewrite its case and hyphens, and refuse "".
/// Refuses an invalid `decimal`, which the library would read as plain bytes.
fn prepare_logical_types(definition: &mut Json) -> Result<(), InvalidDecimal> {
    match definition {
        Json::Array(parts) => parts.iter_mut().try_for_each(prepare_logical_types),
        Json::Object(keys) => {
            let get_text = |key: &str| keys.get(key).and_then(Json::as_str);
            match (get_text("type"), get_text("logicalType")) {
                (Some("string"), Some("uuid")) => drop(keys.remove("logicalType")),
                (Some("bytes" | "fixed"), Some("decimal")) => check_decimal(keys)?,
                _ => {}
            }
            let mut parts = keys.iter_mut().filter(|(key, _)| *key != "default");
            parts.try_for_each(|(_, part)| prepare_logical_types(part))
        }
        _ => Ok(()),
    }
}

fn check_decimal(keys: &serde_json::Map<String, Json>) -> Result<(), InvalidDecimal> {
    let precision = keys.get("precision").cloned().unwrap_or_default();
    let scale = keys.get("scale").cloned().unwrap_or(0.into());
    match (precision.as_u64(), scale.as_u64()) {
        (Some(precision @ 1..), Some(scale)) if scale <= precision => Ok(()),
        _ => Err(InvalidDecimal { precision, scale }),
    }
}

impl Schema for Avro {
    /// A bare datum, as Pub/Sub carries it, and not a container file.
    fn read_binary(&self, mut data: &[u8], out: &mut Bounded) -> Result<(), DecodeError> {
        let reader = GenericDatumReader::builder(&self.root).build();
        let value = reader.and_then(|reader| reader.read_value(&mut data))?;
        if !data.is_empty() {
            return Err(DecodeError::TrailingBytes(data.len()));
        }
        self.write(&value, out)
    }

    fn read_json(&self, text: &str, out: &mut Bounded) -> Result<(), DecodeError> {
        let json = serde_json::from_str(text)?;
        self.write(&avro_json::read(&json, &self.root, &self.names)?, out)
    }
}

/// A value with its schema, which alone knows a decimal's scale.
struct Plain<'a> {
    value: &'a Value,
    schema: &'a apache_avro::Schema,
    names: &'a Names,
}

impl Serialize for Plain<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        use apache_avro::Schema as Type;
        let part = |value, schema| Plain { value, schema, names: self.names };
        let mismatch = || S::Error::custom("a value does not fit its type, or the payload is cut short");
        match (self.value, self.schema) {
            (value, Type::Ref { name }) => {
                part(value, self.names.get(name).ok_or_else(mismatch)?).serialize(out)
            }
            (Value::Union(index, value), Type::Union(union)) => {
                part(value, union.variants().get(*index as usize).ok_or_else(mismatch)?).serialize(out)
            }
            (Value::Record(values), Type::Record(record)) => out.collect_map(
                values
                    .iter()
                    .zip(&record.fields)
                    .map(|((name, value), field)| (name, part(value, &field.schema))),
            ),
            (Value::Array(items), Type::Array(array)) => {
                out.collect_seq(items.iter().map(|item| part(item, &array.items)))
            }
            (Value::Map(entries), Type::Map(map)) => out.collect_map(
                entries.iter().map(|(key, value)| (key, part(value, &map.types))).collect::<BTreeMap<_, _>>(),
            ),
            (Value::Decimal(decimal), Type::Decimal(schema)) => {
                let scale = i64::try_from(schema.scale).map_err(S::Error::custom)?;
                format_decimal::<S::Error>(&decimal.clone().into(), scale)?.serialize(out)
            }
            (Value::BigDecimal(decimal), _) => {
                let (unscaled, scale) = decimal.as_bigint_and_exponent();
                format_decimal::<S::Error>(&unscaled, scale)?.serialize(out)
            }
            (Value::Null, Type::Null) => out.serialize_unit(),
            (Value::Boolean(flag), _) => out.serialize_bool(*flag),
            (Value::Int(number), _) => out.serialize_i32(*number),
            (Value::Long(number), _) => out.serialize_i64(*number),
            (Value::Float(number), _) if number.is_finite() => out.serialize_f32(*number),
            (Value::Double(number), _) if number.is_finite() => out.serialize_f64(*number),
            (Value::Float(number), _) => out.serialize_str(not_finite(f64::from(*number))),
            (Value::Double(number), _) => out.serialize_str(not_finite(*number)),
            (Value::String(text) | Value::Enum(_, text), _) => out.serialize_str(text),
            (Value::Bytes(bytes) | Value::Fixed(_, bytes), _) => out.serialize_str(&base64::encode(bytes)),
            (Value::Uuid(uuid), _) => out.collect_str(uuid),
            (Value::Date(days), _) => out.collect_str(&add_to_epoch::<S::Error>(DAY * *days)?.date()),
            (Value::TimeMillis(count), _) => write_time(SignedDuration::from_millis((*count).into()), out),
            (Value::TimeMicros(count), _) => write_time(SignedDuration::from_micros(*count), out),
            (Value::TimestampMillis(count), _) => {
                write_timestamp(SignedDuration::from_millis(*count), "Z", out)
            }
            (Value::TimestampMicros(count), _) => {
                write_timestamp(SignedDuration::from_micros(*count), "Z", out)
            }
            (Value::TimestampNanos(count), _) => {
                write_timestamp(SignedDuration::from_nanos(*count), "Z", out)
            }
            (Value::LocalTimestampMillis(count), _) => {
                write_timestamp(SignedDuration::from_millis(*count), "", out)
            }
            (Value::LocalTimestampMicros(count), _) => {
                write_timestamp(SignedDuration::from_micros(*count), "", out)
            }
            (Value::LocalTimestampNanos(count), _) => {
                write_timestamp(SignedDuration::from_nanos(*count), "", out)
            }
            (Value::Duration(span), _) => {
                let parts: [u32; 3] = [span.months().into(), span.days().into(), span.millis().into()];
                out.collect_map(["months", "days", "milliseconds"].into_iter().zip(parts))
            }
            _ => Err(mismatch()),
        }
    }
}

/// In civil time, because `jiff::Timestamp` ends a day before the year 9999 does.
fn add_to_epoch<E: Error>(since_epoch: SignedDuration) -> Result<DateTime, E> {
    EPOCH.checked_add(since_epoch).map_err(|_| {
        let seconds = since_epoch.as_secs();
        E::custom(format!("a date or timestamp {seconds} s from 1970 is outside the years -9999 to 9999"))
    })
}

fn write_timestamp<S: Serializer>(
    since_epoch: SignedDuration,
    zone: &str,
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{}{zone}", add_to_epoch::<S::Error>(since_epoch)?))
}

fn write_time<S: Serializer>(since_midnight: SignedDuration, out: S) -> Result<S::Ok, S::Error> {
    // The end of a day in ISO 8601 and in PostgreSQL.
    if since_midnight == DAY {
        return out.serialize_str("24:00:00");
    }
    let time = Time::midnight().checked_add(since_midnight).map_err(|_| {
        S::Error::custom(format!("a time {since_midnight:#} from midnight is outside 00:00:00 to 24:00:00"))
    })?;
    out.collect_str(&time)
}

/// As Protobuf's JSON spells them, since JSON has no such numbers.
fn not_finite(number: f64) -> &'static str {
    match number {
        _ if number.is_nan() => "NaN",
        ..0.0 => "-Infinity",
        _ => "Infinity",
    }
}

/// `unscaled` × 10^-`scale`, as a JSON number with every digit.
fn format_decimal<E: Error>(unscaled: &num_bigint::BigInt, scale: i64) -> Result<Box<RawValue>, E> {
    if unscaled.bits().max(scale.unsigned_abs()) > MAX_DECIMAL_BITS {
        return Err(E::custom(format!("a decimal's bit count or scale is over {MAX_DECIMAL_BITS}")));
    }
    let shift = scale.unsigned_abs() as usize;
    let mut digits = unscaled.magnitude().to_string();
    if scale > 0 {
        digits = format!("{digits:0>width$}", width = shift + 1);
        digits.insert(digits.len() - shift, '.');
    } else if digits != "0" {
        digits.push_str(&"0".repeat(shift));
    }
    let sign = if unscaled.sign() == num_bigint::Sign::Minus { "-" } else { "" };
    RawValue::from_string(format!("{sign}{digits}")).map_err(E::custom)
}
