//! Budgets, and the isolation of a stalled route.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use pushweir::message::Message;
use pushweir::tools::simulator::Transport;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::harness::*;
use crate::lifecycle::endpoint;

const SMALL_BUDGET: &str = "server.max_body = '1 MiB'\nserver.max_outstanding_bytes = '8 MiB'\n";

/// Sends the pushes at once, and comes back when one is refused with 429. The rest stay held.
async fn push_until_refused(receiver: &Receiver, pushes: impl Iterator<Item = Push>) -> JoinSet<u16> {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut held = JoinSet::new();
    for push in pushes {
        let address = receiver.address.clone();
        held.spawn(async move { push.send(&address).await.0 });
    }
    while held.join_next().await.expect("a refusal").unwrap() != 429 {}
    held
}

#[tokio::test]
async fn one_stalled_route_of_two_hundred_cannot_take_all_of_a_thousand_requests() {
    let dead = Destination::start().await;
    dead.mock.stall(true);
    let routes: String = (0..200)
        .map(|n| {
            format!(
                "[[routes]]\nname = 'r{n}'\nsubscriptions = ['s{n}']\nsinks = ['{}']\n",
                if n == 0 { "dead" } else { "out" }
            )
        })
        .collect();
    let head = "server.max_requests = 1000\nroute_defaults.ack_deadline = '600s'\n";
    let receiver = Receiver::start(&format!("{head}{routes}{FILE_SINK}{}", dead.sink("dead", ""))).await;
    let mut held = push_until_refused(&receiver, (0..1100).map(|_| Push::new().subscription("s0"))).await;
    while held.len() > 750 {
        assert_eq!(held.join_next().await.unwrap().unwrap(), 429);
    }
    for group in (1..200).collect::<Vec<_>>().chunks(100) {
        let statuses = join_all(
            group.iter().map(async |n| receiver.push(&Push::new().subscription(&format!("s{n}"))).await),
        )
        .await;
        assert_eq!(BTreeSet::from_iter(statuses), [204].into());
    }
    dead.mock.stall(false);
    let late = held.join_all().await;
    assert!(late.iter().filter(|&&status| status == 204).count() >= 700, "a quota may use idle capacity");
    assert_eq!(dead.records().len(), late.iter().filter(|&&status| status == 204).count());
}

#[tokio::test]
async fn a_stalled_route_cannot_take_all_of_the_bytes() {
    let dead = Destination::start().await;
    dead.mock.stall(true);
    let stuck =
        "[[routes]]\nname = 'stuck'\nsubscriptions = ['stuck']\nack_deadline = '600s'\nsinks = ['dead']\n";
    let receiver =
        Receiver::start(&format!("{SMALL_BUDGET}{stuck}{}{FILE_SINK}{}", route(""), dead.sink("dead", "")))
            .await;
    let mut held =
        push_until_refused(&receiver, (0..100).map(|_| Push::of("x".repeat(100_000)).subscription("stuck")))
            .await;
    while held.len() > 56 {
        held.join_next().await;
    }
    receiver.stored(&Push::of("x".repeat(600_000))).await;
}

#[tokio::test]
async fn a_spent_message_budget_is_a_429_and_an_answer_frees_it() {
    let api = Destination::start().await;
    api.mock.stall(true);
    let receiver = Receiver::start(
        &(route("max_outstanding_messages = 1\nack_deadline = '600s'") + &api.sink("out", "")),
    )
    .await;
    let held = push_until_refused(&receiver, (0..2).map(|_| Push::new())).await;
    api.mock.stall(false);
    assert_eq!(held.join_all().await, [204]);
    for _ in 0..50 {
        assert_eq!(receiver.push(&Push::new()).await, 204);
    }
}

#[tokio::test]
async fn a_stalled_sender_loses_its_permit_at_the_deadline() {
    let receiver =
        Receiver::start(&format!("{SMALL_BUDGET}{}{FILE_SINK}", route("ack_deadline = '3s'"))).await;
    let stall = async |_| {
        let mut stream = Push::new().begin(&receiver.address, "Content-Length: 1000000").await.unwrap();
        stream.write_all(b"{").await.unwrap();
        Push::answer(&mut stream).await.0
    };
    let statuses = BTreeSet::from_iter(join_all((0..8).map(stall)).await);
    assert!(statuses.contains(&408) && statuses.is_subset(&[408, 429].into()), "{statuses:?}");
    receiver.stored(&Push::of("x".repeat(700_000))).await;
}

#[tokio::test]
async fn stalled_bodies_on_one_path_leave_capacity_for_another() {
    let other = "[[routes]]\nname = 'other'\npath = '/other'\nack_deadline = '600s'\nsinks = ['out']\n";
    let receiver = Receiver::start(&format!("{SMALL_BUDGET}{other}{}{FILE_SINK}", route(""))).await;
    let stall = async |_| {
        Push::new().path("/other").begin(&receiver.address, "Content-Length: 1040000").await.unwrap()
    };
    let _stalled = join_all((0..8).map(stall)).await;
    assert_eq!(receiver.health("live").await, 200);
    receiver.stored(&Push::of("x".repeat(500_000))).await;
}

#[tokio::test]
async fn large_bodies_with_no_length_wait_for_memory_and_do_not_crowd_each_other_out() {
    let budget = "server.max_body = '8 MiB'\nserver.max_outstanding_bytes = '25 MiB'\n";
    let receiver = Receiver::start(&format!(
        "{budget}{}{FILE_SINK}",
        route("format = 'unwrapped'\ncodec = 'bytes'\nack_deadline = '25s'")
    ))
    .await;
    let send = async |_| {
        let mut stream = Push::new().begin(&receiver.address, "Transfer-Encoding: chunked").await.unwrap();
        stream
            .write_all(format!("400000\r\n{}\r\n0\r\n\r\n", "x".repeat(0x40_0000)).as_bytes())
            .await
            .unwrap();
        Push::answer(&mut stream).await.0
    };
    assert_eq!(join_all((0..6).map(send)).await, [204; 6]);
}

#[tokio::test]
async fn streams_that_wait_for_memory_do_not_starve_those_on_their_connection_that_have_it() {
    let receiver =
        Receiver::start(&format!("{SMALL_BUDGET}{}{FILE_SINK}", route("ack_deadline = '25s'"))).await;
    let endpoint = endpoint(&receiver.url(), &Transport { http2: true, ..Transport::default() });
    assert!(endpoint.push(&Message::new(None, "opens the connection")).await.is_ack());
    let answers = join_all((0..18).map(|_| endpoint.push(&Message::new(None, "x".repeat(700_000))))).await;
    assert!(answers.iter().all(|answer| answer.is_ack()), "{answers:?}");
}

#[tokio::test]
async fn a_sink_that_is_down_is_refused_at_once_logged_once_and_soon_tried_again() {
    let api = Destination::start().await;
    api.judge(|_| 500);
    let receiver = Receiver::start(
        &(route("ack_deadline = '600s'") + &api.sink("out", "retries = 1000\nbatch.max_messages = 1")),
    )
    .await;
    // With so many retries and so long a deadline, only the breaker can end these.
    for _ in 0..3 {
        assert_eq!(join_all((0..5).map(async |_| receiver.push(&Push::new()).await)).await, [503; 5]);
    }
    api.judge(|_| 200);
    until("it is tried again", async || receiver.push(&Push::new()).await == 204).await;
    receiver.logs(r#""event":"sink_recovered""#).await;
    assert_eq!(receiver.log().matches(r#""event":"breaker_opened""#).count(), 1);
}
