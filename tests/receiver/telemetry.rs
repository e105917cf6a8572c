//! Metrics and traces, as Prometheus and a collector get them.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::{metric::Data, number_data_point};
use prost::Message as _;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const PUBLISHER: (&str, &str) = ("0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331");
const FRONT_END: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

/// A receiver that has seen one of each outcome, so that it has every series.
async fn start_with_every_outcome() -> Receiver {
    let keys = "codec = 'json'\nquarantine = 'bad'\ndedup_window = '1m'\nfail_after = 1";
    let receiver = Receiver::start(&(route(keys) + FILE_SINK + QUARANTINE)).await;
    let mut redelivery: serde_json::Value = serde_json::from_slice(&Push::new().body()).unwrap();
    redelivery["deliveryAttempt"] = 2.into();
    let redelivery = Push::raw(redelivery.to_string());
    for (push, status) in [
        (&redelivery, 204),
        (&redelivery, 204),
        (&Push::of("x"), 204),
        (&Push::of("x"), 422),
        (&Push::new().token("x"), 401),
    ] {
        assert_eq!(receiver.push(push).await, status);
    }
    receiver
}

/// The value of the one series that has this name and these labels.
fn value(metrics: &str, name: &str, labels: &[&str]) -> f64 {
    let is_match = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|label| line.contains(label))
    };
    let [line] = metrics.lines().filter(is_match).collect::<Vec<_>>()[..] else {
        panic!("{name} {labels:?} in\n{metrics}")
    };
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[tokio::test]
async fn the_metrics_count_what_happened() {
    let metrics = start_with_every_outcome().await.metrics().await;
    let route = r#"route="main""#;
    for (name, labels, expected) in [
        ("messaging_client_consumed_messages_total", &[route, r#"outcome="stored""#][..], 1.0),
        ("messaging_client_consumed_messages_total", &[route, r#"outcome="duplicate""#], 1.0),
        ("messaging_client_consumed_messages_total", &[route, r#"outcome="quarantined""#], 1.0),
        ("messaging_client_consumed_messages_total", &[route, r#"outcome="refused""#], 1.0),
        ("messaging_process_duration_seconds_count", &[route], 3.0),
        ("pushweir_message_age_seconds_count", &[route], 4.0),
        ("pushweir_refusals_total", &[route, "unusable", "422"], 1.0),
        ("pushweir_refusals_total", &["unauthenticated"], 1.0),
        ("pushweir_redeliveries_total", &[route], 2.0),
        ("pushweir_held_messages", &[route], 0.0),
        ("pushweir_held_memory_bytes", &[route], 0.0),
        ("pushweir_route_acked_ratio", &[route], 0.75),
        ("pushweir_route_state", &[route, "waiting"], 0.0),
        ("pushweir_sink_batch_size_sum", &[r#"sink="out""#], 1.0),
        ("pushweir_sink_write_duration_seconds_count", &[r#"sink="bad""#], 1.0),
        ("pushweir_sink_concurrency", &[r#"sink="out""#], 1.0),
        ("pushweir_sink_breaker", &[r#"sink="out""#], 0.0),
    ] {
        assert_eq!(value(&metrics, name, labels), expected, "{name} {labels:?}");
    }
    assert!(value(&metrics, "pushweir_keys_age_seconds", &[]) > 0.0);
    assert!(value(&metrics, "pushweir_route_mean_latency_seconds", &[]) > 0.0);
}

#[tokio::test]
async fn a_sender_can_add_no_series() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let series_after = async |numbers: std::ops::Range<u32>| {
        for n in numbers {
            let push = Push::new().subscription(&format!("s{n}")).path(&format!("/p{n}"));
            let unauthorized =
                push.clone().token(&token(issuer(), &json!({ "email": format!("{n}@example.com") })));
            assert_eq!([receiver.push(&push).await, receiver.push(&unauthorized).await], [204, 403]);
        }
        receiver.metrics().await.lines().count()
    };
    assert_eq!(series_after(0..1).await, series_after(1..30).await);
}

#[tokio::test]
async fn thousands_of_routes_each_keep_their_series() {
    let routes = (0..3000).map(|n| format!("[[routes]]\nname = 'r{n}'\npath = '/{n}'\nsinks = ['out']\n"));
    let metrics = Receiver::start(&(routes.collect::<String>() + FILE_SINK)).await.metrics().await;
    let series = |route: &str| metrics.matches(&format!("route=\"{route}\"")).count();
    assert!(series("r0") > 10 && series("r0") == series("r2999") && !metrics.contains("overflow"));
}

#[tokio::test]
async fn a_collector_gets_the_metrics_and_the_publishers_trace_at_shutdown() {
    let collector = Destination::start().await;
    let api = Destination::start().await;
    api.judge(|request| if request.text().contains("poison") { 400 } else { 200 });
    let workspace = Workspace::new(&(route("") + &api.sink("out", "")))
        .await
        .with_env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.mock.url)
        .with_env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
        .with_env("OTEL_BSP_SCHEDULE_DELAY", "600000")
        .with_env("GOOGLE_CLOUD_PROJECT", "my-project");
    let mut receiver = workspace.serve().await;
    let traced = |data| {
        let attributes =
            json!({ "googclient_traceparent": format!("00-{}-{}-01", PUBLISHER.0, PUBLISHER.1) });
        Push::of(data)
            .field("attributes", attributes)
            .header("traceparent", &format!("00-{FRONT_END}-00f067aa0ba902b7-01"))
    };
    assert_eq!([receiver.push(&traced("fine")).await, receiver.push(&traced("poison")).await], [204, 422]);
    receiver
        .logs(&format!(r#""logging.googleapis.com/trace":"projects/my-project/traces/{}""#, PUBLISHER.0))
        .await;
    receiver.signal(Signal::TERM);
    assert_eq!(receiver.exit().await, Some(0));

    let requests = collector.stored();
    assert!(requests.iter().all(|request| request.headers["x-team"] == "blue"));
    let body = |path| &requests.iter().find(|request| request.path == path).unwrap().body[..];
    let spans = ExportTraceServiceRequest::decode(body("/v1/traces"))
        .unwrap()
        .resource_spans
        .remove(0)
        .scope_spans
        .remove(0)
        .spans;
    let [message, write] =
        ["process main", "write out"].map(|name| spans.iter().find(|span| span.name == name).unwrap());
    assert_eq!((hex(&message.trace_id).as_str(), hex(&message.parent_span_id).as_str()), PUBLISHER);
    assert_eq!(hex(&message.links[0].trace_id), FRONT_END);
    assert_eq!((&write.links[0].span_id, &write.parent_span_id), (&message.span_id, &message.span_id));
    assert_eq!(
        api.stored()[0].headers["traceparent"],
        format!("00-{}-{}-01", PUBLISHER.0, hex(&write.span_id))
    );
    assert_eq!(
        spans.iter().filter(|span| span.status.as_ref().is_some_and(|status| status.code == 2)).count(),
        2
    );

    let mut resource =
        ExportMetricsServiceRequest::decode(body("/v1/metrics")).unwrap().resource_metrics.remove(0);
    assert!(format!("{:?}", resource.resource).contains("StringValue(\"pushweir\")"));
    let consumed = resource
        .scope_metrics
        .remove(0)
        .metrics
        .into_iter()
        .find(|metric| metric.name == "messaging.client.consumed.messages");
    let Some(Data::Sum(sum)) = consumed.unwrap().data else { panic!("not a sum") };
    let ones =
        sum.data_points.iter().filter(|point| point.value == Some(number_data_point::Value::AsDouble(1.0)));
    assert_eq!(ones.count(), 2);
}

#[tokio::test]
async fn a_batch_links_all_of_its_messages_in_a_trace_of_its_own() {
    let collector = Destination::start().await;
    let workspace = Workspace::new(&format!(
        "{}{FILE_SINK}batch = {{ linger = '200s', max_messages = 3 }}",
        route("ack_deadline = '600s'")
    ))
    .await;
    let url = format!("{}v1/traces", collector.mock.url);
    let mut receiver = workspace
        .with_env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &url)
        .with_env("OTEL_BSP_SCHEDULE_DELAY", "600000")
        .serve()
        .await;
    assert_eq!(
        futures_util::future::join_all((0..3).map(async |_| receiver.push(&Push::new()).await)).await,
        [204; 3]
    );
    receiver.signal(Signal::TERM);
    receiver.exit().await;
    let [request] = &collector.stored()[..] else { panic!("only traces were asked for") };
    let spans = ExportTraceServiceRequest::decode(&request.body[..])
        .unwrap()
        .resource_spans
        .remove(0)
        .scope_spans
        .remove(0)
        .spans;
    let (writes, messages): (Vec<_>, Vec<_>) = spans.iter().partition(|span| span.name == "write out");
    let linked: BTreeSet<_> = writes[0].links.iter().map(|link| &link.span_id).collect();
    assert_eq!((writes.len(), linked.len()), (1, 3));
    assert_eq!(linked, messages.iter().map(|span| &span.span_id).collect());
}

#[tokio::test]
async fn a_dead_collector_costs_no_ack_and_no_exit_and_no_trace_goes_out_unasked() {
    let collector = Destination::start().await;
    let api = Destination::start().await;
    collector.mock.stall(true);
    let workspace = Workspace::new(&(route("") + &api.sink("out", "")))
        .await
        .with_env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.mock.url);
    let workspace = workspace
        .with_env("OTEL_METRIC_EXPORT_INTERVAL", "10")
        .with_env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
    let mut receiver = workspace.with_env("OTEL_TRACES_EXPORTER", "none").serve().await;
    until("an export hangs", async || collector.mock.requests() > 0).await;
    for _ in 0..20 {
        assert_eq!(receiver.push(&Push::new()).await, 204);
    }
    assert!(!api.stored()[0].headers.contains_key("traceparent"));
    receiver.signal(Signal::TERM);
    assert_eq!(receiver.exit().await, Some(0));
}

#[tokio::test]
async fn a_protocol_that_is_not_built_in_stops_the_start_and_says_so() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    let url = workspace.keys.0.url.clone();
    let run = workspace
        .with_env("OTEL_EXPORTER_OTLP_ENDPOINT", &url)
        .with_env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        .run("serve CONFIG")
        .await;
    assert!(run.status == Some(2) && run.stderr.contains("http/protobuf"), "{run:?}");
}

#[tokio::test]
async fn every_metric_that_the_dashboards_rules_and_docs_name_exists() {
    let metrics = start_with_every_outcome().await.metrics().await;
    let existing: BTreeSet<_> = metrics
        .lines()
        .filter_map(|line| line.trim_start_matches("# TYPE ").split(['{', ' ']).next())
        .collect();
    for file in [
        "deploy/monitoring/grafana.json",
        "deploy/monitoring/cloud-monitoring.json",
        "deploy/monitoring/alerts.yaml",
        "docs/observability.md",
    ] {
        let text = std::fs::read_to_string(project_path(file)).unwrap();
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let is_label = |word: &&str| ["messaging_system", "messaging_operation_name"].contains(word);
        let named: Vec<_> = words
            .filter(|word| {
                (word.starts_with("pushweir_") || word.starts_with("messaging_")) && !is_label(word)
            })
            .collect();
        assert!(named.len() >= 5, "{file}");
        named.iter().for_each(|name| assert!(existing.contains(name), "{file}: {name}"));
    }
}

#[tokio::test]
#[ignore = "needs promtool: run tests/servers/run"]
async fn with_servers_promtool_accepts_the_metrics_and_the_rules() {
    let metrics = start_with_every_outcome().await.metrics().await;
    let mut check = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("promtool is installed");
    check.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    assert!(check.wait().unwrap().success());
    for arguments in [["check", "rules", "alerts.yaml"], ["test", "rules", "alerts.test.yaml"]] {
        assert!(
            Command::new("promtool")
                .args(arguments)
                .current_dir(project_path("deploy/monitoring"))
                .status()
                .unwrap()
                .success()
        );
    }
}
