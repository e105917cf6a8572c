//! Ends an existing file with a newline before it is appended to, and destroys none of its bytes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::de::IgnoredAny;

/// What the writer's own lines look like, and so what a crash can have left of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LineFormat {
    JsonObject,
    /// A part of such a line would pass for a whole one.
    Text,
}

/// What follows the last newline is ended with one, unless it may be an interrupted write. That was never acked, and
/// is moved to `partial_path`, in `directory`. Gives the new length.
pub(super) fn end_last_line(
    mut file: &File,
    format: LineFormat,
    directory: &Path,
    partial_path: &Path,
) -> io::Result<u64> {
    let length = file.metadata()?.len();
    let start = find_last_line(file, length)?;
    if start == length {
        return Ok(length);
    }
    if !may_be_interrupted(file, start, format)? {
        file.write_all(b"\n")?;
        return Ok(length + 1);
    }
    let mut partial = tempfile::NamedTempFile::new_in(directory)?;
    file.seek(SeekFrom::Start(start))?;
    io::copy(&mut file, partial.as_file_mut())?;
    // The copy is durable before the original is cut.
    partial.persist_noclobber(partial_path)?.sync_all()?;
    File::open(directory)?.sync_all()?;
    file.set_len(start)?;
    tracing::warn!(
        event = "partial_line_moved",
        "moved an unfinished last line of {} bytes to {}",
        length - start,
        partial_path.display()
    );
    Ok(start)
}

/// The offset after the last newline.
fn find_last_line(file: &File, length: u64) -> io::Result<u64> {
    let mut buffer = vec![0; 64 << 10];
    let mut end = length;
    while end > 0 {
        let start = end.saturating_sub(buffer.len() as u64);
        let block = &mut buffer[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(newline) = memchr::memrchr(b'\n', block) {
            return Ok(start + newline as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

fn may_be_interrupted(mut file: &File, start: u64, format: LineFormat) -> io::Result<bool> {
    file.seek(SeekFrom::Start(start))?;
    let mut line = BufReader::new(file);
    let first_byte = line.fill_buf()?.first().copied();
    Ok(match (first_byte, format) {
        // Something else may follow the value, such as the end of an array.
        (Some(b'{'), LineFormat::JsonObject) => !matches!(
            serde_json::Deserializer::from_reader(line).into_iter::<IgnoredAny>().next(),
            Some(Ok(_))
        ),
        (Some(b'{' | b'['), LineFormat::Text) => serde_json::from_reader::<_, IgnoredAny>(line).is_err(),
        // After a power failure, a file system can give zeros for what it had not written.
        (Some(0), _) | (_, LineFormat::Text) => true,
        (_, LineFormat::JsonObject) => false,
    })
}
