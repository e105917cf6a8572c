//! Avro values at the limits of their types.

use serde_json::{Value, json};

use super::*;

const LAST_SECOND_OF_9999: i64 = 253_402_300_799;

fn encode_long(value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::encode_varint(((value << 1) ^ (value >> 63)).cast_unsigned(), &mut bytes);
    bytes
}

fn encode_bytes(bytes: &[u8]) -> Vec<u8> {
    [&encode_long(bytes.len() as i64), bytes].concat()
}

fn build_decoder(schema: &Value) -> Decoder {
    Decoder { max_inflated: 1 << 20, ..avro_decoder(schema.to_string().as_bytes()) }
}

/// Decodes a count in both encodings, which must agree.
fn decode_count(logical_type: &str, count: i64) -> Result<String, String> {
    let carrier = if matches!(logical_type, "date" | "time-millis") { "int" } else { "long" };
    let decoder = build_decoder(&json!({ "type": carrier, "logicalType": logical_type }));
    let binary = decode(&decoder, &encode_long(count), &[]);
    assert_eq!(binary.as_ref().ok(), decode(&decoder, count.to_string().as_bytes(), &[JSON]).as_ref().ok());
    binary.map(|json| json.trim_matches('"').into())
}

#[test]
fn dates_and_timestamps_are_exact_from_the_year_1_to_the_end_of_9999() {
    for (logical_type, count, expected) in [
        ("date", 2_932_896, "9999-12-31"),
        ("date", -719_162, "0001-01-01"),
        ("timestamp-millis", LAST_SECOND_OF_9999 * 1000 + 999, "9999-12-31T23:59:59.999Z"),
        ("timestamp-millis", -1, "1969-12-31T23:59:59.999Z"),
        ("timestamp-millis", -62_135_596_800_000, "0001-01-01T00:00:00Z"),
        ("timestamp-micros", LAST_SECOND_OF_9999 * 1_000_000 + 999_999, "9999-12-31T23:59:59.999999Z"),
        ("timestamp-nanos", i64::MAX, "2262-04-11T23:47:16.854775807Z"),
        ("timestamp-nanos", i64::MIN, "1677-09-21T00:12:43.145224192Z"),
        ("local-timestamp-millis", LAST_SECOND_OF_9999 * 1000, "9999-12-31T23:59:59"),
        ("local-timestamp-micros", LAST_SECOND_OF_9999 * 1_000_000 + 1, "9999-12-31T23:59:59.000001"),
        ("local-timestamp-nanos", 1, "1970-01-01T00:00:00.000000001"),
        ("time-millis", 0, "00:00:00"),
        ("time-millis", 86_399_999, "23:59:59.999"),
        ("time-millis", 86_400_000, "24:00:00"),
        ("time-micros", 86_400_000_000, "24:00:00"),
    ] {
        assert_eq!(decode_count(logical_type, count).as_deref(), Ok(expected), "{logical_type}");
    }
}

#[test]
fn a_time_outside_a_day_or_a_date_after_9999_is_refused() {
    for (logical_type, count) in [
        ("time-millis", -1),
        ("time-millis", 86_400_001),
        ("time-micros", -1),
        ("time-micros", 25 * 3_600_000_000),
        ("time-micros", i64::MIN),
        ("date", 2_932_897),
        ("date", i32::MIN.into()),
        ("timestamp-millis", (LAST_SECOND_OF_9999 + 1) * 1000),
        ("timestamp-millis", i64::MAX),
        ("local-timestamp-micros", i64::MIN),
    ] {
        let error = decode_count(logical_type, count).unwrap_err();
        assert!(error.contains("is outside"), "{logical_type} {count}: {error}");
    }
}

