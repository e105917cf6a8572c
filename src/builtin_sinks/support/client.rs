//! What the sinks that speak HTTP share: the URL, authentication, TLS roots, gzip and bounded replies.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Method, StatusCode, Url};

use crate::encoding::text::strip_bom_bytes;
use crate::gcp::{Account, IdTokens};
use crate::message::Cause;
use crate::net;
use crate::settings::Secret;
use crate::sink::{Invalid, Outcome, Setup};

/// Compressing more than this would hold up other sinks' tasks.
const GZIP_INLINE: usize = 32 << 10;

/// Enough of a reply for any sink that does not get an answer for each record.
pub(crate) const REPLY_LIMIT: usize = 64 << 10;

/// From Go's, nginx's and Apache's servers. Their 400 would otherwise reject every record.
const TLS_REQUIRED_ERRORS: [&str; 3] = [
    "HTTP request to an HTTPS server",
    "HTTP request was sent to HTTPS port",
    "plain HTTP to an SSL-enabled",
];

/// Declares an HTTP sink's configuration, which has a `url`, with the keys that they all have besides. serde's
/// `flatten` would turn off the check for unknown keys.
macro_rules! config {
    ($(#[$about:meta])* struct $name:ident { $($own:tt)* }) => {
        $(#[$about])*
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(in crate::builtin_sinks) struct $name {
            $($own)*
            /// Headers for every request. Each value can be a secret.
            #[serde(default)]
            headers: std::collections::BTreeMap<String, crate::settings::Secret>,
            /// PEM certificates to trust in place of the system's.
            ca_file: Option<std::path::PathBuf>,
        }

        impl $name {
            fn client(&self, gzip: bool, setup: &mut Setup<'_>) -> Result<Client, Invalid> {
                let url = &self.url;
let headers = &self.headers;
let ca_file = self.ca_file.as_deref();
                Client::new(crate::builtin_sinks::support::client::Options { url, headers, ca_file, gzip }, setup)
            }
        }
    };
}
pub(crate) use config;

pub(crate) struct Options<'a> {
    pub(crate) url: &'a Secret,
    pub(crate) headers: &'a BTreeMap<String, Secret>,
    pub(crate) ca_file: Option<&'a Path>,
    pub(crate) gzip: bool,
}

pub(crate) struct Client {
    url: Url,
    headers: HeaderMap,
    roots: Vec<Certificate>,
    gzip: bool,
    id_tokens: Option<IdTokens>,
    http: OnceLock<reqwest::Client>,
}

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
}

impl Client {
    pub(crate) fn new(options: Options<'_>, setup: &mut Setup<'_>) -> Result<Self, Invalid> {
        let mut headers = HeaderMap::new();
        for (name, secret) in options.headers {
            match secret_header(name, &setup.secret("headers", secret).unwrap_or_default()) {
                Ok((name, value)) => drop(headers.insert(name, value)),
                Err(invalid) => setup.report(invalid),
            }
        }
        let pem = options.ca_file.and_then(|path| setup.secret_file("ca_file", path));
        let roots = pem.as_ref().and_then(|pem| Certificate::from_pem_bundle(pem).ok()).unwrap_or_default();
        if pem.is_some() && roots.is_empty() {
            setup.report(Invalid::new("ca_file", "holds no PEM certificate"));
        }
        let url = setup.secret("url", options.url).unwrap_or_else(|| "http://localhost".into());
        let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url
            .ok_or_else(|| Invalid::new("url", "must be a whole URL that starts with https:// or http://"))?;
        Ok(Self { url, headers, roots, gzip: options.gzip, id_tokens: None, http: OnceLock::new() })
    }

    pub(crate) fn url(&self) -> &Url {
        &self.url
    }

    /// `key` is the one that the value comes from.
    pub(crate) fn authorize(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        let header = secret_header(header::AUTHORIZATION.as_str(), value);
        let (name, value) = header.map_err(|_| Invalid::new(key, "has a line break or control character"))?;
        let twice =
            self.headers.insert(name, value).map(|_| Invalid::new(key, "headers has an Authorization too"));
        twice.map_or(Ok(()), Err)
    }

