//! Start, transports and shutdown.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use futures_util::future::join_all;
use pushweir::message::Message;
use pushweir::tools::simulator::{Answer, Credentials, HttpEndpoint, Transport};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::harness::*;

pub(crate) fn endpoint(url: &str, transport: &Transport) -> HttpEndpoint {
    let credentials =
        Credentials { issuer: Arc::clone(issuer()), audience: AUDIENCE.into(), account: ACCOUNT.into() };
    HttpEndpoint::new(url, transport, Some(credentials)).unwrap()
}

/// A new self-signed certificate for 127.0.0.1, and its key.
pub(crate) fn certificate() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

fn h2c() -> Transport {
    Transport { http2: true, ..Transport::default() }
}

#[tokio::test]
async fn tls_serves_both_versions_of_http_and_loads_a_renewed_certificate() {
    let config = format!("server.tls = {{ cert = 'cert.pem', key = 'key.pem' }}\n{}{FILE_SINK}", route(""));
    let workspace = Workspace::new(&config).await;
    let old = certificate();
    let new = certificate();
    workspace.write("cert.pem", &old.0);
    workspace.write("key.pem", &old.1);
    let receiver = workspace.serve().await;
    let works = async |cert: &str, http2| {
        let transport = Transport { http2, roots: cert.into(), ..Transport::default() };
        endpoint(&receiver.url().replace("http:", "https:"), &transport)
            .push(&Message::new(None, "hi"))
            .await
            .is_ack()
    };
    assert!(works(&old.0, false).await && works(&old.0, true).await);
    receiver.write("cert.pem", &new.0);
    receiver.logs(r#""event":"tls_renewal_failed""#).await;
    assert!(works(&old.0, true).await, "half a renewal must change nothing");
    receiver.write("key.pem", &new.1);
    until("the new certificate is served", async || works(&new.0, true).await).await;
}

#[tokio::test]
async fn either_signal_finishes_what_is_in_flight_and_flushes_what_lingers() {
    for signal in [Signal::TERM, Signal::INT] {
        let api = Destination::start().await;
        let both = "[[routes]]\nname = 'main'\nsinks = ['out', 'api']\nack_deadline = '600s'\n";
        let mut receiver =
            Receiver::start(&format!("{both}{FILE_SINK}{}", api.sink("api", "batch.linger = '200s'"))).await;
        let stop = async {
            until("it is in flight", async || !receiver.read("out.ndjson").is_empty()).await;
            receiver.signal(signal);
        };
        assert_eq!(tokio::join!(async { receiver.push(&Push::new()).await }, stop).0, 204);
        assert_eq!((receiver.exit().await, api.records().len()), (Some(0), 1));
    }
}

#[tokio::test]
async fn a_shutdown_closes_idle_connections_while_a_push_is_still_held() {
    let api = Destination::start().await;
    let receiver = Receiver::start(&(route("ack_deadline = '60s'") + &api.sink("out", ""))).await;
    let connect = async || TcpStream::connect(&receiver.address).await.unwrap();
    let mut http1 = connect().await;
    http1.write_all(b"GET /health/live HTTP/1.1\r\nHost: x\r\n\r\n").await.unwrap();
    assert_eq!(http1.read_u8().await.unwrap(), b'H');
    let (mut client, connection) = h2::client::handshake(connect().await).await.unwrap();
    let http2 = tokio::spawn(connection);
    let probe = http::Request::get("http://x/health/live").body(()).unwrap();
    assert_eq!(client.send_request(probe, true).unwrap().0.await.unwrap().status(), 200);

    api.mock.stall(true);
    let stop = async {
        until("the write is under way", async || api.mock.requests() == 1).await;
        receiver.signal(Signal::TERM);
        http1.read_to_end(&mut Vec::new()).await.unwrap();
        http2.await.unwrap().unwrap();
        api.mock.stall(false);
    };
    assert_eq!(tokio::join!(async { receiver.push(&Push::new()).await }, stop).0, 204);
}

#[tokio::test]
async fn a_connection_that_never_gets_to_a_request_is_closed() {
    let receiver = Receiver::start(&(route("") + FILE_SINK)).await;
    let is_closed = async |start: &str| {
        let mut stream = TcpStream::connect(&receiver.address).await.unwrap();
        stream.write_all(start.as_bytes()).await.unwrap();
        assert!(timeout(PATIENCE, stream.read_to_end(&mut Vec::new())).await.is_ok(), "{start:?}");
    };
    join_all(["", "PR", "PRI * HT", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "POST / HT"].map(is_closed)).await;
}

#[tokio::test]
async fn readiness_fails_first_and_pushes_are_served_through_the_delay() {
    let receiver = Receiver::start(&format!("server.shutdown_delay = '60s'\n{}{FILE_SINK}", route(""))).await;
    assert_eq!(receiver.health("ready").await, 200);
    receiver.signal(Signal::TERM);
    until("readiness fails", async || receiver.health("ready").await == 503).await;
    assert_eq!(receiver.health("live").await, 200);
    receiver.stored(&Push::new()).await;
}

/// `$PORT`, h2c, a configuration from one variable, no root, no writable directory, and SIGKILL 10 s after SIGTERM.
#[tokio::test]
async fn it_keeps_cloud_runs_contract() {
    const NOBODY: u32 = 65534;
    let api = Destination::start().await;
    let mut workspace = Workspace::new("").await;
    let auth = workspace.read("base.toml").replace("server.listen = '127.0.0.1:0'", "");
    let config = auth + &route("ack_deadline = '60s'") + &api.sink("out", "");
    // The build directory may be closed to other users.
    std::fs::copy(&workspace.program, workspace.path("pushweir")).unwrap();
    workspace.program = workspace.path("pushweir");
    let workspace = workspace
        .with_env("K_SERVICE", "pushweir")
        .with_env("PORT", "0")
        .with_env("PUSHWEIR_CONFIG_TOML", &config);
    let mut command = workspace.command("serve");
    command.current_dir("/").env("TMPDIR", "/nowhere");
    if rustix::process::geteuid().is_root() {
        std::fs::set_permissions(workspace.path(""), PermissionsExt::from_mode(0o555)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    let mut receiver = workspace.start(command).await;
    assert!(receiver.log().contains("listening on 0.0.0.0:"));
    let busy = endpoint(&receiver.url(), &h2c());
    let idle = endpoint(&receiver.url(), &h2c());
    assert!(idle.push(&Message::new(None, "hi")).await.is_ack());

    // The worst case: a stalled sink, a stalled body and an idle connection.
    api.mock.stall(true);
    let mut stalled = Push::new().begin(&receiver.address, "Content-Length: 100").await.unwrap();
    stalled.write_all(b"{").await.unwrap();
    let held = tokio::spawn(busy.push(&Message::new(None, "held")));
    until("the write is under way", async || api.mock.requests() == 2).await;
    receiver.signal(Signal::TERM);
    let status = timeout(std::time::Duration::from_secs(10), receiver.exit()).await;
    assert_eq!(status.expect("Cloud Run would have killed it"), Some(0));
    std::assert_matches!(held.await.unwrap(), Answer::Status(503, body) if body.contains("shutdown"));
    for line in json_lines(&receiver.log()) {
        assert!(line["severity"].is_string() && line["message"].is_string(), "{line}");
    }
}

#[tokio::test]
async fn a_port_that_is_taken_is_a_failure_and_not_bad_usage() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let run = Workspace::new("")
        .await
        .run(&format!("serve --no-auth --listen {}", taken.local_addr().unwrap()))
        .await;
    assert!(run.status == Some(1) && run.stderr.contains("cannot listen on"), "{run:?}");
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_no_answer_and_no_exit() {
    let workspace = Workspace::new(&(route("") + FILE_SINK)).await;
    let (_unread, mut log) = std::os::unix::net::UnixStream::pair().unwrap();
    log.set_nonblocking(true).unwrap();
    while std::io::Write::write(&mut log, &[0; 4096]).is_ok() {}
    log.set_nonblocking(false).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = workspace.command(&format!("serve CONFIG --listen {address}"));
    let mut child = command.stderr(std::os::fd::OwnedFd::from(log)).spawn().unwrap();
    until("a refusal, which is logged", async || Push::raw("junk").send(&address).await.0 == 400).await;
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), Signal::TERM).unwrap();
    until("it exits", async || child.try_wait().unwrap().is_some()).await;
    assert_eq!(child.wait().unwrap().code(), Some(0));
}
