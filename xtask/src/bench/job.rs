//! The jobs that are measured.
//!
//! Each prints a line for every step, with the step's time and the CPU time so far. SIGUSR2 switches the job's baseline
//! on or off, which is the tool that npu-trace is compared with. SIGUSR1 ends the job.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

use super::cores::CoreSet;
use super::process::Process;
use super::statistics::Estimate;
use crate::paths;
use crate::shell::command;

/// 4,300 launches a second, in steps of the length of a real AlexNet run's.
pub const REAL_SHAPED: Workload = Workload {
    options: "--step-ms 156",
    kernels: 670,
};
pub const HOST_BOUND: Workload = Workload {
    options: "--host-bound",
    kernels: 670,
};
/// This step has the probe hits of any other step, and so little else that they stand out from the noise.
pub const NEARLY_EMPTY: Workload = Workload {
    options: "--host-bound",
    kernels: 8,
};
/// The time that a job is given after any change, before it is measured.
pub const SETTLING_TIME: Duration = Duration::from_millis(150);

/// The settings of the stand-in's native trainer.
#[derive(Clone, Copy)]
pub struct Workload {
    pub options: &'static str,
    pub kernels: u32,
}

/// A running job.
pub struct Job {
    pub process: Process,
    /// The processes that make steps.
    pub pids: Vec<u32>,
}

/// The cost of a step in some period, in milliseconds. It is the mean, unless a field says otherwise.
#[derive(Clone, Copy)]
pub struct StepCost {
    pub wall: f64,
    /// This leaves out the steps that the machine has disturbed, but also those that a tracer has.
    pub median_wall: f64,
    /// The CPU time of the job's own threads.
    pub threads_cpu: f64,
    /// The CPU time of all threads, including those that the agent and libmspti have added.
    pub process_cpu: f64,
}

/// What a job prints about one step.
pub struct Step {
    pid: u32,
    /// The CPU times are totals since the start.
    pub cost: StepCost,
}

/// Where the benchmark's own programs are built.
pub fn programs() -> PathBuf {
    paths::stand_in().join("bench")
}

impl Job {
    pub fn trainer(workload: Workload, cores: CoreSet) -> Result<Self> {
        Self::start(&mut workload.command(), 1, cores)
    }

    /// Starts a trainer whose baseline is an MSPTI client that throws the records away.
    pub fn trainer_with_floor(workload: Workload, cores: CoreSet) -> Result<Self> {
        let mut trainer = workload.command();
        trainer.env("LD_PRELOAD", programs().join("libmspti_floor.so"));
        Self::start(with_cann(&mut trainer)?, 1, cores)
    }

    pub fn ranks(workload: Workload, ranks: usize, cores: CoreSet) -> Result<Self> {
        Self::start(workload.command().arg(format!("--ranks={ranks}")), ranks, cores)
    }

    /// Starts real torch, whose baseline is torch_npu.profiler.
    pub fn torch(options: &str, processes: usize, cores: CoreSet) -> Result<Self> {
        let tests = paths::repository().join("tests");
        let mut python = command(paths::tools().join("torch/bin/python"), "-B");
        python
            .arg(tests.join("bench/torch_steps.py"))
            .args(options.split_whitespace());
        python
            .arg(format!("--processes={processes}"))
            .env_clear()
            .env("PYTHONPATH", tests.join("stand-in"));
        python.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        Self::start(with_cann(&mut python)?, processes, cores)
    }

    /// Starts a transformer under Hugging Face's Trainer, whose baseline is torch_npu.profiler.
    pub fn transformer(cores: CoreSet) -> Result<Self> {
        let tests = paths::repository().join("tests");
        let mut python = command(paths::tools().join("stacks/bin/python"), "-B");
        python
            .arg(tests.join("bench/trainer_steps.py"))
            .env_clear()
            .env("PYTHONPATH", tests.join("stacks"))
            .env("HF_HUB_OFFLINE", "1")
            .env("HF_HUB_DISABLE_TELEMETRY", "1");
        python.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        Self::start(with_cann(&mut python)?, 1, cores)
    }

    /// Starts a server that decodes with a graph.
    pub fn server(cores: CoreSet) -> Result<Self> {
        let tests = paths::repository().join("tests");
        let search_path = env::join_paths([tests.join("stacks"), paths::tools().join("setproctitle")])?;
        let mut python = command(paths::tools().join("torch/bin/python"), "-B");
        python
            .arg(tests.join("bench/serving_steps.py"))
            .env_clear()
            .env("PYTHONPATH", search_path);
        python.envs(env::var_os("PATH").map(|path| ("PATH", path)));
        Self::start(with_cann(&mut python)?, 1, cores)
    }

    /// Starts a transformer, whose baseline is msprobe's Monitor.
    pub fn tensors(options: &str, cores: CoreSet) -> Result<Self> {
        let tests = paths::repository().join("tests");
        let mut python = command(paths::tools().join("msprobe/bin/python"), "-B");
        python
            .arg(tests.join("bench/tensor_steps.py"))
            .args(options.split_whitespace());
        python
            .env("PYTHONPATH", tests.join("stand-in"))
            .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0");
        Self::start(python.current_dir(env::current_dir()?), 1, cores)
    }

