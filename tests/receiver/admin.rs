//! The admin port: status, pause, and who may use it.

use serde_json::json;

use crate::harness::*;

const TOKEN: &str = "0123456789abcdef";

fn two_routes(api: &Destination) -> String {
    let broken = "[[routes]]\nname = 'broken'\nsubscriptions = ['broken']\nsinks = ['api']\n";
    format!(
        "{broken}{}{FILE_SINK}{QUARANTINE}{}",
        route("codec = 'json'\nquarantine = 'bad'"),
        api.sink("api", "")
    )
}

#[tokio::test]
async fn the_status_says_what_is_wrong_and_what_to_do_and_the_log_says_it_once() {
    let api = Destination::start().await;
    api.judge(|_| 401);
    let receiver = Receiver::start(&two_routes(&api)).await;
    assert_eq!(receiver.status().await["routes"][1]["state"], "waiting");
    for _ in 0..20 {
        assert_eq!(receiver.push(&Push::of(r#""classified""#)).await, 204);
        assert_eq!(receiver.push(&Push::new().subscription("broken")).await, 503);
    }
    assert_eq!(receiver.push(&Push::of("classified").id(7)).await, 204);
    assert_eq!(receiver.push(&Push::new().token("junk")).await, 401);

    let status = receiver.status().await;
    let broken = &status["routes"][0];
    let main = &status["routes"][1];
    let sink = &status["sinks"][0];
    assert_eq!(
        json!([main["state"], main["acks"]["stored"], main["acks"]["quarantined"], main["ack_share"]]),
        json!(["consuming", 20, 1, 1.0])
    );
    assert_eq!(
        json!([broken["state"], broken["nacks"], sink["name"], sink["health"]]),
        json!(["failing", { "sink_blocked": 20 }, "api", "blocked"])
    );
    assert!(broken["last_failure"]["message"].as_str().unwrap().contains("check the sink's credentials"));
    let recent = &status["recent"];
    assert_eq!(
        json!([
            recent["refusals"][0]["status"],
            recent["refusals"][1]["count"],
            recent["quarantined"][0]["message_id"]
        ]),
        json!([401, 20, "7"])
    );
    assert!(
        recent["tail"].is_null() && !status.to_string().contains("classified"),
        "payloads are not shown unasked"
    );

    receiver.logs("well-formed").await;
    let log = receiver.log();
    assert_eq!(
        [r#""event":"route_failing""#, "the route is consuming"].map(|change| log.matches(change).count()),
        [1, 1]
    );
    assert!(log.lines().count() < 10, "{log}");
}

#[tokio::test]
async fn a_wrong_audience_from_a_routes_own_account_fails_it_and_an_unknown_account_does_not() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    for (email, state) in [("stranger@example.com", "waiting"), (ACCOUNT, "failing")] {
        assert_eq!(
            receiver
                .push(&Push::new().token(&token(issuer(), &json!({ "email": email, "aud": "typo" }))))
                .await,
            401
        );
        assert_eq!(receiver.status().await["routes"][0]["state"], state);
    }
}

#[tokio::test]
async fn the_tail_shows_the_latest_stored_records_once_it_is_turned_on() {
    let receiver = Receiver::start(&format!("admin.tail = 2\n{}{FILE_SINK}", route(""))).await;
    for data in ["one", "two", &"é".repeat(5000)] {
        receiver.stored(&Push::of(data)).await;
    }
    let tail = receiver.status().await["recent"]["tail"].as_array().unwrap().clone();
    assert_eq!(
        tail.iter().map(|row| row["data"].as_str().unwrap()).collect::<Vec<_>>(),
        [&format!("{}…", "é".repeat(500)), "two"]
    );
}

#[tokio::test]
async fn a_route_or_all_can_be_paused_and_resumed() {
    let api = Destination::start().await;
    let receiver = Receiver::start(&two_routes(&api)).await;
    for (action, expected) in [
        ("routes/main/pause", [503, 204]),
        ("pause", [503, 503]),
        ("routes/broken/resume", [503, 204]),
        ("resume", [204, 204]),
    ] {
        assert_eq!(receiver.admin(Push::post(&format!("/api/{action}"))).await.0, 204);
        assert_eq!(
            [receiver.push(&Push::new()).await, receiver.push(&Push::new().subscription("broken")).await],
            expected,
            "{action}"
        );
    }
    assert_eq!(receiver.admin(Push::post("/api/routes/unknown/pause")).await.0, 404);
    assert_eq!(receiver.records("out").len(), 1);
}

#[tokio::test]
async fn on_loopback_foreign_names_and_other_sites_posts_are_refused() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let own_origin = format!("http://{}", receiver.admin_address());
    for (request, status) in [
        (Push::get("/").header("Host", "localhost:1"), 200),
        (Push::get("/api/status").header("Host", "rebound.example"), 403),
        (Push::get("/metrics").header("Host", "127.0.0.1.rebound.example"), 403),
        (Push::get("/api/pause"), 404),
        (Push::post("/api/pause").header("Origin", "https://other.example"), 403),
        (Push::post("/api/pause").header("Origin", "null"), 403),
        (Push::post("/api/pause").header("Sec-Fetch-Site", "same-site"), 403),
        (Push::post("/api/resume").header("Origin", &own_origin), 204),
    ] {
        assert_eq!(receiver.admin(request).await.0, status);
    }
    assert_eq!(receiver.push(&Push::get("/metrics")).await, 405, "the push port has none of it");
    receiver.stored(&Push::new()).await;
}

#[tokio::test]
async fn on_another_address_all_but_the_metrics_needs_the_token() {
    let config = |token: &str| format!("admin.listen = '0.0.0.0:0'\n{token}\n{}{FILE_SINK}", route(""));
    let without = Receiver::start(&config("")).await;
    let with = Receiver::start(&config(&format!("admin.token = '{TOKEN}'"))).await;
    let password =
        base64::Engine::encode(&base64::engine::general_purpose::STANDARD, format!("anyone:{TOKEN}"));
    for (request, statuses) in [
        (Push::get("/metrics").header("Host", "pod.example"), [200, 200]),
        (Push::get("/"), [403, 401]),
        (Push::post("/api/pause"), [403, 401]),
        (Push::get("/api/status").token(&TOKEN[1..]), [403, 401]),
        (Push::get("/api/status").token(TOKEN), [403, 200]),
        (Push::get("/").header("Authorization", &format!("Basic {password}")), [403, 200]),
        (Push::post("/api/pause").token(TOKEN).header("Sec-Fetch-Site", "cross-site"), [403, 403]),
    ] {
        assert_eq!([without.admin(request.clone()).await.0, with.admin(request).await.0], statuses);
    }
}

#[tokio::test]
async fn pushes_are_served_when_the_default_admin_port_is_taken() {
    // If this fails, something else has taken it.
    let _taken = std::net::TcpListener::bind("127.0.0.1:9464");
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    workspace.write("base.toml", workspace.read("base.toml").replace("admin.listen = '127.0.0.1:0'", ""));
    let receiver = workspace.serve().await;
    receiver.logs(r#""event":"admin_port_unavailable""#).await;
    receiver.stored(&Push::new()).await;
}

#[tokio::test]
async fn after_too_many_unusable_messages_in_a_row_they_stay_in_pubsub_until_a_usable_one() {
    let receiver = Receiver::start(
        &(route("codec = 'json'\nquarantine = 'bad'\nfail_after = 2") + FILE_SINK + QUARANTINE),
    )
    .await;
    for (data, status) in [("x", 204), ("x", 204), ("x", 422), ("x", 422), ("1", 204), ("x", 204)] {
        assert_eq!(receiver.push(&Push::of(data)).await, status);
    }
    assert_eq!(receiver.records("bad").len(), 3);
}
