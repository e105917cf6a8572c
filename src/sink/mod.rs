//! Where records go. Implement [`Sink`] and add it to a [`Registry`] to have a `type` of your own.
//!
//! A sink encodes one record and writes one batch. Batching, deadlines, retries, splitting, the breaker and
//! quarantine are done for it.

mod erased;
mod outcome;
pub(crate) mod quarantine_store;
mod registry;
mod settings;
mod setup;
pub mod shape;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

pub use crate::message::Cause;
use crate::message::Record;
pub(crate) use erased::{AnySink, Item, RecordKind};
pub use outcome::{Outcome, Probed, Written};
pub(crate) use quarantine_store::{Line, QuarantineStore};
pub use registry::Registry;
pub(crate) use registry::lacks_feature;
pub(crate) use settings::SinkSettings;
pub(crate) use setup::Capped;
pub use setup::{Invalid, Setup, Uses};

pub use crate::telemetry::trace_headers;

/// A destination for records.
pub trait Sink: Sized + Send + Sync + 'static {
    /// The keys of its `[sinks.NAME]` table, apart from those that every sink has. Mark it
    /// `#[serde(deny_unknown_fields)]`, so that a misspelt key is an error.
    type Config: DeserializeOwned;
    /// One record, ready to write.
    type Item: Encoded;

    /// Checks the configuration. `pushweir check` calls this too, so it must not touch the destination.
    fn new(config: Self::Config, setup: &mut Setup<'_>) -> Result<Self, Invalid>;

    /// The limits that apply where the configuration sets none.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// Runs once before the first write. An error stops the start, so fail only for what waiting cannot fix:
    /// a destination that is down is for `write` to report.
    fn open(&self) -> impl Future<Output = Result<(), Cause>> + Send {
        async { Ok(()) }
    }

    /// Makes one record ready, with no I/O. An error rejects the record for good.
    fn encode(&self, record: &Record<'_>) -> Result<Self::Item, Cause>;

    /// Writes a batch of at least one record, and answers [`Outcome::Stored`] only for what is durable.
    /// The future is dropped at the sink's `timeout`.
    fn write(&self, batch: Vec<Arc<Self::Item>>) -> impl Future<Output = Written> + Send;

    /// Runs at a shutdown, which waits 200 ms for it, and after a reload that changes the sink. No ack may depend on
    /// it. Close nothing here: if only its limits have changed, writes go on.
    fn flush(&self) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Tries the destination without writing to it, for `pushweir doctor`. The sink has not been opened.
    fn probe(&self) -> impl Future<Output = Probed> + Send {
        async { Probed::Untried }
    }
}

/// A record as a sink will write it.
pub trait Encoded: Send + Sync + 'static {
    /// The bytes that it counts for, in a batch and in the memory budget.
    fn size(&self) -> usize;
}

impl Encoded for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }
}

impl Encoded for String {
    fn size(&self) -> usize {
        self.len()
    }
}

/// How a sink is driven. Start from [`Limits::default`], and set the fields that differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most records in a batch.
    pub max_messages: usize,
    /// The most encoded bytes in a batch. A larger record is written alone.
    pub max_bytes: usize,
    /// How long a batch that is not full waits for more.
    pub linger: Duration,
    /// The most writes at once.
    pub concurrency: usize,
    /// How long one write may take. Unless configured, it is raised to the longest ack deadline.
    pub timeout: Duration,
    /// How often a failed write is tried again, if the deadline allows.
    pub retries: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_messages: 1000,
            max_bytes: 4 << 20,
            linger: Duration::ZERO,
            concurrency: 4,
            timeout: Duration::from_secs(30),
            retries: 8,
        }
    }
}
