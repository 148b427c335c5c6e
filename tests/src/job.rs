//! A job on the stand-in: the native trainer, or real torch. It starts with an almost empty environment.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::stand_in::scratch_directory;
use crate::{Host, Process, StandIn, Stream, Time, Truth, settings, wait_until};

/// The program that a job runs.
#[derive(Clone, Copy, PartialEq)]
enum Program {
    Trainer,
    Torch,
    Torchrun {
        ranks: u32,
    },
    /// The job's first argument is the program.
    Other,
}

/// The settings of a job that has not started yet.
#[must_use]
pub struct JobBuilder {
    program: Program,
    arguments: Vec<String>,
    variables: Vec<(OsString, Option<OsString>)>,
    stand_in: Option<StandIn>,
    wrapper: Vec<OsString>,
    is_in_host: bool,
}

/// A running job, with its own working directory. Dropping it kills the job.
pub struct Job {
    process: Process,
    program: Program,
    stand_in: StandIn,
    directory: TempDir,
    is_in_host: bool,
}

impl JobBuilder {
    /// Adds arguments, which may contain white space.
    pub fn args(mut self, extra: &[&str]) -> Self {
        self.arguments
            .extend(extra.iter().map(|argument| argument.to_string()));
        self
    }

    /// Sets an environment variable of the job.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), Some(value.as_ref().into())));
        self
    }

    /// Leaves out a variable that the job would have.
    pub fn without_env(mut self, name: &str) -> Self {
        self.variables.push((name.into(), None));
        self
    }

    /// Sets the variables by which torch_npu finds libmspti and mstx, and mstx its tool.
    pub fn with_cann_environment(mut self) -> Self {
        let cann = self.stand_in.get_or_insert_with(StandIn::shared).cann();
        self.env("ASCEND_OPP_PATH", cann.join("opp"))
            .env("MSTX_INJECTION_PATH", cann.join("lib64/libprofapi.so"))
            .env("ASCEND_HOME_PATH", cann)
    }

    /// Sets the variables that keep a third party's stack on its own host, and with no telemetry.
    pub fn offline(self, uses_npu: bool) -> Self {
        let variables = [
            ("TORCH_DEVICE_BACKEND_AUTOLOAD", if uses_npu { "1" } else { "0" }),
            ("DS_ACCELERATOR", "cpu"),
            ("GLOO_SOCKET_IFNAME", "lo"),
            ("OMP_NUM_THREADS", "1"),
            ("HF_HUB_OFFLINE", "1"),
            ("HF_HUB_DISABLE_TELEMETRY", "1"),
            ("DO_NOT_TRACK", "1"),
            ("HOME", "/run/home"),
            ("TMPDIR", "/var/tmp"),
        ];
        let mut job = self;
        for (name, value) in variables {
            job = job.env(name, value);
        }
        job
    }

    /// Keeps Ray on its own host, and with no telemetry.
    pub fn on_local_ray(self) -> Self {
        self.env("RAY_USAGE_STATS_ENABLED", "0")
            // By default, actors get almost no CPU time on a loaded machine.
            .env("RAY_worker_niceness", "0")
            // On any system, this makes Ray use the loopback address, and not look for a route to the internet.
            .env("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    }

    /// Runs the job on this stand-in instead of the shared one.
    pub fn on(self, stand_in: &StandIn) -> Self {
        Self {
            stand_in: Some(stand_in.clone()),
            ..self
        }
    }

    /// Runs the job through a command such as `unshare`, which gets the job's words after its own.
    pub fn under(self, wrapper: &[impl AsRef<OsStr>]) -> Self {
        Self {
            wrapper: wrapper.iter().map(|word| word.as_ref().into()).collect(),
            ..self
        }
    }

    /// Runs the job on a simulated host.
    pub fn inside(self, host: &Host) -> Self {
        Self {
            is_in_host: true,
            ..self.under(&host.command_prefix())
        }
    }

    /// Sets the variables that a launcher would. `run` is an id that tells this job from others.
    pub fn as_rank(self, rank: usize, size: usize, run: &str) -> Self {
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", size),
            ("MASTER_PORT", 29500),
        ];
        let mut job = self;
        for (name, number) in numbers {
            job = job.env(name, number.to_string());
        }
        job.env("MASTER_ADDR", "127.0.0.1")
            .env("TORCHELASTIC_RUN_ID", run)
    }

    /// Returns once the job has finished a step.
    #[track_caller]
    pub fn start(self) -> Job {
        let job = self.spawn();
        job.wait_until_steps(1);
        job
    }

    /// Starts the job, and does not wait for its first step.
    #[track_caller]
    pub fn spawn(self) -> Job {
        let stand_in = self.stand_in.unwrap_or_else(StandIn::shared);
        let directory = scratch_directory();
        let mut words = self.wrapper;
        match self.program {
            Program::Trainer => words.push(stand_in.trainer().into()),
            Program::Torch | Program::Torchrun { .. } => words.push(settings::python().into()),
            Program::Other => {}
        }
        if let Program::Torchrun { ranks } = self.program {
            let launcher =
                format!("-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}");
            words.extend(launcher.split(' ').map(Into::into));
        }
        if matches!(self.program, Program::Torch | Program::Torchrun { .. }) {
            words.push(settings::repository().join("tests/stand-in/torch_job.py").into());
        }
        words.extend(self.arguments.into_iter().map(Into::into));
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(&directory).env_clear();
        // So that whatever the job has forked is killed with it.
        command.process_group(0);
        command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("STAND_IN_TRUTH", truth_path(&directory));
        if self.program != Program::Trainer {
            command.env("PYTHONDONTWRITEBYTECODE", "1");
            // OpenMP registers a process in /dev/shm by its pid. Hosts share that folder, and have the same pids.
            command.env("KMP_DUPLICATE_LIB_OK", "TRUE");
            let libraries = [
                stand_in.cann().join("lib64"),
                stand_in.root().join("Ascend/driver/lib64"),
            ];
            command.env("LD_LIBRARY_PATH", env::join_paths(libraries).unwrap());
        }
        for (name, value) in self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        Job {
            process: Process::spawn(&mut command),
            program: self.program,
            stand_in,
            directory,
            is_in_host: self.is_in_host,
        }
    }
}

