//! The value of a `timestamp` column, and the spellings that it is read from.

use std::fmt;
use std::sync::LazyLock;
use std::time::SystemTime;

use jiff::civil::{self, DateTime};
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use regex::Regex;

const UNIX_EPOCH: DateTime = civil::date(1970, 1, 1).at(0, 0, 0, 0);
const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// Local times besides ISO 8601. None has the day and the month both as numbers before the year.
const LOCAL_FORMATS: [&str; 7] = [
    "%a, %d %b %Y %H:%M:%S%.f", // RFC 2822 and HTTP
    "%d %b %Y %H:%M:%S%.f",
    "%a, %d %b %Y %H:%M",
    "%a %b %d %Y %H:%M:%S%.f", // JavaScript
    "%a %b %e %H:%M:%S%.f %Y", // date(1)
    "%d/%b/%Y:%H:%M:%S%.f",    // Common Log Format
    "%Y/%m/%d %H:%M:%S%.f",
];

/// A zone abbreviation counts only beside an offset: CST and IST each name several zones. `GMT+2` is refused,
/// because POSIX gives its sign the opposite meaning.
static ZONED_TIME: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x-u) ^
        (?<local> [[:print:]]*? \d [Tt\ :] \d [\d:.,]* ) \ ?
        (?: (?i: Z | UTC? | GMT | Etc/UTC )
          | (?: (?: UTC | GMT ) (?<prefixed> [+-] \d\d :? \d\d ) | (?<offset> [+-] \d\d (?: :? \d\d )? ) )
            (?: \ [A-Z]{3,5} | \ (?<repeated> [+-] \d{2,4} ) )?
        )
        (?<year> \ \d{4} )?
        (?: \ \( [[:print:]]* \) | \[ [[:print:]]* \] | \ m= [+-] [\d.]+ )? $";
    Regex::new(pattern).expect("the pattern is valid")
});

/// jiff reads second 60 as 59, in the extended and the basic format.
static LEAP_SECOND: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)(?:\d:\d\d?:|[Tt ]\d{4})60").expect("the pattern is valid"));

/// An instant up to the end of the year 9999, which [`Timestamp`] ends a day short of.
///
/// It displays as RFC 3339 in UTC. A precision, as in `{:.9}`, sets the number of fractional digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UtcTime(DateTime);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TimeError {
    LeapSecond,
    NoZone,
    OutOfRange,
    Unrecognized,
}

impl TimeError {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::LeapSecond => "the time is a leap second, which a timestamp cannot hold; use text",
            Self::NoZone => {
                "the time has no zone, so the instant is unknown; use text, or have it sent with Z or an offset"
            }
            Self::OutOfRange => "the time is outside the years -9999 to 9999, in UTC",
            Self::Unrecognized => "the value is not an RFC 3339 time, or another form with UTC or an offset",
        }
    }
}

impl UtcTime {
    /// The date and the time of day, in UTC.
    pub fn to_datetime(self) -> DateTime {
        self.0
    }

    /// Microseconds since 1970, truncated toward zero.
    pub fn as_microsecond(self) -> i64 {
        // 10,000 years of microseconds take 59 bits.
        self.0.duration_since(UNIX_EPOCH).as_micros() as i64
    }

    pub(crate) fn from_nanosecond(nanos: i128) -> Result<Self, TimeError> {
        let seconds = i64::try_from(nanos / NANOS_PER_SECOND).map_err(|_| TimeError::OutOfRange)?;
        let since_epoch = SignedDuration::new(seconds, (nanos % NANOS_PER_SECOND) as i32);
        UNIX_EPOCH.checked_add(since_epoch).map(Self).map_err(|_| TimeError::OutOfRange)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, TimeError> {
        let text = text.trim();
        if LEAP_SECOND.is_match(text) {
            return Err(TimeError::LeapSecond);
        }
        if let Ok(timestamp) = text.parse::<Timestamp>() {
            return Ok(timestamp.into());
        }
        let Some(parts) = ZONED_TIME.captures(text) else {
            let is_local = parse_local(text).is_some() || text.parse::<civil::Date>().is_ok();
            return Err(if is_local { TimeError::NoZone } else { TimeError::Unrecognized });
        };
        let get_part = |name| parts.name(name).map(|part| part.as_str());
        let offset = get_part("offset").or(get_part("prefixed")).unwrap_or("+00");
        let offset = parse_offset(offset).ok_or(TimeError::Unrecognized)?;
        // Go repeats the offset where a zone has no abbreviation.
        if get_part("repeated").is_some_and(|repeated| parse_offset(repeated) != Some(offset)) {
            return Err(TimeError::Unrecognized);
        }
        let local = [&parts["local"], get_part("year").unwrap_or_default()].concat();
        let local = parse_local(&local).ok_or(TimeError::Unrecognized)?;
        local.checked_sub(offset).map(Self).map_err(|_| TimeError::OutOfRange)
    }
}

fn parse_local(text: &str) -> Option<DateTime> {
    if let Ok(pieces) = Pieces::parse(text) {
        let time = pieces.time().filter(|_| pieces.offset().is_none())?;
        return Some(DateTime::from_parts(pieces.date(), time));
    }
    // %Y also takes two digits, which leave the century and the order of the fields unknown.
    let has_full_year = |time: &DateTime| {
        let year = format!("{:04}", time.year());
        text.split([' ', '/', ':']).any(|field| field == year)
    };
    LOCAL_FORMATS.iter().find_map(|format| DateTime::strptime(format, text).ok().filter(has_full_year))
}

/// `+HH`, `+HHMM` or `+HH:MM`.
fn parse_offset(text: &str) -> Option<SignedDuration> {
    let hours: i64 = text.get(1..3)?.parse().ok().filter(|hours| *hours < 24)?;
    let minutes: i64 = match text.get(3..)?.trim_start_matches(':') {
        "" => 0,
        digits => digits.parse().ok().filter(|minutes| *minutes < 60)?,
    };
    let sign = if text.starts_with('-') { -1 } else { 1 };
    Some(SignedDuration::from_secs(sign * (hours * 3600 + minutes * 60)))
}

impl From<Timestamp> for UtcTime {
    fn from(timestamp: Timestamp) -> Self {
        Self(Offset::UTC.to_datetime(timestamp))
    }
}

impl From<UtcTime> for SystemTime {
    fn from(time: UtcTime) -> Self {
        let since_epoch = time.0.duration_since(UNIX_EPOCH);
        if since_epoch.is_negative() {
            Self::UNIX_EPOCH - since_epoch.unsigned_abs()
        } else {
            Self::UNIX_EPOCH + since_epoch.unsigned_abs()
        }
    }
}

impl fmt::Display for UtcTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)?;
        f.write_str("Z")
    }
}

