//! `pushweir subscriptions` and `doctor`, as against Google Cloud: the emulator behind an [`AdminProxy`].

use serde_json::{Value, json};

use crate::harness::*;

const URL: &str = "https://hooks.example.com";
const TOPIC: &str = "projects/p/topics/orders";
const AGENT: &str = "serviceAccount:service-42@gcp-sa-pubsub.iam.gserviceaccount.com";

struct Cloud {
    workspace: Workspace,
    proxy: AdminProxy,
}

impl Cloud {
    async fn new(route_keys: &str) -> Self {
        let cloud = Self { workspace: Workspace::new("").await, proxy: AdminProxy::start().await };
        cloud.configure(route_keys);
        cloud
    }

    fn configure(&self, route_keys: &str) {
        let pubsub = format!("[pubsub]\nurl = '{URL}'\nendpoint = '{}'\n", self.proxy.mock.url);
        let route = route(&format!("topic = '{TOPIC}'\nack_deadline = '60s'\n{route_keys}"));
        self.workspace.write("pushweir.toml", pubsub + &route + FILE_SINK);
    }

    /// All that it printed.
    async fn run(&self, command: &str, status: i32) -> String {
        let run = self.workspace.run(&format!("{command} CONFIG")).await;
        assert_eq!(run.status, Some(status), "{command}: {run:?}");
        run.stdout + &run.stderr
    }

    async fn says(&self, command: &str, status: i32, text: &str) {
        let said = self.run(command, status).await;
        assert!(said.contains(text), "{command}: {said}");
    }

    fn changes(&self) -> Vec<String> {
        self.proxy.state.lock().changes.drain(..).map(|call| call.replace("projects/p/", "")).collect()
    }

    fn get(&self, id: &str) -> Value {
        self.proxy.call("GET", &format!("subscriptions/{id}"), Value::Null)
    }

