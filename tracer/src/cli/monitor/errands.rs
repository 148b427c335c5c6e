//! `monitor --status`, `--update`, `--dump` and `--stop`: commands to a monitor that is running.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::Args;
use super::table::{self, clock_time};
use crate::analysis::Kind;
use crate::cli::{Status, require_root, terminal};
use crate::error::{Usage, describe};
use crate::monitor::control::{self, Handle};
use crate::monitor::{Command, Slowness};
use crate::sources::Clock;
use crate::target::{Scope, Tree};
use crate::text::printable;
use crate::timeline::Numbers;
use crate::timeline::quantity::time;

const PATIENCE: Duration = Duration::from_secs(30);

pub fn run(args: &Args) -> Result<Status> {
    if args.selectors.is_remote() {
        bail!(Usage("a monitor is reached on the host where it was started\nRun this there, without the options for other hosts.".into()));
    } else if args.update && !args.tuning.names_any() {
        bail!(Usage(
            "what is to change?\nGive --report-interval-s, --mspti-activity-kind or --filter.".into()
        ));
    }
    require_root("monitor --status")?;
    let (tree, mut chosen, mut is_complete) = (Tree::read(), Vec::new(), true);
    let is_chosen = |it: &control::Status| match args.selectors.scope() {
        Scope::Processes(pids) => {
            let own = || it.ranks.iter().map(|who| who.pid).chain([it.pid]);
            pids.iter().any(|pid| own().any(|own| own == *pid || tree.is_under(own, *pid)))
        }
        _ => true,
    };
    for (handle, status) in control::running()? {
        match status {
            Ok(status) => chosen.extend(is_chosen(&status).then_some((handle, status))),
            Err(error) => {
                terminal::warning(&describe(&error));
                is_complete = false;
            }
        }
    }
    if !args.status {
        ensure!(
            !chosen.is_empty(),
            "no such monitor is running\nStart one with: sudo npu-trace monitor --all"
        );
        let pids: Vec<String> = chosen.iter().map(|it| it.1.pid.to_string()).collect();
        let advice = "Choose one with --pid, or all with --all.";
        ensure!(
            chosen.len() == 1 || args.selectors.names_any(),
            "monitors {} are running\n{advice}",
            pids.join(", ")
        );
        chosen.iter_mut().try_for_each(|(handle, status)| carry_out(args, handle, status))?;
    }
    let statuses: Vec<control::Status> = chosen.into_iter().map(|it| it.1).collect();
    terminal::result(&match () {
        () if args.json => {
            format!("{:#}\n", json!({ "monitors": statuses.iter().map(to_json).collect::<Vec<_>>() }))
        }
        () if args.stop => statuses.iter().map(|it| format!("Monitor {} has ended.\n", it.pid)).collect(),
        () if args.dump => statuses
            .iter()
            .flat_map(|it| &it.last_dump)
            .flat_map(|it| &it.files)
            .map(|it| printable(it) + "\n")
            .collect(),
        () if statuses.is_empty() => "No monitor is running.\n".into(),
        () => statuses.iter().map(to_text).collect::<Vec<_>>().join("\n"),
    });
    Ok(Status::of(is_complete))
}

fn carry_out(args: &Args, handle: &Handle, status: &mut control::Status) -> Result<()> {
    let (dumps, deadline) = (status.dumps, Instant::now() + PATIENCE);
    ensure!(!args.dump || !status.ranks.is_empty(), "monitor {} has no trainer to dump", status.pid);
    *status = handle.ask(Some(match () {
        () if args.update => Command::Tune(args.tuning.over(status.tuning.clone(), status.has_agent)?),
        () if args.dump => Command::Dump,
        () => Command::Stop,
    }))?;
    while (args.stop && handle.is_running()) || (args.dump && status.dumps == dumps) {
        ensure!(
            Instant::now() < deadline,
            "monitor {} has not done so in 30 s\nSee what it has printed.",
            status.pid
        );
        thread::sleep(Duration::from_millis(50));
        if args.dump {
            *status = handle.ask(None)?;
        }
    }
    Ok(())
}

fn to_json(it: &control::Status) -> serde_json::Value {
    json!({
        "pid": it.pid,
        "started_ns": it.started_ns,
        "report_interval_s": it.tuning.interval as f64 / 1e9,
        "kinds": it.tuning.kinds,
        "filter": it.tuning.filter.to_string(),
        "sinks": it.sinks,
        "ranks": it.ranks,
        "figures": it.figures,
        "dump_dir": it.flight.directory.to_string_lossy(),
        "dumps": it.dumps,
        "last_dump": it.last_dump,
    })
}

fn to_text(it: &control::Status) -> String {
    let or = |parts: Vec<String>, none: &str| if parts.is_empty() { none.into() } else { parts.join(", ") };
    let ranks = Vec::from_iter(&it.ranks);
    let jobs = ranks.chunk_by(|a, b| a.job == b.job).map(|job| {
        format!(
            "{} of job {}",
            job.iter().map(|who| u64::from(who.rank)).collect::<Numbers>().labelled("rank"),
            job[0].job
        )
    });
    let slow = it.flight.slow_step.map(|slowness| match slowness {
        Slowness::TimesTheMedian(factor) => format!("a step of {factor}x the median"),
        Slowness::LongerThan(limit) => format!("a step of {}", time(limit)),
    });
    let triggers = slow
        .into_iter()
        .chain(it.flight.hang.map(|it| format!("no step for {}", time(it))))
        .chain(["demand".into()]);
    let mut lines = vec![
        format!("Monitor {}, since {}", it.pid, clock_time(it.started_ns)),
        format!("  watches   {}", or(jobs.collect(), "no trainer yet")),
        format!("  interval  {} s", it.tuning.interval as f64 / 1e9),
        format!(
            "  kinds     {}",
            or(it.tuning.kinds.iter().map(Kind::to_string).collect(), "none: steps alone")
        ),
        format!(
            "  filter    {}",
            Some(it.tuning.filter.to_string()).filter(|it| !it.is_empty()).unwrap_or("none".into())
        ),
        format!(
            "  dumps     {} so far in {}; on {}",
            it.dumps,
            it.flight.directory.display(),
            or(triggers.collect(), "")
        ),
    ];
    for sink in &it.sinks {
        let cause = sink.error.as_deref().and_then(|it| it.lines().next()).unwrap_or("too slow");
        let loss = if sink.lost > 0 { format!(": {} lost ({cause})", sink.lost) } else { String::new() };
        lines.push(format!("  output    {}{loss}", sink.name));
    }
    if !it.figures.is_empty() {
        // Figures are as old as the last interval, so the time since a step is not shown.
        let now =
            it.figures.iter().filter_map(|it| it.last_step_end_ns).min().unwrap_or(Clock::start().now());
        lines.push(String::new());
        lines.extend(table::table(&it.figures.iter().collect::<Vec<_>>(), now, 32));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}
