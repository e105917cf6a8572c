//! `type = "http"`: POSTs records to a URL, in batches or one at a time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::support::client::{Client, REPLY_LIMIT, Reply, config, content_type};
use super::support::google;
use super::support::intake::IntakeLimits;
use crate::message::{Cause, DeliveryKey, Record};
use crate::settings::{Secret, Size, Span};
use crate::sink::shape::Shape;
use crate::sink::{Encoded, Invalid, Limits, Outcome, Probed, Setup, Sink, Written};

/// Pub/Sub's own ack codes, less the 102 that never ends a request.
const STORED: [u16; 4] = [200, 201, 202, 204];
const REJECTED: [u16; 3] = [400, 413, 422];

config! {
    /// POSTs records to a URL.
    struct HttpConfig {
        /// Where to POST. It can be a secret.
        url: Secret,
        /// How records make up a request. Default: "ndjson", or "single" with shape "envelope".
        format: Option<Format>,
        /// Whether to compress requests. Default: false.
        #[serde(default)]
        gzip: bool,
        /// The statuses that mean a record can never be taken. Default: 400, 413 and 422; none with shape "envelope".
        reject_statuses: Option<Vec<u16>>,
        /// Whether a success is nacked if its body is an HTML page or a JSON error. Default: true.
        check_response: Option<bool>,
        /// A top-level time attribute that is older, such as "timestamp", gains the prefix "original_". Default: "17h" if the URL is Datadog's; else none.
        max_event_age: Option<Span>,
        /// A larger record is rejected, for a destination that would truncate it. Default: "1 MB" if the URL is Datadog's; else none.
        max_record_size: Option<Size>,
        /// Send a Google ID token, as a private Cloud Run service needs.
        #[serde(default, deserialize_with = "crate::settings::switch")]
        id_token: Option<IdToken>,
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("title" = "true or table", "type" = ["boolean", "object"]))]
struct IdToken {
    /// Default: the URL without its path.
    audience: Option<String>,
    /// A Google credentials file. Default: Application Default Credentials.
    credentials_file: Option<PathBuf>,
    /// A service account to act as.
    impersonate: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    /// A batch as lines.
    Ndjson,
    /// A batch as a JSON array.
    Array,
    /// One request a message, with an `Idempotency-Key`.
    Single,
}

pub(super) struct HttpSink {
    client: Client,
    shape: Shape,
    format: Format,
    rejected: Vec<u16>,
    check_response: bool,
    intake_limits: IntakeLimits,
}

pub(super) struct Part {
    bytes: Vec<u8>,
    media_type: &'static str,
    key: DeliveryKey,
}

impl Encoded for Part {
    fn size(&self) -> usize {
        // An array's first element has a bracket on each side.
        self.bytes.len() + 2
    }
}

impl Sink for HttpSink {
    type Config = HttpConfig;
    type Item = Part;

    fn new(config: HttpConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let shape = setup.shape();
        // To a push handler every other status means "again later", as it does to Pub/Sub.
        let (format, rejected) = if shape == Shape::Envelope {
            (Format::Single, &[][..])
        } else {
            (Format::Ndjson, &REJECTED[..])
        };
        let format = config.format.unwrap_or(format);
        let rejected = config.reject_statuses.clone().unwrap_or_else(|| rejected.to_vec());
        if let Some(status) = rejected.iter().find(|status| !(400..600).contains(*status)) {
            setup.report(Invalid::new(
                "reject_statuses",
                format!("{status} is not an error status, 400 to 599"),
            ));
        }
        if format == Format::Single {
            setup.forbid_batches("with format \"single\" each request carries one message");
        }
        let mut client = config.client(config.gzip, setup)?;
        if let Some(IdToken { audience, credentials_file, impersonate }) = config.id_token {
            let account =
                google::account("id_token", credentials_file.as_deref(), impersonate.as_deref(), setup);
            client.sign(&account, audience)?;
        }
        let intake_limits = IntakeLimits::new(client.url(), config.max_event_age, config.max_record_size);
        let check_response = config.check_response.unwrap_or(true);
        Ok(Self { client, shape, format, rejected, check_response, intake_limits })
    }

