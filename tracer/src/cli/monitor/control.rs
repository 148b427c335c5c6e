//! `monitor --status`, `--update`, `--dump` and `--stop`: commands to a monitor that is running.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tracer_analysis::model::quantity::time;
use tracer_analysis::model::text::printable;
use tracer_analysis::model::{ActivityKind, Diagnostic, RangeSet, Usage};

use super::Args;
use super::table::{self, clock_time};
use crate::cli::{Status, require_root, terminal};
use crate::commands::monitor::control::{self, Handle};
use crate::os::{Clock, ProcessTree};
use crate::target::Scope;
use crate::worker::monitor::{MonitorCommand, SlowStepRule};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn run(args: &Args) -> Result<Status> {
    if args.selectors.is_remote() {
        bail!(Usage::new(
            "a monitor is reached on the host where it was started",
            "Run this there, without the options for other hosts."
        ));
    } else if args.update && !args.tuning.names_any() {
        bail!(Usage::new(
            "what is to change?",
            "Give --report-interval-s, --mspti-activity-kind or --filter."
        ));
    }
    require_root("monitor --status")?;
    let (tree, mut chosen, mut is_complete) = (ProcessTree::read(), Vec::new(), true);
    let is_chosen = |it: &control::MonitorStatus| match args.selectors.scope() {
        Scope::Processes(pids) => {
            let own = || it.ranks.iter().map(|who| who.pid).chain([it.pid]);
            pids.iter()
                .any(|pid| own().any(|own| own == *pid || tree.is_under(own, *pid)))
        }
        _ => true,
    };
    for (handle, status) in control::running()? {
        match status {
            Ok(status) => chosen.extend(is_chosen(&status).then_some((handle, status))),
            Err(error) => {
                terminal::warning(&terminal::with_advice(&Diagnostic::of(&error)));
                is_complete = false;
            }
        }
    }
    if !args.status {
        ensure!(
            !chosen.is_empty(),
            Diagnostic::new("no such monitor is running")
                .with_advice("Start one with: sudo npu-trace monitor --all")
        );
        let pids: Vec<String> = chosen.iter().map(|it| it.1.pid.to_string()).collect();
        let advice = "Choose one with --pid, or all with --all.";
        ensure!(
            chosen.len() == 1 || args.selectors.names_any(),
            Diagnostic::new(format!("monitors {} are running", pids.join(", "))).with_advice(advice)
        );
        chosen
            .iter_mut()
            .try_for_each(|(handle, status)| carry_out(args, handle, status))?;
    }
    let statuses: Vec<control::MonitorStatus> = chosen.into_iter().map(|it| it.1).collect();
    terminal::result(&match () {
        () if args.json => {
            format!(
                "{:#}\n",
                json!({ "monitors": statuses.iter().map(to_json).collect::<Vec<_>>() })
            )
        }
        () if args.stop => statuses
            .iter()
            .map(|it| format!("Monitor {} has ended.\n", it.pid))
            .collect(),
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

fn carry_out(args: &Args, handle: &Handle, status: &mut control::MonitorStatus) -> Result<()> {
    let (dumps, deadline) = (status.dumps, Instant::now() + PATIENCE);
    ensure!(
        !args.dump || !status.ranks.is_empty(),
        "monitor {} has no trainer to dump",
        status.pid
    );
    *status = handle.ask(Some(match () {
        () if args.update => MonitorCommand::Tune(args.tuning.over(status.tuning.clone(), status.has_agent)?),
        () if args.dump => MonitorCommand::Dump,
        () => MonitorCommand::Stop,
    }))?;
    while (args.stop && handle.is_running()) || (args.dump && status.dumps == dumps) {
        ensure!(
            Instant::now() < deadline,
            Diagnostic::new(format!("monitor {} has not done so in 30 s", status.pid))
                .with_advice("See what it has printed.")
        );
        thread::sleep(Duration::from_millis(50));
        if args.dump {
            *status = handle.ask(None)?;
        }
    }
    Ok(())
}

fn to_json(it: &control::MonitorStatus) -> serde_json::Value {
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

fn to_text(it: &control::MonitorStatus) -> String {
    let or = |parts: Vec<String>, none: &str| {
        if parts.is_empty() {
            none.into()
        } else {
            parts.join(", ")
        }
    };
    let ranks = Vec::from_iter(&it.ranks);
    let jobs = ranks.chunk_by(|a, b| a.job == b.job).map(|job| {
        format!(
            "{} of job {}",
            job.iter()
                .map(|who| u64::from(who.rank))
                .collect::<RangeSet>()
                .labelled("rank"),
            job[0].job
        )
    });
    let slow = it.flight.slow_step.map(|slowness| match slowness {
        SlowStepRule::TimesTheMedian(factor) => format!("a step of {factor}x the median"),
        SlowStepRule::LongerThan(limit) => format!("a step of {}", time(limit)),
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
            or(
                it.tuning.kinds.iter().map(ActivityKind::to_string).collect(),
                "none: steps alone"
            )
        ),
        format!(
            "  filter    {}",
            Some(it.tuning.filter.to_string())
                .filter(|it| !it.is_empty())
                .unwrap_or("none".into())
        ),
        format!(
            "  dumps     {} so far in {}; on {}",
            it.dumps,
            it.flight.directory.display(),
            or(triggers.collect(), "")
        ),
    ];
    for sink in &it.sinks {
        let cause = sink
            .error
            .as_deref()
            .and_then(|it| it.lines().next())
            .unwrap_or("too slow");
        let loss = if sink.lost > 0 {
            format!(": {} lost ({cause})", sink.lost)
        } else {
            String::new()
        };
        lines.push(format!("  output    {}{loss}", sink.name));
    }
    if !it.figures.is_empty() {
        // Figures are as old as the last interval, so the time since a step is not shown.
        let now = it
            .figures
            .iter()
            .filter_map(|it| it.last_step_end_ns)
            .min()
            .unwrap_or(Clock::start().now());
        lines.push(String::new());
        lines.extend(table::table(&it.figures.iter().collect::<Vec<_>>(), now, 32));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}
