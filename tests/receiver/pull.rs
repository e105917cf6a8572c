//! Pull routes, `pushweir pull` and `preview`, against Google's emulator.

use crate::harness::*;

#[tokio::test]
async fn a_receiver_that_only_pulls_needs_no_auth_and_says_when_it_cannot_reach_pubsub() {
    let [closed] = free_ports();
    let server = "server.listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\n";
    let route = route("pull = true\nsubscriptions = ['projects/p/subscriptions/orders']");
    let workspace = Workspace::new("").await.with_env("PUBSUB_EMULATOR_HOST", &format!("127.0.0.1:{closed}"));
    workspace.write(
        "pushweir.toml",
        format!("{server}auth.keys_url = '{}'\n{route}{FILE_SINK}", workspace.keys.0.url),
    );
    let command = workspace.command("serve -c pushweir.toml");
    let mut receiver = workspace.start(command).await;
    receiver.logs("the route is failing: the subscription cannot be read: cannot reach").await;
    assert_eq!(
        (receiver.push(&Push::new()).await, receiver.health("ready").await, receiver.keys.0.requests()),
        (404, 200, 0)
    );
    receiver.signal(rustix::process::Signal::TERM);
    assert_eq!(receiver.exit().await, Some(0));
}

#[tokio::test]
async fn a_server_that_never_answers_is_not_taken_for_an_empty_subscription() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let workspace =
        Workspace::new("").await.with_env("PUBSUB_EMULATOR_HOST", &silent.local_addr().unwrap().to_string());
    let run = workspace.run("pull orders --project p --ack --idle 100ms").await;
    assert!(run.status == Some(1) && run.stderr.contains("cannot reach"), "{run:?}");
}

mod with_servers {
    use std::collections::BTreeSet;
    use std::process::Stdio;

    use rustix::process::{Pid, Signal, kill_process};
    use serde_json::json;

    use super::*;

