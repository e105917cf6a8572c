//! Values that several sections use, sinks' own included.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// A number of bytes: `4096`, `"16 MiB"` or `"10MB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub usize);

/// In the largest unit that keeps it exact, so that it parses to the same value.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        let (unit, bytes) =
            units.into_iter().find(|(_, bytes)| self.0.is_multiple_of(*bytes)).unwrap_or(("B", 1));
        write!(f, "{} {unit}", self.0 / bytes)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SizeVisitor;
        impl Visitor<'_> for SizeVisitor {
            type Value = Size;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a size such as \"16 MiB\" or \"10 MB\"")
            }

            fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Size, E> {
                const MAX_BYTES: i64 = 1 << 50;
                let size = usize::try_from(bytes).ok().filter(|_| (1..=MAX_BYTES).contains(&bytes));
                size.map(Size).ok_or_else(|| E::custom("a size must be above 0 and at most 1 PiB"))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
                let size: bytesize::ByteSize = text.parse().map_err(|_| {
                    E::custom(format!("{text:?} is not a size such as \"16 MiB\" or \"10 MB\""))
                })?;
                self.visit_i64(size.as_u64().try_into().unwrap_or(i64::MAX))
            }
        }
        deserializer.deserialize_any(SizeVisitor)
    }
}

/// A length of time: `"500ms"`, `"10s"`, `"1h 30m"` or `"7d"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(pub Duration);

/// Text that is not a [`Span`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a time such as \"500ms\", \"10s\", \"5m\" or \"1d\"")]
pub struct ParseSpanError {
    text: String,
}

/// In the largest unit that keeps it exact, so that it parses to the same value.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SECOND: u128 = 1_000_000_000;
        let total = self.0.as_nanos();
        if total == 0 {
            return f.write_str("0s");
        }
        let units = [
            ("d", 86_400 * SECOND),
            ("h", 3600 * SECOND),
            ("m", 60 * SECOND),
            ("s", SECOND),
            ("ms", 1_000_000),
        ];
        let (unit, nanos) =
            units.into_iter().find(|(_, nanos)| total.is_multiple_of(*nanos)).unwrap_or(("ns", 1));
        write!(f, "{}{unit}", total / nanos)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl std::str::FromStr for Span {
    type Err = ParseSpanError;

    fn from_str(text: &str) -> Result<Self, ParseSpanError> {
        // Far beyond any use, and small enough to add to any instant.
        const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);
        let span = text.trim().to_lowercase().parse::<jiff::Span>().ok();
        let duration = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
        let duration = duration
            .and_then(|duration| Duration::try_from(duration).ok())
            .filter(|time| *time <= MAX_DURATION);
        duration.map(Self).ok_or_else(|| ParseSpanError { text: text.into() })
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SpanVisitor;
        impl Visitor<'_> for SpanVisitor {
            type Value = Span;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a time with its unit, in quotes, such as \"10s\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_any(SpanVisitor)
    }
}

/// Text that may be kept out of the file: `"text"`, `{ env = "NAME" }` or `{ file = "path" }`.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Secret {
    /// Written in the file.
    Text(String),
    /// The name of an environment variable.
    Env(String),
    /// A file that holds it.
    File(PathBuf),
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SecretVisitor;
        impl<'de> Visitor<'de> for SecretVisitor {
            type Value = Secret;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("\"text\", { env = \"NAME\" } or { file = \"path\" }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Secret, E> {
                Ok(Secret::Text(text.into()))
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Secret, M::Error> {
                match (map.next_entry::<String, String>()?, map.next_key::<String>()?) {
                    (Some((kind, name)), None) if kind == "env" => Ok(Secret::Env(name)),
                    (Some((kind, path)), None) if kind == "file" => Ok(Secret::File(path.into())),
                    _ => Err(de::Error::custom(format_args!("must be {}", &self as &dyn de::Expected))),
                }
            }
        }
        deserializer.deserialize_any(SecretVisitor)
    }
}

/// One name or a list of them, each without the spaces that a paste brings along.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Names(pub(crate) Vec<String>);

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NamesVisitor;
        impl<'de> Visitor<'de> for NamesVisitor {
            type Value = Names;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a list of strings")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Names, E> {
                Ok(Names(vec![name.trim().into()]))
            }

            fn visit_seq<S: SeqAccess<'de>>(self, names: S) -> Result<Names, S::Error> {
                let names = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(names))?;
                Ok(Names(names.iter().map(|name| name.trim().into()).collect()))
            }
        }
        deserializer.deserialize_any(NamesVisitor)
    }
}

/// For a key that is `true`, `false` or a table of details.
pub(crate) fn switch<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    struct SwitchVisitor<T>(std::marker::PhantomData<T>);
    impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for SwitchVisitor<T> {
        type Value = Option<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("true, false or a table")
        }

        fn visit_bool<E: de::Error>(self, is_on: bool) -> Result<Option<T>, E> {
            Ok(is_on.then(T::default))
        }

        fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<Option<T>, M::Error> {
            T::deserialize(de::value::MapAccessDeserializer::new(map)).map(Some)
        }
    }
    deserializer.deserialize_any(SwitchVisitor(std::marker::PhantomData))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_spans_are_displayed_as_they_are_parsed() {
        for text in ["0s", "1ns", "1500ms", "90s", "5m", "12h", "7d"] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), text);
        }
        for text in ["1000 B", "1536 KiB", "16 MiB", "2 GiB"] {
            assert_eq!(Size::deserialize(toml::Value::from(text)).unwrap().to_string(), text);
        }
    }
}
