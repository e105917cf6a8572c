//! The signing keys: fetched by one task, kept through an outage, and fetched again for an unknown key id.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use futures_util::FutureExt;
use jsonwebtoken::DecodingKey;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use reqwest::header::{AGE, CACHE_CONTROL, HeaderMap};
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::KeySource;
use crate::encoding::text::strip_bom_bytes;
use crate::message::{Nack, Reason};
use crate::net::{self, backoff::Backoff};
use crate::settings::Span;

/// The least time between fetches, however many unknown key ids arrive.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const FETCH_BACKOFF: Backoff = Backoff { min: FETCH_INTERVAL, max: Duration::from_secs(60) };
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const FILE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_KEY_SET_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("no answer within {}", Span(FETCH_TIMEOUT))]
    Timeout,
    #[error(transparent)]
    Request(#[from] net::RequestError),
    #[error("the key server answered {0}")]
    Status(StatusCode),
    #[error("{}: {source}", path.display())]
    File { path: PathBuf, source: std::io::Error },
    #[error("it is not a JSON Web Key Set, which has a \"keys\" list")]
    Malformed(#[source] serde_json::Error),
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        Self::Request(error.into())
    }
}

struct FetchedKeys {
    keys: HashMap<String, DecodingKey>,
    /// How long they stay fresh.
    lifetime: Duration,
}

pub(super) struct Keys {
    shared: Arc<Shared>,
    stop: CancellationToken,
}

struct Shared {
    source: KeySource,
    max_stale: Duration,
    set: ArcSwap<KeySet>,
    fetch_requested: Notify,
    fetches: watch::Sender<Fetches>,
}

#[derive(Default)]
struct KeySet {
    keys: HashMap<String, DecodingKey>,
    version: u64,
    fetched_at: Option<Instant>,
    usable_until: Option<Instant>,
}

impl KeySet {
    fn is_usable(&self, now: Instant) -> bool {
        self.usable_until.is_some_and(|end| now < end)
    }
}

/// How the last fetch ended.
#[derive(Default)]
struct Fetches {
    ended_at: Option<Instant>,
    error: Option<FetchError>,
}

impl Keys {
    pub(super) fn new(source: KeySource, max_stale: Duration) -> Self {
        let shared = Shared {
            source,
            max_stale,
            set: ArcSwap::default(),
            fetch_requested: Notify::new(),
            fetches: Default::default(),
        };
        Self { shared: Arc::new(shared), stop: CancellationToken::new() }
    }

