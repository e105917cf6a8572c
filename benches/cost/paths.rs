//! CPU for each request to the real binary, beside the peers' for the same request. The sink is a file.

use std::io::Write;
use std::sync::Arc;

use serde_json::json;

use crate::harness::*;
use crate::inputs::{binary, log_entry, order, text};
use crate::load::{ID, Load, Protocol};
use crate::{chart, median, on_first_core, peers};

const ROUNDS: usize = 3;
const TABLE: &str = "[tables.orders]\nencryption_key = 'AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8='\ncolumns = [\
    { name = 'id', type = 'int' }, { name = 'total', type = 'float' }, { name = 'email', type = 'text', from = 'customer.email' }]\n";

struct Case {
    name: &'static str,
    load: Load,
    config: String,
    files: Vec<(&'static str, String)>,
}

fn case(name: &'static str, load: Load, route_keys: &str) -> Case {
    Case { name, load, config: format!("{}{FILE_SINK}sync = false\n", route(route_keys)), files: Vec::new() }
}

impl Case {
    fn and(self, more: &str) -> Self {
        Self { config: self.config + more, ..self }
    }

    /// With no `peer` it is pushweir.
    async fn start(&self, peer: Option<&str>) -> Receiver {
        let workspace = Workspace::new(&self.config).await;
        self.files.iter().for_each(|(name, text)| workspace.write(name, text));
        match peer {
            Some(peer) => on_first_core(peers::start(workspace, peer)).await,
            None => on_first_core(workspace.serve()).await,
        }
    }
}

/// For each case, pushweir's cost, each peer's, and pushweir's over each peer's. Ratios are taken within a round,
/// since the machine's speed drifts between them.
async fn measure<const N: usize>(
    cases: Vec<Case>,
    only: &str,
    peers: [&str; N],
) -> Vec<(&'static str, f64, [(f64, f64); N])> {
    let mut rows = Vec::new();
    for case in cases.iter().filter(|case| case.name.contains(only)) {
        let mut rounds = [(0.0, [0.0; N]); ROUNDS];
        for (own, others) in &mut rounds {
            let mut receivers = vec![case.start(None).await];
            for peer in peers {
                receivers.push(case.start(Some(peer)).await);
            }
            let costs = case.load.compare(&receivers).await;
            *own = costs[0];
            others.copy_from_slice(&costs[1..]);
        }
        let beside = |at: usize| {
            (median(rounds.map(|round| round.1[at])), median(rounds.map(|round| round.0 / round.1[at])))
        };
        rows.push((case.name, median(rounds.map(|round| round.0)), std::array::from_fn(beside)));
    }
    rows
}

fn json_of(size: usize) -> Load {
    Load::data(order(size))
}

fn entry() -> Load {
    Load::of(
        &Push::of(log_entry())
            .field("attributes", json!({ "logging.googleapis.com/timestamp": "2026-01-02T03:04:05Z" })),
    )
}

pub(crate) async fn against_peers(only: &str) {
    let h2c = |load: Load| Load { protocol: Protocol::H2c, ..load };
    let at_once = |at_once, load: Load| Load { at_once, ..load };
    let cases = vec![
        case("h2c, 1 KiB", h2c(json_of(1 << 10)), ""),
        case("h2c, log entry", h2c(entry()), ""),
        case("h2c, 1 KiB, 1,000 at once", at_once(1000, h2c(json_of(1 << 10))), ""),
        case("h2c, 64 KiB", h2c(json_of(64 << 10)), ""),
        case("h2c, 1 MiB", h2c(json_of(1 << 20)), ""),
        case("HTTP/1.1, 1 KiB", json_of(1 << 10), ""),
        Case { config: route("") + FILE_SINK, ..case("HTTP/1.1, 1 KiB, fdatasync", json_of(1 << 10), "") },
        case("HTTP/1.1, log entry", entry(), ""),
        case("HTTP/1.1, 1 KiB, 1,000 at once", at_once(1000, json_of(1 << 10)), ""),
        case("HTTP/1.1, 64 KiB", json_of(64 << 10), ""),
        case("HTTP/1.1, 1 MiB", json_of(1 << 20), ""),
    ];
    let rows = measure(cases, only, ["floor", "plain"]).await;
    println!("\n| Request | pushweir | `floor` | `plain` | `plain` over pushweir |\n|---|---|---|---|---|");
    for (name, own, [(floor, _), (plain, share)]) in &rows {
        println!("| {name} | {own:.1} µs | {floor:.1} µs | {plain:.1} µs | {:.1} |", 1.0 / share);
    }
    if only.is_empty() {
        let bars =
            rows.iter().map(|(name, _, [(_, over_floor), (_, share)])| (*name, [*share, share / over_floor]));
        std::fs::write(project_path("docs/performance.svg"), chart::svg(&bars.collect::<Vec<_>>())).unwrap();
    }
}

pub(crate) async fn against_the_floor(only: &str) {
    let mut rows =
        measure([payloads(), requests(), routes()].into_iter().flatten().collect(), only, ["floor"]).await;
    rows.sort_by(|one, other| other.2[0].1.total_cmp(&one.2[0].1));
    println!("\n| Path | CPU a message | `floor` | Over the floor |\n|---|---|---|---|");
    for (name, own, [(floor, ratio)]) in rows {
        println!("| {name} | {own:.1} µs | {floor:.1} µs | {ratio:.1} |");
    }
}

fn payloads() -> Vec<Case> {
    let attributes: serde_json::Map<_, _> =
        (0..100).map(|n| (format!("key-{n}"), format!("value number {n}").into())).collect();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(order(1 << 10).as_bytes()).unwrap();
    let schemas = project_path("fixtures/schemas");
    let coded = |name, codec: &str, schema: &str, data: &str| {
        let keys = format!("codec = '{codec}'\nschema = '{}'", schemas.join(schema).display());
        case(name, Load::data(std::fs::read(schemas.join(data)).unwrap()), &keys)
    };
    vec![
        case("JSON, 100 bytes", json_of(100), ""),
        case("JSON, 1 KiB", json_of(1 << 10), ""),
        case("JSON, 10 KB", json_of(10_000), ""),
        case("JSON, 100 KB", json_of(100_000), ""),
        case("JSON, 1 MB", json_of(1_000_000), ""),
        case("JSON, 10 MB", json_of(10_000_000), ""),
        case("binary, 1 KiB", Load::data(binary(1 << 10)), "codec = 'bytes'"),
        case("binary, 100 KB", Load::data(binary(100_000)), ""),
        case("text, 1 KiB", Load::data(text(1 << 10)), "codec = 'text'"),
        case("text, 100 KB", Load::data(text(100_000)), ""),
        case("100 attributes", Load::of(&Push::of(order(1 << 10)).field("attributes", attributes)), ""),
        case("gzip", Load::data(gzip.finish().unwrap()), "compression = 'gzip'\ncodec = 'json'"),
        coded("Avro, a small order", "avro", "order.avsc", "order.avro"),
        coded("Protobuf, a small order", "protobuf", "order.proto", "order.pb"),
        case("log entry as `dsp`", entry(), "").and("shape = 'dsp'"),
    ]
}

fn requests() -> Vec<Case> {
    let usual = || json_of(1 << 10);
    let metadata = vec![
        ("x-goog-pubsub-message-id", ID),
        ("x-goog-pubsub-publish-time", "2026-01-02T03:04:05Z"),
        ("env", "prod"),
    ];
    let (kind, source) =
        ("google.cloud.pubsub.topic.v1.messagePublished", "//pubsub.googleapis.com/projects/p/topics/t");
    let event = vec![("ce-specversion", "1.0"), ("ce-id", ID), ("ce-type", kind), ("ce-source", source)];
    let envelope: serde_json::Value = serde_json::from_slice(&usual().body).unwrap();
    let structured =
        json!({ "specversion": "1.0", "id": ID, "type": kind, "source": source, "data": envelope })
            .to_string();
    let structured = Load {
        headers: vec![("content-type", "application/cloudevents+json")],
        body: structured.into(),
        ..usual()
    };
    let tokens = Arc::new((0..4000).map(|n| token(issuer(), &json!({ "sub": n.to_string() }))).collect());

    let certified = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certified.cert.der().clone()).unwrap();
    let tls = Arc::new(
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth(),
    );
    let files = vec![("cert.pem", certified.cert.pem()), ("key.pem", certified.signing_key.serialize_pem())];
    let tls = case("TLS", Load { protocol: Protocol::Tls(tls.into()), ..usual() }, "");
    vec![
        case(
            "unwrapped",
            Load { headers: metadata, body: order(1 << 10).into(), ..usual() },
            "format = 'unwrapped'",
        ),
        case("CloudEvent, binary", Load { headers: event, ..usual() }, ""),
        case("CloudEvent, structured", structured, ""),
        case("a new token on every request", Load { tokens, ..usual() }, ""),
        case("h2c", Load { protocol: Protocol::H2c, ..usual() }, ""),
        Case { files, ..tls.and("[server]\ntls = { cert = 'cert.pem', key = 'key.pem' }") },
        case("1 request at once", Load { at_once: 1, ..usual() }, ""),
        case("3,000 requests at once", Load { at_once: 3000, ..usual() }, ""),
    ]
}

fn routes() -> Vec<Case> {
    let with = |name, keys| case(name, json_of(1 << 10), keys);
    let after = |name, pattern: &str| {
        let earlier = (1..1000).map(|n| {
            format!("[[routes]]\nname = 'r{n}'\nsubscriptions = 's{n}{pattern}'\nsinks = ['out']\n")
        });
        let last = with(name, "subscriptions = 'orders'");
        Case { config: earlier.collect::<String>() + &last.config, ..last }
    };
    vec![
        with("filter on an attribute", "filter = \"attributes.env == 'prod'\""),
        with("filter on the data", "filter = 'data.total > 10'"),
        with("transform", "transform = \"{'id': data.id, 'items': size(data.items)}\""),
        with("table of three columns", "table = 'orders'").and(TABLE),
        with("table with a personal column", "table = 'orders'")
            .and(&TABLE.replace("email' }", "email', personal = true }")),
        with("`dedup_window`", "dedup_window = '10m'"),
        after("last of 1,000 routes", ""),
        after("last of 1,000 routes with `*`", "-*"),
    ]
}
