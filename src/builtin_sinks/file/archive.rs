//! A quarantine file and its rotated parts. The journal is a file beside them, whose lock keeps a second replay out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::appender::{Appender, Options, before_rotation};
use super::tail::LineFormat;
use crate::message::Cause;
use crate::sink::{Line, QuarantineStore, quarantine_store};

pub(crate) struct FileQuarantineStore {
    /// The name under which all of its parts were written.
    base: PathBuf,
    /// `None` for all that there are.
    parts: Option<Vec<PathBuf>>,
    journal: Mutex<Appender>,
}

impl FileQuarantineStore {
    pub(super) fn of_sink(base: PathBuf) -> Self {
        Self { journal: Appender::new(journal_path(&base)).into(), base, parts: None }
    }

    /// Just these files, each once. Rotated parts share the journal of the file that they came from.
    pub(crate) fn of_files(paths: &[PathBuf]) -> Result<Vec<Self>, Cause> {
        let mut archives = BTreeMap::<PathBuf, BTreeSet<PathBuf>>::new();
        for path in paths {
            let path = fs::canonicalize(path).map_err(failed(path))?;
            archives.entry(before_rotation(&path).unwrap_or(path.clone())).or_default().insert(path);
        }
        let archive = |(base, parts)| Self { parts: Some(Vec::from_iter(parts)), ..Self::of_sink(base) };
        Ok(archives.into_iter().map(archive).collect())
    }

    fn parts(&self) -> Result<Vec<PathBuf>, Cause> {
        let base = &self.base;
        let directory =
            base.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let list =
            || fs::read_dir(directory)?.map(|name| Ok(base.with_file_name(name?.file_name()))).collect();
        let mut parts = or_none(self.parts.clone().map_or_else(list, Ok)).map_err(failed(directory))?;
        parts.retain(|part| part == base || before_rotation(part).as_ref() == Some(base));
        parts.sort_by_key(|part| (part == base, part.clone()));
        Ok(parts)
    }
}

impl QuarantineStore for FileQuarantineStore {
    /// What a running receiver adds after a part is opened is left for next time.
    fn lines(&self, _: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>> {
        let read = |path: PathBuf| match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)))
        {
            Ok((length, file)) => stream::iter(quarantine_store::lines(
                path.display().to_string(),
                BufReader::new(file.take(length)),
            ))
            .boxed(),
            Err(error) => stream::iter([Err(failed(&path)(error))]).boxed(),
        };
        match self.parts() {
            Ok(parts) => stream::iter(parts).flat_map(read).boxed(),
            Err(cause) => stream::iter([Err(cause)]).boxed(),
        }
    }

    fn journal(&self) -> BoxFuture<'_, Result<String, Cause>> {
        let path = journal_path(&self.base);
        Box::pin(async move { or_none(fs::read_to_string(&path)).map_err(failed(&path)) })
    }

    fn locks_journal(&self) -> bool {
        true
    }

    fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>> {
        let lines = Vec::from_iter((!lines.is_empty()).then(|| Arc::new(lines.into())));
        let options = Options { format: LineFormat::Text, sync: true, max_size: None, max_age: None };
        Box::pin(async move {
            self.journal.lock().append(&lines, options).map_err(failed(&journal_path(&self.base)))
        })
    }
}

fn journal_path(base: &Path) -> PathBuf {
    base.with_added_extension("replayed")
}

fn or_none<T: Default>(read: io::Result<T>) -> io::Result<T> {
    read.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Cause {
    move |error| Cause::new(format!("{}: {error}", path.display()))
}
