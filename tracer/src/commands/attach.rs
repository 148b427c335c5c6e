//! `attach`: captures the same window on every rank of a job, into one trace.
//!
//! On this host, steps go straight to the trace's writer, so that `FILE.partial` survives a kill. Another host
//! streams a trace of its own ranks into a temporary file, and those are merged when all have ended.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use tracer_analysis::merge::{Selection, TracePart, TraceWriter, merge};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, Provenance};

use super::captures::Captures;
use crate::capture::group::{CaptureGroup, CaptureObserver, RankOutcome, WindowRule};
use crate::capture::{CaptureOptions, CaptureStatus, Recorder, StartMode, StopReason};
use crate::hosts::{HostEvent, Hosts, Session};
use crate::target::Trainer;
use crate::worker::capture::{Capture, CaptureOutput, CaptureReply};

/// What is to be captured.
pub struct Attach<'a> {
    /// In order of rank.
    pub trainers: &'a [Trainer],
    pub options: CaptureOptions,
    pub provenance: Provenance,
}

/// The user's side of `attach`.
pub trait AttachObserver: CaptureObserver {
    /// The hosts' traces have arrived, and are about to be merged.
    fn merging(&mut self);
    /// What to try when no step has ended, unless the user has seen that already.
    fn advice_not_yet_shown(&self, status: &CaptureStatus) -> String;
}

/// A capture whose steps have all been written.
pub struct Attached {
    /// The caller finishes the trace, with the outcome.
    pub writer: TraceWriter,
    pub outcome: CaptureOutcome,
    pub probe_removal: ProbeRemoval,
}

/// The removal of the probes from this host's ranks. It can take seconds, so it goes on while the result is shown.
pub struct ProbeRemoval(Option<Session<Capture>>);

/// What has arrived from one host.
#[derive(Default)]
struct HostTrace {
    /// `None` if the host sends no trace.
    file: Option<File>,
    is_over: bool,
    /// Why the trace is incomplete.
    failure: Option<Diagnostic>,
}

/// If it fails, the writer's file is removed.
pub fn run(
    mut attach: Attach,
    hosts: Hosts,
    mut writer: TraceWriter,
    observer: &mut dyn AttachObserver,
) -> Result<Attached> {
    let rule = attach.settle_options(&hosts);
    let result;
    if hosts.is_local() {
        let mut recorder = Recorder::start(writer)?;
        result = attach.capture_into(&mut recorder, &hosts, rule, observer);
        writer = recorder.stop()?;
    } else {
        result = attach.capture_and_merge(&mut writer, hosts, rule, observer);
    }
    match result {
        Ok((outcome, probe_removal)) => Ok(Attached {
            writer,
            outcome,
            probe_removal,
        }),
        Err(error) => {
            writer.discard();
            Err(error)
        }
    }
}

/// Captures into a trace that each host keeps. It returns when the last probe is out, so the hosts are free again.
pub fn run_and_keep(
    mut attach: Attach,
    hosts: &Hosts,
    max_bytes_per_rank: u64,
    observer: &mut dyn AttachObserver,
) -> Result<CaptureOutcome> {
    let rule = attach.settle_options(hosts);
    let mut session = hosts.start(attach.trainers, |_, trainers| Capture {
        options: attach.options.clone(),
        output: CaptureOutput::Kept {
            provenance: attach.provenance.clone(),
            max_bytes: max_bytes_per_rank * trainers.len() as u64,
        },
        trainers,
    })?;
    session.give_up_slow_hosts();
    let mut traces: Vec<HostTrace> = session.hosts.iter().map(|_| HostTrace::default()).collect();
    let mut captures = attach.captures(session, rule);
    let followed = follow(&mut captures, &mut traces, observer);
    let mut outcome = captures.group.outcome_of(0..attach.trainers.len());
    outcome.notices.extend(captures.group.alignment_notice());
    ProbeRemoval(Some(captures.session)).wait();
    followed.map(|()| outcome)
}

