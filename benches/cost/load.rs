//! Requests with a new message id in each. h2load and its like send one body, which pushweir would rightly take for
//! one message delivered many times at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use h2::client::SendRequest;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsConnector;

use crate::cpu_seconds;
use crate::harness::*;

/// Stands for the id, in a header or in the body.
pub(crate) const ID: &str = "9999999999999999";
/// As on Cloud Run.
const STREAMS: usize = 100;
/// How long a receiver is loaded before the next has its turn. A shared machine's speed changes within a second.
const TURN: Duration = Duration::from_millis(100);
/// A run goes on until there were this many requests for each sender, so that it is not mostly its start and end.
const LEAST_EACH: usize = 8;

#[derive(Clone)]
pub(crate) enum Protocol {
    Http1,
    H2c,
    Tls(TlsConnector),
}

#[derive(Clone)]
pub(crate) struct Load {
    pub(crate) protocol: Protocol,
    pub(crate) at_once: usize,
    pub(crate) headers: Vec<(&'static str, &'static str)>,
    pub(crate) body: Bytes,
    /// With more than one, each is sent once, and then the run ends.
    pub(crate) tokens: Arc<Vec<String>>,
    /// Requests a second. Their latency then counts from when each was due.
    pub(crate) rate: Option<f64>,
    pub(crate) length: Duration,
}

pub(crate) struct Measured {
    /// Of the receiver's CPU, for each acked request.
    pub(crate) micros: f64,
    pub(crate) rate: f64,
    /// In milliseconds, sorted.
    pub(crate) latencies: Vec<f64>,
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// Has one request at a time.
enum Sender {
    Http1(Box<dyn Stream>),
    H2(SendRequest<Bytes>),
}

/// Open connections to a receiver, and what was measured on them.
struct Target<'a> {
    receiver: &'a Receiver,
    senders: Vec<Sender>,
    cpu_seconds_before: f64,
    seconds: f64,
    latencies: Vec<f64>,
}

struct Run {
    load: Load,
    began: Instant,
    /// In the runs before this one.
    sent_before: usize,
    sent: AtomicU64,
}

impl Load {
    pub(crate) fn of(push: &Push) -> Self {
        let push = push.clone().id(ID);
        Self {
            protocol: Protocol::Http1,
            at_once: if push.body().len() < 1 << 20 { 64 } else { 4 },
            headers: vec![("content-type", "application/json")],
            body: push.body().into(),
            tokens: vec![token(issuer(), &json!({}))].into(),
            rate: None,
            length: Duration::from_millis(1200),
        }
    }

    pub(crate) fn data(data: impl AsRef<[u8]>) -> Self {
        Self::of(&Push::of(data).field("attributes", json!({ "env": "prod", "v": "2" })))
    }

    pub(crate) async fn measure(&self, receiver: &Receiver) -> Measured {
        let mut target = self.connect(receiver).await;
        target.run(self.clone()).await;
        target.measured()
    }

    /// Each receiver's microseconds. They take short turns, so that all meet the same machine.
    pub(crate) async fn compare(&self, receivers: &[Receiver]) -> Vec<f64> {
        let mut targets = Vec::new();
        for receiver in receivers {
            targets.push(self.connect(receiver).await);
        }
        let end = Instant::now() + self.length * receivers.len() as u32;
        while Instant::now() < end {
            for target in &mut targets {
                // Its pages are then used again. New ones cost ten times as much where the host takes free memory back.
                target.receiver.write("out.ndjson", "");
                target.run(Self { length: TURN, ..self.clone() }).await;
            }
        }
        targets.into_iter().map(|target| target.measured().micros).collect()
    }

    /// A short run comes last, so that connecting to a sink and fetching keys are not counted.
    async fn connect<'a>(&self, receiver: &'a Receiver) -> Target<'a> {
        let connect = async || {
            let stream = TcpStream::connect(&receiver.address).await.unwrap();
            stream.set_nodelay(true).map(|()| stream).unwrap()
        };
        let mut senders = Vec::new();
        for number in 0..self.at_once {
            senders.push(match (&self.protocol, senders.last()) {
                (Protocol::Http1, _) => Sender::Http1(Box::new(connect().await)),
                (Protocol::Tls(tls), _) => Sender::Http1(Box::new(
                    tls.connect("localhost".try_into().unwrap(), connect().await).await.unwrap(),
                )),
                (Protocol::H2c, Some(Sender::H2(client))) if number % STREAMS > 0 => {
                    Sender::H2(client.clone())
                }
                (Protocol::H2c, _) => {
                    let (client, connection) = h2::client::handshake(connect().await).await.unwrap();
                    tokio::spawn(connection);
                    Sender::H2(client)
                }
            });
        }
        let (tokens, length) = (Arc::new(self.tokens[..1].to_vec()), Duration::from_millis(20));
        let mut first = Target::new(receiver, senders.split_off(self.at_once - 1));
        first.run(Self { at_once: 1, tokens, length, rate: None, ..self.clone() }).await;
        senders.append(&mut first.senders);
        Target::new(receiver, senders)
    }
}

