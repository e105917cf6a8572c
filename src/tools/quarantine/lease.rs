//! Keeps a second replay out of a quarantine that has no lock: a table behind a connection pooler, or a bucket.
//!
//! The lease is lines of the journal, `lease HOLDER EXPIRY`, so it needs no other table or permission. A replay
//! writes its line and then reads the journal. Of two that start together, at least one sees the other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Error;
use crate::message::unique_id;
use crate::net::backoff::jittered;
use crate::sink::QuarantineStore;

/// How long a replay that was killed keeps the next one waiting.
const LEASE_DURATION: Duration = Duration::from_secs(30);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// The holder stops this long before the expiry, for writes under way and for clocks that differ.
const SAFETY_MARGIN: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const RELEASED: &str = "released";

pub(super) struct Lease {
    holder: Arc<Holder>,
    renewal: AbortOnDropHandle<()>,
}

struct Holder {
    store: Arc<dyn QuarantineStore>,
    id: String,
    /// By the wall clock, which goes on while a machine is suspended.
    expiry: Mutex<Timestamp>,
}

impl Lease {
    /// Waits for the lease of a replay that has died, and fails if one is renewed. Gives the journal as it was
    /// after the lease was taken.
    pub(super) async fn acquire(
        store: &Arc<dyn QuarantineStore>,
        interrupt: &CancellationToken,
    ) -> Result<(Self, String), Error> {
        let mut first_seen = BTreeMap::<String, (Timestamp, Instant)>::new();
        loop {
            let mut is_held = false;
            for (id, expiry) in find_leases(&store.journal().await?) {
                if first_seen.is_empty() {
                    tracing::warn!(
                        event = "quarantine_lease_held",
                        "another replay holds the quarantine; waiting up to {} for its lease",
                        crate::settings::Span(LEASE_DURATION)
                    );
                }
                let (first_expiry, since) = *first_seen.entry(id).or_insert((expiry, Instant::now()));
                if expiry > first_expiry {
                    return Err(Error::Locked);
                }
                // Its writer's clock may have been ahead.
                is_held |= since.elapsed() < LEASE_DURATION;
            }
            if !is_held {
                let lease = Self::start(store).await?;
                let journal = store.journal().await?;
                let is_harmless = |(id, expiry): (&String, &Timestamp)| {
                    *id == lease.holder.id || first_seen.get(id).is_some_and(|(first, _)| first == expiry)
                };
                if find_leases(&journal).iter().all(is_harmless) {
                    return Ok((lease, journal));
                }
                lease.release().await?;
            }
            interrupt.run_until_cancelled(sleep(jittered(POLL_INTERVAL))).await.ok_or(Error::Interrupted)?;
        }
    }

    async fn start(store: &Arc<dyn QuarantineStore>) -> Result<Self, Error> {
        let expiry = Timestamp::now() + LEASE_DURATION;
        let holder = Arc::new(Holder { store: Arc::clone(store), id: unique_id(), expiry: expiry.into() });
        holder.write(&expiry.to_string()).await?;
        let renewal = AbortOnDropHandle::new(tokio::spawn(Arc::clone(&holder).renew()));
        Ok(Self { holder, renewal })
    }

    pub(super) fn is_valid(&self) -> bool {
        self.holder.is_valid()
    }

    pub(super) async fn release(self) -> Result<(), Error> {
        self.renewal.abort();
        self.holder.write(RELEASED).await
    }
}

impl Holder {
    fn is_valid(&self) -> bool {
        Timestamp::now() + SAFETY_MARGIN < *self.expiry.lock()
    }

    async fn write(&self, expiry: &str) -> Result<(), Error> {
        Ok(self.store.note(format!("lease {} {expiry}\n", self.id)).await?)
    }

    /// A lease that has lapsed stays so, since another replay may have started meanwhile.
    async fn renew(self: Arc<Self>) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            if !self.is_valid() {
                return;
            }
            let expiry = Timestamp::now() + LEASE_DURATION;
            if self.write(&expiry.to_string()).await.is_ok() && self.is_valid() {
                *self.expiry.lock() = expiry;
            }
        }
    }
}

/// The latest expiry of each lease that is neither released nor expired. The lines are in no order.
fn find_leases(journal: &str) -> BTreeMap<String, Timestamp> {
    let entries = || journal.lines().filter_map(|line| line.strip_prefix("lease ")?.split_once(' '));
    let now = Timestamp::now();
    let mut leases = BTreeMap::<String, Timestamp>::new();
    for (id, expiry) in entries() {
        if let Some(expiry) = expiry.parse().ok().filter(|expiry| *expiry > now) {
            let latest = leases.entry(id.into()).or_insert(expiry);
            *latest = expiry.max(*latest);
        }
    }
    for (id, _) in entries().filter(|(_, expiry)| *expiry == RELEASED) {
        leases.remove(id);
    }
    leases
}

#[cfg(test)]
mod tests {
    use futures_util::future::BoxFuture;
    use futures_util::stream::{self, BoxStream, StreamExt};

    use super::*;
    use crate::message::Cause;
    use crate::sink::Line;

    /// Each call takes a millisecond, so that two callers interleave.
    struct MemoryStore(Mutex<String>);

    impl QuarantineStore for MemoryStore {
        fn lines(&self, _: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>> {
            stream::empty().boxed()
        }

        fn journal(&self) -> BoxFuture<'_, Result<String, Cause>> {
            Box::pin(async {
                sleep(Duration::from_millis(1)).await;
                Ok(self.0.lock().clone())
            })
        }

        fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>> {
            Box::pin(async move {
                sleep(Duration::from_millis(1)).await;
                self.0.lock().push_str(&lines);
                Ok(())
            })
        }
    }

    fn create_store(journal: &str) -> Arc<dyn QuarantineStore> {
        Arc::new(MemoryStore(Mutex::new(journal.into())))
    }

    async fn acquire(store: &Arc<dyn QuarantineStore>) -> Result<Lease, Error> {
        Lease::acquire(store, &CancellationToken::new()).await.map(|(lease, _)| lease)
    }

    #[tokio::test(start_paused = true)]
    async fn of_two_replays_that_start_together_exactly_one_gets_the_lease() {
        let store = create_store("");
        let lease = match tokio::join!(acquire(&store), acquire(&store)) {
            (Ok(lease), Err(Error::Locked)) | (Err(Error::Locked), Ok(lease)) => lease,
            _ => panic!("not exactly one lease"),
        };
        lease.release().await.unwrap();
        let start = Instant::now();
        assert!(acquire(&store).await.unwrap().is_valid() && start.elapsed() < POLL_INTERVAL / 2);
    }

    #[tokio::test(start_paused = true)]
    async fn the_lease_of_a_killed_replay_is_taken_over_whatever_its_clock_said() {
        let start = Instant::now();
        acquire(&create_store("lease behind 2001-01-01T00:00:00Z\n")).await.unwrap();
        assert!(start.elapsed() < POLL_INTERVAL / 2);
        acquire(&create_store("lease ahead 2999-01-01T00:00:00Z\n")).await.unwrap();
        assert!((LEASE_DURATION..LEASE_DURATION + 2 * POLL_INTERVAL).contains(&start.elapsed()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_has_lapsed_is_not_renewed() {
        let lease = acquire(&create_store("")).await.unwrap();
        *lease.holder.expiry.lock() = Timestamp::now();
        sleep(2 * RENEWAL_INTERVAL).await;
        assert!(!lease.is_valid());
    }
}
