mod limits;
mod numbers;
mod reference;

use super::*;
use crate::transform::codec::guess;

fn message(data: &str) -> Message {
    Message {
        attributes: [("env".into(), "prod".into())].into(),
        publish_time: Some("2026-01-02T03:04:05.5Z".parse().unwrap()),
        ..Message::new(Some("42".into()), data.to_owned())
    }
}

fn test(text: &str, data: &str) -> Result<bool, Cause> {
    let message = message(data);
    let expression = Expression::compile(text).unwrap();
    Scope::new(&message, guess(&message.data).payload(), &Reads::of([&expression]))
        .test(&expression, &"the filter")
}

/// The result's text, or the error's summary.
fn compute(text: &str, data: &str) -> Result<String, String> {
    let message = message(data);
    let expression = Expression::compile(text).unwrap_or_else(|error| panic!("{text}: {error}"));
    let result =
        Scope::new(&message, guess(&message.data).payload(), &expression.reads).compute(&expression, "it");
    result
        .map(|data| String::from_utf8_lossy(data.payload().as_bytes()).into())
        .map_err(|cause| cause.summary().into())
}

#[test]
fn a_comparison_that_can_never_hold_is_refused() {
    for text in [
        "attributes.version == 2",
        "2.0 != attributes['version']",
        "attributes.version > 1",
        "attributes.beta == true",
        "attributes.version == null",
        "attributes.version in [1, 2]",
        "attributes.version in {1: 'a'}",
        "2 in attributes",
        "attributes.?version == '2'",
        "data.?a.b == 1",
        "data.?a != null",
        "attributes.?version.orValue('') == 2",
        "attributes[?'version'].orValue(0) == 2",
        "attributes.?a.or(attributes.?b).value() == 2",
        "attributes.version.trim() == 2",
        "int(attributes.version) == '2'",
        "[1, 2].exists(version, version == attributes.version)",
        "attributes.exists(key, attributes[key] == 2)",
        "data.ok && (message_id == 42 || data.late)",
        "ordering_key in [7]",
        "delivery_attempt == '1'",
        "publish_time > '2026-01-01T00:00:00Z'",
        "subscription == 'orders'",
        "topic in ['orders', 'refunds']",
        "attributes.?v.optMap(v, v == 2).orValue(false)",
        "attributes.?v.optFlatMap(v, optional.of(v.trim())).orValue('') == 2",
        "attributes.?v == optional.of(2)",
        "attributes.?v.optMap(v, v.trim()) == optional.of(2)",
        "int(attributes.v) + 1 == '3'",
        "data.n * 2 == '4'",
        "math.abs(data.n) == attributes.v",
        "attributes.v.split(',').map(x, x.trim()).exists(x, x == 2)",
        "2 in attributes.v.split(',').filter(x, x != '') + ['a']",
        "attributes.v.split(',') == [1, 2]",
        "type(data.t) == 'string'",
        "type(attributes.v) == int",
        "data.list.exists(x, x > 1) == 'true'",
        "data.name.startsWith('a') == attributes.flag",
        "receive_time - duration('1h') > '2026-01-01T00:00:00Z'",
    ] {
        assert!(Expression::compile(text).is_err(), "{text}");
    }
}

#[test]
fn a_comparison_that_can_hold_is_accepted() {
    for text in [
        "attributes.version == '2' && int(attributes.version) == 2.0",
        "attributes.version in [2, '2'] && attributes.version in []",
        "attributes.version == data.version && data.version == 2",
        "attributes.?version.orValue(null) == null && attributes.?version.orValue(0) == 0",
        "attributes.?version == optional.of('2') && attributes.version != null",
        "data.items.exists(attributes, attributes.version == 2)",
        "attributes.?v == optional.none() || attributes.?v.optMap(v, int(v)) == optional.of(2)",
        "attributes.v.split(',').map(x, int(x)).exists(x, x == 2) && attributes.v.split(',') != []",
        "type(attributes.v) in [int, string] && type(data.p) in [int, uint, double]",
        "type(data.t) == string && data.a + data.b == 'ab' && data.a - data.b == duration('1s')",
        "data.list.exists_one(x, x > 1) == true && [data.a, 1] == ['a', 1]",
        "publish_time == null || publish_time < receive_time",
        "subscription == '' || topic == 'projects/p/topics/t' || topic.split('/')[3] == 't'",
    ] {
        assert_eq!(Expression::compile(text).err(), None, "{text}");
    }
}

