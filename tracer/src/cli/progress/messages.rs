//! The words in which a capture's progress is shown.

use std::collections::BTreeSet;

use tracer_analysis::model::text::printable;
use tracer_analysis::model::{RangeSet, Rank, SECOND, Time, quantity};

use crate::capture::assemble::WindowLength;
use crate::capture::{CaptureOptions, CapturePhase, CaptureStatus};

const MAX_RANGE_NAMES: usize = 6;

/// How the user asked for steps to be recognised and counted, which the messages depend on.
pub struct StepSettings {
    /// The value of `--step-marker`.
    marker: Option<String>,
    /// The time from which steps are counted, if that is not the attach.
    pub start_time: Option<Time>,
    counts_by_job: bool,
}

/// Names the ranks that are being traced, of which there is at least one, and the versions of the first.
pub fn attached(ranks: &[&Rank]) -> String {
    let numbers: RangeSet = ranks.iter().map(|rank| rank.rank.into()).collect();
    let hosts: BTreeSet<&String> = ranks.iter().map(|rank| &rank.host).collect();
    let mut text = if let [only] = ranks {
        format!("Attached to pid {}: rank {}", only.pid, only.rank)
    } else if numbers.count() < ranks.len() as u64 {
        format!("Attached to {} processes", ranks.len())
    } else if hosts.len() == 1 {
        format!("Attached to ranks {numbers}")
    } else {
        format!("Attached to ranks {numbers} on {} hosts", hosts.len())
    };
    for (name, version) in &ranks[0].versions {
        text += &format!(", {name} {version}");
    }
    printable(&text)
}

impl StepSettings {
    pub fn of(options: &CaptureOptions) -> Self {
        Self {
            marker: options.step_marker.clone(),
            start_time: options.start_time,
            counts_by_job: options.python.counts_by_job,
        }
    }

    /// Says what ends a step of this rank, and how its steps are numbered.
    pub fn step_rule(&self, rank: &Rank, status: &CaptureStatus) -> String {
        let marker = match &self.marker {
            _ if status.engine.is_some() => "each batch of the engine".into(),
            Some(marker) => printable(marker),
            None if status.actor.is_some_and(|actor| actor.may_update) => "the update of the policy".into(),
            None if rank.versions.contains_key("mindspore") => "a backward pass's or a graph's start".into(),
            None => "the optimizer's step".into(),
        };
        let numbering = if self.counts_by_job {
            "have the job's own numbers"
        } else if self.start_time.is_some() {
            "are counted from the time given: that is in step 0"
        } else {
            "are counted from now: this is step 0"
        };
        format!("Steps end with {marker}, and {numbering}.")
    }

    /// Advice, on several lines, for a rank that ends no step.
    pub fn no_step_advice(&self, status: &CaptureStatus) -> String {
        let mut lines = Vec::from_iter(self.likely_cause(status));
        let range_names = &status.hints.range_names;
        if !range_names.is_empty() && status.position.step_time.is_none() {
            let names: Vec<String> = range_names
                .iter()
                .take(MAX_RANGE_NAMES)
                .map(|name| printable(name))
                .collect();
            lines.push(format!("Ranges seen: {}", names.join(", ")));
        }
        if status.engine.is_none() {
            lines.push(
                "For inference or a custom loop, name what ends a step with --step-marker RANGE, \
                 py:FUNCTION, engine:NAME or LIBRARY:SYMBOL, or record by time with --duration 5s."
                    .into(),
            );
        }
        lines.push(
            "If it may be hung, `npu-trace hang` with the same selectors says where, and on which rank."
                .into(),
        );
        lines.join("\n")
    }

    fn likely_cause(&self, status: &CaptureStatus) -> Option<String> {
        let hints = &status.hints;
        let python_function = self
            .marker
            .as_deref()
            .and_then(|marker| marker.strip_prefix("py:"));
        if let Some(engine) = status.engine {
            let cause = if engine.is_waiting {
                "has no request"
            } else {
                "has requests, and may be stuck"
            };
            Some(format!("The server {cause}."))
        } else if status.position.step_time.is_some() {
            Some("Steps came before: the job may be evaluating, saving a checkpoint, or stuck.".into())
        } else if let Some(function) = python_function {
            Some(format!(
                "No call of {} has been seen. It may be called through a reference that was taken earlier, or \
                 inside torch.compile. Name a function that it calls.",
                printable(function)
            ))
        } else if status.actor.is_some_and(|actor| actor.may_update) {
            Some("A step of reinforcement learning can take many minutes, most of them in generation.".into())
        } else if hints.idle_optimizers > 0 && hints.backward_passes == 0 {
            Some("The optimizer runs with no backward pass. Try: --step-marker Optimizer.step".into())
        } else if hints.backward_passes > 0 && self.marker.is_none() {
            Some(
                "Backward passes are running, so steps may just be long, or the optimizer compiled. \
                 Try: --step-marker backward"
                    .into(),
            )
        } else {
            None
        }
    }

    /// Says in a few words what a rank's capture is doing.
    pub fn activity(&self, status: &CaptureStatus) -> String {
        match status.phase {
            CapturePhase::Waiting => self.waiting(status),
            CapturePhase::Recording => recording(status),
            CapturePhase::Draining => "waiting for the last records".into(),
            CapturePhase::Writing => "writing".into(),
        }
    }

    fn waiting(&self, status: &CaptureStatus) -> String {
        let position = &status.position;
        let first_step = status.window.first_step;
        if let Some(start_time) = self.start_time.filter(|time| *time > status.now) {
            format!(
                "waiting {} s for the time to start at",
                (start_time - status.now) / SECOND + 1
            )
        } else if status.is_idle() {
            "waiting for a request".into()
        } else if position.is_held_back {
            "recording, and lining up the ranks' steps".into()
        } else if first_step == 0 {
            "arming".into()
        } else if position.steps_ended == 0 {
            "waiting for the step under way to end".into()
        } else {
            let mut text = format!("waiting: step {} of {first_step}", position.steps_ended);
            if let Some(step_time) = position.step_time {
                text += &format!(", {} a step", quantity::time(step_time));
            }
            text
        }
    }
}

fn recording(status: &CaptureStatus) -> String {
    let position = &status.position;
    let first_step = status.window.first_step;
    match status.window.length {
        WindowLength::Steps(count) => {
            let nth = (position.steps_ended.saturating_sub(first_step) + 1).min(count);
            format!("recording step {} ({nth} of {count})", first_step + nth - 1)
        }
        WindowLength::WHOLE_JOB => "recording".into(),
        WindowLength::Time(length) => {
            let elapsed = position
                .window_start
                .map_or(0, |start| (status.now - start).min(length));
            format!(
                "recording: {} of {} s",
                elapsed / SECOND,
                length as f64 / SECOND as f64
            )
        }
    }
}
