//! The rules that look at one rank at a time. What a rule finds on several ranks is one finding.

mod communication;
mod device;
mod host;
mod settings;
mod steps;
pub(super) mod system;

use std::collections::BTreeMap;

use super::ranks::{MatchedCollective, Waiting, Waits};
use super::summary::{CollectiveRecord, StepIdleness, Total, Totals};
use super::{Breakdown, Finding, RankSummary, Summary, share};
use crate::analysis::FindingKind;
use crate::model::{Name, Rank, Time};

type Rule = fn(&Subject) -> Option<Finding>;

/// A rank, as the rules see it.
struct Subject<'a> {
    rank: &'a Rank,
    summary: &'a Summary,
    /// Its typical step.
    step: Breakdown,
    /// Of the units that it stands for.
    idleness: Vec<&'a StepIdleness>,
    scale: f64,
    waiting: &'a Waiting,
    /// Each of its kept collectives, with the least time that any member was in it.
    exchanges: Vec<(&'a CollectiveRecord, Time)>,
}

impl Subject<'_> {
    fn per_step(&self, total: Time) -> Time {
        (total as f64 * self.scale) as Time
    }

    fn count_per_step(&self, count: u64) -> u64 {
        (count as f64 * self.scale).round() as u64
    }

    fn share(&self, cost: Time) -> f64 {
        share(cost, self.step.period())
    }

    /// For the typical step, the count and the time of the names that are wanted, and the costliest of them.
    fn sum<'t>(
        &self,
        totals: &'t Totals,
        is_wanted: impl Fn(&Name, &Total) -> bool,
    ) -> Option<(u64, Time, &'t Name)> {
        let wanted: Vec<_> = totals
            .iter()
            .filter(|(name, total)| is_wanted(name, total))
            .collect();
        let (costliest, _) = wanted.iter().max_by_key(|(name, total)| (total.time, *name))?;
        let (count, time) = wanted.iter().fold((0, 0), |sum, (_, it)| {
            (sum.0 + it.count, it.time.saturating_add(sum.1))
        });
        Some((self.count_per_step(count), self.per_step(time), costliest))
    }
}

pub fn findings(ranks: &[RankSummary], waits: &Waits) -> Vec<Finding> {
    let rules: Vec<Rule> = [
        &steps::RULES[..],
        &host::RULES,
        &device::RULES,
        &communication::RULES,
        &system::RULES,
        &settings::RULES,
    ]
    .concat();
    let mut exchanges = vec![Vec::new(); ranks.len()];
    for meeting @ MatchedCollective(members) in &waits.meetings {
        members
            .iter()
            .for_each(|(place, it)| exchanges[*place].push((*it, meeting.shortest().duration)));
    }
    // One rule can find different kinds of thing on different ranks.
    let mut found: BTreeMap<(usize, FindingKind), Vec<Finding>> = BTreeMap::new();
    for ((RankSummary { rank, summary }, waiting), exchanges) in
        ranks.iter().zip(&waits.by_rank).zip(exchanges)
    {
        let Some(step) = summary.typical() else { continue };
        let idleness = summary
            .typical_places()
            .into_iter()
            .map(|it| &summary.idleness.by_unit[it])
            .collect();
        let subject = Subject {
            rank,
            summary,
            step,
            idleness,
            scale: summary.scale(),
            waiting,
            exchanges,
        };
        for (nth, rule) in rules.iter().enumerate() {
            let Some(own) = rule(&subject) else { continue };
            let share = own.cost.map(|cost| subject.share(cost));
            let own = Finding {
                rank: Some(rank.rank),
                ranks: vec![rank.rank],
                share,
                ..own
            };
            found.entry((nth, own.kind)).or_default().push(own);
        }
    }
    found.into_values().filter_map(Finding::merged).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CounterValue, StepData, counter};

    #[test]
    fn a_rank_that_only_waits_for_a_core_is_not_listed_as_throttled() {
        let waiting = Name::from(format!("{}main", counter::RUN_QUEUE));
        let rank = |(rank, counter)| {
            let (mut summary, readings) = (
                Summary::default(),
                vec![CounterValue {
                    counter,
                    time: 0,
                    value: 50.0,
                }],
            );
            summary.add(&StepData {
                step: Some(1),
                end: 100,
                counter_values: readings,
                ..StepData::default()
            });
            RankSummary {
                rank: Rank {
                    rank,
                    ..Rank::default()
                },
                summary,
            }
        };
        let ranks = [(0, waiting), (1, counter::THROTTLED), (2, counter::THROTTLED)].map(rank);

        let found: Vec<_> = findings(&ranks, &Waits::of(&ranks))
            .into_iter()
            .map(|it| (it.kind, it.ranks))
            .collect();
        assert_eq!(
            found,
            [
                (FindingKind::CpuContention, vec![0]),
                (FindingKind::CpuThrottling, vec![1, 2])
            ]
        );
    }
}