    fn limits(&self) -> Limits {
        match self.format {
            // Room for a handler that needs a minute a message.
            Format::Single => Limits {
                max_messages: 1,
                concurrency: 64,
                timeout: Duration::from_secs(90),
                ..Limits::default()
            },
            Format::Ndjson | Format::Array => Limits::default(),
        }
    }

    async fn open(&self) -> Result<(), Cause> {
        self.client.open().map(drop)
    }

    fn encode(&self, record: &Record<'_>) -> Result<Part, Cause> {
        let (mut bytes, media_type) = match self.format {
            Format::Ndjson => (self.shape.line(record)?, "application/x-ndjson"),
            Format::Array => (self.shape.json(record)?, "application/json"),
            Format::Single => self.shape.body(record)?,
        };
        self.intake_limits.rename_time_attributes(&mut bytes);
        self.intake_limits.check_size(|| bytes.len())?;
        Ok(Part { bytes, media_type, key: record.key })
    }

    async fn write(&self, batch: Vec<Arc<Part>>) -> Written {
        let mut headers = content_type(batch[0].media_type);
        if self.format == Format::Single {
            let key =
                HeaderValue::try_from(batch[0].key.to_string()).expect("hex digits make a header value");
            headers.insert(HeaderName::from_static("idempotency-key"), key);
        }
        let reply = self.client.post("", headers, self.join(&batch), REPLY_LIMIT).await;
        let classify_reply = |reply| match classify(&reply, &self.rejected) {
            Outcome::Stored => self.find_failure_in_body(&reply, &batch).unwrap_or(Outcome::Stored),
            failure => failure,
        };
        Written::All(reply.map_or_else(|lost| lost, classify_reply))
    }

    async fn probe(&self) -> Probed {
        let result = self.client.options().await.and_then(|reply| match reply.status.as_u16() {
            300..=399 | 401 | 403 | 502..=504 => Err(reply.failure()),
            _ => Ok(reply),
        });
        match result {
            // Some frameworks answer OPTIONS with a page, whatever the handler returns for a POST.
            Ok(reply) if reply.status.is_success() && reply.is_html_page() => Probed::Warns(
                "it answers an OPTIONS request with an HTML page; check that url is not a login page".into(),
            ),
            _ => Probed::of(
                result.map(drop),
                "it answers an OPTIONS request, and does not refuse the credentials",
            ),
        }
    }
}

impl HttpSink {
    /// The outcome of a success whose body shows that the batch was not stored.
    fn find_failure_in_body(&self, reply: &Reply, batch: &[Arc<Part>]) -> Option<Outcome> {
        const OVERRIDE: &str = "or set check_response = false if this response means stored";
        // A push handler acks with its status alone. Only a whole page shows that something else answered.
        let is_handler_reply = self.shape == Shape::Envelope && !reply.is_html_document();
        if !self.check_response || is_handler_reply {
            return None;
        }
        if reply.is_html_page() {
            let advice = format!(
                " with an HTML page, such as a login page; check the sink's url and credentials, {OVERRIDE}"
            );
            return Some(Outcome::Blocked(reply.cause(&advice)));
        }
        let request = if self.format == Format::Single { &batch[0].bytes[..] } else { &[] };
        let field = find_error_field(&reply.body, request)?;
        Some(Outcome::Retry(
            reply.cause(&format!(
                " with an error in the body's \"{field}\"; check the destination, {OVERRIDE}"
            )),
        ))
    }

