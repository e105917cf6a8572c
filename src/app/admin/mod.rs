//! The admin port: metrics, status, pause and resume, and the console.

mod guard;
mod status;

use std::io;
use std::sync::Arc;

use actix_web::http::{Method, StatusCode, header};
use actix_web::{App, HttpRequest, HttpResponse, HttpServer, middleware, web};
use serde_json::json;

use super::AppState;
use crate::ingress::push::Listening;

/// The page may load only what this port serves, and no other page may frame it.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct Asset {
    path: &'static str,
    media_type: &'static str,
    text: &'static str,
}

const ASSETS: [Asset; 4] = [
    Asset { path: "/", media_type: "text/html; charset=utf-8", text: include_str!("console/index.html") },
    Asset {
        path: "/console.css",
        media_type: "text/css; charset=utf-8",
        text: include_str!("console/console.css"),
    },
    Asset {
        path: "/console.js",
        media_type: "text/javascript; charset=utf-8",
        text: include_str!("console/console.js"),
    },
    Asset { path: "/icon.svg", media_type: "image/svg+xml", text: include_str!("console/icon.svg") },
];

/// It has a thread of its own, so that it answers while the push port is flooded.
pub(crate) fn listen(state: &Arc<AppState>) -> io::Result<Listening> {
    let shared = web::Data::from(Arc::clone(state));
    let factory = move || {
        let headers = middleware::DefaultHeaders::new()
            .add((header::CONTENT_SECURITY_POLICY, POLICY))
            .add((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .add((header::CACHE_CONTROL, "no-store"));
        App::new().app_data(shared.clone()).wrap(headers).default_service(web::to(handle))
    };
    let server = HttpServer::new(factory)
        .workers(1)
        .max_connections(256)
        .disable_signals()
        .bind(state.admin.listen)?;
    Ok(Listening {
        address: server.addrs().first().copied().unwrap_or(state.admin.listen),
        server: server.run(),
    })
}

async fn handle(request: HttpRequest, state: web::Data<AppState>) -> HttpResponse {
    if let Err(refusal) = guard::check(request.head(), &state.admin, state.admin_token.lock().as_deref()) {
        return error(refusal.status, refusal.code, refusal.message);
    }
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    let path = request.path();
    let segments: Vec<_> = path.split('/').skip(1).collect();
    match (method, &segments[..]) {
        (&Method::GET, ["metrics"]) => HttpResponse::Ok()
            .content_type(prometheus::TEXT_FORMAT)
            .body(state.pipeline.telemetry.prometheus_text()),
        (&Method::GET, ["api", "status"]) => HttpResponse::Ok().json(status::build_document(&state)),
        (&Method::POST, ["api", action @ ("pause" | "resume")]) => pause(&state, None, *action == "pause"),
        (&Method::POST, ["api", "routes", name, action @ ("pause" | "resume")]) => pause(
            &state,
            Some(&percent_encoding::percent_decode_str(name).decode_utf8_lossy()),
            *action == "pause",
        ),
        _ => match ASSETS.iter().find(|asset| method == Method::GET && asset.path == path) {
            Some(&Asset { media_type, text, .. }) => HttpResponse::Ok().content_type(media_type).body(text),
            None => error(StatusCode::NOT_FOUND, "not_found", "nothing has this path and method"),
        },
    }
}

/// For one route, or all.
fn pause(state: &AppState, name: Option<&str>, paused: bool) -> HttpResponse {
    let snapshot = state.pipeline.snapshot();
    let routes = match name.map(|name| snapshot.router.named(name)) {
        None => snapshot.router.routes(),
        Some(None) => return error(StatusCode::NOT_FOUND, "no_route", "no route has this name"),
        Some(Some(route)) if route.settings.paused && !paused => {
            return error(
                StatusCode::CONFLICT,
                "paused_in_config",
                "the route has paused = true; remove that, and reload",
            );
        }
        Some(Some(route)) => std::slice::from_ref(route),
    };
    routes.iter().for_each(|route| route.status.set_paused_by_admin(paused));
    HttpResponse::NoContent().finish()
}

fn error(status: StatusCode, code: &str, message: &str) -> HttpResponse {
    let mut response = HttpResponse::build(status);
    if status == StatusCode::UNAUTHORIZED {
        response.insert_header((
            header::WWW_AUTHENTICATE,
            "Basic realm=\"pushweir: the password is admin.token\"",
        ));
    }
    response.json(json!({ "error": code, "message": message }))
}
