use super::infer::Field;
use super::seal::SealError;
use super::*;
use crate::config::Config;
use crate::settings::{Diagnostics, Environment, Source as File};
use crate::sink::Registry;
use crate::transform::codec::guess;

const KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";

fn load(block: &str) -> Result<Arc<Table>, Diagnostics> {
    let text = format!(
        "auth.mode = 'none'\nsinks.s.type = 'stdout'\nroutes = [{{ name = 'r', sinks = ['s'], table = 't' }}]\n{block}"
    );
    let config = Config::load(&[File::text("test", text)], &Environment::default(), &Registry::builtin())?;
    Ok(config.routes[0].transformer.table.clone().unwrap())
}

fn table(columns: &str) -> Result<Arc<Table>, Diagnostics> {
    load(&format!("[tables.t]\nencryption_key = '{KEY}'\ncolumns = [{columns}]"))
}

fn row(table: &Table, data: &str) -> Result<String, String> {
    let message = Message {
        attributes: [("a.b".into(), "7".into())].into(),
        ..Message::new(Some("42".into()), data.to_owned())
    };
    table
        .row(&message, guess(&message.data).payload())
        .map(|row| row.to_json())
        .map_err(|cause| cause.in_full())
}

/// What a column with these keys makes of a JSON value.
fn convert(keys: &str, value: &str) -> Result<String, String> {
    let json = row(&table(&format!("{{ name = 'v', {keys} }}")).unwrap(), &format!(r#"{{"v":{value}}}"#))?;
    Ok(json[5..json.len() - 1].into())
}

#[test]
fn conversions_that_lose_nothing_happen() {
    for (kind, value, expected) in [
        ("int", r#""9007199254740993""#, "9007199254740993"),
        ("int", "-2.0", "-2"),
        ("int", "1.5e3", "1500"),
        ("int", "null", "null"),
        ("float", r#""0.1""#, "0.1"),
        ("float", "0.10000000000000001", "0.1"),
        ("float", "0.30000000000000004", "0.30000000000000004"),
        ("float", "9007199254740992", "9007199254740992.0"),
        ("float", "1152921504606846976", "1.152921504606847e+18"),
        ("float", "-0.0", "0.0"),
        ("float", r#""NaN""#, r#""NaN""#),
        ("float", r#""-Infinity""#, r#""-Infinity""#),
        ("timestamp", r#""9999-12-31 23:59:59.25 UTC""#, r#""9999-12-31T23:59:59.25Z""#),
        ("decimal", "12345678901234567890.10", "12345678901234567890.10"),
        ("decimal", r#""-25e-3""#, "-0.025"),
        ("decimal", "1E2", "100"),
        ("text", "1.50", r#""1.50""#),
        ("text", r#""a\u0000\n""#, r#""a\u0000\n""#),
        ("bool", r#""TRUE""#, "true"),
        ("bool", "0", "false"),
        ("timestamp", r#""2026-01-02 05:04:05.123456789+02:00""#, r#""2026-01-02T03:04:05.123456789Z""#),
        ("json", "{\"z\":1.10,\n\"a\":[]}", r#"{"z":1.10,"a":[]}"#),
        ("bytes", r#""-_8""#, r#""+/8=""#),
    ] {
        assert_eq!(convert(&format!("type = '{kind}'"), value).as_deref(), Ok(expected), "{value} as {kind}");
    }
    assert_eq!(
        convert("type = 'timestamp', unit = 's'", "1767323045.5").unwrap(),
        r#""2026-01-02T03:04:05.5Z""#
    );
}

#[test]
fn a_lossy_or_ambiguous_value_is_unusable_and_the_error_names_the_column_and_not_the_value() {
    for (keys, value, why) in [
        ("type = 'int'", "1.5", "whole"),
        ("type = 'int'", "9223372036854775808", "64 bits"),
        ("type = 'int'", r#""007""#, "not a number"),
        ("type = 'int'", r#""1,234""#, "not a number"),
        ("type = 'int'", "true", "not a number"),
        ("type = 'float'", "9007199254740993", "more digits"),
        ("type = 'float'", "0.1234567890123456789", "more digits"),
        ("type = 'float'", "1e400", "more digits"),
        ("type = 'float'", "1e-400", "more digits"),
        ("type = 'decimal'", "1e999999999", "not a number"),
        ("type = 'bool'", "2", "true or false"),
        ("type = 'text'", r#""\ud800""#, "Unicode"),
        ("type = 'timestamp'", "1767323045", "unit"),
        ("type = 'timestamp'", r#""2026-01-02T03:04:05""#, "no zone"),
        ("type = 'timestamp'", r#""01/02/2026""#, "RFC 3339"),
        ("type = 'bytes'", "1234", "base64"),
        ("type = 'int', required = true", "null", "required"),
        ("type = 'decimal', min = 0.5", "0.4999999999999999999999", "below min"),
        ("type = 'float', min = 0", r#""NaN""#, "below min"),
        ("type = 'float', min = 0", r#""-Infinity""#, "below min"),
        ("type = 'decimal'", r#""NaN""#, "not a number"),
        ("type = 'int', min = -1", "-2", "below min"),
    ] {
        let error = convert(keys, value).unwrap_err();
        assert!(
            error.starts_with("column \"v\": ") && error.contains(why) && !error.contains("007"),
            "{value}: {error}"
        );
    }
    assert!(
        convert("type = 'float', min = 0.5", "0.50").is_ok()
            && convert("type = 'int', min = -1", "0").is_ok()
    );
}

#[test]
fn extreme_values_work_with_units_defaults_and_encryption() {
    const LAST_SECOND: &str = r#""9999-12-31T23:59:59Z""#;
    for (keys, value, expected) in [
        ("type = 'timestamp', unit = 'ms'", "253402300799000", LAST_SECOND),
        ("type = 'timestamp', default = 9999-12-31T23:59:59Z", "null", LAST_SECOND),
        ("type = 'float', default = nan", "null", r#""NaN""#),
        ("type = 'float', min = 0", r#""Infinity""#, r#""Infinity""#),
    ] {
        assert_eq!(convert(keys, value).as_deref(), Ok(expected), "{keys}");
    }
    let mut keyring = Keyring::default();
    keyring.add(KEY).unwrap();
    for (kind, value) in [("timestamp", LAST_SECOND), ("float", r#""-Infinity""#)] {
        let token = convert(&format!("type = '{kind}', personal = true"), value).unwrap();
        assert_eq!(keyring.open(token.trim_matches('"')).unwrap(), value);
    }
}

#[test]
fn inference_accepts_extreme_values() {
    let mut top = Field::default();
    top.add_sample(r#"{"ratio":"NaN","word":"Infinity","until":"9999-12-31 23:59:59 UTC"}"#).unwrap();
    top.add_sample(r#"{"ratio":1}"#).unwrap();
    let table = load(&top.to_toml("t").unwrap()).unwrap();
    let kinds: Vec<_> = table.schema.columns().iter().map(ColumnSchema::kind).collect();
    assert_eq!(kinds, [Kind::Float, Kind::Text, Kind::Timestamp]);
}

#[test]
fn values_come_from_paths_attributes_metadata_and_defaults() {
    let table = table(
        r#"{ name = "a.b", type = "int" }, { name = "sku", type = "text", from = 'items.1."x.y"' },
           { name = "attribute", type = "int", from = "@attributes.a.b" }, { name = "id", type = "text", from = "@message_id" },
           { name = "since", type = "timestamp", default = 2026-01-02T03:04:05Z }"#,
    )
    .unwrap();
    let expected = r#"{"a.b":1,"sku":"z","attribute":7,"id":"42","since":"2026-01-02T03:04:05Z"}"#;
    assert_eq!(row(&table, r#"{"a.b":1,"items":[0,{"x\u002ey":"z"}],"since":null}"#).unwrap(), expected);
    for nothing in [r#"{"other":1}"#, "{}", r#"{"items":"text"}"#, "text"] {
        assert!(row(&table, nothing).unwrap_err().contains("no field that is a column"), "{nothing}");
    }
}

#[test]
fn a_payload_column_does_not_make_a_batch_one_row_of_nulls() {
    let raw = "{ name = 'raw', type = 'json', from = '@data' }";
    let with_path = table(&format!("{{ name = 'item', type = 'int' }}, {raw}")).unwrap();
    assert!(row(&with_path, r#"[{"item":1},{"item":2}]"#).unwrap_err().contains("JSON array"));
    assert!(row(&with_path, "{\"item\":1}\n{\"item\":2}").unwrap_err().contains("not one JSON object"));
    assert_eq!(row(&with_path, r#"{"other":1}"#).unwrap(), r#"{"item":null,"raw":{"other":1}}"#);
    assert_eq!(row(&table(raw).unwrap(), "[1]").unwrap(), r#"{"raw":[1]}"#);
}

#[test]
fn a_table_that_would_leak_or_cannot_work_is_refused() {
    for (columns, expected) in [
        (
            "{ name = 'a', type = 'json' }, { name = 'b', type = 'text', from = 'a.email', personal = true }",
            "stored in clear",
        ),
        (
            "{ name = 'a', type = 'text', personal = true }, { name = 'b', type = 'json', from = '@data' }",
            "stored in clear",
        ),
        ("{ name = 'a', type = 'text', from = '@message_id', personal = true }", "in clear"),
        ("{ name = 'a', type = 'int' }, { name = 'A', type = 'int' }", "same name"),
        ("{ name = '_message_id', type = 'int' }", "is taken"),
        ("{ name = 'a', type = 'int', default = 1.5 }", "default: the number"),
        ("{ name = 'a', type = 'text', min = 1 }", "min must be"),
        ("{ name = 'a', type = 'int', from = 'items[0]' }", "items.0.sku"),
        ("{ name = 'a', type = 'int', from = '@publishtime' }", "did you mean \"publish_time\""),
        ("{ name = 'a', type = 'integer' }", "did you mean \"int\""),
        ("{ name = 'a' }", "needs a name and a type"),
    ] {
        let problems = table(columns).unwrap_err().0;
        assert!(problems.len() == 1 && problems[0].message.contains(expected), "{columns}: {problems:?}");
    }
    let personal = "[tables.t]\ncolumns = [{ name = 'a', type = 'text', personal = true }]\n";
    assert!(load(personal).unwrap_err().to_string().contains("encryption_key: is required"));
    assert!(
        load(&format!("{personal}encryption_key = 'c2hvcnQ='")).unwrap_err().to_string().contains("32 bytes")
    );
}

/// The token was made by another implementation from the description in `docs/tables.md`. It must stay readable.
#[test]
fn an_encrypted_value_opens_with_its_key_and_only_if_it_is_whole() {
    const TOKEN: &str =
        "pw1.86517456.AAECAwQFBgcICQoLDA0ODwABAgMEBQYHCAkKC-rNwQlE2lFQWur0DGFubKRQxTfuPsRVjiicLUZ5Wgo";
    let mut keyring = Keyring::default();
    keyring.add_throwaway();
    std::assert_matches!(keyring.open(TOKEN), Err(SealError::UnknownKey(_)));
    keyring.add(KEY).unwrap();
    assert_eq!(keyring.open(TOKEN).unwrap(), r#""a@example.com""#);
    for damaged in [&TOKEN[..TOKEN.len() - 4], &TOKEN.replace("AAEC", "AAED"), &TOKEN[..20]] {
        assert_eq!(keyring.open(damaged), Err(SealError::Damaged));
    }
    let [one, other] = [(); 2].map(|()| keyring.seal(&Cell::Int(7)).unwrap());
    assert!(one != other && keyring.open(&one).unwrap() == "7");
}

#[test]
fn every_sample_fits_the_table_that_is_inferred_from_them() {
    let long = "k".repeat(80);
    let samples = [
        r#"{"id":1,"total":5,"big":1,"code":"007","at":"2026-01-02T03:04:05Z","mixed":1,"pay":{"a.b":true},"list":[1],"none":null}"#,
        r#"{"ID":2,"total":5.5,"big":0.1234567890123456789,"mixed":"x","pay":null,"either":{"a":1},"":1,"_delivery_key":1,"名前":"x"}"#,
        &format!(r#"{{"either":2,"pay_a_b":1,"{long}1":1,"{long}2":1,"@type":"\ud800","a\"\n":1}}"#),
        r#"{"pay":{ }}"#,
    ];
    let mut top = Field::default();
    samples.iter().for_each(|sample| top.add_sample(sample).unwrap());
    let table = load(&top.to_toml("t").unwrap()).unwrap();
    samples
        .iter()
        .for_each(|sample| assert!(row(&table, sample).is_ok(), "{sample}: {:?}", row(&table, sample)));
    let columns: Vec<_> = table
        .columns
        .iter()
        .take(10)
        .map(|column| format!("{} {}", column.name, column.kind.name()))
        .collect();
    let expected = "id int, total float, big decimal, code text, at timestamp, mixed text, pay_a_b bool, list json, none json, ID_2 int";
    assert_eq!(columns.join(", "), expected);
}
