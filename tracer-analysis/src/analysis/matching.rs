//! Finds which steps and which collectives of the ranks' summaries are the same.
//!
//! The *index* of a rank is its position among the summaries, which may differ from its number.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::statistics::share;
use super::step_numbers::step_numbers;
use super::summary::{CollectiveRecord, RankSummary};
use crate::align::CollectiveKind;
use crate::model::Name;

/// The steps and the collectives of all ranks, matched.
pub(super) struct Matching<'a> {
    /// For each rank and step, the number that all ranks agree on. Only a whole step has one.
    pub step_numbers: Vec<Vec<Option<u64>>>,
    /// All collectives of all ranks. A record that cannot be matched is one on its own.
    pub collectives: Vec<MatchedCollective<'a>>,
    /// For each rank and record, the index of its collective.
    pub collective_indices: Vec<Vec<u32>>,
}

/// One collective, with the record of each captured member.
pub(super) struct MatchedCollective<'a> {
    /// The members, by rising time in the collective. There is at least one.
    pub members: smallvec::SmallVec<[MemberRecord<'a>; 1]>,
}

/// One rank's record of a collective.
#[derive(Clone, Copy)]
pub(super) struct MemberRecord<'a> {
    pub rank_index: usize,
    pub record: &'a CollectiveRecord,
}

/// How the collectives of one communicator can be told apart.
#[derive(Clone, Copy, Default)]
struct Numbering {
    /// Some have no sequence number that all members agree on. Transfers take numbers only on the ranks that make them.
    lacks_numbers: bool,
    /// The numbers come again in later steps, as those of a replayed graph do.
    repeats: bool,
}

#[derive(Eq, Hash, PartialEq)]
struct MatchKey<'a> {
    communicator: &'a Name,
    operation: &'a Name,
    step: Option<u64>,
    sequence: Option<u32>,
    /// The index among the rank's collectives that agree in the other fields. Coalesced ones share a number.
    nth: u32,
}

impl MatchedCollective<'_> {
    /// The record of the member that spent the least time in the collective, which is the one that arrived last.
    pub fn shortest(&self) -> &CollectiveRecord {
        self.members[0].record
    }

    /// Whether more than one member was captured, and the members finish together.
    pub fn is_shared(&self) -> bool {
        self.members.len() > 1 && self.shortest().kind == CollectiveKind::Mutual
    }
}

impl<'a> Matching<'a> {
    pub fn of(ranks: &'a [RankSummary]) -> Self {
        let mut matching = Self {
            step_numbers: step_numbers(ranks),
            collectives: Vec::new(),
            collective_indices: Vec::new(),
        };
        let numberings = numberings(ranks);
        let uneven = matching.uneven_steps(ranks, &numberings);
        let mut indices: HashMap<MatchKey, u32> = HashMap::default();
        for (rank_index, rank) in ranks.iter().enumerate() {
            let records = &rank.summary.collective_records;
            let mut counts: HashMap<MatchKey, u32> = HashMap::default();
            let mut own_indices = Vec::with_capacity(records.records.len());
            for (step_index, in_step) in records.by_step().enumerate() {
                let step = matching.step_numbers[rank_index][step_index];
                counts.clear();
                for record in in_step {
                    let key =
                        |nth| MatchKey::of(record, numberings[&record.communicator], step, nth, &uneven);
                    let next_index = matching.collectives.len() as u32;
                    let mut index = next_index;
                    if let Some(first_key) = key(0) {
                        let count = counts.entry(first_key).or_default();
                        index = key(*count).map_or(index, |key| *indices.entry(key).or_insert(index));
                        *count += 1;
                    }
                    own_indices.push(matching.add_member(index, MemberRecord { rank_index, record }));
                }
            }
            matching.collective_indices.push(own_indices);
        }
        for collective in &mut matching.collectives {
            collective
                .members
                .sort_by_key(|member| (member.record.duration, member.rank_index));
        }
        matching
    }

    /// Adds a record to the collective with this index, or to a new one. Returns the index that was used.
    fn add_member(&mut self, index: u32, member: MemberRecord<'a>) -> u32 {
        if let Some(collective) = self.collectives.get_mut(index as usize)
            && collective.members.last().map(|last| last.rank_index) != Some(member.rank_index)
        {
            collective.members.push(member);
            return index;
        }
        self.collectives.push(MatchedCollective {
            members: [member].into(),
        });
        self.collectives.len() as u32 - 1
    }

    /// The steps in which the members of a communicator have different numbers of collectives. Positions mean nothing there.
    fn uneven_steps(
        &self,
        ranks: &'a [RankSummary],
        numberings: &HashMap<&Name, Numbering>,
    ) -> HashSet<(&'a Name, u64)> {
        let mut first_counts: HashMap<(&Name, u64), usize> = HashMap::default();
        let mut uneven = HashSet::default();
        for (rank, numbers) in ranks.iter().zip(&self.step_numbers) {
            for (records, &number) in rank.summary.collective_records.by_step().zip(numbers) {
                let Some(step) = number else { continue };
                let mut counts: BTreeMap<&Name, usize> = BTreeMap::new();
                for record in records.iter().filter(|record| record.kind.involves_all()) {
                    if numberings[&record.communicator].lacks_numbers {
                        *counts.entry(&record.communicator).or_default() += 1;
                    }
                }
                for (communicator, count) in counts {
                    if *first_counts.entry((communicator, step)).or_insert(count) != count {
                        uneven.insert((communicator, step));
                    }
                }
            }
        }
        uneven
    }

    /// Whether another rank has the same collective as this record of this rank.
    pub fn is_shared(&self, rank_index: usize, record_index: usize) -> bool {
        self.collectives[self.collective_indices[rank_index][record_index] as usize].is_shared()
    }
}

impl<'a> MatchKey<'a> {
    fn of(
        record: &'a CollectiveRecord,
        numbering: Numbering,
        step: Option<u64>,
        nth: u32,
        uneven: &HashSet<(&Name, u64)>,
    ) -> Option<Self> {
        let communicator = &record.communicator;
        let is_matchable = !numbering.lacks_numbers || !uneven.contains(&(communicator, step?));
        (record.kind.involves_all() && is_matchable).then_some(Self {
            communicator,
            operation: &record.operation,
            step: step.filter(|_| numbering.lacks_numbers || numbering.repeats),
            sequence: record.sequence.filter(|_| !numbering.lacks_numbers),
            nth,
        })
    }
}

fn numberings(ranks: &[RankSummary]) -> HashMap<&Name, Numbering> {
    let mut numberings: HashMap<&Name, Numbering> = HashMap::default();
    for rank in ranks {
        let mut last_steps: HashMap<(&Name, &Name, u32), usize> = HashMap::default();
        for (step, records) in rank.summary.collective_records.by_step().enumerate() {
            for record in records {
                let numbering = numberings.entry(&record.communicator).or_default();
                match record.sequence {
                    Some(number) if !numbering.repeats => {
                        let before =
                            last_steps.insert((&record.communicator, &record.operation, number), step);
                        numbering.repeats = before.is_some_and(|before| before != step);
                    }
                    Some(_) => {}
                    None => numbering.lacks_numbers = true,
                }
            }
        }
    }
    numberings
}

/// The factor that turns a sum over a rank's records into a value for its mean step.
pub(super) fn records_per_step_factor(RankSummary { summary, .. }: &RankSummary) -> f64 {
    let recorded_steps = &summary.steps[..summary.timeline.steps.len()];
    let recorded_time = recorded_steps.iter().map(|step| step.duration).sum();
    summary
        .mean()
        .map_or(0.0, |step| share(step.duration, recorded_time))
}
