//! `cargo xtask bench`: what npu-trace costs, beside the alternatives. docs/performance.md gives the method.
//!
//! A missed target is a result, so the status is 0. A row that could not be measured is an error.

mod answers;
mod cores;
mod job;
mod latency;
mod merge;
mod monitor;
mod options;
mod probes;
mod process;
mod report;
mod statistics;
mod steps;
mod tensors;
mod torch;
mod tracer;
mod volume;

use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::cores::Cores;
use self::report::Report;
use crate::shell::{Run, cargo, command, heading, is_root};
use crate::{build, paths, setup};

#[derive(clap::Args)]
pub struct Args {
    /// Measure only these
    rows: Vec<Row>,

    /// One short round of each: shows that the benchmark works, and little else
    #[arg(long)]
    quick: bool,

    /// Everything has been installed and built, by the user who called sudo
    #[arg(long, hide = true)]
    prepared: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Row {
    /// The job's CPU time while npu-trace waits for the window, and after it has left
    Waiting,
    /// Step time at level 0, on a job with the shape of a real one
    RealShaped,
    /// The same on a job that launches as fast as it can
    HostBound,
    /// Level 1 on real torch, beside torch_npu.profiler
    Torch,
    /// One probed call, beside an empty BPF program and bpftrace
    Probe,
    /// Eight busy ranks, of which nothing may be lost
    Ranks,
    /// Decoding speed, and the tracer's and the agent's memory
    Long,
    /// Bytes a slice
    Size,
    /// From the command's start until it is armed
    Start,
    /// How long a thread of the job is held
    Hold,
    /// From the last record to the prompt
    Finish,
    /// Merging 1,024 ranks
    Merge,
    /// `report` on 64 ranks beside msprof-analyze, and on 1,024
    Report,
    /// `monitor`: the job's step, its own share of a core, and memory over 100,000 steps
    Monitor,
    /// Stacks, shapes, modules, memory and the vendor's profiler, each over level 0
    Options,
    /// Gradient statistics, beside msprobe
    Tensors,
}

/// What every row needs.
struct Bench {
    cores: Cores,
    quick: bool,
    report: Report,
}

impl Bench {
    fn rounds(&self, usual: usize) -> usize {
        if self.quick { 1 } else { usual }
    }

    /// For windows that take several seconds.
    fn window(&self, usual: Duration) -> Duration {
        if self.quick { usual / 4 } else { usual }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let rows = if args.rows.is_empty() {
        Row::value_variants()
    } else {
        &args.rows
    };
    if !args.prepared {
        prepare(rows)?;
    }
    if !is_root() {
        let mut again = command("sudo", "--preserve-env");
        return again
            .arg(env::current_exe()?)
            .args(env::args_os().skip(1))
            .arg("--prepared")
            .run();
    }

    let scratch = env::temp_dir().join(format!("npu-trace-bench-{}", std::process::id()));
    fs::create_dir(&scratch)?;
    env::set_current_dir(&scratch)?;
    let outcome = measure(rows, args.quick);
    fs::remove_dir_all(scratch)?;
    outcome
}

fn prepare(rows: &[Row]) -> Result<()> {
    build::run()?;
    if rows.contains(&Row::Probe) {
        setup::programs(&[("bpftrace", "bpftrace")])?;
    }
    if rows.contains(&Row::Merge) {
        let example = format!(
            "build --release --locked --package tracer-analysis --example {}",
            merge::GENERATOR
        );
        cargo(&example).arg("--target-dir").arg(paths::target()).run()?;
    }
    if rows.contains(&Row::Report) {
        setup::msprof_analyze()?;
    }
    if rows.contains(&Row::Size) {
        setup::browser()?;
    }
    if rows.contains(&Row::Tensors) {
        setup::msprobe()?;
    }
    if rows
        .iter()
        .any(|row| matches!(row, Row::Torch | Row::Start | Row::Options))
    {
        build::stand_in_for_torch(&setup::torch()?)?;
    }
    command("make", "--silent --directory tests/bench")
        .arg(format!("OUT={}", job::programs().display()))
        .run()
}

fn measure(rows: &[Row], quick: bool) -> Result<()> {
    let started = Instant::now();
    let mut bench = Bench {
        cores: Cores::divide()?,
        quick,
        report: Report::default(),
    };
    println!(
        "{} on {}\n",
        paths::tracer().display(),
        describe_machine(bench.cores.count())?
    );
    let mut failures = Vec::new();
    for row in rows {
        let name = row
            .to_possible_value()
            .expect("no row is hidden")
            .get_name()
            .to_owned();
        heading(&format!("Measuring {name}, at {} s", started.elapsed().as_secs()));
        let measure = match row {
            Row::Waiting => steps::waiting,
            Row::RealShaped => steps::real_shaped,
            Row::HostBound => steps::host_bound,
            Row::Torch => torch::level_1,
            Row::Probe => probes::one_call,
            Row::Ranks => volume::eight_ranks,
            Row::Long => volume::long_capture,
            Row::Size => volume::trace_size,
            Row::Start => latency::start,
            Row::Finish => latency::finish,
            Row::Merge => merge::many_ranks,
            Row::Report => answers::beside_the_vendors,
            Row::Hold => latency::hold,
            Row::Monitor => monitor::left_on,
            Row::Options => options::each,
            Row::Tensors => tensors::gradients,
        };
        if let Err(error) = measure(&mut bench) {
            println!("{name}: NOT MEASURED: {error:#}");
            failures.push(name);
        }
    }
    bench.report.conclude(started.elapsed());
    ensure!(failures.is_empty(), "could not measure {}", failures.join(", "));
    Ok(())
}

fn describe_machine(cores: usize) -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let (kernel, load) = (
        fs::read_to_string("/proc/sys/kernel/osrelease")?,
        fs::read_to_string("/proc/loadavg")?,
    );
    Ok(format!(
        "{cores} cores of {}, Linux {}, load {}",
        model.map_or(env::consts::ARCH, |(_, name)| name),
        kernel.trim(),
        load.split(' ').next().unwrap_or_default()
    ))
}
