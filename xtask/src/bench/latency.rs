//! How long the user waits for npu-trace to start and to finish, and how long a thread of the job does.
//!
//! Every attach here is the first to its process, so it loads the agent and libmspti.

use std::process::Command;

use anyhow::{Context, Result};

use super::Bench;
use super::job::{Job, REAL_SHAPED, Workload};
use super::report::{MILLISECONDS, SECONDS, Target};
use super::tracer::Tracer;

const RANKS: usize = 8;
/// Mostly asleep, as on a host where each rank has cores of its own.
const RESTFUL_TORCH: &str = "--step-ms 150";
/// A real AlexNet run's step, of which eight fit on two cores.
const LIGHT: Workload = Workload {
    kernels: 187,
    ..REAL_SHAPED
};

pub fn start(bench: &mut Bench) -> Result<()> {
    let job = Job::torch(RESTFUL_TORCH, bench.rounds(6), bench.cores.all)?;
    let single: Vec<f64> = job
        .pids
        .chunks(1)
        .map(|pid| time_to_arm(bench, pid))
        .collect::<Result<_>>()?;
    job.finish()?;
    let round = |_| {
        let job = Job::torch(RESTFUL_TORCH, RANKS, bench.cores.all)?;
        let time = time_to_arm(bench, &job.pids)?;
        job.finish().map(|()| time)
    };
    let eight: Vec<f64> = (0..bench.rounds(2)).map(round).collect::<Result<_>>()?;

    bench
        .report
        .section("From the command's start to armed, real torch");
    bench
        .report
        .add("one process", single, SECONDS, Target::AtMost(0.5));
    bench
        .report
        .add("8 processes", eight, SECONDS, Target::AtMost(1.0));
    Ok(())
}

/// Until the last is armed. A window of time needs no step to end first.
fn time_to_arm(bench: &Bench, pids: &[u32]) -> Result<f64> {
    let tracer = Tracer::attach_with(pids, "--duration 500ms", bench.cores.all, |_| {})?;
    tracer.finish()?;
    Ok((tracer.last_time_of("armed")? - tracer.process.started).as_secs_f64())
}

pub fn finish(bench: &mut Bench) -> Result<()> {
    bench.report.section("The end of a capture of 8 ranks");
    let (to_file, to_prompt): (Vec<f64>, Vec<f64>) = (0..bench.rounds(3))
        .map(|_| times_to_finish(bench, |_| {}))
        .collect::<Result<_>>()?;
    bench.report.add(
        "MSPTI's last record to finished file",
        to_file,
        SECONDS,
        Target::AtMost(0.5),
    );
    bench.report.add(
        "finished file to the prompt",
        to_prompt,
        SECONDS,
        Target::AtMost(1.0),
    );

    // Only once: the kernel closes these probes one at a time, which holds up whoever attaches next.
    let (_, to_prompt) = times_to_finish(bench, |tracer| _ = tracer.env("NPU_TRACE_NO_UPROBE_MULTI", "1"))?;
    bench.report.add(
        "the same with perf events, as before Linux 6.6",
        [to_prompt],
        SECONDS,
        Target::AtMost(1.0),
    );
    Ok(())
}

/// From the last record to the file, and from there to the exit.
fn times_to_finish(bench: &Bench, adjust: impl Fn(&mut Command)) -> Result<(f64, f64)> {
    let job = Job::ranks(LIGHT, RANKS, bench.cores.all)?;
    let tracer = Tracer::attach_with(&job.pids, "--iterations 4", bench.cores.all, adjust)?;
    let exit = tracer.finish()?.exit;
    let (last_record, file) = (
        tracer.last_time_of("MSPTI stopped")?,
        tracer.time_of("file finished")?,
    );
    job.finish()?;
    Ok(((file - last_record).as_secs_f64(), (exit.at - file).as_secs_f64()))
}

pub fn hold(bench: &mut Bench) -> Result<()> {
    bench.report.section("The hold of one thread, to load the agent");
    for (what, options) in [
        ("a job with an idle thread", "--step-ms 20"),
        ("a job with none", "--step-ms 20 --poll"),
    ] {
        let round = |_| {
            let job = Job::trainer(Workload { options, kernels: 86 }, bench.cores.job)?;
            let tracer = Tracer::attach(job.pid(), "--duration 10ms", bench.cores.tracer)?;
            tracer.finish()?;
            job.finish()?;
            let (_, details) = tracer.logged("borrowed")?;
            milliseconds(&details).with_context(|| format!("no time in `borrowed{details}`"))
        };
        let holds: Vec<f64> = (0..bench.rounds(9)).map(round).collect::<Result<_>>()?;
        bench.report.add(what, holds, MILLISECONDS, Target::AtMost(2.0));
    }
    Ok(())
}

/// Reads the time that ends a line, such as `272.2µs`.
fn milliseconds(line: &str) -> Option<f64> {
    let time = line.rsplit(' ').next()?;
    let units = [("ns", 1e-6), ("µs", 1e-3), ("ms", 1.0), ("s", 1e3)];
    units
        .iter()
        .find_map(|(unit, factor)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
}
