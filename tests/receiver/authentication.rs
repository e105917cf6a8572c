//! Who gets in.

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use futures_util::future::join_all;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

use crate::harness::*;

const OTHER: &str = "other@another-project.iam.gserviceaccount.com";

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

fn stripped(token: &str) -> String {
    format!("{}.SIGNATURE_REMOVED_BY_GOOGLE", token.rsplit_once('.').unwrap().0)
}

#[tokio::test]
async fn each_check_refuses_by_itself_and_names_its_cause() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    receiver.stored(&Push::new()).await;
    let good = token(issuer(), &json!({}));
    let changed = |changes| token(issuer(), &changes);
    let resigned = format!(
        "{}.{}",
        changed(json!({ "sub": "1" })).rsplit_once('.').unwrap().0,
        good.rsplit_once('.').unwrap().1
    );
    let header = Header {
        kid: issuer().key_set()["keys"][0]["kid"].as_str().map(Into::into),
        ..Header::new(Algorithm::HS256)
    };
    let public_key_as_secret = EncodingKey::from_secret(issuer().key_set().to_string().as_bytes()).unwrap();
    let cases = [
        (changed(json!({ "aud": "https://other.example" })), 401, "another audience"),
        (changed(json!({ "aud": null })), 401, "no audience"),
        (changed(json!({ "aud": [] })), 401, "another audience"),
        (changed(json!({ "iss": "https://accounts.google.com.example" })), 401, "another issuer"),
        (changed(json!({ "iss": null })), 401, "another issuer"),
        (changed(json!({ "exp": now() - 120 })), 401, "expired"),
        (changed(json!({ "exp": null })), 401, "no expiry"),
        (changed(json!({ "nbf": now() + 600 })), 401, "not valid yet"),
        (changed(json!({ "email_verified": false })), 401, "no verified e-mail"),
        (changed(json!({ "email_verified": null })), 401, "no verified e-mail"),
        (changed(json!({ "email_verified": "true" })), 401, "wrong type"),
        (changed(json!({ "email": OTHER })), 403, "may not push"),
        (token(other_issuer(), &json!({})), 401, "unknown key"),
        (resigned, 401, "signature is not valid"),
        (jsonwebtoken::encode(&header, &json!({}), &public_key_as_secret).unwrap(), 401, "wrong algorithm"),
        (stripped(&good), 401, "signature was removed"),
        ("hello".into(), 401, "well-formed"),
        ("x".repeat(9000), 401, "too long"),
    ];
    for (token, status, cause) in cases {
        let answer = Push::new().token(&token).send(&receiver.address).await;
        assert!(answer.0 == status && answer.1.contains(cause), "{cause}: {answer:?}");
        assert!(!answer.1.contains(AUDIENCE) && !answer.1.contains(ACCOUNT));
    }
    assert_eq!(receiver.push(&Push::new().without("Authorization")).await, 401);
    assert_eq!(receiver.records("out").len(), 1);
    for advice in ["https://other.example", OTHER, "cloud-run-iam"] {
        receiver.logs(advice).await;
    }
    assert!(!receiver.log().contains(good.rsplit_once('.').unwrap().1));
}

#[tokio::test]
async fn an_account_and_an_audience_count_only_together_and_on_their_own_route() {
    let billing = format!(
        "[[routes]]\nname = 'billing'\nsubscriptions = ['billing']\naudience = 'billing'\nservice_accounts = ['{OTHER}']\nsinks = ['out']\n"
    );
    let receiver = Receiver::start(&(billing + &route("") + FILE_SINK)).await;
    for (account, audience, subscription, status) in [
        (ACCOUNT, AUDIENCE, "orders", 204),
        (OTHER, "billing", "billing", 204),
        (OTHER, "billing", "orders", 401),
        (OTHER, AUDIENCE, "orders", 403),
        (ACCOUNT, "billing", "billing", 403),
        (ACCOUNT, AUDIENCE, "billing", 401),
    ] {
        let token = token(issuer(), &json!({ "email": account, "aud": audience }));
        let push = Push::new().subscription(subscription).token(&token).header("Host", "billing");
        assert_eq!(receiver.push(&push).await, status, "{account} for {audience} on {subscription}");
    }
    assert_eq!(receiver.records("out").len(), 2);
}

#[tokio::test]
async fn a_stranger_is_answered_before_any_of_the_body_is_sent() {
    let receiver = Receiver::start(&(route("ack_deadline = '600s'") + FILE_SINK)).await;
    let mut stream =
        Push::new().token("junk").begin(&receiver.address, "Content-Length: 10000000").await.unwrap();
    assert_eq!(Push::answer(&mut stream).await.0, 401);
}

