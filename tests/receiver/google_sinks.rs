//! The `pubsub` and `bigquery` sinks, and Google's ID tokens on the `http` sink.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn the_http_sink_signs_with_an_id_token_for_the_services_address() {
    let (api, signed) = (Destination::start().await, token(issuer(), &json!({})));
    let (audience, answer) = (api.mock.url.trim_end_matches('/').to_owned(), signed.clone());
    let metadata = Mock::start(move |request| {
        let path = percent_encoding::percent_decode_str(&request.path).decode_utf8().unwrap();
        assert!(path.contains(&format!("/identity?audience={audience}&")), "{path}");
        Reply::with(200, "Metadata-Flavor: Google\r\n", &answer)
    })
    .await;
    for (headers, name) in
        [("", "authorization"), ("headers.Authorization = 'own'", "x-serverless-authorization")]
    {
        let workspace =
            Workspace::new(&(route("") + &api.sink("out", &format!("id_token = true\n{headers}")))).await;
        let receiver = workspace
            .with_env("GCE_METADATA_HOST", &metadata.url["http://".len()..metadata.url.len() - 1])
            .serve()
            .await;
        assert_eq!([receiver.push(&Push::new()).await, receiver.push(&Push::new()).await], [204; 2]);
        assert!(api.drain().iter().all(|request| request.headers[name] == format!("Bearer {signed}")));
    }
    assert_eq!(metadata.requests(), 2);
}

mod with_servers {
    use futures_util::future::join_all;

    use super::*;

