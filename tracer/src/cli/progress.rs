//! Shows a capture as it runs, by the rank that is furthest behind, and passes on the user's wish to stop it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_analysis::model::{MILLISECOND, Notice, RangeSet, SECOND, Time, quantity};

use super::terminal;
use super::warnings::Warnings;
use crate::capture::assemble::WindowLength;
use crate::capture::group::{CaptureGroup, CaptureObserver, RankHandle};
use crate::capture::{CaptureOptions, CapturePhase, CaptureStatus};
use crate::commands::attach::AttachObserver;
use crate::os::signals::Interruptions;

/// How long without a step before the user is told what else to try.
const HINT_AFTER: Time = 3 * SECOND;
/// The ranks' notices are gathered for this long, so that equal ones are shown as one.
const GATHERING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Progress {
    pub warnings: Warnings,
    interruptions: Interruptions,
    /// What the user named with `--step-marker`.
    marker: Option<String>,
    start_time: Option<Time>,
    counts_by_job: bool,
    /// The terminal is the job's, and gets nothing but notices.
    is_quiet: bool,
    has_announced: bool,
    started_at: Option<Time>,
    shown: Option<(CapturePhase, String, Time)>,
    gathering_since: Option<Instant>,
    has_hinted: bool,
}

impl Progress {
    pub fn new(options: &CaptureOptions) -> Self {
        let counts_by_job = options.python.counts_by_job;
        Self {
            marker: options.step_marker.clone(),
            start_time: options.start_time,
            counts_by_job,
            ..Self::default()
        }
    }

    pub fn beside_job(options: &CaptureOptions) -> Self {
        Self {
            is_quiet: true,
            ..Self::new(options)
        }
    }

    /// From here on, Ctrl-C, SIGTERM and a SIGHUP that is not ignored finish the trace instead of ending the process.
    pub fn catch_interruptions(&self) -> Result<()> {
        Ok(self.interruptions.catch()?)
    }

    fn announce(&mut self, attached: &[(&RankHandle, &CaptureStatus)]) {
        let (rank, status) = (&attached[0].0.rank, attached[0].1);
        let versions: String = rank
            .versions
            .iter()
            .map(|(name, version)| format!(", {name} {version}"))
            .collect();
        let hosts = BTreeSet::from_iter(attached.iter().map(|(member, _)| &member.rank.host)).len();
        let ranks: RangeSet = attached
            .iter()
            .map(|(member, _)| member.rank.rank.into())
            .collect();
        terminal::line(&terminal::printable(&match (attached.len(), hosts) {
            (1, _) => format!("Attached to pid {}: rank {}{versions}", rank.pid, rank.rank),
            (count, _) if ranks.count() < count as u64 => format!("Attached to {count} processes{versions}"),
            (_, 1) => format!("Attached to ranks {ranks}{versions}"),
            _ => format!("Attached to ranks {ranks} on {hosts} hosts{versions}"),
        }));
        if !status.window.is_by_time() {
            let usual = if rank.versions.contains_key("mindspore") {
                "a backward pass's or a graph's start"
            } else {
                "the optimizer's step"
            };
            let marker = terminal::printable(self.marker.as_deref().unwrap_or(usual));
            let numbers = match (self.counts_by_job, self.start_time) {
                (true, _) => "have the job's own numbers",
                (_, Some(_)) => "are counted from the time given: that is in step 0",
                (_, None) => "are counted from now: this is step 0",
            };
            terminal::line(&format!("Steps end with {marker}, and {numbers}."));
        }
        self.has_announced = true;
    }

    fn hint(&mut self, status: &CaptureStatus, whose: &str, waited: Time) {
        let position = status.position;
        // Optimizers that run with no backward pass keep moving the end of one endless step.
        let is_stepping = position.step_time.is_some() || status.hints.backward_passes > 0;
        let last_end = position.last_step_end.filter(|_| is_stepping);
        let quiet = last_end.map_or(waited, |end| status.now - end);
        // Once a step has been seen, only a silence far longer than a step is news.
        let usual = last_end.map_or(0, |_| position.step_time.map_or(30 * SECOND, |step| 5 * step));
        if quiet > HINT_AFTER.max(usual) {
            let (seconds, advice) = (quiet / SECOND, self.what_to_try(status));
            terminal::note(&format!(
                "no step has ended in the last {seconds} s{whose}; still waiting\n{advice}"
            ));
            self.has_hinted = true;
        }
    }

    fn what_to_try(
        &self,
        CaptureStatus {
            position,
            hints: signs,
            ..
        }: &CaptureStatus,
    ) -> String {
        let mut lines = Vec::new();
        if position.step_time.is_some() {
            lines.push("Steps came before: the job may be evaluating, saving a checkpoint, or stuck.".into());
        } else if let Some(function) = self.marker.as_deref().and_then(|it| it.strip_prefix("py:")) {
            lines.push(format!(
                "No call of {} has been seen. It may be called through a reference that was taken earlier, as Ray's \
                 actors' methods are, or inside torch.compile. Name a function that it calls.",
                terminal::printable(function)
            ));
        } else if signs.idle_optimizers > 0 && signs.backward_passes == 0 {
            lines.push("The optimizer runs with no backward pass. Try: --step-marker Optimizer.step".into());
        } else if signs.backward_passes > 0 && self.marker.is_none() {
            lines.push(
                "Backward passes are running, so steps may just be long, or the optimizer compiled. Try: --step-marker backward".into(),
            );
        }
        if !signs.range_names.is_empty() && position.step_time.is_none() {
            let names: Vec<String> = signs
                .range_names
                .iter()
                .take(6)
                .map(|name| terminal::printable(name))
                .collect();
            lines.push(format!("Ranges seen: {}", names.join(", ")));
        }
        lines.push(
            "For inference or a custom loop, name what ends a step with --step-marker RANGE, \
             py:FUNCTION or LIBRARY:SYMBOL, or record by time with --duration 5s."
                .into(),
        );
        lines.push(
            "If it may be hung, `npu-trace hang` with the same selectors says where, and on which rank."
                .into(),
        );
        lines.join("\n")
    }

