//! How long the user waits for npu-trace to start and to finish, and how long a thread of the job does.
//!
//! Every attach here is the first to its process, so it loads the agent and libmspti.

use std::process::Command;

use anyhow::{Context, Result};

use super::context::Bench;
use super::job::{Job, REAL_SHAPED, Workload};
use super::results::{MILLISECONDS, SECONDS, Target};
use super::tracer::Tracer;

const RANKS: usize = 8;
/// This job mostly sleeps, as on a host where each rank has cores of its own.
const SLEEPING_TORCH: &str = "--step-ms 150";
/// A real AlexNet run's step, of which eight fit on two cores.
const LIGHT: Workload = Workload {
    kernels: 187,
    ..REAL_SHAPED
};

/// The two waits at the end of a capture, in seconds.
struct FinishTimes {
    last_record_to_file: f64,
    file_to_prompt: f64,
}

pub fn start(bench: &mut Bench) -> Result<()> {
    // Each process of this job is one round.
    let job = Job::torch(SLEEPING_TORCH, bench.round_count(6), bench.cores.all)?;
    let mut one_process = Vec::new();
    for &pid in &job.pids {
        one_process.push(time_to_arm(bench, &[pid])?);
    }
    job.finish()?;
    let eight_processes = bench.repeat(2, |_| {
        let job = Job::torch(SLEEPING_TORCH, RANKS, bench.cores.all)?;
        let time = time_to_arm(bench, &job.pids)?;
        job.finish()?;
        Ok(time)
    })?;

    let results = &mut bench.results;
    results.section("From the command's start to armed, real torch");
    results.add("one process", one_process, SECONDS, Target::AtMost(0.5));
    results.add("8 processes", eight_processes, SECONDS, Target::AtMost(1.0));
    Ok(())
}

/// The seconds until the last process is armed. A window of time needs no step to end first.
fn time_to_arm(bench: &Bench, pids: &[u32]) -> Result<f64> {
    let tracer = Tracer::attach_with(pids, "--duration 500ms", bench.cores.all, |_| {})?;
    tracer.finish()?;
    Ok((tracer.last_time_of("armed")? - tracer.process.started).as_secs_f64())
}

pub fn finish(bench: &mut Bench) -> Result<()> {
    bench.results.section("The end of a capture of 8 ranks");
    let rounds = bench.repeat(3, |_| times_to_finish(bench, |_| {}))?;
    let results = &mut bench.results;
    let to_file = rounds.iter().map(|times| times.last_record_to_file);
    results.add(
        "MSPTI's last record to finished file",
        to_file,
        SECONDS,
        Target::AtMost(0.5),
    );
    let to_prompt = rounds.iter().map(|times| times.file_to_prompt);
    results.add(
        "finished file to the prompt",
        to_prompt,
        SECONDS,
        Target::AtMost(1.0),
    );

    // This runs only once: the kernel closes these probes one at a time, which delays whoever attaches next.
    let with_perf_events = times_to_finish(bench, |tracer| {
        tracer.env("NPU_TRACE_NO_UPROBE_MULTI", "1");
    })?;
    bench.results.add(
        "the same with perf events, as before Linux 6.6",
        [with_perf_events.file_to_prompt],
        SECONDS,
        Target::AtMost(1.0),
    );
    Ok(())
}

fn times_to_finish(bench: &Bench, adjust: impl Fn(&mut Command)) -> Result<FinishTimes> {
    let job = Job::ranks(LIGHT, RANKS, bench.cores.all)?;
    let tracer = Tracer::attach_with(&job.pids, "--iterations 4", bench.cores.all, adjust)?;
    let exit = tracer.finish()?.exit;
    let last_record_at = tracer.last_time_of("MSPTI stopped")?;
    let file_at = tracer.time_of("file finished")?;
    job.finish()?;
    Ok(FinishTimes {
        last_record_to_file: (file_at - last_record_at).as_secs_f64(),
        file_to_prompt: (exit.at - file_at).as_secs_f64(),
    })
}

pub fn hold(bench: &mut Bench) -> Result<()> {
    bench.results.section("The hold of one thread, to load the agent");
    for (label, options) in [
        ("a job with an idle thread", "--step-ms 20"),
        ("a job with none", "--step-ms 20 --poll --busy-threads 1"),
    ] {
        let holds = bench.repeat(9, |_| {
            let job = Job::trainer(Workload { options, kernels: 86 }, bench.cores.job)?;
            let tracer = Tracer::attach(job.pid(), "--duration 10ms", bench.cores.tracer)?;
            tracer.finish()?;
            job.finish()?;
            let line = tracer.logged("borrowed")?.text;
            milliseconds(&line).with_context(|| format!("no time in `{line}`"))
        })?;
        bench.results.add(label, holds, MILLISECONDS, Target::AtMost(2.0));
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
