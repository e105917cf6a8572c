//! Points in time as people type them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::settings::Span;

#[derive(Debug, thiserror::Error)]
#[error(
    "write a time such as 2026-07-10T10:10:00+02:00, 2026-07-10T10:10:00 or 2026-07-10 (both UTC), or \"2h ago\""
)]
pub(super) struct InvalidInstant;

/// RFC 3339; a date, or a date and time, taken as UTC; a time ago; or "now".
pub(super) fn parse(text: &str) -> Result<Timestamp, InvalidInstant> {
    let text = text.trim();
    let lower = text.to_lowercase();
    let ago = || Timestamp::now().checked_sub(lower.strip_suffix("ago")?.parse::<Span>().ok()?.0).ok();
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let now = || (lower == "now").then(Timestamp::now);
    text.parse().ok().or_else(in_utc).or_else(now).or_else(ago).ok_or(InvalidInstant)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_instant_that_was_meant() {
        for (text, expected) in [
            ("2026-07-10T12:10:00+02:00", "2026-07-10T10:10:00Z"),
            ("2026-07-10 10:10:00", "2026-07-10T10:10:00Z"),
            (" 2026-07-10", "2026-07-10T00:00:00Z"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), expected);
        }
        let before = Timestamp::now();
        assert!((7190..=7200).contains(&before.duration_since(parse("2h ago").unwrap()).as_secs()));
        assert!(parse("07/10/2026").is_err());
    }
}
