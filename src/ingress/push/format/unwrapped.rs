//! A push whose body is the payload, and whose headers are its metadata and attributes.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::credentials::{is_credential_name, is_credential_value, log_dropped_header};
use super::{Request, time, unquoted};
use crate::message::{Message, Nack};

/// Attributes arrive as headers with no prefix, so these can be told from them only by name.
#[rustfmt::skip]
const NOT_ATTRIBUTES: &[&str] = &[
    // Credentials.
    "api-key", "apikey", "authorization", "cookie", "x-api-key", "x-auth-token",
    // HTTP.
    "accept", "accept-charset", "accept-encoding", "accept-language", "cache-control", "connection",
    "content-encoding", "content-length", "content-type", "expect", "from", "host", "http2-settings",
    "keep-alive", "pragma", "te", "trailer", "transfer-encoding", "upgrade", "user-agent",
    // Proxies.
    "cdn-loop", "cf-connecting-ip", "cf-ipcountry", "cf-ray", "cf-visitor", "forwarded", "true-client-ip", "via",
    "x-client-ip", "x-endpoint-api-userinfo", "x-real-ip", "x-request-id", "x-scheme",
    // Tracing.
    "b3", "baggage", "grpc-trace-bin", "sentry-trace", "traceparent", "tracestate", "uber-trace-id",
    "x-cloud-trace-context",
];
#[rustfmt::skip]
const NOT_ATTRIBUTE_PREFIXES: &[&str] = &[
    "cf-access-", "proxy-", "x-amzn-", "x-apigateway-", "x-appengine-", "x-auth-request-", "x-b3-", "x-datadog-",
    "x-envoy-", "x-forwarded-", "x-goog-", "x-google-", "x-original-", "x-serverless-",
];

pub(super) fn read(request: &Request<'_>, body: Bytes) -> Result<Message, Nack> {
    let mut id = None;
    let mut subscription = None;
    let mut ordering_key = None;
    let mut publish_time = None;
    let mut delivery_attempt = None;
    let mut attributes = BTreeMap::new();
    for (name, value) in request.headers {
        let name = name.as_str();
        let text = || {
            str::from_utf8(value.as_bytes())
                .map_err(|_| Nack::bad_request(format!("the header {name} is not UTF-8")))
        };
        if let Some(field) = name.strip_prefix("x-goog-pubsub-") {
            match (field, unquoted(text()?)) {
                (_, "") => {}
                ("message-id", text) => id = Some(text.into()),
                ("subscription-name", text) => subscription = Some(text.into()),
                ("ordering-key", text) => ordering_key = Some(text.into()),
                ("publish-time", text) => publish_time = Some(time(name, text).map_err(Nack::bad_request)?),
                ("delivery-attempt", text) => {
                    delivery_attempt = text.parse().ok().filter(|&attempt| attempt > 0)
                }
                _ => {}
            }
        } else if name != request.token_header && is_attribute(name) {
            if is_credential_name(name) || is_credential_value(value.as_bytes()) {
                log_dropped_header(name);
                continue;
            }
            let text = text()?;
            // HTTP's own rule for a repeated header.
            let join = |earlier: &mut String| earlier.extend([", ", text]);
            attributes.entry(name.to_owned()).and_modify(join).or_insert_with(|| text.to_owned());
        }
    }
    Ok(Message {
        publish_time,
        subscription,
        ordering_key,
        delivery_attempt,
        attributes,
        ..Message::new(id, body)
    })
}

/// Whether a header of this name, in any letter case, can become an attribute.
pub(crate) fn can_be_attribute(name: &str) -> bool {
    http::HeaderName::try_from(name)
        .is_ok_and(|name| is_attribute(name.as_str()) && !is_credential_name(name.as_str()))
}

fn is_attribute(name: &str) -> bool {
    !NOT_ATTRIBUTES.contains(&name)
        && !NOT_ATTRIBUTE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !name.ends_with("-authorization")
}
