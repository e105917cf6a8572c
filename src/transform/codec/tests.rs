mod avro_values;
mod protobuf_values;

use std::io::Write;
use std::sync::Arc;

use super::*;

macro_rules! fixture {
    ($name:literal) => {
        &include_bytes!(concat!("../../../fixtures/schemas/", $name))[..]
    };
}

const JSON: (&str, &str) = ("googclient_schemaencoding", "JSON");

fn decoder(codec: Codec) -> Decoder {
    Decoder { compression: None, max_inflated: 1000, codec }
}

/// The kind and the text of the data, or the whole cause.
fn decode(decoder: &Decoder, data: &[u8], attributes: &[(&str, &str)]) -> Result<String, String> {
    let attributes = attributes.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    match decoder
        .decode(&Message { attributes, ..Message::new(None, data.to_vec()) })
        .map_err(|cause| cause.in_full())?
    {
        Data::Json(json) => Ok(json.into()),
        Data::Text(text) => Ok(format!("text {text}")),
        Data::Bytes(bytes) => Ok(format!("bytes {bytes:?}")),
    }
}

fn avro(schema: &[u8]) -> Arc<dyn Schema> {
    SchemaFormat::Avro.parse(str::from_utf8(schema).unwrap(), None).unwrap()
}

fn avro_decoder(schema: &[u8]) -> Decoder {
    decoder(Codec::Schema(Revisions::new(SchemaFormat::Avro, Some(avro(schema)), [].into())))
}

fn protobuf(schema: &str) -> Decoder {
    let format = SchemaFormat::Protobuf { message_type: None };
    let default = format.parse(schema, None).unwrap();
    decoder(Codec::Schema(Revisions::new(format, Some(default), [].into())))
}

#[test]
fn auto_takes_only_objects_and_arrays_as_json() {
    let cases: [(&[u8], &str); 7] = [
        (b" {\"a\":1}\n", "{\"a\":1}"),
        (b"\xEF\xBB\xBF[1]", "[1]"),
        (b"12", "text 12"),
        (b"", "text "),
        (b"{oops", "text {oops"),
        (b"{}\n{}", "text {}\n{}"),
        (b"\xFF", "bytes [255]"),
    ];
    for (data, expected) in cases {
        assert_eq!(decode(&decoder(Codec::Auto), data, &[]).unwrap(), expected);
    }
}

#[test]
fn strict_codecs_refuse_what_they_cannot_read() {
    for (codec, data) in [(Codec::Json, &b""[..]), (Codec::Json, b"\"\xFF\""), (Codec::Text, b"\xFF")] {
        assert!(decode(&decoder(codec), data, &[]).is_err());
    }
}

#[test]
fn a_compressed_payload_is_inflated_whole_and_up_to_the_limit() {
    for compression in [Compression::Gzip, Compression::Zlib] {
        let deflate = |text: &str| {
            let mut bytes = Vec::new();
            let level = flate2::Compression::fast();
            match compression {
                Compression::Gzip => {
                    flate2::write::GzEncoder::new(&mut bytes, level).write_all(text.as_bytes()).unwrap()
                }
                Compression::Zlib => {
                    flate2::write::ZlibEncoder::new(&mut bytes, level).write_all(text.as_bytes()).unwrap()
                }
            }
            bytes
        };
        let decoder = Decoder { compression: Some(compression), ..decoder(Codec::Auto) };
        let good = deflate("[1,2,3]");
        assert_eq!(decode(&decoder, &good, &[]).unwrap(), "[1,2,3]");
        assert!(decode(&decoder, &deflate(&"x".repeat(1000)), &[]).is_ok());
        assert!(decode(&decoder, &deflate(&"x".repeat(1001)), &[]).unwrap_err().contains("max_inflated"));
        for broken in [&good[..good.len() - 6], &[&good[..], b"more"].concat(), b"[1,2,3]"] {
            assert!(decode(&decoder, broken, &[]).is_err(), "{compression:?} {broken:?}");
        }
    }
}

#[test]
fn both_encodings_of_avro_give_the_same_plain_json() {
    let expected = concat!(
        r#"{"id":9007199254740993,"note":"año \"1\"","total":-0.50,"placed":"2026-01-02T03:04:05.678001Z","due":"2026-02-01","#,
        r#""state":"PAID","items":[{"sku":"茶","weight":0.1}],"gift":{"sku":"card","weight":2.0},"tags":{"a":false,"b":true},"seal":"/wA="}"#
    );
    let decoder = avro_decoder(fixture!("order.avsc"));
    assert_eq!(decode(&decoder, fixture!("order.avro"), &[]).unwrap(), expected);
    assert_eq!(decode(&decoder, fixture!("order.avro.json"), &[JSON]).unwrap(), expected);
    for length in 0..fixture!("order.avro").len() {
        assert!(decode(&decoder, &fixture!("order.avro")[..length], &[]).is_err(), "cut to {length} bytes");
    }
}