    /// Sends a Google ID token with each request. Cloud Run expects the service's address as its audience.
    pub(crate) fn sign(&mut self, account: &Account, audience: Option<String>) -> Result<(), Invalid> {
        if self.url.scheme() == "http" && !net::is_loopback(&self.url) {
            return Err(Invalid::new("url", "must be https, since an ID token would go to it"));
        }
        self.id_tokens =
            Some(account.id_tokens(audience.unwrap_or_else(|| self.url.origin().ascii_serialization())));
        Ok(())
    }

    /// Makes the URL the server's base, whether or not the user has written the API's own path.
    pub(crate) fn cut_path_at(&mut self, api: &str) {
        let path = self.url.path().to_owned();
        self.url.set_path(path.rsplit_once(api).map_or(path.as_str(), |(base, _)| base));
    }

    pub(crate) fn open(&self) -> Result<&reqwest::Client, Cause> {
        if let Some(http) = self.http.get() {
            return Ok(http);
        }
        let http = net::client(&self.url, self.roots.clone()).build();
        let http = http.map_err(|error| Cause::new(net::describe(error)))?;
        Ok(self.http.get_or_init(|| http))
    }

    /// `path`, which may have a query, is added to the URL. Gives the reply with up to `reply_limit` bytes of its
    /// body. No whole reply is a `Retry`.
    pub(crate) async fn post(
        &self,
        path: &str,
        mut headers: HeaderMap,
        mut body: Vec<u8>,
        reply_limit: usize,
    ) -> Result<Reply, Outcome> {
        if self.gzip && !body.is_empty() {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
            body = compress(body).await.map_err(|error| Outcome::Retry(Cause::new(error)))?;
        }
        self.send(Method::POST, path, headers, body, reply_limit).await
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Reply, Outcome> {
        self.send(Method::GET, path, HeaderMap::new(), Vec::new(), REPLY_LIMIT).await
    }

    /// Asks in a way that no server takes for a delivery.
    pub(crate) async fn options(&self) -> Result<Reply, Outcome> {
        self.send(Method::OPTIONS, "", HeaderMap::new(), Vec::new(), REPLY_LIMIT).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        mut headers: HeaderMap,
        body: Vec<u8>,
        reply_limit: usize,
    ) -> Result<Reply, Outcome> {
        headers.extend(HeaderMap::try_from(&crate::sink::trace_headers()).unwrap_or_default());
        headers.extend(self.id_token().await?);
        let request = self.open().map_err(Outcome::Blocked)?.request(method, self.url_of(path));
        let lost = |error| Outcome::Retry(Cause::new(net::describe(error)));
        let mut response =
            request.headers(headers).headers(self.headers.clone()).body(body).send().await.map_err(lost)?;
        let body = net::read(&mut response, reply_limit).await.map_err(lost)?;
        let reply =
            Reply { status: response.status(), headers: std::mem::take(response.headers_mut()), body };
        if self.url.scheme() == "http" && reply.status == 400 && reply.contains_any(&TLS_REQUIRED_ERRORS) {
            return Err(Outcome::Blocked(Cause::new(
                "its port takes only TLS; change the sink's url to https://",
            )));
        }
        Ok(reply)
    }

    fn url_of(&self, path: &str) -> Url {
        let mut url = self.url.clone();
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        if !path.is_empty() {
            url.set_path(&format!("{}{path}", self.url.path().trim_end_matches('/')));
        }
        if !query.is_empty() {
            url.set_query(Some(&self.url.query().into_iter().chain([query]).collect::<Vec<_>>().join("&")));
        }
        url
    }

    async fn id_token(&self) -> Result<Option<(HeaderName, HeaderValue)>, Outcome> {
        let Some(tokens) = &self.id_tokens else { return Ok(None) };
        let token = tokens.get().await.map_err(|error| {
            let cause = Cause::new(format!("no ID token: {}", net::chain(&error)));
            if error.is_transient() { Outcome::Retry(cause) } else { Outcome::Blocked(cause) }
        })?;
        // Cloud Run reads this one if it is there, and leaves the other to the service.
        let is_taken = self.headers.contains_key(header::AUTHORIZATION);
        let name = if is_taken { "x-serverless-authorization" } else { "authorization" };
        let header = secret_header(name, &format!("Bearer {token}"));
        header.map(Some).map_err(|_| Outcome::Retry(Cause::new("the ID token is not one")))
    }
}

impl Reply {
    #[cfg(test)]
    pub(crate) fn of(status: u16, body: &str) -> Self {
        Self { status: status.try_into().unwrap(), headers: HeaderMap::new(), body: body.into() }
    }

