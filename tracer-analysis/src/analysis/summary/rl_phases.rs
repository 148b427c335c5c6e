//! What is kept of a rank's phases of reinforcement learning.

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::rl::{self, PhaseSpan, RlPhase};
use crate::model::{Category, Span, StepData, phase};

/// The phases that one rank's capture has seen, and the steps that hold them.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub struct RlPhases {
    /// The phases of the rank, and of the controllers that were recorded with it.
    pub spans: Vec<PhaseSpan>,
    /// The number and the time of each whole step that has phases.
    pub steps: Vec<(u64, Span)>,
    /// From the start of the rank's recording to its end.
    pub recorded: Option<Span>,
}

impl RlPhases {
    /// Adds a step. If it is whole and has an update, this returns that update as a step of its own.
    pub fn add(&mut self, step: &StepData) -> Option<StepData> {
        self.recorded = Some((self.recorded.map_or(step.start, |(start, _)| start), step.end));
        let phases = rl::phases(step);
        for interruption in [RlPhase::Evaluation, RlPhase::Checkpoint] {
            let spans = phase::spans(step, &[interruption.name()]);
            self.spans.extend(spans.iter().map(|span| PhaseSpan {
                phase: interruption,
                span,
                is_own: false,
            }));
        }
        self.spans.extend(&phases);
        let number = step.whole_step().filter(|_| !phases.is_empty())?;
        self.steps.push((number, (step.start, step.end)));

        // With a step marker, sampling may put the last moment of the update before into this step.
        let own_backwards = phases.iter().rev().filter(|found| found.is_own);
        let update = own_backwards
            .skip_while(|found| found.phase != RlPhase::Update)
            .take_while(|found| found.phase == RlPhase::Update)
            .map(|found| found.span)
            .reduce(|(_, end), (start, _)| (start, end))?;
        Some(part_of(step, update))
    }
}

/// The last part of a step, without its phases. It has all the device's work from its start on.
fn part_of(step: &StepData, (start, end): Span) -> StepData {
    let mut part = StepData {
        start,
        end,
        ..step.clone()
    };
    part.retain(|slice| match slice.category {
        Category::Derived => false,
        Category::Python | Category::System => slice.end > start && slice.start < end,
        _ => slice.start >= start,
    });
    for slice in &mut part.slices {
        if matches!(slice.category, Category::Python | Category::System) {
            slice.start = slice.start.max(start);
            slice.end = slice.end.min(end);
        }
    }
    part.counter_values.retain(|value| value.time >= start);
    part
}
