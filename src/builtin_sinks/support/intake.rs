//! The limits of a log intake that answers with a success and then drops or truncates a record.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::Url;

use crate::message::Cause;
use crate::settings::{Size, Span};

const DATADOG_DOMAINS: [&str; 3] = [".datadoghq.com", ".datadoghq.eu", ".ddog-gov.com"];
/// Datadog truncates a log at 1 MB.
const DATADOG_MAX_RECORD_SIZE: usize = 1_000_000;
/// Datadog drops a log that is over 18 hours old. One hour is left for queues, retries and clock skew.
const DATADOG_MAX_EVENT_AGE: Duration = Duration::from_hours(17);
/// Loki accepts 10 minutes, and Datadog 2 hours.
const MAX_FUTURE_OFFSET: Duration = Duration::from_mins(5);
/// The attributes that Datadog reads a JSON log's time from.
const TIME_ATTRIBUTES: [&str; 8] = [
    "@timestamp",
    "timestamp",
    "_timestamp",
    "Timestamp",
    "eventTime",
    "date",
    "published_date",
    "syslog.timestamp",
];
/// What a time attribute's name gains, so that the intake does not read it.
const RENAMED_PREFIX: &str = "original_";

/// What a sink must check itself, because its destination reports neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct IntakeLimits {
    pub(crate) max_event_age: Option<Duration>,
    pub(crate) max_record_size: Option<usize>,
}

impl IntakeLimits {
    /// The sink's keys, with Datadog's limits as their defaults if `url` is Datadog's log intake.
    pub(crate) fn new(url: &Url, max_event_age: Option<Span>, max_record_size: Option<Size>) -> Self {
        let is_datadog = is_datadog_intake(url);
        Self {
            max_event_age: max_event_age.map(|age| age.0).or(is_datadog.then_some(DATADOG_MAX_EVENT_AGE)),
            max_record_size: max_record_size
                .map(|size| size.0)
                .or(is_datadog.then_some(DATADOG_MAX_RECORD_SIZE)),
        }
    }

    /// `measure` runs only if there is a limit.
    pub(crate) fn check_size(self, measure: impl FnOnce() -> usize) -> Result<(), Cause> {
        let Some(limit) = self.max_record_size else { return Ok(()) };
        match measure() {
            size if size <= limit => Ok(()),
            size => Err(Cause::new(format!(
                "the record is {size} bytes, over the sink's max_record_size of {limit} bytes, \
                 and the destination would truncate it"
            ))),
        }
    }

    /// Whether the destination would drop an event with this time.
    pub(crate) fn is_out_of_range(self, time: Timestamp, now: Timestamp) -> bool {
        self.max_event_age.is_some_and(|max_age| is_out_of_range(time, now, max_age))
    }

    /// Renames each top-level time attribute of a JSON object whose value is out of range. The intake then uses the
    /// time of arrival. All other bytes are unchanged.
    pub(crate) fn rename_time_attributes(self, json: &mut Vec<u8>) {
        if self.max_event_age.is_none() {
            return;
        }
        let Some(text) = str::from_utf8(json).ok().filter(|text| text.trim_start().starts_with('{')) else {
            return;
        };
        let now = Timestamp::now();
        let mut name_offsets = Vec::new();
        let mut member_start = 0;
        crate::encoding::json::members(text.trim_start(), |name, value| {
            let is_dropped = TIME_ATTRIBUTES.contains(&name)
                && parse_time(value).is_some_and(|time| self.is_out_of_range(time, now));
            if is_dropped {
                name_offsets.extend(text[member_start..].find('"').map(|quote| member_start + quote + 1));
            }
            // `value` is a slice of `text`.
            member_start = value.as_ptr().addr() - text.as_ptr().addr() + value.len();
        });
        for offset in name_offsets.into_iter().rev() {
            json.splice(offset..offset, RENAMED_PREFIX.bytes());
        }
    }
}

pub(crate) fn is_out_of_range(time: Timestamp, now: Timestamp, max_age: Duration) -> bool {
    let age = now.duration_since(time);
    age.unsigned_abs() > if age.is_negative() { MAX_FUTURE_OFFSET } else { max_age }
}

/// Such as `otlp.us5.datadoghq.com` or `http-intake.logs.datadoghq.eu`.
pub(crate) fn is_datadog_intake(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    DATADOG_DOMAINS.iter().any(|domain| host.ends_with(domain))
        && (host.contains("otlp") || host.contains("intake"))
}

/// ISO 8601, in UTC if it has no offset, or milliseconds since the Unix epoch.
fn parse_time(json: &str) -> Option<Timestamp> {
    let string = serde_json::from_str::<String>(json).ok();
    let text = string.as_deref().unwrap_or(json);
    if let Some(milliseconds) = text.parse::<f64>().ok().filter(|number| number.is_finite()) {
        return Some(Timestamp::from_millisecond(milliseconds as i64).unwrap_or(Timestamp::MAX));
    }
    let parse_civil = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse().ok().or_else(parse_civil)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_default_limits(url: &str) -> IntakeLimits {
        IntakeLimits::new(&url.parse().unwrap(), None, None)
    }

    #[test]
    fn only_datadogs_log_intakes_have_default_limits() {
        let expected =
            IntakeLimits { max_event_age: Some(Duration::from_hours(17)), max_record_size: Some(1_000_000) };
        for url in [
            "https://otlp.datadoghq.com",
            "https://OTLP.us5.datadoghq.com.:443/v1/logs",
            "https://http-intake.logs.datadoghq.eu/api/v2/logs",
            "https://http-intake.logs.ddog-gov.com/api/v2/logs",
        ] {
            assert_eq!(build_default_limits(url), expected, "{url}");
        }
        for url in
            ["https://api.datadoghq.com", "https://otlp.datadoghq.com.example", "http://localhost:4318"]
        {
            assert_eq!(
                build_default_limits(url),
                IntakeLimits { max_event_age: None, max_record_size: None }
            );
        }
    }

    #[test]
    fn a_configured_limit_overrides_the_default() {
        let url = "https://otlp.datadoghq.com".parse().unwrap();
        let limits = IntakeLimits::new(&url, Some(Span(Duration::from_hours(1))), Some(Size(10)));
        assert_eq!(limits.max_event_age, Some(Duration::from_hours(1)));
        assert!(limits.check_size(|| 10).is_ok() && limits.check_size(|| 11).is_err());
    }

    #[test]
    fn only_top_level_time_attributes_out_of_range_are_renamed() {
        let limits = build_default_limits("https://otlp.datadoghq.com");
        let now = Timestamp::now();
        // `^` marks where the prefix is expected.
        for template in [
            r#"{"^timestamp":"2020-01-01T00:00:00Z"}"#.into(),
            r#" { "a" : "\"date\"" , "^date" : "2020-01-01", "n":1.10,"^@timestamp":1577836800000}"#.into(),
            r#"{"^d\u0061te":"2020-01-01 00:00:00","^eventTime":"9000-01-01T00:00:00Z","^Timestamp":1e30}"#
                .into(),
            format!(r#"{{"timestamp":"{now}","date":{}}}"#, now.as_millisecond()),
            r#"{"data":{"timestamp":0},"date":"Tuesday","timestamp":null,"time":0}"#.into(),
            r#"[{"timestamp":0}]"#.into(),
            r#"{"timestamp":"#.into(),
        ] {
            let mut json = template.replace('^', "").into_bytes();
            limits.rename_time_attributes(&mut json);
            assert_eq!(String::from_utf8(json).unwrap(), template.replace('^', RENAMED_PREFIX));
        }
    }
}
