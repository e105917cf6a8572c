//! Protobuf values that a decoder could drop, wrap or round.

use prost::encoding::{WireType, encode_key, encode_varint};

use super::*;

const SCHEMA: &str = r#"syntax = "proto2";
    import "google/protobuf/any.proto";
    import "google/protobuf/duration.proto";
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    message Event {
      message Refund { optional int32 amount = 1; }
      optional google.protobuf.Any detail = 1;
      repeated google.protobuf.Any details = 2;
      map<string, google.protobuf.Any> by_name = 3;
      optional int32 small = 4;
      repeated uint32 counts = 5 [packed = true];
      optional bool flag = 6;
      optional google.protobuf.Timestamp at = 7;
      optional google.protobuf.Duration took = 8;
      optional float ratio = 9;
      optional int64 total_count = 10;
      optional group Line = 11 { optional int32 quantity = 1; }
      optional google.protobuf.Struct extra = 12;
      map<int64, double> rates = 13;
      extensions 100;
      extend Event { optional Refund refund = 100; }
    }"#;

fn encode_integer(number: u32, value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::int64::encode(number, &value, &mut bytes);
    bytes
}

fn encode_nested(number: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &content.to_vec(), &mut bytes);
    bytes
}

fn encode_any(type_name: &str, content: &[u8]) -> Vec<u8> {
    [encode_nested(1, format!("type.googleapis.com/{type_name}").as_bytes()), encode_nested(2, content)]
        .concat()
}

fn encode_group(number: u32, content: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(number, WireType::StartGroup, &mut bytes);
    bytes.extend(content);
    encode_key(number, WireType::EndGroup, &mut bytes);
    bytes
}

/// An `Event` for each position in which a message with these fields can stand.
fn encode_in_each_position(fields: &[u8]) -> [Vec<u8>; 7] {
    let any = encode_any("Event.Refund", fields);
    [
        encode_nested(1, &any),
        encode_nested(2, &any),
        encode_nested(3, &[encode_nested(1, b"key"), encode_nested(2, &any)].concat()),
        encode_nested(1, &encode_any("Event", &encode_nested(2, &any))),
        encode_nested(1, &encode_any("google.protobuf.Any", &any)),
        encode_nested(100, fields),
        encode_group(11, fields),
    ]
}

#[test]
fn a_field_that_the_schema_lacks_is_refused_wherever_it_is() {
    let decoder = protobuf(SCHEMA);
    let known = encode_integer(1, 2500);
    for event in encode_in_each_position(&known) {
        assert!(decode(&decoder, &event, &[]).unwrap().contains(":2500}"));
    }
    let in_map_entry = encode_nested(13, &encode_integer(9, 1));
    for event in
        encode_in_each_position(&[known, encode_integer(9, 1)].concat()).iter().chain([&in_map_entry])
    {
        assert!(decode(&decoder, event, &[]).unwrap_err().contains("field number 9"), "{event:?}");
    }
    let json = br#"{"details":[{"@type":"type.googleapis.com/Event.Refund","amount":1,"other":2}]}"#;
    assert!(decode(&decoder, json, &[JSON]).unwrap_err().contains("other"));
}