#[tokio::test]
async fn many_requests_share_one_fetch_and_none_is_refused_meanwhile() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    workspace.keys.0.stall(true);
    let receiver = workspace.serve().await;
    let pushes = join_all((0..50).map(async |_| receiver.push(&Push::new()).await));
    let release = async {
        until("a fetch", async || receiver.keys.0.requests() > 0 && receiver.health("live").await == 200)
            .await;
        receiver.keys.0.stall(false);
    };
    assert_eq!(tokio::join!(pushes, release).0, [204; 50]);
    assert_eq!(receiver.keys.0.requests(), 1);
}

#[tokio::test]
async fn a_new_key_is_fetched_and_a_withdrawn_one_ends_its_cached_tokens() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    receiver.stored(&Push::new()).await;
    receiver.keys.publish(&[other_issuer().key_set()], 3600);
    let rotated = Push::new().token(&token(other_issuer(), &json!({})));
    until("the new key works", async || receiver.push(&rotated).await == 204).await;
    assert_eq!(receiver.keys.0.requests(), 2, "an unknown key id must not cause a fetch each time");
    assert_eq!(receiver.push(&Push::new()).await, 401);
}

#[tokio::test]
async fn a_token_that_is_in_constant_use_still_expires() {
    const SKEW: i64 = 30;
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let ending = Push::new().token(&token(issuer(), &json!({ "exp": now() - SKEW + 6 })));
    assert_eq!(receiver.push(&ending).await, 204);
    until("it is refused", async || receiver.push(&ending).await == 401).await;
}

#[tokio::test]
async fn keys_follow_cache_control_and_outlive_an_outage() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    workspace.keys.publish(&[issuer().key_set()], 1);
    let receiver = workspace.serve().await;
    receiver.stored(&Push::new()).await;
    receiver.keys.fail();
    receiver.logs("cannot fetch the signing keys").await;
    receiver.stored(&Push::new().token(&token(issuer(), &json!({ "sub": "2" })))).await;
}

#[tokio::test]
async fn with_no_keys_a_push_is_unavailable_and_not_unauthenticated() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    workspace.keys.fail();
    let receiver = workspace.serve().await;
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.keys.publish(&[issuer().key_set()], 3600);
    until("it recovers", async || receiver.push(&Push::new()).await == 204).await;
}

#[tokio::test]
async fn no_auth_listens_on_loopback_and_is_refused_on_cloud_run() {
    let workspace = Workspace::new("").await.with_env("PORT", "0");
    let mut command = workspace.command("serve --no-auth");
    command.stdout(std::fs::File::create(workspace.path("out.ndjson")).unwrap());
    let receiver = workspace.start(command).await;
    assert!(receiver.log().contains("listening on 127.0.0.1:"));
    receiver.stored(&Push::new().without("Authorization")).await;

    let run = Workspace::new("").await.with_env("K_SERVICE", "pushweir").run("serve --no-auth").await;
    assert!(run.status == Some(2) && run.stderr.contains("refused on Cloud Run"), "{run:?}");
}

#[tokio::test]
async fn iap_mode_takes_only_its_own_assertion() {
    let der = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap().to_pkcs8v1().unwrap();
    let key = EncodingKey::from_ec_der(der.as_ref());
    let mut public = Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap();
    public.common.key_id = Some("iap".into());
    let workspace = Workspace::new(&format!("auth.mode = 'iap'\n{}{FILE_SINK}", route(""))).await;
    workspace.keys.publish(&[json!({ "keys": [public] }), issuer().key_set()], 3600);
    let receiver = workspace.serve().await;
    let assertion = |issuer: &str, email: &str| {
        let claims = json!({ "iss": issuer, "aud": AUDIENCE, "email": email, "exp": now() + 600 });
        jsonwebtoken::encode(
            &Header { kid: Some("iap".into()), ..Header::new(Algorithm::ES256) },
            &claims,
            &key,
        )
        .unwrap()
    };
    for (assertion, status) in [
        (assertion("https://cloud.google.com/iap", ACCOUNT), 204),
        (assertion("https://cloud.google.com/iap", OTHER), 403),
        (assertion("https://accounts.google.com", ACCOUNT), 401),
        (token(issuer(), &json!({ "iss": "https://cloud.google.com/iap" })), 401),
    ] {
        assert_eq!(receiver.push(&Push::new().header("x-goog-iap-jwt-assertion", &assertion)).await, status);
    }
    assert_eq!(receiver.push(&Push::new()).await, 401, "Pub/Sub's own token is not an assertion");
}