impl<'a> Target<'a> {
    fn new(receiver: &'a Receiver, senders: Vec<Sender>) -> Self {
        Self {
            receiver,
            senders,
            cpu_seconds_before: cpu_seconds(receiver),
            seconds: 0.0,
            latencies: Vec::new(),
        }
    }

    async fn run(&mut self, load: Load) {
        let run =
            Arc::new(Run { load, began: Instant::now(), sent_before: self.latencies.len(), sent: 0.into() });
        let tasks = self.senders.drain(..).map(|mut sender| {
            let run = Arc::clone(&run);
            tokio::spawn(async move {
                let latencies = match &mut sender {
                    Sender::Http1(stream) => run.http1(stream).await,
                    Sender::H2(client) => run.h2(client.clone()).await,
                };
                (sender, latencies)
            })
        });
        for (sender, latencies) in join_all(tasks).await.into_iter().map(Result::unwrap) {
            self.senders.push(sender);
            self.latencies.extend(latencies);
        }
        self.seconds += run.began.elapsed().as_secs_f64();
    }

    fn measured(mut self) -> Measured {
        let count = self.latencies.len() as f64;
        self.latencies.sort_by(f64::total_cmp);
        Measured {
            micros: (cpu_seconds(self.receiver) - self.cpu_seconds_before) * 1e6 / count,
            rate: count / self.seconds,
            latencies: self.latencies,
        }
    }
}

impl Run {
    /// The next request's id, token and time, once it is due.
    async fn next(&self) -> Option<(String, &str, Instant)> {
        static RUNNING_ID: AtomicU64 = AtomicU64::new(0);
        let (load, number) = (&self.load, self.sent.fetch_add(1, Ordering::Relaxed) as usize);
        let token = load.tokens.get(if load.tokens.len() == 1 { 0 } else { self.sent_before + number })?;
        let due = load.rate.map(|rate| self.began + Duration::from_secs_f64(number as f64 / rate));
        let start = match due {
            // The timer's own step of a millisecond is not the receiver's delay.
            Some(due) if due > Instant::now() => (sleep_until(due).await, Instant::now()).1,
            due => due.unwrap_or_else(Instant::now),
        };
        let id = format!("{:016}", RUNNING_ID.fetch_add(1, Ordering::Relaxed));
        let goes_on = self.began.elapsed() < load.length || number < LEAST_EACH * load.at_once;
        goes_on.then_some((id, token.as_str(), start))
    }

    fn places(&self) -> Vec<usize> {
        memchr::memmem::find_iter(&self.load.body, ID).collect()
    }

    async fn http1(&self, stream: &mut impl Stream) -> Vec<f64> {
        let (load, places) = (&self.load, self.places());
        let (mut latencies, mut request, mut answer) = (Vec::new(), Vec::new(), Vec::with_capacity(1024));
        while let Some((id, token, start)) = self.next().await {
            let headers: String = load
                .headers
                .iter()
                .map(|(name, value)| format!("{name}: {}\r\n", value.replace(ID, &id)))
                .collect();
            let length = load.body.len();
            let head = format!(
                "POST /push HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n{headers}Content-Length: {length}\r\n\r\n"
            );
            if request.len() != head.len() + length {
                request = [head.as_bytes(), &load.body].concat();
            }
            request[..head.len()].copy_from_slice(head.as_bytes());
            places
                .iter()
                .for_each(|place| request[head.len() + place..][..ID.len()].copy_from_slice(id.as_bytes()));
            stream.write_all(&request).await.unwrap();
            stream.flush().await.unwrap();
            answer.clear();
            while !answer.ends_with(b"\r\n\r\n") {
                stream.read_buf(&mut answer).await.unwrap();
                assert!(answer.starts_with(b"HTTP/1.1 204"), "{}", String::from_utf8_lossy(&answer));
            }
            latencies.push(start.elapsed().as_secs_f64() * 1000.0);
        }
        latencies
    }

    async fn h2(&self, mut client: SendRequest<Bytes>) -> Vec<f64> {
        let (load, places, mut latencies) = (&self.load, self.places(), Vec::new());
        while let Some((id, token, start)) = self.next().await {
            let head =
                http::Request::post("http://x/push").header("authorization", format!("Bearer {token}"));
            let head = load
                .headers
                .iter()
                .fold(head, |head, (name, value)| head.header(*name, value.replace(ID, &id)));
            let mut body = load.body.to_vec();
            places.iter().for_each(|&place| body[place..][..ID.len()].copy_from_slice(id.as_bytes()));
            client = client.ready().await.unwrap();
            let (answer, mut stream) = client
                .send_request(head.header("content-length", body.len()).body(()).unwrap(), false)
                .unwrap();
            stream.send_data(body.into(), true).unwrap();
            assert_eq!(answer.await.unwrap().status(), 204);
            latencies.push(start.elapsed().as_secs_f64() * 1000.0);
        }
        latencies
    }
}