impl Job {
    /// The native trainer. `arguments` are split at white space.
    pub fn trainer(arguments: &str) -> JobBuilder {
        Self::builder(Program::Trainer, arguments)
    }

    /// One process of real torch and torch_npu.
    pub fn torch(arguments: &str) -> JobBuilder {
        Self::builder(Program::Torch, arguments)
    }

    /// Several ranks of real torch under torchrun, which listens on a fixed port, so the job must run inside a
    /// host.
    pub fn torchrun(ranks: u32, arguments: &str) -> JobBuilder {
        Self::builder(Program::Torchrun { ranks }, arguments)
    }

    /// A script of the stand-in's, run by one of the tools' interpreters.
    pub fn script(interpreter: &str, script: &str, arguments: &str) -> JobBuilder {
        let mut job = Self::builder(Program::Other, arguments);
        let words = [
            settings::tool(interpreter),
            settings::repository().join("tests/stand-in").join(script),
        ];
        job.arguments
            .splice(..0, words.map(|word| word.to_string_lossy().into()));
        job
    }

    /// A job of tests/stacks on real torch_npu that sets the titles of its processes.
    pub fn titled(script: &str, arguments: &str) -> JobBuilder {
        Self::script("torch/bin/python", &format!("../stacks/{script}"), arguments)
            .offline(true)
            .env("PYTHONPATH", settings::tool("setproctitle"))
    }

    /// Any program.
    pub fn program(path: PathBuf, arguments: &str) -> JobBuilder {
        let mut job = Self::builder(Program::Other, arguments);
        job.arguments.insert(0, path.to_string_lossy().into());
        job
    }

    /// The transformer on the CPU. Several ranks listen on a fixed port, so they must run inside a host.
    pub fn tensors(ranks: u32, arguments: &str) -> JobBuilder {
        let mut job = Self::script("torch/bin/python", "tensor_job.py", arguments);
        let launcher = format!("-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}");
        if ranks > 1 {
            job.arguments.splice(1..1, launcher.split(' ').map(Into::into));
        }
        job.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    }

    /// One process of real torch_npu that leaks memory on request.
    pub fn memory(arguments: &str) -> JobBuilder {
        Self::script("torch/bin/python", "memory_job.py", arguments)
    }

    /// Collectives on real torch_npu, under torchrun. It listens on a fixed port, so it must run inside a host.
    pub fn collectives(ranks: u32, arguments: &str) -> JobBuilder {
        let mut job = Self::script("torch/bin/python", "collective_job.py", arguments);
        let launcher = format!("-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node {ranks}");
        job.arguments.splice(1..1, launcher.split(' ').map(Into::into));
        job
    }

    /// A job of tests/stacks, with its arguments, on the CPU. It must run inside a host. `launcher` is for torchrun.
    pub fn stack(launcher: &str, command: &str) -> JobBuilder {
        Self::stack_in("stacks", launcher, command)
    }

    /// The driver of a job of tests/stacks that starts its own Ray cluster. It must run inside a host.
    /// `environment` is the tool `ray` or `verl`.
    pub fn ray_driver(environment: &str, command: &str) -> JobBuilder {
        Self::stack_in(environment, "", command).on_local_ray()
    }

