//! Reads payloads from a user's files: JSON documents, JSON Lines or text lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::encoding::base64;
use crate::encoding::json::members;
use crate::encoding::text::{strip_bom, strip_bom_bytes};
use crate::message::Message;

/// Pub/Sub's limit.
pub(super) const MAX_MESSAGE_BYTES: usize = 10_000_000;

/// How a file is cut into messages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Split {
    /// As `json` if the first line opens a JSON value and leaves it open, else as `lines`.
    #[default]
    Auto,
    /// Each line that is not blank.
    Lines,
    /// Each JSON value, however many lines it takes.
    Json,
    /// Each element of a JSON array.
    Array,
    /// The whole file, byte for byte.
    Whole,
}

#[derive(Debug, thiserror::Error)]
#[error("{name}: {source}")]
pub(super) struct Unreadable {
    name: String,
    source: SampleError,
}

#[derive(Debug, thiserror::Error)]
enum SampleError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("message {number} is over Pub/Sub's limit of 10 MB")]
    TooLarge { number: u64 },
    #[error("not JSON in UTF-8: {0}")]
    NotJson(#[source] serde_json::Error),
    #[error("not JSON: {0}; if these are lines of text, add --split lines")]
    MisdetectedJson(#[source] serde_json::Error),
    #[error("not one JSON array: {0}")]
    NotArray(#[source] serde_json::Error),
    #[error("line {number} is not UTF-8 text; save it as UTF-8, or send its bytes with --split whole")]
    NotText { number: u64 },
}

type Payloads = Box<dyn Iterator<Item = Result<Vec<u8>, SampleError>> + Send>;

/// Like [`read_any_size`], for what Pub/Sub would take.
pub(super) fn read(
    path: &Path,
    split: Split,
) -> impl Iterator<Item = Result<Vec<u8>, Unreadable>> + Send + use<> {
    limit_size(path, read_any_size(path, split))
}

/// The samples of a table: an array of objects, as exports have it, stands for its elements.
pub(super) fn read_rows(
    path: &Path,
    split: Split,
) -> impl Iterator<Item = Result<Vec<u8>, Unreadable>> + Send + use<> {
    let split_array = |sample: &[u8]| {
        let elements: Vec<&RawValue> = serde_json::from_slice(sample).ok()?;
        let has_objects = elements.first().is_none_or(|first| first.get().starts_with('{'));
        has_objects.then(|| elements.iter().map(|element| Ok(element.get().into())).collect::<Vec<_>>())
    };
    read_any_size(path, split)
        .flat_map(move |sample| sample.as_deref().ok().and_then(split_array).unwrap_or_else(|| vec![sample]))
}

/// Refuses a payload that Pub/Sub would not take.
pub(super) fn limit_size<I: Iterator<Item = Result<Vec<u8>, Unreadable>> + Send>(
    path: &Path,
    payloads: I,
) -> impl Iterator<Item = Result<Vec<u8>, Unreadable>> + Send + use<I> {
    let name = path.display().to_string();
    payloads.zip(1_u64..).map(move |(payload, number)| match payload? {
        payload if payload.len() <= MAX_MESSAGE_BYTES => Ok(payload),
        _ => Err(Unreadable { name: name.clone(), source: SampleError::TooLarge { number } }),
    })
}

/// The payloads in a file, or on standard input for `-`. They are read as they are asked for.
fn read_any_size(
    path: &Path,
    split: Split,
) -> impl Iterator<Item = Result<Vec<u8>, Unreadable>> + Send + use<> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
    let input: io::Result<Box<dyn Read + Send>> =
        if is_stdin { Ok(Box::new(io::stdin())) } else { File::open(path).map(|file| Box::new(file) as _) };
    let payloads = input.and_then(|input| split_payloads(BufReader::new(input), split));
    let payloads = payloads.unwrap_or_else(|error| Box::new(std::iter::once(Err(error.into()))));
    payloads.map(move |payload| payload.map_err(|source| Unreadable { name: name.clone(), source }))
}

/// A sample as a message. One of pushweir's records, or a push as Pub/Sub sends it, brings its metadata along.
pub(super) fn message(sample: Vec<u8>) -> Message {
    let mut fields = BTreeMap::new();
    members(str::from_utf8(&sample).unwrap_or_default().trim(), |key, value| {
        fields.extend([(key.to_owned(), value)])
    });
    let has = |keys: &[&str]| keys.iter().all(|key| fields.contains_key(*key));
    let text = |key: &str| serde_json::from_str::<String>(fields.get(key)?).ok();
    let record = || {
        let decoded = || base64::decode(text("data_base64")?.as_bytes()).ok();
        let data = fields
            .get("data")
            .map(|json| json.as_bytes().into())
            .or_else(|| text("data_text").map(Vec::from))
            .or_else(decoded)?;
        Some(Message {
            publish_time: text("publish_time").and_then(|time| time.parse().ok()),
            subscription: text("subscription"),
            topic: text("topic"),
            ordering_key: text("ordering_key"),
            attributes: serde_json::from_str(fields.get("attributes")?).ok()?,
            ..Message::new(text("message_id"), data)
        })
    };
    let wrapped = has(&["message_id", "receive_time"]).then(record).flatten();
    let wrapped = wrapped.or_else(|| {
        has(&["message", "subscription"])
            .then(|| crate::ingress::push::format::envelope(&sample).ok())
            .flatten()
    });
    wrapped.unwrap_or_else(|| Message::new(None, sample))
}

fn split_payloads(mut input: impl BufRead + Send + 'static, split: Split) -> io::Result<Payloads> {
    let mut head = Vec::new();
    if split == Split::Whole {
        input.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut head)?;
        return Ok(Box::new(std::iter::once(Ok(head))));
    }
    while head.trim_ascii().is_empty() && read_line(&mut input, &mut head)? > 0 {
        let bom_length = head.len() - strip_bom_bytes(&head).len();
        head.drain(..bom_length);
    }
    let is_open = head.trim_ascii_start().first().is_some_and(|first| b"{[".contains(first))
        && serde_json::from_slice::<IgnoredAny>(&head).is_err_and(|error| error.is_eof());
    let input = Cursor::new(head).chain(input);
    let not_json = move |error| {
        if split == Split::Json { SampleError::NotJson(error) } else { SampleError::MisdetectedJson(error) }
    };
    let bytes = |value: Box<RawValue>| value.get().replace("\r\n", "\n").into_bytes();
    Ok(match split {
        Split::Array => match serde_json::from_reader::<_, Vec<Box<RawValue>>>(input) {
            Ok(elements) => Box::new(elements.into_iter().map(bytes).map(Ok)),
            Err(error) => Box::new(std::iter::once(Err(SampleError::NotArray(error)))),
        },
        _ if split == Split::Json || (split == Split::Auto && is_open) => Box::new(
            serde_json::Deserializer::from_reader(input)
                .into_iter()
                .map(move |value| value.map(bytes).map_err(not_json)),
        ),
        _ => Box::new(lines(input)),
    })
}

