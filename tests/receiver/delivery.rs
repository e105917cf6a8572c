//! An ack means stored: fan-out, duplicates, quarantine and order.

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::harness::*;

const BOTH: &str = "[[routes]]\nname = 'main'\nsinks = ['out', 'api']\n";

#[tokio::test]
async fn subscriptions_on_one_path_reach_their_own_sinks() {
    let orders = "[[routes]]\nname = 'orders'\nsubscriptions = ['orders-*']\ntopic = 'projects/p/topics/t'\nsinks = ['out', 'bad']\n";
    let receiver = Receiver::start(&format!("{orders}{}{FILE_SINK}{QUARANTINE}", route(""))).await;
    for (id, subscription) in [(1, "orders-eu"), (2, "audit")] {
        assert_eq!(receiver.push(&Push::new().id(id).subscription(subscription)).await, 204);
    }
    assert_eq!(ids(&receiver.records("out")), ["1", "2"]);
    assert_eq!(ids(&receiver.records("bad")), ["1"]);
    assert_eq!(receiver.records("bad")[0]["topic"], "projects/p/topics/t");
}

#[tokio::test]
async fn a_redelivery_writes_only_what_is_missing() {
    let api = Destination::start().await;
    api.judge(|_| 500);
    api.mock.stall(true);
    let receiver = Receiver::start(&format!("{BOTH}{FILE_SINK}{}", api.sink("api", "retries = 0"))).await;
    let push = Push::new();
    let release = async {
        until("the file has it", async || !receiver.read("out.ndjson").is_empty()).await;
        api.mock.stall(false);
    };
    assert_eq!(tokio::join!(receiver.push(&push), release).0, 503);
    api.judge(|_| 200);
    assert_eq!(receiver.push(&push).await, 204);
    assert_eq!((receiver.records("out").len(), api.records().len()), (1, 1));
    assert_eq!(receiver.push(&push).await, 204);
    assert_eq!(
        (receiver.records("out").len(), api.records().len()),
        (2, 2),
        "a replay after the ack goes through"
    );
}

#[tokio::test]
async fn a_write_outlasts_its_request_and_the_redelivery_shares_it() {
    let api = Destination::start().await;
    api.mock.stall(true);
    let receiver = Receiver::start(&(route("ack_deadline = '2s'") + &api.sink("out", ""))).await;
    let push = Push::new();
    assert_eq!(receiver.push(&push).await, 503);
    assert_eq!(receiver.push(&push).await, 503);
    api.mock.stall(false);
    assert_eq!(receiver.push(&push).await, 204);
    assert_eq!((api.mock.requests(), api.records().len()), (1, 1));
}

#[tokio::test]
async fn no_write_starts_for_a_sender_that_has_hung_up() {
    let api = Destination::start().await;
    api.mock.stall(true);
    let receiver = Receiver::start(&format!(
        "{BOTH}ack_deadline = '600s'\n{FILE_SINK}{}",
        api.sink("api", "concurrency = 1")
    ))
    .await;
    let gives_up = async {
        until("the first write", async || api.mock.requests() == 1).await;
        let push = Push::new().id(2);
        let mut stream =
            push.begin(&receiver.address, &format!("Content-Length: {}", push.body().len())).await.unwrap();
        stream.write_all(&push.body()).await.unwrap();
        until("the second is queued", async || receiver.read("out.ndjson").lines().count() == 2).await;
        stream.shutdown().await.unwrap();
        assert_eq!(Push::answer(&mut stream).await.0, 0);
        api.mock.stall(false);
    };
    let first = Push::new().id(1);
    assert_eq!(tokio::join!(receiver.push(&first), gives_up).0, 204);
    assert_eq!(receiver.push(&Push::new().id(3)).await, 204);
    assert_eq!(ids(&api.records()), ["1", "3"]);
}

