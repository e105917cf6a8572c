//! A database's quarantine table as records again. The journal is a table beside it.

use jiff::Timestamp;

use crate::builtin_sinks::support::rows::QUARANTINE;
use crate::encoding::json::{Object, append_on_one_line};
use crate::sink::Line;

pub(super) const JOURNAL: &str = "quarantine_replayed";
const TEXTS: [&str; 7] =
    ["message_id", "publish_time", "receive_time", "subscription", "topic", "ordering_key", "data_text"];
const JSONS: [&str; 3] = ["delivery_attempt", "attributes", "error"];

/// The columns that [`line`] reads. `as_text` gives the SQL for a column's value as text.
pub(super) fn record_columns(as_text: fn(&str) -> String) -> String {
    let columns: Vec<_> = TEXTS.into_iter().chain(JSONS).map(as_text).collect();
    format!("{}, data_bytes", columns.join(", "))
}

pub(super) fn since_condition(since: Option<Timestamp>) -> String {
    since.map_or("TRUE".into(), |since| format!("receive_time >= '{since:.9}'"))
}

/// Oldest first.
pub(super) fn select(columns: &str, condition: &str) -> String {
    format!(
        "SELECT {columns} FROM {QUARANTINE} WHERE {condition} ORDER BY {QUARANTINE}.receive_time, delivery_key"
    )
}

pub(super) fn create_journal() -> String {
    format!("CREATE TABLE IF NOT EXISTS {JOURNAL} (lines text NOT NULL)")
}

/// The record of a row of [`record_columns`].
pub(super) fn line<E>(
    text: impl Fn(usize) -> Result<Option<String>, E>,
    data: impl Fn(usize) -> Result<Option<Vec<u8>>, E>,
) -> Result<Line, E> {
    let mut bytes = Vec::new();
    let mut record = Object::open(&mut bytes);
    for (index, name) in TEXTS.into_iter().chain(JSONS).enumerate() {
        match text(index)? {
            Some(json) if JSONS.contains(&name) => append_on_one_line(record.key(name), &json),
            text => record.optional(name, &text),
        }
    }
    data(TEXTS.len() + JSONS.len())?.into_iter().for_each(|data| record.base64("data_base64", &data));
    record.close();
    bytes.push(b'\n');
    Ok(Line { place: format!("the row of message {:?}", text(0)?.unwrap_or_default()), bytes })
}
