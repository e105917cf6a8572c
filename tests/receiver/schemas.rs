//! Schema revisions that a route does not list, and so fetches from Pub/Sub.

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const AVRO_ROUTE: &str = "codec = 'avro'\ntopic = 'projects/p/topics/orders'\nquarantine = 'bad'\n";
/// The longs 2 and 99.
const PAYLOAD: [u8; 3] = [4, 198, 1];

/// A record of longs.
fn build_definition(field_names: &[&str]) -> String {
    let fields: Vec<_> =
        field_names.iter().map(|name| json!({ "name": name, "type": "long", "default": 0 })).collect();
    json!({ "type": "record", "name": "Order", "fields": fields }).to_string()
}

/// [`PAYLOAD`] in the writer's revision, which has `quantity` first.
fn get_expected_data() -> Value {
    json!({ "quantity": 2, "price": 99 })
}

fn build_revision_reply(schema_type: &str, definition: &str) -> Reply {
    json_reply(200, &json!({ "type": schema_type, "definition": definition, "revisionId": "a1" }))
}

/// Has only `projects/p/schemas/orders@a1`, which is the topic's schema.
fn serve_schema(request: &Request) -> Reply {
    match request.path.as_str() {
        "/v1/projects/p/schemas/orders@a1?view=FULL" | "/v1/projects/p/schemas/orders?view=FULL" => {
            build_revision_reply("AVRO", &build_definition(&["quantity", "price"]))
        }
        "/v1/projects/p/topics/orders" => {
            json_reply(200, &json!({ "schemaSettings": { "schema": "projects/p/schemas/orders" } }))
        }
        _ => json_reply(
            404,
            &json!({ "error": { "code": 404, "status": "NOT_FOUND", "message": "not found" } }),
        ),
    }
}

fn deny_schema(request: &Request) -> Reply {
    if request.path.contains("/schemas/") { Reply::status(403) } else { serve_schema(request) }
}

fn build_push(schema_name: &str, revision_id: &str) -> Push {
    let attributes =
        json!({ "googclient_schemaname": schema_name, "googclient_schemarevisionid": revision_id });
    Push::of(PAYLOAD).field("attributes", attributes)
}

fn build_order_push() -> Push {
    build_push("projects/p/schemas/orders", "a1")
}

fn build_config(route_keys: &str, service: &Mock) -> String {
    format!("{}{FILE_SINK}{QUARANTINE}[pubsub]\nendpoint = '{}'\n", route(route_keys), service.url)
}

/// `swapped.avsc` reads [`PAYLOAD`] without an error, and with its fields swapped.
async fn create_workspace(config: &str) -> Workspace {
    let workspace = Workspace::new(config).await;
    workspace.write("swapped.avsc", build_definition(&["price", "quantity"]));
    workspace
}

async fn start_receiver(route_keys: &str, service: &Mock) -> Receiver {
    create_workspace(&build_config(route_keys, service)).await.serve().await
}

async fn assert_nacked_for_schema(receiver: &Receiver, push: &Push) {
    let (status, body) = push.send(&receiver.address).await;
    assert!(status == 503 && body.contains("no_schema"), "{status} {body}");
    assert_eq!(receiver.read("out.ndjson") + &receiver.read("bad.ndjson"), "");
}

#[tokio::test]
async fn concurrent_messages_share_one_fetch_whose_result_survives_a_reload() {
    let service = Mock::start(serve_schema).await;
    let receiver = start_receiver(&format!("{AVRO_ROUTE}schema = 'swapped.avsc'"), &service).await;
    service.stall(true);
    let pushes = join_all((0..20).map(async |_| receiver.push(&build_order_push()).await));
    let release = async {
        until("the fetch starts", async || service.requests() > 0).await;
        // A message that needs no fetch does not wait.
        assert_eq!(receiver.stored(&Push::of(PAYLOAD)).await["data"], json!({ "price": 2, "quantity": 99 }));
        service.stall(false);
    };
    assert_eq!(tokio::join!(pushes, release).0, [204; 20]);
    assert!(receiver.records("out")[1..].iter().all(|record| record["data"] == get_expected_data()));

    receiver.write("pushweir.toml", build_config(AVRO_ROUTE, &service));
    receiver.signal(Signal::HUP);
    receiver.logs("reloaded the").await;
    assert_eq!(receiver.stored(&build_order_push()).await["data"], get_expected_data());
    assert_eq!(service.requests(), 1);
}

