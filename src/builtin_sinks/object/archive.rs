//! The objects of a quarantine as lines again. The journal is more objects, in a directory beside them.

use std::io::{BufRead, BufReader, Cursor};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStoreExt};

use super::Bucket;
use crate::builtin_sinks::support::rows::QUARANTINE;
use crate::message::{Cause, unique_id};
use crate::sink::{Line, Outcome, QuarantineStore, quarantine_store};

/// Query engines pass over a directory that begins with an underscore.
const JOURNAL: &str = "_replayed";
const READS_AT_ONCE: usize = 8;
/// Seconds by which the store's clock and an instance's may differ.
const SKEW: i64 = 3600;

impl Bucket {
    /// Each object of a directory, in the order of their names, which begin with when their first record arrived.
    fn objects(
        &self,
        directory: &str,
        since: Option<Timestamp>,
    ) -> BoxStream<'_, Result<(Path, Bytes), Cause>> {
        let directory = self.path([directory.into()]);
        let list = async move {
            let mut objects: Vec<ObjectMeta> = self.store()?.list(Some(&directory)).try_collect().await?;
            objects.retain(|object| {
                since.is_none_or(|since| object.last_modified.timestamp() + SKEW >= since.as_second())
            });
            objects.sort_by(|one, other| one.location.filename().cmp(&other.location.filename()));
            Ok::<_, Error>(
                stream::iter(objects).map(|object| self.read(object.location)).buffered(READS_AT_ONCE),
            )
        };
        stream::once(list).try_flatten().map_err(|error| self.classify(&error).into_cause()).boxed()
    }

    async fn read(&self, path: Path) -> Result<(Path, Bytes), Error> {
        let bytes = self.store()?.get(&path).await?.bytes().await?;
        Ok((path, bytes))
    }
}

impl QuarantineStore for Bucket {
    fn lines(&self, since: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>> {
        let lines = |(path, bytes): (Path, Bytes)| {
            let reader: Box<dyn BufRead + Send> = match path.extension() {
                Some("gz") => Box::new(BufReader::new(MultiGzDecoder::new(Cursor::new(bytes)))),
                _ => Box::new(Cursor::new(bytes)),
            };
            stream::iter(quarantine_store::lines(path.into(), reader))
        };
        self.objects(QUARANTINE, since).map_ok(lines).try_flatten().boxed()
    }

    fn journal(&self) -> BoxFuture<'_, Result<String, Cause>> {
        let append =
            async |text: String, (_, bytes): (Path, Bytes)| Ok(text + &String::from_utf8_lossy(&bytes));
        Box::pin(self.objects(JOURNAL, None).try_fold(String::new(), append))
    }

    fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>> {
        let path = self.path([JOURNAL.into(), format!("{}.txt", unique_id())]);
        Box::pin(async move { self.create(&path, lines.into()).await.map_err(Outcome::into_cause) })
    }
}
