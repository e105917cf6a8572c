//! The `object` sink, and quarantines that are not files.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::*;

async fn storage() -> (Mock, Shared<Storage>, String) {
    let storage = Shared::<Storage>::default();
    let shared = Arc::clone(&storage);
    let mock = Mock::start(move |request| shared.lock().answer(request)).await;
    let keys = format!("type = 'object'\nurl = 'gs://bucket/pre/fix/'\nendpoint = '{}'\n", mock.url);
    (mock, storage, keys)
}

/// Every object of the bucket.
pub(crate) fn download(server: &Server) -> BTreeMap<String, Vec<u8>> {
    let listing = String::from_utf8(server.bytes("GET /bucket?list-type=2", "")).unwrap();
    let names = listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0);
    names.map(|name| (name.into(), server.bytes(&format!("GET /bucket/{name}"), ""))).collect()
}

#[tokio::test]
async fn a_session_token_that_s3_echoes_is_not_logged() {
    let body = "<Error><Code>ExpiredToken</Code><Message>It has expired.</Message><Token-0>classified</Token-0></Error>";
    let mock = Mock::start(|_| Reply::with(400, "", body)).await;
    let sink =
        format!("[sinks.out]\ntype = 'object'\nurl = 's3://bucket'\nendpoint = '{}'\n{S3_KEYS}", mock.url);
    let receiver = Receiver::start(&(route("") + &sink)).await;
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("It has expired.").await;
    assert!(!receiver.log().contains("classified"));
}

#[tokio::test]
async fn objects_are_sorted_by_publish_time_and_a_lost_answer_is_retried_under_a_new_name() {
    let (mock, storage, keys) = storage().await;
    let (shared, mut answers) = (Arc::clone(&storage), 0);
    mock.answer(move |request| {
        let reply = shared.lock().answer(request);
        answers += 1;
        if answers == 1 { Reply::Cut("") } else { reply }
    });
    let receiver = Receiver::start(&format!(
        "{}[sinks.out]\n{keys}batch = {{ linger = '4s', max_messages = 3 }}",
        route("")
    ))
    .await;
    let times = ["2026-01-02T03:04:05Z", "2026-01-02T04:59:59+01:00", "1969-12-31T23:59:59Z"];
    let push = |time: &str| Push::new().id("../x").field("publishTime", time).field("publish_time", time);
    assert_eq!(join_all(times.map(async |time| receiver.push(&push(time)).await)).await, [204; 3]);
    let storage = storage.lock();
    let mut folders: Vec<_> = storage.objects.keys().map(|name| name.rsplit_once('/').unwrap().0).collect();
    folders.dedup();
    assert_eq!(folders, ["pre/fix/messages/dt=1969-12-31/hour=23", "pre/fix/messages/dt=2026-01-02/hour=03"]);
    assert_eq!((storage.objects.len(), mock.requests(), &storage.authorization), (3, 3, &None));
}

#[tokio::test]
async fn a_412_is_blocked_even_after_a_lost_answer_and_in_a_quarantine() {
    let (mock, _, keys) = storage().await;
    let config =
        format!("{}[sinks.out]\n{keys}batch.linger = '0s'", route("codec = 'json'\nquarantine = 'out'"));
    let receiver = Receiver::start(&config).await;
    for data in ["{}", "not JSON"] {
        let mut replies = [Reply::Cut("")].into_iter();
        let refusal = Reply::with(412, "", "<Error><Code>PreconditionFailed</Code></Error>");
        mock.answer(move |_| replies.next().unwrap_or(refusal.clone()));
        let (status, body) = Push::of(data).send(&receiver.address).await;
        assert!(status == 503 && body.contains("sink_blocked"), "{body}");
    }
    receiver.logs("encryption rules").await;
}

