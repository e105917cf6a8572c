//! Reads sections into types, and gathers every error on the way.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::diagnostic::Position;
use super::document::{Section, Value, remove_at};
use super::{Diagnostic, Diagnostics, Environment, Secret, Source};
use crate::encoding::text::{choices, nearest, strip_bom, without_values};

/// What is read besides the configuration itself. Only one that has its secrets may be run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LoadScope {
    #[cfg(any(test, fuzzing))]
    Nothing,
    Schemas,
    /// Of the secrets, only the tables' keys.
    Keys,
    Secrets,
}

/// An error whose position is not yet resolved to a file and line.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PendingDiagnostic {
    position: usize,
    message: String,
}

pub(crate) struct Reader {
    sources: Vec<Source>,
    environment: Environment,
    scope: LoadScope,
    errors: Vec<PendingDiagnostic>,
    /// Files that sinks write, and which sink writes each.
    outputs: HashMap<PathBuf, String>,
    /// The secrets read since this was last taken, so that a reload sees when one has changed.
    pub(crate) secrets_read: Vec<u8>,
    pub(crate) secret_files: Vec<PathBuf>,
}

impl Reader {
    pub(crate) fn new(sources: &[Source], environment: &Environment, scope: LoadScope) -> Self {
        Self {
            sources: sources.to_vec(),
            environment: environment.clone(),
            scope,
            errors: Vec::new(),
            outputs: HashMap::new(),
            secrets_read: Vec::new(),
            secret_files: Vec::new(),
        }
    }

    pub(crate) fn environment(&self) -> &Environment {
        &self.environment
    }

    /// Deserializes the section. serde stops at its first error, so each bad key is reported, taken out,
    /// and the rest tried again.
    pub(crate) fn read<T: DeserializeOwned>(&mut self, section: &mut Section<'_>) -> Option<T> {
        loop {
            let table = Spanned::new(section.span.clone(), section.table.clone());
            let error = match T::deserialize(Deserializer::from(table)) {
                Ok(value) => return Some(value),
                Err(error) => error,
            };
            let position = error.span().filter(|span| *span != section.span).map(|span| span.start);
            let removed = position.and_then(|position| remove_at(&mut section.table, position));
            let path = removed.as_ref().map_or(&[][..], |(path, _)| path);
            if let Some(message) = rewrite_serde_error(error.message(), path, section) {
                let position = position.unwrap_or(section.span.start);
                self.report_at(position, format!("{}: {message}", section.name_of(&path.join("."))));
            }
            section.dropped.extend(removed?.0);
        }
    }

