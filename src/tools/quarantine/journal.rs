//! Which quarantined records have been replayed. It is written only after the sinks have confirmed them, so an
//! interrupted replay can repeat a record but never skip one.
//!
//! A line is a record's id alone when all of its sinks have it, or its id and the name of one sink that does.
//! Other lines are those of the [`Lease`].

use std::collections::HashSet;

use tokio_util::sync::CancellationToken;

use super::lease::Lease;
use super::{Error, Store};
use crate::message::DeliveryKey;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct JournalEntry {
    pub(super) id: DeliveryKey,
    /// The sink that has the record, or `None` for all of them.
    pub(super) sink: Option<String>,
}

impl JournalEntry {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.splitn(2, ' ');
        Some(Self { id: words.next()?.parse().ok()?, sink: words.next().map(Into::into) })
    }

    fn to_line(&self) -> String {
        match &self.sink {
            Some(sink) => format!("{} {sink}\n", self.id),
            None => format!("{}\n", self.id),
        }
    }
}

pub(crate) struct Journal {
    store: Store,
    replayed: HashSet<JournalEntry>,
    lease: Option<Lease>,
}

impl Journal {
    pub(crate) async fn read(store: &Store) -> Result<Self, Error> {
        let mut journal = Self { store: store.clone(), replayed: HashSet::new(), lease: None };
        journal.load(&store.backend.journal().await?);
        Ok(journal)
    }

    /// Keeps a second replay out, and catches up with one that has just ended.
    pub(super) async fn lock(&mut self, interrupt: &CancellationToken) -> Result<(), Error> {
        let backend = &self.store.backend;
        let text = if backend.locks_journal() {
            backend.note(String::new()).await?;
            backend.journal().await?
        } else {
            let (lease, text) = Lease::acquire(backend, interrupt).await?;
            self.lease = Some(lease);
            text
        };
        self.load(&text);
        Ok(())
    }

    /// Whether another replay may have started since [`Self::lock`].
    pub(super) fn has_lost_lock(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| !lease.is_valid())
    }

    pub(super) async fn unlock(self) -> Result<(), Error> {
        match self.lease {
            Some(lease) => lease.release().await,
            None => Ok(()),
        }
    }

    fn load(&mut self, text: &str) {
        // A line that was cut short before its sink's name would read as "all sinks".
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(str::trim);
        self.replayed = lines.filter_map(JournalEntry::parse).collect();
    }

    pub(crate) fn is_done(&self, id: DeliveryKey) -> bool {
        self.replayed.contains(&JournalEntry { id, sink: None })
    }

    pub(super) fn is_in_sink(&self, id: DeliveryKey, sink: &str) -> bool {
        self.replayed.contains(&JournalEntry { id, sink: Some(sink.into()) })
    }

    pub(super) async fn record(&mut self, replayed: &[JournalEntry]) -> Result<(), Error> {
        if !replayed.is_empty() {
            self.store.backend.note(replayed.iter().map(JournalEntry::to_line).collect()).await?;
        }
        self.replayed.extend(replayed.iter().cloned());
        Ok(())
    }
}
