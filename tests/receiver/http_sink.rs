//! What the `http` sink puts on the wire.

use serde_json::{Value, json};

use crate::harness::*;

async fn sent(more: &str, push: &Push) -> Request {
    let api = Destination::start().await;
    let workspace =
        Workspace::new(&(route("") + &api.sink("out", more))).await.with_env("API_AUTH", "Bearer from-env");
    workspace.write("secret", "\u{feff}from-file\r\n");
    assert_eq!(workspace.serve().await.push(push).await, 204);
    api.stored().remove(0)
}

#[tokio::test]
async fn secret_headers_and_gzip_reach_the_destination() {
    let more = "gzip = true\nheaders = { Authorization = { env = 'API_AUTH' }, X-Key = { file = 'secret' }, X-Team = 'blue' }";
    let request = sent(more, &Push::new().id(1)).await;
    let headers = ["authorization", "x-key", "x-team", "content-encoding", "content-type"]
        .map(|name| &request.headers[name]);
    assert_eq!(headers, ["Bearer from-env", "from-file", "blue", "gzip", "application/x-ndjson"]);
    assert_eq!(ids(&json_lines(request.text())), ["1"]);
}

#[tokio::test]
async fn an_array_of_data_holds_text_as_a_string() {
    let request = sent("format = 'array'\nshape = 'data'", &Push::of("two\nlines")).await;
    assert_eq!(
        (request.text(), request.headers["content-type"].as_str()),
        (r#"["two\nlines"]"#, "application/json")
    );
}

#[tokio::test]
async fn a_single_message_has_the_same_idempotency_key_on_any_instance() {
    let (push, more) = (Push::of([0xFF, 0]), "format = 'single'\nshape = 'data'");
    let (first, again, other) =
        tokio::join!(sent(more, &push), sent(more, &push), async { sent(more, &Push::new()).await });
    assert_eq!(
        (&first.body[..], first.headers["content-type"].as_str()),
        (&[0xFF, 0][..], "application/octet-stream")
    );
    assert_eq!(first.headers["idempotency-key"], again.headers["idempotency-key"]);
    assert_ne!(first.headers["idempotency-key"], other.headers["idempotency-key"]);
}

#[tokio::test]
async fn a_push_handler_gets_what_pubsub_sent_but_not_its_token() {
    let push = Push::new().field("attributes", json!({ "k": "v" })).field("orderingKey", "key");
    let request = sent("shape = 'envelope'", &push).await;
    let [forwarded, original] =
        [&request.body, &push.body()].map(|body| serde_json::from_slice::<Value>(body).unwrap());
    assert_eq!(forwarded, original);
    assert!(!request.headers.contains_key("authorization"));
}

#[tokio::test]
async fn only_pubsubs_ack_codes_count_from_a_push_handler() {
    let handler = Destination::start().await;
    let receiver = Receiver::start(
        &(route("quarantine = 'bad'") + QUARANTINE + &handler.sink("out", "shape = 'envelope'\nretries = 0")),
    )
    .await;
    for (status, expected) in
        [(200, 204), (203, 503), (201, 204), (400, 503), (202, 204), (422, 503), (204, 204)]
    {
        handler.judge(move |_| status);
        assert_eq!(receiver.push(&Push::new()).await, expected, "{status}");
    }
    assert_eq!(receiver.read("bad.ndjson"), "");
}

#[tokio::test]
async fn a_redirect_is_not_followed_and_a_secret_url_is_not_logged() {
    let (api, login) = (Destination::start().await, Mock::start(|_| Reply::status(200)).await);
    let location = format!("Location: {}\r\n", login.url);
    api.behave(move |_| (false, Reply::with(307, &location, "")));
    let receiver = Receiver::start(&format!(
        "{}[sinks.out]\ntype = 'http'\nretries = 0\nurl = '{}?key=classified'",
        route(""),
        api.mock.url
    ))
    .await;
    assert_eq!((receiver.push(&Push::new()).await, login.requests()), (503, 0));
    api.behave(|_| (false, Reply::Cut("")));
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("a sink is failing").await;
    assert!(!receiver.log().contains("classified"));
}

#[tokio::test]
async fn a_retry_after_past_the_deadline_is_a_nack_and_no_further_request() {
    let api = Destination::start().await;
    api.behave(|_| (false, Reply::with(429, "Retry-After: 50\r\n", "")));
    let receiver = Receiver::start(&(route("") + &api.sink("out", ""))).await;
    assert_eq!([receiver.push(&Push::new()).await, receiver.push(&Push::new()).await], [429, 429]);
    assert_eq!(api.mock.requests(), 1);
}

#[tokio::test]
async fn the_statuses_that_reject_can_be_chosen() {
    let api = Destination::start().await;
    let receiver =
        Receiver::start(&(route("") + &api.sink("out", "reject_statuses = [409]\nretries = 0"))).await;
    for (status, expected) in [(409, 422), (400, 503)] {
        api.judge(move |_| status);
        assert_eq!(receiver.push(&Push::new()).await, expected);
    }
}

#[tokio::test]
async fn a_success_whose_body_is_a_page_or_an_error_is_a_nack() {
    const HTML: &str = "Content-Type: text/html\r\n";
    for (keys, headers, body, expected) in [
        ("", "", "\u{feff}\n<!DOCTYPE html><title>Sign in</title>", 503),
        ("", "", r#"{"errors":true}"#, 503),
        ("", HTML, "OK", 204),
        ("shape = 'envelope'", HTML, "<p>OK</p>", 204),
        ("", "", r#"{"accepted":1,"error":"none"}"#, 204),
        ("", "Content-Type: application/xml\r\n", "<stored/>", 204),
        ("shape = 'envelope'", "", r#"{"error":"invalid message"}"#, 204),
        ("check_response = false", HTML, "<p>Stored</p>", 204),
    ] {
        let api = Destination::start().await;
        api.behave(move |_| (false, Reply::with(200, headers, body)));
        let sink = api.sink("out", &format!("retries = 0\n{keys}"));
        let receiver = Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await;
        assert_eq!(receiver.push(&Push::new()).await, expected, "{keys} {body}");
        assert_eq!(receiver.read("bad.ndjson"), "");
    }
}

#[tokio::test]
async fn a_time_attribute_over_max_event_age_is_renamed() {
    let push = Push::of(r#"{"n":1.10,"timestamp":"2020-01-01T00:00:00Z"}"#);
    let request = sent("format = 'array'\nshape = 'data'\nmax_event_age = '17h'", &push).await;
    assert_eq!(request.text(), r#"[{"n":1.10,"original_timestamp":"2020-01-01T00:00:00Z"}]"#);
}

#[tokio::test]
async fn a_record_over_max_record_size_is_rejected_and_not_sent() {
    let api = Destination::start().await;
    let sink = api.sink("out", "format = 'single'\nshape = 'data'\nmax_record_size = 4");
    let receiver = Receiver::start(&(route("") + &sink)).await;
    assert_eq!(receiver.push(&Push::of("1234")).await, 204);
    assert_eq!(receiver.push(&Push::of("12345")).await, 422);
    assert_eq!(api.mock.requests(), 1);
    receiver.logs("max_record_size of 4 bytes").await;
}
