//! The reasons for which a message is acked.

/// Why a message was acked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acked {
    /// Every sink has it.
    Stored,
    /// It was acked before, within the route's `dedup_window`.
    Duplicate,
    /// The route's quarantine has it.
    Quarantined,
    /// The route's filter, or every sink's `when`, excluded it.
    Filtered,
    /// It was older than the route's `max_age`.
    Stale,
}

impl Acked {
    pub(crate) const ALL: [Self; 5] =
        [Self::Stored, Self::Duplicate, Self::Quarantined, Self::Filtered, Self::Stale];

    /// The name in metrics and traces.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Duplicate => "duplicate",
            Self::Quarantined => "quarantined",
            Self::Filtered => "filtered",
            Self::Stale => "stale",
        }
    }
}

/// Why a route acks a message without writing it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dropped {
    Filtered,
    Stale,
}

impl From<Dropped> for Acked {
    fn from(dropped: Dropped) -> Self {
        match dropped {
            Dropped::Filtered => Self::Filtered,
            Dropped::Stale => Self::Stale,
        }
    }
}
