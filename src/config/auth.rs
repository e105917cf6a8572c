//! `[auth]`.

use std::path::Path;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::{AuthSettings, KeySource, Mode};
use crate::net::is_loopback;
use crate::settings::{Names, Reader, Section, Span};

const GOOGLE_KEYS_URL: &str = "https://www.googleapis.com/oauth2/v3/certs";
const METADATA_HOST: &str = "metadata.google.internal";
const IAP_KEYS_URL: &str = "https://www.gstatic.com/iap/verify/public_key-jwk";

/// Who may push. `audience` and `service_accounts` are defaults for every route.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawAuth {
    /// How senders prove who they are.
    mode: Mode,
    /// The token's audience, one or a list, matched exactly.
    audience: Option<Names>,
    /// The e-mail addresses of the accounts that may push, matched exactly.
    service_accounts: Option<Names>,
    /// The signing keys: an https URL, a file, or an http URL on loopback. Default: Google's, for the mode.
    keys_url: Option<String>,
    /// How long keys are used past their `max-age` while they cannot be fetched.
    keys_max_stale: Span,
    /// The header that carries the token. Default: the mode's own.
    header: Option<String>,
}

impl Default for RawAuth {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            audience: None,
            service_accounts: None,
            keys_url: None,
            keys_max_stale: Span(Duration::from_hours(12)),
            header: None,
        }
    }
}

/// The audiences and accounts of `[auth]`, or of a route. `None` is not set.
#[derive(Default)]
pub(super) struct Identities {
    pub(super) audiences: Option<Vec<String>>,
    pub(super) accounts: Option<Vec<String>>,
}

pub(super) fn read(reader: &mut Reader, root: &mut Section<'_>) -> (AuthSettings, Identities) {
    let mut section = reader.section(root, "auth");
    let raw: RawAuth = reader.read(&mut section).unwrap_or_default();
    let mode = raw.mode;
    match (mode, reader.environment().get("K_SERVICE").is_some()) {
        (Mode::None, true) => {
            let message = "\"none\" is refused on Cloud Run, where anyone could push; give the subscription a \
                           service account, and set audience and service_accounts";
            reader.report(&section, "mode", message);
        }
        (Mode::CloudRunIam, false) if !reader.environment().is_remote() => {
            let message = "\"cloud-run-iam\" trusts Cloud Run to have checked the signature, and this is not \
                           Cloud Run (K_SERVICE is not set); use \"oidc\"";
            reader.report(&section, "mode", message);
        }
        _ => {}
    }
    if mode == Mode::CloudRunIam && raw.header.is_some() {
        reader.report(
            &section,
            "header",
            "cannot be set with \"cloud-run-iam\": Cloud Run checks only its own headers",
        );
    }
    let (keys_url, header) = if mode == Mode::Iap {
        (IAP_KEYS_URL, "x-goog-iap-jwt-assertion")
    } else {
        (GOOGLE_KEYS_URL, "authorization")
    };
    let header = raw.header.as_deref().unwrap_or(header).trim().to_ascii_lowercase();
    if HeaderName::try_from(&header).is_err() {
        reader.report(&section, "header", "is not a header name");
    }
    let keys = parse_key_source(reader, &section, raw.keys_url.as_deref().unwrap_or(keys_url).trim());
    if let (KeySource::File(path), Mode::Oidc | Mode::Iap) = (&keys, mode) {
        reader.secret_file(&section, "keys_url", &std::path::absolute(path).unwrap_or_default());
    }
    let keys_max_stale = raw.keys_max_stale.0;

    let mut identities = read_identities(reader, &section, raw.audience, raw.service_accounts);
    if mode == Mode::None || section.was_dropped("mode") {
        identities = Identities { audiences: Some(Vec::new()), accounts: Some(Vec::new()) };
    }
    let metadata_host = reader.environment().get("GCE_METADATA_HOST").unwrap_or(METADATA_HOST).into();
    (AuthSettings { mode, header, keys, keys_max_stale, takes_pushes: true, metadata_host }, identities)
}

fn parse_key_source(reader: &mut Reader, section: &Section<'_>, text: &str) -> KeySource {
    let file = |reader: &Reader, path: &Path| KeySource::File(reader.path(section, "keys_url", path));
    let Ok(url) = Url::parse(text) else {
        if text.contains("://") || text.is_empty() {
            reader.report(section, "keys_url", "is neither a URL nor a file's path");
        }
        return file(reader, Path::new(text));
    };
    if let Some(path) = url.to_file_path().ok().filter(|_| url.scheme() == "file") {
        return file(reader, &path);
    }
    if url.scheme() != "https" && !(url.scheme() == "http" && is_loopback(&url)) {
        let message =
            "must be https, a file, or http on loopback: whoever can change the keys on the way can push";
        reader.report(section, "keys_url", message);
    }
    KeySource::Url(url)
}

pub(super) fn read_identities(
    reader: &mut Reader,
    section: &Section<'_>,
    audiences: Option<Names>,
    accounts: Option<Names>,
) -> Identities {
    if audiences.as_ref().is_some_and(|names| names.0.is_empty() || names.0.iter().any(String::is_empty)) {
        reader.report(section, "audience", "is empty; set it to the subscription's audience");
    }
    if accounts.as_ref().is_some_and(|names| names.0.is_empty()) {
        reader.report(section, "service_accounts", "is empty; list the subscription's service account");
    }
    for account in accounts.iter().flat_map(|names| &names.0) {
        let parts = account.split_once('@').filter(|(user, domain)| !user.is_empty() && !domain.is_empty());
        if parts.is_none_or(|(_, domain)| domain.contains('@')) || account.contains(['*', ':', ' ', ',']) {
            let example = "push@my-project.iam.gserviceaccount.com";
            reader.report(
                section,
                "service_accounts",
                format!("{account:?} is not one exact address such as {example:?}"),
            );
        }
    }
    // A key with an error of its own is not also missing.
    let or_dropped =
        |key, names: Option<Vec<String>>| names.or_else(|| section.was_dropped(key).then(Vec::new));
    // Google writes addresses in lower case.
    let accounts = accounts.map(|names| names.0.iter().map(|account| account.to_lowercase()).collect());
    Identities {
        audiences: or_dropped("audience", audiences.map(|names| names.0)),
        accounts: or_dropped("service_accounts", accounts),
    }
}