    /// Takes the table `key` out of `parent`. An absent one is empty.
    pub(crate) fn section<'t>(&mut self, parent: &mut Section<'t>, key: &str) -> Section<'t> {
        let label = parent.name_of(key);
        let found = parent.table.remove(key).and_then(|value| self.as_section(label.clone(), value));
        found.unwrap_or_else(|| Section::new(label, 0..0, DeTable::new()))
    }

    pub(crate) fn as_section<'t>(&mut self, label: String, value: Value<'t>) -> Option<Section<'t>> {
        let span = value.span();
        let DeValue::Table(table) = value.into_inner() else {
            self.report_at(span.start, format!("{label}: must be a table, as in [{label}]"));
            return None;
        };
        Some(Section::new(label, span, table))
    }

    pub(crate) fn allow_only(&mut self, section: &Section<'_>, keys: &[&str]) {
        for key in section.table.keys().map(Spanned::get_ref).filter(|key| !keys.contains(&key.as_ref())) {
            self.report(section, key, format!("unknown section; {}", choices(key, keys.iter().copied())));
        }
    }

    pub(crate) fn report(&mut self, section: &Section<'_>, key: &str, message: impl Display) {
        if !section.was_dropped(key) {
            self.report_at(section.position(key), format!("{}: {message}", section.name_of(key)));
        }
    }

    pub(crate) fn report_at(&mut self, position: usize, message: String) {
        self.errors.push(PendingDiagnostic { position, message });
    }

    /// One typo can cause several parser errors, so a line gets only its first error.
    pub(crate) fn report_syntax(&mut self, position: usize, message: &str) {
        let line = |position| self.locate(position).position.map(|position| position.line);
        if !self.errors.iter().rev().take(16).any(|earlier| line(earlier.position) == line(position)) {
            self.report_at(position, format!("not valid TOML: {message}"));
        }
    }

    pub(crate) fn path(&self, section: &Section<'_>, key: &str, path: &Path) -> PathBuf {
        let directory = self.source_at(section.position(key)).map(|(source, _)| source.directory.join(path));
        directory.unwrap_or_else(|| path.into())
    }

    pub(crate) fn secret(&mut self, section: &Section<'_>, key: &str, secret: &Secret) -> Option<String> {
        let text = match secret {
            Secret::Text(text) if text.starts_with("${") && text.ends_with('}') => {
                Err("variables are not expanded in text; write { env = \"NAME\" }".into())
            }
            Secret::Text(text) => return Some(text.clone()),
            // The secret itself, written in the wrong place, must not be echoed as a name.
            Secret::Env(name)
                if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') =>
            {
                Err("env must be the name of an environment variable, and not its value".into())
            }
            Secret::Env(_) if !self.reads_secret(key) => return None,
            Secret::Env(name) => {
                let value = self.environment.get(name).map(String::from);
                value.ok_or_else(|| format!("the environment variable {name} is not set"))
            }
            Secret::File(path) => String::from_utf8(self.secret_file(section, key, path)?)
                .map_err(|_| format!("{} is not UTF-8; save it as UTF-8", path.display())),
        };
        // Editors and `echo` add these, and no secret begins or ends with them.
        let text = text.map(|text| strip_bom(&text).trim().to_owned());
        match text {
            Ok(text) if !text.is_empty() => return Some(text),
            Ok(_) => self.report(section, key, "the secret is empty"),
            Err(message) => self.report(section, key, message),
        }
        None
    }

    pub(crate) fn secret_file(&mut self, section: &Section<'_>, key: &str, path: &Path) -> Option<Vec<u8>> {
        self.reads_secret(key).then(|| self.file(section, key, path))?
    }

    fn reads_secret(&self, key: &str) -> bool {
        self.scope >= if key.contains("encryption_key") { LoadScope::Keys } else { LoadScope::Secrets }
    }

    pub(crate) fn file(&mut self, section: &Section<'_>, key: &str, path: &Path) -> Option<Vec<u8>> {
        let path = self.path(section, key, path);
        let read = (self.scope >= LoadScope::Schemas).then(|| std::fs::read(&path))?;
        self.secret_files.push(path.clone());
        read.inspect(|bytes| self.secrets_read.extend(bytes))
            .map_err(|error| self.report(section, key, format!("cannot read {}: {error}", path.display())))
            .ok()
    }

    /// Gives the other sink that writes this file, if there is one.
    pub(crate) fn claim_output(&mut self, path: &Path, sink: &str) -> Option<String> {
        self.outputs.insert(std::path::absolute(path).unwrap_or_else(|_| path.into()), sink.into())
    }

    /// Where a source begins. One more than each length, so that its end is still its own.
    pub(crate) fn offset(&self, index: usize) -> usize {
        self.sources[..index].iter().map(|source| source.text.len() + 1).sum()
    }

    fn source_at(&self, mut position: usize) -> Option<(&Source, usize)> {
        self.sources.iter().find_map(|source| match position.checked_sub(source.text.len() + 1) {
            None => Some((source, position)),
            Some(rest) => {
                position = rest;
                None
            }
        })
    }

    fn locate(&self, position: usize) -> Diagnostic {
        let found = self.source_at(position);
        let position = found.filter(|(source, _)| source.has_lines).map(|(source, offset)| {
            let before = &source.text[..source.text.floor_char_boundary(offset)];
            let line = strip_bom(before.rsplit('\n').next().unwrap_or_default());
            Position {
                line: memchr::memchr_iter(b'\n', before.as_bytes()).count() + 1,
                column: line.chars().count() + 1,
            }
        });
        Diagnostic {
            source: found.map(|(source, _)| source.name.clone()).unwrap_or_default(),
            position,
            message: String::new(),
        }
    }

    /// `file:line`, for a message that points to a second place.
    pub(crate) fn format_location(&self, position: usize) -> String {
        let Diagnostic { source, position, .. } = self.locate(position);
        position.map_or(source.clone(), |Position { line, .. }| format!("{source}:{line}"))
    }

    pub(crate) fn check_errors(&mut self) -> Result<(), Diagnostics> {
        self.errors.sort();
        self.errors.dedup();
        let located = self
            .errors
            .iter()
            .map(|error| Diagnostic { message: error.message.clone(), ..self.locate(error.position) });
        if self.errors.is_empty() { Ok(()) } else { Err(Diagnostics(located.collect())) }
    }
}

/// serde's message in the words of a configuration file, or nothing if it only repeats an earlier error.
fn rewrite_serde_error(message: &str, path: &[String], section: &mut Section<'_>) -> Option<String> {
    let (given, expected) =
        message.rsplit_once("`, expected ").or(message.rsplit_once("`, there are no ")).unzip();
    let valid: Vec<&str> = expected.unwrap_or_default().split('`').skip(1).step_by(2).collect();
    if let Some(given) = given.and_then(|given| given.strip_prefix("unknown field `")) {
        let shared = if path.len() == 1 { section.also_valid } else { &[] };
        let valid = valid.iter().chain(shared).copied();
        section.dropped.extend(nearest(given, valid.clone()).map(String::from));
        return Some(format!("unknown key; {}", choices(given, valid)));
    }
    if let Some(given) = given.and_then(|given| given.strip_prefix("unknown variant `")) {
        return Some(format!("unknown value {given:?}; {}", choices(given, valid.iter().copied())));
    }
    if let Some(key) = message.strip_prefix("missing field `").map(|rest| rest.trim_end_matches('`')) {
        return (!section.was_dropped(key)).then(|| format!("needs the key \"{key}\""));
    }
    let plain =
        without_values(message).replace("a sequence", "a list, in brackets").replace("sequence", "list");
    Some(["usize", "u16", "u32", "u64"].iter().fold(plain, |text, name| {
        text.replace(&format!("expected {name}"), "expected a whole number, not negative or too large")
    }))
}
