//! `[server]` and `[admin]`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::auth::Mode;
use crate::ingress::push::{ServerSettings, TlsFiles, tls};
use crate::settings::{Reader, Secret, Section, Size, Span};

/// A body, its decoded data and its record can be in memory together.
const COPIES_OF_A_BODY: usize = 3;
const DEFAULT_OUTSTANDING_BYTES: Size = Size(128 << 20);
const DEFAULT_ADMIN_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9464);
const MIN_TOKEN_LENGTH: usize = 16;
const MAX_TAIL: usize = 1000;

/// The push port, and the limits of the whole process.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawServer {
    /// Address and port, for HTTP/1.1 and h2c alike. Default: 0.0.0.0 and `$PORT`, else 8080.
    listen: Option<String>,
    /// The largest request body. A 10 MB message is 13.4 MB on the wire.
    max_body: Size,
    /// Memory for all outstanding messages. At least three times `max_body`, which raises the default if need be.
    #[schemars(extend("default" = DEFAULT_OUTSTANDING_BYTES))]
    max_outstanding_bytes: Option<Size>,
    /// Requests held at once. On Cloud Run, the service's concurrency.
    max_requests: usize,
    /// Messages remembered to spot duplicates, over all routes.
    max_remembered_messages: usize,
    /// How long requests are still served after SIGTERM has failed readiness.
    shutdown_delay: Span,
    /// Serve HTTPS. The files are read again when they change.
    tls: Option<TlsFiles>,
}

impl Default for RawServer {
    fn default() -> Self {
        Self {
            listen: None,
            max_body: Size(16 << 20),
            max_outstanding_bytes: None,
            max_requests: 10_000,
            max_remembered_messages: 500_000,
            shutdown_delay: Span(Duration::ZERO),
            tls: None,
        }
    }
}

/// The port for metrics, status and the console.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawAdmin {
    /// Address and port. If it is unset and the default is in use, pushes are served without it.
    #[schemars(extend("default" = DEFAULT_ADMIN_ADDRESS))]
    listen: Option<String>,
    /// Needed for all but /metrics, unless the address is loopback. At least 16 characters.
    token: Option<Secret>,
    /// How many of the latest records the console shows, up to 1000. They hold payloads.
    tail: usize,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct AdminSettings {
    pub(crate) listen: SocketAddr,
    /// False for the default address, which may be taken.
    pub(crate) is_required: bool,
    pub(crate) tail: usize,
}

pub(super) struct Listeners {
    pub(super) server: ServerSettings,
    pub(super) admin: AdminSettings,
    /// Separate from `admin`, since it alone changes with a reload.
    pub(super) admin_token: Option<String>,
}

pub(super) fn read(reader: &mut Reader, root: &mut Section<'_>, mode: Mode) -> Listeners {
    let server = read_server(reader, root, mode);
    let mut section = reader.section(root, "admin");
    let raw: RawAdmin = reader.read(&mut section).unwrap_or_default();
    let listen = raw.listen.and_then(|text| parse_address(reader, &section, &text));
    if listen.is_some_and(|listen| listen.port() != 0 && listen.port() == server.listen.port()) {
        reader.report(&section, "listen", "must not be the push port, which anyone can reach");
    }
    let token = raw.token.and_then(|token| reader.secret(&section, "token", &token));
    if token.as_ref().is_some_and(|token| token.len() < MIN_TOKEN_LENGTH) {
        reader.report(
            &section,
            "token",
            format!("is short enough to guess; use at least {MIN_TOKEN_LENGTH} characters, as from `openssl rand -hex 16`"),
        );
    }
    if raw.tail > MAX_TAIL {
        reader.report(&section, "tail", format!("must be at most {MAX_TAIL}"));
    }
    let admin = AdminSettings {
        listen: listen.unwrap_or(DEFAULT_ADMIN_ADDRESS),
        is_required: listen.is_some(),
        tail: raw.tail,
    };
    Listeners { server, admin, admin_token: token }
}

fn read_server(reader: &mut Reader, root: &mut Section<'_>, mode: Mode) -> ServerSettings {
    let mut section = reader.section(root, "server");
    let raw: RawServer = reader.read(&mut section).unwrap_or_default();
    let listen = raw.listen.and_then(|text| parse_address(reader, &section, &text));
    let listen = listen.unwrap_or_else(|| default_address(reader, &section, mode));

    let max_body = raw.max_body.0;
    let min_outstanding_bytes = max_body * COPIES_OF_A_BODY + crate::pipeline::REQUEST_OVERHEAD;
    let max_outstanding_bytes = raw
        .max_outstanding_bytes
        .map_or(min_outstanding_bytes.max(DEFAULT_OUTSTANDING_BYTES.0), |size| size.0);
    if max_outstanding_bytes < min_outstanding_bytes && !section.was_dropped("max_body") {
        let message = format!(
            "must hold a body and its copies: raise it to more than three times max_body ({}), or lower max_body",
            bytesize::ByteSize(max_body as u64)
        );
        reader.report(&section, "max_outstanding_bytes", message);
    }
    if raw.max_requests == 0 {
        reader.report(&section, "max_requests", "must be at least 1");
    }
    let shutdown_delay = raw.shutdown_delay.0;
    if !shutdown_delay.is_zero() && reader.environment().is_cloud_run() {
        let message = "must be 0s on Cloud Run, which stops sending by itself and kills the instance 10 s after SIGTERM";
        reader.report(&section, "shutdown_delay", message);
    }
    ServerSettings {
        listen,
        max_body,
        max_outstanding_bytes,
        max_requests: raw.max_requests,
        max_remembered_messages: raw.max_remembered_messages,
        shutdown_delay,
        tls: raw.tls.map(|files| read_tls(reader, &section, &files)),
    }
}

fn read_tls(reader: &mut Reader, section: &Section<'_>, files: &TlsFiles) -> TlsFiles {
    let cert = reader.secret_file(section, "tls", &files.cert);
    let key = reader.secret_file(section, "tls", &files.key);
    if let Some(Err(error)) = cert.zip(key).map(|(cert, key)| tls::certified_key(&cert, &key)) {
        reader.report(section, "tls", error);
    }
    TlsFiles { cert: reader.path(section, "tls", &files.cert), key: reader.path(section, "tls", &files.key) }
}

fn default_address(reader: &mut Reader, section: &Section<'_>, mode: Mode) -> SocketAddr {
    let port = reader.environment().get("PORT").map_or(Ok(8080), |port| port.trim().parse());
    let port = port.unwrap_or_else(|_| {
        reader.report(
            section,
            "listen",
            "is not set, and the environment variable PORT is not a port number",
        );
        0
    });
    let host = if mode == Mode::None { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    SocketAddr::new(IpAddr::V4(host), port)
}

fn parse_address(reader: &mut Reader, section: &Section<'_>, text: &str) -> Option<SocketAddr> {
    let parsed = text.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:").parse().ok();
    if parsed.is_none() {
        let message =
            format!("{text:?} is not an address and port such as \"0.0.0.0:8080\" or \"[::1]:8080\"");
        reader.report(section, "listen", message);
    }
    parsed
}
