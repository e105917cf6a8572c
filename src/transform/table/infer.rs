//! A table that all of some samples fit.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use super::cell::parse_non_finite;
use super::{Source, Value};
use crate::encoding::json::members;
use crate::message::{Kind, MAX_NAME_BYTES};

/// An object with more keys than this, over all samples, is a map and not a set of fields.
const MAX_NESTED_KEYS: usize = 50;
const MAX_DEPTH: usize = 4;
pub(crate) const MAX_COLUMNS: usize = 1000;
/// The narrowest first. A string of digits stays text: it is more often an id than a quantity.
const KINDS: [Kind; 6] = [Kind::Bool, Kind::Int, Kind::Float, Kind::Decimal, Kind::Timestamp, Kind::Text];

/// What the samples have held at one path.
#[derive(Default)]
pub(crate) struct Field {
    /// Which of [`KINDS`] some value has not fitted.
    ruled_out: [bool; KINDS.len()],
    has_scalars: bool,
    /// Without one, "Infinity" is only a word.
    has_numbers: bool,
    is_json: bool,
    /// In the order in which they were first seen.
    children: Vec<(String, Field)>,
    positions: HashMap<String, usize>,
}

impl Field {
    /// An error says why no table can take this payload.
    pub(crate) fn add_sample(&mut self, json: &str) -> Result<(), &'static str> {
        let mut is_empty = true;
        members(json, |_, _| is_empty = false);
        if !json.starts_with('{') || is_empty {
            return Err("is not a JSON object with a field in it");
        }
        self.add(json, 0);
        if self.is_json { Err("brings the number of fields over 1,000") } else { Ok(()) }
    }

    fn add(&mut self, json: &str, depth: usize) {
        match json.as_bytes().first() {
            _ if self.is_json => {}
            Some(b'n') => {}
            Some(b'{') if depth < MAX_DEPTH => {
                let most = if depth == 0 { MAX_COLUMNS } else { MAX_NESTED_KEYS };
                members(json, |key, value| {
                    let position = self.positions.get(key).copied().unwrap_or(self.children.len());
                    self.is_json |= position >= most;
                    if !self.is_json {
                        if position == self.children.len() {
                            self.positions.insert(key.into(), position);
                            self.children.push((key.into(), Field::default()));
                        }
                        self.children[position].1.add(value, depth + 1);
                    }
                });
            }
            Some(b'{' | b'[') => self.is_json = true,
            first => {
                self.has_scalars = true;
                self.has_numbers |= matches!(first, Some(b'-' | b'0'..=b'9'));
                for (kind, ruled_out) in
                    KINDS.into_iter().zip(&mut self.ruled_out).filter(|(_, ruled_out)| !**ruled_out)
                {
                    let is_natural = match kind {
                        Kind::Bool => matches!(first, Some(b't' | b'f')),
                        // 5.0 is a float that happens to be whole.
                        Kind::Int => !json.contains(['"', '.', 'e', 'E']),
                        Kind::Float if parse_non_finite(json.trim_matches('"')).is_some() => true,
                        Kind::Float | Kind::Decimal => first != Some(&b'"'),
                        _ => true,
                    };
                    *ruled_out = !is_natural || kind.convert(Value::Json(json), None).is_err();
                }
            }
        }
    }

    /// `None` for an object whose fields become columns.
    fn kind(&self) -> Option<Kind> {
        let fits =
            |&(kind, ruled_out): &(Kind, bool)| !ruled_out && (kind != Kind::Float || self.has_numbers);
        let fitting = || KINDS.into_iter().zip(self.ruled_out).find(fits).map(|(kind, _)| kind);
        match (self.has_scalars, self.children.is_empty()) {
            (true, true) if !self.is_json => Some(fitting().unwrap_or(Kind::Json)),
            (false, false) if !self.is_json => None,
            _ => Some(Kind::Json),
        }
    }

    fn collect(&self, path: &mut Vec<String>, may_flatten: bool, columns: &mut Vec<(Vec<String>, Kind)>) {
        for (key, child) in &self.children {
            path.push(key.clone());
            match child.kind() {
                None if may_flatten => child.collect(path, true, columns),
                kind => columns.push((path.clone(), kind.unwrap_or(Kind::Json))),
            }
            path.pop();
        }
    }

    /// A `[tables.NAME]` block, unless there were no samples.
    pub(crate) fn to_toml(&self, table: &str) -> Option<String> {
        let columns = |may_flatten| {
            let mut columns = Vec::new();
            self.collect(&mut Vec::new(), may_flatten, &mut columns);
            Some(columns).filter(|columns| (1..=MAX_COLUMNS).contains(&columns.len()))
        };
        let quoted = |text: &str| toml::Value::from(text).to_string();
        let mut taken = HashSet::new();
        let table = plain_name(table);
        let mut text =
            format!("[tables.{}]\ncolumns = [\n", if table.is_ascii() { table } else { quoted(&table) });
        for (path, kind) in columns(true).or_else(|| columns(false))? {
            let base = plain_name(&path.join("_"));
            let candidates =
                (1..).map(|number| if number == 1 { base.clone() } else { format!("{base}_{number}") });
            let name = candidates.into_iter().find(|name| taken.insert(name.to_lowercase()))?;
            let from = if path == [name.as_str()] {
                String::new()
            } else {
                format!(", from = {}", quoted(&Source::write(&path)))
            };
            writeln!(text, "  {{ name = {}, type = \"{}\"{from} }},", quoted(&name), kind.name()).ok()?;
        }
        Some(text + "]")
    }
}

/// A name that SQL takes, with room for a number after it.
fn plain_name(text: &str) -> String {
    let name = text.replace(
        |letter: char| letter.is_ascii() && !letter.is_ascii_alphanumeric() || letter.is_control(),
        "_",
    );
    match name.trim_matches('_') {
        "" => "field".into(),
        name => name[..name.floor_char_boundary(MAX_NAME_BYTES - 5)].into(),
    }
}
