//! Push subscriptions of Google's emulator, made and managed by pushweir's own commands.

mod with_servers {
    use serde_json::{Value, json};

    use crate::harness::*;

    const SHORT_BACKOFF: &str = "apply.min_backoff = '10ms'\napply.max_backoff = '20ms'\n";

    /// A receiver that has applied the route `main` to an empty emulator.
    struct Deployment {
        emulator: Emulator,
        receiver: Receiver,
    }

    fn build_config(route_keys: &str, sink: &str) -> String {
        route(&format!("topic = 'projects/p/topics/orders'\n{route_keys}")) + sink
    }

    impl Deployment {
        async fn start(route_keys: &str, sink: &str) -> Self {
            let emulator = Emulator::start().await;
            let workspace = emulator.create_workspace(&build_config(route_keys, sink)).await;
            let [port] = free_ports();
            let base = format!(
                "server.listen = '127.0.0.1:{port}'\nadmin.listen = '127.0.0.1:0'\n\
                 auth.mode = 'none'\npubsub.url = 'http://127.0.0.1:{port}'\n"
            );
            workspace.write("base.toml", base);
            let command = workspace.command("serve CONFIG --apply");
            let receiver = workspace.start(command).await;
            receiver.logs("finished with the subscriptions").await;
            Self { emulator, receiver }
        }

        async fn assert_prints(&self, command: &str, status: i32, expected: &str) {
            let run = self.receiver.run(&format!("{command} CONFIG")).await;
            let has_expected = run.stdout.contains(expected) || run.stderr.contains(expected);
            assert!(run.status == Some(status) && has_expected, "{command}: {run:?}");
        }

        fn publish(&self, data: &str) -> String {
            self.emulator.publish("orders", &[Emulator::build_message(data, "")]).remove(0)
        }

        async fn wait_for_records(&self, record_count: usize) -> Vec<Value> {
            let count_records = || self.receiver.read("out.ndjson").matches('\n').count();
            until(&format!("{record_count} records are stored"), async || count_records() >= record_count)
                .await;
            self.receiver.records("out")
        }

