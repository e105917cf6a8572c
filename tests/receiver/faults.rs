//! A seeded campaign of faults under load, after which nothing may be missing or out of order.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use pushweir::message::Message;
use pushweir::tools::simulator::{
    Backoff, Credentials, Event, HttpEndpoint, Issuer, Subscription, Transport,
};
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::harness::*;

const ORDERING_KEYS: usize = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Terminate,
    Outage,
    Stall,
    CutConnections,
    FullDisk,
    KeyRotation,
    KeyServerOutage,
}

const FAULTS: [Fault; 8] = {
    use Fault::*;
    [Kill, Terminate, Outage, Stall, CutConnections, FullDisk, KeyRotation, KeyServerOutage]
};

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_under_faults() {
    run_campaign(1, 4000, 1).await;
}

/// `PUSHWEIR_SEED=7 cargo test --release a_million -- --ignored --nocapture`
#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn nothing_is_lost_of_a_million() {
    #[expect(clippy::disallowed_methods, reason = "a test's own setting")]
    let seed = std::env::var("PUSHWEIR_SEED").map_or(1, |seed| seed.parse().unwrap());
    run_campaign(seed, 1_000_000, 10).await;
}

fn is_poison(number: usize) -> bool {
    number % 97 == 50
}

/// A quarter have no key.
fn ordering_key(number: usize) -> Option<usize> {
    (!number.is_multiple_of(4)).then_some(number / 4 % ORDERING_KEYS)
}

