//! The latest refusals, quarantined messages and, if the tail is on, records.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use crate::encoding::base64;
use crate::message::{Nack, Payload, Reason, Record, Stage};

const MAX_EVENTS: usize = 50;
const MAX_TEXT_BYTES: usize = 1000;

pub(crate) struct RecentEvents {
    tail_length: usize,
    lists: Mutex<Lists>,
}

/// Newest first.
#[derive(Clone, Default, Serialize)]
pub(crate) struct Lists {
    refusals: VecDeque<Refusal>,
    quarantined: VecDeque<Quarantined>,
    /// `None` while it is off.
    tail: Option<VecDeque<RecordPreview>>,
    /// Refusals that came before any route was known.
    #[serde(skip)]
    pub(crate) unrouted: BTreeMap<Reason, u64>,
}

/// Refusals of one kind on one route, as the latest of them.
#[derive(Clone, Serialize)]
struct Refusal {
    time: Timestamp,
    count: u64,
    route: Option<String>,
    status: u16,
    error: &'static str,
    message: String,
    #[serde(skip)]
    kind: &'static str,
}

#[derive(Clone, Serialize)]
struct Quarantined {
    time: Timestamp,
    route: String,
    message_id: String,
    stage: Stage,
    reason: String,
}

/// The start of a record.
#[derive(Clone, Serialize)]
pub(crate) struct RecordPreview {
    time: Timestamp,
    route: String,
    message_id: String,
    data: String,
}

impl RecentEvents {
    pub(crate) fn new(tail_length: usize) -> Self {
        Self {
            tail_length,
            lists: Mutex::new(Lists { tail: (tail_length > 0).then(VecDeque::new), ..Lists::default() }),
        }
    }

    pub(crate) fn record_nack(&self, route: Option<&str>, nack: &Nack) {
        let kind = nack.kind();
        let message = nack.explanation();
        let mut lists = self.lists.lock();
        if route.is_none() {
            *lists.unrouted.entry(nack.reason).or_default() += 1;
        }
        let earlier = lists
            .refusals
            .iter()
            .position(|refusal| refusal.kind == kind && refusal.route.as_deref() == route);
        let count =
            earlier.and_then(|index| lists.refusals.remove(index)).map_or(0, |refusal| refusal.count) + 1;
        let status = nack.reason.status();
        let error = nack.reason.code();
        let refusal = Refusal {
            time: Timestamp::now(),
            count,
            route: route.map(Into::into),
            status,
            error,
            message,
            kind,
        };
        push_bounded(&mut lists.refusals, refusal, MAX_EVENTS);
    }

    pub(crate) fn record_quarantined(&self, route: &str, message_id: &str, stage: Stage, reason: &str) {
        let entry = Quarantined {
            time: Timestamp::now(),
            route: route.into(),
            message_id: truncate_text(message_id),
            stage,
            reason: truncate_text(reason),
        };
        push_bounded(&mut self.lists.lock().quarantined, entry, MAX_EVENTS);
    }

    /// The preview for [`Self::record_stored`]. `None` while the tail is off.
    pub(crate) fn build_preview(&self, record: &Record<'_>) -> Option<Box<RecordPreview>> {
        (self.tail_length > 0).then(|| {
            let data = match record.payload {
                Payload::Json(text) | Payload::Text(text) => Cow::Borrowed(text),
                Payload::Bytes(bytes) => {
                    Cow::Owned(base64::encode(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]))
                }
            };
            let time = record.message.receive_time;
            let message_id = truncate_text(&record.message.id);
            Box::new(RecordPreview {
                time,
                route: record.route.into(),
                message_id,
                data: truncate_text(&data),
            })
        })
    }

    pub(crate) fn record_stored(&self, preview: RecordPreview) {
        if let Some(tail) = &mut self.lists.lock().tail {
            push_bounded(tail, preview, self.tail_length);
        }
    }

    pub(crate) fn lists(&self) -> Lists {
        self.lists.lock().clone()
    }
}

fn push_bounded<T>(list: &mut VecDeque<T>, item: T, max_length: usize) {
    list.push_front(item);
    list.truncate(max_length);
}

fn truncate_text(text: &str) -> String {
    match text.floor_char_boundary(MAX_TEXT_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]),
        _ => text.into(),
    }
}
