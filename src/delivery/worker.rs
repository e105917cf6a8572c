//! The task that owns a sink's writes.

use std::pin::pin;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::entry::FinishedEntries;
use super::queue::Step;
use super::{Shared, write};

pub(super) async fn run(shared: Arc<Shared>) {
    let mut writes = JoinSet::new();
    let mut timer = pin!(sleep_until(Instant::now()));
    loop {
        let now = Instant::now();
        let mut finished = FinishedEntries::default();
        let step = shared.queue.lock().advance(now, &mut finished);
        finished.complete_all();
        let Step::Continue { start, wake_at } = step else { break };
        for batch in start {
            writes.spawn(write::run(Arc::clone(&shared), batch, now));
        }
        if let Some(wake_at) = wake_at.filter(|&wake_at| wake_at != timer.deadline()) {
            timer.as_mut().reset(wake_at);
        }
        tokio::select! {
            biased;
            Some(_) = writes.join_next() => {}
            () = shared.notify.notified() => {}
            () = &mut timer, if wake_at.is_some() => {}
        }
    }
    // Aborts the writes in progress, whose completions nack their messages.
    writes.shutdown().await;
    shared.settings.sink.flush().await;
}
