//! `postmortem` on one core, with logs from the page cache.

use std::fs::{self, File};
use std::io::Write;

use anyhow::{Result, ensure};

use super::context::Bench;
use super::results::{MEGABYTES, MEGABYTES_PER_SECOND, RATIO, SECONDS, Target};
use super::tracer::{Tracer, Usage};
use crate::shell::{Run, command};

const LOG_MEGABYTES: usize = 500;
const RANKS: u32 = 10_000;
const CULPRIT: u32 = 7777;
const WORLD: &str = "10.0.0.1%eth0_60000_0_1780000000000000";

/// The end of each long log, which `postmortem` must find.
const FAILURE: &str = "\n[rank7777]: Traceback (most recent call last):\n[rank7777]: ValueError: no label\n";

fn cann(level: &str, module: &str, pid: u32, message: &str) -> String {
    format!("[{level}] {module}({pid},python3):2026-05-28-10:00:00.123.456 [source.cc:77] [{pid}]{message}\n")
}

/// The title and the repeating text of each long log.
fn long_logs() -> [(&'static str, String); 4] {
    let call = "Entry-HcclAllReduce:tag[AllReduce_group_name_3], sendBuf[0x12c3bcb06c00], count[22348800], dataType[bfp16], streamId[13]";
    let launch = "StarsLaunchKernel: device_id=3, stream_id=2, task_id=8029, kernel type=0, rank size=8";
    let error = cann(
        "ERROR",
        "HCCL",
        9,
        "[Loop][Run]call trace: hcclRet -> 9, and the caller gives up",
    );
    let info = cann("INFO", "HCCL", 9, call) + &cann("INFO", "RUNTIME", 9, launch);
    let step = "\x1b[36m(WorkerDict pid=7435)\x1b[0m [2026-05-28 10:00:00] iteration 812/ 9000 | consumed samples: 831488 | \
                elapsed time per iteration (ms): 5231.7 | learning rate: 2.999E-04 | lm loss: 2.314E+00 | grad norm: 0.412 |\n";
    [
        ("plog at level INFO, 1% errors", info.repeat(50) + &error),
        ("a console with colour codes", step.into()),
        (
            "one line",
            " 37%|###      | 812/9000 [01:10<11:49, loss=2.31]".into(),
        ),
        ("nothing but errors", error),
    ]
}

pub fn speed_and_memory(bench: &mut Bench) -> Result<()> {
    bench.results.section("postmortem, on one core");
    for (title, text) in long_logs() {
        let block = text.repeat(1_000_000 / text.len());
        let mut file = File::create("long.log")?;
        for _ in 0..LOG_MEGABYTES {
            file.write_all(block.as_bytes())?;
        }
        file.write_all(FAILURE.as_bytes())?;
        let megabytes = file.metadata()?.len() as f64 / 1e6;
        let rounds = bench.repeat(3, |_| Ok((examine(bench, "long.log")?, time_grep()?)))?;

        let results = &mut bench.results;
        let speeds = rounds.iter().map(|(usage, _)| megabytes / usage.seconds);
        results.add(title, speeds, MEGABYTES_PER_SECOND, Target::AtLeast(500.0));
        let ratios = rounds.iter().map(|(usage, grep)| usage.seconds / grep);
        results.add("  its time / that of grep -c", ratios, RATIO, Target::None);
        let peaks = rounds.iter().map(|(usage, _)| usage.peak_megabytes);
        results.add("  its peak memory", peaks, MEGABYTES, Target::AtMost(200.0));
    }
    fs::remove_file("long.log")?;

    write_ring()?;
    let rounds = bench.repeat(3, |_| examine(bench, "ring"))?;
    let times = rounds.iter().map(|usage| usage.seconds);
    bench.results.add(
        "10,000 ranks that wait in a ring",
        times,
        SECONDS,
        Target::AtMost(30.0),
    );
    let peaks = rounds.iter().map(|usage| usage.peak_megabytes);
    bench
        .results
        .add("  its peak memory", peaks, MEGABYTES, Target::AtMost(200.0));
    Ok(())
}

fn examine(bench: &Bench, path: &str) -> Result<Usage> {
    let tracer = Tracer::on_files("postmortem", path, bench.cores.tracer)?;
    let usage = tracer.finish_with_usage()?;
    let text = tracer.summary()?.text("/text").unwrap_or_default().to_owned();
    ensure!(
        text.starts_with(&format!("Rank {CULPRIT} ")),
        "postmortem is wrong on {path}: {text}"
    );
    Ok(usage)
}

/// What a person would run in its place.
fn time_grep() -> Result<f64> {
    let start = std::time::Instant::now();
    command("grep", "-c -E ERROR|Traceback long.log")
        .env("LC_ALL", "C")
        .read()?;
    Ok(start.elapsed().as_secs_f64())
}

/// Eight ranks a host, with the same pids on each. Every rank but the culprit waits for the next.
fn write_ring() -> Result<()> {
    for rank in 0..RANKS {
        let (host, device) = (rank / 8, rank % 8);
        let pid = 100 + device;
        let server = format!("10.0.{}.{}", host / 250, host % 250 + 1);
        let set_up = |group: &str, rank: u32, size: u32| {
            let message = format!(
                "SetupAgent rankNum[{size}], rank[{rank}], rootInfo identifier[{group}], server[{server}%eth0], \
                 logicDevId[{device}], phydevId[{device}], deviceIp[10.{}.{}.{}]",
                1 + device,
                host / 250,
                host % 250 + 1
            );
            cann("INFO", "HCCL", pid, &message)
        };
        let run = set_up(WORLD, rank, RANKS)
            + &set_up(&format!("{server}%eth0_60001_0_1780000000000001"), device, 8);
        let wait = [
            format!(
                "Task run failed, base information is taskType[Notify Wait], tag[AllReduce_{WORLD}], index[7]."
            ),
            format!(
                "Task run failed, para information is remote rank:[{}].",
                (rank + 1) % RANKS
            ),
            format!(
                "Task run failed, groupRank information is group:[{WORLD}], rankSize[{RANKS}], rankId[{rank}]."
            ),
        ];
        let wait: String = wait
            .iter()
            .map(|message| cann("ERROR", "HCCL", pid, message))
            .collect();
        let debug = (wait + &cann("ERROR", "HCCL", pid, "call trace: hcclRet -> 9").repeat(20)).repeat(2);
        for (kind, text) in [("run", run), ("debug", debug)]
            .into_iter()
            .take(if rank == CULPRIT { 1 } else { 2 })
        {
            let folder = format!("ring/node{host}/process_log/{kind}/plog");
            fs::create_dir_all(&folder)?;
            fs::write(format!("{folder}/plog-{pid}_20260528100000000.log"), text)?;
        }
    }
    Ok(())
}