#[tokio::test]
async fn a_window_drops_duplicates_but_not_other_messages_with_the_same_id() {
    let receiver = Receiver::start(&(route("dedup_window = '10m'") + FILE_SINK)).await;
    let first = Push::new().id(1);
    let later = first.clone().field("publishTime", "2026-05-05T00:00:00Z");
    for push in [&first, &first, &first.clone().subscription("other"), &later] {
        assert_eq!(receiver.push(push).await, 204);
    }
    assert_eq!(receiver.records("out").len(), 3);
}

#[tokio::test]
async fn what_one_sink_rejects_is_quarantined_for_that_sink_alone() {
    let api = Destination::start().await;
    api.behave(|_| (false, Reply::with(422, "", "classified is not a number")));
    let receiver =
        Receiver::start(&format!("{BOTH}quarantine = 'bad'\n{FILE_SINK}{QUARANTINE}{}", api.sink("api", "")))
            .await;
    receiver.stored(&Push::of("hi").field("attributes", json!({ "k": "v" }))).await;
    let record = &receiver.records("bad")[0];
    assert_eq!((&record["data_base64"], &record["attributes"]), (&json!("aGk="), &json!({ "k": "v" })));
    let error = &record["error"];
    assert_eq!(
        (&error["route"], &error["stage"], &error["sinks"]),
        (&json!("main"), &json!("sink"), &json!(["api"]))
    );
    assert!(
        error["reason"].as_str().unwrap().ends_with("422 Unprocessable Entity: classified is not a number")
    );
    receiver.logs(r#""event":"message_quarantined""#).await;
    assert!(!receiver.log().contains("classified"), "a destination's reply can quote the payload");
}

#[tokio::test]
async fn a_message_that_no_quarantine_takes_is_nacked() {
    let quarantine = Destination::start().await;
    let receiver = Receiver::start(
        &(route("codec = 'json'\nquarantine = 'bad'") + FILE_SINK + &quarantine.sink("bad", "retries = 0")),
    )
    .await;
    for status in [500, 401, 400] {
        quarantine.judge(move |_| status);
        assert_eq!(receiver.push(&Push::of("{oops").id(1)).await, 503);
    }
}

#[tokio::test]
async fn one_ordering_key_never_has_two_writes_in_progress() {
    let api = Destination::start().await;
    api.mock.stall(true);
    let receiver =
        Receiver::start(&(route("ack_deadline = '2s'") + &api.sink("out", "concurrency = 8"))).await;
    let keyed = |id, key| Push::new().id(id).field("orderingKey", key);
    assert_eq!(receiver.push(&keyed(1, "a")).await, 503);
    let same_key = keyed(2, "a");
    let other_key = keyed(3, "b");
    assert_eq!(join_all([receiver.push(&same_key), receiver.push(&other_key)]).await, [503, 503]);
    assert_eq!(api.mock.requests(), 2, "the second message of key a must wait for the first");
    api.mock.stall(false);
    assert_eq!(receiver.push(&same_key).await, 204);
    assert_eq!(ids(&api.records()).into_iter().filter(|&id| id != "3").collect::<Vec<_>>(), ["1", "2"]);
}

#[tokio::test]
async fn a_second_receiver_cannot_write_the_same_file() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let second = receiver.run("serve CONFIG").await;
    assert!(second.status == Some(1) && second.stderr.contains("locked by another writer"), "{second:?}");
}

#[tokio::test]
async fn an_idle_file_rotates_by_age() {
    let receiver = Receiver::start(&format!("{}{FILE_SINK}rotate.age = '1s'", route(""))).await;
    assert_eq!(receiver.push(&Push::new().id(1)).await, 204);
    let rotated = || {
        let names = std::fs::read_dir(receiver.path(""))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name.starts_with("out.2")).collect::<Vec<_>>()
    };
    until("a rotation", async || !rotated().is_empty()).await;
    assert_eq!(ids(&json_lines(&receiver.read(&rotated()[0]))), ["1"]);
    assert_eq!(receiver.read("out.ndjson"), "");
}
