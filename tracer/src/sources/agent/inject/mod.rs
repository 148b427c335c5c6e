//! Makes the agent connect to us, in such a way that the job survives if the tracer dies at any instant.
//!
//! One idle thread is borrowed just long enough to start a new one. Its whole state is first written to its own
//! stack as a signal frame, and whatever it is made to call returns into `rt_sigreturn`. So it restores itself,
//! and none of the job's state ever lives only in the tracer. The new thread does the loading.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod bootstrap;
mod borrow;
mod choice;
mod seccomp;
mod tracee;

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use log::info;
use memchr::memmem;
use tracer_analysis::model::{Diagnose, Diagnostic};
use tracer_common::control::{self, socket_name};

use self::bootstrap::Bootstrap;
use self::borrow::{BorrowOutcome, RemoteCall};
use super::channel::{Channel, Listener};
use super::image;
use crate::target::elf::Elf;
use crate::target::{Mapping, Maps, Process};

/// How long a thread to borrow is looked for.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
/// For this long at the start of that search, only idle threads are tried.
const IDLE_ONLY_TIME: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The loader's lock can be held for a long time by a job that is importing.
const LOAD_TIMEOUT: Duration = Duration::from_secs(15);
/// A tracer that was killed may have left a load of the agent unfinished. It is waited for in this many polls.
const RESIDENT_POLLS: u32 = 200;
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How much of a mapping is searched for the code that returns from a signal.
const MAX_SEARCHED_CODE_BYTES: u64 = 16 << 20;

/// Returns a channel from the agent, once its first message has come or the time for that is over.
pub fn connect_agent(process: &Process, maps: &Maps) -> Result<Channel> {
    check_can_load_agent(process, maps)?;
    let [name, secret] = random_words()?;
    let listener = Listener::bind(process, &socket_name(name))
        .context("cannot listen in the job's network namespace")?;

    // Two tracers that both found no agent would load two, and only one of those could subscribe to MSPTI.
    let _lock = lock_out_other_tracers(process);
    let mut library = None;
    let remote_call = match resident_entry(process)? {
        Some(entry) => RemoteCall::Call {
            function: entry,
            args: [name, secret],
        },
        None => {
            let bootstrap = Bootstrap::prepare(maps, name, secret)?;
            library = Some(image::library()?);
            RemoteCall::Load(bootstrap)
        }
    };
    let channel = call_on_borrowed_thread(process, &remote_call, find_sigreturn(process, maps)?, &listener)?;
    channel
        .send(&secret.to_ne_bytes(), library.as_ref().map(AsFd::as_fd))
        .context("the job closed the connection")?;
    channel.wait(LOAD_TIMEOUT);
    Ok(channel)
}

/// Fails if the agent cannot be loaded, for a reason that can be seen without touching the job.
pub fn check_can_load_agent(process: &Process, maps: &Maps) -> Result<()> {
    let status = process.status().context("the job has exited")?;
    ensure!(
        status.state() != 'T',
        Diagnostic::new("the job is stopped")
            .with_advice(format!("Continue it with `kill -CONT {}`.", process.pid()))
    );
    ensure!(
        !status.has_shadow_stack(),
        "the job runs with a shadow stack, on which a borrowed thread would fault"
    );
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    ensure!(
        yama.trim() != "3",
        "kernel.yama.ptrace_scope is 3, which forbids ptrace until the next boot"
    );
    Bootstrap::prepare(maps, 0, 0).map(drop)
}

fn random_words() -> Result<[u64; 2]> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")
        .and_then(|mut source| source.read_exact(&mut bytes))
        .context("cannot read /dev/urandom")?;
    Ok(zerocopy::transmute!(bytes))
}

