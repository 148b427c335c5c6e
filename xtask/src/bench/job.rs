//! The jobs that are measured. All speak alike: a line for each step, with its time and the CPU time so far;
//! SIGUSR2 switches the job's baseline on or off; SIGUSR1 ends it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

use super::cores::CoreSet;
use super::process::Process;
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
/// Has the probe hits of any other step, and so little else that they stand out from the noise.
pub const NEARLY_EMPTY: Workload = Workload {
    options: "--host-bound",
    kernels: 8,
};
/// What a job is given after any change, before it is measured.
pub const SETTLING_TIME: Duration = Duration::from_millis(150);

/// For the stand-in's native trainer.
#[derive(Clone, Copy)]
pub struct Workload {
    pub options: &'static str,
    pub kernels: u32,
}

pub struct Job {
    pub process: Process,
    /// Of the processes that make steps.
    pub pids: Vec<u32>,
}

/// Means over a stretch of steps, in milliseconds a step.
#[derive(Clone, Copy)]
pub struct Cost {
    pub wall: f64,
    /// The CPU time of the job's own threads.
    pub threads: f64,
    /// That, and the CPU time of the threads that the agent and libmspti have added.
    pub process: f64,
}

struct Step {
    pid: u32,
    /// The CPU times are totals since the start.
    cost: Cost,
}

/// Where the benchmark's own programs are built.
pub fn programs() -> PathBuf {
    paths::stand_in().join("bench")
}

impl Job {
    pub fn trainer(workload: Workload, cores: CoreSet) -> Result<Self> {
        Self::start(&mut workload.command(), 1, cores)
    }

    /// Its baseline is the MSPTI client that throws the records away.
    pub fn trainer_with_floor(workload: Workload, cores: CoreSet) -> Result<Self> {
        let mut trainer = workload.command();
        trainer.env("LD_PRELOAD", programs().join("libmspti_floor.so"));
        Self::start(with_cann(&mut trainer)?, 1, cores)
    }

    pub fn ranks(workload: Workload, ranks: usize, cores: CoreSet) -> Result<Self> {
        Self::start(workload.command().arg(format!("--ranks={ranks}")), ranks, cores)
    }

    /// Its baseline is torch_npu.profiler.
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

    /// Its baseline is msprobe's Monitor.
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
        let (mut pids, mut lines_read) = (BTreeSet::new(), 0);
        process.wait_until("made a step", || {
            let lines = process.stdout.lines();
            pids.extend(
                lines[lines_read..]
                    .iter()
                    .filter_map(|(_, line)| Some(Step::parse(line)?.pid)),
            );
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

    /// Lets the job settle, and then run as it is.
    pub fn observe(&self, time: Duration) -> Range<Instant> {
        let start = Instant::now() + SETTLING_TIME;
        thread::sleep(SETTLING_TIME + time);
        start..start + time
    }

    pub fn measure(&self, time: Duration) -> Result<Cost> {
        self.cost(self.observe(time))
    }

    pub fn measure_baseline(&self, time: Duration) -> Result<Cost> {
        self.switch_baseline("on")?;
        let cost = self.measure(time);
        self.switch_baseline("off")?;
        cost
    }

    /// Returns the time that the switch took, up to the end of the next step.
    pub fn switch_baseline(&self, state: &str) -> Result<Range<Instant>> {
        let (asked, answer) = (Instant::now(), format!("baseline {state}"));
        self.process.signal(libc::SIGUSR2);
        let find = || self.process.stdout.find(asked, |line| line == answer);
        let (switched, _) = self.process.wait_until(&format!("said {answer:?}"), find)?;
        Ok(asked..self.await_step(switched)?)
    }

    /// Returns a time by which a step has ended after `since`.
    pub fn await_step(&self, since: Instant) -> Result<Instant> {
        let find = || {
            self.process
                .stdout
                .find(since, |line| Step::parse(line).is_some())
        };
        self.process
            .wait_until("made another step", find)
            .map(|_| Instant::now())
    }

    /// Of the steps that lie wholly in `stretch`.
    pub fn cost(&self, stretch: Range<Instant>) -> Result<Cost> {
        let steps = self.steps_ending_in(stretch);
        ensure!(
            steps.len() > 1,
            self.process.complaint("made no whole step while it was measured")
        );
        let (before, last, count) = (
            steps[0].cost,
            steps[steps.len() - 1].cost,
            (steps.len() - 1) as f64,
        );
        Ok(Cost {
            wall: steps[1..].iter().map(|step| step.cost.wall).sum::<f64>() / count,
            threads: (last.threads - before.threads) / count,
            process: (last.process - before.process) / count,
        })
    }

    /// In milliseconds.
    pub fn step_times(&self, stretch: Range<Instant>) -> Vec<f64> {
        self.steps_ending_in(stretch)
            .iter()
            .map(|step| step.cost.wall)
            .collect()
    }

    fn steps_ending_in(&self, stretch: Range<Instant>) -> Vec<Step> {
        let lines = self.process.stdout.lines();
        let steps = lines
            .iter()
            .filter(|(at, _)| stretch.contains(at))
            .filter_map(|(_, line)| Step::parse(line));
        steps.filter(|step| step.pid == self.pid()).collect()
    }

    /// Fails unless the job ends well, which for the trainer means that its own checks held.
    pub fn finish(self) -> Result<()> {
        self.process.signal(libc::SIGUSR1);
        self.process.wait_for_success().map(drop)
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
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<&str> = line.strip_prefix("step ")?.split(' ').collect();
        let field = |name| {
            words.windows(2).find(|pair| pair[0] == name)?[1]
                .parse::<f64>()
                .ok()
        };
        let cost = Cost {
            wall: field("ms")?,
            threads: field("threads-ms")?,
            process: field("process-ms")?,
        };
        Some(Self {
            pid: field("pid")? as u32,
            cost,
        })
    }
}
