//! What `tensors` shows while it runs.

use std::time::{Duration, Instant};

use tracer_analysis::analysis::tensors::AnomalyRule;
use tracer_analysis::model::text::{counted, printable};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, SECOND, Time};

use crate::capture::counts_from_now;
use crate::cli::terminal;
use crate::cli::warnings::Warnings;
use crate::commands::tensors::{
    Numbering, TensorObserver, TensorSampler, TensorSamples, TensorWindow, WindowStart,
};
use crate::os::signals::Interruptions;

const NO_STEP_HINT_DELAY: Time = 5 * SECOND;
/// How often the count of steps is shown on a terminal, and how often in a log.
const TERMINAL_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Shows the progress of a run, and remembers what has been shown.
pub struct TensorProgress {
    interruptions: Interruptions,
    has_shown_window: bool,
    has_shown_hint: bool,
    /// The rules whose first anomaly has been shown.
    shown_rules: Vec<AnomalyRule>,
    shown_step_count: usize,
    step_count_shown_at: Option<Instant>,
}

impl TensorProgress {
    pub fn new(interruptions: Interruptions) -> Self {
        Self {
            interruptions,
            has_shown_window: false,
            has_shown_hint: false,
            shown_rules: Vec::new(),
            shown_step_count: 0,
            step_count_shown_at: None,
        }
    }

    fn show_new_alerts(&mut self, sampler: &TensorSampler) {
        for first in sampler.samples.alerts.firsts() {
            // Until every rank has ended the step, another rank may still report an earlier anomaly.
            if !self.shown_rules.contains(&first.rule) && sampler.has_passed(first.step) {
                self.shown_rules.push(first.rule);
                terminal::line(&printable(&format!("alert, {}: {first}", first.rule)));
            }
        }
    }

    fn show_step_count(&mut self, samples: &TensorSamples) {
        let Some(last_step) = samples.steps.last() else {
            return;
        };
        let step_count = samples.steps.len();
        let interval = if terminal::is_live() {
            TERMINAL_INTERVAL
        } else {
            LOG_INTERVAL
        };
        let is_due = self
            .step_count_shown_at
            .is_none_or(|shown_at| shown_at.elapsed() > interval);
        if step_count == self.shown_step_count || !is_due {
            return;
        }
        self.shown_step_count = step_count;
        self.step_count_shown_at = Some(Instant::now());

        let skipped = match samples.training.skipped_steps().count() {
            0 => String::new(),
            count => format!(", {count} skipped"),
        };
        let anomalies = counted(samples.alerts.count as usize, "anomaly");
        terminal::progress(&format!(
            "sampled step {last_step} ({step_count} so far{skipped}), {anomalies}"
        ));
    }
}

impl TensorObserver for TensorProgress {
    fn progress(&mut self, sampler: &TensorSampler, time_without_step: Time) {
        match &sampler.window {
            Some(window) if !self.has_shown_window => {
                self.has_shown_window = true;
                show_window(window, sampler.start);
            }
            None if !self.has_shown_hint && time_without_step > NO_STEP_HINT_DELAY => {
                self.has_shown_hint = true;
                let hint = Diagnostic::new("no step has ended in 5 s; still waiting")
                    .with_advice("If the job may be idle or hung, try `npu-trace hang`.");
                terminal::note(&terminal::with_advice(&hint));
            }
            _ => {}
        }
        self.show_new_alerts(sampler);
        self.show_step_count(&sampler.samples);
    }

    fn config_notice(&mut self, notice: &Notice) {
        show_notice(notice);
    }

    fn interruptions(&self) -> usize {
        self.interruptions.count()
    }
}

/// Shows a notice that concerns no particular rank.
pub fn show_notice(notice: &Notice) {
    let outcome = CaptureOutcome {
        notices: vec![notice.clone()],
        ..CaptureOutcome::default()
    };
    Warnings::show_all(&outcome, false);
}

fn show_window(window: &TensorWindow, start: WindowStart) {
    let first_step = window.first_step;
    let count_owner = match &window.numbering {
        Numbering::Job { owner } => Some(owner.as_str()),
        Numbering::Attach => None,
    };
    let numbering = match count_owner {
        Some(owner) => format!("by {owner} count"),
        None => "counted from now".into(),
    };
    terminal::line(&printable(&format!(
        "Sampling from step {first_step}, {numbering}."
    )));

    if let WindowStart::AfterSteps(steps) = start {
        let current_step = first_step.saturating_sub(steps) + 1;
        if let Some(hint) = counts_from_now(steps, count_owner.map(|owner| (current_step, owner))) {
            show_notice(&hint);
        }
    }
}
