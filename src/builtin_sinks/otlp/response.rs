//! What an OTLP server's response means for a batch.

use opentelemetry_proto::tonic::collector::logs::v1::{ExportLogsPartialSuccess, ExportLogsServiceResponse};
use prost::Message;
use serde::Deserialize;
use serde_json::Value;

use crate::builtin_sinks::support::client::{REPLY_LIMIT, Reply};
use crate::message::Cause;
use crate::sink::Outcome;

/// From Loki's validation errors about an entry's time.
const TIMESTAMP_ERRORS: [&str; 4] =
    ["entry too far behind", "entry out of order", "has timestamp too old", "has timestamp too new"];

/// Unknown fields are refused, because one of them could be the error.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonResponse {
    #[serde(rename = "partialSuccess", alias = "partial_success")]
    partial_success: Option<JsonPartialSuccess>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonPartialSuccess {
    /// A number or a string.
    #[serde(rename = "rejectedLogRecords", alias = "rejected_log_records")]
    rejected_count: Option<Value>,
    #[serde(rename = "errorMessage", alias = "error_message")]
    error_message: Option<String>,
}

/// A partial success gives a count and names no record. Only splitting finds them, at the price of duplicates.
pub(super) fn classify(reply: &Reply) -> Outcome {
    match reply.status.as_u16() {
        // The last two are Datadog's and Loki's.
        200 | 202 | 204 => match parse_partial_success(reply) {
            Some(partial) if partial.rejected_log_records == 0 => Outcome::Stored,
            Some(partial) => Outcome::Rejected(
                Cause::new("it reported a partial success").with_detail(partial.error_message),
            ),
            None => reply.unreadable(),
        },
        400 | 413 | 422 => Outcome::Rejected(reply.cause("")),
        415 => Outcome::Blocked(reply.cause("; it must take OTLP as protobuf")),
        _ => reply.failure(),
    }
}

/// Whether the server refused records because of their time.
pub(super) fn is_timestamp_error(reply: &Reply) -> bool {
    reply.status == 400 && reply.contains_any(&TIMESTAMP_ERRORS)
}

/// `None` if the response is not OTLP's.
fn parse_partial_success(reply: &Reply) -> Option<ExportLogsPartialSuccess> {
    let media_type = reply.media_type();
    if media_type.contains("html") || reply.body.len() >= REPLY_LIMIT {
        return None;
    }
    // A full success is the empty protobuf message.
    if reply.body.is_empty() {
        return Some(ExportLogsPartialSuccess::default());
    }
    if media_type.contains("json") {
        return parse_json(&reply.body);
    }
    // Nearly any bytes are valid protobuf of unknown fields, so the one known field is required.
    let body = media_type.contains("protobuf").then_some(&reply.body[..])?;
    ExportLogsServiceResponse::decode(body).ok()?.partial_success
}

fn parse_json(body: &[u8]) -> Option<ExportLogsPartialSuccess> {
    // serde would read a struct from an array too.
    let object = body.trim_ascii_start().starts_with(b"{").then_some(body)?;
    let partial = serde_json::from_slice::<JsonResponse>(object).ok()?.partial_success.unwrap_or_default();
    let rejected_log_records = match partial.rejected_count {
        None => 0,
        Some(Value::String(digits)) => digits.parse().ok()?,
        Some(number) => number.as_i64()?,
    };
    Some(ExportLogsPartialSuccess {
        rejected_log_records,
        error_message: partial.error_message.unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::builtin_sinks::support::client::content_type;

    #[test]
    fn only_a_response_that_drops_nothing_is_a_success() {
        let json = "application/json";
        let protobuf = "application/x-protobuf";
        for (status, media_type, body, expected) in [
            (200, protobuf, "", "stored"),
            (204, "", "", "stored"),
            (202, json, "{}", "stored"),
            (200, json, r#"{"partialSuccess":{}}"#, "stored"),
            (200, json, r#"{"partialSuccess":null}"#, "stored"),
            (200, protobuf, "\n\0", "stored"),
            (200, protobuf, "\n\x03\x12\x01w", "stored"),
            (200, protobuf, "\n\x02\x08\x02", "rejected"),
            (200, json, r#"{"partialSuccess":{"rejectedLogRecords":"2"}}"#, "rejected"),
            (200, json, r#"{"partialSuccess":{"rejected_log_records":2}}"#, "rejected"),
            (200, json, r#"{"partialSuccess":"failed"}"#, "retry"),
            (200, json, r#"{"partialSuccess":{"rejectedSpans":2}}"#, "retry"),
            (200, json, r#"{"partialSuccess":{},"error":"quota"}"#, "retry"),
            (200, json, r#"{"partialSuccess":{"#, "retry"),
            (200, json, r#"{"error":"sign in"}"#, "retry"),
            (200, json, "[null]", "retry"),
            // A `google.rpc.Status` with only a message, and a truncated partial success.
            (200, protobuf, "\x12\x06denied", "retry"),
            (200, protobuf, "\n\x02\x08", "retry"),
            (200, "text/html", "hi", "retry"),
            (200, "Text/HTML; charset=utf-8", "", "retry"),
            (260, protobuf, "", "retry"),
            (400, protobuf, "", "rejected"),
            (404, "", "", "blocked"),
        ] {
            let reply = Reply { headers: content_type(media_type), ..Reply::of(status, body) };
            assert_eq!(classify(&reply).kind(), expected, "{status} {body:?}");
        }
    }
}