#[tokio::test]
async fn a_denied_fetch_keeps_messages_in_pubsub_until_the_permission_is_granted() {
    let service = Mock::start(deny_schema).await;
    let receiver = start_receiver(&format!("{AVRO_ROUTE}schema = 'swapped.avsc'"), &service).await;
    let push = build_order_push();
    for _ in 0..30 {
        assert_nacked_for_schema(&receiver, &push).await;
    }
    assert!(service.requests() < 15, "a failure is cached");
    receiver.logs("pubsub.schemas.get, as in roles/pubsub.viewer").await;
    service.answer(serve_schema);
    until("the message is stored", async || receiver.push(&push).await == 204).await;
    assert_eq!(receiver.records("out")[0]["data"], get_expected_data());
}

#[tokio::test]
async fn a_reply_that_is_not_the_revision_is_a_nack() {
    let definition = build_definition(&["quantity", "price"]);
    let other_revision = json!({ "type": "AVRO", "definition": definition, "revisionId": "b2" });
    for (reply, expected_log) in [
        (Reply::status(404), "HTTP 404"),
        (Reply::status(401), "no credentials that Pub/Sub accepts"),
        (Reply::with(302, "Location: /v1/projects/p/schemas/orders\r\n", ""), "HTTP 302"),
        (Reply::Cut("HTTP/1.1 200"), "unreachable"),
        (json_reply(200, &json!({})), "missing field"),
        (json_reply(200, &other_revision), "another revisionId"),
        (build_revision_reply("AVRO", &(definition.clone() + &" ".repeat(2 << 20))), "longer than"),
        (build_revision_reply("AVRO", "{"), "definition cannot be used"),
        (build_revision_reply("PROTOCOL_BUFFER", &definition), "change the codec"),
    ] {
        let service = Mock::start(move |_| reply.clone()).await;
        let receiver = start_receiver(AVRO_ROUTE, &service).await;
        assert_nacked_for_schema(&receiver, &build_order_push()).await;
        receiver.logs(expected_log).await;
    }
}

#[tokio::test]
async fn a_slow_fetch_outlives_its_message_and_serves_the_redelivery() {
    let service = Mock::start(serve_schema).await;
    service.stall(true);
    let receiver = start_receiver(&format!("{AVRO_ROUTE}ack_deadline = '1s'"), &service).await;
    let push = build_order_push();
    assert_nacked_for_schema(&receiver, &push).await;
    service.stall(false);
    until("the message is stored", async || receiver.push(&push).await == 204).await;
    assert_eq!(service.requests(), 1);
}

#[tokio::test]
async fn a_message_cannot_choose_the_project_or_the_path() {
    let service = Mock::start(serve_schema).await;
    let receiver = start_receiver(AVRO_ROUTE, &service).await;
    // The push claims a subscription in this project.
    assert_nacked_for_schema(&receiver, &build_push("projects/example-project/schemas/orders", "a1")).await;
    receiver.logs("is not that of the route's topic or subscriptions").await;
    let malformed = [
        ("projects/p/schemas/../topics/orders", "a1"),
        ("projects/p/schemas/..", "a1"),
        ("projects/p/schemas/orders:commit", "a1"),
        ("projects/p/schemas/orders", "a1/../../x"),
        ("projects/p/schemas/orders", "a1?view=BASIC"),
        ("projects/p/schemas/orders", ""),
    ];
    for (schema_name, revision_id) in malformed {
        assert_eq!(receiver.push(&build_push(schema_name, revision_id)).await, 204);
    }
    assert_eq!(receiver.records("bad").len(), malformed.len());
    assert_eq!(service.requests(), 0);

    service.answer(|request| {
        assert_eq!(request.path, "/v1/projects/p/schemas/a%252F..%252Fb@a1?view=FULL");
        build_revision_reply("AVRO", &build_definition(&["quantity", "price"]))
    });
    receiver.stored(&build_push("projects/p/schemas/a%2F..%2Fb", "a1")).await;
}

#[tokio::test]
async fn the_project_is_that_of_the_routes_subscriptions() {
    let service = Mock::start(serve_schema).await;
    for (subscriptions, default_project, expected_status) in [
        ("['projects/p/subscriptions/*', 'projects/example-project/subscriptions/orders']", "other", 204),
        ("['orders']", "p", 204),
        ("['projects/example-project/subscriptions/orders']", "p", 503),
        ("['projects/*/subscriptions/orders']", "other", 503),
    ] {
        let config = build_config(&format!("codec = 'avro'\nsubscriptions = {subscriptions}"), &service);
        let receiver =
            Workspace::new(&config).await.with_env("GOOGLE_CLOUD_PROJECT", default_project).serve().await;
        assert_eq!(receiver.push(&build_order_push()).await, expected_status, "{subscriptions}");
    }
}

