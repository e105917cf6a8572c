//! What only PostgreSQL has: several instances on one table, a crash, a pooler, and TLS. `tests/servers/run` runs these.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use pushweir::message::Message;
use pushweir::tools::simulator::{Backoff, Event, Subscription, Transport};

use crate::harness::*;
use crate::lifecycle::{certificate, endpoint};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_three_instances_and_a_crash_leave_exactly_one_row_a_message() {
    const COUNT: u64 = 5000;
    let mut database = Postgres::start().await;
    let config = route("") + &database.sink("");
    let instances = join_all((0..3).map(|_| Receiver::start(&config))).await;
    let endpoints: Vec<_> =
        instances.iter().map(|instance| endpoint(&instance.url(), &Transport::default())).collect();
    let retry_policy = Some((Duration::from_millis(100), Duration::from_millis(500)));
    let subscription =
        Subscription { retry_policy, backoff: Backoff::Off, max_window: 100, ..Subscription::default() };
    let acks = Cell::new(0);
    let twice = join_all((0..2).map(|_| {
        let messages =
            stream::iter((0..COUNT).map(|id| Message::new(Some(id.to_string()), format!("[{id}]"))));
        let count = |event: Event<'_>| acks.set(acks.get() + u64::from(event.answer.is_ack()));
        subscription.run(
            messages,
            |message| endpoints[fastrand::usize(..3)].push(message),
            count,
            tokio::time::sleep(4 * PATIENCE),
        )
    }));
    let crash = async {
        until("it is midway", async || acks.get() > COUNT / 2).await;
        database.crash();
        instances[0].logs(r#""event":"breaker_opened""#).await;
        database.recover().await;
    };
    let (reports, ()) = tokio::join!(twice, crash);
    assert!(
        reports.iter().all(|report| report.acks == COUNT && report.nacks.contains_key("503")),
        "{reports:?}"
    );
    assert_eq!(
        database.query("SELECT count(*), count(DISTINCT message_id) FROM messages").await,
        [format!("{COUNT}|{COUNT}")]
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_tls_is_verified_and_a_password_is_never_logged() {
    let (cert, key) = certificate();
    let database = Postgres::with_files(&[("server.crt", &cert), ("server.key", &key)]).await;
    for (trusted, password, status) in
        [(cert.clone(), "secret", 204), (certificate().0, "secret", 503), (cert, "classified", 503)]
    {
        let url = format!("postgres://app@127.0.0.1:{}/postgres?sslmode=verify-full", database.port);
        let sink = format!(
            "[sinks.out]\ntype = 'postgres'\nurl = '{url}'\npassword = {{ env = 'PASSWORD' }}\nca_file = 'ca.pem'"
        );
        let workspace = Workspace::new(&(route("") + &sink)).await.with_env("PASSWORD", password);
        workspace.write("ca.pem", trusted);
        let receiver = workspace.serve().await;
        assert_eq!(receiver.push(&Push::new()).await, status);
        receiver.logs(if status == 204 { "consuming" } else { "a sink is blocked" }).await;
        assert!(!receiver.log().contains(password));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_a_nul_in_a_typed_column_costs_only_its_own_row() {
    let database = Postgres::start().await;
    let table =
        "[tables.notes]\ncolumns = [{ name = 'text', type = 'text' }, { name = 'json', type = 'json' }]\n";
    let receiver = Receiver::start(&format!(
        "{}{table}{QUARANTINE}{}",
        route("table = 'notes'\nquarantine = 'bad'"),
        database.sink("")
    ))
    .await;
    let pushes = [r#"{"text":"\u0000"}"#, r#"{"json":["\u0000"]}"#, r#"{"text":"fine"}"#].map(Push::of);
    assert_eq!(join_all(pushes.iter().map(|push| receiver.push(push))).await, [204; 3]);
    assert_eq!(
        (database.query("SELECT text FROM notes").await, receiver.records("bad").len()),
        (vec!["fine".into()], 2)
    );
}

async fn push_all(receiver: &Receiver, count: usize) -> Vec<u16> {
    join_all((0..count).map(async |_| receiver.push(&Push::new()).await)).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run tests/servers/run"]
async fn with_servers_acked_rows_survive_a_crash_after_synchronous_commit_is_turned_off() {
    for is_pooled in [false, true] {
        let mut database = Postgres::start().await;
        let pooler = PgBouncer::start(&database, "transaction").await;
        let keys = if is_pooled { pooler.keys() } else { database.keys() };
        let receiver = Receiver::start(&format!("{}[sinks.out]\n{keys}", route(""))).await;
        assert_eq!(push_all(&receiver, 10).await, [204; 10]);
        for setting in ["wal_writer_delay = '10s'", "synchronous_commit = off"] {
            database.query(&format!("ALTER SYSTEM SET {setting}")).await;
        }
        database.query("SELECT pg_reload_conf()").await;
        until("it is off", async || database.query("SHOW synchronous_commit").await == ["off"]).await;
        for _ in 0..10 {
            assert_eq!(receiver.push(&Push::new()).await, 204);
        }
        database.crash();
        database.recover().await;
        assert_eq!(database.query("SELECT count(*) FROM messages").await, ["20"], "pooled: {is_pooled}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_an_unlogged_table_or_partition_is_blocked_until_it_is_logged() {
    let database = Postgres::start().await;
    let partitioned = "CREATE TABLE messages (delivery_key text) PARTITION BY HASH (delivery_key); \
                       CREATE UNLOGGED TABLE part PARTITION OF messages FOR VALUES WITH (MODULUS 1, REMAINDER 0)";
    for (create, table) in
        [("CREATE UNLOGGED TABLE messages (delivery_key text)", "messages"), (partitioned, "part")]
    {
        database.query(&format!("DROP TABLE IF EXISTS messages; {create}")).await;
        let receiver = Receiver::start(&(route("") + &database.sink(""))).await;
        assert_eq!(receiver.push(&Push::new()).await, 503);
        receiver.logs(&format!(r#"ALTER TABLE \"{table}\" SET LOGGED"#)).await;
        for (persistence, expected) in [("LOGGED", 204), ("UNLOGGED", 503)] {
            database.query(&format!("ALTER TABLE {table} SET {persistence}")).await;
            assert_eq!(receiver.push(&Push::new()).await, expected, "{table} {persistence}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run tests/servers/run"]
async fn with_servers_receivers_behind_pgbouncer_write_their_own_tables_in_every_pool_mode() {
    let database = Postgres::start().await;
    for mode in ["session", "transaction", "statement"] {
        let pooler = PgBouncer::start(&database, mode).await;
        let start = async |name| {
            let keys = format!("table = '{name}_{mode}'\nhistory = true\nmax_rows = 1000");
            Receiver::start(&format!("{}[sinks.out]\n{}\n{keys}", route(""), pooler.keys())).await
        };
        let receivers = join_all(["a", "a", "b"].map(start)).await;
        for _ in 0..5 {
            let statuses = join_all(receivers.iter().map(|receiver| push_all(receiver, 10))).await;
            assert_eq!(statuses.concat(), [204; 30], "{mode}");
        }
        let counts = format!(
            "SELECT (SELECT count(*) FROM a_{mode}), (SELECT count(*) FROM b_{mode}_history), \
             (SELECT count(*) FROM pg_index WHERE indrelid = 'a_{mode}'::regclass)"
        );
        assert_eq!(database.query(&counts).await, ["100|50|2"]);
    }
    crate::object_sink::quarantine_round_trip(&PgBouncer::start(&database, "statement").await.keys()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_a_trigger_rejects_with_its_text_and_faults_of_the_database_are_blocked() {
    let database = Postgres::start().await;
    database
        .query(
            "CREATE SEQUENCE ids MAXVALUE 4; CREATE TABLE messages (id int DEFAULT nextval('ids'), data_text text); \
             CREATE FUNCTION vet() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
             IF NEW.data_text = 'classified' THEN RAISE EXCEPTION 'no such customer: %', NEW.data_text; END IF; \
             RETURN CASE WHEN NEW.data_text = 'discarded' THEN NULL ELSE NEW END; END $$; \
             CREATE TRIGGER vet BEFORE INSERT ON messages FOR EACH ROW EXECUTE FUNCTION vet()",
        )
        .await;
    let receiver = Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &database.sink(""))).await;
    let good = Push::of("good");
    for push in [&Push::of("classified"), &Push::of("discarded"), &good, &good] {
        assert_eq!(receiver.push(push).await, 204);
    }
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("reached maximum value of sequence").await;
    let reasons: Vec<_> =
        receiver.records("bad").iter().map(|record| record["error"]["reason"].to_string()).collect();
    assert!(
        reasons.len() == 2
            && reasons[0].contains("no such customer: classified")
            && reasons[1].contains("discarded"),
        "{reasons:?}"
    );
    assert!(!receiver.log().contains("classified"));

    // SQLSTATE 22023, which a row can cause too.
    let url = format!("{} options=-cwork_mem=wrong", database.socket("postgres"));
    let sink = format!("[sinks.out]\ntype = 'postgres'\nurl = '{url}'");
    let receiver = Receiver::start(&(route("quarantine = 'bad'") + QUARANTINE + &sink)).await;
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("work_mem").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer: run tests/servers/run"]
async fn with_servers_the_statement_of_a_write_that_times_out_is_cancelled() {
    let database = Postgres::start().await;
    database
        .query(
            "CREATE FUNCTION stall() RETURNS int LANGUAGE sql AS 'SELECT 1 FROM pg_sleep(600)'; \
             CREATE TABLE messages (slow int DEFAULT stall())",
        )
        .await;
    let pooler = PgBouncer::start(&database, "transaction").await;
    for keys in [database.keys(), pooler.keys()] {
        let receiver =
            Receiver::start(&format!("{}[sinks.out]\n{keys}\ntimeout = '2s'\nretries = 0", route(""))).await;
        let count_stalled = async || {
            database.query("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'").await
        };
        let push = Push::new();
        let (status, ()) = tokio::join!(
            receiver.push(&push),
            until("the insert runs", async || count_stalled().await == ["1"])
        );
        assert_eq!(status, 503);
        until("the insert is cancelled", async || count_stalled().await == ["0"]).await;
    }
}

#[tokio::test]
async fn a_database_that_is_down_at_the_start_stops_no_other_route() {
    let hangs_up = Mock::start(|_| Reply::Cut("")).await;
    let url = hangs_up.url.replace("http://", "postgres://app@");
    let down = format!(
        "[[routes]]\nname = 'down'\npath = '/down'\nsinks = ['db']\n[sinks.db]\ntype = 'postgres'\nurl = '{url}'\nretries = 0\n"
    );
    let receiver = Receiver::start(&(down + &route("") + FILE_SINK)).await;
    assert_eq!(receiver.push(&Push::new().path("/down")).await, 503);
    receiver.stored(&Push::new()).await;
}
