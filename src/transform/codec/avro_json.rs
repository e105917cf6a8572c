//! Reads Avro's JSON encoding, which the library does not: a union is `{"type": value}`, and bytes are the code
//! points 0 to 255.

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{InnerDecimalSchema, Names, UnionSchema, UuidSchema};
use apache_avro::types::Value;
use apache_avro::{Decimal, Schema};
use serde_json::Value as Json;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("expected {0}")]
    WrongType(String),
    #[error("it has a field {0:?}, which the schema lacks")]
    UnknownField(String),
    #[error("it is missing")]
    MissingField,
    #[error("{name}: {source}")]
    InField { name: String, source: Box<Self> },
    #[error("its default fits no variant of the union")]
    InvalidDefault,
    #[error(r#"a union's value is null, or wrapped as in {{"string": "text"}}"#)]
    UnwrappedUnion,
    #[error("the union has several types named {0}; write the full name")]
    AmbiguousVariant(String),
    #[error("the union has no {0}")]
    UnknownVariant(String),
}

pub(super) fn read(json: &Json, schema: &Schema, names: &Names) -> Result<Value, ReadError> {
    Reader { names, is_default: false }.read(json, schema)
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    names: &'a Names,
    /// In a field's default, a union's value is not wrapped.
    is_default: bool,
}

impl Reader<'_> {
    fn read(self, json: &Json, schema: &Schema) -> Result<Value, ReadError> {
        let mismatch = || ReadError::WrongType(label(schema));
        match (schema, json) {
            (Schema::Ref { name }, _) => self.read(json, self.names.get(name).ok_or_else(mismatch)?),
            (Schema::Union(union), _) => self.union(json, union),
            (Schema::Record(record), Json::Object(given)) => {
                if let Some(extra) = given.keys().find(|key| !record.lookup.contains_key(*key)) {
                    return Err(ReadError::UnknownField(extra.clone()));
                }
                let fields = record.fields.iter().map(|field| {
                    let value = match (given.get(&field.name), &field.default) {
                        (Some(json), _) => self.read(json, &field.schema),
                        (None, Some(default)) => {
                            Self { is_default: true, ..self }.read(default, &field.schema)
                        }
                        (None, None) => Err(ReadError::MissingField),
                    };
                    let value = value.map_err(|error| ReadError::InField {
                        name: field.name.clone(),
                        source: error.into(),
                    })?;
                    Ok((field.name.clone(), value))
                });
                fields.collect::<Result<_, ReadError>>().map(Value::Record)
            }
            (Schema::Array(array), Json::Array(items)) => items
                .iter()
                .map(|item| self.read(item, &array.items))
                .collect::<Result<_, _>>()
                .map(Value::Array),
            (Schema::Map(map), Json::Object(entries)) => {
                let entries =
                    entries.iter().map(|(key, value)| Ok((key.clone(), self.read(value, &map.types)?)));
                entries.collect::<Result<_, ReadError>>().map(Value::Map)
            }
            _ => scalar(json, schema).ok_or_else(mismatch),
        }
    }

    fn union(self, json: &Json, union: &UnionSchema) -> Result<Value, ReadError> {
        let read_variant = |index: usize, json| {
            let value = self.read(json, &union.variants()[index])?;
            Ok(Value::Union(index as u32, Box::new(value)))
        };
        if self.is_default {
            return (0..union.variants().len())
                .find_map(|index| read_variant(index, json).ok())
                .ok_or(ReadError::InvalidDefault);
        }
        let wrapped = match json {
            Json::Null => Some(("null", json)),
            Json::Object(wrapper) if wrapper.len() == 1 => {
                wrapper.iter().next().map(|(name, inner)| (name.as_str(), inner))
            }
            _ => None,
        };
        let (name, inner) = wrapped.ok_or(ReadError::UnwrappedUnion)?;
        read_variant(find_variant(union, name)?, inner)
    }
}

/// The index of the variant with this full name, else of the only one with this short name.
fn find_variant(union: &UnionSchema, name: &str) -> Result<usize, ReadError> {
    let labels = union.variants().iter().map(label);
    if let Some(index) = labels.clone().position(|label| label == name) {
        return Ok(index);
    }
    let mut candidates = labels.enumerate().filter(|(_, label)| label.rsplit('.').next() == Some(name));
    match (candidates.next(), candidates.next()) {
        (Some((index, _)), None) => Ok(index),
        (Some(_), Some(_)) => Err(ReadError::AmbiguousVariant(name.into())),
        (None, _) => Err(ReadError::UnknownVariant(name.into())),
    }
}

