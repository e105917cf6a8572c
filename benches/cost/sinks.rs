//! Each sink's rate and CPU against the `file` sink's. The destinations are fakes that share the load's core and keep
//! nothing, so a rate is a least figure. Compression is off.

use serde_json::json;

use crate::harness::*;
use crate::inputs::order;
use crate::load::{Load, Protocol};
use crate::{median, on_first_core};

const ROUNDS: usize = 3;

pub(crate) async fn run(only: &str) {
    let mock = Mock::start(|request| match request.path.split(['/', '?']).nth(1) {
        Some("services") => json_reply(200, &json!({ "code": 0 })),
        Some("_bulk") => {
            let items =
                vec![r#"{"create":{"status":201}}"#; memchr::memchr_iter(b'\n', &request.body).count() / 2];
            Reply::with(200, "", &format!(r#"{{"items":[{}]}}"#, items.join(",")))
        }
        _ => Reply::with(200, "ETag: \"1\"\r\n", ""),
    })
    .await;
    let postgres = Postgres::start().await;
    let emulator = Emulator::start().await;
    let pubsub = GrpcProxy::start(&emulator).await;
    pubsub.set_fault(GrpcFault::Discard);
    let http =
        |kind: &str, more: &str| format!("type = '{kind}'\nurl = '{}'\ngzip = false\n{more}", mock.url);
    let object = |more: &str| {
        format!(
            "type = 'object'\nurl = 'gs://b'\nendpoint = '{}'\ncompress = false\nbatch.linger = '20ms'\n{more}",
            mock.url
        )
    };
    #[allow(unused_mut, reason = "features add to it")]
    let mut sinks = vec![
        ("`file`", "type = 'file'\npath = 'out.ndjson'".to_owned()),
        ("`http`", http("http", "")),
        ("`splunk`", http("splunk", "token = 't'")),
        ("`otlp`", http("otlp", "")),
        ("`elasticsearch`", http("elasticsearch", "index = 'events'")),
        ("`object`", object("")),
        (
            "`pubsub`",
            format!(
                "type = 'pubsub'\ntopic = 'projects/p/topics/orders'\nendpoint = 'http://{}'",
                pubsub.address
            ),
        ),
        ("`sqlite`", "type = 'sqlite'\npath = 'out.db'".into()),
        ("`postgres`", postgres.keys()),
    ];
    #[cfg(feature = "full")]
    let _servers = {
        let (mut bigquery, kafka) = (Fake::bigquery(), rdkafka::mocking::MockCluster::new(1).unwrap());
        bigquery.ask(json!({ "do": "create", "sql": BIGQUERY_MESSAGES }));
        bigquery.fault("Discard");
        kafka.create_topic("events", 3, 1).unwrap();
        let brokers = kafka.bootstrap_servers();
        sinks.extend([
            ("`object`, Parquet", object("format = 'parquet'")),
            ("`bigquery`", format!("type = 'bigquery'\ndataset = 'p.d'\nendpoint = 'http://{}'", bigquery.address)),
            ("`kafka`", format!("type = 'kafka'\nbrokers = '{brokers}'\ntopic = 'events'\nproperties = {{ 'compression.codec' = 'none' }}")),
        ]);
        (bigquery, kafka)
    };
    let loads = [(1 << 10, 1000), (64 << 10, 200)].map(|(size, at_once)| Load {
        protocol: Protocol::H2c,
        at_once,
        ..Load::data(order(size))
    });
    let measure = async |keys: &str, load: &Load| {
        let config = format!("{}[sinks.out]\n{keys}", route("ack_deadline = '60s'"));
        load.measure(&on_first_core(Receiver::start(&config)).await).await
    };
    println!(
        "\n| Sink | 1 KiB: a second | CPU | Over `file` | 64 KiB: a second | CPU | Over `file` |\n|---|---|---|---|---|---|---|"
    );
    for (name, keys) in sinks.iter().filter(|(name, _)| name.contains(only)) {
        print!("| {name} |");
        for load in &loads {
            let mut rounds = [[0.0; 3]; ROUNDS];
            for round in &mut rounds {
                let own = measure(keys, load).await;
                let file =
                    if *keys == sinks[0].1 { own.micros } else { measure(&sinks[0].1, load).await.micros };
                *round = [own.rate, own.micros, own.micros / file];
            }
            let [rate, micros, ratio] = [0, 1, 2].map(|at| median(rounds.map(|round| round[at])));
            print!(" {:.0} | {micros:.1} µs | {ratio:.1} |", (rate / 100.0).round() * 100.0);
        }
        println!();
    }
}
