//! Scans and writes JSON with no tree, so that a payload is copied once and never parsed again.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use serde::Serialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::base64;

/// An open JSON object. Keys are this crate's own, and need no escaping.
pub(crate) struct Object<'a> {
    out: &'a mut Vec<u8>,
    empty: bool,
}

impl<'a> Object<'a> {
    pub(crate) fn open(out: &'a mut Vec<u8>) -> Self {
        out.push(b'{');
        Self { out, empty: true }
    }

    /// Goes on with an object that `out` ends in, and whose last brace has been taken off.
    pub(crate) fn reopen(out: &'a mut Vec<u8>, empty: bool) -> Self {
        Self { out, empty }
    }

    /// Like [`Self::key`], for one that needs escaping.
    pub(crate) fn any_key(&mut self, key: &impl Serialize) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.empty) {
            self.out.push(b',');
        }
        append(self.out, key);
        self.out.push(b':');
        self.out
    }

    /// Starts a field. The caller writes one JSON value.
    #[inline]
    pub(crate) fn key(&mut self, key: &'static str) -> &mut Vec<u8> {
        if !std::mem::take(&mut self.empty) {
            self.out.push(b',');
        }
        self.out.push(b'"');
        self.out.extend_from_slice(key.as_bytes());
        self.out.extend_from_slice(b"\":");
        self.out
    }

    pub(crate) fn field(&mut self, key: &'static str, value: &(impl Serialize + ?Sized)) {
        append(self.key(key), value);
    }

    pub(crate) fn optional(&mut self, key: &'static str, value: &Option<impl Serialize>) {
        if let Some(value) = value {
            self.field(key, value);
        }
    }

    pub(crate) fn time(&mut self, key: &'static str, time: Option<Timestamp>) {
        if let Some(time) = time {
            let out = self.key(key);
            out.push(b'"');
            DateTimePrinter::new().print_timestamp(&time, &mut *out).expect("a Vec takes every write");
            out.push(b'"');
        }
    }

    pub(crate) fn base64(&mut self, key: &'static str, bytes: &[u8]) {
        let out = self.key(key);
        out.push(b'"');
        base64::append(out, bytes);
        out.push(b'"');
    }

    pub(crate) fn close(self) {
        self.out.push(b'}');
    }
}

pub(crate) fn append(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(out, value).expect("map keys are strings, and a Vec takes every write");
}

/// Appends valid JSON as one line. A raw line break cannot be inside a string, so it and the indentation
/// after it mean nothing.
pub(crate) fn append_on_one_line(out: &mut Vec<u8>, json: &str) {
    let mut rest = json.as_bytes();
    while let Some(at) = memchr::memchr2(b'\n', b'\r', rest) {
        out.extend_from_slice(&rest[..at]);
        rest = rest[at..].trim_ascii_start();
    }
    out.extend_from_slice(rest);
}

/// Visits the members of a JSON object, or the items of a list by position, each as its own text.
pub(crate) fn members<'a>(json: &'a str, visit: impl FnMut(&str, &'a str)) {
    struct Members<F>(F);
    impl<'de, F: FnMut(&str, &'de str)> Visitor<'de> for Members<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object or a list")
        }

        fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<(), M::Error> {
            while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
                self.0(&unescape(key.get()).unwrap_or(Cow::Borrowed(key.get())), value.get());
            }
            Ok(())
        }

        fn visit_seq<S: SeqAccess<'de>>(mut self, mut items: S) -> Result<(), S::Error> {
            for position in 0_usize.. {
                let Some(item) = items.next_element::<&RawValue>()? else { break };
                self.0(&position.to_string(), item.get());
            }
            Ok(())
        }
    }
    if json.starts_with(['{', '[']) {
        // The text is valid JSON, and nothing in it is converted.
        let _ = serde_json::Deserializer::from_str(json).deserialize_any(Members(visit));
    }
}

pub(crate) fn unescape(string: &str) -> Option<Cow<'_, str>> {
    let inner = string.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str(string).ok().map(Cow::Owned) } else { Some(inner.into()) }
}
