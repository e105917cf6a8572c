//! Wakes the requests that waited for a batch.
//!
//! Woken one by one from a sink's thread, a server thread would run after each wake, and answer each HTTP/2 stream
//! with a socket write of its own. So each server thread has a dispatcher, which receives all of its wakers and calls
//! them on that thread.

use std::cell::OnceCell;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

thread_local! {
    static DISPATCHER: OnceCell<Arc<WakerDispatcher>> = const { OnceCell::new() };
}

#[derive(Debug, Default)]
struct WakerDispatcher {
    pending: Mutex<Vec<Waker>>,
    notify: Notify,
}

/// Runs this thread's dispatcher. It never returns, and must be polled as long as the thread's requests are.
pub(crate) async fn run_waker_dispatcher() {
    let dispatcher = DISPATCHER.with(|slot| Arc::clone(slot.get_or_init(Arc::default)));
    let mut pending = Vec::new();
    loop {
        dispatcher.notify.notified().await;
        std::mem::swap(&mut pending, &mut dispatcher.pending.lock());
        pending.drain(..).for_each(Waker::wake);
    }
}

/// A request that waits for a write's status.
#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) waker: Waker,
    dispatcher: Option<Arc<WakerDispatcher>>,
}

impl Waiter {
    pub(super) fn on_current_thread(waker: &Waker) -> Self {
        Self { waker: waker.clone(), dispatcher: DISPATCHER.with(|slot| slot.get().cloned()) }
    }
}

/// Requests to wake once a whole batch is settled and no lock is held. If a panic drops this, they read their
/// statuses at their deadlines.
#[derive(Default)]
#[must_use]
pub(crate) struct WakerBatch(pub(super) Vec<Waiter>);

impl WakerBatch {
    pub(crate) fn with_capacity(requests: usize) -> Self {
        Self(Vec::with_capacity(requests))
    }

    pub(crate) fn wake_all(self) {
        let mut to_notify = SmallVec::<_, 4>::new();
        for Waiter { waker, dispatcher } in self.0 {
            let Some(dispatcher) = dispatcher else {
                waker.wake();
                continue;
            };
            let mut pending = dispatcher.pending.lock();
            // Only the first pending waker needs a notification.
            if pending.is_empty() {
                to_notify.push(Arc::clone(&dispatcher));
            }
            pending.push(waker);
        }
        to_notify.iter().for_each(|dispatcher| dispatcher.notify.notify_one());
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::task::{Context, Wake};

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_batch_wakes_a_thread_once_and_then_each_of_its_requests() {
        let thread = Arc::<Wakes>::default();
        let requests = Arc::<Wakes>::default();
        let own_waker = Waker::from(Arc::clone(&thread));
        let waker = Waker::from(Arc::clone(&requests));
        let counts = || [&thread, &requests].map(|wakes| wakes.0.load(Ordering::Relaxed));
        let mut dispatcher = pin!(run_waker_dispatcher());
        let mut context = Context::from_waker(&own_waker);
        assert!(dispatcher.as_mut().poll(&mut context).is_pending());
        for round in 1..=2 {
            let batches =
                [(); 2].map(|()| WakerBatch((0..50).map(|_| Waiter::on_current_thread(&waker)).collect()));
            std::thread::spawn(|| batches.map(WakerBatch::wake_all)).join().unwrap();
            assert_eq!(counts(), [round, 100 * (round - 1)]);
            assert!(dispatcher.as_mut().poll(&mut context).is_pending());
            assert_eq!(counts(), [round, 100 * round]);
        }
    }
}
