//! One timer for all the waits of a message, since each new one must be registered with the runtime.

use std::pin::Pin;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::time::Sleep;

/// The output of `work`, or `None` if `timer` expires first. Work that is ready at once never polls `timer`.
pub(crate) fn run_with_timer<F: Future>(
    timer: Pin<&mut Sleep>,
    work: Pin<&mut F>,
) -> impl Future<Output = Option<F::Output>> {
    select(work, timer).map(|first| match first {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    })
}