const METADATA_FLAVOR: &str = "Metadata-Flavor: Google\r\n";

/// With the variables that Cloud Run and Knative both set.
async fn create_knative_workspace(config: &str, metadata: &Mock) -> Workspace {
    let host = metadata.url.trim_start_matches("http://").trim_end_matches('/');
    let workspace = Workspace::new(config).await.with_env("GCE_METADATA_HOST", host);
    ["K_SERVICE", "K_REVISION", "K_CONFIGURATION"]
        .iter()
        .fold(workspace, |workspace, name| workspace.with_env(name, "pushweir"))
}

#[tokio::test]
async fn cloud_run_iam_mode_does_not_start_on_knative_and_check_stays_offline() {
    let config = format!("auth.mode = 'cloud-run-iam'\n{}{FILE_SINK}on_volume = true", route(""));
    let metadata = Mock::start(|_| Reply::status(500)).await;
    let workspace = create_knative_workspace(&config, &metadata).await;
    assert_eq!(workspace.run("check --no-secrets CONFIG").await.status, Some(0));
    assert_eq!(metadata.requests(), 0);
    for (status, headers, body) in [
        (404, METADATA_FLAVOR, "Not Found"),
        (200, METADATA_FLAVOR, "projects/123/zones/us-central1-a"),
        (200, "", "projects/123/regions/us-central1"),
        (503, METADATA_FLAVOR, ""),
    ] {
        metadata.answer(move |_| Reply::with(status, headers, body));
        let run = workspace.run("serve CONFIG").await;
        assert!(run.status == Some(2) && run.stderr.contains("metadata server"), "{status}: {}", run.stderr);
    }
}

#[tokio::test]
async fn a_reload_cannot_switch_to_cloud_run_iam_mode_on_knative() {
    let metadata = Mock::start(|_| Reply::with(404, METADATA_FLAVOR, "")).await;
    let config = format!("{}{FILE_SINK}on_volume = true", route(""));
    let receiver = create_knative_workspace(&config, &metadata).await.serve().await;
    receiver.write("pushweir.toml", format!("auth.mode = 'cloud-run-iam'\n{config}"));
    receiver.signal(rustix::process::Signal::HUP);
    receiver.logs("the metadata server answered HTTP 404").await;
    assert_eq!(receiver.push(&Push::new().token(&stripped(&token(other_issuer(), &json!({}))))).await, 401);
}

#[tokio::test]
async fn cloud_run_iam_mode_checks_claims_and_runs_only_on_cloud_run() {
    let config = format!("auth.mode = 'cloud-run-iam'\n{}{FILE_SINK}on_volume = true", route(""));
    assert_eq!(Workspace::new(&config).await.run("serve CONFIG").await.status, Some(2));
    let metadata = Mock::start(|request| {
        assert_eq!(request.path, "/computeMetadata/v1/instance/region");
        assert_eq!(request.headers["metadata-flavor"], "Google");
        Reply::with(200, METADATA_FLAVOR, "projects/123/regions/us-central1")
    })
    .await;
    let receiver = create_knative_workspace(&config, &metadata).await.serve().await;
    let bare = |changes| stripped(&token(other_issuer(), &changes));
    for (changes, status) in [
        (json!({}), 204),
        (json!({ "email": OTHER }), 403),
        (json!({ "aud": "x" }), 401),
        (json!({ "exp": 1 }), 401),
    ] {
        assert_eq!(receiver.push(&Push::new().token(&bare(changes))).await, status);
    }
    let checked_by_iam = format!("Bearer {}", bare(json!({ "email": OTHER })));
    let push = Push::new().token(&bare(json!({}))).header("X-Serverless-Authorization", &checked_by_iam);
    assert_eq!(receiver.push(&push).await, 403, "beside that header, Authorization is unchecked");
}

#[tokio::test]
async fn the_token_can_come_in_another_header_which_no_record_keeps() {
    let receiver =
        Receiver::start(&format!("auth.header = 'X-Caller'\n{}{FILE_SINK}", route("format = 'unwrapped'")))
            .await;
    assert_eq!(receiver.push(&Push::raw("hi")).await, 401);
    let push = Push::raw("hi")
        .token("the gateway's")
        .header("X-Caller", &format!("Bearer {}", token(issuer(), &json!({}))));
    assert_eq!(receiver.stored(&push).await["attributes"], json!({}));
}