#[tokio::test]
async fn a_listed_revision_or_a_stale_message_needs_no_fetch() {
    let service = Mock::start(serve_schema).await;
    let receiver =
        start_receiver(&format!("{AVRO_ROUTE}revisions.b2 = 'swapped.avsc'\nmax_age = '1h'"), &service).await;
    assert_eq!(receiver.push(&build_order_push()).await, 204);
    let fresh = build_push("projects/p/schemas/orders", "b2")
        .field("publishTime", jiff::Timestamp::now().to_string());
    assert_eq!(receiver.stored(&fresh).await["data"]["price"], 2);
    assert_eq!(service.requests(), 0);
}

#[tokio::test]
async fn a_fetch_uses_the_credentials_of_the_pubsub_section() {
    let token_server = Mock::start(|_| access_token("granted")).await;
    let service = Mock::start(|request| match request.headers.get("authorization") {
        Some(header) if header == "Bearer granted" => serve_schema(request),
        _ => Reply::status(401),
    })
    .await;
    let workspace =
        Workspace::new(&(build_config(AVRO_ROUTE, &service) + "credentials_file = 'key.json'")).await;
    workspace.write("key.json", user_credentials(&token_server.url));
    workspace.serve().await.stored(&build_order_push()).await;
}

#[tokio::test]
async fn a_fetched_proto_imports_well_known_types_but_no_local_file() {
    let build_reply = |import: &str| {
        let definition =
            format!("syntax = 'proto3'; import '{import}'; message Order {{ int32 quantity = 1; }}");
        build_revision_reply("PROTOCOL_BUFFER", &definition)
    };
    let service = Mock::start(move |_| build_reply("local.proto")).await;
    let receiver = start_receiver(&AVRO_ROUTE.replace("avro", "protobuf"), &service).await;
    receiver.write("local.proto", "syntax = 'proto3';");
    let push = build_order_push().field("data", "CAI=");
    assert_nacked_for_schema(&receiver, &push).await;
    receiver.logs("local.proto").await;
    service.answer(move |_| build_reply("google/protobuf/timestamp.proto"));
    until("the message is stored", async || receiver.push(&push).await == 204).await;
    assert_eq!(receiver.records("out")[0]["data"], json!({ "quantity": 2 }));
}

#[tokio::test]
async fn replay_fetches_the_revision_and_leaves_the_record_while_that_fails() {
    let service = Mock::start(deny_schema).await;
    let mut receiver = start_receiver(&AVRO_ROUTE.replace("avro", "json"), &service).await;
    assert_eq!(receiver.push(&build_order_push()).await, 204);
    receiver.signal(Signal::TERM);
    receiver.exit().await;
    receiver.write("pushweir.toml", build_config(&format!("{AVRO_ROUTE}schema = 'swapped.avsc'"), &service));
    let run = receiver.run("quarantine replay CONFIG").await;
    assert!(run.status == Some(1) && run.stderr.contains("pubsub.schemas.get"), "{run:?}");
    service.answer(serve_schema);
    assert_eq!(receiver.run("quarantine replay CONFIG").await.status, Some(0));
    assert_eq!(receiver.records("out")[0]["data"], get_expected_data());
}

#[tokio::test]
async fn check_stays_offline_and_names_the_revision_that_it_lacks() {
    let service = Mock::start(serve_schema).await;
    let workspace =
        create_workspace(&build_config(&format!("{AVRO_ROUTE}schema = 'swapped.avsc'"), &service)).await;
    workspace.write("push.json", build_order_push().body());
    let run = workspace.run("check CONFIG --sample push.json").await;
    assert!(
        run.stdout.contains("orders@a1 is not in the route's revisions. A receiver would fetch it"),
        "{run:?}"
    );
    assert_eq!(run.status, Some(1));
    assert_eq!(service.requests(), 0);
}

#[tokio::test]
async fn doctor_tries_the_topics_schema_and_names_the_permission() {
    let service = Mock::start(deny_schema).await;
    let workspace = Workspace::new(&build_config(AVRO_ROUTE, &service)).await;
    let get_finding = async || {
        let findings = json_lines(&workspace.run("doctor CONFIG --no-sinks --json").await.stdout);
        findings
            .into_iter()
            .find(|finding| finding["subject"].as_str().unwrap().contains("schema of"))
            .unwrap()
    };
    let finding = get_finding().await;
    assert_eq!(finding["level"], "problem");
    assert!(finding["text"].as_str().unwrap().contains("pubsub.schemas.get"), "{finding}");
    service.answer(serve_schema);
    assert_eq!(get_finding().await["level"], "ok");
}

