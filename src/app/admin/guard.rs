//! Who may use the admin port.

use actix_web::dev::RequestHead;
use actix_web::http::StatusCode;
use actix_web::http::uri::Authority;
use aws_lc_rs::constant_time::verify_slices_are_equal;

use crate::config::AdminSettings;
use crate::encoding::base64;
use crate::net::is_loopback_host;

pub(super) struct Refusal {
    pub(super) status: StatusCode,
    pub(super) code: &'static str,
    pub(super) message: &'static str,
}

pub(super) fn check(
    head: &RequestHead,
    settings: &AdminSettings,
    token: Option<&str>,
) -> Result<(), Refusal> {
    let header = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let forbid = |code, message| Err(Refusal { status: StatusCode::FORBIDDEN, code, message });
    let host = header("host").or(head.uri.authority().map(Authority::as_str)).unwrap_or_default();
    let is_local = settings.listen.ip().is_loopback();
    // A web page can point a name of its own at 127.0.0.1, and then read this port as its own origin.
    if is_local && !host.parse::<Authority>().is_ok_and(|authority| is_loopback_host(authority.host())) {
        return forbid("foreign_host", "use localhost or 127.0.0.1 as the host name");
    }
    // Browsers say where a request comes from, and other clients carry nobody's credentials unasked.
    let is_cross_site = match (header("sec-fetch-site"), header("origin")) {
        (Some(site), _) => site != "same-origin",
        (None, origin) => {
            origin.is_some_and(|origin| origin.split_once("://").is_none_or(|(_, origin)| origin != host))
        }
    };
    if !head.method.is_safe() && is_cross_site {
        return forbid("cross_site", "another site may not post here");
    }
    match token {
        _ if head.uri.path() == "/metrics" => Ok(()),
        None if is_local => Ok(()),
        None => forbid("no_token", "off loopback, all but /metrics needs admin.token to be set"),
        Some(token) => match header("authorization").and_then(parse_credential) {
            Some(given) if verify_slices_are_equal(&given, token.as_bytes()).is_ok() => Ok(()),
            _ => Err(Refusal {
                status: StatusCode::UNAUTHORIZED,
                code: "unauthenticated",
                message: "send admin.token as a bearer token, or as the password",
            }),
        },
    }
}

/// A bearer token, or the password that a browser asks its user for.
fn parse_credential(authorization: &str) -> Option<Vec<u8>> {
    match authorization.split_once(' ')? {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(token.trim().into()),
        (scheme, pair) if scheme.eq_ignore_ascii_case("basic") => {
            base64::decode(pair.as_bytes()).ok()?.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}
