//! The summary of a trace, for a terminal.

use std::path::Path;

use super::{steps, viewer};
use crate::analysis::{Listing, Report, is_server};
use crate::merge::WrittenTrace;
use crate::model::language::{phrase, tr};
use crate::model::quantity::{size, time};
use crate::model::text::{printable, quoted};
use crate::model::{CaptureOutcome, ClockBasis};
use crate::render::{export, findings, flops, listings, memory, overview, rl, serving};

const TOP_KERNELS: usize = 5;
/// The number of findings, and of rows in every listing but that of the kernels.
const TOP_OTHERS: usize = 3;

/// The summary of a trace, with its sentences wrapped to `width` columns.
pub fn text(trace: &WrittenTrace, report: &Report, width: usize) -> String {
    let ranks = &trace.ranks;
    let has_steps = ranks.iter().any(|rank| !rank.summary.steps.is_empty());
    let has_kernels = ranks.iter().any(|rank| rank.summary.kernels > 0);

    let mut lines = vec![String::new()];
    if has_steps {
        lines.push(overview::headline(ranks));
        lines.push(String::new());
    }
    if let Some(rl) = &report.rl {
        lines.extend(rl::phase_lines(rl, width));
    } else if let Some(server) = &report.serving {
        lines.extend(serving::lines(server, TOP_OTHERS, width));
    }
    if has_steps && !is_server(ranks) && report.rl.is_none() {
        lines.extend(steps::table(ranks).lines());
        lines.extend(overview::other_device_time(ranks));
        lines.extend(overview::host_phases(ranks));
        lines.push(String::new());
    }
    lines.extend(listings::lines(Listing::IdleLines, ranks, TOP_OTHERS));
    lines.extend(listings::lines(Listing::Kernels, ranks, TOP_KERNELS));
    lines.extend(listings::lines(Listing::ModulesOnDevice, ranks, TOP_OTHERS));
    lines.extend(flops::lines(ranks, TOP_OTHERS));
    lines.extend(memory::lines(ranks));
    if report
        .serving
        .as_ref()
        .is_some_and(|server| server.kinds.is_empty())
        && is_server(ranks)
    {
        lines.extend(findings::lines(report, ranks.len(), 0, false, width));
        lines.push(String::new());
    } else if has_kernels || !report.findings.is_empty() || is_server(ranks) || report.rl.is_some() {
        lines.extend(first_findings(trace, report, width));
    }

    lines.extend(matched_collectives(&trace.outcome));
    lines.extend(clock_correction(
        &trace.outcome,
        ClockBasis::Collectives,
        phrase("collectives"),
    ));
    lines.extend(clock_correction(
        &trace.outcome,
        ClockBasis::Connection,
        phrase("round trips"),
    ));
    if has_steps && ranks.iter().any(|rank| rank.rank.imported.is_none()) {
        lines.push(overhead(&trace.outcome, has_kernels));
    }
    lines.extend(files(trace));
    lines.join("\n") + "\n"
}

fn first_findings(trace: &WrittenTrace, report: &Report, width: usize) -> Vec<String> {
    let mut lines = findings::lines(report, trace.ranks.len(), TOP_OTHERS, false, width);
    if trace.ranks.len() == 1 && report.serving.is_none() && report.rl.is_none() {
        // The verdict on a single rank would repeat the table above and the first finding.
        lines.remove(0);
    }
    let capture = match export_directory(trace) {
        Some(directory) if trace.is_removed => directory,
        _ => &trace.path,
    };
    let argument = if capture.as_os_str().is_empty() {
        ".".into()
    } else {
        quoted(&capture.to_string_lossy())
    };
    lines.push(tr!(
        "For all findings, with evidence and advice: npu-trace report {argument}",
        argument
    ));
    lines.push(String::new());
    lines
}

fn export_directory(trace: &WrittenTrace) -> Option<&Path> {
    trace.exports.first()?.parent()
}

fn matched_collectives(outcome: &CaptureOutcome) -> Option<String> {
    let counts = outcome.collectives.as_ref()?;
    if counts.matched + counts.unmatched + counts.alone == 0 {
        return None;
    }
    let mut line = tr!(
        "Collectives: {matched} matched across ranks",
        matched = counts.matched
    );
    if counts.unmatched > 0 {
        line += &tr!(", {unmatched} not", unmatched = counts.unmatched);
    }
    if counts.alone > 0 {
        line += &tr!(", {alone} with no traced partner", alone = counts.alone);
    }
    Some(line + ".")
}

/// Says how far the clocks were moved that were aligned on this basis. `method` is the user's word for the basis.
fn clock_correction(outcome: &CaptureOutcome, basis: ClockBasis, method: &str) -> Option<String> {
    let clocks_with = |basis| outcome.clocks.iter().filter(move |clock| clock.basis == basis);
    let max_offset = clocks_with(basis)
        .map(|clock| clock.offset_ns.saturating_abs())
        .max()?;
    let max_error = clocks_with(basis).filter_map(|clock| clock.error_ns).max()?;
    let reference_host = clocks_with(ClockBasis::Reference)
        .next()
        .map_or("", |clock| &clock.host);
    Some(printable(&tr!(
        "Clocks: {count} moved by up to {time} to {reference_host}'s, within {other_time}, by {method}.",
        count = clocks_with(basis).count(),
        time = time(max_offset),
        reference_host,
        other_time = time(max_error),
        method
    )))
}

fn overhead(outcome: &CaptureOutcome, has_kernels: bool) -> String {
    let percent = 100.0 * outcome.overhead.busiest_thread_share;
    let share = if percent < 0.01 {
        phrase("under 0.01%").into()
    } else {
        tr!("about {percent}%", percent = format_args!("{percent:.2}"))
    };
    let mspti = if has_kernels {
        phrase(", and MSPTI's own")
    } else {
        ""
    };
    tr!(
        "Overhead: {share} of the busiest thread for probes{mspti}.",
        share,
        mspti
    )
}

/// Says where the trace and its export are, and how to open the trace.
fn files(trace: &WrittenTrace) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(directory) = export_directory(trace) {
        lines.push(export::line(&trace.exports, directory));
    }
    if !trace.is_removed {
        let path = printable(&trace.path.to_string_lossy());
        lines.push(tr!("Trace: {path} ({size})", path, size = size(trace.bytes)));
    }
    if !trace.outcome.is_complete() {
        lines.push(phrase("It is incomplete: see the warnings.").into());
    }
    if !trace.is_removed {
        lines.extend(viewer::how_to_open(trace));
    }
    lines
}
