//! Sends a chunk of quarantined messages to their sinks, and journals what the sinks confirm.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::journal::JournalEntry;
use super::{Entry, Error, Journal, ReplayReport};
use crate::app::App;
use crate::config::Config;
use crate::message::{Acked, Nack, Reason};
use crate::pipeline::RouteSettings;

const BUSY_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_BUSY_ATTEMPTS: usize = 60;

/// A record, and the sinks that it is to go to.
pub(super) struct Job {
    pub(super) entry: Entry,
    pub(super) sinks: Vec<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    pub(super) route: String,
    pub(super) sink: String,
}

/// One for each of a job's sinks.
type SinkResults = Vec<Result<Acked, Nack>>;

pub(super) struct Sender {
    app: App,
    /// One for each of the app's routes, sorted.
    targets: Vec<Target>,
    interrupt: CancellationToken,
}

impl Sender {
    /// Makes a route for each of `targets`, so that progress is known for each sink.
    pub(super) async fn open(
        config: Config,
        routes: &HashMap<String, RouteSettings>,
        targets: BTreeSet<Target>,
        interrupt: CancellationToken,
    ) -> Result<Self, Error> {
        let to_single_sink = |Target { route, sink }: &Target| RouteSettings {
            sinks: vec![sink.clone()],
            quarantine: None,
            fail_after: None,
            max_outstanding_messages: None,
            // These routes share a delivery key, so one sink's ack would make a duplicate of the next one's write.
            dedup_window: Duration::ZERO,
            ..routes[route].clone()
        };
        let mut config = config.into_offline(targets.iter().map(to_single_sink));
        for sink in config.sinks.values_mut() {
            // A chunk is queued at once, and the next waits for it.
            sink.limits.linger = Duration::ZERO;
        }
        Ok(Self { app: App::open(config).await?, targets: targets.into_iter().collect(), interrupt })
    }

    pub(super) async fn close(self) {
        self.app.close().await;
    }

    pub(super) async fn send_chunk(
        &self,
        chunk: Vec<Job>,
        journal: &mut Journal,
        report: &mut ReplayReport,
    ) -> Result<(), Error> {
        // Messages of one ordering key go one after another, and all else at once.
        let mut sequences = BTreeMap::<_, Vec<&Job>>::new();
        for (index, job) in chunk.iter().enumerate() {
            sequences.entry(job.entry.message.ordering_key.as_deref().ok_or(index)).or_default().push(job);
        }
        let results = join_all(sequences.into_values().map(|jobs| self.send_in_order(jobs, journal))).await;
        let mut done = Vec::new();
        let mut stopped_by = None;
        for (job, sink_results) in results.into_iter().flatten() {
            let is_stored = |result: &Result<Acked, Nack>| matches!(result, Ok(Acked::Stored));
            let nacks = sink_results.iter().filter_map(|result| result.as_ref().err());
            let Some(nack) = nacks.min_by_key(|nack| nack.reason == Reason::Unusable) else {
                done.push(JournalEntry { id: job.entry.id, sink: None });
                match sink_results.is_empty() || sink_results.iter().any(is_stored) {
                    true => report.replayed += 1,
                    false => report.filtered += 1,
                }
                continue;
            };
            let stored = job.sinks.iter().zip(&sink_results).filter(|(_, result)| is_stored(result));
            done.extend(stored.map(|(sink, _)| JournalEntry { id: job.entry.id, sink: Some(sink.clone()) }));
            if nack.reason == Reason::Unusable {
                report.count_remaining(format!("still unusable: {}", nack.explanation()));
            } else {
                stopped_by = Some(nack.explanation());
            }
        }
        journal.record(&done).await?;
        match stopped_by {
            None => Ok(()),
            Some(_) if self.interrupt.is_cancelled() => Err(Error::Interrupted),
            Some(reason) => Err(Error::Refused(reason)),
        }
    }

    async fn send_in_order<'j>(&self, jobs: Vec<&'j Job>, journal: &Journal) -> Vec<(&'j Job, SinkResults)> {
        let mut results = Vec::new();
        for job in jobs {
            let sink_results =
                join_all(job.sinks.iter().map(|sink| self.send(&job.entry, sink, journal))).await;
            let must_stop = sink_results
                .iter()
                .any(|result| result.as_ref().is_err_and(|nack| nack.reason != Reason::Unusable));
            results.push((job, sink_results));
            if must_stop {
                break;
            }
        }
        results
    }

    /// Gives `Stored` or `Filtered`. No other kind of ack lets a record leave the quarantine.
    async fn send(&self, entry: &Entry, sink: &str, journal: &Journal) -> Result<Acked, Nack> {
        let pipeline = self.app.pipeline();
        let snapshot = pipeline.snapshot();
        let index =
            self.targets.binary_search(&Target { route: entry.fault.route.clone(), sink: sink.into() });
        let route = index.map(|index| &snapshot.router.routes()[index]);
        let route =
            route.map_err(|_| Nack::new(Reason::Unusable, "it was quarantined while this replay ran"))?;
        let mut attempt_count = 1;
        loop {
            if self.interrupt.is_cancelled() {
                return Err(Nack::new(Reason::Shutdown, "it was interrupted"));
            }
            if journal.has_lost_lock() {
                return Err(Nack::new(
                    Reason::Shutdown,
                    "its lease on the quarantine was not renewed in time",
                ));
            }
            let mut timer = pin!(sleep(route.request_timeout()));
            let deliver = async {
                let mut delivery =
                    pipeline.acquire_permit(route, entry.message.clone(), timer.as_mut()).await?;
                delivery.key = entry.fault.delivery_key.parse().ok();
                pipeline.deliver(route, delivery, timer).await
            };
            match deliver.await.map(|ack| ack.kind()) {
                Err(nack)
                    if attempt_count < MAX_BUSY_ATTEMPTS
                        && (nack.reason.status() == 429 || nack.reason == Reason::Deadline) =>
                {
                    attempt_count += 1;
                    sleep(BUSY_RETRY_DELAY).await;
                }
                Ok(kind @ (Acked::Duplicate | Acked::Quarantined | Acked::Stale)) => {
                    return Err(Nack::new(
                        Reason::Unusable,
                        format!("the route skipped it as {}", kind.name()),
                    ));
                }
                result => return result,
            }
        }
    }
}