fn message(number: usize) -> Message {
    let data = if is_poison(number) {
        "{oops".into()
    } else {
        format!(r#"{{"n":{number},"filler":"{}"}}"#, "x".repeat(200))
    };
    let mut message = Message::new(Some(number.to_string()), data);
    message.publish_time = Some(jiff::Timestamp::UNIX_EPOCH);
    message.subscription = Some("projects/p/subscriptions/s".into());
    message.ordering_key = ordering_key(number).map(|key| key.to_string());
    message
}

/// Each kind of fault is injected `rounds` times, in an order and for times that the seed picks.
async fn run_campaign(seed: u64, count: usize, rounds: usize) {
    let api = Destination::start().await;
    let routes = "[[routes]]\nname = 'main'\ncodec = 'json'\nack_deadline = '2s'\nsinks = ['out', 'api']\nquarantine = 'bad'\n";
    let receiver =
        Receiver::start(&format!("{routes}{FILE_SINK}{QUARANTINE}{}", api.sink("api", "timeout = '3s'")))
            .await;
    let endpoint = RefCell::new(signed_by(issuer(), &receiver.url()));
    let mut injector = FaultInjector {
        receiver,
        api: &api,
        endpoint: &endpoint,
        issuer: Arc::clone(issuer()),
        peak_mib: 0,
        acked_pairs: Vec::new(),
    };

    let mut random = fastrand::Rng::with_seed(seed);
    let mut plan = FAULTS.repeat(rounds);
    random.shuffle(&mut plan);
    let acks = Cell::new(0);
    let mut at_api = Arrivals::new(count);
    let is_finished = Cell::new(false);
    let stride = count / (plan.len() + 1);
    let injected_count = tokio::sync::watch::Sender::new(0);
    let inject_faults = async {
        for (index, &fault) in plan.iter().enumerate() {
            // Midway through a stride, so that each fault meets a full window.
            while acks.get() < index * stride + stride / 2 && !is_finished.get() {
                sleep(Duration::from_millis(1)).await;
            }
            api.drain().iter().for_each(|request| at_api.read(request.text().lines()));
            injector.inject(fault, Duration::from_millis(random.u64(300..2600))).await;
            injected_count.send_replace(index + 1);
        }
    };
    // The next stride is published only after a fault, or a fast machine would finish before most of them.
    let source = futures_util::StreamExt::then(stream::iter(0..count), async |number| {
        injected_count
            .subscribe()
            .wait_for(|injected_count| *injected_count >= (number / stride).min(plan.len()))
            .await
            .unwrap();
        message(number)
    });
    // With no push backoff the receiver is pushed harder than Pub/Sub would, and the test does not idle.
    let retry_policy = Some((Duration::from_millis(50), Duration::from_millis(500)));
    let subscription =
        Subscription { retry_policy, backoff: Backoff::Off, max_window: 200, ..Subscription::default() };
    let load = async {
        let observe = |event: Event<'_>| acks.set(event.report.acks as usize);
        let report = subscription
            .run(source, |message| endpoint.borrow().push(message), observe, std::future::pending())
            .await;
        is_finished.set(true);
        report
    };
    let limit = Duration::from_secs(120 * rounds as u64);
    let (report, ()) =
        timeout(limit, async { tokio::join!(load, inject_faults) }).await.expect("the backlog drains");

    api.drain().iter().for_each(|request| at_api.read(request.text().lines()));
    let read_arrivals = |name: &str| {
        let mut arrivals = Arrivals::new(count);
        arrivals.read(
            BufReader::new(std::fs::File::open(injector.receiver.path(name)).unwrap())
                .lines()
                .map(Result::unwrap),
        );
        arrivals
    };
    let in_file = read_arrivals("out.ndjson");
    let in_quarantine = read_arrivals("bad.ndjson");
    let summaries = BTreeMap::from([
        ("file", in_file.summarize(false, &injector.acked_pairs)),
        ("http", at_api.summarize(false, &injector.acked_pairs)),
        ("quarantine", in_quarantine.summarize(true, &[])),
    ]);
    let peak_mib = injector.peak_mib.max(injector.receiver.peak_mib());
    println!("seed {seed}, {} faults\n{report}\n{summaries:#?}\npeak memory {peak_mib} MiB", plan.len());
    assert!(
        summaries
            .values()
            .all(|summary| (summary.lost, summary.misplaced, summary.out_of_order) == (0, 0, 0))
    );
    assert!(
        report.nacks.contains_key("503") && report.nacks.contains_key("unreachable"),
        "the faults had no effect"
    );
}

fn signed_by(issuer: &Arc<Issuer>, url: &str) -> HttpEndpoint {
    let credentials =
        Credentials { issuer: Arc::clone(issuer), audience: AUDIENCE.into(), account: ACCOUNT.into() };
    HttpEndpoint::new(url, &Transport::default(), Some(credentials)).unwrap()
}

/// The ids of two messages of one ordering key. The second is sent before the first is acked.
struct OverlappingPair {
    first: String,
    second: String,
}

struct FaultInjector<'a> {
    receiver: Receiver,
    api: &'a Destination,
    endpoint: &'a RefCell<HttpEndpoint>,
    issuer: Arc<Issuer>,
    peak_mib: u64,
    /// The overlapping pairs of which both messages were acked at their first delivery.
    acked_pairs: Vec<OverlappingPair>,
}

