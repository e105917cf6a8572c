//! A locked file that only ever ends in a whole line.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use super::tail::{self, LineFormat};
use crate::builtin_sinks::support::lines;
use crate::stdio::write_all_vectored;

/// Sorts by name in the order of rotation.
const STAMP: &str = "%Y%m%dT%H%M%S%6fZ";
const STAMP_LENGTH: usize = "20260102T030405000000Z".len();

#[derive(Debug, Clone, Copy)]
pub(crate) struct Options {
    pub(crate) format: LineFormat,
    pub(crate) sync: bool,
    pub(crate) max_size: Option<u64>,
    pub(crate) max_age: Option<Duration>,
}

pub(crate) struct Appender {
    path: PathBuf,
    current: Option<Current>,
}

struct Current {
    file: File,
    identity: (u64, u64),
    /// When its first record was written, as far as is known.
    begun: SystemTime,
    /// The length to cut back to, after a failed write that could not be undone at once.
    torn_from: Option<u64>,
}

impl Appender {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, current: None }
    }

    /// Appends all of the lines or none. With no lines it only opens the file and rotates it if that is due.
    pub(crate) fn append(&mut self, lines: &[Arc<Vec<u8>>], options: Options) -> io::Result<()> {
        let adding: u64 = lines.iter().map(|line| line.len() as u64).sum();
        let (current, length) = self.current(options.format)?;
        let is_full = options.max_size.is_some_and(|limit| length + adding > limit);
        let is_old =
            options.max_age.is_some_and(|limit| current.begun.elapsed().is_ok_and(|age| age >= limit));
        if length > 0 && (is_full || is_old) {
            self.rotate()?;
            return self.append(lines, options);
        }
        if lines.is_empty() {
            return Ok(());
        }
        if length == 0 {
            current.begun = SystemTime::now();
        }
        let written = write_all_vectored(&mut current.file, &mut lines::to_slices(lines))
            .and_then(|()| if options.sync { current.file.sync_data() } else { Ok(()) });
        // After a failed sync the kernel may have dropped the pages, so they go too and are written anew.
        if written.is_err() && current.file.set_len(length).is_err() {
            current.torn_from = Some(length);
        }
        written
    }

    /// The file that is at the path now, and its length. Records written to one that was moved or deleted
    /// would be acked and never seen.
    fn current(&mut self, format: LineFormat) -> io::Result<(&mut Current, u64)> {
        if let Some(current) = &mut self.current
            && let Some(length) = current.torn_from
        {
            current.file.set_len(length)?;
            current.torn_from = None;
        }
        let on_disk = fs::metadata(&self.path).ok();
        let (current, length) = match (self.current.take(), on_disk) {
            (Some(current), Some(on_disk)) if current.identity == identity(&on_disk) => {
                (current, on_disk.len())
            }
            (stale, _) => {
                drop(stale);
                open(&self.path, format)?
            }
        };
        Ok((self.current.insert(current), length))
    }

    fn rotate(&mut self) -> io::Result<()> {
        let mut time = Timestamp::now();
        while fs::exists(rotated_name(&self.path, time))? {
            time += Duration::from_micros(1);
        }
        // Opening the next file syncs the directory, and so this rename.
        fs::rename(&self.path, rotated_name(&self.path, time))
    }
}

fn open(path: &Path, format: LineFormat) -> io::Result<(Current, u64)> {
    let directory =
        path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let new_directory_count = directory.ancestors().take_while(|directory| !directory.exists()).count();
    fs::create_dir_all(directory)?;
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is not a regular file; for a pipe use type = \"stdout\"",
        ));
    }
    let in_use = || {
        io::Error::new(
            ErrorKind::ResourceBusy,
            "it is locked by another writer, such as a running pushweir; stop that first",
        )
    };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Err(in_use()),
        Err(TryLockError::Error(error)) => return Err(error),
        // The other writer may have rotated it away between our open and our lock.
        Ok(()) if identity(&fs::metadata(path)?) != identity(&metadata) => return Err(in_use()),
        Ok(()) => {}
    }
    let partial_path = path.with_added_extension(format!("{}.partial", Timestamp::now().strftime(STAMP)));
    let length = tail::end_last_line(&file, format, directory, &partial_path)?;
    // A new file or directory survives a crash only once the directory that lists it is synced.
    for directory in directory
        .ancestors()
        .take(new_directory_count + 1)
        .filter(|directory| !directory.as_os_str().is_empty())
    {
        File::open(directory)?.sync_all()?;
    }
    let begun = metadata.created().or(metadata.modified())?;
    Ok((Current { file, identity: identity(&metadata), begun, torn_from: None }, length))
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// `orders.ndjson` becomes `orders.20260102T030405000000Z.ndjson`.
fn rotated_name(path: &Path, time: Timestamp) -> PathBuf {
    let mut extension = OsString::from(time.strftime(STAMP).to_string());
    if let Some(old) = path.extension() {
        extension.push(".");
        extension.push(old);
    }
    path.with_extension(extension)
}