    pub(super) fn start(&self) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(refresh(Arc::clone(&self.shared))));
    }

    pub(super) fn age(&self) -> Option<Duration> {
        self.shared.set.load().fetched_at.map(|fetched_at| fetched_at.elapsed())
    }

    pub(super) fn is_current(&self, version: u64, now: Instant) -> bool {
        let set = self.shared.set.load();
        set.version == version && set.is_usable(now)
    }

    /// The key, and the version of its set.
    pub(super) async fn find(&self, id: &str) -> Result<(DecodingKey, u64), Nack> {
        let lookup = || {
            let set = self.shared.set.load();
            set.keys.get(id).filter(|_| set.is_usable(Instant::now())).map(|key| (key.clone(), set.version))
        };
        // Subscribed first, so that a fetch that ends right after the lookup is not missed.
        let mut fetches = self.shared.fetches.subscribe();
        if let Some(found) = lookup() {
            return Ok(found);
        }
        if fetches.borrow().ended_at.is_none_or(|ended_at| ended_at.elapsed() >= FETCH_INTERVAL) {
            self.shared.fetch_requested.notify_one();
            let _ = fetches.changed().await;
        }
        lookup().ok_or_else(|| match &fetches.borrow().error {
            Some(error) => Nack::new(Reason::NoKeys, "the signing keys could not be fetched")
                .with_detail(error.to_string()),
            None => Nack::new(Reason::Unauthenticated, "the token is signed with an unknown key")
                .with_detail(
                    "if it is from `pushweir push`, set auth.keys_url to the key set that `keygen` wrote",
                ),
        })
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

async fn refresh(shared: Arc<Shared>) {
    let mut client = None;
    let mut failure_count = 0_u32;
    loop {
        let fetched = timeout(FETCH_TIMEOUT, fetch_keys(&shared.source, &mut client)).await;
        let fetched = fetched.unwrap_or(Err(FetchError::Timeout));
        let now = Instant::now();
        let was_failing = shared.fetches.borrow().error.is_some();
        let (next, error) = match fetched {
            Ok(FetchedKeys { keys, lifetime }) => {
                let version = shared.set.load().version + 1;
                let usable_until = now + lifetime + FETCH_TIMEOUT + shared.max_stale;
                shared.set.store(Arc::new(KeySet {
                    keys,
                    version,
                    fetched_at: Some(now),
                    usable_until: Some(usable_until),
                }));
                if was_failing {
                    tracing::info!(event = "signing_keys_recovered", "the signing keys can be fetched again");
                }
                failure_count = 0;
                (lifetime, None)
            }
            Err(error) => {
                if !was_failing {
                    tracing::error!(
                        event = "signing_keys_fetch_failed",
                        "cannot fetch the signing keys: {error}. Check auth.keys_url and outbound access"
                    );
                }
                failure_count = failure_count.saturating_add(1);
                (FETCH_BACKOFF.delay(failure_count), Some(error))
            }
        };
        // Requests that asked during the fetch have their answer.
        shared.fetch_requested.notified().now_or_never();
        shared.fetches.send_replace(Fetches { ended_at: Some(now), error });
        sleep(FETCH_INTERVAL).await;
        let _ = timeout(next.saturating_sub(FETCH_INTERVAL), shared.fetch_requested.notified()).await;
    }
}

async fn fetch_keys(source: &KeySource, client: &mut Option<Client>) -> Result<FetchedKeys, FetchError> {
    match source {
        KeySource::Url(url) => download_keys(url, client).await,
        KeySource::File(path) => {
            let body = tokio::fs::read(path)
                .await
                .map_err(|source| FetchError::File { path: path.clone(), source })?;
            Ok(FetchedKeys { keys: parse_keys(&body)?, lifetime: FILE_LIFETIME })
        }
    }
}

async fn download_keys(url: &Url, client: &mut Option<Client>) -> Result<FetchedKeys, FetchError> {
    let client = match client {
        Some(client) => client,
        none => none.insert(net::client(url, Vec::new()).build()?),
    };
    let mut response = client.get(url.clone()).send().await?;
    if response.status() != StatusCode::OK {
        return Err(FetchError::Status(response.status()));
    }
    let body = net::read(&mut response, MAX_KEY_SET_BYTES).await?;
    Ok(FetchedKeys { keys: parse_keys(&body)?, lifetime: parse_lifetime(response.headers()) })
}

/// Keys of other kinds are skipped, so that one of them does not cost the rest.
fn parse_keys(body: &[u8]) -> Result<HashMap<String, DecodingKey>, FetchError> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<serde_json::Value>,
    }
    let set: Set = serde_json::from_slice(strip_bom_bytes(body)).map_err(FetchError::Malformed)?;
    let key = |value| {
        let jwk: Jwk = serde_json::from_value(value).ok()?;
        let is_public =
            matches!(jwk.algorithm, AlgorithmParameters::RSA(_) | AlgorithmParameters::EllipticCurve(_));
        Some((jwk.common.key_id.clone().filter(|_| is_public)?, DecodingKey::from_jwk(&jwk).ok()?))
    };
    Ok(set.keys.into_iter().filter_map(key).collect())
}

fn parse_lifetime(headers: &HeaderMap) -> Duration {
    let text = |name| {
        headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_ascii_lowercase()
    };
    let seconds = |text: &str| text.trim_matches([' ', '"']).parse().ok().map(Duration::from_secs);
    let max_age = text(CACHE_CONTROL).split(',').map(str::trim).find_map(|directive| match directive {
        "no-store" | "no-cache" => Some(Duration::ZERO),
        _ => seconds(directive.strip_prefix("max-age=")?),
    });
    let age = seconds(&text(AGE)).unwrap_or_default();
    max_age
        .map_or(DEFAULT_LIFETIME, |max_age| max_age.saturating_sub(age))
        .clamp(FETCH_INTERVAL, MAX_LIFETIME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_live_for_their_max_age_less_their_age() {
        for (cache_control, age, seconds) in [
            ("public, max-age=23641, must-revalidate", "41", 23600),
            ("Max-Age=5", "9", 1),
            ("no-store", "", 1),
            ("public", "", 3600),
            ("max-age=99999999", "", 86400),
        ] {
            let headers = [(CACHE_CONTROL, cache_control), (AGE, age)]
                .map(|(name, value)| (name, value.parse().unwrap()));
            assert_eq!(parse_lifetime(&HeaderMap::from_iter(headers)).as_secs(), seconds, "{cache_control}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn keys_outlive_an_outage_only_for_a_bounded_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, r#"{"keys":[{"kty":"RSA","kid":"k","n":"AQAB","e":"AQAB"},{"kty":"new"}]}"#)
            .unwrap();
        let keys = Keys::new(KeySource::File(file.path().into()), Duration::from_secs(3600));
        keys.start();
        let (_, version) = keys.find("k").await.unwrap();
        drop(file);
        sleep(Duration::from_secs(3600)).await;
        assert!(keys.find("k").await.is_ok());
        sleep(2 * FILE_LIFETIME).await;
        assert!(!keys.is_current(version, Instant::now()));
        assert_eq!(keys.find("k").await.unwrap_err().reason, Reason::NoKeys);
    }
}