    /// Returns once each of `processes` has made a step.
    pub fn start(command: &mut Command, processes: usize, cores: CoreSet) -> Result<Self> {
        let process = Process::spawn(command, cores)?;
        let mut pids = BTreeSet::new();
        let mut lines_read = 0;
        process.wait_until("made a step", || {
            let lines = process.stdout.lines();
            let new_steps = lines[lines_read..]
                .iter()
                .filter_map(|line| Step::parse(&line.text));
            pids.extend(new_steps.map(|step| step.pid));
            lines_read = lines.len();
            (pids.len() == processes).then_some(())
        })?;
        Ok(Self {
            process,
            pids: pids.into_iter().collect(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.pids[0]
    }

    /// Lets the job settle, and then run for `time`. Returns that period.
    pub fn observe(&self, time: Duration) -> Range<Instant> {
        let start = Instant::now() + SETTLING_TIME;
        thread::sleep(SETTLING_TIME + time);
        start..start + time
    }

    pub fn measure(&self, time: Duration) -> Result<StepCost> {
        self.cost(self.observe(time))
    }

    pub fn measure_baseline(&self, time: Duration) -> Result<StepCost> {
        self.switch_baseline("on")?;
        let cost = self.measure(time);
        self.switch_baseline("off")?;
        cost
    }

    /// Returns the time that the switch took, up to the end of the next step.
    pub fn switch_baseline(&self, state: &str) -> Result<Range<Instant>> {
        let asked = Instant::now();
        let answer = format!("baseline {state}");
        self.process.signal(libc::SIGUSR2);
        let find = || self.process.stdout.find(asked, |line| line == answer);
        let switched = self.process.wait_until(&format!("said {answer:?}"), find)?;
        Ok(asked..self.await_step(switched.at)?)
    }

    /// Returns a time by which a step has ended after `since`.
    pub fn await_step(&self, since: Instant) -> Result<Instant> {
        let find = || {
            self.process
                .stdout
                .find(since, |line| Step::parse(line).is_some())
        };
        self.process.wait_until("made another step", find)?;
        Ok(Instant::now())
    }

    /// The mean cost of the steps that lie wholly in `period`.
    pub fn cost(&self, period: Range<Instant>) -> Result<StepCost> {
        let steps = self.steps_ending_in(period);
        ensure!(
            steps.len() > 1,
            self.process
                .error_message("made no whole step while it was measured")
        );
        let before = steps[0].cost;
        let last = steps[steps.len() - 1].cost;
        let count = (steps.len() - 1) as f64;
        Ok(StepCost {
            wall: steps[1..].iter().map(|step| step.cost.wall).sum::<f64>() / count,
            median_wall: Estimate::of(steps[1..].iter().map(|step| step.cost.wall)).median,
            threads_cpu: (last.threads_cpu - before.threads_cpu) / count,
            process_cpu: (last.process_cpu - before.process_cpu) / count,
        })
    }

    /// The times of the steps that end in `period`, in milliseconds.
    pub fn step_times(&self, period: Range<Instant>) -> Vec<f64> {
        self.steps_ending_in(period)
            .iter()
            .map(|step| step.cost.wall)
            .collect()
    }

    fn steps_ending_in(&self, period: Range<Instant>) -> Vec<Step> {
        let lines = self.process.stdout.lines();
        let steps = lines
            .iter()
            .filter(|line| period.contains(&line.at))
            .filter_map(|line| Step::parse(&line.text));
        steps.filter(|step| step.pid == self.pid()).collect()
    }

    /// Fails unless the job ends well, which for the trainer means that its own checks held.
    pub fn finish(self) -> Result<()> {
        self.process.signal(libc::SIGUSR1);
        self.process.wait_for_success()?;
        Ok(())
    }
}

impl StepCost {
    pub fn midpoint(self, other: Self) -> Self {
        Self {
            wall: self.wall.midpoint(other.wall),
            median_wall: self.median_wall.midpoint(other.median_wall),
            threads_cpu: self.threads_cpu.midpoint(other.threads_cpu),
            process_cpu: self.process_cpu.midpoint(other.process_cpu),
        }
    }
}

impl Workload {
    fn command(self) -> Command {
        let options = format!("--usage --kernels {} {}", self.kernels, self.options);
        let mut trainer = command(paths::stand_in().join("bin/trainer"), &options);
        trainer.env_clear();
        trainer
    }
}

fn with_cann(command: &mut Command) -> Result<&mut Command> {
    let libraries = ["cann", "driver"].map(|part| paths::stand_in().join("Ascend").join(part).join("lib64"));
    Ok(command.env("LD_LIBRARY_PATH", env::join_paths(libraries)?))
}

impl Step {
    pub fn parse(line: &str) -> Option<Self> {
        let words: Vec<&str> = line.strip_prefix("step ")?.split(' ').collect();
        let field = |name| {
            words.windows(2).find(|pair| pair[0] == name)?[1]
                .parse::<f64>()
                .ok()
        };
        let cost = StepCost {
            wall: field("ms")?,
            median_wall: field("ms")?,
            threads_cpu: field("threads-ms")?,
            process_cpu: field("process-ms")?,
        };
        Some(Self {
            pid: field("pid")? as u32,
            cost,
        })
    }
}
