//! A [`Sink`] with its types hidden, so that one queue and one worker serve them all.

use std::any::Any;
use std::hash::BuildHasher;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Encoded, Limits, Probed, Sink, Written};
use crate::message::{Cause, Record};

/// Some sink's encoded record.
#[derive(Clone)]
pub(crate) struct Item {
    value: Arc<dyn Any + Send + Sync>,
    size: usize,
    kind: RecordKind,
}

/// Tells apart the records that a sink keeps in different tables: whole messages, quarantined messages, and the rows
/// of each typed table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RecordKind(u64);

impl RecordKind {
    fn of(record: &Record<'_>) -> Self {
        match record.row {
            Some(row) => Self(foldhash::quality::FixedState::default().hash_one(row.table.name())),
            None => Self(record.fault.is_some().into()),
        }
    }
}

impl Item {
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn kind(&self) -> RecordKind {
        self.kind
    }
}

pub(crate) trait AnySink: Send + Sync {
    fn limits(&self) -> Limits;
    fn open(&self) -> BoxFuture<'_, Result<(), Cause>>;
    fn encode(&self, record: &Record<'_>) -> Result<Item, Cause>;
    fn write(&self, batch: Vec<Item>) -> BoxFuture<'_, Written>;
    fn flush(&self) -> BoxFuture<'_, ()>;
    fn probe(&self) -> BoxFuture<'_, Probed>;
}

impl<S: Sink> AnySink for S {
    fn limits(&self) -> Limits {
        Sink::limits(self)
    }

    fn open(&self) -> BoxFuture<'_, Result<(), Cause>> {
        Box::pin(Sink::open(self))
    }

    fn flush(&self) -> BoxFuture<'_, ()> {
        Box::pin(Sink::flush(self))
    }

    fn probe(&self) -> BoxFuture<'_, Probed> {
        Box::pin(Sink::probe(self))
    }

    fn encode(&self, record: &Record<'_>) -> Result<Item, Cause> {
        let item = Sink::encode(self, record)?;
        Ok(Item { size: item.size(), kind: RecordKind::of(record), value: Arc::new(item) })
    }

    fn write(&self, batch: Vec<Item>) -> BoxFuture<'_, Written> {
        Box::pin(async {
            let own = |item: Item| item.value.downcast().expect("a sink is given only what it encoded");
            Sink::write(self, batch.into_iter().map(own).collect()).await
        })
    }
}
