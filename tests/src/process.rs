//! A child process whose output can be waited for, and which never outlives its test.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::settings::wait_timeout;

/// How much of each stream a failing test shows.
const LINES_SHOWN: usize = 40;

/// One of a process's two output streams.
#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A child process whose output is collected. Dropping it kills the process and its process group.
pub struct Process {
    child: Mutex<Child>,
    pid: u32,
    description: String,
    streams: [Arc<OutputLines>; 2],
}

/// The lines of one stream, which a background thread collects.
#[derive(Default)]
struct OutputLines {
    state: Mutex<OutputState>,
    changed: Condvar,
}

/// What has been read from a stream so far.
#[derive(Default)]
struct OutputState {
    lines: Vec<String>,
    is_closed: bool,
}

/// Calls `poll` until it returns a value, and panics after [`wait_timeout`]. `what` goes into that message.
#[track_caller]
pub fn wait_until<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + wait_timeout();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Process {
    /// The process is killed when the calling thread ends, even if the whole test run is killed.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let description = words
            .map(|word| word.to_string_lossy())
            .collect::<Vec<_>>()
            .join(" ");
        // SAFETY: the closure makes only system calls, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                // A test run that was started in the background, or under nohup, has these ignored.
                for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_DFL);
                }
                match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            })
        };
        let spawned = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot run `{description}`: {error}"));
        let streams = [
            OutputLines::follow(child.stdout.take().unwrap()),
            OutputLines::follow(child.stderr.take().unwrap()),
        ];
        Self {
            pid: child.id(),
            child: Mutex::new(child),
            description,
            streams,
        }
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn output_of(command: &mut Command) -> String {
        let process = Self::spawn(command);
        let status = process.wait();
        assert!(status.success(), "`{}` ended with {status}", process.description);
        process.text(Stream::Stdout)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Does nothing once the process has ended, as its id may then be another's.
    pub fn signal(&self, signal: i32) {
        if self.status().is_none() {
            // SAFETY: `kill` touches no memory.
            unsafe { libc::kill(self.pid as i32, signal) };
        }
    }

    /// The pids of the process's children, the oldest first.
    pub fn children(&self) -> Vec<u32> {
        let list =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid)).unwrap_or_default();
        list.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The pids of all processes under `pid`.
    pub fn descendants_of(pid: u32) -> Vec<u32> {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten();
        let lists: String = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
            .collect();
        let children = lists.split_whitespace().map(|child| child.parse().unwrap());
        children
            .flat_map(|child| [vec![child], Self::descendants_of(child)].concat())
            .collect()
    }

    /// The process that a wrapper such as `nsenter` has started.
    #[track_caller]
    pub fn child(&self) -> u32 {
        wait_until("it has a child", || self.children().first().copied())
    }

    /// Sends a signal to [`Self::child`].
    #[track_caller]
    pub fn signal_child(&self, signal: i32) {
        // SAFETY: `kill` touches no memory.
        unsafe { libc::kill(self.child() as i32, signal) };
    }

    /// The exit status, or `None` while the process runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().expect("it is our child")
    }

    /// Waits for the process to end, and for the rest of its output.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        let status = wait_until(&format!("`{}` ends", self.description), || self.status());
        for stream in &self.streams {
            stream.wait_for(|_| None::<()>);
        }
        status
    }

    /// Waits until `find` finds something in the lines so far.
    #[track_caller]
    pub fn wait_for<T>(&self, stream: Stream, what: &str, find: impl FnMut(&[String]) -> Option<T>) -> T {
        let found = self.streams[stream as usize].wait_for(find);
        found.unwrap_or_else(|| panic!("`{}` never printed {what}", self.description))
    }

    /// What the process has printed on a stream so far.
    pub fn text(&self, stream: Stream) -> String {
        let state = self.streams[stream as usize].state.lock().unwrap();
        state.lines.iter().flat_map(|line| [line, "\n"]).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let status = self.status();
        if status.is_none() {
            // SAFETY: `kill` touches no memory. The process has not been reaped, so a group of this id is its own.
            unsafe { libc::kill(-(self.pid as i32), libc::SIGKILL) };
        }
        self.signal(libc::SIGKILL);
        let _ = self.child.get_mut().unwrap().wait();
        // Shown only if the test fails, which may be after this process is gone.
        let state = status.map_or("still running".into(), |status| status.to_string());
        println!("--- {} ({state})", self.description);
        for text in [Stream::Stdout, Stream::Stderr].map(|stream| self.text(stream)) {
            let lines: Vec<&str> = text.lines().collect();
            for line in &lines[lines.len().saturating_sub(LINES_SHOWN)..] {
                println!("    {line}");
            }
        }
    }
}

impl OutputLines {
    fn follow(pipe: impl Read + Send + 'static) -> Arc<Self> {
        let lines = Arc::new(Self::default());
        let shared = lines.clone();
        thread::spawn(move || {
            for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).into_owned();
                shared.state.lock().unwrap().lines.push(line);
                shared.changed.notify_all();
            }
            shared.state.lock().unwrap().is_closed = true;
            shared.changed.notify_all();
        });
        lines
    }

    /// Returns `None` if the stream closes or the wait times out before `find` finds something.
    fn wait_for<T>(&self, mut find: impl FnMut(&[String]) -> Option<T>) -> Option<T> {
        let mut found = None;
        let is_pending = |state: &mut OutputState| {
            found = find(&state.lines);
            found.is_none() && !state.is_closed
        };
        drop(
            self.changed
                .wait_timeout_while(self.state.lock().unwrap(), wait_timeout(), is_pending),
        );
        found
    }
}