/// Binds a socket name that only one tracer can hold, and that the kernel frees if that tracer dies.
/// The job could hold the name too, so the wait is bounded.
fn lock_out_other_tracers(process: &Process) -> Option<Listener> {
    let namespace = process.path("ns/pid").metadata().ok()?.ino();
    let name = format!("npu-trace-turn-{namespace}-{}", process.inner_pid());
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    loop {
        match Listener::bind(process, name.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                thread::sleep(POLL_INTERVAL);
            }
            lock => return lock.ok(),
        }
    }
}

/// The address of the function by which this build of the agent accepts a tracer, if that build is loaded.
///
/// Another build is left alone: if it is idle it is harmless, and if not, MSPTI refuses a second subscriber.
fn resident_entry(process: &Process) -> Result<Option<u64>> {
    for _ in 0..RESIDENT_POLLS {
        let maps = Maps::read(process)?;
        let name = image::mapped_name();
        let mut copies = maps.files.iter().filter(|file| file.name() == name).peekable();
        if copies.peek().is_none() {
            break;
        }
        for copy in copies {
            let elf = Elf::read(image::library()?)?;
            let ready = copy
                .export_address(&elf, control::READY_SYMBOL)
                .and_then(|address| process.read_memory(address).ok());
            if ready == Some(1u32.to_ne_bytes()) {
                return Ok(copy.export_address(&elf, control::ACCEPT_SYMBOL));
            }
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(None)
}

/// The address of code in the job that does nothing but call `rt_sigreturn`.
fn find_sigreturn(process: &Process, maps: &Maps) -> Result<u64> {
    let memory = process.memory()?;
    let may_hold_it =
        |mapping: &&Mapping| mapping.is_executable && arch::holds_sigreturn(mapping.file_name());
    for mapping in maps.mappings.iter().filter(may_hold_it) {
        let mut code = vec![0; (mapping.end - mapping.start).min(MAX_SEARCHED_CODE_BYTES) as usize];
        memory.read_exact_at(&mut code, mapping.start)?;
        if let Some(offset) = arch::SIGRETURN_CODE
            .iter()
            .find_map(|pattern| memmem::find(&code, pattern))
        {
            return Ok(mapping.start + offset as u64);
        }
    }
    bail!("the job has no code for returning from a signal where glibc keeps it")
}

/// Tries one thread after another until one has made the call, and returns the connection that results.
fn call_on_borrowed_thread(
    process: &Process,
    remote_call: &RemoteCall,
    sigreturn: u64,
    listener: &Listener,
) -> Result<Channel> {
    let started = Instant::now();
    let mut last_reason = String::from("none is idle");
    for attempt in 0.. {
        ensure!(process.is_alive(), "the job has exited");
        ensure!(
            started.elapsed() < SEARCH_TIMEOUT,
            Diagnostic::new(format!(
                "no thread of the job could be borrowed safely: {last_reason}"
            ))
            .with_advice("If it is starting or frozen, attach again later.")
        );
        let maps = Maps::read(process)?;
        let candidates = choice::candidates(process, started.elapsed() > IDLE_ONLY_TIME);
        let Some(&tid) = candidates.get(attempt % candidates.len().max(1)) else {
            thread::sleep(Duration::from_millis(2));
            continue;
        };
        match borrow::borrow(process, &maps, tid, remote_call, sigreturn)? {
            BorrowOutcome::Done { held, was_idle } => {
                let state = if was_idle { "idle" } else { "running" };
                info!("borrowed {state} thread {tid} for {held:.1?}");
                return listener
                    .accept_from(process, CONNECT_TIMEOUT)
                    .diagnose(no_connection);
            }
            BorrowOutcome::Refused(reason) => bail!(reason),
            BorrowOutcome::Retry(reason) => last_reason = reason,
        }
        // An attempt that was cut short may have got far enough.
        if let Some(channel) = listener.accept_from(process, Duration::from_millis(1)) {
            return Ok(channel);
        }
    }
    bail!(last_reason)
}

fn no_connection() -> Diagnostic {
    Diagnostic::new("the job did not connect back").with_advice(
        "A seccomp filter, a security module, or its limit on threads or descriptors may forbid it.",
    )
}
