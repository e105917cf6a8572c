//! Runs the emulator recipe of `docs/local-testing.md` from the page's own code blocks, and kills the receiver midway.
//!
//! Only the two port numbers and the message count are replaced.

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::Instant;

use crate::harness::*;

const DOCUMENTED_COUNT: usize = 100_000;
/// The longest time with no new row. A push that the kill interrupts comes back after the retry policy's delay.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(120);

#[expect(clippy::disallowed_methods, reason = "a test's own settings")]
fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// A shell and its descendants, which get SIGKILL when this is dropped. `gcloud` moves itself to a new
/// process group, so a signal to the shell's group would miss it.
struct ProcessTree(Child);

impl Drop for ProcessTree {
    fn drop(&mut self) {
        // The ID of a process that has been waited for may belong to another one by now.
        if self.0.try_wait().is_ok_and(|status| status.is_none()) {
            kill_process_tree(Pid::from_child(&self.0));
            let _ = self.0.wait();
        }
    }
}

fn kill_process_tree(root: Pid) {
    let children =
        Command::new("pgrep").args(["-P", &root.as_raw_pid().to_string()]).output().unwrap().stdout;
    let _ = kill_process(root, Signal::KILL);
    for child in String::from_utf8_lossy(&children).lines() {
        kill_process_tree(Pid::from_raw(child.parse().unwrap()).unwrap());
    }
}

struct Recipe {
    section: String,
    workspace: Workspace,
    emulator_port: u16,
    receiver_port: u16,
}

impl Recipe {
    async fn prepare(message_count: usize) -> Self {
        let page = std::fs::read_to_string(project_path("docs/local-testing.md")).unwrap();
        let section = page.split_once("## With Google's emulator").unwrap().1;
        assert!(section.contains(&format!("range({DOCUMENTED_COUNT})")));
        let [emulator_port, receiver_port] = free_ports();
        let section = section
            .replace(":8085", &format!(":{emulator_port}"))
            .replace(":8080", &format!(":{receiver_port}"))
            .replace(&format!("range({DOCUMENTED_COUNT})"), &format!("range({message_count})"));
        let recipe = Self { section, workspace: Workspace::new("").await, emulator_port, receiver_port };
        let workspace = &recipe.workspace;
        workspace.write("pushweir.toml", recipe.find_block("toml", "[[routes]]"));
        workspace.write("publish.py", recipe.find_block("python", "PublisherClient"));
        let binary = read_variable("PUSHWEIR_BINARY").map_or(workspace.program.clone(), PathBuf::from);
        let binary = binary.canonicalize().expect("PUSHWEIR_BINARY must name a file");
        std::os::unix::fs::symlink(binary, workspace.path("pushweir")).unwrap();
        recipe
    }

    fn find_block(&self, language: &str, keyword: &str) -> &str {
        let mut blocks = self.section.split("```").skip(1).step_by(2);
        let block = blocks.find(|block| block.starts_with(language) && block.contains(keyword));
        &block.unwrap_or_else(|| panic!("the page has no {language} block with {keyword:?}"))
            [language.len()..]
    }

    /// The shell block that contains `keyword`. A request to any other host would go to the local key server.
    fn build_command(&self, keyword: &str) -> Command {
        let directory = self.workspace.path("");
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", self.find_block("sh", keyword)]).current_dir(&directory).stdin(Stdio::null());
        command.env_clear().envs(self.workspace.env.iter().cloned()).env("HOME", &directory);
        command.env("PATH", format!("{}:{}", directory.display(), read_variable("PATH").unwrap()));
        command.envs(["http_proxy", "https_proxy"].map(|name| (name, &self.workspace.keys.0.url))).envs([
            ("no_proxy", "127.0.0.1"),
            ("CLOUDSDK_CORE_CHECK_GCE_METADATA", "false"),
            ("CLOUDSDK_CORE_DISABLE_USAGE_REPORTING", "true"),
            ("CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK", "true"),
        ]);
        command
    }