    const PULLS: &str = "subscriptions = ['projects/p/subscriptions/orders']\npull.lease = '10s'\n";

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn none_of_10_000_is_lost_when_the_receiver_is_killed_and_the_stream_is_cut() {
        let source = PullSource::start(json!({})).await;
        let publish = |count| source.publish(&[("", r#"{"n":1}"#)], count);
        let count_deliveries = || source.proxy.state.lock().delivery_count;
        publish(9_998);
        let mut receiver = source.create_workspace(&(route(PULLS) + FILE_SINK)).await.serve().await;
        for step in 1..10 {
            until("more are acked", async || source.proxy.acked_count() >= step * 1000).await;
            if step == 3 {
                receiver.signal(Signal::KILL);
                receiver.exit().await;
                receiver.restart().await;
            } else {
                source.proxy.cut_connections();
            }
        }
        // The faults above can all miss, so one more kill comes while a message is certainly unacked.
        publish(1);
        until("a stream is open again", async || source.proxy.acked_count() == 9_999).await;
        receiver.signal(Signal::STOP);
        let earlier_count = count_deliveries();
        publish(1);
        until("the last is delivered", async || count_deliveries() > earlier_count).await;
        receiver.signal(Signal::KILL);
        receiver.exit().await;
        receiver.restart().await;
        until("all are acked", async || source.proxy.acked_count() == 10_000).await;
        assert_eq!(BTreeSet::from_iter(ids(&receiver.records("out"))).len(), 10_000);
        assert!(count_deliveries() > 10_000, "the faults had no effect");
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn while_a_sink_is_down_messages_are_held_within_the_limit_and_spend_no_attempt() {
        let source = PullSource::start(json!({})).await;
        let api = Destination::start().await;
        api.judge(|_| 500);
        source.publish(&[("", "text")], 50);
        let config = route(&format!("{PULLS}pull.max_outstanding_messages = 20")) + &api.sink("out", "");
        let _receiver = source.create_workspace(&config).await.serve().await;
        let state = &source.proxy.state;
        // Each lease for the third time, and so past its first end.
        until("leases are extended", async || state.lock().extension_count >= 150).await;
        assert_eq!(source.proxy.acked_count(), 0);
        assert_eq!(state.lock().nack_count, 0);
        assert_eq!(state.lock().max_outstanding_messages, 20);
        api.judge(|_| 200);
        until("all are acked", async || source.proxy.acked_count() == 50).await;
        assert_eq!((state.lock().delivery_count, api.records().len()), (50, 50));
        assert!(api.stored().iter().all(|request| request.text().lines().count() <= 20));
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn order_within_a_key_outlasts_failures_and_an_unusable_message_holds_up_only_its_key() {
        let source = PullSource::start(json!({ "enableMessageOrdering": true })).await;
        let api = Destination::start().await;
        let mut random = fastrand::Rng::with_seed(1);
        api.judge(move |_| if random.u8(..4) == 0 { 500 } else { 200 });
        source.publish(&[("stuck", "{oops"), ("stuck", "1")], 1);
        let message_ids = source.publish(&[("a", "1"), ("b", "2"), ("", "3")], 30);
        let config = route(&format!("{PULLS}codec = 'json'")) + &api.sink("out", "retries = 0");
        let _receiver = source.create_workspace(&config).await.serve().await;
        let is_settled = || source.proxy.acked_count() >= 90 && source.proxy.state.lock().nack_count >= 2;
        until("the rest are acked", async || is_settled()).await;
        let list_stored_ids = |key: &str| {
            let records: Vec<_> =
                api.records().into_iter().filter(|record| record["ordering_key"] == key).collect();
            ids(&records).into_iter().map(String::from).collect::<Vec<_>>()
        };
        for (offset, key) in ["a", "b"].into_iter().enumerate() {
            let expected: Vec<_> = message_ids.iter().skip(offset).step_by(3).cloned().collect();
            assert_eq!(list_stored_ids(key), expected, "{key}");
        }
        assert_eq!(list_stored_ids("stuck"), [""; 0]);
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn streams_follow_a_reload_and_a_shutdown_sends_the_last_acks() {
        let source = PullSource::start(json!({})).await;
        let config =
            |name: &str| route(&format!("subscriptions = ['{name}']\npull.parallelism = 2")) + FILE_SINK;
        let mut receiver = source.create_workspace(&config("absent")).await.serve().await;
        receiver.logs("NOT_FOUND").await;
        receiver.write("pushweir.toml", config("orders"));
        receiver.signal(Signal::HUP);
        source.publish(&[("", "text")], 200);
        until("some are stored", async || receiver.read("out.ndjson").lines().count() >= 50).await;
        receiver.signal(Signal::TERM);
        assert_eq!(receiver.exit().await, Some(0));
        let records = receiver.records("out");
        assert_eq!(source.proxy.acked_count(), records.len());
        assert_eq!(
            json!([records[0]["subscription"], records[0]["attributes"]]),
            json!(["projects/p/subscriptions/orders", { "env": "prod" }])
        );
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_stream_that_is_closed_or_refused_is_logged_and_restarted() {
        let source = PullSource::start(json!({})).await;
        let receiver = source.create_workspace(&(route(PULLS) + FILE_SINK)).await.serve().await;
        let publish_and_wait = async |acked_count| {
            source.publish(&[("", "text")], 1);
            until("the message is acked", async || source.proxy.acked_count() == acked_count).await;
        };
        publish_and_wait(1).await;
        source.proxy.close_streams();
        receiver.logs("Pub/Sub closed the stream of projects/p/subscriptions/orders; restarting it in").await;
        publish_and_wait(2).await;

        source.emulator.call("DELETE subscriptions/orders", &json!(null));
        source.proxy.cut_connections();
        receiver.logs("NOT_FOUND").await;
        source.emulator.create_subscription("orders", "orders", json!({}));
        publish_and_wait(3).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn pull_acks_only_when_told_to_and_never_more_than_it_has_written() {
        let source = PullSource::start(json!({})).await;
        // A subscription for each run, since what is in transit when one ends comes back only after its lease.
        for subscription_id in ["peek", "all", "seven", "full", "file"] {
            source.emulator.create_subscription(subscription_id, "orders", json!({}));
        }
        source.publish(&[("k", r#"{"n":1}"#)], 30);
        let workspace = source.create_workspace("").await;
        let full_disk = std::fs::File::create("/dev/full").unwrap();
        let status =
            workspace.command("pull full --ack").stdout(full_disk).stderr(Stdio::null()).status().unwrap();
        assert_eq!((status.code(), source.proxy.acked_count()), (Some(1), 0));
        for (arguments, printed, acked) in
            [("peek", 10, 0), ("all -n 50 --idle 2s", 30, 0), ("seven --ack -n 7 --batch-size 3", 7, 7)]
        {
            let run = workspace.run(&format!("pull {arguments}")).await;
            let distinct = ids(&json_lines(&run.stdout)).into_iter().collect::<BTreeSet<_>>().len();
            assert_eq!(
                (run.status, run.stdout.lines().count(), distinct, source.proxy.acked_count()),
                (Some(0), printed, printed, acked),
                "{run:?}"
            );
        }
        let run = workspace.run("pull absent").await;
        assert_eq!(run.status, Some(1));
        assert_eq!(run.stderr, "error: there is no subscription projects/p/subscriptions/absent\n");
        let file = std::fs::File::create(workspace.path("pulled")).unwrap();
        assert!(workspace.command("pull file --ack --timeout 3s").stdout(file).status().unwrap().success());
        assert_eq!((workspace.read("pulled").lines().count(), source.proxy.acked_count()), (30, 30));
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_drain_through_a_route_leaves_only_what_is_unusable() {
        let source = PullSource::start(json!({ "enableMessageOrdering": true })).await;
        let message_ids =
            source.publish(&[("", "1"), ("", "{oops"), ("k", "{oops"), ("k", "2"), ("", "3")], 1);
        let workspace = source.create_workspace(&(route("codec = 'json'") + FILE_SINK)).await;
        let run = workspace.run("pull orders CONFIG --route main --idle 2s --batch-size 2").await;
        assert!(
            run.status == Some(1) && run.stderr.contains("2  unusable: the payload is not JSON"),
            "{run:?}"
        );
        assert_eq!(
            BTreeSet::from_iter(ids(&workspace.records("out"))),
            BTreeSet::from([message_ids[0].as_str(), message_ids[4].as_str()])
        );
        assert_eq!(source.proxy.acked_count(), 2);
        assert_eq!(source.proxy.state.lock().delivery_count, 5);
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_dead_letter_is_drained_with_its_old_subscription_and_time() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        let source = |part| format!("CloudPubSubDeadLetterSource{part}");
        let time = "2020-01-02T03:04:05.678+00:00";
        let attributes = json!({ source("Subscription"): "old", source("SubscriptionProject"): "q", source("TopicPublishTime"): time });
        emulator.publish("orders", &[json!({ "attributes": attributes }), Emulator::build_message("1", "")]);
        let keys = "max_age = '1h'\nfilter = 'subscription == \"projects/q/subscriptions/old\"'";
        let workspace = emulator.create_workspace(&(route(keys) + FILE_SINK)).await;
        let run = workspace.run("pull orders CONFIG --route main -n 2").await;
        assert!(run.stderr.contains("1  filtered") && run.stderr.contains("1  stored"), "{run:?}");
        assert_eq!(workspace.records("out")[0]["publish_time"], "2020-01-02T03:04:05.678Z");
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_drain_with_a_dedup_window_stores_each_message_in_every_sink() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        emulator.publish("orders", &[Emulator::build_message("1", ""), Emulator::build_message("1", "")]);
        let route = "[[routes]]\nname = 'main'\nsinks = ['out', 'copy']\ndedup_window = '1h'\n";
        let copy = "[sinks.copy]\ntype = 'file'\npath = 'copy.ndjson'\n";
        let workspace = emulator.create_workspace(&format!("{route}{copy}{FILE_SINK}")).await;
        let run = workspace.run("pull orders CONFIG --route main -n 2").await;
        assert!(run.status == Some(0) && run.stderr.contains("2  stored"), "{run:?}");
        for sink in ["out", "copy"] {
            assert_eq!(BTreeSet::from_iter(ids(&workspace.records(sink))).len(), 2, "{sink}");
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_route_whose_server_goes_away_says_so() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        emulator.publish("orders", &[Emulator::build_message("text", "")]);
        let receiver = emulator.create_workspace(&(route(PULLS) + FILE_SINK)).await.serve().await;
        until("it is stored", async || receiver.records("out").len() == 1).await;
        drop(emulator);
        receiver.logs("the subscription cannot be read: cannot reach").await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn preview_and_infer_read_a_subscription_of_their_own_and_delete_it() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        let config = route("topic = 'projects/p/topics/orders'\ntransform = 'data.n * 2'") + FILE_SINK;
        let workspace = emulator.create_workspace(&config).await;
        let count_subscriptions =
            || emulator.call("GET subscriptions", &json!(null))["subscriptions"].as_array().unwrap().len();
        for (command, is_interrupted, shown) in [
            ("preview orders CONFIG", true, r#""outcome":"stored","sinks":["out"],"data":14}"#),
            ("preview orders -n 1", false, r#""data":{"n":7}}"#),
            ("schema infer --topic orders --count 1", false, "[tables.orders]"),
        ] {
            let out = std::fs::File::create(workspace.path("shown")).unwrap();
            let mut program =
                Running(workspace.command(command).stdout(out).stderr(Stdio::null()).spawn().unwrap());
            until("it subscribes", async || count_subscriptions() == 2).await;
            emulator.publish("orders", &[Emulator::build_message(r#"{"n":7}"#, "")]);
            until(shown, async || workspace.read("shown").contains(shown)).await;
            is_interrupted.then(|| kill_process(Pid::from_child(&program.0), Signal::INT).unwrap());
            assert_eq!((program.0.wait().unwrap().code(), count_subscriptions()), (Some(0), 1), "{command}");
        }
        assert_eq!((emulator.drain("orders").len(), workspace.path("out.ndjson").exists()), (3, false));
    }
}
