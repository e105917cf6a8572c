//! Why a step or a write failed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// An error can quote a whole payload, and the quarantined record has that already.
const MAX_DETAIL_BYTES: usize = 2000;

/// Why something failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cause {
    summary: Arc<str>,
    detail: Option<Arc<str>>,
    is_overload: bool,
    is_limited_to_table: bool,
    retry_after: Option<Duration>,
}

impl Cause {
    /// `summary` is logged, so it must quote no record and no secret. Say what to do, if that is known.
    #[cold]
    pub fn new(summary: impl fmt::Display) -> Self {
        Self {
            summary: summary.to_string().into(),
            detail: None,
            is_overload: false,
            is_limited_to_table: false,
            retry_after: None,
        }
    }

    /// Adds text that may quote the record, such as the destination's reply. It is never logged.
    pub fn with_detail(self, detail: impl AsRef<str>) -> Self {
        let detail = detail.as_ref().trim();
        let start = &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)];
        Self { detail: (!detail.is_empty()).then(|| start.into()), ..self }
    }

    /// Marks a destination that is alive but asks for less. Fewer writes then run at once.
    pub fn overload(self) -> Self {
        Self { is_overload: true, ..self }
    }

    /// Holds all of the sink's writes back for as long as the destination asked.
    pub fn with_retry_after(self, retry_after: Option<Duration>) -> Self {
        Self { retry_after, ..self }
    }

    /// The part that is safe to log.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// The summary and the detail, for a quarantined record.
    pub fn in_full(&self) -> String {
        match &self.detail {
            Some(detail) => format!("{}: {detail}", self.summary),
            None => self.summary.to_string(),
        }
    }

    pub(crate) fn detail(&self) -> Option<&str> {
        self.detail.as_deref()
    }

    pub(crate) fn limit_to_table(self) -> Self {
        Self { is_limited_to_table: true, ..self }
    }

    pub(crate) fn is_limited_to_table(&self) -> bool {
        self.is_limited_to_table
    }

    pub(crate) fn is_overload(&self) -> bool {
        self.is_overload
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl std::error::Error for Cause {}
