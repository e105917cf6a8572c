use std::time::Duration;

use super::*;

const AUTH: &str = "[auth]\naudience = 'a'\nservice_accounts = 'push@example.com'\n";
const ROUTE: &str = "[[routes]]\nname = 'r'\nsinks = ['s']\n";
const SINK: &str = "[sinks.s]\ntype = 'stdout'\n";

fn load_in(texts: &[&str], variables: &[(&str, &str)]) -> Result<Config, Diagnostics> {
    let sources: Vec<_> =
        texts.iter().zip(1..).map(|(text, number)| Source::text(format!("{number}.toml"), *text)).collect();
    Config::load(&sources, &variables.iter().copied().collect(), &Registry::builtin())
}

fn list_diagnostics(texts: &[&str]) -> Vec<String> {
    load_in(texts, &[])
        .err()
        .map_or_else(Vec::new, |diagnostics| diagnostics.0.iter().map(ToString::to_string).collect())
}

#[test]
fn every_error_comes_at_once_with_its_position_and_its_fix() {
    let text = "\
[sever]
[server]
max_body = 'large'
max_requests = -1
[auth]
audience = 'a'
service_acounts = ['push@example.com']
[[routes]]
name = 'r'
codec = 'JSON'
ack_deadline = 10
sinks = ['archve']
[sinks.archive]
type = 'file'
pth = 'x'
batch = { max_mesages = 1, linger = 'soon' }
[sinks.other]
type = 'kafak'
";
    let expected = [
        "1.toml:1:2: sever: unknown section; did you mean \"server\"? The choices are server, admin,",
        "1.toml:3:12: server.max_body: \"large\" is not a size such as",
        "1.toml:4:16: server.max_requests: invalid value: integer, expected a whole number",
        "1.toml:7:1: auth.service_acounts: unknown key; did you mean \"service_accounts\"?",
        "1.toml:10:9: routes.r.codec: unknown value \"JSON\"; did you mean \"json\"? The choices are auto, json,",
        "1.toml:11:16: routes.r.ack_deadline: invalid type: integer, expected a time with its unit",
        "1.toml:12:1: routes.r.sinks: there is no [sinks.archve]; did you mean \"archive\"?",
        "1.toml:15:1: sinks.archive.pth: unknown key; did you mean \"path\"? The choices are path, sync,",
        "1.toml:16:11: sinks.archive.batch.max_mesages: unknown key; did you mean \"max_messages\"?",
        "1.toml:16:37: sinks.archive.batch.linger: \"soon\" is not a time such as",
        "1.toml:18:1: sinks.other.type: unknown type \"kafak\";",
    ];
    let actual = list_diagnostics(&[text]);
    assert_eq!(actual.len(), expected.len(), "{actual:#?}");
    actual
        .iter()
        .zip(expected)
        .for_each(|(actual, expected)| assert!(actual.starts_with(expected), "{actual}"));
}