#[test]
fn avro_that_is_cut_short_before_a_union_or_claims_a_huge_list_is_refused() {
    let schema =
        br#"{"type":"record","name":"R","fields":[{"name":"a","type":{"type":"array","items":"null"}},
        {"name":"b","type":["null","int"],"default":null}]}"#;
    let decoder = avro_decoder(schema);
    assert_eq!(decode(&decoder, br#"{"a":[]}"#, &[JSON]).unwrap(), r#"{"a":[],"b":null}"#);
    assert!(decode(&decoder, br#"{"a":[],"c":1}"#, &[JSON]).unwrap_err().contains("\"c\""));
    for data in [&[0][..], &[0xFE, 0xFF, 0xFF, 0xFF, 0x0F, 0, 0], &[0xFE, 0x7F, 0, 0]] {
        assert!(decode(&decoder, data, &[]).is_err(), "{data:?}");
    }
}

#[test]
fn each_message_is_read_with_its_own_revision_or_not_at_all() {
    let by_id =
        [("old".into(), avro(fixture!("order-old.avsc"))), ("new".into(), avro(fixture!("order.avsc")))]
            .into();
    let decoder = decoder(Codec::Schema(Revisions::new(SchemaFormat::Avro, None, by_id)));
    let read = |data, id| decode(&decoder, data, &[("googclient_schemarevisionid", id)]);
    assert_eq!(read(fixture!("order-old.avro"), "old").unwrap(), r#"{"id":7}"#);
    assert!(read(fixture!("order.avro"), "new").is_ok());
    assert!(read(fixture!("order.avro"), "old").unwrap_err().contains("left over"));
    assert!(read(fixture!("order.avro"), "newest").unwrap_err().ends_with("SCHEMA: newest"));
}

#[test]
fn avro_of_an_unlisted_revision_is_never_read_with_the_default_schema() {
    let decoder = avro_decoder(fixture!("order-old.avsc"));
    for prefix in ["", "source_"] {
        let keys = SCHEMA_KEYS.map(|key| format!("{prefix}{key}"));
        let attributes = [(&*keys[0], "projects/p/schemas/orders"), (&*keys[1], "a1")];
        let error = decode(&decoder, fixture!("order-old.avro"), &attributes).unwrap_err();
        assert!(error.contains("projects/p/schemas/orders@a1 is not in the route's revisions"), "{error}");
    }
    let error = decode(&decoder, fixture!("order-old.avro"), &[("pushweir_shape", "record")]).unwrap_err();
    assert!(error.contains("quarantined record"), "{error}");
}

#[test]
fn republished_schema_attributes_apply_only_where_pubsub_has_set_none() {
    let decoder = avro_decoder(fixture!("order-old.avsc"));
    let republished = ("source_googclient_schemaencoding", "JSON");
    assert_eq!(decode(&decoder, br#"{"id":7}"#, &[republished]).unwrap(), r#"{"id":7}"#);
    let own = ("googclient_schemaname", "projects/p/schemas/orders");
    assert_eq!(decode(&decoder, fixture!("order-old.avro"), &[republished, own]).unwrap(), r#"{"id":7}"#);
}

#[test]
fn protobuf_with_a_schema_reads_every_revision_with_it() {
    let decoder = protobuf("syntax = 'proto3'; message M { int32 id = 1; }");
    assert_eq!(decode(&decoder, &[8, 7], &[("googclient_schemarevisionid", "a1")]).unwrap(), r#"{"id":7}"#);
    assert!(!decoder.revisions().unwrap().fetches_unlisted());
}

#[test]
fn both_encodings_of_protobuf_give_the_same_json_and_no_field_is_dropped() {
    let expected = concat!(
        r#"{"id":9007199254740993,"placed":"2026-01-02T03:04:05.678Z","state":"NEW","#,
        r#""items":[{"sku":"茶","unit_count":2},{"sku":"rug","unit_count":0}],"seal":"/wA="}"#
    );
    let schema = str::from_utf8(fixture!("order.proto")).unwrap();
    let json = r#"{"id":"9007199254740993","placed":"2026-01-02T03:04:05.678Z","items":[{"sku":"茶","unitCount":2},{"sku":"rug"}],"seal":"/wA="}"#;
    assert_eq!(decode(&protobuf(schema), fixture!("order.pb"), &[]).unwrap(), expected);
    assert_eq!(decode(&protobuf(schema), json.as_bytes(), &[JSON]).unwrap(), expected);
    let older = protobuf(&schema.replace("int32 unit_count = 2;", ""));
    assert!(decode(&older, fixture!("order.pb"), &[]).unwrap_err().contains("field number 2"));
    assert!(decode(&older, json.as_bytes(), &[JSON]).is_err());
}
