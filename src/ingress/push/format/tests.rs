use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::fuzzing::{is_refused_or_becomes_one_line, parse};
use crate::sink::shape::write_envelope;

const ENVELOPE: &str = r#"{"type":"google.cloud.pubsub.topic.v1.messagePublished","data":{"message":{}},"deliveryAttempt":2,
    "message":{"attributes":{"k":"v"},"data":"eyJhIjoKMX0=","messageId":"1","publishTime":"2026-01-02T03:04:05Z"},"subscription":"s"}"#;
/// A real envelope with a few stretches replaced, which gets much further into the parser than noise does.
fn damaged_envelope() -> impl Strategy<Value = Vec<u8>> {
    let patch = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..4),
        prop::sample::select(&["\"", "\\", "\\ud800", "null", "[", "{", "}", ",", "1e999", "\"\"", "\n"][..])
            .prop_map(Vec::from),
    ];
    prop::collection::vec((any::<prop::sample::Index>(), 0..8_usize, patch), 0..4).prop_map(|edits| {
        let mut body = ENVELOPE.as_bytes().to_vec();
        for (at, length, patch) in edits {
            let start = at.index(body.len());
            body.splice(start..body.len().min(start + length), patch);
        }
        body
    })
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_body_is_refused_or_becomes_one_line_of_json(
        body in prop_oneof![damaged_envelope(), prop::collection::vec(any::<u8>(), 0..64)],
        kind: u8,
    ) {
        is_refused_or_becomes_one_line(kind, &body);
    }

    #[test]
    fn a_message_survives_its_envelope(
        id in ".+",
        data in prop::collection::vec(any::<u8>(), 0..200),
        attributes in prop::collection::btree_map(any::<String>(), any::<String>(), 0..4),
        ordering_key in prop::option::of(".+"),
    ) {
        let sent = Message { attributes, ordering_key, ..Message::new(Some(id), data) };
        let mut body = Vec::new();
        write_envelope(&mut body, &sent, &sent.data);
        let received = parse(Format::Wrapped, &[], &body).unwrap();
        prop_assert_eq!(Message { receive_time: sent.receive_time, ..received }, sent);
    }
}

#[test]
fn json_that_only_looks_like_an_envelope_is_refused_and_not_stored_empty() {
    let many: Vec<_> = (0..=MOST_ATTRIBUTES).map(|n| format!("\"{n}\":\"\"")).collect();
    for body in [
        r#"{"message":{"text":"hi"}}"#,
        r#"{"message":null}"#,
        r#"[{"data":"aGk="}]"#,
        r#"{"message":["aGk="]}"#,
        r#"{"message":{"data":{"id":7}}}"#,
        r#"{"message":{"data":[104,105]}}"#,
        r#"{"message":{"data":"aGk=","data":"aG8="}}"#,
        r#"{"message":{"data":"aGk="},"message":{"data":"aG8="}}"#,
        r#"{"message":{"data":"aGk="}} {"message":{"data":"aG8="}}"#,
        r#"{"message":{"attributes":{"k":{"nested":1}}}}"#,
        &format!(r#"{{"message":{{"attributes":{{{}}}}}}}"#, many.join(",")),
        &"[".repeat(1_000_000),
    ] {
        assert!(parse(Format::Wrapped, &[], body.as_bytes()).is_err(), "{body:.80}");
    }
}