        fn get_subscription(&self) -> Value {
            self.emulator.call("GET subscriptions/pushweir-main", &Value::Null)
        }
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn apply_creates_the_topics_and_follows_a_changed_route_and_a_second_one_changes_nothing() {
        let deployment = Deployment::start("", FILE_SINK).await;
        let push_config = json!({ "pushEndpoint": deployment.receiver.url() });
        assert_eq!(deployment.get_subscription()["pushConfig"], push_config);
        deployment.assert_prints("subscriptions apply", 0, "Nothing to change.").await;
        deployment.assert_prints("doctor", 0, "it matches the route").await;
        let message_id = deployment.publish(r#"{"id":7}"#);
        let record = deployment.wait_for_records(1).await.remove(0);
        assert_eq!(
            json!([record["message_id"], record["subscription"], record["data"]]),
            json!([message_id, "projects/p/subscriptions/pushweir-main", { "id": 7 }])
        );

        let route_keys =
            "ack_deadline = '30s'\napply = { max_attempts = 7, retention = '20d', expiry = '30d' }";
        deployment.receiver.write("pushweir.toml", build_config(route_keys, FILE_SINK));
        deployment.assert_prints("doctor", 1, "its ack deadline is 10s and the route's is 30s").await;
        deployment
            .assert_prints("subscriptions apply", 0, "update projects/p/subscriptions/pushweir-main")
            .await;
        deployment.assert_prints("subscriptions apply", 0, "Nothing to change.").await;
        assert_eq!(deployment.get_subscription()["deadLetterPolicy"]["maxDeliveryAttempts"], 7);

        deployment.receiver.write("pushweir.toml", build_config("apply.filter = 'attributes:a'", FILE_SINK));
        deployment.assert_prints("subscriptions apply --replace --yes", 0, "delete projects/p/").await;
        deployment.assert_prints("subscriptions apply", 0, "Nothing to change.").await;
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn doctor_reports_what_is_missing_and_its_fixes_do_not_target_google_cloud() {
        let deployment = Deployment::start("", FILE_SINK).await;
        deployment.emulator.call("DELETE subscriptions/pushweir-main.dead-letter", &Value::Null);
        deployment.assert_prints("doctor", 1, "has no subscription, so dead letters are lost").await;
        deployment.emulator.call("DELETE topics/pushweir-main.dead-letter", &Value::Null);
        deployment.assert_prints("doctor", 1, "pushweir-main.dead-letter does not exist").await;
        let endpoint = format!(
            "$ (export CLOUDSDK_API_ENDPOINT_OVERRIDES_PUBSUB=http://{}/ ",
            deployment.emulator.address
        );
        deployment.assert_prints("doctor", 1, &endpoint).await;
        deployment
            .assert_prints("subscriptions apply", 0, "create projects/p/topics/pushweir-main.dead")
            .await;
        deployment.assert_prints("doctor", 0, "it matches the route").await;

        let with_tokens = deployment.emulator.create_workspace(&build_config("", FILE_SINK)).await;
        let run = with_tokens.run("doctor CONFIG").await;
        assert!(run.status == Some(1) && run.stdout.contains("the emulator sends no token"), "{run:?}");
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn nacked_pushes_are_redelivered_and_each_ordering_key_is_stored_in_order() {
        let api = Destination::start().await;
        let mut request_count = 0;
        api.judge(move |_| {
            request_count += 1;
            if [2, 9, 15].contains(&request_count) { 500 } else { 200 }
        });
        let route_keys = format!("codec = 'json'\napply.ordered = true\n{SHORT_BACKOFF}");
        let deployment =
            Deployment::start(&route_keys, &api.sink("out", "retries = 0\nbatch.max_messages = 1")).await;
        let build_message =
            |index: usize| Emulator::build_message(index.to_string(), ["even", "odd"][index % 2]);
        deployment.emulator.publish("orders", &Vec::from_iter((0..20).map(build_message)));
        until("all are stored", async || api.records().len() >= 20).await;
        let (even, odd): (Vec<_>, Vec<_>) = api
            .records()
            .iter()
            .map(|record| record["data"].as_u64().unwrap())
            .partition(|index| index % 2 == 0);
        assert_eq!([even, odd], [0, 1].map(|first| Vec::from_iter((first..20).step_by(2))));
        assert_eq!(api.mock.requests(), 23);
        deployment.receiver.logs("refused").await;
        deployment
            .assert_prints("subscriptions seek pushweir-main now --yes", 1, "the emulator cannot seek")
            .await;
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn an_unwrapped_push_keeps_its_id_and_attributes() {
        let deployment = Deployment::start("format = 'unwrapped'", FILE_SINK).await;
        let mut message = Emulator::build_message(r#"{"id":7}"#, "");
        message["attributes"] = json!({ "env": "prod" });
        let message_ids = deployment.emulator.publish("orders", &[message]);
        let record = deployment.wait_for_records(1).await.remove(0);
        assert_eq!(
            json!([record["message_id"], record["attributes"], record["data"]]),
            json!([message_ids[0], { "env": "prod" }, { "id": 7 }])
        );
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_paused_subscription_keeps_its_messages_until_it_is_resumed() {
        let deployment = Deployment::start(SHORT_BACKOFF, FILE_SINK).await;
        let pushing = deployment.get_subscription();
        deployment.assert_prints("subscriptions pause main", 0, "is paused").await;
        deployment.assert_prints("subscriptions pause main", 0, "is already paused").await;
        deployment.assert_prints("subscriptions apply", 0, "Nothing to change.").await;
        deployment.assert_prints("subscriptions list", 0, "paused    main").await;
        deployment.assert_prints("doctor", 0, "$ pushweir subscriptions resume main").await;
        let message_id = deployment.publish("waiting");
        let call = |verb: &str, body| {
            deployment.emulator.call(&format!("POST subscriptions/pushweir-main:{verb}"), &body)
        };
        let received = call("pull", json!({ "maxMessages": 1 }))["receivedMessages"][0].take();
        assert_eq!(received["deliveryAttempt"], 1);
        call("modifyAckDeadline", json!({ "ackIds": [received["ackId"]], "ackDeadlineSeconds": 0 }));
        assert_eq!(deployment.receiver.read("out.ndjson"), "");
        deployment.assert_prints("subscriptions resume main", 0, "is pushing").await;
        assert_eq!(ids(&deployment.wait_for_records(1).await), [message_id]);
        assert_eq!(deployment.get_subscription(), pushing);
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_seek_to_a_snapshot_or_a_time_pushes_the_later_messages_again() {
        let deployment = Deployment::start("", FILE_SINK).await;
        let first_id = deployment.publish("first");
        deployment.wait_for_records(1).await;
        let time_after_first = jiff::Timestamp::now();
        let second_id = deployment.publish("second");
        deployment.wait_for_records(2).await;
        deployment
            .assert_prints(&format!("subscriptions seek pushweir-main {time_after_first} --yes"), 0, "is at")
            .await;
        deployment.wait_for_records(3).await;

        deployment
            .assert_prints("subscriptions snapshot create pushweir-main before", 0, "is kept until")
            .await;
        deployment.assert_prints("subscriptions snapshot list", 0, "before    orders").await;
        let third_id = deployment.publish("third");
        deployment.wait_for_records(4).await;
        deployment
            .assert_prints("subscriptions seek pushweir-main --snapshot before --yes", 0, "is at")
            .await;
        let records = deployment.wait_for_records(5).await;
        assert_eq!(ids(&records), [&first_id, &second_id, &second_id, &third_id, &third_id]);
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn an_unusable_message_is_dead_lettered_and_can_be_drained_through_a_corrected_route() {
        let route_keys = format!("codec = 'json'\napply.max_attempts = 5\n{SHORT_BACKOFF}");
        let deployment = Deployment::start(&route_keys, FILE_SINK).await;
        deployment.publish("not JSON");
        let corrected_sink = FILE_SINK.replace("out.ndjson", "drained.ndjson");
        deployment.receiver.write("pushweir.toml", build_config("codec = 'text'", &corrected_sink));
        let drain = "pull pushweir-main.dead-letter --route main -n 1 --idle 60s";
        deployment.assert_prints(drain, 0, "1  stored").await;
        let record = deployment.receiver.records("drained").remove(0);
        assert_eq!(record["subscription"], "projects/p/subscriptions/pushweir-main");
        assert_eq!(record["attributes"]["CloudPubSubDeadLetterSourceDeliveryCount"], "5");
        assert_eq!(deployment.receiver.read("out.ndjson"), "");
    }
}
