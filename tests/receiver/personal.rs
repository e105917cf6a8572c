//! A personal value appears in clear nowhere, and comes back with its key.

use serde_json::json;

use crate::harness::*;

const OLD_KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
const NEW_KEY: &str = "HxwdHh8aGxgZFhcUFRITEBEODwwNCgsICQYHBAUCAwA=";
/// Its length and place make its base64 the same in every payload here, so that can be searched for too.
const SECRET: &str = "classified@example.com";

fn config(id_type: &str, keys: &str, sinks: &str) -> String {
    format!(
        "admin.tail = 10\n[[routes]]\nname = 'main'\ntable = 'people'\nquarantine = 'bad'\nsinks = ['out', 'api', 'dsp']\n\
         filter = '!has(data.check) || int(data.email) > 0'\n[tables.people]\n{keys}\n\
         columns = [{{ name = 'id', type = '{id_type}' }}, {{ name = 'email', type = 'text', personal = true }}, \
         {{ name = 'age', type = 'int', personal = true }}]\n{FILE_SINK}{QUARANTINE}{}shape = 'dsp'\n{sinks}",
        FILE_SINK.replace("out", "dsp")
    )
}

fn person(rest: &str) -> Push {
    Push::of(format!(r#"{{"email":"{SECRET}",{rest}}}"#))
        .field("attributes", json!({ SECRET: SECRET }))
        .field("orderingKey", SECRET)
}

#[tokio::test]
async fn it_is_in_no_sink_log_answer_or_page_and_old_keys_read_it_back() {
    let api = Destination::start().await;
    let sinks = api.sink("api", "shape = 'envelope'");
    let receiver = Receiver::start(&config("int", &format!("encryption_key = '{OLD_KEY}'"), &sinks)).await;
    for rest in [r#""id":1,"age":30"#, r#""id":"two""#, r#""id":3,"check":true"#] {
        assert_eq!(receiver.push(&person(rest)).await, 204);
    }
    receiver.logs(r#""event":"message_quarantined""#).await;
    let list = receiver.run("quarantine list CONFIG").await.stdout;
    assert!(list.contains("column \"id\""), "{list}");
    let files = ["out", "dsp", "bad"].map(|sink| receiver.read(&format!("{sink}.ndjson"))).concat();
    let everything =
        [files, api.stored()[0].text().into(), receiver.log(), receiver.status().await.to_string(), list]
            .concat();
    let encoded = base64::Engine::encode(
        &base64::engine::general_purpose::STANDARD,
        format!(r#"{{"email":"{}"#, &SECRET[..11]),
    );
    assert!(!everything.contains("classified") && !everything.contains(&encoded), "{everything}");

    let workspace = Workspace::new(&config("text", &format!("encryption_key = '{NEW_KEY}'"), &sinks)).await;
    ["out", "bad"]
        .map(|sink| format!("{sink}.ndjson"))
        .iter()
        .for_each(|name| workspace.write(name, receiver.read(name)));
    for command in ["decrypt CONFIG out.ndjson", "quarantine replay CONFIG"] {
        let run = workspace.run(command).await;
        assert!(run.status == Some(1) && run.stderr.contains("old_encryption_keys"), "{run:?}");
    }
    workspace.write(
        "pushweir.toml",
        config("text", &format!("encryption_key = '{NEW_KEY}'\nold_encryption_keys = ['{OLD_KEY}']"), &sinks),
    );
    let tried = workspace.run("check CONFIG --sample bad.ndjson").await;
    let outcomes: Vec<_> = json_lines(&tried.stdout).iter().map(|line| line["outcome"].clone()).collect();
    assert!(outcomes == ["stored", "unusable"] && !tried.stdout.contains("classified"), "{tried:?}");
    assert!(tried.stderr.contains("no sample has a value for column \"age\""), "{tried:?}");
    let replay = workspace.run("quarantine replay CONFIG").await;
    assert!(
        replay.stderr.contains("replayed 1, left 1") && !replay.stderr.contains("classified"),
        "{replay:?}"
    );

    let clear = json_lines(&workspace.run("decrypt CONFIG out.ndjson bad.ndjson").await.stdout);
    assert_eq!(
        json!([clear[0]["data"], clear[1]["data"]]),
        json!([{ "id": 1, "email": SECRET, "age": 30 }, { "id": "two", "email": SECRET, "age": null }])
    );
    assert_eq!(
        json!([clear[2]["attributes"], clear[2]["ordering_key"]]),
        json!([{ SECRET: SECRET }, SECRET])
    );
    assert!(
        clear[2]["data_base64"].as_str().unwrap().starts_with(&encoded)
            && clear[2]["error"]["reason"].as_str().unwrap().contains("column")
    );

    workspace.write(
        "query.txt",
        format!("1|{}\r\n", receiver.records("out")[0]["data"]["email"].as_str().unwrap()),
    );
    assert_eq!(
        workspace.with_env("PUSHWEIR_ENCRYPTION_KEY", OLD_KEY).run("decrypt query.txt").await.stdout,
        format!("1|{SECRET}\r\n")
    );
}

#[tokio::test]
async fn decrypt_keeps_csv_whole_and_needs_no_secret_but_the_key() {
    let (key, api) =
        ("encryption_key = { env = 'KEY' }", "[sinks.api]\ntype = 'http'\nurl = { env = 'UNSET' }");
    let workspace =
        Workspace::new(&config("int", key, "[sinks.api]\ntype = 'stdout'")).await.with_env("KEY", OLD_KEY);
    workspace.write("sample", r#"{"email": "Zo\"e, Z", "age": 30}"#);
    let row = &json_lines(&workspace.run("check CONFIG --sample sample").await.stdout)[0]["data"];
    let [email, age] = ["email", "age"].map(|column| row[column].as_str().unwrap());
    workspace.write("rows", format!("1,{email},{age}\r\n\"{email}\",\"2\"\n"));
    workspace.write("pushweir.toml", config("int", key, api));
    let clear = workspace.run("decrypt CONFIG rows").await.stdout;
    assert_eq!(clear, "1,\"Zo\"\"e, Z\",30\r\n\"Zo\"\"e, Z\",\"2\"\n");
}
