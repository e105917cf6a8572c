//! Splunk, OTLP and Elasticsearch: what they are sent, and the answers that only they give.

use std::sync::Arc;

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use serde_json::{Value, json};

use crate::harness::*;

fn entry() -> Push {
    entry_with("123456789012345678901234567890")
}

fn entry_with(number: &str) -> Push {
    let entry = json!({
        "logName": "projects/p/logs/cloudaudit.googleapis.com%2Factivity",
        "timestamp": "2026-01-01T00:00:01.000012345Z",
        "severity": "CRITICAL",
        "trace": "projects/p/traces/0af7651916cd43dd8448eb211c80319c",
        "spanId": "not hex",
        "traceSampled": true,
        "labels": { "team": "a", "messaging.message.id": "forged" },
        "resource": { "type": "gce_instance", "labels": { "zone": "z" } },
        "httpRequest": { "status": 200 },
        "protoPayload": { "serviceName": "iam.googleapis.com", "sizes": [1.5, null, "BIG"] },
    });
    Push::of(entry.to_string().replace("\"BIG\"", number))
        .id(7)
        .field("attributes", json!({ "logging.googleapis.com/timestamp": "x\"\n" }))
}

async fn splunk(route_keys: &str, keys: &str) -> (Receiver, Shared<Collector>, Mock) {
    let collector = Shared::<Collector>::default();
    let shared = Arc::clone(&collector);
    let mock = Mock::start(move |request| shared.lock().answer(request)).await;
    let sink = format!(
        "[sinks.out]\ntype = 'splunk'\nurl = '{}services/collector/event'\ntoken = 'token'\n{keys}",
        mock.url
    );
    (Receiver::start(&(route(route_keys) + QUARANTINE + &sink)).await, collector, mock)
}

#[tokio::test]
async fn splunk_gets_an_entrys_own_time_and_source_and_never_a_blank_event() {
    let (receiver, collector, _mock) = splunk("", "index = 'audit'").await;
    for push in [entry(), Push::of("text"), Push::of("[1]"), Push::of(""), Push::of("{ }"), Push::of([0xFF])]
    {
        assert_eq!(receiver.push(&push).await, 204);
    }
    let events = collector.lock().events.clone();
    let fields = ["time", "host", "sourcetype", "index"].map(|field| &events[0][field]);
    assert_eq!(
        json!(fields),
        json!([1_767_225_601.000_012, "p", "google:gcp:audit:activity:iam.googleapis.com", "audit"])
    );
    assert_eq!(events[0]["fields"]["attributes.logging.googleapis.com/timestamp"], "x\"\n");
    let sent = [
        &events[0]["event"]["severity"],
        &events[1]["event"],
        &events[2]["event"],
        &events[3]["event"]["data_text"],
    ];
    assert_eq!(json!(sent), json!(["CRITICAL", "text", "[1]", ""]));
    assert_eq!(json!([events[4]["event"]["data"], events[5]["event"]["data_base64"]]), json!([{}, "/w=="]));
}

#[tokio::test]
async fn splunk_loses_no_event_after_a_bad_one_and_may_repeat_those_before_it() {
    let (receiver, collector, _mock) =
        splunk("quarantine = 'bad'", "batch = { linger = '2s', max_messages = 30 }").await;
    collector.lock().keeps_the_start = true;
    let data = |n| if n % 10 == 5 { format!("poison {n}") } else { format!("good {n}") };
    assert_eq!(join_all((0..30).map(async |n| receiver.push(&Push::of(data(n))).await)).await, [204; 30]);
    let indexed: std::collections::BTreeSet<_> =
        collector.lock().events.iter().map(|event| event["event"].to_string()).collect();
    assert_eq!((indexed.len(), receiver.records("bad").len()), (27, 3));
    assert!(collector.lock().channels.len() > 3, "a channel was used again after a refusal");
}

#[tokio::test]
async fn splunk_is_acked_only_once_its_indexers_confirm() {
    let (receiver, collector, _mock) = splunk("ack_deadline = '2s'", "acknowledge = true").await;
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("turn indexer acknowledgement on").await;
    *collector.lock() = Collector { acknowledges: true, is_indexing_stalled: true, ..Collector::default() };
    let late = Push::new();
    assert_ne!(receiver.push(&late).await, 204);
    assert!(collector.lock().polls > 1);
    collector.lock().is_indexing_stalled = false;
    until("the redelivery is acked", async || receiver.push(&late).await == 204).await;
    assert_eq!(collector.lock().events.len(), 1);
}

