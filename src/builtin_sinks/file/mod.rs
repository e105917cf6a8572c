//! `type = "file"`: a line for each record, appended to a local file.

mod appender;
mod archive;
mod tail;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::support::lines;
use crate::message::{Cause, Record};
use crate::settings::{Size, Span};
use crate::sink::shape::Shape;
use crate::sink::{Invalid, Limits, Outcome, Probed, Setup, Sink, Written};
use appender::{Appender, Options};
pub(crate) use archive::FileQuarantineStore;
use tail::LineFormat;

/// Appends a line for each record to a local file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FileConfig {
    /// The file, relative to the configuration file. Its directory is created.
    path: PathBuf,
    /// Whether to fdatasync before the ack. Default: true.
    sync: Option<bool>,
    /// When to rename the file and begin a new one. Default: never.
    #[serde(default)]
    rotate: Rotate,
    /// Says that the path is on a mounted volume, which Cloud Run requires. Default: false.
    #[serde(default)]
    on_volume: bool,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rotate {
    /// Rotate before the file would pass this size.
    size: Option<Size>,
    /// Rotate when the file's first record is this old.
    age: Option<Span>,
}

pub(crate) struct FileSink {
    shape: Shape,
    path: PathBuf,
    options: Options,
    appender: Arc<Mutex<Appender>>,
    /// The rotation task, which ends with the sink.
    rotation: parking_lot::Mutex<JoinSet<()>>,
}

impl Sink for FileSink {
    type Config = FileConfig;
    type Item = Vec<u8>;

    fn new(config: FileConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        if config.rotate.age.is_some_and(|age| age.0 < Duration::from_secs(1)) {
            setup.report(Invalid::new("rotate", "age must be at least 1s"));
        }
        if config.path.file_name().is_none() || config.path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Invalid::new("path", "must name a file, such as \"data/orders.ndjson\""));
        }
        let path = setup.output_path("path", &config.path, config.on_volume);
        let options = Options {
            format: if setup.shape() == Shape::Data { LineFormat::Text } else { LineFormat::JsonObject },
            sync: config.sync.unwrap_or(true),
            max_size: config.rotate.size.map(|size| size.0 as u64),
            max_age: config.rotate.age.map(|age| age.0),
        };
        setup.archive = Some(Arc::new(FileQuarantineStore::of_sink(path.clone())));
        let appender = shared_appender(&path);
        Ok(Self { shape: setup.shape(), path, options, appender, rotation: Default::default() })
    }

    fn limits(&self) -> Limits {
        Limits { concurrency: 1, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        let options = self.options;
        let append_nothing = move |appender: &mut Appender| appender.append(&[], options);
        lines::run_exclusively(&self.appender, append_nothing).await.map_err(|error| self.cause(&error))?;
        if let Some(max_age) = options.max_age {
            let appender = Arc::clone(&self.appender);
            // A file that gets no more records must still rotate.
            self.rotation.lock().spawn(async move {
                loop {
                    tokio::time::sleep((max_age / 10).min(Duration::from_secs(10))).await;
                    // The next real write meets the same error, and reports it.
                    let _ = lines::run_exclusively(&appender, append_nothing).await;
                }
            });
        }
        Ok(())
    }

    fn encode(&self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        self.shape.line(record)
    }

    async fn write(&self, batch: Vec<Arc<Vec<u8>>>) -> Written {
        let options = self.options;
        Written::All(
            match lines::run_exclusively(&self.appender, move |appender| appender.append(&batch, options))
                .await
            {
                Ok(()) => Outcome::Stored,
                Err(error) if is_permanent(&error) => Outcome::Blocked(self.cause(&error)),
                Err(error) => Outcome::Retry(self.cause(&error)),
            },
        )
    }

    async fn probe(&self) -> Probed {
        probe(&self.path)
    }
}

/// Whether this user may write the path, or else make it.
pub(super) fn probe(path: &Path) -> Probed {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let nearest = path.ancestors().find(|path| path.exists()).unwrap_or(&path);
    match rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK) {
        Ok(()) if nearest == path || nearest.is_dir() => {
            Probed::Works(format!("{} is writable", nearest.display()))
        }
        Ok(()) => Probed::Fails(Cause::new(format!("{} is not a folder", nearest.display()))),
        Err(error) => Probed::Fails(Cause::new(format!("cannot write {}: {error}", nearest.display()))),
    }
}

impl FileSink {
    fn cause(&self, error: &io::Error) -> Cause {
        Cause::new(format!("cannot write {}: {error}", self.path.display()))
    }
}

/// During a reload the old and the new sink both write the file, and must share its lock.
fn shared_appender(path: &Path) -> Arc<Mutex<Appender>> {
    static OPEN: parking_lot::Mutex<BTreeMap<PathBuf, Weak<Mutex<Appender>>>> =
        parking_lot::Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock();
    let slot = open.entry(std::path::absolute(path).unwrap_or_else(|_| path.into())).or_default();
    slot.upgrade().unwrap_or_else(|| {
        let appender = Arc::new(Mutex::new(Appender::new(path.into())));
        *slot = Arc::downgrade(&appender);
        appender
    })
}

pub(super) fn is_permanent(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        StorageFull
            | QuotaExceeded
            | FileTooLarge
            | PermissionDenied
            | ReadOnlyFilesystem
            | ResourceBusy
            | IsADirectory
            | NotADirectory
            | InvalidInput
    )
}
