//! Codecs, expressions and shapes on a route, and the commands that try samples.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::*;

#[tokio::test]
async fn a_filter_and_each_sinks_condition_choose_where_a_message_goes() {
    let route = r#"[[routes]]
        name = "main"
        filter = 'attributes.env == "prod"'
        sinks = [{ name = "out", when = "data.n > 0" }, { name = "large", when = "data.n > 100" }]
        quarantine = "bad"
    "#;
    let receiver =
        Receiver::start(&format!("{route}{FILE_SINK}{QUARANTINE}{}", FILE_SINK.replace("out", "large")))
            .await;
    for (id, env, data) in [
        (1, "prod", r#"{"n":1}"#),
        (2, "prod", r#"{"n":101}"#),
        (3, "dev", "junk"),
        (4, "prod", r#"{"n":0}"#),
        (5, "prod", "{}"),
    ] {
        assert_eq!(
            receiver.push(&Push::of(data).id(id).field("attributes", json!({ "env": env }))).await,
            204
        );
    }
    let [out, large, bad] = ["out", "large", "bad"].map(|sink| receiver.records(sink));
    assert_eq!((ids(&out), ids(&large), ids(&bad)), (vec!["1", "2"], vec!["2"], vec!["5"]));
    assert_eq!(
        (&bad[0]["error"]["stage"], &receiver.status().await["routes"][0]["acks"]["filtered"]),
        (&json!("filter"), &json!(2))
    );
}

#[tokio::test]
async fn a_stale_message_is_acked_and_dropped() {
    let receiver = Receiver::start(&(route("max_age = '1h'") + FILE_SINK)).await;
    assert_eq!(receiver.push(&Push::new().field("publishTime", "2020-01-01T00:00:00Z")).await, 204);
    receiver.stored(&Push::new().field("publishTime", jiff::Timestamp::now().to_string())).await;
    assert_eq!(
        (receiver.records("out").len(), &receiver.status().await["routes"][0]["acks"]["stale"]),
        (1, &json!(1))
    );
}

#[tokio::test]
async fn compressed_protobuf_is_decoded_transformed_and_sent_on_as_new_data() {
    let keys = "codec = 'protobuf'\nschema = 'order.proto'\ncompression = 'gzip'\ntransform = \"{'skus': data.items.map(item, item.sku)}\"";
    let workspace = Workspace::new(&format!("{}{FILE_SINK}shape = 'envelope'", route(keys))).await;
    workspace.write(
        "order.proto",
        format!("\u{feff}{}", include_str!("../../fixtures/schemas/order.proto").replace('\n', "\r\n")),
    );
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(include_bytes!("../../fixtures/schemas/order.pb")).unwrap();
    let envelope = workspace.serve().await.stored(&Push::of(gzip.finish().unwrap())).await;
    let expected: Value = serde_json::from_slice(&Push::of(r#"{"skus":["茶","rug"]}"#).body()).unwrap();
    assert_eq!(envelope["message"]["data"], expected["message"]["data"]);
}

#[tokio::test]
async fn the_dsp_shape_takes_a_log_entrys_own_time_and_source() {
    let receiver =
        Receiver::start(&format!("{}{FILE_SINK}shape = 'dsp'", route("topic = 'projects/p/topics/t'"))).await;
    let plain = json!({
        "body": "aGk=", "attributes": {}, "messageId": "1", "publishTime": "2026-01-02T03:04:05.678Z", "timestamp": 1_767_323_045_678_u64,
        "nanos": 678_000_000, "source": "t", "sourceType": "google:gcp:pubsub:message", "host": "p",
    });
    assert_eq!(receiver.stored(&Push::of("hi").id(1)).await, plain);
    let entry =
        Push::of(r#"{"logName":"folders/9/logs/stderr","timestamp":"1970-01-01T00:00:01.000000002Z"}"#);
    let record =
        receiver.stored(&entry.field("attributes", json!({ "logging.googleapis.com/timestamp": "" }))).await;
    assert_eq!(
        json!([record["timestamp"], record["nanos"], record["host"], record["sourceType"]]),
        json!([1000, 2, "9", "google:gcp:logging:stderr"])
    );
}

#[tokio::test]
async fn infer_gives_one_table_for_every_way_of_saving_the_samples() {
    let expected = "[tables.orders]\ncolumns = [\n  { name = \"id\", type = \"int\" },\n  \
                    { name = \"pay_总计\", type = \"float\", from = \"pay.总计\" },\n]\n";
    let (one, two) = (r#"{"id":1,"pay":{"总计":5}}"#, r#"{"id":2,"pay":{"总计":5.5}}"#);
    let record = |data: &str| {
        format!(
            r#"{{"message_id":"1","receive_time":"2026-01-02T03:04:05Z","attributes":{{}},"data":{data}}}"#
        )
    };
    let push = |data: &str| String::from_utf8(Push::of(data).body()).unwrap();
    let workspace = Workspace::new("").await;
    for text in [
        format!("{one}\n{two}"),
        format!("\u{feff}\r\n{one}\r\n\r\n{two}\r\n"),
        format!("[\n  {one},\n  {two}\n]"),
        format!("{}\n{}\n", record(one), record(two)),
        format!("{}\n{}\n", push(one), push(two)),
    ] {
        workspace.write("orders.json", &text);
        assert_eq!(workspace.run("schema infer orders.json").await.stdout, expected, "{text}");
    }
    for (text, problem) in [
        (format!("{one}\n{{oops"), "line 2"),
        (format!("{one}\n7"), "sample 2 is not a JSON object"),
        (String::new(), "no samples"),
    ] {
        workspace.write("orders.json", text);
        let run = workspace.run("schema infer orders.json").await;
        assert!(run.status == Some(2) && run.stderr.contains(problem), "{run:?}");
    }
}

#[tokio::test]
async fn check_shows_what_a_route_makes_of_each_sample_and_stores_nothing() {
    let table = "[tables.orders]\ncolumns = [{ name = 'id', type = 'int' }]\n";
    let workspace = Workspace::new(
        &(route("table = 'orders'\nfilter = 'attributes.env == data.env'") + table + FILE_SINK),
    )
    .await;
    workspace.write(
        "samples.jsonl",
        "{\"id\":\"1\",\"env\":\"a\"}\n{\"id\":2,\"env\":\"b\"}\n{\"id\":1.5,\"env\":\"a\"}\n",
    );
    let run = workspace.run("check CONFIG --sample samples.jsonl --attribute env=a").await;
    let lines = json_lines(&run.stdout);
    assert_eq!(
        lines[0],
        json!({ "sample": 1, "route": "main", "outcome": "stored", "sinks": ["out"], "data": { "id": 1 } })
    );
    assert_eq!(json!([run.status, lines[1]["outcome"], lines[2]["stage"]]), json!([1, "filtered", "table"]));
    assert!(!workspace.path("out.ndjson").exists());
}

#[tokio::test]
async fn attribute_names_with_capitals_match_on_wrapped_and_unwrapped_routes() {
    let routes = r#"[route_defaults]
        filter = '"eventType" in attributes && attributes.?eventType.orValue("") == attributes["eventType"]'
        table = "events"
        sinks = [{ name = "out", when = "has(attributes.eventType)" }]
        [[routes]]
        name = "wrapped"
        [[routes]]
        name = "unwrapped"
        path = "/raw"
        format = "unwrapped"
        [tables.events]
        columns = [{ name = "kind", type = "text", from = "@attributes.eventType" }]
    "#;
    let receiver = Receiver::start(&format!("{routes}{FILE_SINK}")).await;
    for push in [
        Push::new().field("attributes", json!({ "eventType": "wrapped" })),
        Push::new().field("attributes", json!({ "eventtype": "another attribute" })),
        Push::raw("{}").path("/raw").header("eventType", "unwrapped"),
    ] {
        assert_eq!(receiver.push(&push).await, 204);
    }
    let kinds: Vec<_> = receiver.records("out").iter().map(|record| record["data"]["kind"].clone()).collect();
    assert_eq!(kinds, ["wrapped", "unwrapped"]);
}

#[tokio::test]
async fn check_refuses_an_attribute_that_an_unwrapped_push_never_has() {
    for filter in [
        "has(attributes.traceparent)",
        r#""logging.googleapis.com/timestamp" in attributes"#,
        r#"attributes[?"X-Vault-Token"].hasValue()"#,
        r#"attributes.exists(name, name == "eventType")"#,
    ] {
        for (format, status) in [("wrapped", 0), ("unwrapped", 2)] {
            let config = route(&format!("format = '{format}'\nfilter = '{filter}'")) + FILE_SINK;
            let run = Workspace::new(&config).await.run("check CONFIG").await;
            assert_eq!(run.status, Some(status), "{filter}: {}", run.stderr);
        }
    }
}

#[tokio::test]
async fn check_refuses_an_optional_column_that_no_route_of_its_table_can_fill() {
    let table = "[tables.events]\ncolumns = [{ name = 'token', type = 'text', from = '@attributes.X-Vault-Token' }]\n";
    for (other_format, expected_status) in [("wrapped", 0), ("unwrapped", 2)] {
        let routes = format!(
            "[route_defaults]\ntable = 'events'\nsinks = ['out']\n[[routes]]\nname = 'raw'\nformat = 'unwrapped'\n\
             [[routes]]\nname = 'other'\npath = '/other'\nformat = '{other_format}'\n"
        );
        let run = Workspace::new(&format!("{routes}{table}{FILE_SINK}")).await.run("check CONFIG").await;
        assert_eq!(run.status, Some(expected_status), "{}", run.stderr);
        assert_eq!(run.stderr.contains("never has the attribute"), expected_status == 2);
    }
}

#[tokio::test]
async fn check_reads_the_arrays_that_schema_infer_reads() {
    let rows = json!([{ "id": 1, "city": "Lyon" }, { "id": 2, "city": "Graz" }]);
    for text in
        [format!("{rows}"), format!("\u{feff}{rows:#}\r\n"), format!("[{}]\n[]\n[{}]", rows[0], rows[1])]
    {
        let scratch = Workspace::new("").await;
        scratch.write("rows.json", &text);
        let table = scratch.run("schema infer rows.json").await.stdout;
        let workspace = Workspace::new(&format!("{}{FILE_SINK}{table}", route("table = 'rows'"))).await;
        workspace.write("rows.json", &text);
        let run = workspace.run("check CONFIG --sample rows.json").await;
        let stored: Vec<_> = json_lines(&run.stdout).iter().map(|line| line["data"].clone()).collect();
        assert_eq!(json!(stored), rows, "{text}: {}", run.stderr);
        assert_eq!(workspace.run("check CONFIG --sample rows.json --split json").await.status, Some(1));
    }
}
