//! What arrives, and the record or the refusal that it becomes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::harness::*;

/// Each fixture has a request, and the record that it must become.
#[tokio::test]
async fn every_fixture_becomes_its_record() {
    let unwrapped = "[[routes]]\nname = 'raw'\npath = '/raw'\nformat = 'unwrapped'\nsinks = ['out']\n";
    let receiver = Receiver::start(&(route("") + unwrapped + FILE_SINK)).await;
    let paths: Vec<_> = std::fs::read_dir(project_path("fixtures/pushes"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(paths.len() >= 10);
    for path in paths {
        let fixture: toml::Table = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        let text = |key: &str| fixture.get(key).and_then(toml::Value::as_str);
        let headers = fixture.get("headers").and_then(toml::Value::as_table).into_iter().flatten();
        let push = Push::raw(text("body").unwrap()).path(text("path").unwrap_or("/push"));
        let push = headers.fold(push, |push, (name, value)| push.header(name, value.as_str().unwrap()));
        let mut record = receiver.stored(&push).await;
        assert!(record.as_object_mut().unwrap().remove("receive_time").is_some());
        assert_eq!(
            record,
            serde_json::from_str::<Value>(text("record").unwrap()).unwrap(),
            "{}",
            path.display()
        );
    }
}

#[tokio::test]
async fn every_refusal_has_its_status_and_cause_and_stores_nothing() {
    let config = format!(
        "server.max_body = '4 KiB'\n{}{FILE_SINK}",
        route("path = '/push'\nsubscriptions = ['orders']\ncodec = 'json'")
    );
    let receiver = Receiver::start(&config).await;
    for (push, status, code, cause) in [
        (Push::raw(""), 400, "bad_request", "empty"),
        (Push::raw("classified"), 400, "bad_request", "not JSON"),
        (Push::raw(r#"{"message":"classified"}"#), 400, "bad_request", "to be an object"),
        (Push::new().field("data", "%%%"), 400, "bad_request", "not base64"),
        (Push::new().field("publishTime", "classified"), 400, "bad_request", "publishTime"),
        (
            Push::raw("[]").header("Content-Type", "application/cloudevents-batch+json"),
            400,
            "bad_request",
            "batches",
        ),
        (Push::new().path("/elsewhere"), 404, "no_route", "path"),
        (Push::new().subscription("unknown"), 404, "no_route", "subscription"),
        (Push::get("/push"), 405, "wrong_method", "POST"),
        (Push::of("x".repeat(4000)), 413, "too_large", "too large"),
        (Push::of("classified"), 422, "unusable", "not JSON"),
    ] {
        let (actual, body) = push.send(&receiver.address).await;
        let body: Value = serde_json::from_str(&body).unwrap();
        assert_eq!((actual, body["error"].as_str().unwrap()), (status, code));
        assert!(body["message"].as_str().unwrap().contains(cause), "{body}");
    }
    receiver.logs("the payload is not JSON").await;
    assert!(!receiver.log().contains("classified"), "a payload is in the log");
    assert_eq!(receiver.read("out.ndjson"), "");
    receiver.stored(&Push::new().path("/p%75sh/?unknown=query")).await;
}

#[tokio::test]
async fn the_largest_message_that_pubsub_allows_is_stored_whole() {
    let receiver = Receiver::start(&(route("ack_deadline = '60s'") + FILE_SINK)).await;
    let mut data = vec![0; 10_000_000];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let record = receiver.stored(&Push::of(&data)).await;
    assert!(STANDARD.decode(record["data_base64"].as_str().unwrap()).unwrap() == data);
}

#[tokio::test]
async fn a_body_with_no_length_is_read_up_to_the_limit() {
    let receiver = Receiver::start(&format!("server.max_body = '200 KB'\n{}{FILE_SINK}", route(""))).await;
    for (size, status) in [(140_000, 204), (160_000, 413)] {
        let push = Push::of("x".repeat(size));
        let mut stream = push.begin(&receiver.address, "Transfer-Encoding: chunked").await.unwrap();
        for chunk in push.body().chunks(7000).chain([&[][..]]) {
            // The refusal may come before the last chunk.
            let _ = stream
                .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())
                .await;
        }
        assert_eq!(Push::answer(&mut stream).await.0, status);
    }
    assert_eq!(receiver.records("out")[0]["data_text"].as_str().unwrap().len(), 140_000);
}

#[tokio::test]
async fn a_body_is_taken_as_soon_as_it_comes_wherever_the_connection_pauses() {
    let receiver = Receiver::start(&(route("format = 'unwrapped'\nack_deadline = '600s'") + FILE_SINK)).await;
    let token = token(issuer(), &json!({}));
    let head = |more| {
        format!(
            "POST / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: 2\r\n{more}\r\n"
        )
    };
    let (plain, expecting) = (head(""), head("Expect: 100-continue\r\n"));
    let mut stream = BufReader::new(TcpStream::connect(&receiver.address).await.unwrap());
    for (sent, statuses) in [
        (format!("{plain}1a{plain}2a{plain}"), &["204", "204"][..]),
        (format!("3a{plain}4"), &["204"]),
        (format!("a{expecting}"), &["204", "100"]),
        ("5a".into(), &["204"]),
    ] {
        stream.write_all(sent.as_bytes()).await.unwrap();
        for status in statuses {
            let mut answer = String::new();
            while !answer.ends_with("\r\n\r\n") {
                assert!(
                    tokio::time::timeout(PATIENCE, stream.read_line(&mut answer)).await.unwrap().unwrap() > 0
                );
            }
            assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
        }
    }
    let stored: Vec<_> = receiver.records("out").iter().map(|record| record["data_text"].clone()).collect();
    assert_eq!(stored, ["1a", "2a", "3a", "4a", "5a"]);
}

#[tokio::test]
async fn a_body_that_is_cut_off_is_not_stored() {
    let receiver = Receiver::start(&(route("format = 'unwrapped'") + FILE_SINK)).await;
    for framing in ["Content-Length: 100", "Transfer-Encoding: chunked"] {
        let mut stream = Push::new().begin(&receiver.address, framing).await.unwrap();
        stream.write_all(b"4\r\nhalf\r\n").await.unwrap();
        stream.shutdown().await.unwrap();
        assert_ne!(Push::answer(&mut stream).await.0, 204);
    }
    receiver.stored(&Push::raw("whole")).await;
    assert_eq!(receiver.records("out").len(), 1);
}

#[tokio::test]
async fn each_codec_puts_the_payload_in_its_own_field() {
    for (codec, field, value) in [
        ("auto", "data_text", json!("12")),
        ("json", "data", json!(12)),
        ("text", "data_text", json!("12")),
        ("bytes", "data_base64", json!("MTI=")),
    ] {
        let receiver = Receiver::start(&(route(&format!("codec = '{codec}'")) + FILE_SINK)).await;
        assert_eq!(receiver.stored(&Push::of("12")).await[field], value);
    }
}

#[tokio::test]
async fn credential_headers_are_not_stored_and_the_log_names_them() {
    let receiver = Receiver::start(&(route("format = 'unwrapped'") + FILE_SINK)).await;
    let push = Push::raw("hi")
        .header("X-Amz-Security-Token", "classified")
        .header("X-Vault-Token", "classified")
        .header("X-Caller", "Bearer classified-0123456789")
        .header("nextPageToken", "7")
        .header("X-Exchange-Token", "classified")
        .header("purchaseToken", "p1")
        .header("secretId", "db");
    assert_eq!(
        receiver.stored(&push).await["attributes"],
        json!({ "nextpagetoken": "7", "purchasetoken": "p1", "secretid": "db" })
    );
    for name in ["x-amz-security-token", "x-vault-token", "x-caller"] {
        receiver.logs(name).await;
    }
    assert!(!receiver.log().contains("classified"));
}
