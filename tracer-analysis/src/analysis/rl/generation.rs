//! Measures for how long devices stand idle behind the longest generation.

use serde::Serialize;

use super::periods::{Period, generation_of, own_phases};
use crate::analysis::microseconds::microseconds;
use crate::analysis::statistics::share;
use crate::analysis::summary::RankSummary;
use crate::model::rl::RlPhase;
use crate::model::{Spans, Time};

/// A rank counts only if it was recorded for this share of the steps. Otherwise it would seem idle where it is unknown.
const MIN_RECORDED_SHARE: f64 = 0.9;
/// Ranks whose generation is shorter than the longest by no more than this share count as the longest too.
const LONGEST_MARGIN: f64 = 0.02;

/// How the generation of a mean step is spread over the ranks.
#[derive(Clone, Debug, Serialize)]
pub struct Generation {
    /// The time in which any rank generates.
    #[serde(rename = "time_us", serialize_with = "microseconds")]
    pub time: Time,
    /// The mean of the ranks' idle times.
    #[serde(rename = "idle_us", serialize_with = "microseconds")]
    pub idle: Time,
    /// That time as a share of the step.
    pub idle_share: f64,
    /// The ranks that generate.
    pub ranks: Vec<GeneratingRank>,
}

/// One rank's generation in a mean step.
#[derive(Clone, Debug, Serialize)]
pub struct GeneratingRank {
    /// Its number.
    pub rank: u32,
    /// The time in which it generates.
    #[serde(rename = "generating_us", serialize_with = "microseconds")]
    pub generating: Time,
    /// The time in which it has no work, while another rank generates.
    #[serde(rename = "idle_us", serialize_with = "microseconds")]
    pub idle: Time,
}

/// The generation of one period.
pub(super) struct PeriodGeneration {
    time: Time,
    ranks: Vec<GeneratingRank>,
}

/// When one rank generates, and when it has work of any kind.
pub(super) struct Generator {
    rank: u32,
    generating: Spans,
    working: Spans,
}

impl Generator {
    /// The ranks that generate in any of the periods. What they generate during `evaluation` is left out.
    pub fn all(ranks: &[RankSummary], periods: &[Period], evaluation: &Spans) -> Vec<Self> {
        let in_periods: Spans = periods.iter().map(|period| period.span).collect();
        let generator = |rank: &RankSummary| {
            let recorded = in_periods.length_within(rank.summary.rl.recorded?);
            let generating = generation_of(rank).without(evaluation);
            let in_phases = own_phases(rank, |phase| phase != RlPhase::Waiting);
            let is_known = share(recorded, in_periods.length()) >= MIN_RECORDED_SHARE;
            (is_known && generating.overlap(&in_periods) > 0).then(|| Self {
                rank: rank.rank.rank,
                working: generating.iter().chain(in_phases.iter()).collect(),
                generating,
            })
        };
        ranks.iter().filter_map(generator).collect()
    }
}

impl PeriodGeneration {
    /// Returns `None` unless several ranks generate.
    pub fn of(generators: &[Generator], period: Period) -> Option<Self> {
        let any: Spans = generators
            .iter()
            .flat_map(|generator| generator.generating.within(period.span))
            .collect();
        let ranks = generators.iter().map(|generator| GeneratingRank {
            rank: generator.rank,
            generating: generator.generating.length_within(period.span),
            idle: any.length() - generator.working.overlap(&any),
        });
        (generators.len() > 1).then(|| Self {
            time: any.length(),
            ranks: ranks.collect(),
        })
    }

    pub fn mean_idle(&self) -> Time {
        mean(self.ranks.iter().map(|rank| rank.idle))
    }

    pub fn longest_ranks(&self) -> Vec<u32> {
        let longest = self.ranks.iter().map(|rank| rank.generating).max().unwrap_or(0);
        let is_longest = |rank: &&GeneratingRank| share(rank.generating, longest) >= 1.0 - LONGEST_MARGIN;
        self.ranks
            .iter()
            .filter(is_longest)
            .map(|rank| rank.rank)
            .collect()
    }
}

impl Generation {
    /// The mean of the periods, which all have the same ranks.
    pub(super) fn mean_of(periods: &[&PeriodGeneration], step_time: Time) -> Option<Self> {
        let rank_at = |(index, first): (usize, &GeneratingRank)| GeneratingRank {
            rank: first.rank,
            generating: mean(periods.iter().map(|period| period.ranks[index].generating)),
            idle: mean(periods.iter().map(|period| period.ranks[index].idle)),
        };
        let idle = mean(periods.iter().map(|period| period.mean_idle()));
        Some(Self {
            ranks: periods.first()?.ranks.iter().enumerate().map(rank_at).collect(),
            time: mean(periods.iter().map(|period| period.time)),
            idle,
            idle_share: share(idle, step_time),
        })
    }
}

/// It is 0 if there are no times.
pub(super) fn mean(times: impl ExactSizeIterator<Item = Time>) -> Time {
    let count = times.len().max(1) as Time;
    times.fold(0, Time::saturating_add) / count
}
