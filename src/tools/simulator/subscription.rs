//! A push subscription's delivery loop, as far as Google documents it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::Report;
use super::backoff::{Backoff, PushBackoff};
use crate::message::Message;

/// Google says "single digits".
const INITIAL_WINDOW: usize = 4;
/// The source is left unread while this much waits for its ordering key or its retry.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

/// The settings of a modelled subscription.
#[derive(Debug, Clone)]
pub struct Subscription {
    /// How long a request may take.
    pub ack_deadline: Duration,
    /// The shortest and the longest wait before a redelivery. Without a retry policy there is none.
    pub retry_policy: Option<(Duration, Duration)>,
    /// Deliveries before a message is dead-lettered. Only with this is `deliveryAttempt` sent.
    pub max_attempts: Option<u32>,
    /// How a nack pauses the subscription.
    pub backoff: Backoff,
    /// The most requests at once.
    pub max_window: usize,
}

impl Default for Subscription {
    /// As Google makes one.
    fn default() -> Self {
        Self {
            ack_deadline: Duration::from_secs(10),
            retry_policy: None,
            max_attempts: None,
            backoff: Backoff::default(),
            max_window: 3000,
        }
    }
}

/// What came back from one push.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// A status, and the start of the body.
    Status(u16, String),
    /// No answer, and why.
    Unreachable(String),
    /// No answer by the ack deadline.
    Deadline,
}

impl Answer {
    /// Whether Pub/Sub takes this for an ack.
    pub fn is_ack(&self) -> bool {
        matches!(self, Self::Status(102 | 200 | 201 | 202 | 204, _))
    }

    /// The status, "unreachable" or "deadline".
    pub fn kind(&self) -> String {
        match self {
            Self::Status(status, _) => status.to_string(),
            Self::Unreachable(_) => "unreachable".into(),
            Self::Deadline => "deadline".into(),
        }
    }
}

/// One finished push.
#[non_exhaustive]
pub struct Event<'a> {
    /// What was pushed.
    pub message: &'a Message,
    /// What came back.
    pub answer: &'a Answer,
    /// The counts so far.
    pub report: &'a Report,
    /// How many requests may now be outstanding.
    pub window: usize,
    /// How long nothing will now be sent.
    pub pause: Duration,
}

impl Subscription {
    /// Pushes until every message is acked or dead-lettered, or until `stop`.
    pub async fn run<F: Future<Output = Answer>>(
        &self,
        source: impl Stream<Item = Message>,
        push: impl Fn(&Message) -> F,
        mut observe: impl FnMut(Event<'_>),
        stop: impl Future<Output = ()>,
    ) -> Report {
        let mut source = pin!(source);
        let mut stop = pin!(stop);
        let started_at = Instant::now();
        let mut state = State::new(self);
        let mut requests = FuturesUnordered::new();
        let mut source_is_open = true;
        loop {
            let now = Instant::now();
            let is_paused = now < state.paused_until;
            while !is_paused
                && requests.len() < state.window
                && let Some(mut pending) = state.backlog.next(now)
            {
                pending.attempts += 1;
                pending.message.delivery_attempt = self.max_attempts.map(|_| pending.attempts);
                let answer = timeout(self.ack_deadline, push(&pending.message));
                requests
                    .push(async move { (answer.await.unwrap_or(Answer::Deadline), pending, now.elapsed()) });
            }
            if !source_is_open && state.backlog.bytes == 0 {
                break;
            }
            let has_capacity = requests.len() < state.window;
            let wake_at = if is_paused {
                Some(state.paused_until)
            } else {
                state.backlog.next_retry().filter(|_| has_capacity)
            };
            let can_read =
                source_is_open && has_capacity && !is_paused && state.backlog.bytes < MAX_BACKLOG_BYTES;
            tokio::select! {
                biased;
                () = &mut stop => break,
                message = source.next(), if can_read => match message {
                    Some(message) => {
                        state.report.messages += 1;
                        state.backlog.add(message);
                    }
                    None => source_is_open = false,
                },
                Some((answer, pending, elapsed)) = requests.next() => state.record_answer(pending, &answer, elapsed, &mut observe),
                () = sleep_until(wake_at.unwrap_or(now)), if wake_at.is_some() => {}
            }
        }
        state.report.finalize(started_at.elapsed(), state.latencies)
    }
}

struct State<'a> {
    settings: &'a Subscription,
    backlog: Backlog,
    window: usize,
    push_backoff: PushBackoff,
    paused_until: Instant,
    report: Report,
    latencies: Vec<u32>,
}

impl<'a> State<'a> {
    fn new(settings: &'a Subscription) -> Self {
        Self {
            settings,
            backlog: Backlog::default(),
            window: INITIAL_WINDOW.min(settings.max_window),
            push_backoff: PushBackoff::new(settings.backoff),
            paused_until: Instant::now(),
            report: Report::default(),
            latencies: Vec::new(),
        }
    }

