//! Delivery through the whole pipeline, on a paused clock, to a sink that follows a script.

use std::cell::RefCell;
use std::collections::BTreeSet;

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::sleep;

use super::*;
use crate::app::App;
use crate::config::Config;
use crate::message::{Acked, Message};
use crate::settings::{Environment, Source};
use crate::sink::{Invalid, Outcome, Registry, Setup, Sink, Written};

/// Given the ids of a batch, how long its write takes and how it ends.
type Script = Box<dyn FnMut(&[u32]) -> (u64, Written)>;

#[derive(Default)]
struct SinkLog {
    script: Option<Script>,

    writes: Vec<RecordedWrite>,
    stored: Vec<u32>,
    quarantined: Vec<u32>,
    running: usize,
    /// For each write, how many ran once it had begun.
    concurrency_samples: Vec<usize>,
}

struct RecordedWrite {
    began: Instant,
    ids: Vec<u32>,
}

thread_local! {
    static SINK_LOG: RefCell<SinkLog> = RefCell::default();
}

struct Scripted {
    is_quarantine: bool,
}

impl Sink for Scripted {
    type Config = toml::Table;
    type Item = String;

    fn new(_: toml::Table, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        Ok(Self { is_quarantine: setup.name() == "bad" })
    }

    fn encode(&self, record: &Record<'_>) -> Result<String, Cause> {
        Ok(format!("{:0>10}", record.message.id))
    }

    async fn write(&self, batch: Vec<Arc<String>>) -> Written {
        let ids: Vec<u32> = batch.iter().map(|id| id.parse().unwrap()).collect();
        if self.is_quarantine {
            SINK_LOG.with_borrow_mut(|log| log.quarantined.extend(ids));
            return Outcome::Stored.into();
        }
        let (millis, written) = SINK_LOG.with_borrow_mut(|log| {
            log.writes.push(RecordedWrite { began: Instant::now(), ids: ids.clone() });
            let step = log.script.as_mut().unwrap()(&ids);
            log.running += 1;
            log.concurrency_samples.push(log.running);
            step
        });
        sleep(Duration::from_millis(millis)).await;
        let is_stored = |index: usize| match &written {
            Written::Stored { .. } => true,
            Written::All(outcome) => *outcome == Outcome::Stored,
            Written::Each(outcomes) | Written::InGroups(outcomes) => {
                outcomes.get(index) == Some(&Outcome::Stored)
            }
            Written::Culprits(_) => false,
        };
        SINK_LOG.with_borrow_mut(|log| {
            log.running -= 1;
            log.stored
                .extend(ids.iter().enumerate().filter(|(index, _)| is_stored(*index)).map(|(_, id)| id));
        });
        written
    }
}

async fn app(limits: &str, script: impl FnMut(&[u32]) -> (u64, Written) + 'static) -> App {
    SINK_LOG.set(SinkLog { script: Some(Box::new(script)), ..SinkLog::default() });
    let text = format!(
        "auth.mode = 'none'\nserver.max_requests = 5000\n[[routes]]\nname = 'r'\nsinks = ['s']\nquarantine = 'bad'\n\
         [sinks.bad]\ntype = 'scripted'\n[sinks.s]\ntype = 'scripted'\n{limits}"
    );
    let registry = Registry::builtin().with::<Scripted>("scripted");
    App::open(Config::load(&[Source::text("test", text)], &Environment::default(), &registry).unwrap())
        .await
        .unwrap()
}

/// The kind of ack, or the status of the nack.
async fn send(app: &App, id: u32) -> Result<Acked, u16> {
    let answer = app.submit("r", Message::new(Some(id.to_string()), "")).await;
    answer.map(|ack| ack.kind()).map_err(|nack| nack.reason.status())
}

async fn send_all(app: &App, ids: std::ops::Range<u32>) -> Vec<Result<Acked, u16>> {
    join_all(ids.map(|id| send(app, id))).await
}

