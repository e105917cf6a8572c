//! The push model against slow sinks, on a simulated clock. The benchmark runs the same model for longer.

#[allow(dead_code, reason = "the benchmark uses the rest")]
#[path = "../../benches/backpressure/model.rs"]
mod model;

use model::{Destination, Receiver, Scenario};
use pushweir::tools::simulator::Backoff;

#[test]
fn slow_sinks_run_at_capacity_with_no_missed_deadline_and_no_dead_letter() {
    let sinks = [
        (Destination::Steady(20.0), 60, 400),
        (Destination::Slowing(30.0, 300), 60, 600),
        (Destination::Handlers, 120, 1200),
    ];
    for (destination, deadline, seconds) in sinks {
        for backoff in [Backoff::Count, Backoff::Share] {
            let scenario = Scenario { destination, receiver: Receiver::Pushweir, backoff, deadline, seconds };
            let run = scenario.run();
            assert!(run.goodput >= 0.9, "{scenario:?}: {}", run.goodput);
            assert_eq!((run.missed_deadlines(), run.report.dead_letters), (0, 0), "{scenario:?}");
        }
    }
}