/// The finding of `doctor` for the sink `out`.
async fn run_doctor(sink_keys: &str) -> Value {
    let workspace = Workspace::new(&format!("{}[sinks.out]\n{sink_keys}", route(""))).await;
    json_lines(&workspace.run("doctor CONFIG --no-subscriptions --json").await.stdout).remove(0)
}

#[tokio::test]
async fn doctor_reports_how_splunk_could_lose_events_and_indexes_none() {
    for (acknowledges, indexes, keys, level, text) in [
        (true, vec![], "", "ok", "takes the token"),
        (false, vec![], "", "warning", "no indexer acknowledgement"),
        (false, vec![], "acknowledge = false", "ok", "takes the token"),
        (false, vec![], "acknowledge = true", "problem", "turn indexer acknowledgement on"),
        (true, vec![], "index = 'gcp'", "warning", "index = \"gcp\" is not verified"),
        (true, vec!["gcp"], "index = 'gcp'", "ok", "takes the token"),
        (true, vec!["main"], "index = 'gcp'", "problem", "create the sink's index"),
    ] {
        let collector = Shared::new(Collector { acknowledges, indexes, ..Collector::default() }.into());
        let shared = Arc::clone(&collector);
        let mock = Mock::start(move |request| shared.lock().answer(request)).await;
        let finding =
            run_doctor(&format!("type = 'splunk'\nurl = '{}'\ntoken = 'token'\n{keys}", mock.url)).await;
        assert!(
            finding["level"] == level && finding["text"].as_str().unwrap().contains(text),
            "{keys}: {finding}"
        );
        assert!(collector.lock().events.is_empty());
    }
}

#[tokio::test]
async fn doctor_warns_of_a_collectors_queue_but_not_for_loki() {
    let mock = Mock::start(|_| Reply::status(200)).await;
    let finding = run_doctor(&format!("type = 'otlp'\nurl = '{}'", mock.url)).await;
    assert!(finding["level"] == "warning" && finding["text"].as_str().unwrap().contains("max_elapsed_time"));
    assert_eq!(run_doctor(&format!("type = 'otlp'\nurl = '{}otlp/v1/logs'", mock.url)).await["level"], "ok");
}

#[tokio::test]
async fn a_login_page_is_no_success_for_any_sink_or_for_doctor() {
    let mock =
        Mock::start(|_| Reply::with(200, "Content-Type: text/html\r\n", "<html><form>Sign in</form></html>"))
            .await;
    for (keys, level) in [
        ("type = 'http'", "warning"),
        ("type = 'http'\nshape = 'envelope'", "warning"),
        ("type = 'otlp'", "problem"),
        ("type = 'splunk'\ntoken = 'token'", "problem"),
        ("type = 'elasticsearch'\nindex = 'events'", "problem"),
    ] {
        let keys = format!("{keys}\nretries = 0\nurl = '{}'", mock.url);
        assert_eq!(run_doctor(&keys).await["level"], level, "{keys}");
        let receiver =
            Receiver::start(&format!("{}{QUARANTINE}[sinks.out]\n{keys}", route("quarantine = 'bad'"))).await;
        assert_eq!(receiver.push(&Push::new()).await, 503, "{keys}");
    }
}

/// Elasticsearch's `_bulk`, which applies `filter_path`. A payload names the fields of its own response item.
fn answer_bulk(request: &Request) -> Reply {
    let filter_path = request.path.split_once("filter_path=").unwrap().1;
    let build_item = |lines: &[Value]| {
        let mut item = json!({ "_id": lines[0]["create"]["_id"], "status": 201, "result": "created" });
        let fields = item.as_object_mut().unwrap();
        fields.extend(lines[1]["data"].as_object().unwrap().clone());
        fields.retain(|name, _| filter_path.contains(&format!("items.*.{name}")));
        json!({ "create": item })
    };
    json_reply(
        200,
        &json!({ "items": json_lines(request.text()).chunks(2).map(build_item).collect::<Vec<_>>() }),
    )
}

async fn start_elasticsearch_sink(url: &str, keys: &str) -> Receiver {
    let sink =
        format!("[sinks.out]\ntype = 'elasticsearch'\nurl = '{url}'\nindex = 'logs-app-default'\n{keys}");
    Receiver::start(&(route("ack_deadline = '30s'\nquarantine = 'bad'") + QUARANTINE + &sink)).await
}

