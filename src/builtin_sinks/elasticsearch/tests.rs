use serde_json::{Value, json};

use super::*;

fn build_key() -> DeliveryKey {
    DeliveryKey::digest(&[b"key"])
}

fn classify_item(item: &Value) -> Outcome {
    let reply = Reply::of(200, &json!({ "items": [{ "create": item }] }).to_string());
    parse_items(&reply, 1).unwrap()[0].classify(build_key())
}

#[test]
fn an_error_is_classified_by_its_status_and_type() {
    for (status, kind, reason, expected) in [
        (201, "", "classified", "retry"),
        (409, "other", "", "retry"),
        (400, "document_parsing_exception", "classified", "rejected"),
        (400, "illegal_argument_exception", "no write index is defined for alias [a]", "blocked"),
        (
            400,
            "illegal_argument_exception",
            "Validation Failed: 1: this action would add [2] total shards",
            "blocked",
        ),
        (400, "script_exception", "classified", "rejected"),
        (500, "fail_processor_exception", "classified", "rejected"),
        (400, "index_closed_exception", "", "blocked"),
        (400, "new_kind_of_exception", "classified", "retry"),
        (403, "security_exception", "", "blocked"),
        (404, "index_not_found_exception", "", "blocked"),
        (429, "circuit_breaking_exception", "", "retry"),
        (503, "", "", "retry"),
    ] {
        for failure_store in [None, Some("not_enabled"), Some("failed")] {
            let error = json!({ "type": kind, "reason": reason });
            let outcome =
                classify_item(&json!({ "status": status, "error": error, "failure_store": failure_store }));
            assert_eq!(outcome.kind(), expected, "{status} {kind} {failure_store:?}");
            assert!(!outcome.cause().unwrap().summary().contains("classified"));
        }
    }
}

#[test]
fn a_success_is_stored_unless_it_names_the_failure_store() {
    for (failure_store, expected) in [
        (None, "stored"),
        (Some("not_applicable_or_unknown"), "stored"),
        (Some("used"), "rejected"),
        (Some("failed"), "retry"),
        (Some("new_state"), "retry"),
    ] {
        let outcome = classify_item(&json!({ "status": 201, "failure_store": failure_store }));
        assert_eq!(outcome.kind(), expected, "{failure_store:?}");
    }
}

#[test]
fn a_conflict_is_stored_only_if_it_names_the_delivery_key() {
    let key = build_key().to_string();
    for (id, id_in_reason, failure_store, expected) in [
        (Some(key.as_str()), key.as_str(), None, "stored"),
        (None, &key, None, "stored"),
        (Some("classified"), "classified", None, "rejected"),
        (None, "classified", None, "rejected"),
        (Some(&key), &key, Some("failed"), "retry"),
    ] {
        let reason = format!("[{id_in_reason}]: version conflict, document already exists");
        let error = json!({ "type": "version_conflict_engine_exception", "reason": reason });
        let outcome = classify_item(
            &json!({ "_id": id, "status": 409, "error": error, "failure_store": failure_store }),
        );
        assert_eq!(outcome.kind(), expected, "{id:?}");
        assert!(outcome.cause().is_none_or(|cause| !cause.summary().contains("classified")));
    }
}

#[test]
fn a_response_that_does_not_account_for_every_document_is_a_retry() {
    for body in [
        "",
        "{}",
        "<html>",
        r#"{"errors":false,"items":[]}"#,
        r#"{"items":[{}]}"#,
        r#"{"items":[{"create":{}}]}"#,
        r#"{"items":[{"create":{"status":201}}"#,
        r#"{"items":[{"create":{"status":201}},{"create":{"status":201}}]}"#,
    ] {
        assert_eq!(parse_items(&Reply::of(200, body), 1).err().unwrap().kind(), "retry", "{body}");
    }
}
