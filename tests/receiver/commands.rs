//! `demo`, `check`, `keygen`, `push`, and a program with a sink of its own.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::*;

/// A receiver that trusts a key from `keygen`, with a wrapped and an unwrapped route.
async fn local_receiver(more: &str) -> Receiver {
    let auth = "[auth]\nkeys_url = 'pushweir-keys.json'\naudience = 'local'\nservice_accounts = ['push@local.example']\n";
    let raw = "[[routes]]\nname = 'raw'\npath = '/raw'\nformat = 'unwrapped'\nsinks = ['out']\n";
    let workspace = Workspace::new(&format!("{auth}{raw}{}{FILE_SINK}", route(more))).await;
    assert_eq!(workspace.run("keygen").await.status, Some(0));
    workspace.serve().await
}

#[tokio::test]
async fn the_demo_needs_nothing_and_leaves_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let workspace = Workspace::new("").await.with_env("TMPDIR", scratch.path().to_str().unwrap());
    let run = workspace.run("demo").await;
    assert!(run.status == Some(0) && run.stdout.contains("acks          1000"), "{run:?}");
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
    assert_eq!(
        workspace.run("--version").await.stdout,
        concat!("pushweir ", env!("CARGO_PKG_VERSION"), "\n")
    );
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Workspace::new("").await.run(&format!("completions {shell}")).await.stdout;
        assert!(script.contains("quarantine") && script.contains("no-auth"), "{shell}");
    }
}

#[tokio::test]
async fn the_demos_curl_line_works() {
    let mut demo = Workspace::new("")
        .await
        .command("demo --stay")
        .current_dir("/")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines().map_while(Result::ok);
    let words = shlex::split(&lines.find(|line| line.starts_with("curl ")).unwrap()).unwrap();
    let [_, _, url, _, header, _, body] = &words[..] else { panic!("{words:?}") };
    let ((name, value), address) = (header.split_once(": ").unwrap(), url.split('/').nth(2).unwrap());
    let status = Push::raw(body.as_str()).header(name, value).send(address).await.0;
    rustix::process::kill_process(rustix::process::Pid::from_child(&demo), rustix::process::Signal::INT)
        .unwrap();
    assert_eq!((status, demo.wait().unwrap().code()), (204, Some(0)));
}

#[tokio::test]
async fn check_is_offline_and_reports_every_error_with_its_line() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    let run = workspace.run("check CONFIG").await;
    assert!(run.status == Some(0) && run.stdout.contains("-> out (file)"), "{run:?}");
    assert!(!workspace.path("out.ndjson").exists() && workspace.keys.0.requests() == 0);
    workspace.write("pushweir.toml", route("codec = 'jsno'") + "[sinks.out]\ntype = 'flie'");
    for command in ["check CONFIG", "serve CONFIG"] {
        let run = workspace.run(command).await;
        assert_eq!(run.status, Some(2));
        assert!(
            ["pushweir.toml:4:", "pushweir.toml:6:", "file, http"]
                .iter()
                .all(|part| run.stderr.contains(part)),
            "{run:?}"
        );
    }
}

#[tokio::test]
async fn push_sends_every_format_over_both_versions_of_http() {
    let receiver = local_receiver("").await;
    for (format, path) in
        [("wrapped", ""), ("cloudevent", ""), ("structured", ""), ("unwrapped", "raw"), ("bare", "raw")]
    {
        for version in ["", "--http2"] {
            let flags =
                format!("--audience local --format {format} {version} --attribute k=v=w --ordering-key key");
            let run = receiver
                .run_with_input(&format!("push http://{}/{path} {flags}", receiver.address), "{\"a\":1}\n")
                .await;
            assert_eq!(run.status, Some(0), "{run:?}");
            let record = receiver.records("out").pop().unwrap();
            assert_eq!(record["data"], json!({ "a": 1 }));
            let metadata = json!([record["attributes"], record["ordering_key"], record["subscription"]]);
            let sent = json!([{ "k": "v=w" }, "key", "projects/local/subscriptions/local"]);
            assert_eq!(metadata, if format == "bare" { json!([{}, null, null]) } else { sent }, "{format}");
            assert_eq!(record["topic"].is_string(), matches!(format, "cloudevent" | "structured"));
        }
    }
}

#[tokio::test]
async fn push_redelivers_counts_nacks_and_dead_letters_and_fails() {
    let receiver = local_receiver("codec = 'json'").await;
    receiver.write("mixed.jsonl", "\u{feff}{\"a\":1}\r\n\r\n{oops\r\n[2]\r\n");
    let run = receiver
        .run(&format!(
            "push {} mixed.jsonl --audience local --backoff off --max-attempts 3 --json",
            receiver.url()
        ))
        .await;
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!(
        json!([run.status, report["acks"], report["nacks"], report["dead_letters"]]),
        json!([1, 2, { "422": 3 }, 1])
    );
    assert!(report["latency_ms"]["p99"].as_f64().unwrap() > 0.0 && run.stderr.contains("not JSON"));
    assert_eq!(receiver.records("out")[0]["delivery_attempt"], 1);
}

#[tokio::test]
async fn push_generates_load_of_the_given_size() {
    let receiver = local_receiver("").await;
    let run =
        receiver.run(&format!("push {} --audience local --generate 300 --size 2KB", receiver.url())).await;
    assert!(run.status == Some(0) && run.stdout.contains("acks          300"), "{run:?}");
    assert!(receiver.records("out").iter().all(|record| record["data"].to_string().len() == 2000));
}

#[tokio::test]
async fn keygen_overwrites_no_key_and_push_names_what_is_missing() {
    let workspace = Workspace::new("").await;
    let url = &workspace.keys.0.url;
    assert!(workspace.run(&format!("push {url}")).await.stderr.contains("pushweir keygen"));
    assert_eq!(workspace.run("keygen").await.status, Some(0));
    let key = workspace.read("pushweir-key.pem");
    assert_eq!((workspace.run("keygen").await.status, workspace.read("pushweir-key.pem")), (Some(2), key));
    let run = workspace.run(&format!("push {url} missing.json")).await;
    assert!(run.status == Some(2) && run.stderr.contains("missing.json"), "{run:?}");
}

#[tokio::test]
async fn the_example_program_adds_a_sink_type_in_under_eighty_lines() {
    assert!(include_str!("../../examples/custom_sink.rs").lines().count() < 80);
    let mut workspace = Workspace::new(include_str!("../../examples/custom_sink.toml")).await;
    workspace.program = workspace.program.with_file_name("examples/custom_sink");
    assert!(workspace.program.exists(), "`cargo test` builds it, as does `cargo build --examples`");
    let (receiver, push) = (workspace.serve().await, Push::new().id(7));
    assert_eq!([receiver.push(&push).await, receiver.push(&push).await], [204, 204]);
    let files = std::fs::read_dir(receiver.path("data/inbox")).unwrap();
    let text: String = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert_eq!(ids(&json_lines(&text)), ["7"]);
}
