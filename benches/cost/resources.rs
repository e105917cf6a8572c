//! Latency, the time to the first ack, and memory: idle, under a flood of the largest messages, and over time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pushweir::message::Message;
use pushweir::tools::simulator::{Credentials, HttpEndpoint, Transport, Wrapping};
use tokio::time::Instant;

use crate::harness::*;
use crate::inputs::order;
use crate::load::{Load, Measured, Protocol};
use crate::{median, on_first_core};

pub(crate) async fn start() {
    let (api, mut times) = (Destination::start().await, Vec::new());
    for _ in 0..21 {
        let (workspace, push) = (Workspace::new(&(route("") + &api.sink("out", ""))).await, Push::new());
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let (mut command, began) =
            (workspace.command(&format!("serve CONFIG --log-level off --listen {address}")), Instant::now());
        let mut child = on_first_core(async { command.spawn().unwrap() }).await;
        while push.send(&address).await.0 != 204 {
            assert!(began.elapsed() < PATIENCE);
        }
        times.push(began.elapsed().as_secs_f64() * 1000.0);
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let slowest = times.iter().copied().fold(0.0, f64::max);
    println!(
        "\nFrom exec to the first 204: median {:.1} ms, slowest of {} {slowest:.1} ms",
        median(times.clone()),
        times.len()
    );
}

/// A thousand requests at once, as on Cloud Run, each of 10 MB, with the default limits.
pub(crate) async fn flood() {
    let mut data = vec![0; 10_000_000];
    fastrand::fill(&mut data);
    let message = Message::new(None, data);
    println!("\n| Flood | Sink | Idle | Peak | Answers |\n|---|---|---|---|---|");
    for (http2, is_stalled) in [(false, true), (true, true), (false, false), (true, false)] {
        let api = Destination::start().await;
        api.behave(|_| (false, Reply::status(200)));
        api.mock.stall(is_stalled);
        let receiver =
            on_first_core(Receiver::start(&(route("format = 'unwrapped'") + &api.sink("out", "")))).await;
        let idle = receiver.peak_mib();
        let endpoint = || {
            let credentials = Credentials {
                issuer: Arc::clone(issuer()),
                audience: AUDIENCE.into(),
                account: ACCOUNT.into(),
            };
            HttpEndpoint::new(
                &receiver.url(),
                &Transport { wrapping: Wrapping::Bare, http2, roots: Vec::new() },
                Some(credentials),
            )
            .unwrap()
        };
        let (endpoints, mut answers) = ([(); 10].map(|()| endpoint()), BTreeMap::<_, u32>::new());
        for _ in 0..3 {
            for answer in join_all((0..1000).map(|number| endpoints[number % 10].push(&message))).await {
                *answers.entry(answer.kind()).or_default() += 1;
            }
        }
        let (protocol, sink) =
            (if http2 { "h2c" } else { "HTTP/1.1" }, if is_stalled { "stalled" } else { "working" });
        println!("| {protocol} | {sink} | {idle} MiB | {} MiB | {answers:?} |", receiver.peak_mib());
    }
}

fn without_sync() -> String {
    format!("{}{FILE_SINK}sync = false\n", route(""))
}

/// Two cells of a table.
fn memory(receiver: &Receiver) -> String {
    let [peak, mapped] = ["VmHWM:", "RssFile:"].map(|label| receiver.kib(label) as f64 / 1024.0);
    format!("{peak:.1} MiB | {:.1} MiB", peak - mapped)
}

pub(crate) async fn latency() {
    println!(
        "\n| Load, 1 KiB | A second | Median | 99th percentile | Peak memory | Not mapped from files |\n|---|---|---|---|---|---|"
    );
    let idle = on_first_core(Receiver::start(&without_sync())).await;
    until("the keys are fetched", async || idle.keys.0.requests() > 0).await;
    println!("| none | | | | {} |", memory(&idle));
    let show = async |name: &str, load: Load| {
        let receiver = on_first_core(Receiver::start(&without_sync())).await;
        let Measured { rate, latencies, .. } = load.measure(&receiver).await;
        let [median, p99] = [50, 99].map(|share| latencies[latencies.len() * share / 100]);
        println!(
            "| {name} | {:.0} | {median:.2} ms | {p99:.2} ms | {} |",
            (rate / 100.0).round() * 100.0,
            memory(&receiver)
        );
        rate
    };
    let usual = Load { length: Duration::from_secs(3), ..Load::data(order(1 << 10)) };
    show("one at a time", Load { at_once: 1, ..usual.clone() }).await;
    for (name, protocol) in [("HTTP/1.1", Protocol::Http1), ("h2c", Protocol::H2c)] {
        let load = Load { protocol, ..usual.clone() };
        let most = show(&format!("{name}, 1,000 at once"), Load { at_once: 1000, ..load.clone() }).await;
        show(&format!("{name}, half that rate"), Load { rate: Some(most / 2.0), at_once: 200, ..load }).await;
    }
}

/// Ten minutes at 1,000 connections, to an `http` sink that keeps nothing.
pub(crate) async fn soak() {
    let api = Destination::start().await;
    api.behave(|_| (false, Reply::status(200)));
    let receiver = on_first_core(Receiver::start(&(route("") + &api.sink("out", "")))).await;
    let load = Load { at_once: 1000, length: Duration::from_secs(60), ..Load::data(order(1 << 10)) };
    let (mut count, mut peaks) = (0, Vec::new());
    for _ in 0..10 {
        count += load.measure(&receiver).await.latencies.len();
        peaks.push(receiver.peak_mib());
    }
    println!("\nOver {count} messages, peak memory by the end of each minute, in MiB: {peaks:?}");
}
