//! `cargo xtask bench`: what npu-trace costs, beside the alternatives. docs/performance.md gives the method.
//!
//! A missed target is a result, so the status is 0. A benchmark that could not be measured is an error.
//! The binary that is measured is the one that users get, with link-time optimisation.

mod analysis;
mod context;
mod cores;
mod diagnose;
mod instructions;
mod job;
mod large_timeline;
mod latency;
mod merge;
mod monitor;
mod options;
mod postmortem;
mod probes;
mod process;
mod results;
mod serving;
mod statistics;
mod steps;
mod tensors;
mod torch;
mod tracer;
mod volume;

use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::context::Bench;
use self::cores::Cores;
use self::results::Results;
use crate::setup::python;
use crate::shell::{Run, cargo, command, heading, is_root};
use crate::{build, paths, setup};

/// The options of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Args {
    /// Measure only these
    benchmarks: Vec<Benchmark>,

    /// One short round of each: shows that the benchmark works, and little else
    #[arg(long)]
    quick: bool,

    /// Everything has been installed and built, by the user who called sudo
    #[arg(long, hide = true)]
    prepared: bool,
}

/// One benchmark, which prints one or more sections of the results.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// The job's CPU time while npu-trace waits for the window, and after it has left
    Waiting,
    /// Step time at level 0, on a job with the shape of a real one
    RealShaped,
    /// The same on a job that launches as fast as it can
    HostBound,
    /// Level 1 and shapes on real torch, beside torch_npu.profiler
    Torch,
    /// Levels 0 and 1 on a transformer under Hugging Face's Trainer
    Trainer,
    /// The instructions that a launch costs on aarch64 with Linux 5.10, counted by QEMU
    Aarch64,
    /// One probed call, beside an empty BPF program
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
    /// `report` and `convert` on a timeline of 10 GB
    LargeTimeline,
    /// `postmortem` on long logs, on one endless line, and on 10,000 ranks
    Postmortem,
    /// `diagnose` on 128 and on 1,280 hosts that replay a recording
    Diagnose,
    /// `monitor`: the job's step, its own share of a core, and memory over 100,000 steps
    Monitor,
    /// A server: its decode step under `monitor`, and the longest delay by attaching
    Serving,
    /// Stacks, shapes, modules, memory and the vendor's profiler, each over level 0
    Options,
    /// Gradient statistics, beside msprobe
    Tensors,
}

impl Benchmark {
    fn name(self) -> String {
        let value = self.to_possible_value().expect("no benchmark is hidden");
        value.get_name().to_owned()
    }

    fn measure(self, bench: &mut Bench) -> Result<()> {
        match self {
            Self::Waiting => steps::waiting(bench),
            Self::RealShaped => steps::real_shaped(bench),
            Self::HostBound => steps::host_bound(bench),
            Self::Torch => torch::small_model(bench),
            Self::Trainer => torch::trainer(bench),
            Self::Aarch64 => instructions::for_each_launch(bench),
            Self::Probe => probes::one_call(bench),
            Self::Ranks => volume::eight_ranks(bench),
            Self::Long => volume::long_capture(bench),
            Self::Size => volume::trace_size(bench),
            Self::Start => latency::start(bench),
            Self::Hold => latency::hold(bench),
            Self::Finish => latency::finish(bench),
            Self::Merge => merge::many_ranks(bench),
            Self::Report => analysis::report_beside_msprof_analyze(bench),
            Self::LargeTimeline => large_timeline::report_and_convert(bench),
            Self::Postmortem => postmortem::speed_and_memory(bench),
            Self::Diagnose => diagnose::many_hosts(bench),
            Self::Monitor => monitor::cost_and_growth(bench),
            Self::Serving => serving::decode_steps(bench),
            Self::Options => options::each_option(bench),
            Self::Tensors => tensors::gradients(bench),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let benchmarks = if args.benchmarks.is_empty() {
        Benchmark::value_variants()
    } else {
        &args.benchmarks
    };
    if !args.prepared {
        prepare(benchmarks)?;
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
    let outcome = measure(benchmarks, args.quick);
    fs::remove_dir_all(scratch)?;
    outcome
}

fn prepare(benchmarks: &[Benchmark]) -> Result<()> {
    build::product_and_stand_in(build::FULL_RELEASE)?;
    if benchmarks.contains(&Benchmark::Merge) {
        build_example("tracer-analysis", merge::GENERATOR)?;
    }
    if benchmarks.contains(&Benchmark::Diagnose) {
        build_example("npu-trace", diagnose::REPLAYED_HOST)?;
    }
    if benchmarks.contains(&Benchmark::Report) {
        python::msprof_analyze()?;
    }
    if benchmarks.contains(&Benchmark::Size) {
        setup::browser()?;
    }
    if benchmarks.contains(&Benchmark::Serving) {
        python::setproctitle()?;
    }
    if benchmarks.contains(&Benchmark::Trainer) {
        python::training_stacks()?;
    }
    if benchmarks.contains(&Benchmark::Aarch64) {
        instructions::prepare()?;
    }
    if benchmarks.contains(&Benchmark::Tensors) {
        python::msprobe()?;
    }
    if benchmarks.iter().any(|benchmark| {
        matches!(
            benchmark,
            Benchmark::Torch
                | Benchmark::Trainer
                | Benchmark::Serving
                | Benchmark::Start
                | Benchmark::Options
        )
    }) {
        build::stand_in_for_torch(&python::torch()?)?;
    }
    command("make", "--silent --directory tests/bench")
        .arg(format!("OUT={}", job::programs().display()))
        .run()
}

/// An example is not measured, so it need not wait for link-time optimisation.
fn build_example(package: &str, name: &str) -> Result<()> {
    let options = build::QUICK_RELEASE;
    cargo(&format!(
        "build {options} --locked --package {package} --example {name} --target-dir"
    ))
    .arg(paths::target())
    .run()
}

fn measure(benchmarks: &[Benchmark], quick: bool) -> Result<()> {
    let started = Instant::now();
    let mut bench = Bench {
        cores: Cores::divide()?,
        quick,
        results: Results::default(),
    };
    println!(
        "{} on {}\n",
        paths::tracer().display(),
        describe_machine(bench.cores.count())?
    );
    let mut failures = Vec::new();
    for benchmark in benchmarks {
        let name = benchmark.name();
        heading(&format!("Measuring {name}, at {} s", started.elapsed().as_secs()));
        if let Err(error) = benchmark.measure(&mut bench) {
            println!("{name}: NOT MEASURED: {error:#}");
            failures.push(name);
        }
    }
    bench.results.print_totals(started.elapsed());
    ensure!(failures.is_empty(), "could not measure {}", failures.join(", "));
    Ok(())
}

fn describe_machine(cores: usize) -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    Ok(format!(
        "{cores} cores of {}, Linux {}, load {}",
        model.map_or(env::consts::ARCH, |(_, name)| name),
        kernel.trim(),
        load.split(' ').next().unwrap_or_default()
    ))
}
