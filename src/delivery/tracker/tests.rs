use futures_util::FutureExt;

use super::*;

fn key(id: u8) -> DeliveryKey {
    DeliveryKey::digest(&[&[id]])
}

fn begin_attempt(tracker: &DeliveryTracker, id: u8) -> DeliveryAttempt<'_> {
    match tracker.begin_attempt(key(id), Instant::now(), Instant::now()) {
        Arrival::Unacked(attempt) => attempt,
        Arrival::Duplicate(_) => panic!("taken for a duplicate"),
    }
}

fn store(attempt: &DeliveryAttempt<'_>, destination: Destination) {
    attempt.claim(destination).unwrap().settle(WriteStatus::Stored, &mut WakerBatch::default());
}

fn store_and_ack(tracker: &DeliveryTracker, id: u8, destination: Destination, window: Duration) {
    let attempt = begin_attempt(tracker, id);
    store(&attempt, destination);
    let Some(Settled::Stored(token)) = attempt.wait_until_settled(&[destination]).now_or_never() else {
        panic!()
    };
    assert_eq!(attempt.ack(token, Acked::Stored, window).kind(), Acked::Stored);
}

fn is_duplicate(tracker: &DeliveryTracker, id: u8) -> bool {
    matches!(tracker.begin_attempt(key(id), Instant::now(), Instant::now()), Arrival::Duplicate(_))
}

#[tokio::test]
async fn a_dropped_completion_and_a_write_never_made_are_nacks() {
    let tracker = DeliveryTracker::new(10);
    let sink = Destination::new();
    let attempt = begin_attempt(&tracker, 1);
    assert!(matches!(attempt.wait_until_settled(&[sink]).await, Settled::Failed(_)));
    drop(attempt.claim(sink));
    assert!(matches!(attempt.wait_until_settled(&[sink]).await, Settled::Failed(_)));
}

#[tokio::test]
async fn a_redelivery_shares_the_write_in_progress() {
    let tracker = DeliveryTracker::new(10);
    let sink = Destination::new();
    let completion = begin_attempt(&tracker, 1).claim(sink).unwrap();
    let again = begin_attempt(&tracker, 1);
    assert!(again.claim(sink).is_none());
    assert!(again.wait_until_settled(&[sink]).now_or_never().is_none());
    completion.settle(WriteStatus::Stored, &mut WakerBatch::default());
    assert!(matches!(again.wait_until_settled(&[sink]).await, Settled::Stored(_)));
}

#[tokio::test]
async fn a_queued_write_that_nobody_waits_for_is_withdrawn() {
    let tracker = DeliveryTracker::new(10);
    let sink = Destination::new();
    let mut completion = begin_attempt(&tracker, 1).claim(sink).unwrap();
    assert_eq!(completion.deadline_or_withdraw(), None);
    let again = begin_attempt(&tracker, 1);
    let _second = again.claim(sink).unwrap();
    drop(completion);
    assert!(
        again.wait_until_settled(&[sink]).now_or_never().is_none(),
        "the old completion must not settle the new write"
    );
}

#[tokio::test(start_paused = true)]
async fn what_was_stored_but_not_acked_is_remembered_for_fifteen_minutes_at_most() {
    let tracker = DeliveryTracker::new(10);
    let sink = Destination::new();
    store(&begin_attempt(&tracker, 1), sink);
    tokio::time::advance(Duration::from_secs(14 * 60)).await;
    assert!(!begin_attempt(&tracker, 1).needs_write(sink));
    assert!(begin_attempt(&tracker, 1).needs_write(Destination::new()));
    tokio::time::advance(Duration::from_secs(61)).await;
    assert!(begin_attempt(&tracker, 1).needs_write(sink));
}

#[tokio::test(start_paused = true)]
async fn an_ack_is_remembered_only_within_a_window() {
    let tracker = DeliveryTracker::new(10);
    let sink = Destination::new();
    store_and_ack(&tracker, 1, sink, Duration::ZERO);
    assert!(tracker.tracker_state.lock().entries.is_empty());
    store_and_ack(&tracker, 1, sink, Duration::from_secs(60));
    assert!(is_duplicate(&tracker, 1));
    tokio::time::advance(Duration::from_secs(60)).await;
    assert!(!is_duplicate(&tracker, 1));
}

#[tokio::test(start_paused = true)]
async fn past_its_limit_the_tracker_evicts_the_oldest() {
    let tracker = DeliveryTracker::new(3);
    let sink = Destination::new();
    for id in 0..10 {
        store_and_ack(&tracker, id, sink, Duration::from_secs(60));
        tokio::time::advance(Duration::from_secs(1)).await;
    }
    assert_eq!((0..10).filter(|&id| is_duplicate(&tracker, id)).collect::<Vec<_>>(), [7, 8, 9]);
}