/// A number, or the name of NaN or an infinity. A string of digits that overflows is no such name.
fn read_double(json: &Json) -> Option<f64> {
    let name = json.as_str().filter(|text| !text.contains(|letter: char| letter.is_ascii_digit()));
    json.as_f64().or_else(|| name?.parse().ok())
}

/// The nearest `f32`, unless `number` would overflow to an infinity or underflow to zero.
pub(super) fn narrow_to_float(number: f64) -> Option<f32> {
    let narrowed = number as f32;
    (narrowed.is_finite() == number.is_finite() && (narrowed == 0.0) == (number == 0.0)).then_some(narrowed)
}

/// The library parses a big-decimal only from the binary encoding, which has a length before the bytes.
fn read_big_decimal(bytes: &[u8]) -> Option<Value> {
    let mut datum = Vec::new();
    prost::encoding::encode_varint(bytes.len() as u64 * 2, &mut datum);
    datum.extend_from_slice(bytes);
    GenericDatumReader::builder(&Schema::BigDecimal).build().ok()?.read_value(&mut &datum[..]).ok()
}

fn scalar(json: &Json, schema: &Schema) -> Option<Value> {
    let int = || i32::try_from(json.as_i64()?).ok();
    let bytes = || json.as_str()?.chars().map(|point| u8::try_from(point).ok()).collect::<Option<Vec<u8>>>();
    Some(match schema {
        Schema::Null => json.as_null().map(|()| Value::Null)?,
        Schema::Boolean => Value::Boolean(json.as_bool()?),
        Schema::Int => Value::Int(int()?),
        Schema::Long => Value::Long(json.as_i64()?),
        Schema::Float => Value::Float(narrow_to_float(read_double(json)?)?),
        Schema::Double => Value::Double(read_double(json)?),
        Schema::String => Value::String(json.as_str()?.into()),
        Schema::Bytes => Value::Bytes(bytes()?),
        Schema::Fixed(fixed) => Value::Bytes(bytes().filter(|bytes| bytes.len() == fixed.size)?),
        Schema::Enum(choices) => {
            Value::String(choices.symbols.iter().find(|symbol| json == *symbol)?.clone())
        }
        Schema::Decimal(_) => Value::Decimal(Decimal::new(bytes()?).ok()?),
        Schema::BigDecimal => read_big_decimal(&bytes()?)?,
        Schema::Uuid(_) => Value::Uuid(apache_avro::Uuid::from_slice(&bytes()?).ok()?),
        Schema::Duration(_) => Value::Duration(<[u8; 12]>::try_from(bytes()?).ok()?.into()),
        Schema::Date => Value::Date(int()?),
        Schema::TimeMillis => Value::TimeMillis(int()?),
        Schema::TimeMicros => Value::TimeMicros(json.as_i64()?),
        Schema::TimestampMillis => Value::TimestampMillis(json.as_i64()?),
        Schema::TimestampMicros => Value::TimestampMicros(json.as_i64()?),
        Schema::TimestampNanos => Value::TimestampNanos(json.as_i64()?),
        Schema::LocalTimestampMillis => Value::LocalTimestampMillis(json.as_i64()?),
        Schema::LocalTimestampMicros => Value::LocalTimestampMicros(json.as_i64()?),
        Schema::LocalTimestampNanos => Value::LocalTimestampNanos(json.as_i64()?),
        _ => return None,
    })
}

/// A type's name in a union: its own, or that of the type that carries it.
fn label(schema: &Schema) -> String {
    let name = match schema {
        Schema::Ref { name } => name,
        Schema::Record(record) => &record.name,
        Schema::Enum(choices) => &choices.name,
        Schema::Fixed(fixed) | Schema::Duration(fixed) | Schema::Uuid(UuidSchema::Fixed(fixed)) => {
            &fixed.name
        }
        Schema::Decimal(decimal) => match &decimal.inner {
            InnerDecimalSchema::Fixed(fixed) => &fixed.name,
            InnerDecimalSchema::Bytes => return "bytes".into(),
        },
        other => return primitive(other).into(),
    };
    name.fullname(None)
}

fn primitive(schema: &Schema) -> &'static str {
    match schema {
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int | Schema::Date | Schema::TimeMillis => "int",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::String | Schema::Uuid(UuidSchema::String) => "string",
        Schema::Bytes | Schema::BigDecimal | Schema::Uuid(_) => "bytes",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        _ => "long",
    }
}
