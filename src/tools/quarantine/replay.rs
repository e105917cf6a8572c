//! Runs quarantined messages through their routes again, to the sinks that lack them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::pin;

use futures_util::StreamExt;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::sender::{Job, Sender, Target};
use super::{Entry, Error, Journal, Selection, Store};
use crate::config::Config;
use crate::pipeline::RouteSettings;
use crate::transform::table::seal::{Keyring, SealError};

/// The journal is synced after each chunk, so at most this much is repeated after a crash.
const MAX_CHUNK_MESSAGES: usize = 500;
const MAX_CHUNK_BYTES: usize = 8 << 20;

pub(crate) struct Replay<'a> {
    pub(crate) selection: &'a Selection,
    /// Send to all of the route's sinks, whichever the record says lack it.
    pub(crate) all_sinks: bool,
    /// Ends the replay once the outstanding writes are answered.
    pub(crate) interrupt: CancellationToken,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct ReplayReport {
    /// What at least one sink stored.
    pub(crate) replayed: u64,
    /// What the route's `filter`, or every sink's `when`, now drops. It leaves the quarantine too.
    pub(crate) filtered: u64,
    /// What stays in the quarantine, by the reason.
    pub(crate) left: BTreeMap<String, u64>,
    pub(crate) interrupted: bool,
}

impl ReplayReport {
    pub(super) fn count_remaining(&mut self, reason: String) {
        *self.left.entry(reason).or_default() += 1;
    }
}

/// Why a record stays in the quarantine without being sent.
#[derive(Debug, thiserror::Error)]
enum Unreplayable {
    #[error(transparent)]
    Decryption(#[from] SealError),
    #[error("the configuration has no route {route:?}")]
    NoRoute { route: String },
    #[error("route {route:?} no longer has sink {sink:?}; --all-sinks sends to those that it has")]
    NoSink { route: String, sink: String },
}

/// What a record's job is worked out from.
struct Routing {
    routes: HashMap<String, RouteSettings>,
    keyring: Keyring,
}

impl Replay<'_> {
    pub(crate) async fn run(
        &self,
        mut config: Config,
        stores: &[Store],
        report: &mut ReplayReport,
    ) -> Result<(), Error> {
        let routes = std::mem::take(&mut config.routes).into_iter().map(|route| (route.name.clone(), route));
        let routing = Routing { routes: routes.collect(), keyring: std::mem::take(&mut config.keyring) };
        let mut targets = BTreeSet::new();
        let mut scanned = Vec::new();
        for store in stores {
            let journal = Journal::read(store).await?;
            let mut entries = store.entries(self.selection);
            let mut has_work = false;
            while let Some(entry) = entries.next().await {
                match entry.map(|entry| self.create_job(entry, &routing, &journal)) {
                    Ok(None) => continue,
                    Ok(Some(Ok(job))) => {
                        targets.extend(
                            job.sinks
                                .into_iter()
                                .map(|sink| Target { route: job.entry.fault.route.clone(), sink }),
                        );
                    }
                    Ok(Some(Err(_))) | Err(Error::Unreadable { .. }) => {}
                    Err(error) => return Err(error),
                }
                has_work = true;
            }
            scanned.extend(has_work.then_some((store, journal)));
        }
        let sender = Sender::open(config, &routing.routes, targets, self.interrupt.clone()).await?;
        for (store, mut journal) in scanned {
            journal.lock(&self.interrupt).await?;
            let result = self.replay_store(store, &routing, &sender, &mut journal, report).await;
            // After a failure too, so that the next replay need not wait.
            result.and(journal.unlock().await)?;
        }
        sender.close().await;
        Ok(())
    }

    async fn replay_store(
        &self,
        store: &Store,
        routing: &Routing,
        sender: &Sender,
        journal: &mut Journal,
        report: &mut ReplayReport,
    ) -> Result<(), Error> {
        let mut entries = pin!(store.entries(self.selection).peekable());
        while entries.as_mut().peek().await.is_some() {
            if self.interrupt.is_cancelled() {
                return Err(Error::Interrupted);
            }
            let mut chunk = Vec::new();
            let mut chunk_bytes = 0;
            while chunk.len() < MAX_CHUNK_MESSAGES
                && chunk_bytes < MAX_CHUNK_BYTES
                && let Some(entry) = entries.next().await
            {
                match entry.map(|entry| self.create_job(entry, routing, journal)) {
                    Ok(None) => {}
                    Ok(Some(Ok(job))) => {
                        chunk_bytes += job.entry.line.len();
                        chunk.push(job);
                    }
                    Ok(Some(Err(error))) => report.count_remaining(error.to_string()),
                    Err(error @ Error::Unreadable { .. }) => report.count_remaining(error.to_string()),
                    Err(error) => return Err(error),
                }
            }
            sender.send_chunk(chunk, journal, report).await?;
        }
        Ok(())
    }

    /// `None` if the record is not selected, or is already replayed.
    fn create_job(
        &self,
        mut entry: Entry,
        routing: &Routing,
        journal: &Journal,
    ) -> Option<Result<Job, Unreplayable>> {
        if !self.selection.matches(&entry) || journal.is_done(entry.id) {
            return None;
        }
        if let Err(error) = entry.decrypt(&routing.keyring) {
            return Some(Err(error.into()));
        }
        let fault = &entry.fault;
        let Some(route) = routing.routes.get(&fault.route) else {
            return Some(Err(Unreplayable::NoRoute { route: fault.route.clone() }));
        };
        let missing_sinks =
            if self.all_sinks || fault.sinks.is_empty() { &route.sinks } else { &fault.sinks };
        if let Some(removed) = missing_sinks.iter().find(|sink| !route.sinks.contains(sink)) {
            return Some(Err(Unreplayable::NoSink { route: fault.route.clone(), sink: removed.clone() }));
        }
        let sinks =
            missing_sinks.iter().filter(|sink| !journal.is_in_sink(entry.id, sink)).cloned().collect();
        Some(Ok(Job { entry, sinks }))
    }
}
