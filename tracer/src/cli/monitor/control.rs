//! `monitor --status`, `--update`, `--dump` and `--stop`, and what they print.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tracer_analysis::model::quantity::time;
use tracer_analysis::model::text::printable;
use tracer_analysis::model::{ActivityKind, RangeSet, Usage};
use tracer_analysis::render::monitor::{clock_time, table};

use super::args::Args;
use crate::cli::root::require_root;
use crate::cli::status::Status;
use crate::cli::terminal;
use crate::commands::monitor::MonitorStatus;
use crate::commands::monitor::control::{self, RunningMonitor};
use crate::exporters::ExporterHealth;
use crate::os::Clock;
use crate::worker::monitor::{FlightRecorderSettings, SlowStepRule};

const MAX_RANKS_IN_TABLE: usize = 32;

pub fn run(args: &Args) -> Result<Status> {
    if args.update && !args.live.is_any_given() {
        let advice = "Give --report-interval-s, --mspti-activity-kind or --filter.";
        bail!(Usage::new("what is to change?", advice));
    }
    let selectors = &args.selectors;
    if !selectors.is_remote() {
        require_root("monitor --status")?;
    }
    let mut found = control::find(&selectors.scope())?;
    if selectors.is_remote() || (selectors.has_hostname() && !args.status) {
        found.keep_msmonitors_of(&selectors.words_for_hosts());
    }
    if selectors.is_remote() && found.monitors.is_empty() {
        let advice = "Run this there, without the options for other hosts.";
        bail!(Usage::new(
            "a monitor is reached on the host where it was started",
            advice
        ));
    }
    for failure in &found.failures {
        terminal::warning(&terminal::with_advice(failure));
    }
    if !args.status {
        for monitor in found.chosen(args.selectors.names_any())? {
            send_command(args, monitor)?;
        }
    }
    let statuses: Vec<MonitorStatus> = found.monitors.into_iter().map(|monitor| monitor.status).collect();
    terminal::result(&output(args, &statuses));
    Ok(Status::of(found.failures.is_empty()))
}

fn send_command(args: &Args, monitor: &mut RunningMonitor) -> Result<()> {
    if args.update {
        update(args, monitor)
    } else if args.dump {
        monitor.dump()
    } else {
        monitor.stop()
    }
}

pub fn update(args: &Args, monitor: &mut RunningMonitor) -> Result<()> {
    let settings = args
        .live
        .apply_to(monitor.status.live.clone(), monitor.status.has_agent)?;
    monitor.update(settings)
}

fn output(args: &Args, statuses: &[MonitorStatus]) -> String {
    if args.json {
        let monitors: Vec<Value> = statuses.iter().map(status_json).collect();
        format!("{:#}\n", json!({ "monitors": monitors }))
    } else if args.stop {
        statuses
            .iter()
            .map(|status| format!("Monitor {} has ended.\n", status.pid))
            .collect()
    } else if args.dump {
        let dumps = statuses.iter().flat_map(|status| &status.last_dump);
        dumps
            .flat_map(|dump| &dump.files)
            .map(|path| printable(path) + "\n")
            .collect()
    } else if statuses.is_empty() {
        "No monitor is running.\n".into()
    } else {
        statuses.iter().map(status_text).collect::<Vec<_>>().join("\n")
    }
}

fn status_json(status: &MonitorStatus) -> Value {
    json!({
        "pid": status.pid,
        "started_ns": status.started_ns,
        "report_interval_s": status.live.interval as f64 / 1e9,
        "kinds": status.live.kinds,
        "filter": status.live.filter.to_string(),
        "sinks": status.exporters,
        "ranks": status.ranks,
        "figures": status.metrics,
        "dump_dir": status.flight_recorder.directory.to_string_lossy(),
        "dumps": status.dumps,
        "last_dump": status.last_dump,
    })
}

fn status_text(status: &MonitorStatus) -> String {
    let kinds: Vec<String> = status.live.kinds.iter().map(ActivityKind::to_string).collect();
    let directory = status.flight_recorder.directory.display();
    let triggers = dump_triggers(&status.flight_recorder);
    let mut lines = vec![
        format!("Monitor {}, since {}", status.pid, clock_time(status.started_ns)),
        format!(
            "  watches   {}",
            or_if_empty(&ranks_by_job(status), "no trainer yet")
        ),
        format!("  interval  {} s", status.live.interval as f64 / 1e9),
        format!(
            "  kinds     {}",
            or_if_empty(&kinds.join(", "), "none: steps alone")
        ),
        format!(
            "  filter    {}",
            or_if_empty(&status.live.filter.to_string(), "none")
        ),
        format!(
            "  dumps     {} so far in {directory}; on {triggers}",
            status.dumps
        ),
    ];
    for exporter in &status.exporters {
        lines.push(format!("  output    {}", exporter_text(exporter)));
    }
    if !status.metrics.is_empty() {
        // The metrics are as old as the last interval, so the time since a rank's last step would mislead. With the
        // earliest of those ends as the present, no rank is shown as quiet.
        let step_ends = status
            .metrics
            .iter()
            .filter_map(|metrics| metrics.last_step_end_ns);
        let now = step_ends.min().unwrap_or(Clock::start().now());
        lines.push(String::new());
        lines.extend(table(
            &status.metrics.iter().collect::<Vec<_>>(),
            now,
            MAX_RANKS_IN_TABLE,
        ));
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn or_if_empty<'a>(text: &'a str, fallback: &'a str) -> &'a str {
    if text.is_empty() { fallback } else { text }
}

fn ranks_by_job(status: &MonitorStatus) -> String {
    let labels = Vec::from_iter(&status.ranks);
    let mut jobs = Vec::new();
    for job in labels.chunk_by(|a, b| a.job == b.job) {
        let ranks: RangeSet = job.iter().map(|label| u64::from(label.rank)).collect();
        jobs.push(format!("{} of job {}", ranks.labelled("rank"), job[0].job));
    }
    jobs.join(", ")
}

fn dump_triggers(settings: &FlightRecorderSettings) -> String {
    let mut triggers = Vec::new();
    match settings.slow_step {
        Some(SlowStepRule::TimesTheMedian(factor)) => {
            triggers.push(format!("a step of {factor}x the median"))
        }
        Some(SlowStepRule::LongerThan(limit)) => triggers.push(format!("a step of {}", time(limit))),
        None => {}
    }
    if let Some(timeout) = settings.no_step_timeout {
        triggers.push(format!("no step for {}", time(timeout)));
    }
    triggers.push("demand".into());
    triggers.join(", ")
}

fn exporter_text(exporter: &ExporterHealth) -> String {
    if exporter.lost == 0 {
        return exporter.name.clone();
    }
    let cause = exporter.error.as_ref().map_or("too slow", |error| &error.text);
    format!("{}: {} lost ({cause})", exporter.name, exporter.lost)
}