impl serde::Serialize for UtcTime {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unambiguous_spellings_give_the_same_instant() {
        for text in [
            "2026-05-06T07:08:09Z",
            "2026-05-06 07:08:09 UTC",
            "2026-05-06 07:08:09.000utc",
            "2026-05-06T07:08:09 Z",
            "2026-05-06 07:08:09 Etc/UTC",
            "2026-05-06 02:08:09 -0500",
            "2026-05-06 12:38:09 +05:30",
            "2026-05-06 06:38:09 -00:30",
            "2026-05-06 09:08:09 +02",
            "2026-05-06 09:08:09 UTC+02:00",
            "2026-05-06 02:08:09 -0500 CDT",
            "2026-05-06 04:08:09 -0300 -03",
            "2026-05-06 07:08:09 +0000 UTC m=+0.001",
            "2026/05/06 07:08:09 +0000",
            "Wed, 06 May 2026 07:08:09 GMT",
            "6 May 2026 02:08:09 -0500",
            "Wed May 06 2026 02:08:09 GMT-0500 (Central Daylight Time)",
            "Wed May  6 07:08:09 UTC 2026",
            "Wed May 06 07:08:09 +0000 2026",
            "06/May/2026:02:08:09 -0500",
        ] {
            let parsed = UtcTime::parse(text).map(|time| time.to_string());
            assert_eq!(parsed.as_deref(), Ok("2026-05-06T07:08:09Z"), "{text}");
        }
    }

    #[test]
    fn ambiguous_spellings_are_refused() {
        for text in [
            "2026-05-06 07:08:09 CST",
            "Wed, 06 May 2026 07:08:09 IST",
            "2026-05-06 07:08:09 GMT+2",
            "2026-05-06 07:08:09 -0500 +02",
            "2026-05-06 07:08:09 +0575",
            "2026-05-06 07:08:09 -0500 PM",
            "05/06/2026 07:08:09 UTC",
            "05/06/07 07:08:09 UTC",
            "06 May 26 07:08:09 GMT",
            "06 May 26 07:08:09.0026 GMT",
            "26/05/06 07:08:09.100260 UTC",
            "Thu, 06 May 2026 07:08:09 GMT",
            "2026-05-06 UTC",
            "2026-05-06 07:08:09",
        ] {
            assert!(UtcTime::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_leap_second_is_refused() {
        for text in [
            "2016-12-31T23:59:60Z",
            "20161231T235960Z",
            "2016-12-31 18:59:60.5 -0500",
            "31/Dec/2016:23:59:60 +0000",
        ] {
            assert_eq!(UtcTime::parse(text), Err(TimeError::LeapSecond), "{text}");
        }
        assert!(UtcTime::parse("2060-12-31T23:59:59.60Z").is_ok());
    }

    #[test]
    fn the_range_ends_with_the_year_9999() {
        let last = UtcTime::parse("9999-12-31T23:59:59.999999999Z").unwrap();
        assert_eq!(last.as_microsecond(), 253_402_300_799_999_999);
        assert_eq!(UtcTime::from_nanosecond(253_402_300_799_999_999_999), Ok(last));
        assert_eq!(UtcTime::from_nanosecond(253_402_300_800_000_000_000), Err(TimeError::OutOfRange));
        assert_eq!(UtcTime::from_nanosecond(i128::MIN), Err(TimeError::OutOfRange));
        assert_eq!(UtcTime::parse("9999-12-31T23:59:59-05:00"), Err(TimeError::OutOfRange));
    }

    proptest::proptest! {
        #[test]
        fn stored_forms_equal_those_of_a_jiff_timestamp(
            nanos in Timestamp::MIN.as_nanosecond()..Timestamp::MAX.as_nanosecond(),
            zero_count in 0_u32..10,
        ) {
            let nanos = nanos - nanos % 10_i128.pow(zero_count);
            let timestamp = Timestamp::from_nanosecond(nanos).unwrap();
            let time = UtcTime::from_nanosecond(nanos).unwrap();
            assert_eq!(time, timestamp.into());
            assert_eq!(format!("{time} {time:.9}"), format!("{timestamp} {timestamp:.9}"));
            assert_eq!(time.as_microsecond(), timestamp.as_microsecond());
            assert_eq!(SystemTime::from(time), SystemTime::try_from(timestamp).unwrap());
        }
    }
}