#[test]
fn expressions_see_the_data_the_attributes_and_the_metadata() {
    for text in [
        "attributes.env == 'prod' && !has(attributes.other) && !('other' in attributes)",
        "data.n + 1 == 3 && data.price > 9 && data.tags.exists(tag, tag.matches('^s.l'))",
        "data.?missing.orValue(7) == 7 && math.greatest(data.n, 1) == 2 && 'A'.lowerAscii() == 'a'",
        "message_id == '42' && ordering_key == '' && delivery_attempt == 0 && type(data) == map",
        "publish_time == timestamp('2026-01-02T03:04:05.5Z') && receive_time - publish_time > duration('1h')",
    ] {
        assert_eq!(test(text, r#"{"n":2,"price":9.5,"tags":["new","sale"]}"#), Ok(true), "{text}");
    }
    assert_eq!(test("data.startsWith('plain')", "plain text"), Ok(true));
}

#[test]
fn mistakes_are_found_before_any_message_comes() {
    for (text, expected) in [
        ("attributes.env = 'prod'", "line 1, column"),
        ("atributes.env == 'prod'", "did you mean \"attributes\""),
        ("data.items.all(item, item.sku.startswith('a'))", "no function \"startswith\""),
        ("{'a': [data.name.matches('(')]}", "unclosed group"),
        (&"(".repeat(5000), "at most"),
        (&format!("{}1", "1 + ".repeat(70)), "at most"),
    ] {
        let error = Expression::compile(text).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_failure_is_an_error_whose_summary_quotes_no_value() {
    for text in [
        "data.missing == 1",
        "data.name",
        "int(data.name) > 1",
        "data.name + 1 == 2",
        "attributes[data.name] == ''",
    ] {
        let cause = test(text, r#"{"name":"classified"}"#).unwrap_err();
        assert!(
            cause.summary().starts_with("the filter") && !cause.summary().contains("classified"),
            "{cause}"
        );
    }
}

#[test]
fn the_payload_is_parsed_only_when_it_is_read() {
    let list = |count| format!("[{}0]", "0,".repeat(count));
    assert!(
        test("size(data) > 0", &list(1_000_000)).unwrap_err().in_full().contains("more than 1000000 values")
    );
    assert_eq!(test("attributes.env == 'prod'", &list(1_000_000)), Ok(true));
}

#[test]
fn what_an_expression_does_not_name_is_not_made_into_values() {
    let data = format!(r#"{{"a":{{"n":1,"long":[{}0]}},"b":2}}"#, "0,".repeat(1_000_000));
    assert_eq!(test("data.a.n + data['b'] == 3 && !has(data.a.other) && has(data.a.long)", &data), Ok(true));
    assert!(test("size(data.a) == 2", &data).unwrap_err().in_full().contains("more than 1000000 values"));
}

#[test]
fn reading_only_the_named_parts_changes_no_result() {
    let message =
        message(r#"{"a":{"b":1,"c":[{"d":2}],"b":3},"k":"a","e\u0301":4,"list":[{"x":5,"y":6}],"s":"t"}"#);
    let data = guess(&message.data);
    let whole = Reads::of([&Expression::compile("data").unwrap()]);
    for text in [
        "[data.a.b, data.a]",
        "[data.a, data.a.b]",
        "data.a.c[0].d",
        "data[data.k].b",
        "data['a'].?c.orValue(0)",
        "data[?'a'].b.value()",
        "data['e\u{301}']",
        "[size(data), data.a.size(), 'k' in data, 'c' in data.a, has(data.s), has(data.a.z)]",
        "data.list.map(data, data.x + data.y)",
        "data.a.exists(key, key == 'c')",
        "{data.k: data.list}",
        "(true ? data.a : data.list).c",
        "[data.k, has(.data.s), .data.a.b]",
        "data.list.map(data, .data.?s.orValue('none'))",
        "[has(data.a), has(data.list), has(data.a.c), has(data.none)]",
        "has(data.list) ? data.list : []",
        "data.list.size() == 1 && has(data.list)",
        "has(data.list.x)",
        "data.list.?x.orValue(0)",
        "data.list['x']",
        "data.list.x",
        "data.s.t",
        "data.a.z",
    ] {
        let expression = Expression::compile(text).unwrap();
        let result = |reads| {
            let made = Scope::new(&message, data.payload(), reads).compute(&expression, "it");
            made.map(|made| made.payload().as_bytes().to_vec()).map_err(|cause| cause.summary().to_owned())
        };
        assert_eq!(result(&Reads::of([&expression])), result(&whole), "{text}");
    }
}

#[test]
fn a_transform_gives_json_text_or_bytes() {
    let message = message(r#"{"id":18446744073709551615,"price":0.1}"#);
    let data = guess(&message.data);
    let transform = |text| {
        let expression = Expression::compile(text).unwrap();
        Scope::new(&message, data.payload(), &Reads::of([&expression])).compute(&expression, "the transform")
    };
    let json = transform("{'z': data, 'at': publish_time, 'raw': b'hi', 'none': null}").unwrap();
    let expected = r#"{"at":"2026-01-02T03:04:05.5Z","none":null,"raw":"aGk=","z":{"id":18446744073709551615,"price":0.1}}"#;
    assert_eq!(json.payload(), Payload::Json(expected));
    assert_eq!(transform("'id ' + message_id").unwrap().payload(), Payload::Text("id 42"));
    assert!(transform("[1.0 / 0.0]").is_err());
}

#[test]
fn a_sinks_expression_finds_an_attribute_that_arrived_as_a_lowercase_header() {
    let mut message = Message::new(None, "");
    message.attributes.insert("eventtype".into(), "created".into());
    let expression = Expression::compile("attributes.?eventType.orValue('absent')").unwrap();
    let record = Record::new("route", crate::message::DeliveryKey::digest(&[]), &message, Payload::Text(""));
    for (has_lowercase_attributes, expected) in [(true, "created"), (false, "absent")] {
        let key = expression.compute(&Record { has_lowercase_attributes, ..record }, "the key").unwrap();
        assert_eq!(key.payload(), Payload::Text(expected));
    }
}

#[test]
fn a_default_is_evaluated_only_for_an_empty_optional() {
    assert_eq!(
        compute("[data.?a.orValue(data.b), data.?a.or(data.b.?c).value()]", r#"{"a":1}"#).unwrap(),
        "[1,1]"
    );
    assert!(compute("data.?a.orValue(data.b)", "{}").unwrap_err().contains("no key \"b\""));
    assert!(compute("data.?a.or(1)", "{}").unwrap_err().contains("wrong type"));
}

#[test]
fn brackets_in_strings_and_comments_do_not_count() {
    let brackets = "[(]".repeat(17);
    for text in [
        format!("data.matches('{brackets}')"),
        format!(r#"[r'\', "\"{brackets}", ''' '{brackets}''', b"{brackets}"] // {brackets}"#),
    ] {
        assert_eq!(Expression::compile(&text).err(), None, "{text}");
    }
    let text = r#"(")"+"#.repeat(50) + "''" + &")".repeat(50);
    assert!(Expression::compile(&text).err().unwrap().contains("16 deep"));
}

#[test]
fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
    for text in [
        format!("data =\"{}\"", "(".repeat(5000)),
        format!("\"\\q{}\"", "[".repeat(5000)),
        "(]".repeat(200),
        "true?1:".repeat(2000) + "1",
        "1+".repeat(8000) + "1",
        format!("data{}", ".a".repeat(8000)),
    ] {
        assert!(Expression::compile(&text).is_err(), "{text:.20}");
    }
}
