//! A child process that is watched from outside: when each line came, when it ended, and what it used.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use anyhow::{Context, Result, bail, ensure};

use super::cores::CoreSet;

const PATIENCE: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Process {
    /// Not reaped before it is dropped, so its pid stays its own.
    child: Child,
    name: String,
    pub started: Instant,
    pub stdout: Arc<Stream>,
    pub stderr: Arc<Stream>,
    exit: Arc<OnceLock<Exit>>,
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub at: Instant,
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    /// With that of the children that it waited for.
    pub cpu_time: Duration,
}

#[derive(Default)]
pub struct Stream {
    lines: Mutex<Vec<(Instant, String)>>,
    closed: OnceLock<()>,
}

impl Process {
    /// The process is killed when the calling thread ends.
    pub fn spawn(command: &mut Command, cores: CoreSet) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                cores.confine_this_thread()
            })
        };
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let started = Instant::now();
        let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        let stdout = Stream::follow(child.stdout.take().expect("it is piped"));
        let stderr = Stream::follow(child.stderr.take().expect("it is piped"));
        let (pid, exit) = (child.id(), Arc::new(OnceLock::new()));
        let shared = exit.clone();
        thread::spawn(move || await_exit(pid).map(|exit| shared.set(exit)));
        Ok(Self {
            child,
            name,
            started,
            stdout,
            stderr,
            exit,
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: `kill` touches no memory.
        unsafe { libc::kill(self.pid() as i32, signal) };
    }

    /// Polls until `find` finds something, and fails if the process has ended without that.
    pub fn wait_until<T>(&self, what: &str, mut find: impl FnMut() -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let is_over = self.exit.get().is_some() && self.stdout.is_closed() && self.stderr.is_closed();
            match find() {
                Some(found) => return Ok(found),
                None if is_over || Instant::now() > deadline => {
                    bail!(self.complaint(&format!("never {what}")))
                }
                None => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    pub fn exit(&self) -> Option<Exit> {
        self.exit.get().copied()
    }

    pub fn wait(&self) -> Result<Exit> {
        self.wait_until("ended", || self.exit())
    }

    pub fn wait_for_success(&self) -> Result<Exit> {
        let exit = self.wait()?;
        ensure!(
            exit.status == Some(0),
            self.complaint(&format!("ended with status {:?}", exit.status))
        );
        Ok(exit)
    }

    /// A size in /proc/PID/status, in MB. `None` once the process has ended.
    pub fn memory(&self, field: &str) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        let value = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
        Some(value.trim().strip_suffix(" kB")?.parse::<f64>().ok()? * 1024.0 / 1e6)
    }

    /// So far, of all its threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        // SAFETY: zeros are a valid time, and the kernel writes only to that. The id is the process's CPU clock.
        let (result, time) = unsafe {
            let mut time: libc::timespec = mem::zeroed();
            (
                libc::clock_gettime((!(self.pid() as i32) << 3) | 2, &raw mut time),
                time,
            )
        };
        ensure!(result == 0, self.complaint("has ended"));
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn complaint(&self, what: &str) -> String {
        let lines = self.stderr.lines();
        let last = lines[lines.len().saturating_sub(12)..]
            .iter()
            .map(|(_, line)| format!("\n    {line}"));
        format!("{} {what}{}", self.name, last.collect::<String>())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Leaves the process unreaped. Only the raw system call also gives its usage.
fn await_exit(pid: u32) -> io::Result<Exit> {
    // SAFETY: zeros are valid for both structures, and on success the kernel has filled in a child's status.
    let (code, status, usage) = unsafe {
        let (mut signal, mut usage): (libc::siginfo_t, libc::rusage) = mem::zeroed();
        let options = libc::WEXITED | libc::WNOWAIT;
        if libc::syscall(
            libc::SYS_waitid,
            libc::P_PID,
            pid,
            &raw mut signal,
            options,
            &raw mut usage,
        ) != 0
        {
            return Err(io::Error::last_os_error());
        }
        (signal.si_code, signal.si_status(), usage)
    };
    let times = [usage.ru_utime, usage.ru_stime];
    Ok(Exit {
        at: Instant::now(),
        status: (code == libc::CLD_EXITED).then_some(status),
        cpu_time: times
            .iter()
            .map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000))
            .sum(),
    })
}

impl Stream {
    fn follow(pipe: impl Read + Send + 'static) -> Arc<Self> {
        let stream = Arc::new(Self::default());
        let shared = stream.clone();
        thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let stamped = (Instant::now(), String::from_utf8_lossy(&line).into_owned());
                shared.lines().push(stamped);
            }
            shared.closed.set(())
        });
        stream
    }

    /// Each with the time at which it arrived.
    pub fn lines(&self) -> MutexGuard<'_, Vec<(Instant, String)>> {
        self.lines.lock().expect("no holder of the lock panics")
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }

    /// The newest line since `since` that `is_wanted`.
    pub fn find(&self, since: Instant, is_wanted: impl Fn(&str) -> bool) -> Option<(Instant, String)> {
        self.lines()
            .iter()
            .rev()
            .take_while(|(at, _)| *at >= since)
            .find(|(_, line)| is_wanted(line))
            .cloned()
    }
}