mod with_servers {
    use super::*;

    /// The topic `orders`, whose schema has `quantity` and then `price` in its first revision.
    async fn start_emulator() -> Emulator {
        let emulator = Emulator::start().await;
        let schema = json!({ "type": "AVRO", "definition": build_definition(&["quantity", "price"]) });
        emulator.call("POST schemas?schemaId=orders", &schema);
        let settings = json!({ "schema": "projects/p/schemas/orders", "encoding": "BINARY" });
        emulator.call("PUT topics/orders", &json!({ "schemaSettings": settings }));
        emulator
    }

    /// Swaps the fields, and adds one.
    fn commit_second_revision(emulator: &Emulator) {
        let definition = build_definition(&["price", "quantity", "discount"]);
        let schema = json!({ "name": "projects/p/schemas/orders", "type": "AVRO", "definition": definition });
        emulator.call("POST schemas/orders:commit", &json!({ "schema": schema }));
    }

    fn publish_order(emulator: &Emulator, payload: &[u8]) {
        emulator.publish("orders", &[Emulator::build_message(payload, "")]);
    }

    async fn wait_for_data(workspace: &Workspace, record_count: usize) -> Vec<Value> {
        until("the records are stored", async || {
            workspace.read("out.ndjson").matches('\n').count() >= record_count
        })
        .await;
        let mut data: Vec<_> = workspace.records("out").iter().map(|record| record["data"].clone()).collect();
        data.sort_by_key(|data| data["quantity"].as_i64());
        data
    }

    /// Runs `pull --route` with a `schema` that would swap the fields.
    async fn drain_through_route(emulator: &Emulator, subscription_id: &str) -> Vec<Value> {
        let config = route(&format!("{AVRO_ROUTE}schema = 'swapped.avsc'")) + FILE_SINK + QUARANTINE;
        let workspace = emulator.create_workspace(&config).await;
        workspace.write("swapped.avsc", build_definition(&["price", "quantity"]));
        let run = workspace.run(&format!("pull {subscription_id} CONFIG --route main --count 1")).await;
        assert_eq!(run.status, Some(0), "{run:?}");
        wait_for_data(&workspace, 1).await
    }

    #[tokio::test]
    #[ignore = "needs Google's Pub/Sub emulator: run tests/servers/run"]
    async fn pushed_and_pulled_messages_are_each_read_with_their_own_revision() {
        let emulator = start_emulator().await;
        let config = format!("{}{FILE_SINK}{QUARANTINE}", route(AVRO_ROUTE));
        let mut workspace = emulator.create_workspace(&config).await;
        workspace.write(
            "base.toml",
            "server.listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\nauth.mode = 'none'",
        );
        let pushed = workspace.serve().await;
        emulator.create_subscription(
            "pushed",
            "orders",
            json!({ "pushConfig": { "pushEndpoint": pushed.url() } }),
        );
        emulator.create_subscription("pulled", "orders", json!({}));
        let pull_route = route("codec = 'avro'\npull = true\nsubscriptions = ['pulled']");
        workspace = emulator.create_workspace(&(pull_route + FILE_SINK)).await;
        let pulled = workspace.serve().await;

        publish_order(&emulator, &PAYLOAD);
        commit_second_revision(&emulator);
        publish_order(&emulator, &[20, 6, 2]);
        let expected = [get_expected_data(), json!({ "price": 10, "quantity": 3, "discount": 1 })];
        assert_eq!(wait_for_data(&pushed, 2).await, expected);
        assert_eq!(wait_for_data(&pulled, 2).await, expected);
        let run = pulled.run("doctor CONFIG --no-sinks").await;
        assert!(run.stdout.contains("was fetched with these credentials"), "{run:?}");
    }

    #[tokio::test]
    #[ignore = "needs Google's Pub/Sub emulator: run tests/servers/run"]
    async fn preview_fetches_the_revision_of_a_live_message() {
        let emulator = start_emulator().await;
        let workspace = emulator.create_workspace(&(route("codec = 'avro'") + FILE_SINK)).await;
        let publish = async {
            let list_subscriptions = || emulator.call("GET topics/orders/subscriptions", &Value::Null);
            until("preview subscribes", async || list_subscriptions()["subscriptions"].is_array()).await;
            publish_order(&emulator, &PAYLOAD);
        };
        let (run, ()) =
            tokio::join!(workspace.run("preview orders CONFIG --route main -n 1 --timeout 30s"), publish);
        assert_eq!(json_lines(&run.stdout)[0]["data"], get_expected_data(), "{run:?}");
    }

