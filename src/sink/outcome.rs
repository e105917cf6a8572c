//! What a sink answers.

use crate::message::Cause;

/// What became of a record. There is no default: only an explicit `Stored` or `Skipped` leads to an ack.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Outcome {
    /// The destination has it durably, or already had it.
    Stored,
    /// The destination wrote nothing, because it had the record or its operator's rule drops it. It is acked, but
    /// does not show that the destination accepts new records.
    Skipped,
    /// Overload, an outage, or an unknown result. It is tried again within the deadline, then nacked.
    Retry(Cause),
    /// Credentials, permissions or a missing destination. It is nacked, and never quarantined.
    Blocked(Cause),
    /// This record can never be taken. It goes to the route's quarantine.
    Rejected(Cause),
}

impl Outcome {
    /// Why it was not stored.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Stored | Self::Skipped => None,
            Self::Retry(cause) | Self::Blocked(cause) | Self::Rejected(cause) => Some(cause),
        }
    }

    /// For the outcome of something that is known to have failed.
    pub(crate) fn into_cause(self) -> Cause {
        self.cause().cloned().unwrap_or_else(|| Cause::new("it failed"))
    }

    /// Limits a `Blocked` to the table that was written, so that the sink's other tables go on.
    pub(crate) fn limit_to_table(self) -> Self {
        match self {
            Self::Blocked(cause) => Self::Blocked(cause.limit_to_table()),
            other => other,
        }
    }

    #[cfg(test)]
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Skipped => "skipped",
            Self::Retry(_) => "retry",
            Self::Blocked(_) => "blocked",
            Self::Rejected(_) => "rejected",
        }
    }
}

/// What became of a batch.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Written {
    /// One outcome for all. A rejected batch is split until the records at fault are alone.
    All(Outcome),
    /// An outcome for each record, in order. A list of another length is a `Retry` for all.
    Each(Vec<Outcome>),
    /// Like `Each`, from a destination that refuses records in groups. The rejected ones are split as for `All`.
    InGroups(Vec<Outcome>),
    /// None is stored, because the records at these positions are rejected. The rest are written again at once.
    Culprits(Vec<(usize, Cause)>),
    /// All are stored.
    Stored {
        /// How many the destination already had, and skipped. They are counted and logged.
        duplicates: usize,
    },
}

impl From<Outcome> for Written {
    fn from(outcome: Outcome) -> Self {
        Self::All(outcome)
    }
}

/// What a look at the destination found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probed {
    /// The sink has no way to tell without writing.
    Untried,
    /// What is now known to work.
    Works(String),
    /// Writes would succeed, but the destination could lose acked records. The text gives the action.
    Warns(String),
    /// Why writes would fail.
    Fails(Cause),
}

impl Probed {
    pub(crate) fn of(result: Result<(), Outcome>, known: &str) -> Self {
        result.map_or_else(|outcome| Self::Fails(outcome.into_cause()), |()| Self::Works(known.into()))
    }
}
