//! The commands that go through many messages, each at two sizes, and a pull route against pushes.

use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;
use tokio::time::Instant;

use crate::harness::*;
use crate::inputs::order;
use crate::load::{Load, Protocol};
use crate::{cpu_seconds, on_first_core};

const COUNTS: [usize; 2] = [20_000, 200_000];

pub(crate) async fn run() {
    let (data, sink) = (order(1 << 10), format!("{FILE_SINK}sync = false\n"));
    let error = json!({ "route": "main", "stage": "codec", "reason": "the payload is not JSON" });
    let quarantined = |id: usize| {
        let record = json!({ "message_id": id.to_string(), "receive_time": "2026-01-02T03:04:05Z", "data_base64": STANDARD.encode(&data), "error": error });
        format!("{record}\n")
    };
    let receiver = Receiver::start(&(route("") + &sink)).await;
    let push = format!(
        "push {} orders.jsonl --audience {AUDIENCE} --service-account {ACCOUNT} --max-window 64",
        receiver.url()
    );
    println!(
        "\n| Command, 1 KiB messages | 20,000: CPU a message | 200,000: CPU a message | A second |\n|---|---|---|---|"
    );
    for (name, command) in [
        ("push", push.as_str()),
        ("pull --ack", "pull orders --project p --ack --idle 60s -n COUNT"),
        ("schema infer", "schema infer orders.jsonl"),
        ("quarantine list", "quarantine list CONFIG"),
        ("quarantine replay", "quarantine replay CONFIG"),
    ] {
        let mut runs = Vec::new();
        for count in COUNTS {
            let emulator =
                if name.starts_with("pull") { Some(create_backlog(&data, count).await) } else { None };
            let workspace = Workspace::new(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await;
            let workspace = match &emulator {
                Some(emulator) => workspace.with_env("PUBSUB_EMULATOR_HOST", &emulator.address),
                None => workspace,
            };
            workspace.write("orders.jsonl", format!("{data}\n").repeat(count));
            workspace.write("bad.ndjson", (0..count).map(quarantined).collect::<String>());
            workspace.write("pushweir-key.pem", issuer().pem());
            let mut command = workspace.command(&command.replace("COUNT", &count.to_string()));
            let (before, began) = (children_cpu_seconds(), Instant::now());
            let mut child =
                on_first_core(async { command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap() })
                    .await;
            assert!(
                tokio::task::spawn_blocking(move || child.wait().unwrap().success()).await.unwrap(),
                "{name}"
            );
            runs.push((
                (children_cpu_seconds() - before) * 1e6 / count as f64,
                count as f64 / began.elapsed().as_secs_f64(),
            ));
        }
        println!(
            "| `{name}` | {:.1} µs | {:.1} µs | {:.0} |",
            runs[0].0,
            runs[1].0,
            (runs[1].1 / 100.0).round() * 100.0
        );
    }

    let count = COUNTS[1] / 2;
    let emulator = create_backlog(&data, count).await;
    let proxy = GrpcProxy::start(&emulator).await;
    let workspace =
        Workspace::new(&(route("pull = true\nsubscriptions = 'projects/p/subscriptions/orders'") + &sink))
            .await;
    let puller = on_first_core(workspace.with_env("PUBSUB_EMULATOR_HOST", &proxy.address).serve()).await;
    let before = cpu_seconds(&puller);
    while proxy.acked_count() < count {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
    let pulled = (cpu_seconds(&puller) - before) * 1e6 / count as f64;
    let load = Load { protocol: Protocol::H2c, at_once: 1000, ..Load::data(&data) };
    let pushed = load.measure(&on_first_core(Receiver::start(&(route("") + &sink))).await).await.micros;
    println!(
        "\nA pull route takes {pulled:.1} µs a message, and pushes over h2c {pushed:.1} µs: {:.2} times",
        pulled / pushed
    );
}

async fn create_backlog(data: &str, count: usize) -> Emulator {
    let emulator = Emulator::start_with_subscription(json!({})).await;
    emulator.publish_repeatedly("orders", &[Emulator::build_message(data, "")], count);
    emulator
}

/// Of those that have been waited for, in the kernel's hundredths of a second.
fn children_cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    stat.rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(13)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
        .sum()
}
