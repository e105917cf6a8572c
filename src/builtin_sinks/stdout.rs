//! `type = "stdout"`: a line for each record on standard output.

use std::io::ErrorKind;
use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;

use super::support::lines;
use crate::message::{Cause, Record};
use crate::sink::shape::Shape;
use crate::sink::{Invalid, Limits, Outcome, Setup, Sink, Written};
use crate::stdio;

/// Cloud Logging limits an entry to 256 KB in its internal form, which is larger than the JSON text, and Cloud Run's
/// reader of standard output is reported to split lines at this size.
const MAX_CLOUD_RUN_LINE_BYTES: usize = 100 << 10;

/// One for all sinks of this type, so that a stalled reader occupies one thread.
static WRITE_LOCK: LazyLock<Arc<Mutex<()>>> = LazyLock::new(Arc::default);

/// Writes a line for each record to standard output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StdoutConfig {}

pub(super) struct StdoutSink {
    shape: Shape,
    is_cloud_logging: bool,
}

impl Sink for StdoutSink {
    type Config = StdoutConfig;
    type Item = Vec<u8>;

    fn new(_: StdoutConfig, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        Ok(Self { shape: setup.shape(), is_cloud_logging: setup.environment().is_cloud_run() })
    }

    fn limits(&self) -> Limits {
        Limits { concurrency: 1, ..Limits::default() }
    }

    async fn open(&self) -> Result<(), Cause> {
        match stdio::is_stdout_discarded() {
            Ok(false) => Ok(()),
            Ok(true) => Err(Cause::new(
                "standard output is closed or is /dev/null, so acked messages would be lost; redirect it to a \
                 file or a pipe, or use another sink type",
            )),
            Err(error) => Err(Cause::new(format!("cannot inspect standard output: {error}"))),
        }
    }

    fn encode(&self, record: &Record<'_>) -> Result<Vec<u8>, Cause> {
        let line = self.shape.line(record)?;
        if self.is_cloud_logging && line.len() > MAX_CLOUD_RUN_LINE_BYTES {
            let summary = "the record is over 100 KiB, so Cloud Logging could cut it; use another sink type";
            return Err(Cause::new(summary).with_detail(format!("{} bytes", line.len())));
        }
        Ok(line)
    }

    async fn write(&self, batch: Vec<Arc<Vec<u8>>>) -> Written {
        let write = move |_: &mut ()| stdio::write_stdout(&mut lines::to_slices(&batch));
        Written::All(match lines::run_exclusively(&WRITE_LOCK, write).await {
            Ok(()) => Outcome::Stored,
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                Outcome::Blocked(Cause::new("nothing reads standard output any more"))
            }
            Err(error) => Outcome::Retry(Cause::new(format!("cannot write to standard output: {error}"))),
        })
    }
}