/// The name that a rotated file had before. `None` if it is not one.
pub(crate) fn before_rotation(path: &Path) -> Option<PathBuf> {
    let is_stamp =
        |part: &&str| part.len() == STAMP_LENGTH && part.bytes().all(|byte| b"0123456789TZ".contains(&byte));
    let name = path.file_name()?.to_str()?;
    let stamp = name.rsplit('.').take(2).find(is_stamp)?;
    Some(path.with_file_name(name.replace(&format!(".{stamp}"), "")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Options =
        Options { format: LineFormat::JsonObject, sync: true, max_size: None, max_age: None };

    fn append(appender: &mut Appender, line: &str, options: Options) -> io::Result<()> {
        appender.append(&[Arc::new(line.into())], options)
    }

    fn parts(path: &Path) -> Vec<String> {
        let names = fs::read_dir(path.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
        let mut names: Vec<_> =
            names.filter(|other| before_rotation(other).as_deref() == Some(path)).collect();
        names.sort();
        names.iter().chain([&path.to_owned()]).map(|name| fs::read_to_string(name).unwrap()).collect()
    }

    /// The file and its `.partial` files, after a line is appended to `existing`.
    fn append_to_existing(existing: &str, format: LineFormat) -> Vec<String> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out.ndjson");
        fs::write(&path, existing).unwrap();
        append(&mut Appender::new(path.clone()), "{}\n", Options { format, ..PLAIN }).unwrap();
        assert_eq!(parts(&path).len(), 1, "a .partial file is not a rotated part");
        let mut paths: Vec<_> =
            fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn an_interrupted_write_is_moved_to_a_partial_file_however_long_it_is() {
        let long = format!("{{\"data\":\"{}", "x".repeat(200_000));
        let tails =
            [(&*long, LineFormat::JsonObject), ("\0\0\0", LineFormat::JsonObject), ("12", LineFormat::Text)];
        for (tail, format) in tails {
            for whole in ["", "one\n"] {
                let files = append_to_existing(&format!("{whole}{tail}"), format);
                assert!(files == [format!("{whole}{{}}\n"), tail.into()]);
            }
        }
    }

    #[test]
    fn a_last_line_that_only_lacks_its_newline_stays_in_the_file() {
        for (existing, format) in [
            (r#"{"a":1}"#, LineFormat::JsonObject),
            ("\u{feff}{\"a\":1}", LineFormat::JsonObject),
            ("id,name\r\n1,a", LineFormat::JsonObject),
            ("{\n  \"a\": 1\n}", LineFormat::JsonObject),
            ("[\n{\"a\":1},\n{\"b\":2}]", LineFormat::JsonObject),
            ("one\n[1, 2]", LineFormat::Text),
        ] {
            assert_eq!(append_to_existing(existing, format), [format!("{existing}\n{{}}\n")]);
        }
    }

    #[test]
    fn a_second_writer_is_locked_out() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/directory/out");
        let mut first = Appender::new(path.clone());
        append(&mut first, "one\n", PLAIN).unwrap();
        assert_eq!(
            append(&mut Appender::new(path), "two\n", PLAIN).unwrap_err().kind(),
            ErrorKind::ResourceBusy
        );
    }

    #[test]
    fn a_deleted_file_is_made_again() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        let mut appender = Appender::new(path.clone());
        append(&mut appender, "one\n", PLAIN).unwrap();
        fs::remove_file(&path).unwrap();
        append(&mut appender, "two\n", PLAIN).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "two\n");
    }

    #[test]
    fn rotation_by_size_keeps_lines_whole_and_in_order() {
        for name in ["out.ndjson", "out"] {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join(name);
            let mut appender = Appender::new(path.clone());
            for line in ["a\n", "b\n", "longer than the limit\n", "c\n"] {
                append(&mut appender, line, Options { max_size: Some(5), ..PLAIN }).unwrap();
            }
            assert_eq!(parts(&path), ["a\nb\n", "longer than the limit\n", "c\n"]);
        }
    }
}
