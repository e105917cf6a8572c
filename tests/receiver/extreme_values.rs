//! The last timestamp and non-finite floats, in the databases.

use serde_json::json;

use crate::harness::*;

const TABLE: &str =
    "[tables.rows]\ncolumns = [{ name = 'until', type = 'timestamp' }, { name = 'ratio', type = 'float' }]\n";

async fn push_extreme_rows(database: &impl Database) -> Receiver {
    let route = route("table = 'rows'\nquarantine = 'bad'");
    let receiver = Receiver::start(&format!("{route}{TABLE}{QUARANTINE}{}", database.sink(""))).await;
    for ratio in ["Infinity", "-Infinity", "NaN"] {
        let data = json!({ "until": "9999-12-31 23:59:59.999999 UTC", "ratio": ratio });
        assert_eq!(receiver.push(&Push::of(data.to_string())).await, 204);
    }
    receiver
}

#[tokio::test]
async fn sqlite_stores_the_last_timestamp_and_infinities_and_rejects_nan() {
    let database = Sqlite::new();
    let receiver = push_extreme_rows(&database).await;
    assert_eq!(
        database.query("SELECT until, ratio > 0 FROM rows WHERE abs(ratio) > 1.7e308 ORDER BY ratio").await,
        ["9999-12-31T23:59:59.999999000Z|0", "9999-12-31T23:59:59.999999000Z|1"]
    );
    assert_eq!(database.query("SELECT count(*) FROM rows").await, ["2"]);
    assert!(receiver.records("bad")[0]["error"]["reason"].as_str().unwrap().contains("\"ratio\" is NaN"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run tests/servers/run"]
async fn with_servers_postgres_stores_the_last_timestamp_and_non_finite_floats() {
    let database = Postgres::start().await;
    push_extreme_rows(&database).await;
    let query = "SELECT ratio FROM rows WHERE until = '9999-12-31T23:59:59.999999Z' ORDER BY ratio";
    assert_eq!(database.query(query).await, ["-Infinity", "Infinity", "NaN"]);
}