    fn record_answer(
        &mut self,
        pending: Pending,
        answer: &Answer,
        elapsed: Duration,
        observe: &mut impl FnMut(Event<'_>),
    ) {
        let now = Instant::now();
        self.paused_until =
            self.paused_until.max(now + self.push_backoff.record_answer(!answer.is_ack(), now));
        let is_dead =
            !answer.is_ack() && self.settings.max_attempts.is_some_and(|max| pending.attempts >= max);
        if answer.is_ack() {
            // One more for each ack doubles the window with each round trip.
            self.window = (self.window + 1).min(self.settings.max_window);
            self.report.acks += 1;
            self.latencies.push(elapsed.as_micros().try_into().unwrap_or(u32::MAX));
        } else {
            self.window = (self.window / 2).max(1);
            *self.report.nacks.entry(answer.kind()).or_default() += 1;
            self.report.dead_letters += u64::from(is_dead);
        }
        let pause = self.paused_until - now;
        observe(Event {
            message: &pending.message,
            answer,
            report: &self.report,
            window: self.window,
            pause,
        });
        if answer.is_ack() || is_dead {
            return self.backlog.finish(&pending);
        }
        let wait = self.settings.retry_policy.map_or(Duration::ZERO, |(min, max)| {
            crate::net::backoff::Backoff { min, max }.delay_without_jitter(pending.attempts)
        });
        self.backlog.retry(pending, now + wait);
    }
}

struct Pending {
    message: Message,
    attempts: u32,
}

impl Pending {
    fn size(&self) -> usize {
        size_of::<Self>() + self.message.data.len() + self.message.metadata_size()
    }
}

/// The messages that have been read and are not yet finished.
#[derive(Default)]
struct Backlog {
    ready: VecDeque<Pending>,
    retries: BTreeMap<(Instant, u64), Pending>,
    retries_made: u64,
    /// For each ordering key with an unfinished message, those that wait behind it.
    blocked_by_key: HashMap<String, VecDeque<Pending>>,
    bytes: usize,
}

impl Backlog {
    fn add(&mut self, message: Message) {
        let pending = Pending { message, attempts: 0 };
        self.bytes += pending.size();
        if let Some(key) = &pending.message.ordering_key {
            if let Some(queue) = self.blocked_by_key.get_mut(key) {
                return queue.push_back(pending);
            }
            self.blocked_by_key.insert(key.clone(), VecDeque::new());
        }
        self.ready.push_back(pending);
    }

    fn next(&mut self, now: Instant) -> Option<Pending> {
        let due = self.retries.first_entry().filter(|entry| entry.key().0 <= now);
        due.map(|entry| entry.remove()).or_else(|| self.ready.pop_front())
    }

    fn next_retry(&self) -> Option<Instant> {
        self.retries.keys().next().map(|(at, _)| *at)
    }

    fn retry(&mut self, pending: Pending, at: Instant) {
        self.retries_made += 1;
        self.retries.insert((at, self.retries_made), pending);
    }

    fn finish(&mut self, pending: &Pending) {
        self.bytes -= pending.size();
        let Some(key) = &pending.message.ordering_key else { return };
        match self.blocked_by_key.get_mut(key).and_then(VecDeque::pop_front) {
            Some(next) => self.ready.push_back(next),
            None => drop(self.blocked_by_key.remove(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::future::pending;

    use futures_util::stream;
    use tokio::time::sleep;

    use super::*;

    /// Runs with an endpoint that takes a second, and gives each push as (second, id, attempt).
    async fn run(
        subscription: Subscription,
        count: u32,
        key: Option<&str>,
        status: impl Fn(u32, u32) -> u16,
    ) -> (Report, Vec<(u64, u32, u32)>) {
        let message =
            |n: u32| Message { ordering_key: key.map(Into::into), ..Message::new(Some(n.to_string()), "") };
        let pushes = RefCell::new(Vec::new());
        let started_at = Instant::now();
        let push = |message: &Message| {
            let id = message.id.parse().unwrap();
            let attempt = message.delivery_attempt.unwrap_or(0);
            pushes.borrow_mut().push((started_at.elapsed().as_secs(), id, attempt));
            let answer = Answer::Status(status(id, attempt), String::new());
            async {
                sleep(Duration::from_secs(1)).await;
                answer
            }
        };
        let report = subscription.run(stream::iter((0..count).map(message)), push, |_| {}, pending()).await;
        (report, pushes.into_inner())
    }

    #[tokio::test(start_paused = true)]
    async fn the_window_starts_small_and_doubles_up_to_its_ceiling() {
        let (report, pushes) =
            run(Subscription { max_window: 20, ..Default::default() }, 68, None, |_, _| 204).await;
        let each_second = [0, 1, 2, 3, 4].map(|second| pushes.iter().filter(|push| push.0 == second).count());
        assert_eq!((each_second, report.acks), ([4, 8, 16, 20, 20], 68));
    }

    #[tokio::test(start_paused = true)]
    async fn a_nacked_message_follows_the_retry_policy_and_holds_up_its_key_until_it_is_dead() {
        let retry_policy = Some((Duration::from_secs(10), Duration::from_secs(15)));
        let subscription = Subscription { retry_policy, max_attempts: Some(3), ..Default::default() };
        let (report, pushes) = run(subscription, 2, Some("k"), |id, _| if id == 0 { 203 } else { 200 }).await;
        assert_eq!(pushes, [(0, 0, 1), (11, 0, 2), (27, 0, 3), (28, 1, 1)]);
        assert_eq!((report.acks, report.dead_letters, report.nacks["203"]), (1, 1, 3));
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_after_the_deadline_is_a_nack() {
        let late = Subscription {
            ack_deadline: Duration::from_millis(500),
            max_attempts: Some(1),
            ..Default::default()
        };
        let (report, _) = run(late, 1, None, |_, _| 204).await;
        assert_eq!((report.acks, report.nacks["deadline"]), (0, 1));
    }
}