    fn add(&self, id: &str, mut subscription: Value) {
        subscription["topic"] = TOPIC.into();
        self.proxy.call("PUT", &format!("subscriptions/{id}"), subscription);
    }
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn apply_makes_what_the_terraform_module_would_and_a_second_one_changes_nothing() {
    let cloud = Cloud::new(
        "path = '/orders'\nformat = 'unwrapped'\napply = { ordered = true, filter = 'attributes:a' }",
    )
    .await;
    cloud.says("subscriptions plan", 0, "create projects/p/subscriptions/pushweir-main\n").await;
    assert_eq!(cloud.changes().len(), 0);
    cloud.run("subscriptions apply", 0).await;
    let expected = json!({
        "name": "projects/p/subscriptions/pushweir-main", "topic": TOPIC, "filter": "attributes:a", "enableMessageOrdering": true,
        "ackDeadlineSeconds": 60, "retainAckedMessages": true, "messageRetentionDuration": "604800s", "expirationPolicy": {},
        "retryPolicy": { "minimumBackoff": "10s", "maximumBackoff": "600s" },
        "deadLetterPolicy": { "deadLetterTopic": "projects/p/topics/pushweir-main.dead-letter", "maxDeliveryAttempts": 100 },
        "pushConfig": {
            "pushEndpoint": format!("{URL}/orders"), "noWrapper": { "writeMetadata": true }, "attributes": { "x-goog-version": "v1" },
            "oidcToken": { "serviceAccountEmail": ACCOUNT, "audience": AUDIENCE },
        },
    });
    assert_eq!(cloud.get("pushweir-main"), expected);
    assert_eq!(cloud.get("pushweir-main.dead-letter")["messageRetentionDuration"], "2678400s");
    let grants: Vec<_> =
        cloud.proxy.state.lock().policies.values().map(|policy| json!(policy.bindings)).collect();
    assert_eq!(
        grants,
        ["subscriber", "publisher"]
            .map(|role| json!([{ "role": format!("roles/pubsub.{role}"), "members": [AGENT] }]))
    );
    assert_eq!(cloud.changes().len(), 5);
    cloud.says("subscriptions apply", 0, "Nothing to change.").await;
    cloud.says("doctor", 0, "it matches the route").await;
    assert_eq!((cloud.changes().len(), cloud.workspace.path("out.ndjson").exists()), (0, false));
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn an_existing_subscription_is_reused_and_loses_nothing_unasked() {
    let cloud = Cloud::new("apply.max_attempts = 0").await;
    let push = json!({ "pushEndpoint": format!("{URL}/push?token=classified") });
    cloud.add("theirs", json!({ "pushConfig": push, "filter": "attributes:a", "messageRetentionDuration": "1209600s", "labels": { "a": "b" } }));
    assert!(!cloud.run("subscriptions apply", 0).await.contains("classified"));
    assert_eq!(cloud.changes(), ["PATCH subscriptions/theirs", "POST subscriptions/theirs:modifyPushConfig"]);
    let kept = ["filter", "messageRetentionDuration", "labels", "ackDeadlineSeconds"]
        .map(|field| cloud.get("theirs")[field].clone());
    assert_eq!(json!(kept), json!(["attributes:a", "1209600s", { "a": "b" }, 60]));

    cloud.configure("apply = { max_attempts = 0, retention = '1d' }");
    cloud.says("subscriptions apply", 2, "discards its messages older than 1d").await;
    cloud.configure("apply = { max_attempts = 0, filter = 'attributes:b' }");
    cloud.says("subscriptions apply", 1, "cannot be changed").await;
    cloud.says("subscriptions apply --replace", 2, "--yes").await;
    assert_eq!(cloud.changes().len(), 0);
    cloud.run("subscriptions apply --replace --yes", 0).await;
    assert_eq!(cloud.changes(), ["DELETE subscriptions/theirs", "PUT subscriptions/theirs"]);
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn a_changed_topic_gets_a_new_subscription_and_the_old_one_stays() {
    let cloud = Cloud::new("subscriptions = ['orders-*']\napply.max_attempts = 0").await;
    cloud.says("subscriptions apply", 1, "set apply.name").await;
    let old = json!({ "topic": "projects/p/topics/other", "pushConfig": { "pushEndpoint": format!("{URL}/push") } });
    cloud.proxy.emulator.create_topic("other");
    cloud.proxy.call("PUT", "subscriptions/orders-old", old);
    cloud.says("subscriptions apply", 1, "has topic projects/p/topics/other").await;
    cloud.configure("subscriptions = ['orders-*']\napply = { max_attempts = 0, name = 'unmatched' }");
    cloud.says("subscriptions apply", 1, "would go to no route").await;
    cloud.configure("subscriptions = ['orders-*']\napply = { max_attempts = 0, name = 'orders-new' }");
    cloud.run("subscriptions apply", 0).await;
    assert_eq!(cloud.changes(), ["PUT subscriptions/orders-new"]);
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn a_star_takes_over_no_dead_letters_and_no_other_consumers_subscription() {
    let cloud = Cloud::new("subscriptions = ['orders-*']").await;
    cloud.add("orders-eu", json!({ "pushConfig": { "pushEndpoint": format!("{URL}/old") } }));
    // The service can return a policy that was removed as an empty one.
    let removed_policy =
        serde_json::Map::from_iter([("deadLetterPolicy".into(), json!({ "deadLetterTopic": "" }))]);
    cloud.proxy.state.lock().overrides.insert("projects/p/subscriptions/orders-eu".into(), removed_policy);
    cloud.add("orders-pulled", json!({}));
    cloud.add("orders-theirs", json!({ "pushConfig": { "pushEndpoint": "https://other.example.com/push" } }));
    cloud.run("subscriptions apply", 0).await;
    cloud.says("subscriptions apply --replace --yes", 0, "Nothing to change.").await;
    for command in ["subscriptions pause main", "subscriptions resume main", "doctor"] {
        cloud.run(command, 0).await;
    }
    let changes = cloud.changes();
    let is_allowed = |change: &String| change.contains("orders-eu") && !change.contains("dead-letter:modify");
    assert!(changes.len() > 5 && changes.iter().all(is_allowed), "{changes:?}");
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn apply_leaves_no_dead_letter_topic_without_a_subscription_and_names_a_twin() {
    let cloud = Cloud::new("").await;
    cloud.proxy.emulator.create_topic("deleted");
    cloud.proxy.emulator.create_subscription("pushweir-main.dead-letter", "deleted", json!({}));
    cloud.proxy.emulator.call("DELETE topics/deleted", &Value::Null);
    cloud.says("subscriptions apply", 1, "would drop dead letters").await;
    assert_eq!(cloud.changes().len(), 0);
    cloud.add("old", json!({ "pushConfig": { "pushEndpoint": format!("{URL}/push?token=classified") } }));
    cloud.configure("subscriptions = ['old', 'new']\napply.name = 'new'");
    cloud.says("subscriptions plan", 0, "is stored twice").await;
    cloud.says("pull old --seek now --yes", 1, "cannot be pulled").await;
    assert!(!cloud.run("doctor", 1).await.contains("classified") && cloud.changes().is_empty());
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn a_pause_is_at_pubsub_and_outlasts_apply() {
    let cloud = Cloud::new("").await;
    cloud.run("subscriptions apply", 0).await;
    let pushing = cloud.get("pushweir-main");
    cloud.says("subscriptions pause 'ma*'", 0, "is paused").await;
    cloud.says("subscriptions pause main", 0, "is already paused").await;
    cloud.says("subscriptions apply", 0, "Nothing to change").await;
    assert_eq!(cloud.get("pushweir-main")["pushConfig"]["pushEndpoint"], Value::Null);
    cloud.says("subscriptions list", 0, "paused    main").await;
    cloud.says("doctor", 0, "$ pushweir subscriptions resume main").await;
    cloud.says("subscriptions resume mian", 2, "there is no route").await;
    cloud.run("subscriptions resume '*'", 0).await;
    assert_eq!(cloud.get("pushweir-main"), pushing);
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn list_reads_every_page_and_delete_asks() {
    let cloud = Cloud::new("").await;
    (0..7).for_each(|number| cloud.add(&format!("sub{number}"), json!({})));
    assert_eq!(json_lines(&cloud.run("subscriptions list --json", 0).await).len(), 7);
    cloud.says("subscriptions delete sub1", 2, "discards").await;
    cloud.says("subscriptions delete orders --yes", 1, "orders is a topic, and its subscriptions are").await;
    cloud.says(&format!("subscriptions delete {TOPIC} --yes"), 2, "names a topic").await;
    cloud.proxy.state.lock().denied = Some("DELETE");
    cloud
        .says(
            "subscriptions delete sub1 --yes",
            1,
            "needs pubsub.subscriptions.delete on projects/p/subscriptions/sub1",
        )
        .await;
    assert_eq!(cloud.changes().len(), 0);
    cloud.proxy.state.lock().denied = None;
    let run = cloud
        .workspace
        .run(&format!("subscriptions delete sub1 -y --project p --endpoint {}", cloud.proxy.mock.url))
        .await;
    assert_eq!((run.status, cloud.changes()), (Some(0), vec!["DELETE subscriptions/sub1".into()]));
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn seek_says_what_it_understood_and_refuses_what_cannot_be_replayed() {
    let cloud = Cloud::new("").await;
    cloud.add("keeps", json!({ "retainAckedMessages": true, "messageRetentionDuration": "259200s" }));
    cloud.add("forgets", json!({}));
    let day =
        (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24)).strftime("%Y-%m-%d").to_string();
    cloud
        .says(&format!("subscriptions seek keeps {day}"), 2, &format!("{day}T00:00:00Z (UTC) discards"))
        .await;
    cloud.says("subscriptions seek keeps '4d ago' --yes", 1, "keeps messages for 3d").await;
    cloud.says("subscriptions seek forgets '2h ago' --yes", 1, "--retain-acked-messages").await;
    cloud.says("pull forgets --seek '2h ago' --yes", 1, "--retain-acked-messages").await;
    cloud.says("subscriptions seek keeps 07/10/2026 --yes", 2, "write a time such as").await;
    assert_eq!(cloud.changes().len(), 0);
    cloud.run(&format!("subscriptions seek keeps {day}T12:10:00+02:00 --yes"), 0).await;
    assert_eq!(cloud.proxy.state.lock().last_body["time"], format!("{day}T10:10:00Z"));

    cloud.says("subscriptions snapshot create forgets before-fix", 0, "is kept until 2").await;
    cloud.says("subscriptions snapshot list", 0, "before-fix  orders").await;
    cloud
        .says(
            "subscriptions seek forgets --snapshot before-fix --yes",
            0,
            "is at projects/p/snapshots/before-fix",
        )
        .await;
    cloud.run("subscriptions seek forgets --snapshot unknown --yes", 1).await;
}

#[tokio::test]
#[ignore = "needs the Pub/Sub emulator: run tests/servers/run"]
async fn doctor_finds_each_mismatch_and_gives_its_fix() {
    let cloud = Cloud::new("subscriptions = ['bare', 'wrong', 'absent']").await;
    cloud.proxy.emulator.create_topic("dead");
    cloud.add(
        "bare",
        json!({ "pushConfig": { "pushEndpoint": format!("{URL}/push") }, "ackDeadlineSeconds": 60 }),
    );
    let push = json!({ "pushEndpoint": format!("{URL}/old"), "noWrapper": {}, "oidcToken": { "serviceAccountEmail": "x@y.example" } });
    let policy = json!({ "deadLetterTopic": "projects/p/topics/dead", "maxDeliveryAttempts": 5 });
    cloud.add("wrong", json!({ "pushConfig": push, "ackDeadlineSeconds": 10, "deadLetterPolicy": policy, "expirationPolicy": {} }));
    let findings = json_lines(&cloud.workspace.run("doctor CONFIG --json").await.stdout);
    let push_fix = format!(
        "--push-endpoint={URL}/push --push-auth-service-account={ACCOUNT} --push-auth-token-audience={AUDIENCE}"
    );
    for (subscription, text, fix) in [
        ("absent", "there is no subscription", "pushweir subscriptions apply"),
        ("bare", "it sends no token", push_fix.as_str()),
        ("bare", "is deleted, with its messages, after 31d", "--expiration-period=never"),
        ("bare", "no retry policy", "--min-retry-delay=10s"),
        ("bare", "no dead-letter policy and the route has no quarantine", "--max-delivery-attempts=100"),
        ("wrong", "its audience is \"https://hooks.example.com/old\"", &push_fix),
        ("wrong", "its account x@y.example", &push_fix),
        ("wrong", "it unwraps", &push_fix),
        ("wrong", "it pushes to https://hooks.example.com/old", &push_fix),
        ("wrong", "its ack deadline is 10s", "--ack-deadline=60"),
        ("wrong", "5 attempts last through an outage of about 1s", "--max-delivery-attempts=100"),
        ("wrong", "has no subscription", "subscriptions create projects/p/subscriptions/dead"),
        (
            "wrong",
            "lacks roles/pubsub.publisher",
            &format!("topics add-iam-policy-binding projects/p/topics/dead --member={AGENT}"),
        ),
        (
            "wrong",
            "lacks roles/pubsub.subscriber",
            "subscriptions add-iam-policy-binding projects/p/subscriptions/wrong",
        ),
    ] {
        let has = |finding: &Value, field: &str, part: &str| {
            finding[field].as_str().is_some_and(|text| text.contains(part))
        };
        let is_it = |finding| {
            has(finding, "subject", subscription) && has(finding, "text", text) && has(finding, "fix", fix)
        };
        assert!(findings.iter().any(is_it), "{text}: {findings:#?}");
    }
    cloud.proxy.state.lock().denied = Some("getIamPolicy");
    cloud.says("doctor", 1, "could not be checked: a permission is missing").await;
    assert_eq!(cloud.changes().len(), 0);
}