    const SINK: &str = "type = 'pubsub'\ntopic = 'projects/p/topics/orders'\n";

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_message_is_republished_with_its_attributes_and_key_kept_or_computed() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        let proxy = GrpcProxy::start(&emulator).await;
        let tokens = Mock::start(|_| access_token("granted")).await;
        let push = Push::of(r#" {"id":"a"} "#).id(7).field("orderingKey", "k");
        let push = push.field("attributes", json!({ "env": "prod", "googclient_schemaname": "s" }));
        let workspace = Workspace::new(&format!("{}[sinks.out]\n{SINK}", route(""))).await;
        assert_eq!(
            workspace.with_env("PUBSUB_EMULATOR_HOST", &proxy.address).serve().await.push(&push).await,
            204
        );
        let kept = emulator.drain("orders").remove(0);
        let attributes = ["env", "source_googclient_schemaname", "pushweir_message_id"]
            .map(|key| &kept["attributes"][key]);
        assert_eq!(
            json!([kept["data"], kept["orderingKey"], attributes]),
            json!([r#" {"id":"a"} "#, "k", ["prod", "s", "7"]])
        );

        let computed = "ordering_key = 'data.id'\nattributes = '{\"was\": attributes.env}'\ncredentials_file = 'key.json'";
        let workspace = Workspace::new(&format!(
            "{}[sinks.out]\n{SINK}endpoint = 'http://{}'\n{computed}",
            route(""),
            proxy.address
        ))
        .await;
        workspace.write("key.json", user_credentials(&tokens.url));
        let receiver = workspace.serve().await;
        assert_eq!([receiver.push(&push).await, receiver.push(&Push::of(r#"{"id":1}"#)).await], [204, 422]);
        let made = emulator.drain("orders").remove(0);
        assert_eq!(
            json!([made["orderingKey"], made["attributes"]["was"], made["attributes"]["env"]]),
            json!(["a", "prod", null])
        );
        assert_eq!(proxy.state.lock().authorization, "Bearer granted");
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_bad_message_costs_neither_its_neighbours_nor_its_ordering_key() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        let proxy = GrpcProxy::start(&emulator).await;
        let sink = format!(
            "[sinks.out]\n{SINK}endpoint = 'http://{}'\nbatch = {{ linger = '1s', max_messages = 12 }}",
            proxy.address
        );
        let receiver = Receiver::start(&(route("") + &sink)).await;
        let push = |n: usize| {
            Push::of(if n.is_multiple_of(6) { "poison" } else { "good" })
                .field("orderingKey", if n < 6 { n.to_string() } else { String::new() })
        };
        let statuses = join_all((0..12).map(async |n| receiver.push(&push(n)).await)).await;
        assert_eq!(statuses, [[422, 204, 204, 204, 204, 204]; 2].concat());
        assert_eq!(
            (receiver.push(&Push::new().field("orderingKey", "0")).await, emulator.drain("orders").len()),
            (204, 11)
        );
    }

    #[tokio::test]
    #[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
    async fn a_topic_takes_full_messages_as_a_quarantine_and_a_missing_one_is_blocked() {
        let emulator = Emulator::start_with_subscription(json!({})).await;
        let proxy = GrpcProxy::start(&emulator).await;
        let config = format!(
            "{}{FILE_SINK}[sinks.bad]\n{SINK}endpoint = 'http://{}'",
            route("codec = 'json'\nquarantine = 'bad'\nack_deadline = '60s'"),
            proxy.address
        );
        let receiver = Receiver::start(&config).await;
        let full: serde_json::Map<_, _> = (0..100).map(|n| (format!("k{n}"), "v".into())).collect();
        for push in [
            Push::of("{oops"),
            Push::of("{oops").field("attributes", full.clone()),
            Push::of("x".repeat(9_990_000)).field("attributes", full),
        ] {
            assert_eq!(receiver.push(&push).await, 204);
        }
        let mut messages = emulator.drain("orders");
        messages.sort_by_key(|message| message["data"].as_str().unwrap().len());
        assert!(
            messages[0]["attributes"]["pushweir_reason"]
                .as_str()
                .unwrap()
                .starts_with("the payload is not JSON")
        );
        assert_eq!(
            json!([messages[0]["data"], messages[1]["attributes"]["pushweir_shape"]]),
            json!(["{oops", "record"])
        );
        assert_eq!(messages[2]["data"].as_str().unwrap().len(), 9_990_000);

        let receiver = Receiver::start(&config.replace("topics/orders", "topics/gone")).await;
        assert_eq!(receiver.push(&Push::of("{oops")).await, 503);
        receiver.logs("gcloud pubsub topics create projects/p/topics/gone").await;
    }

    #[cfg(feature = "bigquery")]
    #[tokio::test]
    #[ignore = "needs Python's gRPC: run tests/servers/run"]
    async fn bigquery_takes_every_type_once_the_table_is_made_as_the_log_says() {
        let mut fake = Fake::bigquery();
        let sink = format!(
            "[sinks.out]\ntype = 'bigquery'\ndataset = 'p.d'\nendpoint = 'http://{}'\nbatch = {{ linger = '1s', max_messages = 4 }}",
            fake.address
        );
        let whole = "[[routes]]\nname = 'whole'\npath = '/whole'\nsinks = ['out']\n";
        let receiver =
            Receiver::start(&format!("{whole}{}{EVERY_TYPE}{sink}", route("table = 'orders'"))).await;
        assert_eq!(receiver.push(&Push::of(EVERY_VALUE)).await, 503);
        receiver.logs("CREATE TABLE").await;
        assert_eq!(receiver.run("doctor CONFIG --no-subscriptions").await.status, Some(1));
        let log = receiver.log();
        let sql = log[log.find("CREATE TABLE").unwrap()..].split_inclusive(')').next().unwrap();

        fake.ask(json!({ "do": "create", "sql": sql.replace("`int` INT64", "`int` STRING") }));
        let (status, body) = Push::of(EVERY_VALUE).send(&receiver.address).await;
        assert!(status == 503 && body.contains("sink_blocked"), "{body}");
        for sql in [sql, BIGQUERY_MESSAGES] {
            fake.ask(json!({ "do": "create", "sql": sql }));
        }
        until("the sink works", async || receiver.push(&Push::new().path("/whole")).await == 204).await;
        let pushes = [
            Push::of(EVERY_VALUE),
            Push::of(r#"{"text":"poison"}"#),
            Push::new().path("/whole"),
            Push::new().path("/whole"),
        ];
        assert_eq!(join_all(pushes.iter().map(|push| receiver.push(push))).await, [204, 422, 204, 204]);
        let tables = fake.ask(json!({ "do": "show" }));
        let row = ["text", "int", "float", "decimal", "bool", "timestamp", "json", "bytes"]
            .map(|column| &tables["orders"][0][column]);
        assert_eq!(
            json!(row),
            json!([
                "é",
                -7,
                1.5,
                "12.500000000",
                true,
                "2026-01-02 03:04:05.000006+00:00",
                r#"{"a":[1]}"#,
                r"b'\xff'"
            ])
        );
        assert_eq!(
            [&tables["orders"], &tables["messages"]].map(|rows| rows.as_array().unwrap().len()),
            [1, 3]
        );
        assert_eq!(receiver.run("doctor CONFIG --no-subscriptions").await.status, Some(0));
    }
}
