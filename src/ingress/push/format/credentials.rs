//! Recognizes a credential among the headers of an unwrapped push, whichever proxy or vendor added it.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// A credential as the last word of a hyphenated name, or as any word of one that begins with `x-`.
#[rustfmt::skip]
const CREDENTIAL_WORDS: &[&str] = &[
    "assertion", "auth", "authentication", "authorization", "bearer", "cookie", "credential", "credentials", "csrf",
    "jwt", "oauth", "passphrase", "passwd", "password", "pwd", "secret", "token", "xsrf",
];
/// A credential only in a name that begins with `x-`, as those that infrastructure adds do.
const EXTENSION_WORDS: &[&str] = &["oidc", "pass", "secrets", "session", "userinfo"];
/// A credential as the whole name, without its separators.
#[rustfmt::skip]
const CREDENTIAL_NAMES: &[&str] = &[
    "adminpassword", "auth", "authentication", "authorization", "bearer", "cookie", "credential", "credentials",
    "databasepassword", "dbpassword", "idtoken", "jwt", "passphrase", "passwd", "password", "secret", "token",
    "userpassword", "xhoneycombteam", "xoriginverify",
];
/// A credential as the end of any name, without its separators.
#[rustfmt::skip]
const CREDENTIAL_SUFFIXES: &[&str] = &[
    "accesstoken", "apikey", "apisecret", "apitoken", "authtoken", "bearertoken", "clientsecret", "csrftoken",
    "privatekey", "refreshtoken", "secretaccesskey", "secretkey", "securitytoken", "sessiontoken",
];
/// What makes a `key` a credential in a hyphenated name.
#[rustfmt::skip]
const CREDENTIAL_KEY_QUALIFIERS: &[&str] = &[
    "access", "account", "admin", "api", "app", "application", "auth", "client", "consumer", "encryption", "functions",
    "ingest", "insert", "license", "master", "private", "secret", "security", "service", "session", "shared", "signing",
    "subscription",
];
/// What keeps `x-…-key` from being a credential.
#[rustfmt::skip]
const ORDINARY_KEY_QUALIFIERS: &[&str] = &[
    "business", "cache", "correlation", "dedup", "deduplication", "entity", "event", "group", "idempotency", "issue",
    "message", "object", "ordering", "partition", "primary", "public", "record", "routing", "row", "shard", "sort",
];
/// What makes a `token` a position or an id.
const ORDINARY_TOKEN_QUALIFIERS: &[&str] =
    &["change", "continuation", "idempotency", "next", "nextpage", "page", "resume", "sync"];
/// The first word of a name such as `has_api_key`, which only describes a credential.
const FLAG_WORDS: &[&str] = &["has", "is", "needs", "require", "requires", "use", "uses"];
/// How a value begins when the rest is a token.
const TOKEN_PREFIXES: &[&str] = &["api-key ", "apikey ", "bearer ", "oauth ", "splunk ", "token ", "ya29."];
/// Senders choose the names, so only this many are remembered and logged.
const MAX_LOGGED_NAMES: usize = 100;

/// `name` is in lower case. Proxies and clients use hyphenated names, so any other is probably a publisher's
/// attribute, and is dropped only if it is unmistakable.
pub(super) fn is_credential_name(name: &str) -> bool {
    let mut words: Vec<_> = name.split(['-', '_', '.']).collect();
    words.pop_if(|word| word.trim_start_matches('v').parse::<u8>().is_ok());
    let joined = words.concat();
    let has_credential_suffix =
        |suffix: &&str| joined.strip_suffix(suffix).is_some_and(|start| !FLAG_WORDS.contains(&start));
    if CREDENTIAL_NAMES.contains(&&*joined) || CREDENTIAL_SUFFIXES.iter().any(has_credential_suffix) {
        return true;
    }
    match words[..] {
        ["x", .., qualifier, "key"]
            if name.starts_with("x-") && !ORDINARY_KEY_QUALIFIERS.contains(&qualifier) =>
        {
            true
        }
        ["x", "key"] => name.starts_with("x-"),
        _ if name.starts_with("x-") => words
            .array_windows()
            .any(|[qualifier, word]| EXTENSION_WORDS.contains(word) || is_credential_word(qualifier, word)),
        [first, ..] if FLAG_WORDS.contains(&first) => false,
        [.., qualifier, word] => name.contains('-') && is_credential_word(qualifier, word),
        _ => false,
    }
}

