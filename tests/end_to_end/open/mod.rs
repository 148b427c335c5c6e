//! `open`: what it serves and to whom, what the UI then shows, and the tracks that it relies on.
//!
//! Each test that starts a server has a network of its own, so port 9001 is free and nothing else can be reached.

mod browser;
mod in_ui;
mod serving;
mod tracks;

use std::path::PathBuf;
use std::process::Command;
use std::{panic, thread};

use harness::{Outcome, Process, RunningTracer, Stream, Tracer, settings};
use serde_json::Value;

/// Four ranks, of which rank 2 is slow. It has no tracks of findings.
fn released_trace() -> PathBuf {
    settings::repository().join("tests/formats/1.pftrace")
}

/// The same trace, written anew by `convert`.
fn converted(selection: &str) -> Outcome {
    let convert = Tracer::new(&format!("convert -o job.pftrace {selection}"));
    convert.arg(released_trace()).run().expect_status(0)
}

/// Runs a test on a thread whose network has only loopback. The processes that it starts share that network.
fn in_own_network(test: impl FnOnce() + Send) {
    let isolated = || {
        // SAFETY: `unshare` touches no memory, and changes only this thread.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        Process::output_of(Command::new("ip").args(["link", "set", "lo", "up"]));
        test();
    };
    thread::scope(|scope| scope.spawn(isolated).join()).unwrap_or_else(|panic| panic::resume_unwind(panic));
}

/// `open`, for a user who sits at this host and has no display.
fn open(arguments: &str) -> Tracer {
    Tracer::new(&format!("open {arguments}"))
        .env("SSH_CONNECTION", "")
        .env("DISPLAY", "")
        .env("WAYLAND_DISPLAY", "")
}

/// A running `open --json`.
struct Served {
    tracer: RunningTracer,
    result: Value,
}

impl Served {
    fn start(tracer: Tracer) -> Self {
        let tracer = tracer.arg("--json").start();
        let parse = |lines: &[String]| serde_json::from_str(&lines.join("\n")).ok();
        let result = tracer.process().wait_for(Stream::Stdout, "its JSON", parse);
        Self { tracer, result }
    }

    fn url(&self) -> &str {
        self.result["url"].as_str().unwrap()
    }

    fn stop(self) {
        self.tracer.signal(libc::SIGINT);
        self.tracer.wait().expect_status(0);
    }
}
