//! The checks of `doctor` that read no subscription.

use serde_json::json;

use crate::harness::*;

const TOPIC: &str = "projects/p/topics/orders";

#[tokio::test]
async fn doctor_tries_each_sink_and_writes_to_none() {
    let api = Destination::start().await;
    let pubsub = Mock::start(|request| match request.path.split('?').next().unwrap().strip_prefix("/v1/") {
        Some(TOPIC) if request.method == "GET" => json_reply(200, &json!({})),
        Some(path) if path.ends_with(":testIamPermissions") => Reply::bytes(200, "", &request.body),
        _ if request.method == "GET" => Reply::status(404),
        _ => panic!("doctor sent {} {}", request.method, request.path),
    })
    .await;
    api.judge(|request| if request.method == "OPTIONS" { 405 } else { 200 });
    let collector = Mock::start(|request| Collector::default().answer(request)).await;
    let storage =
        Mock::start(|request| (assert_eq!(request.method, "GET"), Storage::default().answer(request)).1)
            .await;
    let [closed] = free_ports();
    let cases = [
        (format!("type = 'http'\nurl = '{}'", api.mock.url), "ok"),
        (format!("type = 'http'\nurl = 'http://127.0.0.1:{closed}'"), "problem"),
        (format!("type = 'splunk'\nurl = '{}'\ntoken = 'token'", collector.url), "warning"),
        (format!("type = 'splunk'\nurl = '{}'\ntoken = 'classified'", collector.url), "problem"),
        (
            format!("type = 'splunk'\nurl = '{}'\ntoken = 'token'\nacknowledge = true", collector.url),
            "problem",
        ),
        (format!("type = 'object'\nurl = 'gs://bucket'\nendpoint = '{}'", storage.url), "ok"),
        (format!("type = 'object'\nurl = 'gs://gone'\nendpoint = '{}'", storage.url), "problem"),
        (format!("type = 'pubsub'\ntopic = '{TOPIC}'\nendpoint = '{}'", pubsub.url), "ok"),
        (format!("type = 'pubsub'\ntopic = '{TOPIC}2'\nendpoint = '{}'", pubsub.url), "problem"),
        (format!("type = 'postgres'\nurl = 'postgres://u@127.0.0.1:{closed}/d'"), "problem"),
        ("type = 'sqlite'\npath = 'new/out.db'".into(), "ok"),
        ("type = 'file'\npath = 'base.toml/out'".into(), "problem"),
    ];
    let sinks: String =
        cases.iter().enumerate().map(|(at, (keys, _))| format!("[sinks.s{at:02}]\n{keys}\n")).collect();
    let names = json!((0..cases.len()).map(|at| format!("s{at:02}")).collect::<Vec<_>>());
    let workspace = Workspace::new(&format!("[[routes]]\nname = 'main'\nsinks = {names}\n{sinks}")).await;
    let run = workspace.run("doctor CONFIG --no-subscriptions --json").await;
    let levels: Vec<_> = json_lines(&run.stdout).iter().map(|finding| finding["level"].clone()).collect();
    assert_eq!(levels, cases.map(|case| case.1), "{run:?}");
    assert!(run.status == Some(1) && !run.stdout.contains("classified"));
    assert!(api.stored().is_empty() && !workspace.path("new").exists());
}

#[tokio::test]
async fn doctor_says_which_route_takes_a_token_or_why_not() {
    let other =
        "[[routes]]\nname = 'other'\npath = '/other'\nservice_accounts = ['x@y.example']\nsinks = ['out']\n";
    let workspace = Workspace::new(&format!("{other}{}{FILE_SINK}", route(""))).await;
    for (signer, claims, status, said) in [
        (issuer(), json!({}), 0, "route main\n  ok       takes it"),
        (issuer(), json!({}), 0, "route other\n  warning  403"),
        (issuer(), json!({ "aud": "elsewhere" }), 1, "sent [\"elsewhere\"], and the route expects"),
        (issuer(), json!({ "exp": 1 }), 1, "has expired"),
        (other_issuer(), json!({}), 1, "key"),
    ] {
        let signed = token(signer, &claims);
        let run = workspace
            .run_with_input("doctor CONFIG --token", &format!("\u{feff}Authorization: Bearer {signed}\r\n"))
            .await;
        assert!(
            run.status == Some(status) && run.stdout.contains(said) && !run.stdout.contains(&signed),
            "{run:?}"
        );
    }
}