/// `qualifier` is the word before `word`. The two may also be written as one, as in `x-vaulttoken`.
fn is_credential_word(qualifier: &str, word: &str) -> bool {
    let find_qualifier =
        |noun| word.strip_suffix(noun).map(|start| if start.is_empty() { qualifier } else { start });
    if let Some(qualifier) = find_qualifier("token") {
        !ORDINARY_TOKEN_QUALIFIERS.contains(&qualifier)
    } else if let Some(qualifier) = find_qualifier("key") {
        CREDENTIAL_KEY_QUALIFIERS.contains(&qualifier)
    } else {
        CREDENTIAL_WORDS.iter().any(|noun| word.ends_with(noun))
    }
}

/// A token after its scheme, a Google access token, Basic credentials or a JWT, under any name.
pub(super) fn is_credential_value(value: &[u8]) -> bool {
    let strip_scheme = |scheme: &[u8]| {
        let (start, rest) = value.split_at_checked(scheme.len())?;
        start.eq_ignore_ascii_case(scheme).then_some(rest)
    };
    let is_token = |text: &[u8]| text.len() >= 16 && text.iter().all(u8::is_ascii_graphic);
    let is_login = |text: &[u8]| {
        crate::encoding::base64::decode(text).is_ok_and(|login| login.is_ascii() && login.contains(&b':'))
    };
    TOKEN_PREFIXES.iter().any(|prefix| strip_scheme(prefix.as_bytes()).is_some_and(is_token))
        || strip_scheme(b"basic ").is_some_and(is_login)
        || (value.starts_with(b"eyJ")
            && is_token(value)
            && value.iter().filter(|byte| **byte == b'.').count() >= 2)
}

/// It may be a publisher's attribute that only looks like a credential, so each name is logged once.
pub(super) fn log_dropped_header(name: &str) {
    static LOGGED_NAMES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let name = &name[..name.floor_char_boundary(256)];
    let mut logged_names = LOGGED_NAMES.lock();
    if logged_names.len() < MAX_LOGGED_NAMES && !logged_names.contains(name) {
        logged_names.insert(name.into());
        tracing::warn!(
            event = "credential_header_dropped",
            "header {name:?} of an unwrapped push looks like a credential, and is not stored. If it is a publisher's \
             attribute, rename it or use format = \"wrapped\""
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credential_names_are_recognized_and_ordinary_attributes_are_not() {
        let credentials = "x-amz-security-token x-vault-token private-token x-csrf-token ocp-apim-subscription-key \
            x-functions-key dd-api-key x-ms-token-aad-id-token x-pomerium-jwt-assertion x-client-secret accesstoken \
            db_password x-auth-key x-session-id x-rapidapi-key x-userinfo x-amz-credential x-exchange-token \
            x-token-exchange-token x-apikey-v2 x-api-key-v2 x-aio-key x-user-key x-key x-honeycomb-team x-pwd \
            x-csrftoken x-auth-page-token api_key_v2 password token stripe_api_key clientsecret";
        for name in credentials.split(' ') {
            assert!(is_credential_name(name), "{name}");
        }
        let attributes = "author eventtype secretid token_count nextpagetoken x-page-token idempotency-key key \
            partition_key routingkey session_id x-tenant objectid auth_method signature accountkey clientkey appkey \
            requires_auth has_password haspassword is_secret is-secret has_api_key device_token purchasetoken \
            androidtoken x-idempotency-key x-routing-key x-next-page-token x-author x-monkey v2";
        for name in attributes.split(' ') {
            assert!(!is_credential_name(name), "{name}");
        }
    }

    #[test]
    fn credential_values_are_recognized_and_ordinary_words_are_not() {
        for value in [
            "Bearer 0123456789abcdef",
            "basic dXNlcjpwYXNz",
            "eyJhbGciOiJub25lIn0.e30.",
            "Token 0123456789abcdef",
            "Splunk 01234567-89ab-cdef",
            "ya29.0123456789abcdef",
        ] {
            assert!(is_credential_value(value.as_bytes()), "{value}");
        }
        for value in [
            "Basic plan",
            "Bearer bond",
            "Token expired before the call",
            "Splunk Enterprise",
            "eyJhIjoxLCJiIjoyfQ==",
            "1.2.3",
            "",
        ] {
            assert!(!is_credential_value(value.as_bytes()), "{value}");
        }
    }
}