fn batch_sizes() -> Vec<usize> {
    SINK_LOG.with_borrow(|log| log.writes.iter().map(|write| write.ids.len()).collect())
}

fn failing(outcome: fn(Cause) -> Outcome) -> Written {
    outcome(Cause::new("scripted")).into()
}

fn stored() -> Written {
    Outcome::Stored.into()
}

#[tokio::test(start_paused = true)]
async fn a_lone_message_waits_for_no_timer_and_many_share_batches_within_both_limits() {
    for (limit, sizes) in [("max_messages = 4", [1, 4, 4, 2]), ("max_bytes = 49", [1, 4, 4, 2])] {
        let app = app(&format!("concurrency = 1\nbatch.{limit}"), |_| (0, stored())).await;
        let began = Instant::now();
        assert_eq!((send(&app, 0).await, began.elapsed()), (Ok(Acked::Stored), Duration::ZERO));
        assert_eq!(send_all(&app, 1..11).await, [Ok(Acked::Stored); 10]);
        assert_eq!(batch_sizes(), sizes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_takes_the_requests_that_were_read_while_its_first_was_handled() {
    let app = app("", |_| (0, stored())).await;
    // So that the worker has started, and is asleep.
    tokio::task::yield_now().await;
    let read_later = async {
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        send_all(&app, 1..5).await
    };
    let (first, rest) = tokio::join!(send(&app, 0), read_later);
    assert_eq!((first, rest, batch_sizes()), (Ok(Acked::Stored), vec![Ok(Acked::Stored); 4], vec![5]));
}

#[tokio::test(start_paused = true)]
async fn a_lingering_batch_goes_when_it_is_full_or_its_time_is_up() {
    let app = app("batch = { linger = '2s', max_messages = 3 }", |_| (0, stored())).await;
    let began = Instant::now();
    send_all(&app, 0..4).await;
    let starts = SINK_LOG.with_borrow(|log| {
        log.writes.iter().map(|write| (write.began - began).as_secs()).collect::<Vec<_>>()
    });
    assert_eq!((batch_sizes(), starts), (vec![3, 1], vec![0, 2]));
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_with_jitter_and_end_inside_the_deadline() {
    let app = app("retries = 1000", |_| (0, failing(Outcome::Retry))).await;
    let began = Instant::now();
    assert_eq!(send(&app, 1).await, Err(503));
    assert!((7..=9).contains(&began.elapsed().as_secs()));
    let gaps = SINK_LOG.with_borrow(|log| {
        log.writes.windows(2).map(|pair| (pair[1].began - pair[0].began).as_millis()).collect::<Vec<_>>()
    });
    let fulls = (0..).map(|failures| (50 << failures).min(2000));
    assert!(
        gaps.iter().zip(fulls.clone()).all(|(gap, full)| (full / 2..=full + 1).contains(gap)),
        "{gaps:?}"
    );
    assert!(gaps.iter().zip(fulls).any(|(gap, full)| *gap < full));
}

#[tokio::test(start_paused = true)]
async fn retry_after_holds_back_every_write() {
    let mut answers =
        [Outcome::Retry(Cause::new("busy").overload().with_retry_after(Some(Duration::from_secs(2)))).into()]
            .into_iter();
    let app = app("", move |_| (0, answers.next().unwrap_or_else(stored))).await;
    let began = Instant::now();
    let later = async {
        sleep(Duration::from_secs(1)).await;
        send(&app, 2).await
    };
    assert_eq!(tokio::join!(send(&app, 1), later), (Ok(Acked::Stored), Ok(Acked::Stored)));
    SINK_LOG
        .with_borrow(|log| assert!(log.writes[1..].iter().all(|write| (write.began - began).as_secs() == 2)));
}

#[tokio::test(start_paused = true)]
async fn splitting_finds_the_rejected_records_and_stores_the_rest_once() {
    let app = app("", |ids| {
        (1, if ids.iter().any(|id| id % 100 == 7) { failing(Outcome::Rejected) } else { stored() })
    })
    .await;
    assert!(send_all(&app, 0..1000).await.iter().all(Result::is_ok));
    SINK_LOG.with_borrow_mut(|log| {
        log.quarantined.sort_unstable();
        assert_eq!(log.quarantined, (7..1000).step_by(100).collect::<Vec<_>>());
        assert_eq!((log.stored.len(), BTreeSet::from_iter(&log.stored).len()), (990, 990));
    });
}

#[tokio::test(start_paused = true)]
async fn records_that_were_refused_with_a_bad_one_are_stored_once_and_it_alone_is_quarantined() {
    fn to_outcome(is_bad: bool) -> Outcome {
        if is_bad { Outcome::Rejected(Cause::new("no")) } else { Outcome::Stored }
    }
    let scripts: [FixedScript; 2] = [
        |ids| match ids.iter().position(|id| id % 20 == 7) {
            Some(first) => (1, Written::Culprits(vec![(first, Cause::new("no"))])),
            None => (1, stored()),
        },
        |ids| {
            let group_is_bad = |own: &u32| ids.iter().any(|id| id % 20 == 7 && id % 3 == own % 3);
            (1, Written::InGroups(ids.iter().map(|own| to_outcome(group_is_bad(own))).collect()))
        },
    ];
    for script in scripts {
        let app = app("retries = 0", script).await;
        assert!(send_all(&app, 0..40).await.iter().all(Result::is_ok));
        let stored = SINK_LOG.with_borrow(|log| log.stored.len());
        let mut quarantined = SINK_LOG.with_borrow(|log| log.quarantined.clone());
        quarantined.sort_unstable();
        assert_eq!((stored, quarantined), (38, vec![7, 27]));
    }
}

type FixedScript = fn(&[u32]) -> (u64, Written);

#[tokio::test(start_paused = true)]
async fn a_sink_that_rejects_all_of_a_large_batch_is_blocked_and_quarantines_nothing() {
    let scripts: [FixedScript; 2] = [
        |_| (1, failing(Outcome::Rejected)),
        |ids| (1, Written::Each(vec![Outcome::Rejected(Cause::new("no")); ids.len()])),
    ];
    for (script, count) in scripts.into_iter().flat_map(|script| [(script, 16), (script, 1000)]) {
        let app = app("", script).await;
        assert!(send_all(&app, 0..count).await.iter().all(|answer| *answer == Err(503)));
        SINK_LOG.with_borrow(|log| assert!(log.quarantined.is_empty() && log.writes.len() <= 128));
    }
}

fn sink_health(app: &App) -> serde_json::Value {
    serde_json::json!(app.pipeline().snapshot().sinks["s"].status())["health"].clone()
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_rejects_every_small_batch_is_blocked_until_it_stores_a_record() {
    const ACCEPTED: u32 = 10_000;
    for batch_size in [1, 3] {
        let app =
            app("", |ids| (1, if ids[0] >= ACCEPTED { stored() } else { failing(Outcome::Rejected) })).await;
        send_all(&app, ACCEPTED..ACCEPTED + 50).await;
        let mut answers = Vec::new();
        for round in 0..200 {
            answers.extend(send_all(&app, round * batch_size..(round + 1) * batch_size).await);
            // Time alone does not end the block.
            sleep(Duration::from_secs(10)).await;
        }
        assert_eq!(answers[..15], [Ok(Acked::Quarantined); 15]);
        assert!(answers[15..].iter().all(|answer| *answer == Err(503)), "{answers:?}");
        assert_eq!(sink_health(&app), "blocked");

        assert_eq!(send(&app, 2 * ACCEPTED).await, Ok(Acked::Stored));
        assert_eq!(sink_health(&app), "healthy");
        assert_eq!(send(&app, 20).await, Ok(Acked::Quarantined));
    }
}

#[tokio::test(start_paused = true)]
async fn duplicates_and_dropped_records_do_not_hide_that_a_sink_rejects_every_new_record() {
    for skipped in [Written::Stored { duplicates: 1 }, Written::Each(vec![Outcome::Skipped])] {
        let app = app("", move |ids| {
            (1, if ids[0] % 5 == 0 { skipped.clone() } else { failing(Outcome::Rejected) })
        })
        .await;
        for id in 0..100 {
            assert_eq!(send(&app, id).await == Ok(Acked::Stored), id % 5 == 0);
        }
        SINK_LOG.with_borrow(|log| assert_eq!(log.quarantined.len(), 15));
    }
}

#[tokio::test(start_paused = true)]
async fn redeliveries_of_one_rejected_message_do_not_block_the_sink() {
    let app = app("", |_| (1, failing(Outcome::Rejected))).await;
    for _ in 0..100 {
        assert_eq!(send(&app, 1).await, Ok(Acked::Quarantined));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sink_that_stores_one_record_in_fifty_is_not_blocked() {
    let app = app("", |ids| {
        (1, if ids.iter().all(|id| id % 50 == 10) { stored() } else { failing(Outcome::Rejected) })
    })
    .await;
    for id in 0..2000 {
        assert_eq!(send(&app, id).await, Ok(if id % 50 == 10 { Acked::Stored } else { Acked::Quarantined }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_only_bad_records_is_quarantined_while_other_batches_are_stored() {
    let app = app("", |ids| (5, if ids[0] < 100 { failing(Outcome::Rejected) } else { stored() })).await;
    let good = async {
        sleep(Duration::from_millis(200)).await;
        send(&app, 100).await
    };
    let (bad, good) = tokio::join!(send_all(&app, 0..30), good);
    assert_eq!((bad, good), (vec![Ok(Acked::Quarantined); 30], Ok(Acked::Stored)));
}

#[tokio::test(start_paused = true)]
async fn a_batch_with_many_bad_records_is_not_taken_for_a_blocked_sink() {
    let app = app("", |ids| {
        (1, if ids.iter().any(|id| id % 4 == 0) { failing(Outcome::Rejected) } else { stored() })
    })
    .await;
    assert!(send_all(&app, 0..500).await.iter().all(Result::is_ok));
    SINK_LOG.with_borrow(|log| assert_eq!((log.stored.len(), log.quarantined.len()), (375, 125)));
}

#[tokio::test(start_paused = true)]
async fn writes_that_hang_do_not_make_a_quick_sink_look_slow() {
    let app = app("batch.max_messages = 1\ntimeout = '1h'", |ids| {
        (if ids[0] < 2 { 600_000 } else { 50 }, stored())
    })
    .await;
    send_all(&app, 0..4).await;
    for round in 1..100 {
        assert_eq!(send_all(&app, round * 16..round * 16 + 16).await, [Ok(Acked::Stored); 16]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_open_sink_whose_writes_hang_is_still_tried_each_second() {
    let script = |ids: &[u32]| match ids[0] {
        0..10 => (1, failing(Outcome::Retry)),
        10..12 => (600_000, stored()),
        _ => (1, stored()),
    };
    let app = app("batch.max_messages = 1", script).await;
    send_all(&app, 0..10).await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!((send_all(&app, 10..12).await, send(&app, 12).await), (vec![Err(503); 2], Ok(Acked::Stored)));
}

#[tokio::test(start_paused = true)]
async fn one_messages_retry_after_holds_back_no_other() {
    let later =
        || Outcome::Retry(Cause::new("not this one").with_retry_after(Some(Duration::from_secs(60)))).into();
    let app = app("", move |ids| (1, if ids[0] == 0 { later() } else { stored() })).await;
    assert_eq!(
        (send(&app, 0).await, send(&app, 1).await, batch_sizes().len()),
        (Err(503), Ok(Acked::Stored), 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_panic_silence_or_a_short_list_of_outcomes_is_a_nack() {
    let scripts: [FixedScript; 5] = [
        |_| panic!("scripted"),
        |_| (0, Written::Culprits(Vec::new())),
        |_| (0, Written::Culprits(vec![(99, Cause::new("no"))])),
        |_| (3_600_000, stored()),
        |_| (0, Written::Each(vec![Outcome::Stored])),
    ];
    for script in scripts {
        let app = app("retries = 0\ntimeout = '1s'", script).await;
        assert_eq!(send_all(&app, 0..2).await, [Err(503); 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn one_message_that_always_fails_costs_no_other_its_ack() {
    let app =
        app("concurrency = 1", |ids| (5, if ids.contains(&13) { failing(Outcome::Retry) } else { stored() }))
            .await;
    let answers = send_all(&app, 0..64).await;
    assert_eq!(
        answers.iter().enumerate().filter(|(_, answer)| answer.is_err()).collect::<Vec<_>>(),
        [(13, &Err(503))]
    );
    for id in 100..110 {
        assert_eq!((send(&app, 13).await, send(&app, id).await), (Err(503), Ok(Acked::Stored)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_sink_holds_no_request_and_the_first_one_two_seconds_after_recovery_goes_through() {
    for outcome in [Outcome::Retry, Outcome::Blocked] {
        let app = app("batch.max_messages = 1", move |_| (1, failing(outcome))).await;
        send_all(&app, 0..10).await;
        for id in 10..100 {
            sleep(Duration::from_millis(130)).await;
            let began = Instant::now();
            assert!(send(&app, id).await == Err(503) && began.elapsed() <= Duration::from_millis(1));
        }
        SINK_LOG.with_borrow_mut(|log| log.script = Some(Box::new(|_| (1, stored()))));
        sleep(Duration::from_secs(2)).await;
        assert_eq!(send_all(&app, 100..120).await, [Ok(Acked::Stored); 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_stored_in_time_is_refused_at_once_and_never_written() {
    let app = app("concurrency = 1\nbatch.max_messages = 10", |_| (1000, stored())).await;
    send_all(&app, 0..10).await;
    let timed = async |id| (Instant::now(), send(&app, id).await, Instant::now());
    let answers = join_all((10..310).map(timed)).await;
    let acks = answers.iter().filter(|(_, answer, _)| answer.is_ok()).count();
    assert!((70..=90).contains(&acks), "{acks} of the 90 that fit in 9 s");
    assert!(answers.iter().all(|(began, answer, ended)| answer.is_ok()
        || (*answer == Err(429) && *ended - *began < Duration::from_millis(200))));
    sleep(Duration::from_secs(60)).await;
    SINK_LOG.with_borrow(|log| assert_eq!(log.stored.len(), 10 + acks));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_takes_longer_than_the_deadline_is_slow_and_not_dead() {
    let app = app("batch.max_messages = 1", |_| (25_000, stored())).await;
    for id in 0..5 {
        assert_eq!(
            [send(&app, id).await, send(&app, id).await, send(&app, id).await],
            [Err(503), Err(503), Ok(Acked::Stored)]
        );
    }
    assert_eq!(batch_sizes(), [1; 5]);
}

#[tokio::test(start_paused = true)]
async fn concurrency_falls_on_overload_and_comes_back() {
    let mut overloads = 40;
    let script = move |_: &[u32]| {
        overloads -= 1;
        (10, if overloads >= 0 { Outcome::Retry(Cause::new("busy").overload()).into() } else { stored() })
    };
    let app = app("concurrency = 16\nbatch.max_messages = 1", script).await;
    assert!(send_all(&app, 0..400).await.iter().all(Result::is_ok));
    SINK_LOG.with_borrow(|log| {
        assert_eq!((log.concurrency_samples[15], log.concurrency_samples[39]), (16, 1));
        assert_eq!(log.concurrency_samples[200..].iter().max(), Some(&16));
    });
}

/// Any outcome after any time, a panic and a short list included.
fn random_script(seed: u64) -> impl FnMut(&[u32]) -> (u64, Written) {
    let mut random = fastrand::Rng::with_seed(seed);
    move |ids| {
        let millis = [0, 3, 40, 700, 4000, 12_000, 50_000][random.usize(..7).min(random.usize(..7))];
        let kind = random.u8(..20);
        let mut outcome = || match random.u8(..10) {
            0 => Outcome::Blocked(Cause::new("blocked")),
            1 => Outcome::Rejected(Cause::new("rejected")),
            2 => Outcome::Retry(Cause::new("down")),
            3 => Outcome::Retry(
                Cause::new("busy").overload().with_retry_after(Some(Duration::from_millis(300))),
            ),
            _ => Outcome::Stored,
        };
        match kind {
            0 => std::panic::resume_unwind(Box::new("a panic that prints nothing")),
            1 => (millis, Written::Each(Vec::new())),
            2..8 => (millis, Written::Each(ids.iter().map(|_| outcome()).collect())),
            _ => (millis, outcome().into()),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_message_is_settled_exactly_once_and_acked_only_if_stored(
        seed: u64,
        concurrency in 1..5_usize,
        max_messages in 1..40_usize,
        arrivals in prop::collection::vec((0..60_u32, 0..40_u64), 1..150),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        fastrand::seed(seed);
        runtime.block_on(async {
            let app = app(&format!("concurrency = {concurrency}\nbatch.max_messages = {max_messages}"), random_script(seed)).await;
            // For each id, the copies that earlier acks account for. Overlapping deliveries may share a write, but one
            // that begins after an ack needs a copy of its own.
            let acked_copies = RefCell::new([0_usize; 60]);
            let arrive = async |&(id, tick): &(u32, u64)| {
                sleep(Duration::from_millis(tick / 8 * tick * 100)).await;
                let began = Instant::now();
                let required_copies = acked_copies.borrow()[id as usize] + 1;
                let answer = send(&app, id).await;
                assert!(began.elapsed() < Duration::from_secs(10), "answered after the ack deadline");
                SINK_LOG.with_borrow(|log| match answer {
                    Ok(Acked::Quarantined) => assert!(log.quarantined.contains(&id)),
                    Ok(_) => assert!(log.stored.contains(&id)),
                    Err(status) => assert!(status == 429 || status == 503),
                });
                if answer.is_ok() {
                    let copy_count = SINK_LOG.with_borrow(|log| {
                        log.stored.iter().chain(&log.quarantined).filter(|&&other| other == id).count()
                    });
                    assert!(copy_count >= required_copies, "message {id} was acked without a new copy");
                    let accounted = &mut acked_copies.borrow_mut()[id as usize];
                    *accounted = required_copies.max(*accounted);
                }
                answer.is_ok().then_some(id)
            };
            let acked: Vec<u32> = join_all(arrivals.iter().map(arrive)).await.into_iter().flatten().collect();
            sleep(Duration::from_secs(120)).await;
            // A message is written again only as a replay, after an ack.
            let copies = |ids: &[u32], id| ids.iter().filter(|&&other| other == id).count();
            SINK_LOG.with_borrow(|log| (0..60).for_each(|id| assert!(copies(&log.stored, id) <= copies(&acked, id) + 1)));
            // Nothing is still held: the whole budget can be taken.
            let limiter = &app.pipeline().limiter;
            let everything = limiter.reserve(limiter.quota_key(crate::admission::QuotaName::Anonymous, false), None, limiter.max_bytes(), 0);
            assert!(futures_util::FutureExt::now_or_never(everything).is_some_and(|permit| permit.is_ok()));
        });
    }
}