impl FaultInjector<'_> {
    async fn inject(&mut self, fault: Fault, duration: Duration) {
        let receiver = &mut self.receiver;
        self.peak_mib = self.peak_mib.max(receiver.peak_mib());
        match fault {
            Fault::Kill | Fault::Terminate => {
                receiver.signal(if fault == Fault::Kill { Signal::KILL } else { Signal::TERM });
                assert_eq!(receiver.exit().await, (fault == Fault::Terminate).then_some(0));
                return receiver.restart().await;
            }
            Fault::Outage => self.api.judge(|_| 500),
            Fault::Stall => self.api.mock.stall(true),
            Fault::CutConnections => self.api.behave(|request| (request.body.len() % 2 == 0, Reply::Cut(""))),
            // Room for a part of a batch more.
            Fault::FullDisk => {
                receiver.limit_files(Some(receiver.path("out.ndjson").metadata().unwrap().len() + 1000))
            }
            Fault::KeyRotation => {
                let next = Arc::new(Issuer::generate().unwrap());
                receiver.keys.publish(&[self.issuer.key_set(), next.key_set()], 1);
                self.endpoint.replace(signed_by(&next, &receiver.url()));
                self.issuer = next;
            }
            Fault::KeyServerOutage => receiver.keys.fail(),
        }
        sleep(duration).await;
        self.api.judge(|_| 200);
        self.api.mock.stall(false);
        receiver.limit_files(None);
        receiver.keys.publish(&[self.issuer.key_set()], 1);
        if matches!(fault, Fault::Outage | Fault::Stall) {
            // The sink may nack a pair while it recovers.
            until("an overlapping pair is acked", async || self.push_overlapping_pair().await).await;
        }
    }

    /// The simulator sends a key's next message only after an ack, which keeps the order whatever the receiver does.
    /// This sends it while the previous write is being retried, so that only the receiver's ordering lock can.
    async fn push_overlapping_pair(&mut self) -> bool {
        let key = format!("pair{}", fastrand::u64(..));
        let pair = OverlappingPair { first: format!("{key}-first"), second: format!("{key}-second") };
        let write_failed = Arc::new(Notify::new());
        let notifier = Arc::clone(&write_failed);
        let first_id = pair.first.clone();
        let mut remaining_failures = 2;
        self.api.judge(move |request| {
            if remaining_failures == 0 || !request.text().contains(&first_id) {
                return 200;
            }
            remaining_failures -= 1;
            notifier.notify_one();
            500
        });
        let token = token(&self.issuer, &json!({}));
        let push = async |id: &str| {
            self.receiver.push(&Push::of("{}").id(id).field("orderingKey", key.as_str()).token(&token)).await
        };
        let is_acked = {
            let mut first = std::pin::pin!(push(&pair.first));
            tokio::select! {
                _ = &mut first => false,
                () = write_failed.notified() => tokio::join!(first, push(&pair.second)) == (204, 204),
            }
        };
        self.api.judge(|_| 200);
        self.acked_pairs.extend(is_acked.then_some(pair));
        is_acked
    }
}

/// What has reached one sink.
struct Arrivals {
    copies: Vec<u32>,
    latest_of_key: HashMap<usize, usize>,
    out_of_order: usize,
    /// The ids of overlapping pairs, in order of arrival.
    pair_ids: Vec<String>,
}

#[derive(Debug)]
struct Summary {
    lost: usize,
    /// Good messages in the quarantine, or poison in a sink.
    misplaced: usize,
    out_of_order: usize,
    #[expect(dead_code, reason = "only printed")]
    duplicates: u32,
}

impl Arrivals {
    fn new(count: usize) -> Self {
        Self { copies: vec![0; count], latest_of_key: HashMap::new(), out_of_order: 0, pair_ids: Vec::new() }
    }

    fn read(&mut self, lines: impl Iterator<Item = impl AsRef<str>>) {
        #[derive(serde::Deserialize)]
        struct Record {
            message_id: String,
        }
        for line in lines {
            let id = serde_json::from_str::<Record>(line.as_ref()).unwrap().message_id;
            let Ok(number) = id.parse::<usize>() else {
                self.pair_ids.push(id);
                continue;
            };
            self.copies[number] += 1;
            if let Some(key) = ordering_key(number).filter(|_| self.copies[number] == 1) {
                self.out_of_order += usize::from(self.latest_of_key.insert(key, number) > Some(number));
            }
        }
    }

    fn summarize(&self, is_quarantine: bool, pairs: &[OverlappingPair]) -> Summary {
        let find_index = |id: &String| {
            self.pair_ids.iter().position(|other| other == id).expect("an acked message is stored")
        };
        let reversed_count =
            pairs.iter().filter(|pair| find_index(&pair.second) < find_index(&pair.first)).count();
        let count = |belongs, is_there| {
            let state = self
                .copies
                .iter()
                .enumerate()
                .map(|(number, &copies)| (is_poison(number) == is_quarantine, copies > 0));
            state.filter(|&state| state == (belongs, is_there)).count()
        };
        let duplicates = self.copies.iter().map(|copies| copies.saturating_sub(1)).sum();
        Summary {
            lost: count(true, false),
            misplaced: count(false, true),
            out_of_order: self.out_of_order + reversed_count,
            duplicates,
        }
    }
}