    fn run_block(&self, keyword: &str) -> String {
        let output = self.build_command(keyword).output().unwrap();
        assert!(output.status.success(), "{keyword}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Returns once the block has printed `ready_text`.
    async fn spawn_block(&self, keyword: &str, ready_text: &str) -> ProcessTree {
        let log_name = format!("{keyword}.log");
        let log = std::fs::File::create(self.workspace.path(&log_name)).unwrap();
        let mut command = self.build_command(keyword);
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let mut shell = ProcessTree(command.spawn().unwrap());
        until(&format!("{keyword} prints {ready_text:?}"), async || {
            let has_exited = shell.0.try_wait().unwrap().is_some();
            let log = self.workspace.read(&log_name);
            assert!(!has_exited || log.contains(ready_text), "{keyword} exited: {log}");
            log.contains(ready_text)
        })
        .await;
        shell
    }

    async fn start_receiver(&self) -> ProcessTree {
        self.spawn_block("pushweir serve", "finished with the subscriptions").await
    }

    fn count_rows(&self) -> usize {
        let database = rusqlite::Connection::open(self.workspace.path("orders.db")).unwrap();
        database.query_row("SELECT count(*) FROM messages", [], |row| row.get::<_, u32>(0)).unwrap_or(0)
            as usize
    }

    async fn wait_for_rows(&self, min_row_count: usize) {
        let mut row_count = 0;
        let mut progress_time = Instant::now();
        while row_count < min_row_count {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let new_count = self.count_rows();
            if new_count > row_count {
                row_count = new_count;
                progress_time = Instant::now();
            }
            assert!(
                progress_time.elapsed() < PROGRESS_TIMEOUT,
                "stalled at {row_count} of {min_row_count} rows:\n{}{}",
                self.workspace.read("publish.py.log"),
                self.workspace.read("pushweir serve.log")
            );
        }
    }
}

async fn run_recipe(message_count: usize) {
    let recipe = Recipe::prepare(message_count).await;
    let emulator_ready = format!("listening on {}", recipe.emulator_port);
    let emulator = recipe.spawn_block("gcloud", &emulator_ready).await;
    let receiver = recipe.start_receiver().await;
    let start_time = Instant::now();
    let mut publisher = recipe.spawn_block("publish.py", "").await;

    recipe.wait_for_rows(message_count / 2).await;
    drop(receiver);
    until("the receiver is gone", async || TcpStream::connect(("127.0.0.1", recipe.receiver_port)).is_err())
        .await;
    let rows_at_kill = recipe.count_rows();
    assert!(rows_at_kill < message_count, "the kill came after the last message");
    let _receiver = recipe.start_receiver().await;

    recipe.wait_for_rows(message_count).await;
    assert!(publisher.0.wait().unwrap().success(), "{}", recipe.workspace.read("publish.py.log"));
    assert_eq!(recipe.run_block("sqlite3"), format!("{message_count}|{message_count}\n"));
    println!(
        "{message_count} messages were each stored once in {:.0?}, with a SIGKILL at {rows_at_kill} rows",
        start_time.elapsed()
    );

    recipe.run_block("curl");
    recipe.wait_for_rows(message_count + 1).await;

    drop(emulator);
    until("the emulator is gone", async || TcpStream::connect(("127.0.0.1", recipe.emulator_port)).is_err())
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs gcloud and the Pub/Sub emulator: run tests/servers/run"]
async fn with_servers_2000_messages_are_each_stored_once_across_a_kill() {
    run_recipe(2000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: see docs/testing.md"]
async fn the_full_recipe_stores_each_message_once_across_a_kill() {
    let message_count = read_variable("PUSHWEIR_MESSAGE_COUNT").map(|count| count.parse().unwrap());
    run_recipe(message_count.unwrap_or(DOCUMENTED_COUNT)).await;
}