    fn stack_in(environment: &str, launcher: &str, command: &str) -> JobBuilder {
        let (script, arguments) = command.split_once(' ').unwrap_or((command, ""));
        let interpreter = format!("{environment}/bin/python");
        let mut job = Self::script(&interpreter, &format!("../stacks/{script}"), arguments);
        let torchrun = format!("-m torch.distributed.run --master-addr 127.0.0.1 {launcher}");
        if !launcher.is_empty() {
            job.arguments.splice(1..1, torchrun.split(' ').map(Into::into));
        }
        job.offline(arguments.contains("--npu"))
    }

    fn builder(program: Program, arguments: &str) -> JobBuilder {
        let arguments = arguments.split_whitespace().map(Into::into).collect();
        JobBuilder {
            program,
            arguments,
            variables: Vec::new(),
            stand_in: None,
            wrapper: Vec::new(),
            is_in_host: false,
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// The process of one rank, under `--ranks`.
    pub fn pid_of_rank(&self, rank: u32) -> u32 {
        wait_until("the rank has opened its device", || {
            self.truth()
                .device_openings
                .iter()
                .find(|opening| opening.rank == rank)
                .map(|opening| opening.pid)
        })
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn stand_in(&self) -> &StandIn {
        &self.stand_in
    }

    /// The lines that the job has printed so far, one for each step of each rank.
    pub fn step_lines(&self) -> Vec<String> {
        self.process
            .text(Stream::Stdout)
            .lines()
            .filter(|line| is_step_line(line))
            .map(Into::into)
            .collect()
    }

    /// Waits for this many further step lines. Only for a job that goes on: one that has stopped may have printed them.
    #[track_caller]
    pub fn wait_for_steps(&self, count: usize) {
        self.wait_until_steps(self.step_lines().len() + count);
    }

    /// Waits until it has printed this many step lines since its start.
    #[track_caller]
    pub fn wait_until_steps(&self, count: usize) {
        self.process
            .wait_for(Stream::Stdout, &format!("step line {count}"), |lines| {
                lines
                    .iter()
                    .filter(|line| is_step_line(line))
                    .nth(count - 1)
                    .map(drop)
            });
    }

    /// Whether a file whose path contains `name` is mapped into the job.
    pub fn has_mapped(&self, name: &str) -> bool {
        fs::read_to_string(format!("/proc/{}/maps", self.pid()))
            .expect("the job is running")
            .contains(name)
    }

    /// Whether npu-trace's agent is loaded into the job.
    pub fn has_agent(&self) -> bool {
        self.has_mapped("memfd:npu-trace")
    }

    /// The truth log as it is now.
    pub fn truth(&self) -> Truth {
        let mut truth = Truth::read(&truth_path(&self.directory));
        if self.program == Program::Torch {
            let end = |line: &String| {
                line.rsplit(' ')
                    .next()
                    .and_then(|time| time.parse().ok())
                    .unwrap()
            };
            truth.add_torch_steps(&self.step_lines().iter().map(end).collect::<Vec<Time>>());
        }
        truth
    }

    /// Asserts that the job still makes steps and is not left profiling, and then [stops](Self::stop) it.
    #[track_caller]
    pub fn finish(self) -> Truth {
        self.assert_unharmed();
        self.stop()
    }

    /// Like [`Self::finish`], for the ranks of one job that were started separately. Returns their logs as one.
    #[track_caller]
    pub fn finish_all(ranks: Vec<Self>) -> Truth {
        for rank in &ranks {
            rank.assert_unharmed();
        }
        ranks[0].ask_to_stop();
        assert!(
            ranks.iter().all(|rank| rank.process.wait().success()),
            "a rank failed"
        );
        let logs: Vec<PathBuf> = ranks.iter().map(|rank| truth_path(&rank.directory)).collect();
        Truth::read_all(&logs)
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        // The log is written before a step's line, so after two it holds all that happened before this call.
        self.wait_for_steps(2);
        wait_until("profiling is off in the job", || {
            (!self.truth().is_profiling()).then_some(())
        });
    }

    fn ask_to_stop(&self) {
        if self.is_in_host {
            self.process.signal_child(libc::SIGUSR1)
        } else {
            self.process.signal(libc::SIGUSR1)
        }
    }

    /// Asks the job to end after its current step, and asserts that it ends well.
    #[track_caller]
    pub fn stop(self) -> Truth {
        self.ask_to_stop();
        self.wait()
    }

    /// Asserts that the job ends by itself, and well.
    #[track_caller]
    pub fn wait(self) -> Truth {
        let status = self.process.wait();
        assert!(status.success(), "the job ended with {status}");
        self.truth()
    }
}

fn is_step_line(line: &str) -> bool {
    line.strip_prefix("step ")
        .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

fn truth_path(directory: &TempDir) -> PathBuf {
    directory.path().join("truth.jsonl")
}