impl Attach<'_> {
    /// Sets the options that depend on which ranks are captured together.
    fn settle_options(&mut self, hosts: &Hosts) -> WindowRule {
        let rule = self.window_rule(hosts);
        if matches!(rule, WindowRule::Agreed { .. }) {
            self.options.start = StartMode::Agreed;
        }
        self.options.servers_follow = self.trainers.iter().any(|trainer| !trainer.rank.is_server());
        self.options.group_size = self.trainers.len();
        rule
    }

    fn window_rule(&self, hosts: &Hosts) -> WindowRule {
        if self.trainers.len() == 1 {
            WindowRule::Independent
        } else if self.options.python.counts_by_job {
            WindowRule::ByJobStep
        } else {
            WindowRule::Agreed {
                clock_error: hosts.clock_error(),
            }
        }
    }

    fn captures(&self, session: Session<Capture>, rule: WindowRule) -> Captures<Capture> {
        let mut captures = Captures::new(session, self.trainers, rule);
        for (index, trainer) in self.trainers.iter().enumerate() {
            if self.options.is_follower(&trainer.rank) {
                captures.group.make_follower(index);
            }
        }
        captures
    }

    fn capture_into(
        &self,
        recorder: &mut Recorder,
        hosts: &Hosts,
        rule: WindowRule,
        observer: &mut dyn AttachObserver,
    ) -> Result<(CaptureOutcome, ProbeRemoval)> {
        let session = hosts.start(self.trainers, |_, trainers| {
            let sinks = trainers
                .iter()
                .map(|trainer| recorder.sink(trainer.rank.rank))
                .collect();
            Capture {
                trainers,
                options: self.options.clone(),
                output: CaptureOutput::Sinks(sinks),
            }
        })?;
        let mut captures = self.captures(session, rule);
        follow(&mut captures, &mut [HostTrace::default()], observer)?;

        let mut outcome = captures.group.outcome_of(0..self.trainers.len());
        outcome.notices.extend(captures.group.alignment_notice());
        Ok((outcome, ProbeRemoval(Some(captures.session))))
    }

    fn capture_and_merge(
        &self,
        writer: &mut TraceWriter,
        hosts: Hosts,
        rule: WindowRule,
        observer: &mut dyn AttachObserver,
    ) -> Result<(CaptureOutcome, ProbeRemoval)> {
        hosts.release_unused(self.trainers);
        let mut traces = Vec::new();
        for _ in 0..hosts.count_with(self.trainers) {
            let file = writer
                .scratch_file()
                .context("cannot make a temporary file beside the trace")?;
            traces.push(HostTrace {
                file: Some(file),
                ..HostTrace::default()
            });
        }
        let bytes_per_rank = writer.max_bytes() / self.trainers.len() as u64;
        let session = hosts.start(self.trainers, |_, trainers| {
            self.streamed(trainers, bytes_per_rank)
        })?;
        let mut captures = self.captures(session, rule);
        follow(&mut captures, &mut traces, observer)?;
        drop(hosts);

        observer.merging();
        // The first part is that of the lowest rank's host, and the trace is on its clock.
        let mut parts = Vec::new();
        for (host, trace) in traces.into_iter().enumerate() {
            parts.push(self.part(&captures, host, trace)?);
        }
        let mut outcome = merge(&parts, &Selection::default())?.write(writer)?;
        outcome.notices.extend(captures.group.alignment_notice());
        Ok((outcome, ProbeRemoval(None)))
    }

    fn streamed(&self, trainers: Vec<Trainer>, bytes_per_rank: u64) -> Capture {
        let mut options = self.options.clone();
        if let Some(profiler) = &mut options.python.profiler {
            profiler.destination = None;
        }
        let max_bytes = bytes_per_rank * trainers.len() as u64;
        Capture {
            trainers,
            options,
            output: CaptureOutput::Chunks {
                provenance: self.provenance.clone(),
                max_bytes,
            },
        }
    }

    fn part(&self, captures: &Captures<Capture>, host: usize, trace: HostTrace) -> Result<TracePart> {
        let host = &captures.session.hosts[host];
        let file = trace.file.context("a host's trace has no file")?;
        // The head is sent in one piece, before anything else.
        if file.metadata()?.len() == 0 {
            TraceWriter::streaming_to(Box::new(file.try_clone()?), u64::MAX, &self.provenance)?;
        }
        let mut part = TracePart::new(host.name.clone(), file);
        part.clock = Some((host.clock.offset, host.clock.error));
        part.has_aligned_steps = true;
        part.outcome
            .merge(captures.group.outcome_of(host.trainers.iter().copied()));

        // If its ranks had all ended before the host was lost, nothing has said so yet.
        let is_reported = part
            .outcome
            .notices
            .iter()
            .any(|notice| notice.kind == NoticeKind::RankFailed);
        if let Some(failure) = trace.failure.filter(|_| !is_reported) {
            let ranks = host.trainers.iter().map(|index| self.trainers[*index].rank.rank);
            part.outcome
                .notices
                .push(Notice::warning(NoticeKind::RankFailed, failure).for_ranks(ranks));
        }
        Ok(part)
    }
}

