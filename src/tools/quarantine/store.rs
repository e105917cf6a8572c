//! A quarantine's lines as records.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::stream::{BoxStream, StreamExt};

use super::{Entry, Error, InvalidRecord, Selection};
use crate::builtin_sinks::file::FileQuarantineStore;
use crate::encoding::text::strip_bom;
use crate::sink::{Line, QuarantineStore};

#[derive(Clone)]
pub(crate) struct Store {
    pub(super) backend: Arc<dyn QuarantineStore>,
}

impl Store {
    pub(crate) fn new(backend: Arc<dyn QuarantineStore>) -> Self {
        Self { backend }
    }

    pub(crate) fn of_files(paths: &[PathBuf]) -> Result<Vec<Self>, Error> {
        Ok(FileQuarantineStore::of_files(paths)?
            .into_iter()
            .map(|backend| Self::new(Arc::new(backend)))
            .collect())
    }

    /// Oldest first. `selection` only spares reading: records that it does not take may still come.
    pub(crate) fn entries(&self, selection: &Selection) -> BoxStream<'_, Result<Entry, Error>> {
        let lines = self.backend.lines(selection.since);
        lines.filter_map(async |line| line.map_err(Error::from).and_then(parse_line).transpose()).boxed()
    }
}

fn parse_line(Line { place, bytes }: Line) -> Result<Option<Entry>, Error> {
    let parsed = match str::from_utf8(&bytes).map(|line| strip_bom(line).trim()) {
        Ok("") => Ok(None),
        Ok(line) => Entry::parse(line),
        Err(error) => Err(error.into()),
    };
    match parsed {
        // A write that is under way, or that a crash cut short. It was not acked.
        Err(InvalidRecord::Json(error)) if !bytes.ends_with(b"\n") && error.is_eof() => {
            tracing::warn!(event = "quarantine_line_incomplete", "{place}: skipped an incomplete last line");
            Ok(None)
        }
        parsed => parsed.map_err(|source| Error::Unreadable { location: place, source }),
    }
}
