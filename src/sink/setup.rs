//! What a sink may ask while it is being configured.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::QuarantineStore;
use super::shape::Shape;
use crate::message::TableSchema;
use crate::settings::{Environment, Reader, Secret, Section};

/// An error in one key of a sink's table.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{key}: {message}")]
pub struct Invalid {
    key: String,
    message: String,
}

impl Invalid {
    /// `message` says what is wrong with `key`, and how to fix it. It must quote no secret.
    pub fn new(key: &str, message: impl Display) -> Self {
        Self { key: key.into(), message: message.to_string() }
    }
}

/// What routes send to a sink.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Uses {
    /// Records with no row.
    pub messages: bool,
    /// Quarantined records.
    pub quarantine: bool,
    /// Rows of these tables.
    pub tables: Vec<Arc<TableSchema>>,
    /// Those that its routes name.
    pub(crate) topics: Vec<String>,
    /// The shortest of its routes'.
    pub(crate) ack_deadline: Option<Duration>,
}

/// A key of every sink that a type can put a cap on.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "full"), allow(dead_code))]
pub(crate) enum Capped {
    Messages,
    Bytes,
    Concurrency,
}

/// The surroundings of one `[sinks.NAME]` table.
pub struct Setup<'a> {
    reader: &'a mut Reader,
    section: Section<'a>,
    name: &'a str,
    shape: Option<Shape>,
    timeout: Option<Duration>,
    uses: &'a Uses,
    /// What the sink has asked of its surroundings, so that a reload makes it anew when that changes.
    pub(crate) depends_on: String,
    /// The most that a key may be, and why.
    pub(crate) caps: Vec<(Capped, usize, &'static str)>,
    /// How its quarantine is read back, if it can be.
    pub(crate) archive: Option<Arc<dyn QuarantineStore>>,
    /// Whether a secret was left unread, so that the sink cannot reach its destination.
    pub(crate) lacks_secrets: bool,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(
        reader: &'a mut Reader,
        section: Section<'a>,
        name: &'a str,
        (shape, timeout): (Option<Shape>, Option<Duration>),
        uses: &'a Uses,
    ) -> Self {
        let depends_on = String::new();
        Self {
            reader,
            section,
            name,
            shape,
            timeout,
            uses,
            depends_on,
            caps: Vec::new(),
            archive: None,
            lacks_secrets: false,
        }
    }

    pub(crate) fn environment(&self) -> &Environment {
        self.reader.environment()
    }

    pub(crate) fn config<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.reader.read(&mut self.section)
    }

    /// The sink's name.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The table's `shape`.
    pub fn shape(&self) -> Shape {
        self.shape.unwrap_or_default()
    }

    /// The table's `shape` if it has one, for a sink whose default is not `record`.
    pub fn chosen_shape(&self) -> Option<Shape> {
        self.shape
    }

    /// What routes will send to the sink.
    pub fn uses(&mut self) -> &Uses {
        let Uses { messages, quarantine, tables, .. } = self.uses;
        self.depends_on += &format!("{messages} {quarantine} {tables:?}");
        self.uses
    }

    /// How long a client library may go on with one write: a little under the sink's `timeout`, and under the
    /// shortest ack deadline of its routes.
    pub fn write_time(&mut self) -> Duration {
        let limit = self.timeout.into_iter().chain(self.uses.ack_deadline).min();
        let time = limit.unwrap_or(super::Limits::default().timeout).mul_f64(0.8);
        self.depends_on += &format!("{time:?}");
        time
    }

    /// Notes an error and goes on, so that the user sees all of them at once. The sink will not be used.
    pub fn report(&mut self, invalid: Invalid) {
        self.reader.report(&self.section, &invalid.key, invalid.message);
    }

    /// Says that `write` takes exactly one record, whatever `batch.max_messages` the user asks for.
    pub fn forbid_batches(&mut self, why: &'static str) {
        self.caps.push((Capped::Messages, 1, why));
    }

    /// The secret's text. It is `None` if it cannot be read, which is reported, and under `check --no-secrets`.
    /// In both cases the sink will not be opened, so go on checking the rest.
    pub fn secret(&mut self, key: &str, secret: &Secret) -> Option<String> {
        let text = self.reader.secret(&self.section, key, secret);
        self.lacks_secrets |= text.is_none();
        text
    }

    /// The contents of a file such as a certificate. `None` as for [`Self::secret`].
    pub fn secret_file(&mut self, key: &str, path: &Path) -> Option<Vec<u8>> {
        let bytes = self.reader.secret_file(&self.section, key, path);
        self.lacks_secrets |= bytes.is_none();
        bytes
    }

    /// The path, taken as relative to the configuration file.
    pub fn path(&self, key: &str, path: &Path) -> PathBuf {
        self.reader.path(&self.section, key, path)
    }

    /// Like [`Self::path`], for a file that the sink will write. It is an error if another sink writes it
    /// too, or on Cloud Run unless it is `on_volume`.
    pub fn output_path(&mut self, key: &str, path: &Path, on_volume: bool) -> PathBuf {
        let path = self.path(key, path);
        if self.reader.environment().is_cloud_run() && !on_volume {
            let message = "on Cloud Run the disk is memory, so acked messages would be lost with the instance. \
                           Use a sink that leaves the instance, such as \"object\" with a bucket; or, if this path \
                           is on a mounted NFS volume, set on_volume = true";
            self.report(Invalid::new(key, message));
        }
        if let Some(other) = self.reader.claim_output(&path, self.name) {
            self.report(Invalid::new(
                key,
                format!("sink \"{other}\" writes the same file; give each its own"),
            ));
        }
        path
    }
}
