//! What an error of Google's clients means.

use google_cloud_gax::error::Error;
use google_cloud_gax::error::rpc::Code;

use crate::net::chain;

/// The service's verdict. Credentials that cannot be had count as refused, and no answer as unavailable.
pub(crate) fn code(error: &Error) -> Code {
    match (error.status().map(|status| status.code), error.http_status_code()) {
        (Some(code), _) if code != Code::Unknown => code,
        _ if error.is_authentication() && !error.is_transient_and_before_rpc() => Code::Unauthenticated,
        (_, Some(401)) => Code::Unauthenticated,
        (_, Some(403)) => Code::PermissionDenied,
        (_, Some(404)) => Code::NotFound,
        (_, Some(409)) => Code::AlreadyExists,
        (_, Some(429)) => Code::ResourceExhausted,
        _ => Code::Unavailable,
    }
}

/// The service's own words, or else why it was not reached.
pub(crate) fn explain(error: &Error) -> String {
    match error.status() {
        Some(status) => format!("{}: {}", status.code.name(), status.message),
        None => chain(error),
    }
}