#[test]
fn each_unsafe_or_senseless_setting_is_refused() {
    let second = |more: &str| format!("[[routes]]\nname = 'second'\nsinks = ['s']\n{more}");
    let http = |more: &str| format!("[sinks.h]\ntype = 'http'\nurl = 'https://example.com'\n{more}");
    let sink = |kind: &str, more: &str| format!("[sinks.x]\ntype = '{kind}'\n{more}");
    let topic = "topic = 'projects/p/topics/abc'\n";
    for (text, expected) in [
        ("auth.service_accounts = []".into(), "is empty"),
        ("auth.service_accounts = '*@my-project.iam.gserviceaccount.com'".into(), "not one exact address"),
        (sink("object", "url = 'bucket/prefix'"), "must be \"gs://BUCKET"),
        (sink("object", "url = 'gs://b/../x'"), "relative part"),
        (sink("object", "url = 'gs://b'\nregion = 'eu'"), "does not apply to gs://"),
        (
            sink("object", "url = 'gs://b'\nendpoint = 'http://far.example'\nimpersonate = 'a@b'"),
            "must be https",
        ),
        (sink("http", "url = 'http://far.example'\nid_token = true"), "must be https"),
        (sink("elasticsearch", "url = 'https://e'\nindex = 'Events'"), "lower case"),
        (sink("pubsub", "topic = 'projects/p/subscriptions/abc'"), "names a subscription"),
        (
            second(&format!("path = '/b'\nquarantine = 'x'\n{topic}")) + &sink("pubsub", topic),
            "go round for ever",
        ),
        #[cfg(not(feature = "kafka"))]
        (sink("kafka", ""), "build with `--features kafka`"),
        #[cfg(not(feature = "parquet"))]
        (sink("object", "url = 'gs://b'\nformat = 'parquet'"), "build with `--features parquet`"),
        #[cfg(feature = "kafka")]
        (sink("kafka", "brokers = 'b:1'\ntopic = 't'\nproperties.acks = '1'"), "acks rest on it"),
        (second("pull = true"), "is required with pull"),
        (second("pull = true\nsubscriptions = 'orders'"), "needs its project"),
        (second("pull = true\nsubscriptions = 'orders-*'"), "cannot have a *"),
        (second(&format!("{topic}pull.lease = '1s'")), "from 10s to 600s"),
        (second("path = '/b'\napply.ordered = true"), "name its topic"),
        (second(&format!("path = '/b'\n{topic}apply.max_attempts = 3")), "5 to 100"),
        ("auth.audience = ''".into(), "is empty"),
        ("auth.keys_url = 'http://keys.example.com'".into(), "must be https"),
        ("auth.keys_url = 'http://127.0.0.1.example.com'".into(), "must be https"),
        ("server.listen = '8080'".into(), "not an address and port"),
        ("server.max_outstanding_bytes = '20 MB'".into(), "three times max_body"),
        ("admin.listen = '127.0.0.1:8080'".into(), "must not be the push port"),
        ("route_defaults.ack_deadline = '11m'".into(), "from 1s to 600s"),
        (second(""), "can never match, since route \"r\""),
        (
            second("path = '/a'\n[[routes]]\nname = 'r'\npath = '/b'\nsinks = ['s']"),
            "also the name of the route at 1.toml:5",
        ),
        (second("path = 'push'"), "one exact path"),
        (second("path = '/health/live'"), "health endpoint"),
        (second("path = '/a'\ntopic = 'orders'"), "full name"),
        (second("path = '/a'\nsubscriptions = ['projects/p/topics/t']"), "names a topic"),
        (
            second(
                "path = '/a'\nsubscriptions = 'x'\n[[routes]]\nname = 'raw'\npath = '/a/'\nformat = 'unwrapped'\nsinks = ['s']",
            ),
            "same path",
        ),
        (
            second("path = '/a'\nquarantine = 'q'\n[sinks.q]\ntype = 'stdout'\nshape = 'data'"),
            "keeps the reason",
        ),
        (
            "[sinks.a]\ntype = 'file'\npath = 'x'\n[sinks.b]\ntype = 'file'\npath = './x'".into(),
            "writes the same file",
        ),
        ("[sinks.a]\ntype = 'file'".into(), "needs the key \"path\""),
        (SINK.into(), "already defined at 1.toml:7"),
        (http("format = 'single'\nbatch.max_messages = 2"), "cannot be above 1"),
        (http("reject_statuses = [200]"), "not an error status"),
        (http("concurrency = 0"), "at least 1"),
        (http("headers.Authorization = { env = 'UNSET' }"), "UNSET is not set"),
        ("[routes]\nname = 'x'".into(), "another form"),
        ("a = \nb = 1".into(), "2.toml:1:5: not valid TOML"),
    ] {
        let actual = list_diagnostics(&[&format!("{AUTH}{ROUTE}{SINK}"), &text]);
        assert!(actual.len() == 1 && actual[0].contains(expected), "{text}\n{actual:#?}");
    }
}

