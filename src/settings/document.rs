//! TOML tables that remember where each key was written, over any number of files.
//!
//! A position is an offset into all the sources laid end to end.

use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Diagnostic, Diagnostics};

pub(crate) type Value<'t> = Spanned<DeValue<'t>>;

/// The text of one configuration file.
#[derive(Clone, PartialEq, Eq)]
pub struct Source {
    pub(crate) name: String,
    /// What its relative paths are relative to.
    pub(crate) directory: PathBuf,
    pub(crate) text: String,
    /// False for text made from flags, where a line number would mean nothing.
    pub(crate) has_lines: bool,
}

impl Source {
    /// Reads a file.
    pub fn file(path: &Path) -> Result<Self, Diagnostics> {
        let name = path.display().to_string();
        match std::fs::read_to_string(path) {
            Ok(text) => {
                Ok(Self { directory: path.parent().unwrap_or(path).into(), ..Self::text(name, text) })
            }
            Err(error) => {
                let message = match error.kind() {
                    std::io::ErrorKind::InvalidData => {
                        "is not UTF-8, which TOML requires; save it as UTF-8".into()
                    }
                    _ => format!("cannot be read: {error}"),
                };
                Err(Diagnostics(vec![Diagnostic { source: name, position: None, message }]))
            }
        }
    }

    /// Text from elsewhere. Its paths are relative to the working directory.
    pub fn text(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), directory: PathBuf::new(), text: text.into(), has_lines: true }
    }

    /// Settings that were not written as TOML.
    pub(crate) fn settings(name: &str, settings: &toml::Table) -> Self {
        Self { has_lines: false, ..Self::text(name, settings.to_string()) }
    }
}

/// A table, with the name that messages give it.
#[derive(Clone)]
pub(crate) struct Section<'t> {
    pub(crate) label: String,
    pub(crate) span: Range<usize>,
    pub(crate) table: DeTable<'t>,
    /// Keys with an error that is already reported. Their absence is not another.
    pub(crate) dropped: Vec<String>,
    /// Keys that are valid here but were read apart.
    pub(crate) also_valid: &'static [&'static str],
}

impl<'t> Section<'t> {
    pub(crate) fn new(label: impl Into<String>, span: Range<usize>, table: DeTable<'t>) -> Self {
        Self { label: label.into(), span, table, dropped: Vec::new(), also_valid: &[] }
    }

    /// Where the key is, or else the table.
    pub(crate) fn position(&self, key: &str) -> usize {
        self.table.get_key_value(key).map_or(self.span.start, |(key, _)| key.span().start)
    }

    /// Where an item of a list is.
    pub(crate) fn item_position(&self, key: &str, index: usize) -> usize {
        self.table
            .get(key)
            .and_then(|list| list.get_ref().get(index))
            .map_or(self.position(key), |item| item.span().start)
    }

    pub(crate) fn was_dropped(&self, key: &str) -> bool {
        self.dropped.iter().any(|dropped| dropped == key)
    }

    pub(crate) fn name_of(&self, key: &str) -> String {
        [self.label.as_str(), key].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(".")
    }

    /// Moves the given keys to a section of their own.
    pub(crate) fn split_off(&mut self, keys: &'static [&'static str]) -> Self {
        self.also_valid = keys;
        let table = keys.iter().filter_map(|key| self.table.remove_entry(*key)).collect();
        Self::new(self.label.clone(), self.span.clone(), table)
    }
}

/// The table with its positions moved on by `offset`.
pub(crate) fn shift(table: DeTable<'_>, offset: usize) -> DeTable<'_> {
    let entry = |(key, value): (Spanned<_>, _)| {
        (respan(key.span(), offset, key.into_inner()), shift_value(value, offset))
    };
    table.into_iter().map(entry).collect()
}

fn shift_value(value: Value<'_>, offset: usize) -> Value<'_> {
    let span = value.span();
    let shifted = match value.into_inner() {
        DeValue::Table(table) => DeValue::Table(shift(table, offset)),
        DeValue::Array(array) => {
            DeValue::Array(array.into_iter().map(|item| shift_value(item, offset)).collect())
        }
        scalar => scalar,
    };
    respan(span, offset, shifted)
}

fn respan<T>(span: Range<usize>, offset: usize, value: T) -> Spanned<T> {
    Spanned::new(span.start + offset..span.end + offset, value)
}

/// Takes out the innermost key that `position` belongs to, and gives its path and its value.
pub(crate) fn remove_at<'t>(table: &mut DeTable<'t>, position: usize) -> Option<(Vec<String>, Value<'t>)> {
    for (key, value) in table.iter_mut() {
        let inner = match value.get_mut() {
            DeValue::Table(inner) => remove_at(inner, position),
            DeValue::Array(items) => items.iter_mut().find_map(|item| match item.get_mut() {
                DeValue::Table(inner) => remove_at(inner, position),
                _ => None,
            }),
            _ => None,
        };
        if let Some((mut path, removed)) = inner {
            path.insert(0, key.get_ref().to_string());
            return Some((path, removed));
        }
    }
    let (key, _) =
        table.iter().find(|(key, value)| key.span().contains(&position) || covers(value, position))?;
    let key = key.get_ref().to_string();
    table.remove(key.as_str()).map(|removed| (vec![key], removed))
}

fn covers(value: &Value<'_>, position: usize) -> bool {
    let items = value.get_ref().as_array().into_iter().flatten();
    std::iter::once(value).chain(items).any(|value| value.span().contains(&position))
}
