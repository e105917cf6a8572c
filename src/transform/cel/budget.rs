//! The limits of one evaluation. They count work and not time, so a message has the same outcome on every instance.

use super::error::EvalError;

pub(super) const MAX_STEPS: usize = 20_000_000;
const BASE_MAX_BYTES: usize = 64 << 20;
/// Reading this much of a string costs about as much as one operator.
const BYTES_PER_STEP: usize = 32;

pub(super) struct Budget {
    step_count: usize,
    byte_count: usize,
    max_bytes: usize,
}

impl Budget {
    /// A route that raises `max_inflated` must still be able to transform its payloads.
    pub(super) fn new(payload_size: usize) -> Self {
        Self { step_count: 0, byte_count: 0, max_bytes: BASE_MAX_BYTES.max(payload_size.saturating_mul(4)) }
    }

    pub(super) fn charge_steps(&mut self, count: usize) -> Result<(), EvalError> {
        self.step_count = self.step_count.saturating_add(count);
        if self.step_count > MAX_STEPS { Err(EvalError::StepLimit(MAX_STEPS)) } else { Ok(()) }
    }

    /// For one operation that reads `size` bytes.
    pub(super) fn charge_scan(&mut self, size: usize) -> Result<(), EvalError> {
        self.charge_steps(1 + size / BYTES_PER_STEP)
    }

    /// Bytes are never refunded, so this bounds the time spent copying too.
    pub(super) fn charge_bytes(&mut self, size: usize) -> Result<(), EvalError> {
        self.check_bytes(size)?;
        self.byte_count += size;
        Ok(())
    }

    /// Whether `size` more bytes would fit, before a library function allocates them.
    pub(super) fn check_bytes(&self, size: usize) -> Result<(), EvalError> {
        if size > self.max_bytes - self.byte_count {
            Err(EvalError::ByteLimit(self.max_bytes))
        } else {
            Ok(())
        }
    }
}
