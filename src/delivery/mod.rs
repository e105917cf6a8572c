//! Batching, deadlines, retry, splitting and the breaker: once, for all sinks.
//!
//! A [`SinkHandle`] refers to one sink's queue. Its worker takes batches from the queue, and a task for each batch
//! writes it and records each record's status.

mod breaker;
mod concurrency;
mod entry;
mod latency;
mod queue;
mod rejections;
#[cfg(test)]
mod tests;
pub(crate) mod tracker;
mod worker;
mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::delivery::tracker::Destination;
use crate::message::{Cause, Nack, Record};
use crate::sink::{Item, SinkSettings};
use crate::telemetry::{SinkInstruments, Telemetry, Tracer};
use entry::Entry;
pub(crate) use entry::WriteRequest;
use queue::Queue;
pub(crate) use queue::SinkStatus;

/// The handle to one opened sink. When the last one goes, the worker finishes its queue and ends.
pub(crate) struct SinkHandle {
    shared: Arc<Shared>,
    /// The sink as one of a route's sinks.
    pub(crate) destination: Destination,
    /// The sink as a quarantine, since it can be both.
    pub(crate) quarantine: Destination,
}

struct Shared {
    name: String,
    settings: SinkSettings,
    instruments: SinkInstruments,
    tracer: Option<Tracer>,
    queue: Mutex<Queue>,
    notify: Notify,
    duplicates: AtomicUsize,
}

impl Shared {
    fn count_duplicates(&self, count: usize) {
        if count > 0 {
            crate::telemetry::log_duplicates(
                &self.name,
                self.duplicates.fetch_add(count, Ordering::Relaxed) + count,
            );
        }
    }
}

impl SinkHandle {
    /// Starts the worker on the current runtime. The sink must be open.
    pub(crate) fn start(
        name: &str,
        settings: SinkSettings,
        tasks: &TaskTracker,
        telemetry: &Telemetry,
    ) -> Self {
        let queue = Mutex::new(Queue::new(name, settings.limits, settings.deadline));
        let instruments = telemetry.instruments.sink(name);
        let tracer = telemetry.tracer.clone();
        let shared = Arc::new(Shared {
            name: name.into(),
            settings,
            instruments,
            tracer,
            queue,
            notify: Notify::new(),
            duplicates: 0.into(),
        });
        tasks.spawn(worker::run(Arc::clone(&shared)));
        Self { shared, destination: Destination::new(), quarantine: Destination::new() }
    }

    pub(crate) fn settings(&self) -> &SinkSettings {
        &self.shared.settings
    }

    pub(crate) fn status(&self) -> SinkStatus {
        let mut status = self.shared.queue.lock().status(Instant::now());
        status.r#type.clone_from(&self.settings().kind);
        status.duplicates = self.shared.duplicates.load(Ordering::Relaxed);
        status
    }

    pub(crate) fn name(&self) -> &str {
        &self.shared.name
    }

    /// How long a record would wait in the queue, or a refusal if it could not be stored by `deadline`.
    pub(crate) fn admit(&self, now: Instant, deadline: Instant) -> Result<Duration, Nack> {
        self.shared.queue.lock().admit(now, deadline)
    }

    pub(crate) fn encode(&self, record: &Record<'_>) -> Result<Item, Cause> {
        self.settings().sink.encode(record)
    }

    /// Queues a record. The worker is woken when the returned notifier, if any, is dropped.
    pub(crate) fn enqueue(&self, request: WriteRequest, now: Instant) -> Option<NotifyOnDrop<'_>> {
        let entry = Entry::new(request, &self.settings().limits, self.settings().expects_rejections, now);
        let must_notify = self.shared.queue.lock().push(entry);
        must_notify.then(|| NotifyOnDrop(&self.shared.notify))
    }

    /// Writes what is queued without lingering, from now on.
    pub(crate) fn flush(&self) {
        self.update_queue(Queue::flush);
    }

    /// Nacks what is queued or being written, and ends the worker.
    pub(crate) fn abort(&self) {
        self.update_queue(Queue::abort);
    }

    fn update_queue(&self, change: fn(&mut Queue)) {
        change(&mut self.shared.queue.lock());
        self.shared.notify.notify_one();
    }
}

impl Drop for SinkHandle {
    fn drop(&mut self) {
        self.update_queue(Queue::retire);
    }
}

/// Wakes the worker when dropped. Its owner first yields to the event loop twice, so that the worker finds a batch:
/// waking it for each message costs 5 µs a message on one core. It is a guard because the request can be cancelled
/// while it yields, and the queue asks for no second notification while one is pending.
pub(crate) struct NotifyOnDrop<'a>(&'a Notify);

impl Drop for NotifyOnDrop<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}
