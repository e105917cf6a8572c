//! Pub/Sub's administration API as the service has it: the emulator, behind a proxy that adds what the emulator
//! lacks. That is IAM, the project number, denied permissions, and the subscription fields of [`UNSUPPORTED_FIELDS`].

use std::collections::BTreeMap;

use google_cloud_iam_v1::model::{Policy, SetIamPolicyRequest};
use serde_json::{Map, Value, json};

use super::servers::call;
use super::{Emulator, Mock, Reply, Request, Shared, json_reply};

/// The emulator refuses to update the first two, and refuses the third above 7 days.
const UNSUPPORTED_FIELDS: [&str; 3] = ["labels", "expirationPolicy", "messageRetentionDuration"];

pub(crate) struct AdminProxy {
    pub(crate) emulator: Emulator,
    pub(crate) mock: Mock,
    pub(crate) state: Shared<AdminState>,
}

#[derive(Default)]
pub(crate) struct AdminState {
    emulator_address: String,
    /// By subscription name, the fields that replace those in the emulator's responses.
    pub(crate) overrides: BTreeMap<String, Map<String, Value>>,
    pub(crate) policies: BTreeMap<String, Policy>,
    /// The method and path of each request that changed something.
    pub(crate) changes: Vec<String>,
    /// Of the last request.
    pub(crate) last_body: Value,
    /// Requests that have this in their method and path get PERMISSION_DENIED.
    pub(crate) denied: Option<&'static str>,
}

struct Response {
    status: u16,
    body: Value,
}

impl AdminProxy {
    /// With the topic `orders`.
    pub(crate) async fn start() -> Self {
        let emulator = Emulator::start().await;
        emulator.create_topic("orders");
        let state = Shared::<AdminState>::default();
        state.lock().emulator_address.clone_from(&emulator.address);
        let handler_state = state.clone();
        let mock = Mock::start(move |request| handler_state.lock().handle_request(request)).await;
        Self { emulator, mock, state }
    }

    /// Like [`Emulator::call`]. It is not recorded as a change.
    pub(crate) fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let response = self.state.lock().forward(method, &format!("projects/p/{path}"), "", body);
        assert_eq!(response.status, 200, "{method} {path}: {}", response.body);
        response.body
    }
}

impl AdminState {
    fn handle_request(&mut self, request: &Request) -> Reply {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let path = path.strip_prefix("/v1/").unwrap();
        let request_line = format!("{} {path}", request.method);
        if self.denied.is_some_and(|part| request_line.contains(part)) {
            let error =
                json!({ "code": 403, "status": "PERMISSION_DENIED", "message": "Denied by the test." });
            return json_reply(403, &json!({ "error": error }));
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        self.last_body = body.clone();
        let response = match path.split_once(':') {
            None if path == "projects/p" => Response { status: 200, body: json!({ "projectNumber": "42" }) },
            Some((resource, verb)) if verb.contains("Iam") => self.handle_iam(resource, verb, body),
            // Small pages, so that a listing has several.
            _ => self.forward(&request.method, path, &query.replace("pageSize=1000", "pageSize=2"), body),
        };
        if response.status == 200 && request.method != "GET" && !path.ends_with(":testIamPermissions") {
            self.changes.push(request_line);
        }
        json_reply(response.status, &response.body)
    }

    fn handle_iam(&mut self, resource: &str, verb: &str, body: Value) -> Response {
        let lookup = self.forward("GET", resource, "", Value::Null);
        let body = match verb {
            _ if lookup.status != 200 => return lookup,
            "getIamPolicy" => json!(self.policies.get(resource).cloned().unwrap_or_default()),
            "setIamPolicy" => {
                let request: SetIamPolicyRequest = serde_json::from_value(body).unwrap();
                self.policies.insert(resource.into(), request.policy.unwrap());
                json!(self.policies[resource])
            }
            _ => body,
        };
        Response { status: 200, body }
    }

    fn forward(&mut self, method: &str, path: &str, query: &str, mut body: Value) -> Response {
        match (method, path.split('/').collect::<Vec<_>>().as_slice()) {
            // The service answers NOT_FOUND for a missing topic, where the emulator has an empty list.
            ("GET", [.., "topics", _, "subscriptions"]) => {
                let lookup = self.forward("GET", path.trim_end_matches("/subscriptions"), "", Value::Null);
                if lookup.status != 200 {
                    return lookup;
                }
            }
            ("PUT", [.., "subscriptions", _]) => {
                let fields = body.as_object_mut().unwrap();
                let unsupported = UNSUPPORTED_FIELDS.iter().filter_map(|field| fields.remove_entry(*field));
                self.overrides.insert(path.into(), unsupported.collect());
            }
            ("PATCH", _) => {
                let overrides = self.overrides.entry(path.into()).or_default();
                let mut forwarded_fields = Vec::new();
                for field in body["updateMask"].as_str().unwrap().split(',') {
                    overrides.remove(field);
                    if !UNSUPPORTED_FIELDS.contains(&field) {
                        forwarded_fields.push(field);
                    } else if let Some(value) = body["subscription"].get(field) {
                        overrides.insert(field.into(), value.clone());
                    }
                }
                if forwarded_fields.is_empty() {
                    return self.forward("GET", path, "", Value::Null);
                }
                body["updateMask"] = forwarded_fields.join(",").into();
            }
            ("DELETE", _) => drop(self.policies.remove(path)),
            _ => {}
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, body) =
            call(&self.emulator_address, &format!("{method} /v1/{path}?{query}"), &body).unwrap();
        let mut body: Value = serde_json::from_slice(&body).unwrap();
        match body.get_mut("subscriptions").and_then(Value::as_array_mut) {
            Some(listed) => listed.iter_mut().for_each(|subscription| self.apply_overrides(subscription)),
            None => self.apply_overrides(&mut body),
        }
        Response { status, body }
    }

    /// If `resource` is a subscription, adds its overrides and the defaults that the service fills in.
    fn apply_overrides(&self, resource: &mut Value) {
        let Some(overrides) = resource["name"].as_str().and_then(|name| self.overrides.get(name)) else {
            return;
        };
        resource["expirationPolicy"] = json!({ "ttl": "2678400s" });
        resource["pushConfig"]["attributes"] = json!({ "x-goog-version": "v1" });
        resource.as_object_mut().unwrap().extend(overrides.clone());
    }
}
