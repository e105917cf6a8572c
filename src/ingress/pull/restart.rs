//! Keeps a stream running, however it ends.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{End, PullError};
use crate::net::backoff::Backoff;

/// A stream that has run for longer than `max` is restarted after `min`.
const BACKOFF: Backoff = Backoff { min: Duration::from_millis(100), max: Duration::from_secs(10) };

/// Calls `run_stream` again, with backoff, until `stop` is cancelled. `report` gets each result, in which a panic is
/// [`PullError::Panicked`], and the delay before the restart.
pub(crate) async fn restart_until_stopped<F: Future<Output = Result<End, PullError>>>(
    stop: &CancellationToken,
    run_stream: impl Fn() -> F,
    report: impl Fn(Result<End, PullError>, Duration),
) {
    let mut failure_count = 0_u32;
    loop {
        let start_time = Instant::now();
        // Unwinding drops all state of the stream, which nacks its messages.
        let result = AssertUnwindSafe(async { run_stream().await }).catch_unwind().await;
        if stop.is_cancelled() {
            return;
        }
        if start_time.elapsed() > BACKOFF.max {
            failure_count = 0;
        }
        failure_count = failure_count.saturating_add(1);
        let delay = BACKOFF.delay(failure_count);
        report(result.unwrap_or(Err(PullError::Panicked)), delay);
        if stop.run_until_cancelled(sleep(delay)).await.is_none() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::super::ConnectError;
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_is_restarted_with_backoff_after_a_panic_an_error_or_a_close() {
        let stop = CancellationToken::new();
        let run_count = Cell::new(0);
        let reports = RefCell::new(Vec::new());
        let run_stream = || async {
            run_count.update(|count| count + 1);
            match run_count.get() {
                1 => Ok(End::Closed),
                2 => Err(PullError::Unreachable { endpoint: "host".into(), source: ConnectError::TimedOut }),
                3..=10 => std::panic::resume_unwind(Box::new("a panic that prints nothing")),
                11 => {
                    sleep(BACKOFF.max * 2).await;
                    Ok(End::Idle)
                }
                _ => {
                    stop.cancel();
                    Ok(End::Stopped)
                }
            }
        };
        let start_time = Instant::now();
        restart_until_stopped(&stop, run_stream, |result, delay| reports.borrow_mut().push((result, delay)))
            .await;

        let (results, delays): (Vec<_>, Vec<_>) = reports.take().into_iter().unzip();
        assert!(matches!(
            results[..],
            [
                Ok(End::Closed),
                Err(PullError::Unreachable { .. }),
                Err(PullError::Panicked),
                ..,
                Ok(End::Idle)
            ]
        ));
        let expected_millis = [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000, 10_000, 100];
        assert_eq!(delays.len(), expected_millis.len());
        for (delay, millis) in delays.iter().zip(expected_millis) {
            assert!((millis / 2..=millis).contains(&delay.as_millis()), "{delays:?}");
        }
        assert!(start_time.elapsed() >= delays.iter().sum::<Duration>() + BACKOFF.max * 2);
    }
}
