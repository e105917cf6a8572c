//! What both database sinks do. Each test runs against SQLite, and under `tests/servers/run` against PostgreSQL.

use serde_json::json;

use crate::harness::*;

const ORDERS: &str = "[tables.orders]\ncolumns = [{ name = 'id', type = 'int', required = true }, { name = 'state', type = 'text' }]\n";

async fn orders(database: &impl Database, more: &str) -> Receiver {
    Receiver::start(&format!("{}{ORDERS}{}", route("table = 'orders'"), database.sink(more))).await
}

fn order(id: u32, state: &str, second: u32) -> Push {
    Push::of(json!({ "id": id, "state": state }).to_string())
        .field("publishTime", format!("2026-01-02T03:04:{second:02}Z"))
}

async fn a_whole_message_is_stored_once_whatever_bytes_it_holds(database: impl Database) {
    let deep = format!("{}{}", "[".repeat(50_000), "]".repeat(50_000));
    let payloads = [&br#"{"z":"\u0000\ud800","a":1e999999}"#[..], b"a\0b", b"\xFF\xFE", b"", deep.as_bytes()];
    let pushes = payloads.into_iter().zip(1..).map(|(data, id)| {
        Push::of(data).id(id).field("attributes", json!({ "k\0": "v\0" })).field("orderingKey", "\0")
    });
    let mut last = None;
    for _ in 0..2 {
        let receiver = last.insert(Receiver::start(&(route("") + &database.sink(""))).await);
        for push in pushes.clone() {
            assert_eq!(receiver.push(&push).await, 204);
        }
    }
    let rows = database.query("SELECT data, data_text, data_bytes FROM messages ORDER BY message_id").await;
    let kept: Vec<_> = rows.iter().map(|row| row.trim_matches('|').replace("\\x610062", "a\0b")).collect();
    assert!(
        kept == [r#"{"z":"\u0000\ud800","a":1e999999}"#, "a\0b", "\\xfffe", "", &deep],
        "{:?}",
        &kept[..4]
    );
    assert_eq!(
        database.query("SELECT route, attributes FROM messages LIMIT 1").await,
        [r#"main|{"k\u0000":"v\u0000"}"#]
    );
    let receiver = last.unwrap();
    receiver.logs("skipped rows").await;
    assert!(receiver.metrics().await.contains(r#"pushweir_sink_duplicates_total{sink="out"} 5"#));
}

async fn every_type_arrives_and_any_name_is_only_a_name(database: impl Database) {
    let table = r#"[tables.'select"; --']
        columns = [
          { name = "order", type = "text" }, { name = 'a"b', type = "int" }, { name = "f", type = "float" }, { name = "d", type = "decimal" },
          { name = "b", type = "bool" }, { name = "t", type = "timestamp" }, { name = "j", type = "json" }, { name = "$1 ?", type = "bytes" },
        ]
    "#;
    let receiver = Receiver::start(&format!(
        "{}{table}{}",
        route(r#"table = 'select"; --'"#),
        database.sink("history = true")
    ))
    .await;
    let data = r#"{"order":"'); DROP TABLE x; --","a\"b":"9007199254740993","f":0.1,"d":12345678901234567890.10,"b":true,
        "t":"2026-01-02T03:04:05.678Z","j":[1],"$1 ?":"/wA="}"#;
    assert_eq!(
        [receiver.push(&Push::of(data)).await, receiver.push(&Push::of(r#"{"f":null}"#)).await],
        [204, 204]
    );
    let sql = r#"SELECT "order", "a""b", f, d, j, "$1 ?" FROM "select""; --" WHERE b AND t = '2026-01-02T03:04:05.678000000Z'"#;
    assert_eq!(
        database.query(sql).await,
        ["'); DROP TABLE x; --|9007199254740993|0.1|12345678901234567890.10|[1]|\\xff00"]
    );
    assert_eq!(database.query(r#"SELECT count(*) FROM "select""; --_history""#).await, ["2"]);
}

async fn columns_are_added_and_never_dropped_or_retyped(database: impl Database) {
    database.query("CREATE TABLE orders (id bigint, mine text); INSERT INTO orders VALUES (1, 'kept')").await;
    assert_eq!(orders(&database, "").await.push(&order(2, "new", 0)).await, 204);
    assert_eq!(database.query("SELECT id, mine, state FROM orders ORDER BY id").await, ["1|kept|", "2||new"]);

    let retyped = ORDERS.replace("'int'", "'text'");
    let receiver = Receiver::start(&format!(
        "{}{retyped}{QUARANTINE}{}",
        route("table = 'orders'\nquarantine = 'bad'"),
        database.sink("")
    ))
    .await;
    assert_eq!(receiver.push(&Push::of(r#"{"id":"007"}"#)).await, 503);
    receiver.logs("never retyped").await;
    assert_eq!(receiver.read("bad.ndjson"), "");
}

async fn with_create_off_the_log_has_the_sql_and_running_it_is_the_fix(database: impl Database) {
    let receiver = orders(&database, "create = false\nmax_rows = 10").await;
    assert_eq!(receiver.push(&order(1, "new", 0)).await, 503);
    receiver.logs("Run: ").await;
    assert!(database.try_query("SELECT 1 FROM orders").await.is_err());
    let log = json_lines(&receiver.log());
    database
        .query(log.iter().find_map(|line| line["message"].as_str()?.split_once("Run: ")).unwrap().1)
        .await;
    assert_eq!(receiver.push(&order(1, "new", 0)).await, 204);
}

async fn a_replay_corrects_rows_only_when_asked_to(database: impl Database) {
    for (more, state, expected) in
        [("", "wrong", "wrong"), ("", "right", "wrong"), ("on_conflict = 'update'", "right", "right")]
    {
        assert_eq!(orders(&database, more).await.push(&order(1, state, 0).id(1)).await, 204);
        assert_eq!(database.query("SELECT state FROM orders").await, [expected]);
    }
}

async fn a_key_keeps_the_latest_row_and_the_history_keeps_all(database: impl Database) {
    let receiver = orders(
        &database,
        "on_conflict = 'update'\nkey = ['id']\nhistory = true\nbatch = { linger = '1s', max_messages = 3 }",
    )
    .await;
    let batch = async |pushes: [Push; 3]| {
        futures_util::future::join_all(pushes.iter().map(|push| receiver.push(push))).await
    };
    assert_eq!(
        batch([order(1, "paid", 2), order(1, "new", 1), order(9, "new", 1).id("typo")]).await,
        [204; 3]
    );
    assert_eq!(
        batch([order(1, "late", 0), order(2, "new", 1).id("typo"), order(3, "new", 1)]).await,
        [204; 3]
    );
    assert_eq!(
        database.query("SELECT id, state FROM orders ORDER BY id").await,
        ["1|paid", "2|new", "3|new"]
    );
    assert_eq!(database.query("SELECT count(*) FROM orders_history").await, ["5"]);
}

async fn a_live_table_is_trimmed_only_as_asked(database: impl Database) {
    for (more, kept) in [("max_rows = 2", &["3", "4"][..]), ("retention = '1s'", &[])] {
        let receiver = orders(&database, &format!("history = true\n{more}")).await;
        for id in 0..5 {
            assert_eq!(receiver.push(&order(id, "new", 0)).await, 204);
        }
        until(more, async || database.query("SELECT id FROM orders ORDER BY id").await == kept).await;
    }
    assert_eq!(database.query("SELECT count(*) FROM orders_history").await, ["10"]);
}

async fn it_can_be_the_quarantine_too_and_makes_a_dropped_table_again(database: impl Database) {
    let receiver = Receiver::start(&format!(
        "{}{ORDERS}{}",
        route("table = 'orders'\nquarantine = 'out'"),
        database.sink("")
    ))
    .await;
    assert_eq!([receiver.push(&Push::of("no")).await, receiver.push(&order(1, "new", 0)).await], [204, 204]);
    let rows = database.query("SELECT data_bytes, error FROM quarantine").await;
    assert!(
        rows.len() == 1 && rows[0].starts_with("\\x6e6f|") && rows[0].contains(r#""stage":"table""#),
        "{rows:?}"
    );
    database.query("DROP TABLE orders").await;
    until("the table is back", async || receiver.push(&order(2, "new", 0)).await == 204).await;
    assert_eq!(database.query("SELECT id FROM orders").await, ["2"]);
}

async fn a_not_null_column_that_is_never_written_blocks_the_sink_at_once(database: impl Database) {
    let receiver = Receiver::start(&format!(
        "{}{ORDERS}{}",
        route("table = 'orders'\nquarantine = 'out'"),
        database.sink("")
    ))
    .await;
    assert_eq!(receiver.push(&order(1, "new", 0)).await, 204);
    database.query("DELETE FROM orders; ALTER TABLE orders ADD COLUMN tenant text NOT NULL").await;
    assert_eq!(receiver.push(&order(2, "new", 0)).await, 503);
    receiver.logs("NOT NULL with no default").await;
    database.query("ALTER TABLE orders DROP COLUMN tenant").await;
    assert_eq!(receiver.push(&order(2, "new", 0)).await, 204);
    assert_eq!(database.query("SELECT id FROM orders").await, ["2"]);
}

async fn a_table_that_rejects_every_row_is_blocked_while_the_sink_stores_its_other_tables(
    database: impl Database,
) {
    database.query("CREATE TABLE orders (state text CHECK (state = 'accepted'))").await;
    let other = "[[routes]]\nname = 'other'\npath = '/other'\nsinks = ['out']\n";
    let main = route("table = 'orders'\nquarantine = 'out'");
    let receiver = Receiver::start(&format!("{other}{main}{ORDERS}{}", database.sink(""))).await;
    for id in 0..40 {
        assert_eq!(receiver.push(&order(id, "new", 0)).await, if id < 15 { 204 } else { 503 });
        assert_eq!(receiver.push(&Push::new().path("/other")).await, 204);
    }
    assert_eq!(database.query("SELECT count(*) FROM quarantine").await, ["15"]);
    assert_eq!(receiver.status().await["sinks"][0]["health"], "blocked");
    assert_eq!(receiver.push(&order(40, "accepted", 0)).await, 204);
    assert_eq!(receiver.status().await["sinks"][0]["health"], "healthy");
}

async fn a_blocked_table_costs_the_sinks_other_table_no_ack(database: impl Database) {
    database.query("CREATE TABLE orders (tenant text NOT NULL)").await;
    let other = "[[routes]]\nname = 'other'\npath = '/other'\nsinks = ['out']\n";
    let sink = database.sink("batch = { linger = '100ms', max_messages = 10 }");
    let receiver = Receiver::start(&format!("{other}{}{ORDERS}{sink}", route("table = 'orders'"))).await;
    for _ in 0..5 {
        let push_both = async |id| {
            let (blocked, healthy) = (order(id, "new", 0), Push::new().path("/other"));
            tokio::join!(receiver.push(&blocked), receiver.push(&healthy))
        };
        assert_eq!(futures_util::future::join_all((0..5).map(push_both)).await, [(503, 204); 5]);
    }
    assert_eq!(receiver.status().await["sinks"][0]["health"], "blocked");
}

macro_rules! on_both {
    ($($name:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $name() {
                super::$name(super::Sqlite::new()).await;
            })*
        }

        mod with_servers_postgres {
            $(#[tokio::test]
            #[ignore = "needs PostgreSQL: run tests/servers/run"]
            async fn $name() {
                super::$name(super::Postgres::start().await).await;
            })*
        }
    };
}

on_both!(
    a_whole_message_is_stored_once_whatever_bytes_it_holds,
    every_type_arrives_and_any_name_is_only_a_name,
    columns_are_added_and_never_dropped_or_retyped,
    with_create_off_the_log_has_the_sql_and_running_it_is_the_fix,
    a_replay_corrects_rows_only_when_asked_to,
    a_key_keeps_the_latest_row_and_the_history_keeps_all,
    a_live_table_is_trimmed_only_as_asked,
    it_can_be_the_quarantine_too_and_makes_a_dropped_table_again,
    a_not_null_column_that_is_never_written_blocks_the_sink_at_once,
    a_blocked_table_costs_the_sinks_other_table_no_ack,
    a_table_that_rejects_every_row_is_blocked_while_the_sink_stores_its_other_tables,
);

#[tokio::test]
async fn rows_are_not_acked_into_a_sqlite_file_that_was_deleted() {
    let database = Sqlite::new();
    let receiver = orders(&database, "").await;
    assert_eq!(receiver.push(&order(1, "new", 0)).await, 204);
    for suffix in ["", "-wal", "-shm"] {
        std::fs::remove_file(format!("{}{suffix}", database.path().display())).unwrap();
    }
    assert_eq!(receiver.push(&order(2, "new", 0)).await, 204);
    assert_eq!(database.query("SELECT id FROM orders").await, ["2"]);
}

#[tokio::test]
async fn a_row_that_sqlite_skips_without_a_conflict_of_its_key_is_rejected() {
    let database = Sqlite::new();
    database
        .query(
            "CREATE TABLE orders (id INTEGER, state TEXT UNIQUE ON CONFLICT IGNORE); \
             CREATE TRIGGER skip BEFORE INSERT ON orders WHEN NEW.id = 0 BEGIN SELECT RAISE(IGNORE); END",
        )
        .await;
    let receiver = orders(&database, "").await;
    let first = order(1, "new", 0);
    for (push, expected) in
        [(&first, 204), (&first, 204), (&order(2, "new", 0), 422), (&order(0, "paid", 0), 422)]
    {
        assert_eq!(receiver.push(push).await, expected);
    }
}

/// A receiver that has acked orders 0 to 9, the last five while `reader` held a snapshot.
async fn ack_ten_orders(database: &Sqlite, reader: Option<&rusqlite::Connection>) -> Receiver {
    let receiver = orders(database, "").await;
    for id in 0..10 {
        if let Some(reader) = reader.filter(|_| id == 5) {
            reader.execute_batch("BEGIN").unwrap();
            assert_eq!(reader.query_row("SELECT count(*) FROM orders", [], |row| row.get(0)), Ok(5));
        }
        assert_eq!(receiver.push(&order(id, "new", 0)).await, 204);
    }
    receiver
}

#[tokio::test]
async fn a_sqlite_file_that_is_moved_has_every_acked_row_even_if_the_receiver_is_killed() {
    let database = Sqlite::new();
    let moved = Sqlite::new();
    let receiver = ack_ten_orders(&database, None).await;
    std::fs::rename(database.path(), moved.path()).unwrap();
    drop(receiver);
    assert_eq!(moved.query("SELECT count(*) FROM orders").await, ["10"]);
}

#[tokio::test]
async fn rows_that_a_reader_kept_in_the_log_follow_a_moved_sqlite_file() {
    for is_killed in [false, true] {
        let database = Sqlite::new();
        let moved = Sqlite::new();
        let reader = rusqlite::Connection::open(database.path()).unwrap();
        let mut receiver = ack_ten_orders(&database, Some(&reader)).await;
        std::fs::rename(database.path(), moved.path()).unwrap();
        if is_killed {
            receiver.child.kill().and_then(|()| receiver.child.wait()).unwrap();
        }
        drop(reader);
        if is_killed {
            receiver = orders(&database, "").await;
            receiver.logs("write-ahead log is kept as").await;
            let log = receiver.log();
            let kept = log.split_once("is kept as ").unwrap().1.split_once(". If").unwrap().0;
            std::fs::rename(kept, format!("{}-wal", moved.path().display())).unwrap();
        }
        assert_eq!(receiver.push(&order(10, "new", 0)).await, 204);
        assert_eq!(moved.query("SELECT count(*) FROM orders").await, ["10"], "killed: {is_killed}");
        assert_eq!(database.query("SELECT id FROM orders").await, ["10"]);
    }
}

#[tokio::test]
async fn rows_that_a_reader_kept_in_the_log_reach_the_sqlite_file_with_no_further_write() {
    for is_stopped in [false, true] {
        let database = Sqlite::new();
        let reader = rusqlite::Connection::open(database.path()).unwrap();
        let mut receiver = ack_ten_orders(&database, Some(&reader)).await;
        reader.execute_batch("COMMIT").unwrap();
        if is_stopped {
            receiver.signal(rustix::process::Signal::TERM);
            assert_eq!(receiver.exit().await, Some(0));
        }
        until("a copy of the file has every row", async || {
            let copy = Sqlite::new();
            // By another process: closing a descriptor of the file here would release the reader's locks.
            assert!(
                std::process::Command::new("cp")
                    .arg(database.path())
                    .arg(copy.path())
                    .status()
                    .unwrap()
                    .success()
            );
            copy.try_query("SELECT count(*) FROM orders").await.is_ok_and(|rows| rows == ["10"])
        })
        .await;
    }
}
