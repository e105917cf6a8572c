//! A request's head and body as a message.

mod cloudevent;
mod credentials;
mod envelope;
#[cfg(test)]
mod tests;
mod unwrapped;

use actix_web::http::header::HeaderMap;
use bytes::Bytes;
use jiff::Timestamp;

use crate::encoding::text::strip_bom_bytes;
use crate::message::{Message, Nack, topic_at_end};
use crate::pipeline::Format;
pub(crate) use unwrapped::can_be_attribute;

/// Pub/Sub allows 100. Each costs far more memory than the bytes that it takes in a body.
const MOST_ATTRIBUTES: usize = 1000;

pub(crate) struct Request<'a> {
    pub(crate) path: &'a str,
    pub(crate) headers: &'a HeaderMap,
    /// The header that carries the token, which must not end up in a record.
    pub(crate) token_header: &'a str,
}

pub(crate) fn read(format: Format, request: Request<'_>, body: Bytes) -> Result<Message, Nack> {
    let mut message = match format {
        Format::Unwrapped => unwrapped::read(&request, body)?,
        Format::Wrapped => match cloudevent::Mode::of(request.headers) {
            Some(mode) => cloudevent::read(mode, request.headers, body)?,
            None => envelope::read(&body)?.into_message(),
        },
    };
    if message.topic.is_none() {
        message.topic = topic_at_end(request.path).map(Into::into);
    }
    Ok(message)
}

/// A wrapped body by itself.
pub(crate) fn envelope(body: &[u8]) -> Result<Message, Nack> {
    envelope::read(body).map(envelope::Envelope::into_message)
}

/// Editors on Windows begin a file with one, and `curl` sends it along.
fn without_byte_order_mark(body: &[u8]) -> &[u8] {
    strip_bom_bytes(body)
}

fn time(field: &str, text: &str) -> Result<Timestamp, String> {
    text.trim()
        .parse()
        .map_err(|_| format!("{field} is not an RFC 3339 time with a zone, such as 2026-01-02T03:04:05Z"))
}

fn unquoted(text: &str) -> &str {
    text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text)
}
