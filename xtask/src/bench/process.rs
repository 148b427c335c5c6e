//! A child process that is watched from outside: when each line came, when it ended, and what it used.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use anyhow::{Context, Result, bail, ensure};

use super::cores::CoreSet;

const WAIT_TIMEOUT: Duration = Duration::from_secs(400);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// An error message quotes this many of the process's last lines.
const QUOTED_LINES: usize = 12;

/// A running program. Dropping this kills it.
pub struct Process {
    /// The child is not reaped before this is dropped, so its pid stays its own.
    child: Child,
    name: String,
    pub started: Instant,
    pub stdout: Arc<Stream>,
    pub stderr: Arc<Stream>,
    exit: Arc<OnceLock<Exit>>,
}

/// How and when a process ended.
#[derive(Clone, Copy)]
pub struct Exit {
    pub at: Instant,
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    /// This includes the time of the children that the process waited for.
    pub cpu_time: Duration,
}

/// One line of a process's output, and the time at which it arrived.
#[derive(Clone)]
pub struct Line {
    pub at: Instant,
    pub text: String,
}

/// The standard output or error of a process, which a thread reads as it comes.
#[derive(Default)]
pub struct Stream {
    lines: Mutex<Vec<Line>>,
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
        let pid = child.id();
        let exit = Arc::new(OnceLock::new());
        let shared = exit.clone();
        thread::spawn(move || {
            if let Ok(exit) = await_exit(pid) {
                let _ = shared.set(exit);
            }
        });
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
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let is_over = self.exit.get().is_some() && self.stdout.is_closed() && self.stderr.is_closed();
            match find() {
                Some(found) => return Ok(found),
                None if is_over || Instant::now() > deadline => {
                    bail!(self.error_message(&format!("never {what}")))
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
            self.error_message(&format!("ended with status {:?}", exit.status))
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

    /// The megabytes that Linux counts twice in its resident size, because it maps a BPF ring twice in a row.
    pub fn memory_counted_twice(&self) -> f64 {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap_or_default();
        let length_of = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
        };
        let is_ring = |line: &&str| line.ends_with("bpf-map") && line.contains(" r--s ");
        maps.lines().filter(is_ring).filter_map(length_of).sum::<u64>() as f64 / 2e6
    }

    /// The CPU time that all its threads have used so far.
    pub fn cpu_time(&self) -> Result<Duration> {
        // This is how the kernel numbers the CPU clock of a process.
        let clock = (!(self.pid() as i32) << 3) | 2;
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the kernel writes only to `time`.
        let result = unsafe { libc::clock_gettime(clock, &raw mut time) };
        ensure!(result == 0, self.error_message("has ended"));
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// Says that the process did `what`, and quotes the end of its standard error.
    pub fn error_message(&self, what: &str) -> String {
        let mut message = format!("{} {what}", self.name);
        let lines = self.stderr.lines();
        for line in &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
            message += &format!("\n    {}", line.text);
        }
        message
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
    // SAFETY: zeros are valid for the structure.
    let mut signal: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: as above.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    let options = libc::WEXITED | libc::WNOWAIT;
    // SAFETY: the kernel writes only to the two structures.
    let result = unsafe {
        libc::syscall(
            libc::SYS_waitid,
            libc::P_PID,
            pid,
            &raw mut signal,
            options,
            &raw mut usage,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: on success the kernel has filled in a child's status.
    let status = unsafe { signal.si_status() };
    let times = [usage.ru_utime, usage.ru_stime];
    Ok(Exit {
        at: Instant::now(),
        status: (signal.si_code == libc::CLD_EXITED).then_some(status),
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
                let at = Instant::now();
                let text = String::from_utf8_lossy(&line).into_owned();
                shared.lines().push(Line { at, text });
            }
            shared.closed.set(())
        });
        stream
    }

    pub fn lines(&self) -> MutexGuard<'_, Vec<Line>> {
        self.lines.lock().expect("no holder of the lock panics")
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }

    /// The newest line since `since` that `is_wanted`.
    pub fn find(&self, since: Instant, is_wanted: impl Fn(&str) -> bool) -> Option<Line> {
        self.lines()
            .iter()
            .rev()
            .take_while(|line| line.at >= since)
            .find(|line| is_wanted(&line.text))
            .cloned()
    }
}