    #[tokio::test]
    #[ignore = "needs Google's Pub/Sub emulator: run tests/servers/run"]
    async fn the_revision_survives_a_pubsub_quarantine_and_a_forwarder() {
        let sinks = "[sinks.out]\ntype = 'pubsub'\ntopic = 'projects/p/topics/next'\nattributes = '{\"v\": \"2\"}'\n\
                     [sinks.bad]\ntype = 'pubsub'\ntopic = 'projects/p/topics/next'\n";
        for route_keys in ["codec = 'json'\nquarantine = 'bad'", "codec = 'bytes'"] {
            let emulator = start_emulator().await;
            emulator.create_topic("next");
            emulator.create_subscription("next", "next", json!({}));
            emulator.create_subscription("source", "orders", json!({}));
            publish_order(&emulator, &PAYLOAD);
            let workspace = emulator.create_workspace(&(route(route_keys) + sinks)).await;
            let run = workspace.run("pull source CONFIG --route main --count 1").await;
            assert_eq!(run.status, Some(0), "{run:?}");
            assert_eq!(drain_through_route(&emulator, "next").await, [get_expected_data()], "{route_keys}");
        }
    }

    #[tokio::test]
    #[ignore = "needs Google's Pub/Sub emulator: run tests/servers/run"]
    async fn doctor_warns_of_a_sink_topic_that_has_no_subscription() {
        let emulator = start_emulator().await;
        let sink = "[sinks.out]\ntype = 'pubsub'\ntopic = 'projects/p/topics/orders'";
        let workspace = emulator.create_workspace(&(route("") + sink)).await;
        let get_level = async || {
            json_lines(&workspace.run("doctor CONFIG --no-subscriptions --json").await.stdout)[0]["level"]
                .take()
        };
        assert_eq!(get_level().await, "warning");
        emulator.create_subscription("orders", "orders", json!({}));
        assert_eq!(get_level().await, "ok");
    }

    #[tokio::test]
    #[ignore = "needs Google's Pub/Sub emulator: run tests/servers/run"]
    async fn the_revision_survives_a_dead_letter_topic() {
        let emulator = start_emulator().await;
        emulator.create_topic("dead");
        emulator.create_subscription("dead", "dead", json!({}));
        let policy = json!({ "deadLetterTopic": "projects/p/topics/dead", "maxDeliveryAttempts": 5 });
        emulator.create_subscription("source", "orders", json!({ "deadLetterPolicy": policy }));
        publish_order(&emulator, &PAYLOAD);
        let pull_source = || {
            emulator.call(
                "POST subscriptions/source:pull",
                &json!({ "maxMessages": 1, "returnImmediately": true }),
            )
        };
        until("every delivery attempt is nacked", async || {
            let received = pull_source()["receivedMessages"][0].take();
            if !received.is_null() {
                let nack = json!({ "ackIds": [received["ackId"]], "ackDeadlineSeconds": 0 });
                emulator.call("POST subscriptions/source:modifyAckDeadline", &nack);
            }
            received["deliveryAttempt"] == 5
        })
        .await;
        // The emulator dead-letters a message when it would deliver it next.
        pull_source();
        assert_eq!(drain_through_route(&emulator, "dead").await, [get_expected_data()]);
    }
}

#[tokio::test]
async fn an_unwrapped_push_without_metadata_is_not_decoded_by_guess() {
    let service = Mock::start(serve_schema).await;
    let receiver =
        start_receiver(&format!("{AVRO_ROUTE}format = 'unwrapped'\nschema = 'swapped.avsc'"), &service).await;
    assert_nacked_for_schema(&receiver, &Push::raw(PAYLOAD)).await;
    receiver.logs("--push-no-wrapper-write-metadata").await;
}

#[tokio::test]
async fn revisions_that_do_not_exist_on_one_route_do_not_stop_another_routes_fetch() {
    let service = Mock::start(serve_schema).await;
    let other = format!("[[routes]]\nname = 'other'\npath = '/other'\nsinks = ['out']\n{AVRO_ROUTE}");
    let receiver = create_workspace(&(other + &build_config(AVRO_ROUTE, &service))).await.serve().await;
    let push_missing = async |index: u32| {
        receiver.push(&build_push("projects/p/schemas/orders", &format!("b{index}")).path("/other")).await
    };
    assert_eq!(join_all((0..100).map(push_missing)).await, [503; 100]);
    assert_eq!(receiver.stored(&build_order_push()).await["data"], get_expected_data());
}
