//! Runs `npu-trace` in an empty directory of its own, and gives what it printed and wrote.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use serde_json::Value;
use tempfile::TempDir;

use crate::stand_in::scratch_directory;
use crate::{Job, Process, Stream, Trace, settings};

/// An npu-trace command that has not started yet.
#[must_use]
pub struct Tracer {
    /// A wrapper's words, the program, and its arguments.
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    directory: TempDir,
}

/// A running npu-trace command. Dropping it kills the process and removes its directory.
pub struct RunningTracer {
    process: Process,
    directory: TempDir,
}

/// What a finished npu-trace command printed and wrote. Dropping it removes the files.
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    directory: TempDir,
}

impl Tracer {
    /// Any command of npu-trace. `arguments` are split at white space.
    pub fn new(arguments: &str) -> Self {
        let words = [settings::tracer().into()]
            .into_iter()
            .chain(arguments.split_whitespace().map(Into::into));
        Self {
            words: words.collect(),
            variables: Vec::new(),
            directory: scratch_directory(),
        }
    }

    /// `npu-trace attach` on a job.
    pub fn attach(job: &Job, arguments: &str) -> Self {
        Self::attach_to(job.pid(), arguments)
    }

    /// `npu-trace attach` on a process.
    pub fn attach_to(pid: u32, arguments: &str) -> Self {
        Self::on(pid, "attach", arguments)
    }

    /// A command that puts probes on a process.
    pub fn on(pid: u32, command: &str, arguments: &str) -> Self {
        // Under emulation a probe costs so much that the default budget would drop it.
        let needs_budget = settings::time_scale() > 1 && !arguments.contains("--overhead-budget");
        let budget = if needs_budget {
            "--overhead-budget 100%"
        } else {
            ""
        };
        Self::new(&format!("{command} --pid {pid} {budget} {arguments}"))
    }

    /// Runs a copy of the binary. This comes before any wrapper.
    pub fn with_binary(mut self, program: PathBuf) -> Self {
        self.words[0] = program.into();
        self
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.words.push(argument.as_ref().into());
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Runs the tracer through a command such as `unshare`, which gets the tracer's words after its own.
    pub fn under(mut self, wrapper: &[impl AsRef<OsStr>]) -> Self {
        self.words
            .splice(..0, wrapper.iter().map(|word| word.as_ref().into()));
        self
    }

    /// Puts a file into the tracer's directory.
    pub fn with_file(self, name: &str, content: &str) -> Self {
        fs::write(self.directory.path().join(name), content).unwrap();
        self
    }

    /// Starts the command, and does not wait for it.
    #[track_caller]
    pub fn start(self) -> RunningTracer {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).current_dir(&self.directory);
        command
            .env_remove("SUDO_UID")
            .env_remove("SUDO_GID")
            .envs(self.variables);
        RunningTracer {
            process: Process::spawn(&mut command),
            directory: self.directory,
        }
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn run(self) -> Outcome {
        self.start().wait()
    }
}

impl RunningTracer {
    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Waits for a line of progress, or a warning, that contains `text`.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let find = |lines: &[String]| lines.iter().any(|line| line.contains(text)).then_some(());
        self.process.wait_for(Stream::Stderr, &format!("{text:?}"), find);
    }

    pub fn signal(&self, signal: i32) {
        self.process.signal(signal);
    }

    #[track_caller]
    pub fn wait(self) -> Outcome {
        let status = self.process.wait();
        let stdout = self.process.text(Stream::Stdout);
        let stderr = self.process.text(Stream::Stderr);
        Outcome {
            status,
            stdout,
            stderr,
            directory: self.directory,
        }
    }
}

impl Outcome {
    /// Asserts the exit status.
    #[track_caller]
    pub fn expect_status(self, code: i32) -> Self {
        assert_eq!(
            self.status.code(),
            Some(code),
            "npu-trace ended with {}:\n{}",
            self.status,
            self.stderr
        );
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn expect_message(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "npu-trace did not say {text:?}:\n{}",
            self.stderr
        );
        self
    }

    /// What `--json` printed.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect("standard output is JSON and nothing else")
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The traces in the tracer's directory, finished or not.
    pub fn files(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(&self.directory)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        paths
            .filter(|path| path.file_name().unwrap().to_string_lossy().contains(".pftrace"))
            .collect()
    }

    /// The one trace, which must have been finished.
    #[track_caller]
    pub fn file(&self) -> PathBuf {
        match &self.files()[..] {
            [file] if file.extension().unwrap() == "pftrace" => file.clone(),
            files => panic!("expected one finished trace, found {files:?}"),
        }
    }

    /// Loads the one trace, and asserts that it agrees with the exit status on whether anything is missing.
    #[track_caller]
    pub fn trace(&self) -> Trace {
        let trace = Trace::load(&self.file());
        assert_eq!(
            trace.is_complete(),
            self.status.success(),
            "{}: {:?}",
            self.status,
            trace.notice_kinds()
        );
        trace
    }
}
