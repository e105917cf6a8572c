//! Blocking writes of whole lines, for the sinks that write to a file descriptor.

use std::io::{self, IoSlice};
use std::sync::Arc;

use tokio::sync::Mutex;

/// Runs `work` off the async threads, after the work before it. The lock goes with it, so a write that
/// outlasts its timeout still holds the next one back and takes no further thread.
pub(crate) async fn run_exclusively<W: Send + 'static, T: Send + 'static>(
    writer: &Arc<Mutex<W>>,
    work: impl FnOnce(&mut W) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let mut writer = Arc::clone(writer).lock_owned().await;
    tokio::task::spawn_blocking(move || work(&mut writer)).await?
}

pub(crate) fn to_slices(lines: &[Arc<Vec<u8>>]) -> Vec<IoSlice<'_>> {
    lines.iter().map(|line| IoSlice::new(line)).collect()
}
