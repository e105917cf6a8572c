//! A directory with a configuration in it, and the binary running there.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{ACCOUNT, AUDIENCE, KeyServer, Push, json_lines, until};

pub(crate) fn project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Files that were read before their sink was opened. Each must exist by the end of the test.
#[derive(Default)]
struct ExpectedFiles(Mutex<BTreeSet<PathBuf>>);

impl Drop for ExpectedFiles {
    fn drop(&mut self) {
        for path in self.0.get_mut().iter() {
            assert!(
                path.exists() || std::thread::panicking(),
                "{} was read, and never created",
                path.display()
            );
        }
    }
}

pub(crate) struct Workspace {
    /// Declared before `directory`, so that it is checked before that is removed.
    expected_files: ExpectedFiles,
    directory: TempDir,
    pub(crate) keys: KeyServer,
    pub(crate) program: PathBuf,
    pub(crate) env: Vec<(String, String)>,
}

/// How a command ended.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Workspace {
    /// `config` is laid over a base that has free ports, the local key server and the test identity.
    pub(crate) async fn new(config: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let keys = KeyServer::start().await;
        // Should anything look for cloud credentials, it finds the key server and no metadata server.
        let mock = keys.0.url.trim_start_matches("http://").trim_end_matches('/').to_owned();
        let env = [
            ("GCE_METADATA_HOST", &mock),
            ("GCE_METADATA_IP", &mock),
            ("AWS_METADATA_ENDPOINT", &keys.0.url),
        ];
        let env = env.map(|(name, value)| (name.to_owned(), value.clone())).into();
        let workspace = Self {
            expected_files: ExpectedFiles::default(),
            directory,
            keys,
            program: env!("CARGO_BIN_EXE_pushweir").into(),
            env,
        };
        let base = format!(
            "server.listen = '127.0.0.1:0'\nadmin.listen = '127.0.0.1:0'\n\
             [auth]\nkeys_url = '{}'\naudience = '{AUDIENCE}'\nservice_accounts = ['{ACCOUNT}']\n",
            workspace.keys.0.url
        );
        workspace.write("base.toml", base);
        workspace.write("pushweir.toml", config);
        workspace
    }

    pub(crate) fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Panics if the file is missing, so that a wrong name cannot pass for a sink that stored nothing.
    #[track_caller]
    pub(crate) fn read(&self, name: &str) -> String {
        match fs::read_to_string(self.path(name)) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {name} in the workspace: {error}"),
        }
    }

    /// The records of the file sink with this name. A file that does not exist yet has none, and the test fails if
    /// it never does.
    #[track_caller]
    pub(crate) fn records(&self, sink: &str) -> Vec<Value> {
        let name = format!("{sink}.ndjson");
        if !self.path(&name).exists() {
            self.expected_files.0.lock().insert(self.path(&name));
            return Vec::new();
        }
        json_lines(&self.read(&name))
    }

    /// `CONFIG` among the arguments stands for both configuration files.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        // With the signal ignored, a file size limit acts as a full disk does.
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "trap '' XFSZ; exec \"$0\" \"$@\""]).arg(&self.program);
        command.args(shlex::split(&arguments.replace("CONFIG", "-c base.toml -c pushweir.toml")).unwrap());
        command
            .current_dir(self.directory.path())
            .env_clear()
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    pub(crate) async fn run(&self, arguments: &str) -> Run {
        self.run_with_input(arguments, "").await
    }

    pub(crate) async fn run_with_input(&self, arguments: &str, input: &str) -> Run {
        let mut command = self.command(arguments);
        let input = input.to_owned();
        let run = move || {
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            // A command that has already ended says so in its status.
            let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
            child.wait_with_output().unwrap()
        };
        let output = tokio::task::spawn_blocking(run).await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status.code(), stdout, stderr }
    }

    pub(crate) async fn serve(self) -> Receiver {
        let command = self.command("serve CONFIG");
        self.start(command).await
    }

    pub(crate) async fn start(self, command: Command) -> Receiver {
        let log = Arc::default();
        let mut receiver =
            Receiver { child: spawn(command, &log), log, address: String::new(), workspace: self };
        receiver.wait_until_listening(0).await;
        receiver
    }
}