#[tokio::test]
async fn credentials_that_were_refused_work_once_they_are_mended() {
    let ((_mock, storage, keys), tokens) = (storage().await, Mock::start(|_| Reply::status(400)).await);
    let workspace =
        Workspace::new(&format!("{}[sinks.out]\n{keys}credentials_file = 'key.json'", route(""))).await;
    workspace.write("key.json", format!("\u{feff}{}\r\n", user_credentials(&tokens.url)));
    let receiver = workspace.serve().await;
    let (status, body) = Push::new().send(&receiver.address).await;
    assert!(status == 503 && body.contains("sink_blocked"), "{body}");
    tokens.answer(|_| access_token("granted"));
    assert_eq!(receiver.push(&Push::new()).await, 204);
    assert_eq!(storage.lock().authorization.as_deref(), Some("Bearer granted"));
}

#[tokio::test]
async fn a_missing_bucket_is_blocked_and_stops_no_other_route() {
    let (_mock, _, keys) = storage().await;
    let other = "[[routes]]\nname = 'other'\npath = '/other'\nsinks = ['bad']\n";
    let receiver = Receiver::start(&format!(
        "{other}{}{QUARANTINE}[sinks.out]\n{}",
        route(""),
        keys.replace("bucket", "gone")
    ))
    .await;
    assert_eq!(
        [receiver.push(&Push::new()).await, receiver.push(&Push::new().path("/other")).await],
        [503, 204]
    );
    receiver.logs("create the bucket").await;
}

/// Sets messages aside in a sink with these keys, and brings them back.
pub(crate) async fn quarantine_round_trip(keys: &str) {
    let api = Destination::start().await;
    let config = |codec| {
        format!(
            "{}[sinks.bad]\n{keys}\n{}",
            route(&format!("codec = '{codec}'\nquarantine = 'bad'")),
            api.sink("out", "")
        )
    };
    let receiver = Receiver::start(&config("json")).await;
    let listed = async |more: &str| {
        let run = receiver.run(&format!("quarantine list CONFIG --records {more}")).await;
        assert_eq!(run.status, Some(0), "{run:?}");
        json_lines(&run.stdout)
    };
    assert_eq!(listed("").await.len(), 0);
    let attributes = json!({ "quote\"": "nul\0" });
    for (id, data) in [(1, &b"{oops"[..]), (2, b"\xFF\0"), (3, b"")] {
        let push = Push::of(data).id(id).field("orderingKey", "k").field("attributes", attributes.clone());
        assert_eq!(receiver.push(&push).await, 204);
    }
    assert_eq!(ids(&listed("--route 'ma*' --since '1h ago'").await), ["1", "2", "3"]);
    assert_eq!(ids(&listed("--reason utf-8").await), ["2"]);
    assert_eq!(
        [listed("--since 2098-01-01").await.len(), listed("--route main --until 2020-01-01").await.len()],
        [0, 0]
    );

    receiver.write("pushweir.toml", config("auto"));
    let replay = async |more: &str| receiver.run(&format!("quarantine replay CONFIG {more}")).await;
    assert_eq!(replay("--reason utf-8").await.status, Some(0));

    // While one replay waits for its sink, a second one sends nothing.
    api.mock.stall(true);
    let second = async {
        until("the first replay is writing", async || api.mock.requests() == 2).await;
        let run = replay("").await;
        assert_eq!(api.mock.requests(), 2);
        api.mock.stall(false);
        run
    };
    let (first, second) = tokio::join!(replay(""), second);
    assert_eq!(first.status, Some(0), "{first:?}");
    assert!(second.status == Some(1) && second.stderr.contains("is running"), "{second:?}");
    assert_eq!(replay("").await.status, Some(0));
    let records = api.records();
    assert_eq!((ids(&records), listed("").await.len()), (vec!["2", "1", "3"], 0));
    let fields =
        ["data_base64", "attributes", "ordering_key", "publish_time"].map(|field| &records[0][field]);
    assert_eq!(json!(fields), json!(["/wA=", attributes, "k", "2026-01-02T03:04:05.678Z"]));
}

