//! The console in headless Chromium, driven over WebDriver. `tests/servers/run` runs this.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::harness::*;

struct Browser {
    driver: Child,
    session: String,
    _profile: tempfile::TempDir,
}

impl Browser {
    async fn start() -> Self {
        let mut command = Command::new("chromedriver");
        let mut driver = command
            .arg("--port=0")
            .process_group(0)
            .stdout(Stdio::piped())
            .spawn()
            .expect("chromedriver is installed");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines
            .find_map(|line| {
                Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
            })
            .unwrap();
        let profile = tempfile::tempdir().unwrap();
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage";
        let mut args: Vec<String> = flags.split(' ').map(Into::into).collect();
        args.push(format!("--user-data-dir={}", profile.path().display()));
        args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        // Chromium's sandbox does not start as root.
        args.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".into()));
        let mut browser =
            Self { driver, session: format!("http://127.0.0.1:{port}/session"), _profile: profile };
        let capabilities =
            json!({ "goog:chromeOptions": { "args": args }, "unhandledPromptBehavior": "ignore" });
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": capabilities } })).await;
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        #[expect(clippy::disallowed_methods, reason = "a test's own client")]
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response =
            client.post(format!("{}{path}", self.session)).body(body.to_string()).send().await.unwrap();
        let status = response.status();
        let text = response.text().await.unwrap();
        assert!(status.is_success(), "{path}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    async fn eval(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    async fn shows(&self, selector: &str, text: &str) {
        let expression = format!("document.querySelector({})?.textContent ?? ''", json!(selector));
        until(&format!("{selector} shows {text}"), async || {
            self.eval(&expression).await.as_str().unwrap().contains(text)
        })
        .await;
    }

    async fn click(&self, selector: &str) {
        let found = self.call("/element", json!({ "using": "css selector", "value": selector })).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("/element/{id}/click"), json!({})).await;
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium: run tests/servers/run"]
async fn with_servers_the_console_pauses_a_route_and_shows_markup_as_text() {
    const MARKUP: &str =
        "<script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">";
    let keys = "codec = 'json'\nquarantine = 'bad'\nsubscriptions = ['orders']";
    let receiver = Receiver::start(&format!("admin.tail = 5\n{}{FILE_SINK}{QUARANTINE}", route(keys))).await;
    let browser = Browser::start().await;
    browser.call("/url", json!({ "url": format!("http://{}/", receiver.admin_address()) })).await;
    browser.shows("article .badge", "waiting for a first message").await;
    browser.shows("header", "one instance's view").await;

    receiver.stored(&Push::of(json!(MARKUP.replace('"', "")).to_string())).await;
    assert_eq!(receiver.push(&Push::of("not JSON").id(MARKUP)).await, 204);
    assert_eq!(receiver.push(&Push::new().subscription(MARKUP)).await, 404);
    for list in ["#tail", "#quarantined", "#refusals"] {
        browser.shows(list, "<script>document.title='owned'</script>").await;
    }
    let outsiders = "performance.getEntriesByType('resource').filter(entry => !entry.name.startsWith(location.origin)).length";
    let facts =
        format!("[document.title, document.querySelectorAll('main script, main img').length, {outsiders}]");
    assert_eq!(browser.eval(&facts).await, json!(["pushweir", 0, 0]));

    browser.click("article button").await;
    browser.call("/alert/accept", json!({})).await;
    browser.shows("article .badge", "paused").await;
    assert_eq!(receiver.push(&Push::new()).await, 503);
    browser.click("#resume-all").await;
    browser.shows("article .badge", "consuming").await;
    receiver.stored(&Push::new()).await;
}
