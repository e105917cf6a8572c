//! Why a message was not acked.

use std::borrow::Cow;

/// How long state about a nacked message is kept. Pub/Sub's longest retry backoff is 10 minutes, so a message that
/// has not returned by then went elsewhere.
pub(crate) const NACK_RETENTION: std::time::Duration = std::time::Duration::from_secs(15 * 60);

/// A refusal. Pub/Sub keeps the message and delivers it again.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Nack {
    /// The kind of refusal, which decides the status.
    pub reason: Reason,
    /// For the sender. It reveals nothing of the configuration.
    pub message: Cow<'static, str>,
    /// For the operator. It holds no token and no payload.
    pub detail: Option<String>,
}

impl Nack {
    // Keeps the code that builds nacks off the hot path.
    #[cold]
    pub(crate) fn new(reason: Reason, message: impl Into<Cow<'static, str>>) -> Self {
        Self { reason, message: message.into(), detail: None }
    }

    pub(crate) fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Reason::BadRequest, message)
    }

    pub(crate) fn shutdown() -> Self {
        Self::new(Reason::Shutdown, "this instance is shutting down")
    }

    pub(crate) fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.detail = Some(detail.into());
        self
    }

    /// The message and the detail together, for the operator. It is cut short, since a sender chooses part of it.
    pub fn explanation(&self) -> String {
        const MAX_BYTES: usize = 1000;
        let start = |text: &str| text[..text.floor_char_boundary(MAX_BYTES)].to_owned();
        match &self.detail {
            Some(detail) => format!("{}: {}", start(&self.message), start(detail)),
            None => start(&self.message),
        }
    }

    /// One of a few fixed texts, finer than the reason, so that junk tokens do not hide a wrong audience.
    pub(crate) fn kind(&self) -> &'static str {
        if let Cow::Borrowed(text) = self.message { text } else { self.reason.code() }
    }
}

/// The kinds of refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Reason {
    /// Not a request of the route's format.
    BadRequest,
    /// No valid token.
    Unauthenticated,
    /// A valid token whose account the route does not allow.
    Forbidden,
    /// No route takes this path or subscription.
    NoRoute,
    /// Not a POST.
    WrongMethod,
    /// The body came too slowly.
    SlowBody,
    /// The body is over `max_body`.
    TooLarge,
    /// The message cannot be used, and the route has no quarantine.
    Unusable,
    /// A sink could not store it before its deadline.
    Overloaded,
    /// The memory, request or message budget is spent.
    NoRoom,
    /// A sink is failing.
    SinkDown,
    /// A sink needs an operator: credentials, permissions, a missing destination.
    SinkBlocked,
    /// The ack deadline came first.
    Deadline,
    /// No signing keys could be fetched.
    NoKeys,
    /// The message's schema revision could not be fetched.
    NoSchema,
    /// A pull route's subscription cannot be read.
    NoStream,
    /// The route is paused.
    Paused,
    /// The instance is shutting down.
    Shutdown,
}

struct ReasonInfo {
    code: &'static str,
    status: u16,
}

impl Reason {
    /// The name used in answers, logs and metrics.
    pub fn code(self) -> &'static str {
        self.info().code
    }

    /// The HTTP status that a push gets.
    pub fn status(self) -> u16 {
        self.info().status
    }

    /// What the operator of a route can do about it.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Unauthenticated | Self::Forbidden => {
                "Make the route's audience and service_accounts match the subscription's."
            }
            Self::BadRequest | Self::NoRoute => {
                "Make the route's format and subscriptions match the subscription."
            }
            Self::Unusable => {
                "Such messages stay in Pub/Sub until the publisher or the route is fixed, unless a quarantine takes them."
            }
            Self::Overloaded | Self::NoRoom => {
                "The backlog grows until the sink is faster, or fewer messages are published."
            }
            Self::SinkDown => "Restore the destination. Messages wait in Pub/Sub meanwhile.",
            Self::SinkBlocked => {
                "Fix the sink's settings or its destination. Messages wait in Pub/Sub meanwhile."
            }
            Self::Deadline => {
                "Check the sink, or raise the ack deadline on both the subscription and the route."
            }
            Self::NoSchema => {
                "Grant pubsub.schemas.get, or list the revision in the route's revisions. Messages wait in Pub/Sub meanwhile."
            }
            Self::NoStream => {
                "Fix the subscription or the credentials; `pushweir doctor` tries both. The stream is retried."
            }
            Self::Paused => {
                "Each push is nacked, which uses up a delivery attempt; for a long pause, pause the subscription itself."
            }
            _ => "Messages wait in Pub/Sub meanwhile.",
        }
    }

    fn info(self) -> ReasonInfo {
        match self {
            Self::BadRequest => ReasonInfo { code: "bad_request", status: 400 },
            Self::Unauthenticated => ReasonInfo { code: "unauthenticated", status: 401 },
            Self::Forbidden => ReasonInfo { code: "forbidden", status: 403 },
            Self::NoRoute => ReasonInfo { code: "no_route", status: 404 },
            Self::WrongMethod => ReasonInfo { code: "wrong_method", status: 405 },
            Self::SlowBody => ReasonInfo { code: "slow_body", status: 408 },
            Self::TooLarge => ReasonInfo { code: "too_large", status: 413 },
            Self::Unusable => ReasonInfo { code: "unusable", status: 422 },
            Self::Overloaded => ReasonInfo { code: "overloaded", status: 429 },
            Self::NoRoom => ReasonInfo { code: "no_room", status: 429 },
            Self::SinkDown => ReasonInfo { code: "sink_down", status: 503 },
            Self::SinkBlocked => ReasonInfo { code: "sink_blocked", status: 503 },
            Self::Deadline => ReasonInfo { code: "deadline", status: 503 },
            Self::NoKeys => ReasonInfo { code: "no_keys", status: 503 },
            Self::NoSchema => ReasonInfo { code: "no_schema", status: 503 },
            Self::NoStream => ReasonInfo { code: "no_stream", status: 503 },
            Self::Paused => ReasonInfo { code: "paused", status: 503 },
            Self::Shutdown => ReasonInfo { code: "shutdown", status: 503 },
        }
    }
}
