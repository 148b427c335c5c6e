//! Gets the summaries of all ranks from the traces that their hosts keep, and then a trace of a few ranks.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use tracer_analysis::analysis::{RankSummary, Summary};
use tracer_analysis::merge::{HostOutline, Selection, SummaryPlan, TracePart, TraceWriter, merge};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance, Rank};
use tracer_analysis::render::report::AnalysedCapture;

use super::answers;
use crate::hosts::Hosts;
use crate::target::Trainer;
use crate::worker::kept_trace::{SendOutline, SendRanks, SendSummaries, SummaryReply};

/// The trace has at most this many of the ranks that are named, and a peer of each.
const MAX_NAMED_RANKS: usize = 4;
/// A job on one host keeps all its ranks in the trace, up to this many.
const MAX_RANKS_OF_WHOLE_TRACE: usize = 16;

/// Returns the summaries in order of rank. The outcome gets the clocks, and the hosts that have failed.
pub fn of_all_ranks(
    hosts: &Hosts,
    trainers: &[Trainer],
    outcome: &mut CaptureOutcome,
) -> Result<Vec<RankSummary>> {
    let trainers = hosts.still_reached(trainers);
    let mut session = hosts.start(&trainers, |_, _| SendOutline)?;
    let mut outlines: Vec<HostOutline> = session.hosts.iter().map(|_| HostOutline::default()).collect();
    let failures = answers::collect(&mut session, &trainers, |host, outline| {
        outlines[host] = outline;
        Ok(())
    });
    let clocks = session
        .hosts
        .iter()
        .map(|host| (host.clock.offset, host.clock.error));
    let plan = SummaryPlan::of(outlines.into_iter().zip(clocks).collect())?;
    outcome.merge(plan.outcome);
    if let Some(steps) = &plan.steps {
        let text = format!(
            "the job is so large that the analysis has only {}",
            steps.labelled("step")
        );
        outcome.notices.push(Notice::note(NoticeKind::StepsLeftOut, text));
    }

    // The same trainers give the same order of hosts.
    let mut offsets = plan.offsets.into_iter();
    let mut session = hosts.start(&trainers, |_, _| SendSummaries {
        steps: plan.steps.clone(),
        offset: offsets.next().unwrap_or(0),
    })?;
    let mut packed = vec![Vec::new(); session.hosts.len()];
    let mut ranks = Vec::with_capacity(trainers.len());
    let mut received_bytes = 0;
    let mut later_failures = answers::collect(&mut session, &trainers, |host, reply| {
        match reply {
            SummaryReply::Chunk(chunk) => BASE64_STANDARD.decode_vec(chunk, &mut packed[host])?,
            SummaryReply::Rank(rank) => {
                received_bytes += packed[host].len();
                let summary = Summary::unpack(&std::mem::take(&mut packed[host]))?;
                ranks.push(RankSummary { rank: *rank, summary });
            }
        }
        Ok(())
    });
    log::info!("received {received_bytes} bytes of summaries");
    later_failures.retain(|later| failures.iter().all(|earlier| earlier.ranks != later.ranks));
    let first_failure = failures
        .iter()
        .chain(&later_failures)
        .next()
        .map(|notice| notice.diagnostic.clone());
    ensure!(
        !ranks.is_empty(),
        first_failure.unwrap_or(Diagnostic::new("no rank was recorded"))
    );
    outcome.notices.extend(failures.into_iter().chain(later_failures));
    ranks.sort_by_cached_key(|summary| (summary.rank.rank, summary.rank.pid));
    Ok(ranks)
}

/// The first of the named ranks, with a healthy peer of each. With none named, it is the rank of the first finding.
pub fn ranks_to_show<'a>(capture: &'a AnalysedCapture, named: &[u32]) -> Vec<&'a Rank> {
    let AnalysedCapture { ranks, report, .. } = capture;
    let is_on_one_host = ranks
        .iter()
        .all(|summary| summary.rank.host == ranks[0].rank.host);
    if is_on_one_host && ranks.len() <= MAX_RANKS_OF_WHOLE_TRACE {
        return ranks.iter().map(|summary| &summary.rank).collect();
    }
    let worst = report.findings.first().and_then(|finding| finding.rank);
    let mut shown: Vec<u32> = named.to_vec();
    shown.sort_by_key(|rank| Some(*rank) != worst);
    shown.truncate(MAX_NAMED_RANKS);
    if shown.is_empty() {
        shown.extend(worst.or(ranks.first().map(|first| first.rank.rank)));
    }
    let peers: Vec<u32> = shown
        .iter()
        .filter_map(|rank| report.healthy_peer(ranks, *rank))
        .collect();
    let all = ranks.iter().map(|summary| &summary.rank);
    all.filter(|rank| shown.contains(&rank.rank) || peers.contains(&rank.rank))
        .collect()
}

/// Writes the trace of these ranks. Returns its path, and a notice for each host that did not send its part.
pub fn fetch_trace(
    hosts: &Hosts,
    trainers: &[Trainer],
    ranks: &[&Rank],
    capture: &AnalysedCapture,
    path: &Path,
    provenance: &Provenance,
) -> Result<(PathBuf, Vec<Notice>)> {
    // A capture may have given a process another rank than discovery did.
    let rank_of = |trainer: &Trainer| {
        let is_same = |rank: &&&Rank| rank.pid == trainer.rank.pid && rank.host == trainer.rank.host;
        ranks.iter().find(is_same).map(|rank| rank.rank)
    };
    let wanted: Vec<Trainer> = trainers
        .iter()
        .filter(|trainer| rank_of(trainer).is_some())
        .cloned()
        .collect();
    let mut writer = TraceWriter::create(path, u64::MAX, provenance)?;
    let mut fetch = || {
        let mut session = hosts.start(&wanted, |_, trainers| SendRanks {
            ranks: trainers.iter().filter_map(rank_of).collect(),
        })?;
        let mut parts = Vec::new();
        for host in &session.hosts {
            let mut part = TracePart::new(host.name.clone(), writer.scratch_file()?);
            part.clock = Some((host.clock.offset, host.clock.error));
            part.has_aligned_steps = true;
            parts.push(part);
        }
        let failures = answers::collect(&mut session, &wanted, |host, chunk| {
            Ok(parts[host].file.write_all(&BASE64_STANDARD.decode(chunk)?)?)
        });
        parts.retain(|part| part.file.metadata().is_ok_and(|metadata| metadata.len() > 0));
        ensure!(!parts.is_empty(), "no host has sent its trace");
        let outcome = merge(&parts, &Selection::default())?.write(&mut writer)?;
        anyhow::Ok((outcome, failures))
    };
    match fetch() {
        Ok((mut outcome, failures)) => {
            let of_shown = capture.outcome.notices.iter().cloned().filter_map(|mut notice| {
                let is_about_job = notice.ranks.is_empty();
                notice
                    .ranks
                    .retain(|number| ranks.iter().any(|rank| rank.rank == *number));
                (is_about_job || !notice.ranks.is_empty()).then_some(notice)
            });
            outcome.notices.extend(of_shown.chain(failures.clone()));
            let trace = writer.finish_with_report(outcome, &capture.report, &capture.ranks)?;
            Ok((trace.path, failures))
        }
        Err(error) => {
            writer.discard();
            Err(error)
        }
    }
}