    fn describe(
        &self,
        CaptureStatus {
            phase,
            now,
            window: extent,
            position,
            ..
        }: &CaptureStatus,
    ) -> String {
        let step = position.steps_ended;
        match (phase, extent.length, self.start_time.filter(|time| time > now)) {
            (CapturePhase::Waiting, _, Some(time)) => {
                format!("waiting {} s for the time to start at", (time - now) / SECOND + 1)
            }
            (CapturePhase::Waiting, ..) if position.is_held_back => {
                "recording, and lining up the ranks' steps".into()
            }
            (CapturePhase::Waiting, ..) if extent.first_step == 0 => "arming".into(),
            (CapturePhase::Waiting, ..) if step == 0 => "waiting for the step under way to end".into(),
            (CapturePhase::Waiting, ..) => {
                let pace = position
                    .step_time
                    .map(|time| format!(", {} a step", quantity::time(time)));
                format!(
                    "waiting: step {step} of {}{}",
                    extent.first_step,
                    pace.unwrap_or_default()
                )
            }
            (CapturePhase::Recording, WindowLength::Steps(count), _) => {
                let nth = (step.saturating_sub(extent.first_step) + 1).min(count);
                format!(
                    "recording step {} ({nth} of {count})",
                    extent.first_step + nth - 1
                )
            }
            (CapturePhase::Recording, WindowLength::Time(length), _) => {
                let elapsed = position.window_start.map_or(0, |start| (now - start).min(length));
                format!("recording: {} of {} s", elapsed / SECOND, length as f64 / 1e9)
            }
            (CapturePhase::Draining, ..) => "waiting for the last records".into(),
            (CapturePhase::Writing, ..) => "writing".into(),
        }
    }

    /// A log gets each phase, and within one a line now and then.
    fn show(&mut self, phase: CapturePhase, text: String, now: Time, waited: Time) {
        let pause = if terminal::is_live() {
            50 * MILLISECOND
        } else {
            SECOND.max(waited / 10)
        };
        let is_due = |(last_phase, last_text, at): &(CapturePhase, String, Time)| {
            *last_phase != phase || (*last_text != text && now - at > pause)
        };
        if self.shown.as_ref().is_none_or(is_due) {
            terminal::progress(&text);
            self.shown = Some((phase, text, now));
        }
    }
}

impl CaptureObserver for Progress {
    fn progress(&mut self, team: &CaptureGroup) {
        let members = || team.ranks.iter().filter(|member| !member.is_ignored);
        let attached: Vec<(&RankHandle, &CaptureStatus)> = members()
            .filter_map(|it| Some((it, it.status.as_ref()?)))
            .collect();
        let attaching = members()
            .filter(|it| it.status.is_none() && it.outcome.is_none())
            .count();
        if !self.is_quiet && !self.has_announced && attaching == 0 && !attached.is_empty() {
            self.announce(&attached);
        }
        self.warnings.names_ranks = members().count() > 1;
        let has_gathered = |since: &mut Instant| {
            since.elapsed() > GATHERING || (!self.warnings.names_ranks && self.has_announced)
        };
        if self.gathering_since.take_if(has_gathered).is_some() && self.warnings.flush() {
            self.shown.take_if(|_| terminal::is_live());
        }

        let going = attached.iter().filter(|(member, _)| member.outcome.is_none());
        let behind =
            going.min_by_key(|(_, it)| (it.phase, it.position.steps_ended, it.position.last_step_end));
        let Some((member, status)) = behind.filter(|_| !self.is_quiet) else {
            return;
        };
        let waited = status.now
            - self
                .start_time
                .unwrap_or(*self.started_at.get_or_insert(status.now));
        if attaching > 0 {
            return self.show(
                CapturePhase::Waiting,
                format!("attaching: {} of {} ranks", attached.len(), members().count()),
                status.now,
                waited,
            );
        }
        let are_others_ahead = attached.iter().any(|(_, other)| other.phase > status.phase);
        let whose = if are_others_ahead {
            format!(" on rank {} of {}", member.rank.rank, member.rank.host)
        } else {
            String::new()
        };
        let awaits_step = match status.phase {
            CapturePhase::Waiting => status.window.first_step > 0,
            CapturePhase::Recording => matches!(status.window.length, WindowLength::Steps(_)),
            CapturePhase::Draining | CapturePhase::Writing => false,
        };
        if awaits_step && !self.has_hinted && self.start_time.is_none_or(|time| time < status.now) {
            self.hint(status, &whose, waited);
        }
        let text = self.describe(status) + if terminal::is_live() { &whose } else { "" };
        self.show(status.phase, text, status.now, waited);
    }

    fn notice(&mut self, notice: &Notice) {
        self.warnings.add(notice);
        self.gathering_since.get_or_insert_with(Instant::now);
    }

    fn interruptions(&self) -> usize {
        self.interruptions.count()
    }
}

impl AttachObserver for Progress {
    fn merging(&mut self) {
        terminal::progress("merging");
    }

    fn untold_advice(&self, status: &CaptureStatus) -> String {
        let is_untold = !self.has_hinted && status.position.step_time.is_none();
        if is_untold {
            self.what_to_try(status)
        } else {
            String::new()
        }
    }
}