impl ProbeRemoval {
    /// Returns when the last probe is out.
    pub fn wait(self) {
        if let Some(mut session) = self.0 {
            while session.receive().is_some() {}
        }
    }
}

impl HostTrace {
    fn store(&mut self, chunk: &str) -> Result<()> {
        let file = self.file.as_mut().context("it answered out of turn")?;
        file.write_all(&BASE64_STANDARD.decode(chunk)?)
            .context("cannot store its trace")
    }
}

/// Coordinates the captures until every host has delivered its steps or has failed.
fn follow(
    captures: &mut Captures<Capture>,
    traces: &mut [HostTrace],
    observer: &mut dyn AttachObserver,
) -> Result<()> {
    while traces.iter().any(|trace| !trace.is_over) {
        let Some((host, event)) = captures.poll(observer) else {
            continue;
        };
        let trace = &mut traces[host];
        let failure = match event {
            _ if trace.is_over => None,
            HostEvent::Reply(CaptureReply::Event(event)) => {
                captures.on_event(host, event, observer);
                None
            }
            HostEvent::Reply(CaptureReply::Chunk(chunk)) => {
                trace.store(&chunk).err().map(|error| Diagnostic::of(&error))
            }
            HostEvent::Reply(CaptureReply::Finished) | HostEvent::Done => {
                trace.is_over = true;
                captures.fail_host(host, &"it never ended".into(), observer);
                None
            }
            HostEvent::Failed(error) => Some(error),
        };
        if let Some(error) = failure {
            let error = lost(&captures.session.hosts[host].name, trace, error);
            captures.fail_host(host, &error, observer);
            captures.session.hosts[host].abandon();
            trace.is_over = true;
            trace.failure = Some(error);
        }
    }
    observer.progress(&captures.group);
    captures.group.check_any_traced()?;
    check_window_opened(&captures.group, observer)
}

fn lost(host: &str, trace: &HostTrace, error: Diagnostic) -> Diagnostic {
    let advice = match trace.file {
        Some(_) => "The trace has what had arrived. The job is not affected.",
        None => "The job is not affected.",
    };
    Diagnostic::new(format!("lost {host} during the capture"))
        .with_advice(advice)
        .because_of(error)
}

/// A time-out with nothing to show is a failure.
fn check_window_opened(group: &CaptureGroup, observer: &dyn AttachObserver) -> Result<()> {
    let mut outcomes = group.ranks.iter().flat_map(|handle| &handle.outcome);
    let has_timed_out =
        outcomes.any(|outcome| matches!(outcome, RankOutcome::Ended(_, Some(StopReason::TimedOut))));
    let statuses: Vec<&CaptureStatus> = group.ranks.iter().flat_map(|handle| &handle.status).collect();
    if has_timed_out
        && statuses
            .iter()
            .all(|status| status.position.window_start.is_none())
    {
        let advice = statuses
            .first()
            .map(|status| observer.advice_not_yet_shown(status))
            .unwrap_or_default();
        bail!(
            Diagnostic::new("the window never opened, so there is no trace")
                .with_advice(advice)
                .with_advice("To wait longer, raise --timeout.")
        );
    }
    Ok(())
}