#[test]
fn it_is_closed_unless_both_audience_and_accounts_are_given() {
    let actual = list_diagnostics(&[ROUTE, SINK]).join("\n");
    assert!(
        actual.contains("audience: is required") && actual.contains("service_accounts: is required"),
        "{actual}"
    );
}

#[test]
fn an_error_never_quotes_a_secret() {
    for keys in [
        "headers = 'classified'",
        "headers.A = \"class\\nified\"",
        "headers.A = { text = 'classified' }",
        "headers = classified",
    ] {
        let actual = list_diagnostics(&[
            AUTH,
            ROUTE,
            &format!("[sinks.s]\ntype = 'http'\nurl = 'ftp://user:classified@host'\n{keys}"),
        ]);
        assert!(!actual.is_empty() && !actual.concat().contains("class"), "{actual:?}");
    }
}

#[test]
fn on_cloud_run_the_disk_is_refused_with_the_way_out() {
    let load = |more: &str| {
        load_in(
            &[AUTH, ROUTE, &format!("[sinks.s]\ntype = 'file'\npath = 'x'\n{more}")],
            &[("K_SERVICE", "s")],
        )
    };
    assert!(load("").err().unwrap().to_string().contains("on_volume = true"));
    assert!(load("on_volume = true").is_ok());
}

#[test]
fn later_files_override_keys_and_add_routes_and_defaults_reach_them_all() {
    let more = "auth.service_accounts = ' Push@Example.COM '\nroute_defaults.ack_deadline = '1M'\nserver.max_body = '1mb'\n\
                [[routes]]\nname = 'x'\npath = '/x'\nsinks = ['s']\nack_deadline = '2s'";
    let config =
        load_in(&[&format!("\u{feff}{AUTH}{ROUTE}{SINK}").replace('\n', "\r\n"), more], &[("PORT", "9000")])
            .unwrap();
    assert_eq!(config.routes.iter().map(|route| route.ack_deadline.as_secs()).collect::<Vec<_>>(), [60, 2]);
    assert_eq!(config.routes[1].accounts, ["push@example.com"]);
    assert_eq!(
        (config.server.listen.to_string().as_str(), config.server.max_body),
        ("0.0.0.0:9000", 1_000_000)
    );
    let sink = &config.sinks["s"];
    assert_eq!((sink.deadline, sink.limits.timeout), (Duration::from_secs(2), Duration::from_secs(60)));
}

#[tokio::test]
async fn a_path_is_relative_to_the_file_that_holds_it() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("sinks.toml"), "[sinks.s]\ntype = 'file'\npath = 'data/x'").unwrap();
    let sources = [
        Source::text("first", format!("{AUTH}{ROUTE}")),
        Source::file(&directory.path().join("sinks.toml")).unwrap(),
    ];
    let config = Config::load(&sources, &Environment::default(), &Registry::builtin()).unwrap();
    config.sinks["s"].sink.open().await.unwrap();
    assert!(directory.path().join("data/x").exists());
}

#[test]
fn an_offline_configuration_has_only_its_routes_sinks_and_takes_no_pushes() {
    let route = format!("{ROUTE}paused = true\nmax_age = '1h'\nquarantine = 'q'\npath = '/r'\n");
    let others =
        "[[routes]]\nname = 'other'\nsinks = ['o']\n[sinks.o]\ntype = 'stdout'\n[sinks.q]\ntype = 'stdout'\n";
    let config = load_in(&[AUTH, &route, SINK, others], &[]).unwrap();
    let route = config.routes[0].clone();
    let config = config.into_offline([route]);
    assert_eq!(config.sinks.keys().collect::<Vec<_>>(), ["q", "s"]);
    assert!(config.sinks.values().all(|sink| sink.expects_rejections));
    assert!(matches!(&config.routes[..], [RouteSettings { paused: false, max_age: None, .. }]));
    assert!(!config.auth.takes_pushes);
}