#[test]
fn an_any_holds_a_well_known_type_that_is_not_imported_but_no_unknown_type() {
    let decoder = protobuf(SCHEMA);
    let wrapper = encode_nested(1, &encode_any("google.protobuf.StringValue", &encode_nested(1, b"text")));
    assert!(decode(&decoder, &wrapper, &[]).unwrap().contains(r#""value":"text""#));
    let unknown = encode_nested(1, &encode_any("Other", b""));
    assert!(decode(&decoder, &unknown, &[]).unwrap_err().contains("type.googleapis.com/Other"));
}

#[test]
fn nested_anys_are_refused_before_the_stack_overflows() {
    let decoder = Decoder { max_inflated: 1 << 20, ..protobuf(SCHEMA) };
    let nest = |depth| (0..depth).fold(Vec::new(), |inner, _| encode_nested(1, &encode_any("Event", &inner)));
    assert_eq!(decode(&decoder, &nest(50), &[]).unwrap().matches("@type").count(), 50);
    assert!(decode(&decoder, &nest(5000), &[]).unwrap_err().contains("nested more than 100"));
}

#[test]
fn an_integer_that_is_wider_than_its_field_is_refused() {
    let decoder = protobuf(SCHEMA);
    let mut packed = vec![1];
    encode_varint(1 << 32, &mut packed);
    for event in
        [encode_integer(4, 1 << 31), encode_integer(5, -1), encode_nested(5, &packed), encode_integer(6, 2)]
    {
        assert!(decode(&decoder, &event, &[]).unwrap_err().contains("does not fit its type"), "{event:?}");
    }
    let smallest = encode_integer(4, i32::MIN.into());
    assert!(decode(&decoder, &smallest, &[]).unwrap().contains(r#""small":-2147483648"#));
}

#[test]
fn timestamps_and_durations_are_exact_or_refused() {
    let decoder = protobuf(SCHEMA);
    let read = |number, seconds, nanos| {
        let fields = [encode_integer(1, seconds), encode_integer(2, nanos)].concat();
        decode(&decoder, &encode_nested(number, &fields), &[])
    };
    assert!(read(7, 253_402_300_799, 999_999_999).unwrap().contains("9999-12-31T23:59:59.999999999Z"));
    assert!(read(7, 0, -1_000_000).unwrap().contains("1969-12-31T23:59:59.999Z"));
    assert!(read(8, -1, -500_000_000).unwrap().contains(r#""-1.500s""#));
    assert!(read(7, 0, 1_000_000_000).unwrap_err().contains("nanos"));
    assert!(read(8, 2, -1).unwrap_err().contains("nanos"));
}

#[test]
fn json_values_are_exact_or_refused() {
    let decoder = protobuf(SCHEMA);
    for (json, expected) in [
        (r#"{"ratio":3.4028235e38}"#, r#""ratio":3.4028235e+38"#),
        (r#"{"ratio":"0.1"}"#, r#""ratio":0.1"#),
        (r#"{"ratio":"NaN"}"#, r#""ratio":"NaN""#),
        (r#"{"totalCount":1e3}"#, r#""total_count":1000"#),
        (r#"{"total_count":9007199254740993}"#, r#""total_count":9007199254740993"#),
        (r#"{"extra":{"a":1152921504606847000}}"#, r#""extra":{"a":1.152921504606847e+18}"#),
        (r#"{"rates":{"-7":0.5}}"#, r#""rates":{"-7":0.5}"#),
        (r#"{"extra":{"a":[null,1.5]}}"#, r#""extra":{"a":[null,1.5]}"#),
    ] {
        let decoded = decode(&decoder, json.as_bytes(), &[JSON]).unwrap();
        assert!(decoded.contains(expected), "{decoded}");
    }
    for json in [
        r#"{"ratio":"1e39"}"#,
        r#"{"ratio":1e-60}"#,
        r#"{"rates":{"1":"1e999"}}"#,
        r#"{"total_count":9007199254740993.0}"#,
        r#"{"total_count":-9223372036854775809}"#,
        r#"{"detail":{"@type":"x/Event","total_count":9007199254740993.0}}"#,
        r#"{"total_count":1,"totalCount":2}"#,
        r#"{"small":1,"small":2}"#,
        r#"{"extra":{"id":9007199254740993}}"#,
        r#"{"at":"2026-01-02T03:04:05.1234567891Z"}"#,
        r#"{"at":"2016-12-31T23:59:60Z"}"#,
        r#"{"took":"0.0000000001s"}"#,
    ] {
        let decoded = decode(&decoder, json.as_bytes(), &[JSON]);
        assert!(decoded.is_err(), "{json} gave {decoded:?}");
    }
}
