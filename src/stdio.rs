//! Whole lines on standard output and standard error, even if they share a descriptor or it is non-blocking.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

/// As after `2>&1`. A pipe interleaves writes that are larger than 4 KiB, so both streams then share one writer.
static IS_SHARED: LazyLock<bool> = LazyLock::new(|| {
    let identify = |descriptor: BorrowedFd<'_>| {
        rustix::fs::fstat(descriptor).ok().map(|status| (status.st_dev, status.st_ino))
    };
    identify(io::stdout().as_fd()) == identify(io::stderr().as_fd())
});
static STDOUT: Mutex<LineWriter> = Mutex::new(LineWriter { is_torn: false });
static STDERR: Mutex<LineWriter> = Mutex::new(LineWriter { is_torn: false });

/// Writes lines, each with its newline, to standard output. It blocks until all are written.
pub(crate) fn write_stdout(lines: &mut [IoSlice<'_>]) -> io::Result<()> {
    // The standard library's locks keep `println!`, `eprintln!` and panic messages out too.
    let _stderr = IS_SHARED.then(|| io::stderr().lock());
    let stdout = io::stdout().lock();
    STDOUT.lock().write(stdout.as_fd(), lines)
}

/// Writes one line, with its newline, to standard error.
pub(crate) fn write_stderr(line: &str) -> io::Result<()> {
    let stderr = io::stderr().lock();
    let writer = if *IS_SHARED { &STDOUT } else { &STDERR };
    writer.lock().write(stderr.as_fd(), &mut [IoSlice::new(line.as_bytes())])
}

/// Whether standard output is `/dev/null`, which the Rust runtime also opens in place of a closed descriptor.
pub(crate) fn is_stdout_discarded() -> io::Result<bool> {
    let metadata = File::from(io::stdout().as_fd().try_clone_to_owned()?).metadata()?;
    Ok(metadata.file_type().is_char_device() && metadata.rdev() == std::fs::metadata("/dev/null")?.rdev())
}

/// Writes every slice without copying them together first.
pub(crate) fn write_all_vectored(output: &mut impl Write, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !slices.is_empty() {
        match output.write_vectored(slices) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut slices, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct LineWriter {
    /// A failed write may have left part of a line, which must not join the next one.
    is_torn: bool,
}

impl LineWriter {
    fn write(&mut self, descriptor: BorrowedFd<'_>, lines: &mut [IoSlice<'_>]) -> io::Result<()> {
        let mut output = BlockingWriter(descriptor);
        if std::mem::replace(&mut self.is_torn, true) {
            output.write_all(b"\n")?;
        }
        write_all_vectored(&mut output, lines)?;
        self.is_torn = false;
        Ok(())
    }
}

/// Waits where the descriptor is non-blocking. That flag belongs to the parent process too, so it is not changed.
/// There is no buffer, which would keep part of a failed write.
struct BlockingWriter<'a>(BorrowedFd<'a>);

impl Write for BlockingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        loop {
            match rustix::io::writev(self.0, slices) {
                Err(rustix::io::Errno::AGAIN) => {
                    poll(&mut [PollFd::from_borrowed_fd(self.0, PollFlags::OUT)], None)?;
                }
                written => return Ok(written?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