#[tokio::test]
async fn elasticsearch_quarantines_a_failure_store_document_and_a_conflict_with_another_id() {
    let mock = Mock::start(answer_bulk).await;
    let receiver = start_elasticsearch_sink(&mock.url, "").await;
    let conflict = json!({ "type": "version_conflict_engine_exception" });
    for (id, item) in [
        ("created", json!({})),
        ("failure-store", json!({ "failure_store": "used" })),
        ("duplicate", json!({ "status": 409, "error": conflict })),
        ("other-id", json!({ "status": 409, "error": conflict, "_id": "fingerprint" })),
    ] {
        assert_eq!(receiver.push(&Push::of(item.to_string()).id(id)).await, 204);
    }
    assert_eq!(ids(&receiver.records("bad")), ["failure-store", "other-id"]);
    assert!(receiver.read("bad.ndjson").contains("failure_store: used"));
}

async fn assert_dropped_count(receiver: &Receiver, expected: usize) {
    let metrics = receiver.metrics().await;
    let sample = format!(r#"pushweir_sink_dropped_total{{sink="out"}} {expected}"#);
    assert!(metrics.lines().any(|line| line == sample), "{metrics}");
    receiver.logs("an ingest pipeline dropped documents").await;
}

#[tokio::test]
async fn elasticsearch_counts_and_logs_what_an_ingest_pipeline_drops() {
    let mock = Mock::start(answer_bulk).await;
    let receiver = start_elasticsearch_sink(&mock.url, "").await;
    let dropped = r#"{"status":200,"result":"noop"}"#;
    for item in [dropped, "{}", dropped, dropped] {
        assert_eq!(receiver.push(&Push::of(item)).await, 204);
    }
    assert_dropped_count(&receiver, 3).await;
    assert_eq!(receiver.read("bad.ndjson"), "");
}

#[tokio::test]
async fn plain_http_to_a_tls_port_is_blocked_and_quarantines_nothing() {
    let mock =
        Mock::start(|_| Reply::with(400, "", "Client sent an HTTP request to an HTTPS server.\n")).await;
    for kind in ["otlp", "http"] {
        let sink = format!("[sinks.out]\ntype = '{kind}'\nurl = '{}'", mock.url);
        let receiver = Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await;
        assert_eq!(receiver.push(&Push::new()).await, 503);
        receiver.logs("change the sink's url to https://").await;
    }
}

#[tokio::test]
async fn otlp_can_date_a_record_by_its_arrival() {
    let api = Destination::start().await;
    let sink = api.sink("out", "use_receive_time = true").replace("'http'", "'otlp'");
    assert_eq!(Receiver::start(&(route("") + &sink)).await.push(&entry()).await, 204);
    let log = otlp_logs(&api.stored()[0]).remove(0).1;
    assert_eq!(log.time_unix_nano, log.observed_time_unix_nano);
    assert_eq!(object(&log.attributes)["pubsub.event_time"], "2026-01-01T00:00:01.000012345Z");
}

async fn start_otlp_sink(api: &Destination, keys: &str) -> Receiver {
    let sink = api.sink("out", keys).replace("'http'", "'otlp'");
    Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await
}

fn to_timestamp(unix_nanoseconds: u64) -> Timestamp {
    Timestamp::from_nanosecond(unix_nanoseconds.into()).unwrap()
}

#[tokio::test]
async fn otlp_replaces_only_a_time_outside_max_event_age_and_keeps_it_as_an_attribute() {
    let api = Destination::start().await;
    let receiver = start_otlp_sink(&api, "max_event_age = '17h'").await;
    let start_time = Timestamp::now();
    for (offset_hours, is_replaced) in [(-16, false), (-18, true), (3, true)] {
        let event_time = start_time + SignedDuration::from_hours(offset_hours);
        let push = Push::new()
            .field("publishTime", event_time.to_string())
            .field("publish_time", event_time.to_string());
        assert_eq!(receiver.push(&push).await, 204);
        let log = otlp_logs(&api.drain()[0]).remove(0).1;
        let sent_time = to_timestamp(log.time_unix_nano);
        let expected_range =
            if is_replaced { start_time..=Timestamp::now() } else { event_time..=event_time };
        assert!(expected_range.contains(&sent_time), "{offset_hours}: {sent_time}");
        assert_eq!(
            object(&log.attributes)["pubsub.event_time"],
            json!(is_replaced.then(|| event_time.to_string()))
        );
    }
}

#[tokio::test]
async fn otlp_rejects_a_record_whose_json_form_is_over_max_record_size() {
    let api = Destination::start().await;
    let receiver = start_otlp_sink(&api, "max_record_size = '10 kB'").await;
    for (id, data) in [
        ("fits", vec![b'x'; 8000]),
        ("long", vec![b'x'; 10_001]),
        ("escaped", vec![b'"'; 6000]),
        ("base64", vec![0xFF; 8000]),
    ] {
        assert_eq!(receiver.push(&Push::of(data).id(id)).await, 204);
    }
    assert_eq!(api.stored().len(), 1);
    assert_eq!(receiver.records("bad").len(), 3);
    assert!(receiver.read("bad.ndjson").contains("max_record_size of 10000 bytes"));
}

#[tokio::test]
async fn a_backlog_that_loki_refuses_is_sent_again_with_the_current_time() {
    let api = Destination::start().await;
    let min_time = Timestamp::now() - SignedDuration::from_hours(1);
    api.behave(move |request| {
        let is_accepted =
            otlp_logs(request).iter().all(|(_, log)| to_timestamp(log.time_unix_nano) >= min_time);
        (
            is_accepted,
            if is_accepted { Reply::status(204) } else { Reply::with(400, "", "entry too far behind") },
        )
    });
    let receiver = start_otlp_sink(&api, "").await;
    assert_eq!(receiver.push(&entry()).await, 204);
    let log = otlp_logs(&api.stored()[0]).remove(0).1;
    assert_eq!(object(&log.attributes)["pubsub.event_time"], "2026-01-01T00:00:01.000012345Z");
    assert_eq!(plain(&log.body)["serviceName"], "iam.googleapis.com");
    assert_eq!(receiver.read("bad.ndjson"), "");
}

fn plain(value: &Option<AnyValue>) -> Value {
    match value.as_ref().and_then(|value| value.value.as_ref()) {
        Some(Any::StringValue(text)) => json!(text),
        Some(Any::IntValue(number)) => json!(number),
        Some(Any::DoubleValue(number)) => json!(number),
        Some(Any::BytesValue(bytes)) => json!(bytes),
        Some(Any::KvlistValue(list)) => object(&list.values),
        Some(Any::ArrayValue(list)) => list.values.iter().map(|value| plain(&Some(value.clone()))).collect(),
        _ => Value::Null,
    }
}

fn object(pairs: &[KeyValue]) -> Value {
    pairs.iter().map(|pair| (pair.key.clone(), plain(&pair.value))).collect()
}

#[tokio::test]
async fn otlp_maps_an_entry_as_the_data_model_says_and_loses_no_odd_field() {
    let api = Destination::start().await;
    let sink =
        api.sink("out", "resource = { 'deployment.environment.name' = 'prod' }").replace("'http'", "'otlp'");
    let receiver = Receiver::start(&(route("") + &sink)).await;
    let traced =
        json!({ "googclient_traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01" });
    let deep = format!(
        r#"{{"logName":"projects/p/logs/x","jsonPayload":{}1{}}}"#,
        r#"{"a":"#.repeat(100),
        "}".repeat(100)
    );
    let deep = Push::of(deep).field("attributes", json!({ "logging.googleapis.com/timestamp": "" }));
    for push in [entry(), Push::of(r#"{"n": 1.10}"#).field("attributes", traced), Push::of([0xFF]), deep] {
        assert_eq!(receiver.push(&push).await, 204);
    }
    let logs: Vec<_> = api.stored().iter().flat_map(otlp_logs).collect();
    let ((resource, log), attributes) = (&logs[0], object(&logs[0].1.attributes));
    assert_eq!(
        (log.time_unix_nano, log.severity_number, &*log.severity_text),
        (1_767_225_601_000_012_345, 18, "CRITICAL")
    );
    assert_eq!((&log.trace_id[..2], log.span_id.len(), log.flags), (&[0x0A, 0xF7][..], 0, 1));
    assert_eq!(plain(&log.body)["sizes"], json!([1.5, null, "123456789012345678901234567890"]));
    let kept = [
        "gcp.span_id",
        "gcp.http_request",
        "team",
        "messaging.message.id",
        "gcp.labels.messaging.message.id",
    ];
    assert_eq!(
        json!(kept.map(|key| &attributes[key])),
        json!(["not hex", { "status": 200 }, "a", "7", "forged"])
    );
    let expected = json!({
        "cloud.provider": "gcp", "gcp.resource_type": "gce_instance", "gcp.zone": "z",
        "service.name": "main", "deployment.environment.name": "prod",
    });
    assert_eq!(object(&resource.attributes), expected);
    assert_eq!((plain(&logs[1].1.body), logs[1].1.span_id[0]), (json!(r#"{"n": 1.10}"#), 0xB7));
    assert_eq!((plain(&logs[2].1.body), logs.len()), (json!([255]), 4));
}

#[tokio::test]
async fn an_otlp_partial_success_quarantines_just_the_records_that_were_dropped() {
    let api = Destination::start().await;
    api.behave(|request| {
        let dropped =
            if format!("{:?}", otlp_logs(request)).contains("poison") { "\n\x02\x08\x01" } else { "" };
        (true, Reply::with(200, "Content-Type: application/x-protobuf\r\n", dropped))
    });
    let sink = api.sink("out", "batch = { linger = '2s', max_messages = 12 }").replace("'http'", "'otlp'");
    let receiver = Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await;
    let push = |n| Push::of(if n == 4 { "poison" } else { "good" }).id(n);
    assert_eq!(join_all((0..12).map(async |n| receiver.push(&push(n)).await)).await, [204; 12]);
    assert_eq!(ids(&receiver.records("bad")), ["4"]);
}

mod with_servers {
    use super::*;

    #[tokio::test]
    #[ignore = "needs OpenSearch: run tests/servers/run"]
    async fn opensearch_pipelines_that_drop_a_document_or_set_its_id_lose_nothing_silently() {
        let server = Server::opensearch().await;
        let processors = json!([
            { "drop": { "if": "ctx.data.drop == true" } },
            { "set": { "field": "_id", "value": "constant" } },
        ]);
        server.json("PUT /_ingest/pipeline/lossy", &json!({ "processors": processors }).to_string());
        let receiver =
            start_elasticsearch_sink(&format!("http://{}", server.address), "pipeline = 'lossy'").await;
        for (id, data) in [("first", "{}"), ("dropped", r#"{"drop":true}"#), ("conflict", "{}")] {
            assert_eq!(receiver.push(&Push::of(data).id(id)).await, 204);
        }
        assert_dropped_count(&receiver, 1).await;
        assert_eq!(ids(&receiver.records("bad")), ["conflict"]);
    }

    #[tokio::test]
    #[ignore = "needs OpenSearch: run tests/servers/run"]
    async fn opensearch_has_each_message_once_in_dated_indexes_and_data_streams() {
        let server = Server::opensearch().await;
        let start = async |keys: &str| {
            let sink =
                format!("[sinks.out]\ntype = 'elasticsearch'\nurl = 'http://{}'\n{keys}", server.address);
            Receiver::start(&(route("ack_deadline = '30s'") + &sink)).await
        };
        let documents = |index: &str| {
            server.json(&format!("POST /{index}/_refresh"), "");
            server.json(&format!("GET /{index}/_search?sort=@timestamp"), "")["hits"]["hits"]
                .as_array()
                .unwrap()
                .clone()
        };
        server.json("PUT /_index_template/logs", r#"{"index_patterns":["logs-*"],"data_stream":{}}"#);
        for (index, actual) in [("events-%Y.%m", "events-2026.01"), ("logs-audit", "logs-audit")] {
            let (receiver, pushes) =
                (start(&format!("index = '{index}'")).await, [entry_with("2.5"), Push::of("text")]);
            for push in pushes.iter().chain(&pushes) {
                assert_eq!(receiver.push(push).await, 204);
            }
            let times: Vec<_> =
                documents(actual).iter().map(|hit| hit["_source"]["@timestamp"].clone()).collect();
            assert_eq!(times, ["2026-01-01T00:00:01.000012345Z", "2026-01-02T03:04:05.678Z"]);
        }

        let receiver = start("index = 'data'\nshape = 'data'\non_conflict = 'update'").await;
        for (data, status) in [("{ }", 204), (r#"{"@timestamp":"2020-01-01T00:00:00Z"}"#, 204), ("[1]", 422)]
        {
            assert_eq!(receiver.push(&Push::of(data).id(1)).await, status);
        }
        assert_eq!(documents("data")[0]["_source"], json!({ "@timestamp": "2020-01-01T00:00:00Z" }));

        server.json("POST /data/_close", "");
        for keys in [
            "index = 'logs-audit'\non_conflict = 'update'",
            "index = 'data'",
            "index = 'x'\npipeline = 'no such'",
        ] {
            let (status, body) = Push::new().send(&start(keys).await.address).await;
            assert!(status == 503 && body.contains("sink_blocked"), "{keys}: {body}");
        }
    }
}
