//! Reads a request's body into memory that is reserved first.

use std::pin::{Pin, pin};
use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::http::header::{CONTENT_LENGTH, HeaderMap};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::time::Sleep;

use super::READ_AHEAD;
use crate::admission::{Permit, QuotaKey, ResourceLimiter};
use crate::message::{Nack, Reason};
use crate::pipeline::{Endpoint, reservation_bytes, run_with_timer};

/// Reserved for a body of unknown length, and doubled as it grows. Reserving `max_body` at once would let a
/// handful of small requests take the whole budget.
const INITIAL_CAPACITY: usize = 16 << 10;
/// Above this size, such a body waits for a reservation of `max_body`. Large bodies that all grew at once would
/// exhaust the budget before any was complete.
const MAX_INCREMENTAL_CAPACITY: usize = 1 << 20;

pub(super) struct Body {
    pub(super) bytes: Bytes,
    pub(super) permit: Permit,
}

pub(super) struct Reader<'a> {
    pub(super) limiter: &'a Arc<ResourceLimiter>,
    pub(super) account: QuotaKey,
    pub(super) endpoint: &'a Endpoint,
    pub(super) max_body: usize,
}

impl Reader<'_> {
    pub(super) async fn read(
        &self,
        headers: &HeaderMap,
        payload: &mut Payload,
        timer: Pin<&mut Sleep>,
    ) -> Result<Body, Nack> {
        let length =
            headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.trim().parse::<usize>().ok());
        if length.is_some_and(|length| length > self.max_body) {
            return Err(self.too_large());
        }
        // The bytes that the request has had to wait for, which makes a timeout the receiver's fault.
        let mut awaited_bytes = None;
        let collected = run_with_timer(timer, pin!(self.collect(payload, length, &mut awaited_bytes))).await;
        collected.unwrap_or_else(|| {
            Err(match awaited_bytes {
                Some(bytes) => self.limiter.build_timeout_nack(bytes, self.endpoint.request_timeout),
                None => Nack::new(Reason::SlowBody, "the body did not arrive before the ack deadline"),
            })
        })
    }

    async fn collect(
        &self,
        payload: &mut Payload,
        length: Option<usize>,
        awaited_bytes: &mut Option<usize>,
    ) -> Result<Body, Nack> {
        let mut reserved = length.unwrap_or(INITIAL_CAPACITY.min(self.max_body));
        let mut permit =
            self.reserve(reserved, length.unwrap_or(READ_AHEAD).min(READ_AHEAD), awaited_bytes).await?;
        let mut body = Vec::new();
        while let Some(chunk) = payload.next().await {
            let chunk = chunk.map_err(|_| Nack::bad_request("the body was truncated"))?;
            // A small body is one chunk, and needs no copy.
            if body.is_empty() && Some(chunk.len()) == length {
                return Ok(Body { bytes: chunk, permit });
            }
            let needed = body.len() + chunk.len();
            if needed > self.max_body {
                return Err(self.too_large());
            }
            if needed > reserved {
                reserved = needed.max(reserved * 2).min(self.max_body);
                if reserved > MAX_INCREMENTAL_CAPACITY || permit.resize(reservation_bytes(reserved)).is_err()
                {
                    drop(permit);
                    reserved = self.max_body;
                    permit = self.reserve(reserved, needed + READ_AHEAD, awaited_bytes).await?;
                }
            }
            body.reserve_exact(reserved - body.len());
            body.extend_from_slice(&chunk);
        }
        if length.is_some_and(|length| length != body.len()) {
            return Err(Nack::bad_request("the body is not as long as its Content-Length"));
        }
        if length.is_none() {
            body.shrink_to_fit();
            permit.resize(reservation_bytes(body.len()))?;
        }
        Ok(Body { bytes: body.into(), permit })
    }

    async fn reserve(
        &self,
        body: usize,
        buffered: usize,
        awaited_bytes: &mut Option<usize>,
    ) -> Result<Permit, Nack> {
        *awaited_bytes = Some(reservation_bytes(body));
        let permit = self
            .limiter
            .reserve(self.account, Some(self.endpoint.quota_key), reservation_bytes(body), buffered)
            .await?;
        // A permit that was granted late may have left too little time to read the body.
        awaited_bytes.take_if(|_| !permit.had_to_wait());
        Ok(permit)
    }

    fn too_large(&self) -> Nack {
        let detail = format!("server.max_body is {}", bytesize::ByteSize(self.max_body as u64));
        Nack::new(Reason::TooLarge, "the body is too large").with_detail(detail)
    }
}
