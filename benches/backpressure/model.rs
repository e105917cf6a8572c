//! The push model against a receiver and a modelled sink, all on a simulated clock.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use parking_lot::Mutex;
use pushweir::app::App;
use pushweir::config::{Config, Environment, Source};
use pushweir::message::{Message, Record};
use pushweir::sink::{Cause, Invalid, Outcome, Registry, Setup, Sink, Written};
use pushweir::tools::simulator::{Answer, Backoff, Event, Report, Subscription};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

/// One way between Pub/Sub and the receiver.
const NETWORK: Duration = Duration::from_millis(10);
/// What a write takes besides its records.
const ROUND_TRIP: Duration = Duration::from_millis(5);
const HANDLERS: usize = 64;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Destination {
    /// Stores this many messages a second, however many writes share them.
    Steady(f64),
    /// The same, but a tenth of it from this second on.
    Slowing(f64, u64),
    /// 64 handlers that each take 5 to 60 s a message.
    Handlers,
}

impl Destination {
    /// Messages a second that it can store at this time.
    pub(crate) fn capacity(self, second: u64) -> f64 {
        match self {
            Self::Slowing(rate, from) if second >= from => rate / 10.0,
            Self::Steady(rate) | Self::Slowing(rate, _) => rate,
            Self::Handlers => HANDLERS as f64 / 32.5,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Receiver {
    Pushweir,
    /// Holds this many requests and answers 429 to the rest, and writes all that it holds.
    FixedLimit(usize),
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Scenario {
    pub(crate) destination: Destination,
    pub(crate) receiver: Receiver,
    pub(crate) backoff: Backoff,
    pub(crate) deadline: u64,
    pub(crate) seconds: u64,
}

pub(crate) struct Run {
    pub(crate) report: Report,
    /// Acks in each second.
    pub(crate) acks: Vec<u32>,
    /// Acks as a share of what the destination could have stored.
    pub(crate) goodput: f64,
}

impl Run {
    pub(crate) fn missed_deadlines(&self) -> u64 {
        self.report.nacks.get("deadline").copied().unwrap_or(0)
    }
}

impl Scenario {
    pub(crate) fn run(self) -> Run {
        fastrand::seed(1);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.expect("a runtime").block_on(self.simulate())
    }

    async fn simulate(self) -> Run {
        let subscription = Subscription {
            ack_deadline: Duration::from_secs(self.deadline),
            retry_policy: Some((Duration::from_secs(10), Duration::from_secs(600))),
            max_attempts: Some(5),
            backoff: self.backoff,
            ..Subscription::default()
        };
        let endpoint = Endpoint::start(self).await;
        let push = |message: &Message| {
            let (endpoint, message) = (&endpoint, message.clone());
            async move {
                sleep(NETWORK).await;
                let status = endpoint.receive(message).await;
                sleep(NETWORK).await;
                Answer::Status(status, String::new())
            }
        };
        let (began, acks) = (Instant::now(), RefCell::new(vec![0; self.seconds as usize]));
        let observe = |event: Event<'_>| {
            if let Some(count) = acks.borrow_mut().get_mut(began.elapsed().as_secs() as usize) {
                *count += u32::from(event.answer.is_ack());
            }
        };
        let backlog = stream::iter((0_u64..).map(|id| Message::new(Some(id.to_string()), "")));
        let report = subscription.run(backlog, push, observe, sleep(Duration::from_secs(self.seconds))).await;
        let capacity: f64 = (0..self.seconds).map(|second| self.destination.capacity(second)).sum();
        Run { goodput: report.acks as f64 / capacity, report, acks: acks.into_inner() }
    }
}

enum Endpoint {
    Pushweir(App),
    FixedLimit(Arc<Semaphore>, mpsc::Sender<(OwnedSemaphorePermit, oneshot::Sender<()>)>),
}

impl Endpoint {
    async fn start(scenario: Scenario) -> Self {
        let is_handlers = matches!(scenario.destination, Destination::Handlers);
        let Receiver::FixedLimit(limit) = scenario.receiver else {
            let destination = toml::Value::try_from(scenario.destination).expect("TOML");
            // The defaults of the http sink, in batches or with one request a message.
            let limits = if is_handlers { "concurrency = 64\nbatch.max_messages = 1" } else { "" };
            let text = format!(
                "auth.mode = 'none'\n[[routes]]\nname = 'r'\nack_deadline = '{}s'\nsinks = ['s']\n\
                 [sinks.s]\ntype = 'model'\ntimeout = '{}s'\ndestination = {destination}\n{limits}",
                scenario.deadline,
                scenario.deadline.max(if is_handlers { 90 } else { 30 }),
            );
            let registry = Registry::builtin().with::<ModelSink>("model");
            let config = Config::load(&[Source::text("model", text)], &Environment::default(), &registry);
            return Self::Pushweir(
                App::open(config.expect("a valid configuration")).await.expect("it opens"),
            );
        };
        let (sender, queue) = mpsc::channel::<(_, oneshot::Sender<()>)>(limit);
        let (queue, sink) =
            (Arc::new(tokio::sync::Mutex::new(queue)), Arc::new(ModelSink::of(scenario.destination)));
        let (writers, batch_size) = if is_handlers { (HANDLERS, 1) } else { (4, 100) };
        for _ in 0..writers {
            let (queue, sink) = (Arc::clone(&queue), Arc::clone(&sink));
            tokio::spawn(async move {
                let mut batch = Vec::new();
                while queue.lock().await.recv_many(&mut batch, batch_size).await > 0 {
                    sink.store(batch.len()).await;
                    for (_permit, reply) in batch.drain(..) {
                        let _ = reply.send(());
                    }
                }
            });
        }
        Self::FixedLimit(Arc::new(Semaphore::new(limit)), sender)
    }

    async fn receive(&self, message: Message) -> u16 {
        match self {
            Self::Pushweir(app) => {
                app.submit("r", message).await.map_or_else(|nack| nack.reason.status(), |_| 204)
            }
            Self::FixedLimit(room, queue) => {
                let Ok(permit) = Arc::clone(room).try_acquire_owned() else { return 429 };
                let (reply, stored) = oneshot::channel();
                if queue.send((permit, reply)).await.is_ok() && stored.await.is_ok() { 204 } else { 503 }
            }
        }
    }
}

#[derive(Deserialize)]
struct ModelConfig {
    destination: Destination,
}

struct ModelSink {
    destination: Destination,
    began: Instant,
    busy_until: Mutex<Instant>,
}

impl ModelSink {
    fn of(destination: Destination) -> Self {
        Self { destination, began: Instant::now(), busy_until: Mutex::new(Instant::now()) }
    }

    async fn store(&self, count: usize) {
        if let Destination::Handlers = self.destination {
            return sleep(Duration::from_millis(fastrand::u64(5_000..60_000))).await;
        }
        let done = {
            let mut busy_until = self.busy_until.lock();
            *busy_until = Instant::now().max(*busy_until);
            for _ in 0..count {
                let rate = self.destination.capacity((*busy_until - self.began).as_secs());
                *busy_until += Duration::from_secs_f64(1.0 / rate);
            }
            *busy_until
        };
        sleep_until(done + ROUND_TRIP).await;
    }
}

impl Sink for ModelSink {
    type Config = ModelConfig;
    type Item = String;

    fn new(config: ModelConfig, _: &mut Setup<'_>) -> Result<Self, Invalid> {
        Ok(Self::of(config.destination))
    }

    fn encode(&self, _: &Record<'_>) -> Result<String, Cause> {
        Ok(String::new())
    }

    async fn write(&self, batch: Vec<Arc<String>>) -> Written {
        self.store(batch.len()).await;
        Outcome::Stored.into()
    }
}
