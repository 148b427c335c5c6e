//! `report` on copies of one rank's text capture: a real one if `NPU_TRACE_REAL_DATA` is set, else an export.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::job::{Job, REAL_SHAPED};
use super::process::Process;
use super::report::{MEGABYTES, RATIO, SECONDS, Target};
use super::tracer::{EVERY_PROBE, Tracer};
use crate::shell::command;
use crate::{paths, setup};

const OUTPUT: &str = "ASCEND_PROFILER_OUTPUT";

pub fn beside_the_vendors(bench: &mut Bench) -> Result<()> {
    let (origin, one) = match env::var_os("NPU_TRACE_REAL_DATA") {
        Some(real) => (
            "real",
            paths::repository()
                .join(real)
                .join("alexnet-text-level1/rank0_ascend_pt"),
        ),
        None => ("exported", exported_rank(bench)?),
    };
    multiply(&one, 64, "few")?;
    let round = |round| {
        let ours = Tracer::report("few", bench.cores.all)?.time_and_memory()?.0;
        let cluster = vendors_time(bench, "cluster", &format!("cluster-{round}"))?;
        Ok((
            ours,
            cluster + vendors_time(bench, "advisor all -l en", &format!("advisor-{round}"))?,
        ))
    };
    let few: Vec<(f64, f64)> = (0..bench.rounds(3)).map(round).collect::<Result<_>>()?;
    multiply(&one, 1024, "many")?;
    let round = |_| Tracer::report("many", bench.cores.all)?.time_and_memory();
    let many: Vec<(f64, f64)> = (0..bench.rounds(3)).map(round).collect::<Result<_>>()?;

    let report = &mut bench.report;
    report.section(&format!("report, on copies of one {origin} text capture"));
    report.add("64 ranks", few.iter().map(|it| it.0), SECONDS, Target::None);
    report.add(
        "msprof-analyze cluster and advisor",
        few.iter().map(|it| it.1),
        SECONDS,
        Target::None,
    );
    report.add(
        "those / report",
        few.iter().map(|it| it.1 / it.0),
        RATIO,
        Target::AtLeast(20.0),
    );
    report.add(
        "1,024 ranks",
        many.iter().map(|it| it.0),
        SECONDS,
        Target::AtMost(30.0),
    );
    report.add(
        "its peak memory",
        many.iter().map(|it| it.1),
        MEGABYTES,
        Target::AtMost(1000.0),
    );
    Ok(())
}

fn exported_rank(bench: &Bench) -> Result<PathBuf> {
    let job = Job::trainer(REAL_SHAPED, bench.cores.job)?;
    let options = format!("--iterations 1 --level 1 --analyse {EVERY_PROBE}");
    let capture = Tracer::attach(job.pid(), &options, bench.cores.tracer)?.finish()?;
    job.finish()?;
    Ok(capture
        .summary
        .text("/exports/0")
        .context("nothing was exported")?
        .into())
}

/// The ranks share their files, so both tools read from the page cache.
fn multiply(one: &Path, ranks: u32, directory: &str) -> Result<()> {
    let folder = |rank| Path::new(directory).join(format!("node_{rank}_20260101000000000_ascend_pt"));
    for rank in 0..ranks {
        fs::create_dir_all(folder(rank).join(OUTPUT))?;
        fs::write(
            folder(rank).join(format!("profiler_info_{rank}.json")),
            format!("{{\"rank_id\": {rank}}}"),
        )?;
        for file in fs::read_dir(one.join(OUTPUT))? {
            let name = Path::new(OUTPUT).join(file?.file_name());
            match rank {
                0 => fs::write(folder(0).join(&name), fs::read(one.join(&name))?)?,
                _ => fs::hard_link(folder(0).join(&name), folder(rank).join(&name))?,
            }
        }
    }
    Ok(())
}

fn vendors_time(bench: &Bench, arguments: &str, output: &str) -> Result<f64> {
    let mut tool = command(
        setup::msprof_analyze()?,
        &format!("{arguments} -d few -o {output}"),
    );
    let process = Process::spawn(&mut tool, bench.cores.all)?;
    let time = process.wait_for_success()?.at - process.started;
    // It exits with 0 when it fails, too.
    let table = Path::new(output).join("cluster_analysis_output/cluster_step_trace_time.csv");
    ensure!(
        fs::read_to_string(table).is_ok_and(|it| it.lines().count() > 64),
        process.complaint("wrote no result")
    );
    Ok(time.as_secs_f64())
}