    /// `Content-Type` in lower case, or the empty string.
    pub(crate) fn media_type(&self) -> String {
        let value = self.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        value.unwrap_or_default().to_ascii_lowercase()
    }

    pub(crate) fn contains_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| memchr::memmem::find(&self.body, phrase.as_bytes()).is_some())
    }

    /// Whether the body is HTML markup. The media type alone does not tell, because many frameworks send a plain
    /// "OK" as `text/html`.
    pub(crate) fn is_html_page(&self) -> bool {
        self.is_html_document() || (self.body_starts_with("<") && self.media_type().contains("html"))
    }

    /// A whole page, such as a login page, and not a fragment.
    pub(crate) fn is_html_document(&self) -> bool {
        self.body_starts_with("<!doctype html") || self.body_starts_with("<html")
    }

    fn body_starts_with(&self, prefix: &str) -> bool {
        let body = strip_bom_bytes(&self.body).trim_ascii_start();
        body.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    }

    pub(crate) fn retry_after(&self) -> Option<Duration> {
        retry_after(&self.headers, SystemTime::now())
    }

    /// For a success whose body is not what the protocol says, such as a proxy's own page.
    pub(crate) fn unreadable(&self) -> Outcome {
        Outcome::Retry(
            self.cause(", but the body is not a valid response of the sink's protocol; check the sink's url"),
        )
    }

    /// The status, with the start of the body as the detail.
    pub(crate) fn cause(&self, advice: &str) -> Cause {
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(500)]);
        Cause::new(format!("it answered {}{advice}", self.status)).with_detail(start)
    }

    /// What a status that is neither a success nor a rejection means, for most servers.
    pub(crate) fn failure(&self) -> Outcome {
        match self.status.as_u16() {
            300..=399 => {
                Outcome::Blocked(self.cause("; redirects are not followed, so set url to the final address"))
            }
            401 | 403 => Outcome::Blocked(self.cause("; check the sink's credentials")),
            404 | 405 => Outcome::Blocked(self.cause("; check the sink's url")),
            429 => Outcome::Retry(self.cause("").overload().with_retry_after(self.retry_after())),
            _ => Outcome::Retry(self.cause("").with_retry_after(self.retry_after())),
        }
    }
}

pub(crate) fn content_type(media_type: &'static str) -> HeaderMap {
    HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static(media_type))])
}

fn secret_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), Invalid> {
    let invalid = |problem| Invalid::new("headers", format!("{name:?} {problem}"));
    let name = HeaderName::try_from(name).map_err(|_| invalid("is not a header name"))?;
    if [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::TRANSFER_ENCODING].contains(&name) {
        return Err(invalid("is set by pushweir; remove it"));
    }
    let mut value =
        HeaderValue::try_from(value).map_err(|_| invalid("has a line break or control character"))?;
    value.set_sensitive(true);
    Ok((name, value))
}

pub(crate) async fn compress(body: Vec<u8>) -> std::io::Result<Vec<u8>> {
    let is_small = body.len() <= GZIP_INLINE;
    let work = move || {
        let mut encoder = GzEncoder::new(Vec::with_capacity(body.len() / 4), Compression::fast());
        encoder.write_all(&body)?;
        encoder.finish()
    };
    if is_small { work() } else { tokio::task::spawn_blocking(work).await? }
}

/// `Retry-After` is seconds or an HTTP date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    let date = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
    value.parse().ok().map(Duration::from_secs).or_else(date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Fri, 02 Jan 2026 03:04:05 GMT").unwrap();
        for (value, seconds) in [("7", Some(7)), ("Fri, 02 Jan 2026 03:04:15 GMT", Some(10)), ("soon", None)]
        {
            let headers = HeaderMap::from_iter([(header::RETRY_AFTER, HeaderValue::from_static(value))]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs));
        }
    }
}
