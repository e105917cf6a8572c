//! Outcomes as HTTP responses.

use actix_web::HttpResponse;
use actix_web::http::{StatusCode, header};

use crate::delivery::tracker::Ack;
use crate::message::{Nack, Reason};

/// The only way to a 2xx for a push.
pub(super) fn ack(_: Ack) -> HttpResponse {
    HttpResponse::new(StatusCode::NO_CONTENT)
}

pub(super) fn nack(nack: &Nack) -> HttpResponse {
    let status = StatusCode::from_u16(nack.reason.status()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let mut response = HttpResponse::build(status);
    match nack.reason {
        Reason::Unauthenticated => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
        Reason::WrongMethod => response.insert_header((header::ALLOW, "POST")),
        _ => &mut response,
    };
    let body = serde_json::json!({ "error": nack.reason.code(), "message": nack.message });
    response.content_type("application/json").body(format!("{body}\n"))
}

pub(super) fn health(is_healthy: bool) -> HttpResponse {
    if is_healthy { HttpResponse::Ok().body("ok\n") } else { nack(&Nack::shutdown()) }
}
