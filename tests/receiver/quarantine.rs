//! `quarantine list` and `quarantine replay`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::*;

fn quarantined(id: usize) -> String {
    let error = json!({ "route": "main", "stage": "codec", "reason": "the payload is not JSON" });
    let time = "2026-01-02T03:04:05Z";
    format!(
        "{}\n",
        json!({ "message_id": id.to_string(), "receive_time": time, "data_base64": "aGk=", "error": error })
    )
}

async fn groups(workspace: &Workspace, more: &str) -> Vec<(u64, String)> {
    let run = workspace.run(&format!("quarantine list CONFIG --json {more}")).await;
    assert_eq!(run.status, Some(0), "{run:?}");
    let group =
        |group: Value| (group["count"].as_u64().unwrap(), group["stage"].as_str().unwrap().to_owned());
    serde_json::from_str::<Vec<Value>>(&run.stdout).unwrap().into_iter().map(group).collect()
}

#[tokio::test]
async fn after_a_fix_replay_reaches_only_the_sinks_that_lack_each_message() {
    let (fussy, easy) = (Destination::start().await, Destination::start().await);
    fussy.judge(|request| if request.text().contains("poison") { 400 } else { 200 });
    let config = |codec| {
        let route = format!(
            "[[routes]]\nname = 'main'\ncodec = '{codec}'\nsinks = ['fussy', 'easy']\nquarantine = 'bad'\n"
        );
        format!(
            "{route}{QUARANTINE}rotate.size = 700\n{}{}",
            fussy.sink("fussy", "format = 'single'"),
            easy.sink("easy", "")
        )
    };
    let receiver = Receiver::start(&config("json")).await;
    for (id, data) in [(1, "{oops"), (2, "also not JSON"), (3, r#""poison""#)] {
        assert_eq!(receiver.push(&Push::of(data).id(id).field("orderingKey", "k")).await, 204);
    }
    assert_eq!(groups(&receiver, "").await, [(2, "codec".into()), (1, "sink".into())]);
    assert_eq!(
        groups(&receiver, "--reason REJECTED --route 'ma*' --since '1h ago'").await,
        [(1, "sink".into())]
    );
    assert_eq!(groups(&receiver, "--until 2020-01-01").await, []);

    let unfixed = receiver.run("quarantine replay CONFIG").await;
    assert!(unfixed.status == Some(1) && unfixed.stderr.contains("replayed 0, left 3"), "{unfixed:?}");

    // The receiver is still running, and holds the quarantine file.
    receiver.write("pushweir.toml", config("auto"));
    fussy.judge(|_| 200);
    for _ in 0..2 {
        assert_eq!(receiver.run("quarantine replay CONFIG").await.status, Some(0));
        assert_eq!(ids(&fussy.records()), ["1", "2", "3"]);
        assert_eq!(ids(&easy.records()), ["3", "1", "2"]);
    }
    assert_eq!(groups(&receiver, "").await, []);

    assert_eq!(receiver.push(&Push::of("{}").id(1)).await, 204);
    let stored = fussy.stored();
    assert_eq!(
        stored[0].headers["idempotency-key"], stored[3].headers["idempotency-key"],
        "a replay keeps its key"
    );
}

#[tokio::test]
async fn a_replay_that_is_killed_or_meets_an_outage_loses_nothing() {
    let api = Destination::start().await;
    let workspace = Workspace::new(
        &(route("quarantine = 'bad'") + QUARANTINE + &api.sink("out", "batch.max_messages = 100")),
    )
    .await;
    let contents: String = (0..1800).map(quarantined).collect();
    workspace.write("bad.ndjson", &contents);
    let works_for = |mut requests: i32, then: Reply| {
        api.behave(move |_| {
            requests -= 1;
            (requests >= 0, if requests >= 0 { Reply::status(200) } else { then.clone() })
        });
    };

    works_for(7, Reply::Raw(Vec::new()));
    let mut replay = workspace.command("quarantine replay CONFIG").spawn().unwrap();
    until("it is midway", async || api.mock.requests() > 7).await;
    replay.kill().and_then(|()| replay.wait()).unwrap();
    works_for(2, Reply::status(401));
    let stopped = workspace.run("quarantine replay CONFIG").await;
    assert!(stopped.status == Some(1) && stopped.stderr.contains("can be run again"), "{stopped:?}");
    api.judge(|_| 200);
    assert_eq!(workspace.run("quarantine replay CONFIG").await.status, Some(0));

    let records = api.records();
    assert_eq!(BTreeSet::from_iter(ids(&records)).len(), 1800);
    assert!(records.len() <= 1800 + 500, "only the chunk in hand may be repeated");
    assert_eq!(workspace.read("bad.ndjson"), contents);
}

#[tokio::test]
async fn records_that_are_still_bad_hide_no_good_ones_and_parts_named_twice_count_once() {
    let api = Destination::start().await;
    api.judge(|request| {
        if request.text().contains(r#""message_id":"99""#) && request.text().lines().count() == 1 {
            200
        } else {
            400
        }
    });
    let workspace = Workspace::new(&(route("") + &api.sink("out", ""))).await;
    let part = "bad.20260102T030405000000Z.ndjson";
    workspace.write(part, (0..50).map(quarantined).collect::<String>());
    workspace.write("bad.ndjson", (50..100).map(quarantined).collect::<String>());
    let run = workspace.run(&format!("quarantine replay CONFIG {part} bad.ndjson ./{part}")).await;
    assert!(run.stderr.contains("replayed 1, left 99"), "{run:?}");
}

#[tokio::test]
async fn replay_writes_every_sink_of_a_route_with_a_dedup_window_and_counts_filtered_messages_apart() {
    let route = "[[routes]]\nname = 'main'\nsinks = ['out', 'copy']\nquarantine = 'bad'\ndedup_window = '10m'\n\
                 filter = 'message_id != \"1\"'\n";
    let workspace =
        Workspace::new(&format!("{route}{QUARANTINE}{FILE_SINK}{}", FILE_SINK.replace("out", "copy"))).await;
    // With an ordering key, the second sink's write starts after the first one's ack.
    let records = (0..3).map(|id| quarantined(id).replacen('{', r#"{"ordering_key":"k","#, 1));
    workspace.write("bad.ndjson", records.collect::<String>());
    let run = workspace.run("quarantine replay CONFIG").await;
    assert!(run.status == Some(0) && run.stderr.contains("replayed 2, filtered 1, left 0"), "{run:?}");
    for sink in ["out", "copy"] {
        assert_eq!(ids(&workspace.records(sink)), ["0", "2"]);
    }
    assert_eq!(groups(&workspace, "").await, []);
}

/// The fixture is the format as released. It must stay readable, so it is never regenerated.
#[tokio::test]
async fn a_released_quarantine_file_opens_whole_and_damage_is_named() {
    let fixture = include_str!("../../fixtures/quarantine/v1.ndjson");
    let workspace =
        Workspace::new(&format!("[[routes]]\nname = 'orders'\nsinks = ['out']\n{FILE_SINK}")).await;
    workspace.write(
        "saved.ndjson",
        format!("\u{feff}{}\r\ndamaged\r\n{{\"message_id\":\"cut", fixture.replace('\n', "\r\n")),
    );
    let run = workspace.run("quarantine replay saved.ndjson CONFIG").await;
    assert!(
        run.status == Some(1)
            && run.stderr.contains("replayed 2, left 1")
            && run.stderr.contains("saved.ndjson:4"),
        "{run:?}"
    );
    let mut expected = json_lines(fixture);
    for (record, (field, data)) in
        expected.iter_mut().zip([("data_text", json!("{oops")), ("data", json!({ "id": 7 }))])
    {
        record.as_object_mut().unwrap().retain(|key, _| key != "error" && key != "data_base64");
        record[field] = data;
    }
    assert_eq!(workspace.records("out"), expected);
    assert_eq!(workspace.keys.0.requests(), 0, "a replay verifies no token, so it needs no signing keys");
}