#[tokio::test]
async fn a_quarantine_in_a_bucket_a_folder_or_sqlite_is_listed_and_replayed_once() {
    let (_mock, _, keys) = storage().await;
    let all = [
        keys.as_str(),
        "type = 'object'\nurl = 'file://rejects'\ncompress = false",
        "type = 'sqlite'\npath = 'bad.db'",
    ];
    join_all(all.map(quarantine_round_trip)).await;
}

mod with_servers {
    use super::*;

    #[tokio::test]
    #[ignore = "needs PostgreSQL and SeaweedFS: run tests/servers/run"]
    async fn a_quarantine_in_postgres_or_s3_is_listed_and_replayed_once() {
        quarantine_round_trip(&Postgres::start().await.keys()).await;
        let server = Server::seaweed().await;
        quarantine_round_trip(&format!(
            "type = 'object'\nurl = 's3://bucket/q'\nendpoint = 'http://{}'\n{S3_KEYS}",
            server.address
        ))
        .await;
    }

    #[cfg(feature = "parquet")]
    #[tokio::test]
    #[ignore = "needs SeaweedFS and DuckDB: run tests/servers/run"]
    async fn duckdb_reads_what_was_written_to_s3_as_lines_and_as_parquet() {
        let server = Server::seaweed().await;
        let sink = |name: &str, keys: &str| {
            format!(
                "[sinks.{name}]\ntype = 'object'\nurl = 's3://bucket/{name}'\nendpoint = 'http://{}'\n{keys}\n",
                server.address
            )
        };
        let routes = "[[routes]]\nname = 'typed'\npath = '/typed'\ntable = 'orders'\nsinks = ['columns']\n\
                      [[routes]]\nname = 'wrong'\npath = '/wrong'\nsinks = ['wrong']\n\
                      [[routes]]\nname = 'whole'\nsinks = ['lines', 'columns']\n";
        let sinks = [
            sink("lines", ""),
            sink("columns", &format!("format = 'parquet'\npartition = 'day'\n{S3_KEYS}")),
            sink("wrong", &S3_KEYS.replace("'secret'", "'classified'")),
        ];
        let workspace = Workspace::new(&format!("{routes}{EVERY_TYPE}{}", sinks.concat())).await;
        let receiver = workspace
            .with_env("AWS_ACCESS_KEY_ID", "id")
            .with_env("AWS_SECRET_ACCESS_KEY", "secret")
            .serve()
            .await;
        let pushes = [
            Push::of(EVERY_VALUE).path("/typed"),
            Push::of(r#"{"int":null,"decimal":0.0000000001}"#).path("/typed"),
            Push::of(r#"{"n":1}"#),
            Push::of([0xFF]),
            Push::new().path("/wrong"),
        ];
        assert_eq!(join_all(pushes.iter().map(|push| receiver.push(push))).await, [204, 422, 204, 204, 503]);
        receiver.logs("check the sink's credentials").await;
        assert!(!receiver.log().contains("classified"));

        for (name, bytes) in download(&server) {
            std::fs::create_dir_all(receiver.path(&name).parent().unwrap()).unwrap();
            receiver.write(&name, bytes);
        }
        let query = |sql| duckdb(&receiver.path(""), sql);
        assert_eq!(
            query(
                "SELECT * EXCLUDE (_delivery_key, _message_id, _publish_time, _receive_time) FROM 'columns/orders/*/*.parquet'"
            ),
            [r#"é|-7|1.5|12.500000000|true|2026-01-02 03:04:05.000006+00|{"a":[1]}|\xFF|2026-01-02"#]
        );
        assert_eq!(
            query("SELECT data->>'n', data_bytes FROM 'columns/messages/*/*.parquet' ORDER BY 1"),
            ["1|None", r"None|\xFF"]
        );
        assert_eq!(
            query("SELECT dt, hour, count(*) FROM read_json('lines/messages/*/*/*.gz') GROUP BY ALL"),
            ["2026-01-02|03|2"]
        );
    }
}
