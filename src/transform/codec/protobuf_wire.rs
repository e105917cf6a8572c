//! Finds what the library would drop or wrap in binary Protobuf, which only the encoded bytes still show.

use prost::DecodeError;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{Kind, MessageDescriptor};

use super::protobuf::find_packed_type;

/// The library's own limit, which starts again inside each `Any` and so would let the stack overflow.
const MAX_DEPTH: usize = 100;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum WireError {
    #[error(transparent)]
    Malformed(#[from] DecodeError),
    #[error("it ends inside a field")]
    Truncated,
    #[error("it has a field number {number}, which the schema lacks in {message}")]
    UnknownField { message: String, number: u32 },
    #[error("field number {number} of {message} has a value that does not fit its type")]
    OutOfRange { message: String, number: u32 },
    #[error("an Any has the type {0:?}, which the schema lacks")]
    UnknownType(String),
    #[error("a {0} has nanos that are out of range or of the wrong sign")]
    InvalidNanos(String),
    #[error("its messages are nested more than {MAX_DEPTH} deep")]
    TooDeep,
}

pub(super) fn check(mut data: &[u8], descriptor: &MessageDescriptor) -> Result<(), WireError> {
    check_message(&mut data, descriptor, 0)
}

/// The last value of the fields 1 and 2, which are all that `Any`, `Timestamp` and `Duration` have.
#[derive(Default)]
struct FirstFields<'a> {
    integers: [i64; 2],
    bytes: [&'a [u8]; 2],
}

/// Reads to the end of `data`, or of the group that has just begun.
fn check_message(data: &mut &[u8], descriptor: &MessageDescriptor, depth: usize) -> Result<(), WireError> {
    if depth > MAX_DEPTH {
        return Err(WireError::TooDeep);
    }
    let mut first_fields = FirstFields::default();
    while !data.is_empty() {
        let (number, wire_type) = decode_key(data)?;
        if wire_type == WireType::EndGroup {
            break;
        }
        let kind = descriptor
            .get_field(number)
            .map(|field| field.kind())
            .or_else(|| descriptor.get_extension(number).map(|extension| extension.kind()))
            .ok_or_else(|| WireError::UnknownField { message: descriptor.full_name().into(), number })?;
        let read_integer = |data: &mut &[u8]| match decode_varint(data)? {
            value if fits_kind(value, &kind) => Ok(value.cast_signed()),
            _ => Err(WireError::OutOfRange { message: descriptor.full_name().into(), number }),
        };
        let index = number as usize - 1;
        // The library refuses a wire type that does not suit its field.
        match (wire_type, &kind) {
            (WireType::Varint, _) => {
                let value = read_integer(data)?;
                if let Some(slot) = first_fields.integers.get_mut(index) {
                    *slot = value;
                }
            }
            (WireType::ThirtyTwoBit, _) => _ = take_bytes(data, 4)?,
            (WireType::SixtyFourBit, _) => _ = take_bytes(data, 8)?,
            (WireType::StartGroup, Kind::Message(group)) => check_message(data, group, depth + 1)?,
            (WireType::StartGroup | WireType::EndGroup, _) => {}
            (WireType::LengthDelimited, _) => {
                let length = decode_varint(data)?;
                let mut bytes = take_bytes(data, length)?;
                if let Some(slot) = first_fields.bytes.get_mut(index) {
                    *slot = bytes;
                }
                match &kind {
                    Kind::Message(inner) => check_message(&mut bytes, inner, depth + 1)?,
                    Kind::Bool | Kind::Int32 | Kind::Uint32 | Kind::Sint32 | Kind::Enum(_) => {
                        while !bytes.is_empty() {
                            read_integer(&mut bytes)?;
                        }
                    }
                    _ => {}
                }
            }
        }
    }
    check_well_known_type(&first_fields, descriptor, depth)
}

fn check_well_known_type(
    fields: &FirstFields<'_>,
    descriptor: &MessageDescriptor,
    depth: usize,
) -> Result<(), WireError> {
    let [seconds, nanos] = fields.integers;
    let has_valid_nanos = match descriptor.full_name() {
        "google.protobuf.Any" => {
            let [type_url, mut value] = fields.bytes;
            let type_url = String::from_utf8_lossy(type_url);
            let packed_type = find_packed_type(descriptor, &type_url)
                .ok_or_else(|| WireError::UnknownType(type_url.into()))?;
            return check_message(&mut value, &packed_type, depth + 1);
        }
        // Negative nanos are common before 1970, and have one meaning.
        "google.protobuf.Timestamp" => nanos.unsigned_abs() < NANOS_PER_SECOND,
        // The library would print 1 s less 1 ns with a minus sign.
        "google.protobuf.Duration" => seconds.signum() * nanos.signum() >= 0,
        _ => true,
    };
    has_valid_nanos.ok_or_else(|| WireError::InvalidNanos(descriptor.full_name().into()))
}

/// False if the library would keep only part of `value`, as when the writer's revision has a wider type.
fn fits_kind(value: u64, kind: &Kind) -> bool {
    match kind {
        Kind::Bool => value <= 1,
        Kind::Int32 | Kind::Enum(_) => i32::try_from(value.cast_signed()).is_ok(),
        Kind::Uint32 | Kind::Sint32 => u32::try_from(value).is_ok(),
        _ => true,
    }
}

fn take_bytes<'a>(data: &mut &'a [u8], length: u64) -> Result<&'a [u8], WireError> {
    usize::try_from(length).ok().and_then(|length| data.split_off(..length)).ok_or(WireError::Truncated)
}