#[test]
fn a_uuid_string_is_kept_as_it_was_written() {
    let decoder = build_decoder(&json!(["null", { "type": "string", "logicalType": "uuid" }]));
    for text in ["123E4567-E89B-12D3-A456-426614174000", "123e4567e89b12d3a456426614174000", ""] {
        let expected = json!(text).to_string();
        assert_eq!(
            decode(&decoder, &[&[2], &encode_bytes(text.as_bytes())[..]].concat(), &[]).unwrap(),
            expected
        );
        assert_eq!(
            decode(&decoder, json!({ "string": text }).to_string().as_bytes(), &[JSON]).unwrap(),
            expected
        );
    }
}

#[test]
fn a_big_decimal_of_any_scale_is_exact_in_both_encodings() {
    let decoder = build_decoder(&json!({ "type": "bytes", "logicalType": "big-decimal" }));
    for (unscaled, scale, expected) in [(12, 3, "0.012"), (12, -3, "12000"), (0xFF, -1, "-10"), (0, -2, "0")]
    {
        let bytes = [encode_bytes(&[unscaled]), encode_long(scale)].concat();
        let text = json!(bytes.iter().copied().map(char::from).collect::<String>()).to_string();
        assert_eq!(decode(&decoder, &encode_bytes(&bytes), &[]).unwrap(), expected);
        assert_eq!(decode(&decoder, text.as_bytes(), &[JSON]).unwrap(), expected);
    }
}

#[test]
fn a_json_float_never_becomes_an_infinity_or_zero() {
    let decoder = build_decoder(&json!("float"));
    for text in ["1e39", "-1e39", "1e-60", r#""1e999""#] {
        assert!(decode(&decoder, text.as_bytes(), &[JSON]).is_err(), "{text}");
    }
    for text in ["3.4028235e+38", "0.1", "0.0", r#""-Infinity""#, r#""NaN""#] {
        assert_eq!(decode(&decoder, text.as_bytes(), &[JSON]).unwrap(), text);
    }
}

#[test]
fn a_json_union_takes_a_short_name_only_if_it_is_unambiguous() {
    let build_record = |name: &str, logical_type: &str| {
        json!({ "type": "record", "name": name, "fields": [
            { "name": "at", "type": { "type": "long", "logicalType": logical_type } }] })
    };
    let decoder = build_decoder(&json!([
        build_record("a.Event", "timestamp-millis"),
        build_record("b.Event", "timestamp-micros"),
        build_record("b.Other", "time-micros"),
    ]));
    let read = |name: &str| decode(&decoder, json!({ name: { "at": 1 } }).to_string().as_bytes(), &[JSON]);
    assert_eq!(read("b.Event").unwrap(), r#"{"at":"1970-01-01T00:00:00.000001Z"}"#);
    assert_eq!(read("Other").unwrap(), r#"{"at":"00:00:00.000001"}"#);
    assert!(read("Event").unwrap_err().contains("several types named Event"));
}

#[test]
fn a_repeated_json_key_is_refused() {
    let decoder = build_decoder(&json!({ "type": "array", "items": { "type": "map", "values": "int" } }));
    assert!(decode(&decoder, br#"[{"a":1,"\u0061":2}]"#, &[JSON]).unwrap_err().contains("twice"));
}

#[test]
fn a_recursive_record_is_read_10_deep_and_refused_before_the_stack_overflows() {
    let decoder = build_decoder(&json!({
        "type": "record", "name": "Node", "namespace": "n", "fields": [{ "name": "next", "type": ["null", "Node"] }],
    }));
    let encode_list = |length: usize| [vec![2; length - 1], vec![0]].concat();
    assert_eq!(decode(&decoder, &encode_list(10), &[]).unwrap().matches("next").count(), 10);
    assert!(decode(&decoder, &encode_list(100_000), &[]).is_err());
}

#[test]
fn a_schema_with_an_invalid_decimal_is_refused() {
    for parameters in
        [r#""scale":2"#, r#""precision":0"#, r#""precision":"10""#, r#""precision":2,"scale":3"#]
    {
        let schema = format!(r#"["null",{{"type":"bytes","logicalType":"decimal",{parameters}}}]"#);
        let error = crate::transform::codec::avro::Avro::parse(&schema).err().unwrap();
        assert!(error.starts_with("a decimal has precision"), "{error}");
    }
}
