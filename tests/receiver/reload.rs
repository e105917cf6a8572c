//! SIGHUP and `--watch`.

use std::cell::Cell;

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

async fn reload(receiver: &Receiver, config: &str) {
    let outcomes = || {
        [r#""event":"config_reloaded""#, r#""event":"config_reload_failed""#]
            .map(|text| receiver.log().matches(text).count())
    };
    let before = outcomes();
    receiver.write("pushweir.toml", config);
    receiver.signal(Signal::HUP);
    until("the reload ends", async || outcomes() != before).await;
}

#[tokio::test]
async fn sinks_change_under_load_with_nothing_nacked_lost_or_doubled() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let sent = Cell::new(0);
    let is_over = Cell::new(false);
    let load = join_all((0..8).map(async |_| {
        while !is_over.get() {
            assert_eq!(receiver.push(&Push::new()).await, 204);
            sent.set(sent.get() + 1);
        }
    }));
    let changes = async {
        for sink in [
            format!("{FILE_SINK}batch.max_messages = 2"),
            format!("{FILE_SINK}sync = false"),
            "[[routes".into(),
            FILE_SINK.replace("out.ndjson", "base.toml/cannot-be-opened"),
            FILE_SINK.replace("out.ndjson", "new.ndjson"),
            FILE_SINK.into(),
        ] {
            reload(&receiver, &(route("") + &sink)).await;
            let is_bad = !sink.contains(".ndjson");
            assert_eq!(receiver.status().await["reload_error"].is_string(), is_bad, "{sink}");
            let target = sent.get() + 30;
            until("more pushes", async || sent.get() >= target).await;
        }
        is_over.set(true);
    };
    tokio::join!(load, changes);
    assert!(!receiver.records("new").is_empty());
    assert_eq!(receiver.records("out").len() + receiver.records("new").len(), sent.get());
    assert_eq!(receiver.status().await["routes"][0]["acks"]["stored"], sent.get(), "counts outlive a reload");
}

#[tokio::test]
async fn a_request_in_flight_finishes_on_the_sink_that_it_began_with() {
    let old = Destination::start().await;
    let new = Destination::start().await;
    old.mock.stall(true);
    let receiver = Receiver::start(&(route("ack_deadline = '600s'") + &old.sink("out", ""))).await;
    let change = async {
        until("it is in flight", async || old.mock.requests() == 1).await;
        reload(&receiver, &(route("") + &new.sink("out", ""))).await;
        assert_eq!(receiver.push(&Push::new().id(2)).await, 204);
        old.mock.stall(false);
    };
    assert_eq!(tokio::join!(async { receiver.push(&Push::new().id(1)).await }, change).0, 204);
    assert_eq!((ids(&old.records()), ids(&new.records())), (vec!["1"], vec!["2"]));
}

#[tokio::test]
async fn what_a_sink_has_stored_is_remembered_unless_its_destination_changes() {
    let api = Destination::start().await;
    api.judge(|_| 422);
    let config = |file: &str| {
        format!("[[routes]]\nname = 'main'\nsinks = ['out', 'api']\n{file}\n{}", api.sink("api", ""))
    };
    let receiver = Receiver::start(&config(FILE_SINK)).await;
    let push = Push::new();
    for (file, stored) in [
        (FILE_SINK.into(), (1, 0)),
        (format!("{FILE_SINK}retries = 1"), (1, 0)),
        (FILE_SINK.replace("out.nd", "new.nd"), (1, 1)),
    ] {
        reload(&receiver, &config(&file)).await;
        assert_eq!(receiver.push(&push).await, 422);
        assert_eq!((receiver.records("out").len(), receiver.records("new").len()), stored);
    }
}

#[tokio::test]
async fn an_account_that_is_removed_loses_its_cached_token_and_a_pause_in_the_file_holds() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    receiver.stored(&Push::new()).await;
    reload(&receiver, &(route("service_accounts = ['new@example.com']") + FILE_SINK)).await;
    assert_eq!(receiver.push(&Push::new()).await, 403);
    receiver.stored(&Push::new().token(&token(issuer(), &json!({ "email": "new@example.com" })))).await;
    assert_eq!(receiver.keys.0.requests(), 1, "the keys outlive a reload");

    reload(&receiver, &(route("paused = true") + FILE_SINK)).await;
    assert_eq!(
        [receiver.admin(Push::post("/api/routes/main/resume")).await.0, receiver.push(&Push::new()).await],
        [409, 503]
    );
    reload(&receiver, &(route("") + FILE_SINK)).await;
    receiver.stored(&Push::new()).await;
}

#[tokio::test]
async fn a_new_admin_token_ends_the_old_one() {
    let old = "0000000000000000";
    let new = "1111111111111111";
    let config = |token| format!("admin.token = '{token}'\n{}{FILE_SINK}", route(""));
    let receiver = Receiver::start(&config(old)).await;
    reload(&receiver, &config(new)).await;
    let status = async |token| receiver.admin(Push::get("/api/status").token(token)).await.0;
    assert_eq!([status(old).await, status(new).await], [401, 200]);
}

/// Kubernetes swaps a link to a directory, and touches no file that the program has opened.
#[tokio::test]
async fn watch_follows_a_mounted_configuration_and_its_secrets() {
    let api = Destination::start().await;
    let workspace = Workspace::new("").await;
    let mount = |workspace: &Workspace, version: &str, topic: &str, secret: &str| {
        std::fs::create_dir(workspace.path(version)).unwrap();
        let sink = api.sink("out", "headers.X-Key = { file = 'secret' }");
        workspace.write(
            &format!("{version}/config.toml"),
            route(&format!("topic = 'projects/p/topics/{topic}'")) + &sink,
        );
        workspace.write(&format!("{version}/secret"), secret);
        std::os::unix::fs::symlink(version, workspace.path("next")).unwrap();
        std::fs::rename(workspace.path("next"), workspace.path("mount")).unwrap();
    };
    mount(&workspace, "1", "first", "old");
    let command = workspace.command("serve -c base.toml -c mount/config.toml --watch");
    let receiver = workspace.start(command).await;
    for (version, topic, secret) in [("2", "first", "new"), ("3", "second", "new")] {
        mount(&receiver, version, topic, secret);
        until("the change is taken up", async || {
            assert_eq!(receiver.push(&Push::new()).await, 204);
            let request = api.drain().remove(0);
            request.headers["x-key"] == secret && request.text().contains(topic)
        })
        .await;
    }
}

#[tokio::test]
async fn watch_follows_the_imports_of_a_schema() {
    let workspace = Workspace::new(&(route("codec = 'protobuf'\nschema = 'a.proto'") + FILE_SINK)).await;
    let import = |field: &str| format!("syntax = 'proto3'; message B {{ int32 {field} = 1; }}");
    workspace.write("a.proto", "syntax = 'proto3'; import 'b.proto'; message A { B b = 1; }");
    workspace.write("b.proto", import("before"));
    let command = workspace.command("serve CONFIG --watch");
    let receiver = workspace.start(command).await;
    receiver.write("b.proto", import("after"));
    until("the change is taken up", async || {
        assert_eq!(receiver.push(&Push::of([0x0A, 2, 0x08, 7])).await, 204);
        receiver.read("out.ndjson").contains(r#""after":7"#)
    })
    .await;
}
