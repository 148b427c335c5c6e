//! The sampler's view of one rank, and the commands that it sends there.

use serde_json::{Value, json};
use tracer_analysis::model::Diagnostic;

use super::alignment::RankEnds;
use super::settings::Measurements;
use crate::sources::bridge::TensorStep;
use crate::worker::tensors::TensorCommand;

/// A step that no job reaches.
pub const NEVER: u64 = 1 << 52;

/// The steps to sample: `first`, and each `interval` steps after it, up to and including `last`.
#[derive(Clone, Copy)]
pub struct StepPlan {
    pub first: u64,
    pub interval: u64,
    pub last: u64,
}

/// How far one rank has got, and the way to command it.
pub struct SampledRank {
    send: Box<dyn Fn(TensorCommand)>,
    /// Its reports that are not yet recorded. They collect here until the window is chosen.
    pub pending_reports: Vec<TensorStep>,
    /// What to add to its own step numbers for those of the window.
    pub offset: i64,
    unconfirmed_updates: u32,
    /// The step, by its own numbers, during which it received the last update.
    updated_in_step: u64,
    /// The newest step that it has ended, by the numbers of the window.
    pub last_ended: Option<u64>,
    /// The same by the numbers that users see. They differ after the job's own count has jumped.
    pub last_ended_as_shown: Option<u64>,
    is_stopping: bool,
    /// Nothing more is expected from it.
    pub has_ended: bool,
    pub failure: Option<Diagnostic>,
}

impl StepPlan {
    pub fn every_step_from(first: u64) -> Self {
        Self {
            first,
            interval: 1,
            last: NEVER,
        }
    }

    pub fn contains(self, step: u64) -> bool {
        (self.first..=self.last).contains(&step) && (step - self.first).is_multiple_of(self.interval)
    }

    /// The plan as tensors.py reads it, in the numbers of a rank with this offset.
    fn to_json(self, offset: i64) -> Value {
        json!({
            "first": self.first as i64 - offset,
            "interval": self.interval,
            "last": self.last as i64 - offset,
        })
    }
}

impl SampledRank {
    /// Starts sampling on a rank. Its offset is not known yet, so `plan` is in its own numbers.
    pub fn start(send: Box<dyn Fn(TensorCommand)>, measurements: &Measurements, plan: StepPlan) -> Self {
        send(TensorCommand::Start(
            json!({ "settings": measurements, "plan": plan.to_json(0) }),
        ));
        Self {
            send,
            pending_reports: Vec::new(),
            offset: 0,
            unconfirmed_updates: 0,
            updated_in_step: 0,
            last_ended: None,
            last_ended_as_shown: None,
            is_stopping: false,
            has_ended: false,
            failure: None,
        }
    }

    /// Sends new settings. Without a plan, the rank keeps the one that it has.
    pub fn update(&mut self, measurements: &Measurements, plan: Option<StepPlan>) {
        let mut update = json!({ "settings": measurements });
        if let Some(plan) = plan {
            update["plan"] = plan.to_json(self.offset);
        }
        self.unconfirmed_updates += 1;
        (self.send)(TensorCommand::Update(update));
    }

    pub fn on_update_confirmed(&mut self, own_step: u64) {
        self.unconfirmed_updates = self.unconfirmed_updates.saturating_sub(1);
        self.updated_in_step = own_step;
    }

    pub fn has_confirmed_updates(&self) -> bool {
        self.unconfirmed_updates == 0
    }

    /// The newest step that it may have run with its earlier settings, by the numbers of the window.
    pub fn last_step_before_update(&self) -> Option<u64> {
        self.last_ended
            .max(self.updated_in_step.checked_add_signed(self.offset))
    }

    /// Tells the rank to remove its hooks, unless that has been done.
    pub fn stop(&mut self) {
        if !self.is_stopping {
            self.is_stopping = true;
            (self.send)(TensorCommand::Stop);
        }
    }

    pub fn end(&mut self, failure: Option<Diagnostic>) {
        self.has_ended = true;
        self.failure = failure;
    }

    /// The ends among its pending reports.
    pub fn ends(&self) -> RankEnds<'_> {
        RankEnds {
            ends: self
                .pending_reports
                .iter()
                .filter(|report| report.has_ended)
                .collect(),
            is_final: self.has_ended,
        }
    }
}
