//! `report` on copies of one rank's text capture: a real one if `NPU_TRACE_REAL_DATA` is set, else an export.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::context::Bench;
use super::job::{Job, REAL_SHAPED};
use super::process::Process;
use super::results::{MEGABYTES, RATIO, SECONDS, Target};
use super::statistics::Estimate;
use super::tracer::{EVERY_PROBE, Tracer};
use crate::paths;
use crate::setup::python;
use crate::shell::command;

const OUTPUT: &str = "ASCEND_PROFILER_OUTPUT";
const FEW_RANKS: usize = 64;
const MANY_RANKS: usize = 1024;
const RUNS_AT_A_TIME: usize = 3;

/// The seconds that each tool takes for the same ranks.
struct Comparison {
    npu_trace: f64,
    msprof_analyze: f64,
}

pub fn report_beside_msprof_analyze(bench: &mut Bench) -> Result<()> {
    let real_data = env::var_os("NPU_TRACE_REAL_DATA");
    let origin = if real_data.is_some() { "real" } else { "exported" };
    let one_rank = match real_data {
        Some(folder) => paths::repository()
            .join(folder)
            .join("alexnet-text-level1/rank0_ascend_pt"),
        None => exported_rank(bench)?,
    };
    copy_rank(&one_rank, FEW_RANKS, "few")?;
    let few = bench.repeat(6, |number| compare_tools(bench, number))?;
    copy_rank(&one_rank, MANY_RANKS, "many")?;
    let many = bench.repeat(3, |_| {
        Tracer::on_files("report", "many", bench.cores.all)?.finish_with_usage()
    })?;

    let results = &mut bench.results;
    results.section(&format!("report, on copies of one {origin} text capture"));
    let our_times = few.iter().map(|round| round.npu_trace);
    results.add("64 ranks", our_times, SECONDS, Target::None);
    let vendor_times = few.iter().map(|round| round.msprof_analyze);
    results.add(
        "msprof-analyze cluster and advisor",
        vendor_times,
        SECONDS,
        Target::None,
    );
    let ratios = few.iter().map(|round| round.msprof_analyze / round.npu_trace);
    results.add("those / report", ratios, RATIO, Target::AtLeast(50.0));
    let times = many.iter().map(|usage| usage.seconds);
    results.add("1,024 ranks", times, SECONDS, Target::AtMost(30.0));
    let peaks = many.iter().map(|usage| usage.peak_megabytes);
    results.add("its peak memory", peaks, MEGABYTES, Target::AtMost(1000.0));
    Ok(())
}

fn compare_tools(bench: &Bench, round: usize) -> Result<Comparison> {
    // One run of ours is too short to have the machine's usual speed. So several are made around each of theirs.
    let mut our_times = Vec::new();
    let mut time_report = || -> Result<()> {
        for _ in 0..RUNS_AT_A_TIME {
            let usage = Tracer::on_files("report", "few", bench.cores.all)?.finish_with_usage()?;
            our_times.push(usage.seconds);
        }
        Ok(())
    };
    time_report()?;
    let cluster = time_msprof_analyze(bench, "cluster", &format!("cluster-{round}"))?;
    time_report()?;
    let advisor = time_msprof_analyze(bench, "advisor all -l en", &format!("advisor-{round}"))?;
    time_report()?;
    Ok(Comparison {
        npu_trace: Estimate::of(our_times).median,
        msprof_analyze: cluster + advisor,
    })
}

fn exported_rank(bench: &Bench) -> Result<PathBuf> {
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    let options = format!("--iterations 1 --level 1 --analyse {EVERY_PROBE}");
    let capture = Tracer::attach(job.pid(), &options, bench.cores.tracer)?.finish()?;
    job.finish()?;
    let folder = capture
        .summary
        .text("/exports/0")
        .context("nothing was exported")?;
    Ok(folder.into())
}

/// The ranks share their files, so both tools read from the page cache.
fn copy_rank(original: &Path, ranks: usize, directory: &str) -> Result<()> {
    let folder = |rank| Path::new(directory).join(format!("node_{rank}_20260101000000000_ascend_pt"));
    for rank in 0..ranks {
        fs::create_dir_all(folder(rank).join(OUTPUT))?;
        fs::write(
            folder(rank).join(format!("profiler_info_{rank}.json")),
            format!("{{\"rank_id\": {rank}}}"),
        )?;
        for file in fs::read_dir(original.join(OUTPUT))? {
            let name = Path::new(OUTPUT).join(file?.file_name());
            match rank {
                0 => fs::write(folder(0).join(&name), fs::read(original.join(&name))?)?,
                _ => fs::hard_link(folder(0).join(&name), folder(rank).join(&name))?,
            }
        }
    }
    Ok(())
}

fn time_msprof_analyze(bench: &Bench, arguments: &str, output: &str) -> Result<f64> {
    let mut tool = command(
        python::msprof_analyze()?,
        &format!("{arguments} -d few -o {output}"),
    );
    let process = Process::spawn(&mut tool, bench.cores.all)?;
    let time = process.wait_for_success()?.at - process.started;
    // msprof-analyze exits with 0 when it fails, too.
    let table = Path::new(output).join("cluster_analysis_output/cluster_step_trace_time.csv");
    ensure!(
        fs::read_to_string(table).is_ok_and(|text| text.lines().count() > FEW_RANKS),
        process.error_message("wrote no result")
    );
    Ok(time.as_secs_f64())
}
