use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{Fault, Rig, config, conforms};
use crate::harness::*;

/// Standard output is a socket with a small buffer, which this reads or leaves unread.
#[derive(Default)]
struct Stdout {
    ours: Option<UnixStream>,
    theirs: Option<UnixStream>,
    reader: Option<(oneshot::Sender<()>, JoinHandle<Vec<u8>>)>,
    bytes: Vec<u8>,
}

impl Stdout {
    async fn stop_reading(&mut self) {
        if let Some((stop, reader)) = self.reader.take() {
            drop(stop);
            self.bytes.extend(reader.await.unwrap());
        }
    }
}

impl Rig for Stdout {
    async fn start(&mut self) -> Receiver {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 16 << 10).unwrap();
        let workspace = Workspace::new(&config("[sinks.out]\ntype = 'stdout'\nshape = 'data'")).await;
        let mut command = workspace.command("serve CONFIG");
        command.stdout(OwnedFd::from(theirs.try_clone().unwrap()));
        (self.ours, self.theirs) = (Some(ours), Some(theirs));
        let receiver = workspace.start(command).await;
        self.set(&receiver, Fault::None).await;
        receiver
    }

    fn bad_payload(&self, marker: &str) -> String {
        format!("two\nlines {marker}")
    }

    async fn set(&mut self, _: &Receiver, fault: Fault) {
        self.stop_reading().await;
        let theirs = self.theirs.as_ref().unwrap();
        // Unread, the write blocks; or gives EAGAIN at once; or gives it after part of its line.
        theirs.set_nonblocking(fault == Fault::Overload).unwrap();
        theirs
            .set_write_timeout((fault == Fault::CutAfterWrite).then_some(Duration::from_millis(50)))
            .unwrap();
        if fault == Fault::None {
            let mut ours =
                tokio::net::UnixStream::from_std(self.ours.as_ref().unwrap().try_clone().unwrap()).unwrap();
            let (stop, stopped) = oneshot::channel();
            let read = async move {
                let mut bytes = Vec::new();
                tokio::select! {
                    _ = ours.read_to_end(&mut bytes) => {}
                    _ = stopped => {}
                }
                bytes
            };
            self.reader = Some((stop, tokio::spawn(read)));
        }
    }

    async fn contents(&mut self, _: &Receiver) -> String {
        self.stop_reading().await;
        // It ends with `WouldBlock`, once all that was written is read.
        let _ = self.ours.as_ref().unwrap().read_to_end(&mut self.bytes);
        // A reader drops a line that was cut short, so no record may share one with it.
        let is_whole = |line: &&str| serde_json::from_str::<serde_json::Value>(line).is_ok();
        str::from_utf8(&self.bytes).unwrap().lines().filter(is_whole).collect()
    }
}

conforms!(
    rig Stdout::default(),
    nacks_when_the_pipe_is_full: Overload,
    nacks_when_the_reader_stalls: Timeout,
    nacks_when_a_line_is_cut_short: CutAfterWrite,
);

#[tokio::test]
async fn nacks_when_nothing_reads_it() {
    let mut rig = Stdout::default();
    let receiver = rig.start().await;
    rig.stop_reading().await;
    drop(rig);
    assert_eq!(receiver.push(&Push::new()).await, 503);
    receiver.logs("nothing reads standard output").await;
}

/// Runs the receiver with both of its streams on one socket, which is read slowly, while it logs all the time.
async fn push_through_shared_descriptor(is_nonblocking: bool) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4 << 10).unwrap();
    theirs.set_nonblocking(is_nonblocking).unwrap();
    ours.set_nonblocking(true).unwrap();
    let workspace = Workspace::new(&(route("ack_deadline = '60s'") + "[sinks.out]\ntype = 'stdout'")).await;
    let mut command = workspace.command("serve CONFIG");
    command.stdout(OwnedFd::from(theirs.try_clone().unwrap())).stderr(OwnedFd::from(theirs));
    let child = KillOnDrop(command.spawn().unwrap());
    let mut lines = BufReader::with_capacity(512, tokio::net::UnixStream::from_std(ours).unwrap()).lines();
    let mut read_json = async || json_lines(&lines.next_line().await.unwrap().unwrap()).remove(0);
    let address = loop {
        if let Some(address) = read_json().await["message"].as_str().unwrap().strip_prefix("listening on ") {
            break address.to_owned();
        }
    };
    let pushes = join_all((0..20).map(async |_| Push::of("x".repeat(100_000)).send(&address).await.0));
    let read = async {
        let mut record_count = 0;
        while record_count < 20 {
            if read_json().await["data_text"].as_str().is_some_and(|text| text.len() == 100_000) {
                record_count += 1;
                // Each reload is logged.
                kill_process(Pid::from_child(&child.0), Signal::HUP).unwrap();
            }
        }
    };
    let (statuses, read) = tokio::join!(pushes, tokio::time::timeout(PATIENCE, read));
    assert_eq!((statuses, read), (vec![204; 20], Ok(())));
}

struct KillOnDrop(std::process::Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn records_and_log_lines_stay_whole_on_one_descriptor_even_if_it_is_non_blocking() {
    push_through_shared_descriptor(false).await;
    push_through_shared_descriptor(true).await;
}

#[tokio::test]
async fn does_not_start_if_standard_output_is_closed_or_discarded() {
    let workspace = Workspace::new(&config("[sinks.out]\ntype = 'stdout'")).await;
    for redirection in [">&-", ">/dev/null"] {
        let mut command = std::process::Command::new("/bin/sh");
        command.args(["-c", &format!("exec \"$0\" serve -c base.toml -c pushweir.toml {redirection}")]);
        command.arg(&workspace.program).current_dir(workspace.path("")).stderr(std::process::Stdio::piped());
        let mut child = KillOnDrop(command.spawn().unwrap());
        until("it exits", async || child.0.try_wait().unwrap().is_some()).await;
        let log = std::io::read_to_string(child.0.stderr.take().unwrap()).unwrap();
        assert!(
            child.0.wait().unwrap().code() == Some(1) && log.contains("standard output is closed"),
            "{log}"
        );
    }
}

#[tokio::test]
async fn on_cloud_run_a_record_that_cloud_logging_could_cut_is_rejected() {
    for variable in ["K_SERVICE", "CLOUD_RUN_JOB", "CLOUD_RUN_WORKER_POOL"] {
        let workspace =
            Workspace::new(&(route("") + "[sinks.out]\ntype = 'stdout'")).await.with_env(variable, "s");
        let mut command = workspace.command("serve CONFIG");
        command.stdout(std::fs::File::create(workspace.path("out.ndjson")).unwrap());
        let receiver = workspace.start(command).await;
        receiver.stored(&Push::of("x".repeat(100_000))).await;
        assert_eq!(receiver.push(&Push::of("x".repeat(103_000))).await, 422);
        receiver.logs("over 100 KiB").await;
    }
}
