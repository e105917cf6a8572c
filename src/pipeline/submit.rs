//! Entry points for messages that are already in memory: pulled, replayed or submitted by a program.

use std::pin::{Pin, pin};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::{AdmittedMessage, Pipeline, Route, reservation_bytes, run_with_timer};
use crate::delivery::tracker::Ack;
use crate::message::{Message, Nack, Reason};
use crate::net::backoff::Backoff;

const RETRY_BACKOFF: Backoff = Backoff { min: Duration::from_millis(50), max: Duration::from_secs(2) };

impl Pipeline {
    /// Takes a message through the named route as a push would go, with no HTTP and no token.
    pub(crate) async fn submit(&self, route: &str, message: Message) -> Result<Ack, Nack> {
        let snapshot = self.snapshot();
        let route = snapshot
            .router
            .named(route)
            .ok_or_else(|| Nack::new(Reason::NoRoute, "no route has this name"))?;
        let mut timer = pin!(sleep(route.request_timeout()));
        let admitted = self.acquire_permit(route, message, timer.as_mut()).await?;
        self.process(route, admitted, Ok(()), None, timer).await
    }

    /// Waits for a permit for `message`. `timer` must have been set to the route's request timeout at its arrival.
    pub(crate) async fn acquire_permit(
        &self,
        route: &Route,
        message: Message,
        timer: Pin<&mut Sleep>,
    ) -> Result<AdmittedMessage, Nack> {
        let arrival = timer.deadline() - route.request_timeout();
        let account = self.snapshot().account(None);
        let bytes = reservation_bytes(message.data.len());
        let permit = run_with_timer(timer, pin!(self.limiter.reserve(account, None, bytes, 0)))
            .await
            .ok_or_else(|| self.limiter.build_timeout_nack(bytes, route.request_timeout()))??;
        Ok(AdmittedMessage::new(message.into(), permit, arrival))
    }

    /// Like [`Self::submit`], but retries transient nacks until `timeout` expires or `stop` is cancelled.
    pub(crate) async fn submit_with_retry(
        &self,
        route: &str,
        build_message: impl Fn() -> Message,
        timeout: Duration,
        stop: &CancellationToken,
    ) -> Result<Ack, Nack> {
        let start_time = Instant::now();
        let mut failure_count = 0_u32;
        loop {
            let nack = match self.submit(route, build_message()).await {
                Err(nack)
                    if !matches!(nack.reason, Reason::Unusable | Reason::NoRoute | Reason::Shutdown) =>
                {
                    nack
                }
                result => return result,
            };
            failure_count = failure_count.saturating_add(1);
            let delay = RETRY_BACKOFF.delay(failure_count);
            if start_time.elapsed() + delay >= timeout
                || stop.run_until_cancelled(sleep(delay)).await.is_none()
            {
                return Err(nack);
            }
        }
    }
}