/// Appends a line with its end, which is LF, CR or CRLF, or stops once it is too long for a message.
fn read_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    let start = line.len();
    while line.len() - start <= MAX_MESSAGE_BYTES {
        let buffer = input.fill_buf()?;
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        let taken = end.map_or(buffer.len(), |end| end + 1);
        line.extend_from_slice(&buffer[..taken]);
        input.consume(taken);
        if line.ends_with(b"\r") && input.fill_buf()?.starts_with(b"\n") {
            line.push(b'\n');
            input.consume(1);
        }
        if end.is_some() || taken == 0 {
            break;
        }
    }
    Ok(line.len() - start)
}

fn lines(mut input: impl BufRead) -> impl Iterator<Item = Result<Vec<u8>, SampleError>> {
    let mut number = 0;
    std::iter::from_fn(move || {
        loop {
            let mut line = Vec::new();
            number += 1;
            match read_line(&mut input, &mut line) {
                Ok(0) => return None,
                Ok(length) if length > MAX_MESSAGE_BYTES + 2 => return Some(Ok(line)),
                Ok(_) => {}
                Err(error) => return Some(Err(error.into())),
            }
            let Some(text) = str::from_utf8(&line).ok().filter(|text| !text.contains('\0')) else {
                return Some(Err(SampleError::NotText { number }));
            };
            // Files that were joined each bring their byte order mark.
            let text = strip_bom(text).trim_end_matches(['\r', '\n']);
            if !text.trim().is_empty() {
                return Some(Ok(text.into()));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(text: &'static [u8], split: Split) -> Result<Vec<String>, SampleError> {
        split_payloads(text, split).unwrap().map(|payload| Ok(String::from_utf8(payload?).unwrap())).collect()
    }

    #[test]
    fn files_as_people_save_them_give_the_same_messages() {
        for text in
            [&b"{\"a\":1}\n[2]"[..], b"\xEF\xBB\xBF\r\n{\"a\":1}\r\n  \r\n[2]\r\n\r\n", b"{\"a\":1}\r[2]\r"]
        {
            assert_eq!(messages(text, Split::Auto).unwrap(), ["{\"a\":1}", "[2]"]);
        }
    }

    #[test]
    fn a_document_is_one_message_and_log_lines_are_many() {
        assert_eq!(
            messages(b"{\r\n \"a\": 1\r\n}\r\n{\n}", Split::Auto).unwrap(),
            ["{\n \"a\": 1\n}", "{\n}"]
        );
        assert_eq!(messages(b"[INFO] up\n[WARN] down", Split::Auto).unwrap().len(), 2);
        assert_eq!(messages(b"[1,\n {\"b\": 2}]", Split::Array).unwrap(), ["1", "{\"b\": 2}"]);
    }

    #[test]
    fn what_cannot_be_read_names_its_line() {
        assert!(messages(b"one\r\n\xFF\r\n", Split::Auto).unwrap_err().to_string().starts_with("line 2 "));
        assert!(messages(b"{\n \"a\": 1,\n}", Split::Auto).unwrap_err().to_string().contains("line 3"));
    }
}