    fn join(&self, batch: &[Arc<Part>]) -> Vec<u8> {
        let mut body = Vec::with_capacity(batch.iter().map(|part| part.size()).sum());
        for part in batch {
            if self.format == Format::Array {
                body.push(if body.is_empty() { b'[' } else { b',' });
            }
            body.extend_from_slice(&part.bytes);
        }
        if self.format == Format::Array {
            body.push(b']');
        }
        body
    }
}

/// The top-level field of a JSON response that reports an error. A field that the `request` has with the same value
/// is an echo of the stored record.
fn find_error_field(response: &[u8], request: &[u8]) -> Option<&'static str> {
    const NO_ERROR: [&str; 8] = ["", "0", "false", "no", "none", "null", "ok", "success"];
    let response = str::from_utf8(response).ok()?;
    ["ok", "success", "error", "errors"].into_iter().find(|&field| {
        read_field(response, field).is_some_and(|value| {
            let is_error = match (field, &value) {
                ("ok" | "success", value) => value == false,
                (_, Value::Bool(flag)) => *flag,
                (_, Value::Number(count)) => count.as_f64() != Some(0.0),
                (_, Value::String(text)) => {
                    !NO_ERROR.iter().any(|word| text.trim().eq_ignore_ascii_case(word))
                }
                (_, Value::Array(elements)) => !elements.is_empty(),
                (_, Value::Object(members)) => !members.is_empty(),
                (_, Value::Null) => false,
            };
            is_error
                && str::from_utf8(request).ok().and_then(|request| read_field(request, field)) != Some(value)
        })
    })
}

/// It also finds a field that precedes the point where `json` was truncated.
fn read_field(json: &str, field: &str) -> Option<Value> {
    let mut found = None;
    crate::encoding::json::members(json.trim_start(), |name, value| {
        if name == field {
            found = serde_json::from_str(value).ok();
        }
    });
    found
}

fn classify(reply: &Reply, rejected: &[u16]) -> Outcome {
    match reply.status.as_u16() {
        status if STORED.contains(&status) => Outcome::Stored,
        status if rejected.contains(&status) => Outcome::Rejected(reply.cause("")),
        _ => reply.failure(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(status: u16, rejected: &[u16]) -> &'static str {
        classify(&Reply::of(status, ""), rejected).kind()
    }

    #[test]
    fn a_top_level_json_error_is_found_unless_it_echoes_the_request() {
        for (response, request, expected) in [
            (r#"{"ok":false}"#, "", Some("ok")),
            (r#" {"success":false}"#, "", Some("success")),
            (r#"{"error":{"code":7}}"#, r#"{"error":"other"}"#, Some("error")),
            (r#"{"errors":[{"index":3}]}"#, "", Some("errors")),
            (r#"{"errors":2}"#, "", Some("errors")),
            (r#"{"took":1,"errors":true,"items":[{"crea"#, "", Some("errors")),
            (r#"{"ok":true,"error":null,"errors":[]}"#, "", None),
            (r#"{"success":3,"error":"","errors":0}"#, "", None),
            (r#"{"data":{"error":"nested"}}"#, "", None),
            (r#"{"id":1,"error":"disk full"}"#, r#"{"error": "disk full"}"#, None),
            ("error", "", None),
            ("", "", None),
        ] {
            assert_eq!(find_error_field(response.as_bytes(), request.as_bytes()), expected, "{response}");
        }
    }

    #[test]
    fn statuses_are_read_as_documented() {
        let table: [(&str, &[u16]); 4] = [
            ("stored", &[200, 201, 202, 204]),
            ("rejected", &[400, 413, 422]),
            ("blocked", &[301, 302, 307, 401, 403, 404, 405]),
            ("retry", &[203, 206, 207, 260, 408, 409, 429, 500, 503]),
        ];
        for (expected, statuses) in table {
            statuses.iter().for_each(|&status| assert_eq!(kind(status, &REJECTED), expected, "{status}"));
        }
        assert_eq!((kind(409, &[409]), kind(400, &[409])), ("rejected", "retry"));
    }
}
