//! Divides the time of an RL job into steps, and each step into phases.

use std::collections::BTreeMap;

use crate::analysis::summary::RankSummary;
use crate::model::rl::RlPhase;
use crate::model::serving::BatchKind;
use crate::model::{Span, Spans, Time};

/// One whole RL step, or all that was recorded if there is none.
#[derive(Clone, Copy)]
pub(super) struct Period {
    pub step: Option<u64>,
    pub span: Span,
}

/// When any process of the job is in each phase.
pub(super) struct JobPhases(BTreeMap<RlPhase, Spans>);

/// The time of one phase in one period.
#[derive(Clone, Copy)]
pub(super) struct PhaseTime {
    /// The time in which no earlier phase of [`RlPhase`] ran.
    pub own: Time,
    /// The rest of its time.
    pub overlapped: Time,
}

impl Period {
    /// The steps of the first rank that updates the policy. There are none unless some rank has RL steps.
    pub fn all(ranks: &[RankSummary]) -> Vec<Self> {
        let with_rl_steps = ranks.iter().filter(|rank| rank.rank.has_rl_steps);
        let Some(leader) = with_rl_steps.min_by_key(|rank| rank.summary.updates.is_none()) else {
            return Vec::new();
        };
        let phases = &leader.summary.rl;
        if phases.steps.is_empty() {
            return Vec::from_iter(phases.recorded.map(|span| Self { step: None, span }));
        }
        let steps = phases.steps.iter();
        steps
            .map(|&(step, span)| Self {
                step: Some(step),
                span,
            })
            .collect()
    }

    pub fn length(self) -> Time {
        let (start, end) = self.span;
        end - start
    }
}

/// When a rank generates: in its own calls, or in the steps of its engine that have a request.
pub(super) fn generation_of(rank: &RankSummary) -> Spans {
    let engine_steps = rank.summary.engine.steps.iter();
    let with_requests = engine_steps.filter(|step| step.batch.kind != BatchKind::Dummy);
    let in_calls = own_phases(rank, |phase| phase == RlPhase::Generation);
    with_requests
        .map(|step| step.span)
        .chain(in_calls.iter())
        .collect()
}

/// When a rank itself is in one of the wanted phases.
pub(super) fn own_phases(rank: &RankSummary, is_wanted: impl Fn(RlPhase) -> bool) -> Spans {
    let spans = rank.summary.rl.spans.iter();
    spans
        .filter(|found| found.is_own && is_wanted(found.phase))
        .map(|found| found.span)
        .collect()
}

impl JobPhases {
    pub fn of(ranks: &[RankSummary]) -> Self {
        let mut spans: BTreeMap<RlPhase, Vec<Span>> = BTreeMap::new();
        for rank in ranks {
            for found in &rank.summary.rl.spans {
                let phase = match found.phase {
                    RlPhase::Waiting => RlPhase::Generation,
                    other => other,
                };
                spans.entry(phase).or_default().push(found.span);
            }
            let generation = spans.entry(RlPhase::Generation).or_default();
            generation.extend(generation_of(rank).iter());
        }
        let unions = spans.into_iter();
        Self(
            unions
                .map(|(phase, spans)| (phase, Spans::from_iter(spans)))
                .collect(),
        )
    }

    /// The times at which the job evaluates.
    pub fn evaluation(&self) -> Spans {
        self.0.get(&RlPhase::Evaluation).cloned().unwrap_or_default()
    }

    /// The time of each phase that has any in the period.
    pub fn times_in(&self, period: Period) -> BTreeMap<RlPhase, PhaseTime> {
        let mut times = BTreeMap::new();
        let mut unclaimed = Spans::from_iter([period.span]);
        let mut interrupted = Spans::default();
        for (&phase, spans) in &self.0 {
            // The generation and the rewards of an evaluation are part of it.
            let spans = Spans::from_iter(spans.within(period.span)).without(&interrupted);
            let own = unclaimed.overlap(&spans);
            // A controller also runs while it hands out the work of the other phases.
            let overlapped = if phase == RlPhase::Controller {
                0
            } else {
                spans.length() - own
            };
            if own + overlapped > 0 {
                times.insert(phase, PhaseTime { own, overlapped });
            }
            unclaimed = unclaimed.without(&spans);
            if phase == RlPhase::Evaluation {
                interrupted = spans;
            }
        }
        times
    }
}
