//! The result of a run of the push model.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

/// The totals of a run.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Messages taken from the source.
    pub messages: u64,
    /// Messages that were acked.
    pub acks: u64,
    /// Nacks by status. Requests that got none are under "deadline" and "unreachable".
    pub nacks: BTreeMap<String, u64>,
    /// Messages that used up their attempts.
    pub dead_letters: u64,
    /// Messages that were neither acked nor dead-lettered when the run was stopped.
    pub unfinished: u64,
    /// How long the run took.
    pub seconds: f64,
    /// Acks a second.
    pub rate: f64,
    /// How long acks took, if there were any.
    pub latency_ms: Option<Latency>,
}

/// Percentiles, in milliseconds.
#[derive(Debug, Clone, Copy, Serialize)]
#[allow(missing_docs)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Report {
    /// Fills in what follows from the counts. `latencies` are in microseconds.
    pub(super) fn finalize(mut self, elapsed: Duration, mut latencies: Vec<u32>) -> Self {
        latencies.sort_unstable();
        let percentile =
            |share: f64| f64::from(latencies[(latencies.len() as f64 * share).ceil() as usize - 1]) / 1000.0;
        self.latency_ms = (!latencies.is_empty()).then(|| Latency {
            p50: percentile(0.5),
            p90: percentile(0.9),
            p99: percentile(0.99),
            max: percentile(1.0),
        });
        self.unfinished = self.messages - self.acks - self.dead_letters;
        self.seconds = elapsed.as_secs_f64();
        self.rate = self.acks as f64 / self.seconds.max(1e-6);
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "messages      {}", self.messages)?;
        writeln!(f, "acks          {}", self.acks)?;
        write!(f, "nacks         {}", self.nacks.values().sum::<u64>())?;
        if !self.nacks.is_empty() {
            let kinds: Vec<_> = self.nacks.iter().map(|(kind, count)| format!("{kind}: {count}")).collect();
            write!(f, " ({})", kinds.join(", "))?;
        }
        writeln!(f, "\ndead letters  {}", self.dead_letters)?;
        if self.unfinished > 0 {
            writeln!(f, "unfinished    {}", self.unfinished)?;
        }
        write!(f, "rate          {:.0} acks/s over {:.2} s", self.rate, self.seconds)?;
        match self.latency_ms {
            Some(Latency { p50, p90, p99, max }) => {
                write!(
                    f,
                    "\nlatency       p50 {p50:.1} ms, p90 {p90:.1} ms, p99 {p99:.1} ms, max {max:.1} ms"
                )
            }
            None => Ok(()),
        }
    }
}
