//! What must hold for any input. The fuzz targets and the property tests both call these.

use actix_web::http::header::{HeaderName, HeaderValue};
use bytes::Bytes;

use crate::config::Config;
use crate::ingress::push::format::{self, Request};
use crate::message::{DeliveryKey, Message, Nack, Record};
use crate::pipeline::Format;
use crate::settings::{Environment, LoadScope, Source};
use crate::sink::Registry;
use crate::sink::shape::Shape;

/// `kind` picks the request's format and headers. One of them takes its value from the body's first line.
pub fn is_refused_or_becomes_one_line(kind: u8, body: &[u8]) {
    let line = body.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let pubsub = &b"google.cloud.pubsub.topic.v1.messagePublished"[..];
    let parsed = match kind % 7 {
        0 | 1 => parse(Format::Wrapped, &[], body),
        2 => parse(Format::Wrapped, &[("content-type", b"application/cloudevents+json")], body),
        3 => parse(Format::Wrapped, &[("ce-type", pubsub), ("ce-source", b"//x/projects/p/topics/t")], body),
        4 => parse(Format::Wrapped, &[("ce-type", b"other"), ("ce-source", line), ("ce-id", line)], body),
        5 => parse(Format::Unwrapped, &[("x-goog-pubsub-publish-time", line)], body),
        _ => parse(Format::Unwrapped, &[("x-goog-pubsub-message-id", line), ("attribute", line)], body),
    };
    let message = match parsed {
        Ok(message) => message,
        Err(nack) => return assert_eq!(nack.reason.status(), 400),
    };
    let data = crate::transform::codec::guess(&message.data);
    let record = Record::new("r", DeliveryKey::new("r", &message), &message, data.payload());
    for shape in [Shape::Record, Shape::Envelope, Shape::Dsp] {
        let line = shape.line(&record).expect("this shape holds anything");
        assert_eq!(memchr::memchr2(b'\n', b'\r', &line), Some(line.len() - 1));
        serde_json::from_str::<serde::de::IgnoredAny>(str::from_utf8(&line).expect("UTF-8")).expect("JSON");
    }
}

pub(crate) fn parse(format: Format, headers: &[(&'static str, &[u8])], body: &[u8]) -> Result<Message, Nack> {
    let header = |name, value| Some((HeaderName::from_static(name), HeaderValue::from_bytes(value).ok()?));
    let headers = headers.iter().filter_map(|&(name, value)| header(name, value)).collect();
    format::read(
        format,
        Request { path: "/", headers: &headers, token_header: "authorization" },
        Bytes::copy_from_slice(body),
    )
}

/// A form feed separates the files. No path in the input is opened.
pub fn is_valid_or_has_located_mistakes(text: &str) {
    let sources: Vec<_> = text.split('\u{c}').map(|text| Source::text("input", text)).collect();
    match Config::read(&sources, &Environment::default(), &Registry::builtin(), LoadScope::Nothing) {
        Ok(config) => {
            let names = config.routes.iter().flat_map(|route| route.sinks.iter().chain(&route.quarantine));
            assert!(
                !config.routes.is_empty() && names.into_iter().all(|name| config.sinks.contains_key(name))
            );
            let is_closed =
                config.routes.iter().all(|route| !route.accounts.is_empty() && !route.audiences.is_empty());
            assert!(is_closed || config.auth.mode == crate::auth::Mode::None);
        }
        Err(problems) => {
            assert!(!problems.0.is_empty() && problems.0.iter().all(|problem| problem.position.is_some()))
        }
    }
}
