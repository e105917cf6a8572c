//! How much of a slow sink's capacity reaches Pub/Sub as acks. Prints the table of `docs/backpressure.md`.
//!
//! `cargo bench --bench backpressure -- docs/backpressure.svg` also draws its plot.

mod model;
mod plot;

use model::{Destination, Receiver, Run, Scenario};
use pushweir::tools::simulator::Backoff;

const SECONDS: u64 = 1200;
/// The fast sink is steady within a second, and each of its seconds is 5,000 messages to simulate.
const FAST_SECONDS: u64 = 120;
const PLOT_POINTS: usize = 40;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let fast = Destination::Steady(5000.0);
    let sinks = [
        ("5,000 a second", fast, 60),
        ("100 a second", Destination::Steady(100.0), 60),
        ("20 a second", Destination::Steady(20.0), 60),
        ("100, then 10 a second", Destination::Slowing(100.0, SECONDS / 2), 60),
        ("5 to 60 s a message", Destination::Handlers, 120),
    ];
    let mut best = (0.0, 0);
    for limit in [100, 300, 1000, 2000, 3000, 10_000] {
        let receiver = Receiver::FixedLimit(limit);
        let goodput = Scenario {
            destination: fast,
            receiver,
            backoff: Backoff::Count,
            deadline: 60,
            seconds: FAST_SECONDS,
        }
        .run()
        .goodput;
        println!("a fixed limit of {limit} on the fast sink: {:.0}%", goodput * 100.0);
        if goodput > best.0 + 0.005 {
            best = (goodput, limit);
        }
    }

    println!(
        "\n| Sink | Deadline | Backoff | Goodput | Nacks | Missed deadlines | Dead letters | Fixed limit of {} |",
        best.1
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut panels = Vec::new();
    for is_short in [false, true] {
        for (name, destination, long) in sinks {
            for backoff in [Backoff::Count, Backoff::Share] {
                let deadline = if is_short { 10 } else { long };
                let seconds = if destination.capacity(0) > 1000.0 { FAST_SECONDS } else { SECONDS };
                let [ours, fixed] = [Receiver::Pushweir, Receiver::FixedLimit(best.1)]
                    .map(|receiver| Scenario { destination, receiver, backoff, deadline, seconds }.run());
                println!(
                    "| {name} | {deadline} s | {} | {:.0}% | {} | {} | {} | {:.0}% |",
                    format!("{backoff:?}").to_lowercase(),
                    ours.goodput * 100.0,
                    ours.report.nacks.values().sum::<u64>(),
                    ours.missed_deadlines(),
                    ours.report.dead_letters,
                    fixed.goodput * 100.0,
                );
                if !is_short && backoff == Backoff::Count {
                    panels.push(plot::Panel {
                        title: name.into(),
                        minutes: seconds / 60,
                        series: [ours, fixed].map(|run| shares(&run, destination)),
                    });
                }
            }
        }
    }
    if let Some(path) = std::env::args().find(|argument| argument.ends_with(".svg")) {
        std::fs::write(path, plot::svg(&panels)?)?;
    }
    Ok(())
}

fn shares(run: &Run, destination: Destination) -> Vec<f64> {
    let length = run.acks.len() / PLOT_POINTS;
    let share = |(step, acks): (usize, &[u32])| {
        f64::from(acks.iter().sum::<u32>()) / (destination.capacity((step * length) as u64) * length as f64)
    };
    run.acks.chunks(length).enumerate().map(share).collect()
}
