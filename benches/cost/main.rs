//! What a message costs. Prints the tables of `docs/performance.md`. It needs Linux and two idle cores: the
//! receiver has the first, and the load the second.
//!
//! `benches/run [PART...]` installs its servers and runs it. With no part named, all but `soak` run.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on should stop")]

mod chart;
mod commands;
mod databases;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../../tests/receiver/harness/mod.rs"]
mod harness;
mod inputs;
mod load;
mod paths;
mod peers;
mod resources;
mod sinks;

use rustix::thread::{CpuSet, sched_setaffinity};

use harness::Receiver;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if arguments.first().is_some_and(|first| first == "peer") {
        return peers::serve(&arguments[1]);
    }
    // `paths=TEXT` and `sinks=TEXT` take only the cases with that in their names.
    let wants = |part: &str| {
        let named =
            arguments.iter().find_map(|it| it.strip_prefix(part)).map(|rest| rest.trim_start_matches('='));
        named.or((arguments.is_empty() && part != "soak").then_some(""))
    };
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    forget_the_program();
    pin(1);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    macro_rules! parts {
        ($only:ident; $($name:literal => $run:expr),*) => {$(
            if let Some($only) = wants($name) {
                let _ = $only;
                runtime.block_on($run);
            }
        )*};
    }
    parts!(only;
        "peers" => paths::against_peers(only),
        "paths" => paths::against_the_floor(only),
        "sinks" => sinks::run(only),
        "databases" => databases::run(),
        "commands" => commands::run(),
        "latency" => resources::latency(),
        "start" => resources::start(),
        "flood" => resources::flood(),
        "soak" => resources::soak()
    );
}

/// Takes the receiver's file out of the page cache. The linker leaves it there in large pieces, each of which would
/// count as resident once a byte of it is used.
fn forget_the_program() {
    let program = std::fs::File::open(env!("CARGO_BIN_EXE_pushweir")).unwrap();
    program.sync_all().unwrap();
    rustix::fs::fadvise(&program, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// This thread, and the threads and processes that it starts from now on.
fn pin(core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).unwrap();
}

/// Starts something on the first core.
async fn on_first_core<T>(start: impl Future<Output = T>) -> T {
    pin(0);
    let started = start.await;
    pin(1);
    started
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Of the threads that are alive, to the nanosecond.
fn cpu_seconds(receiver: &Receiver) -> f64 {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", receiver.child.id())).unwrap();
    let times = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("schedstat")).ok());
    times.map(|times| times.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
}
