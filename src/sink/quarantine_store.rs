//! A quarantine that can be read back, with the journal of its replays.

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use jiff::Timestamp;

use crate::message::Cause;

pub(crate) trait QuarantineStore: Send + Sync {
    /// Its records, oldest first. It may leave out those that arrived before `since`.
    fn lines(&self, since: Option<Timestamp>) -> BoxStream<'_, Result<Line, Cause>>;

    /// All the lines that [`Self::note`] has been given.
    fn journal(&self) -> BoxFuture<'_, Result<String, Cause>>;

    /// Whether [`Self::note`], even of no lines, takes a lock that keeps other processes out until this one ends.
    fn locks_journal(&self) -> bool {
        false
    }

    /// Adds whole lines durably.
    fn note(&self, lines: String) -> BoxFuture<'_, Result<(), Cause>>;
}

/// One record as JSON, with its newline unless it was cut short.
pub(crate) struct Line {
    pub(crate) place: String,
    pub(crate) bytes: Vec<u8>,
}

/// Each line of a file or an object. It ends after an error.
pub(crate) fn lines(
    name: String,
    reader: impl std::io::BufRead,
) -> impl Iterator<Item = Result<Line, Cause>> {
    let mut reader = Some(reader);
    (1..).map_while(move |number| {
        let mut bytes = Vec::new();
        match reader.as_mut()?.read_until(b'\n', &mut bytes) {
            Ok(0) => None,
            Ok(_) => Some(Ok(Line { place: format!("{name}:{number}"), bytes })),
            Err(error) => reader.take().map(|_| Err(Cause::new(format!("{name}: {error}")))),
        }
    })
}