fn spawn(mut command: Command, log: &Arc<Mutex<String>>) -> Child {
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let log = Arc::clone(log);
    std::thread::spawn(move || lines.map_while(Result::ok).for_each(|line| log.lock().extend([&line, "\n"])));
    child
}

/// One `pushweir serve`.
pub(crate) struct Receiver {
    workspace: Workspace,
    pub(crate) child: Child,
    pub(crate) address: String,
    log: Arc<Mutex<String>>,
}

impl std::ops::Deref for Receiver {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Receiver {
    pub(crate) async fn start(config: &str) -> Self {
        Workspace::new(config).await.serve().await
    }

    async fn wait_until_listening(&mut self, log_start: usize) {
        until("the receiver listens", async || {
            let log = self.log.lock()[log_start..].to_owned();
            let address = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"'));
            assert!(self.child.try_wait().unwrap().is_none(), "it exited: {log}");
            address.map(|(address, _)| self.address = address.replace("0.0.0.0", "127.0.0.1")).is_some()
        })
        .await;
    }

    /// Starts it again on the same port, once it has exited.
    pub(crate) async fn restart(&mut self) {
        let log_start = self.log.lock().len();
        self.child =
            spawn(self.workspace.command(&format!("serve CONFIG --listen {}", self.address)), &self.log);
        self.wait_until_listening(log_start).await;
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}/push", self.address)
    }

    pub(crate) async fn push(&self, push: &Push) -> u16 {
        push.send(&self.address).await.0
    }

    /// Pushes a message, and gives the record that the sink `out` has of it.
    pub(crate) async fn stored(&self, push: &Push) -> Value {
        let before = self.records("out").len();
        assert_eq!(push.send(&self.address).await, (204, String::new()));
        let mut new = self.records("out").split_off(before);
        assert_eq!(new.len(), 1);
        new.remove(0)
    }

    pub(crate) fn admin_address(&self) -> String {
        self.log()
            .rsplit_once(r#""admin":"http://"#)
            .unwrap()
            .1
            .split('"')
            .next()
            .unwrap()
            .replace("0.0.0.0", "127.0.0.1")
    }

    pub(crate) async fn admin(&self, request: Push) -> (u16, String) {
        request.send(&self.admin_address()).await
    }

    pub(crate) async fn status(&self) -> Value {
        serde_json::from_str(&self.admin(Push::get("/api/status")).await.1).unwrap()
    }

    pub(crate) async fn metrics(&self) -> String {
        self.admin(Push::get("/metrics")).await.1
    }

    pub(crate) async fn health(&self, probe: &str) -> u16 {
        Push::get(&format!("/health/{probe}")).send(&self.address).await.0
    }

    pub(crate) fn log(&self) -> String {
        self.log.lock().clone()
    }

    pub(crate) async fn logs(&self, text: &str) {
        until(&format!("the log says {text:?}"), async || self.log.lock().contains(text)).await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit status, which is `None` after a kill.
    pub(crate) async fn exit(&mut self) -> Option<i32> {
        until("the receiver exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap().code()
    }

    /// Lets no file grow past `bytes`, as on a full disk.
    #[cfg(target_os = "linux")]
    pub(crate) fn limit_files(&self, bytes: Option<u64>) {
        use rustix::process::{Resource, Rlimit, prlimit};
        prlimit(
            Some(Pid::from_child(&self.child)),
            Resource::Fsize,
            Rlimit { current: bytes, maximum: None },
        )
        .unwrap();
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn peak_mib(&self) -> u64 {
        self.kib("VmHWM:") / 1024
    }

    /// A line of the kernel's account of its memory.
    #[cfg(target_os = "linux")]
    pub(crate) fn kib(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the receiver's log:\n{}", self.log());
        }
    }
}
