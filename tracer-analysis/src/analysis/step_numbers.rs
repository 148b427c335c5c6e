//! Gives each whole step a number that all ranks agree on.
//!
//! Most ranks come with aligned numbers. Those of the monitor do not, because it follows each rank by itself.
//! Ranks that only send and receive were aligned by their hosts' times, but a host may be a whole step ahead of its device.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::summary::RankSummary;
use crate::model::Name;

/// A rank is aligned only if this share of its steps that have a counterpart agree on the difference in numbers.
const MIN_AGREEMENT: f64 = 0.8;

/// For each rank and each step of its timeline, the aligned number.
pub(super) fn step_numbers(ranks: &[RankSummary]) -> Vec<Vec<Option<u64>>> {
    let own_numbers = |rank: &RankSummary| -> Vec<Option<u64>> {
        let steps = &rank.summary.steps[..rank.summary.timeline.steps.len()];
        steps.iter().map(|step| step.whole_step()).collect()
    };
    let mut numbers: Vec<Vec<Option<u64>>> = ranks.iter().map(own_numbers).collect();
    let only_transfer = !ranks.is_empty()
        && ranks.iter().all(|rank| {
            rank.summary
                .collective_records
                .records
                .iter()
                .all(|record| !record.kind.involves_all())
        });
    if !only_transfer && !ranks.iter().any(|captured| captured.rank.has_own_steps) {
        return numbers;
    }

    let mut order: Vec<usize> = (0..ranks.len()).collect();
    order.sort_by_key(|&index| (ranks[index].rank.has_own_steps, numbers[index].is_empty()));
    let reference = order[0];
    let mut by_collective: HashMap<(&Name, u32), Option<u64>> = HashMap::default();
    for index in order {
        let rank = &ranks[index];
        if (rank.rank.has_own_steps || only_transfer) && index != reference {
            let shift = agreed_shift(&numbers[index], counterparts_by_collectives(rank, &by_collective))
                .or_else(|| {
                    let counterparts = counterparts_by_time(rank, &ranks[reference], &numbers[reference]);
                    agreed_shift(&numbers[index], counterparts)
                });
            let shift = shift.or((!rank.rank.has_own_steps).then_some(0));
            for number in &mut numbers[index] {
                *number = number
                    .zip(shift)
                    .map(|(number, shift)| number.wrapping_add(shift));
            }
        }
        for (records, &number) in rank.summary.collective_records.by_step().zip(&numbers[index]) {
            for record in records.iter().filter(|_| number.is_some()) {
                let Some(sequence) = record.sequence else { continue };
                // A number that comes in several steps identifies none of them.
                let known = by_collective
                    .entry((&record.communicator, sequence))
                    .or_insert(number);
                *known = known.filter(|_| *known == number);
            }
        }
    }
    numbers
}

/// For each step, the number of the aligned step that has the same collective.
fn counterparts_by_collectives(
    rank: &RankSummary,
    by_collective: &HashMap<(&Name, u32), Option<u64>>,
) -> Vec<Option<u64>> {
    let steps = rank.summary.collective_records.by_step();
    steps
        .map(|records| {
            let mut records = records.iter();
            records.find_map(|record| *by_collective.get(&(&record.communicator, record.sequence?))?)
        })
        .collect()
}

/// For each step, the number of the reference's step that was running in its middle. The ranks must share a clock.
fn counterparts_by_time(
    rank: &RankSummary,
    reference: &RankSummary,
    numbers: &[Option<u64>],
) -> Vec<Option<u64>> {
    if rank.rank.boot_id.is_empty() || rank.rank.boot_id != reference.rank.boot_id {
        return Vec::new();
    }
    let theirs = &reference.summary.timeline.steps;
    let steps = rank.summary.timeline.steps.iter();
    steps
        .map(|step| {
            let middle = step.start.midpoint(step.end);
            let index = theirs.partition_point(|other| other.end < middle);
            theirs.get(index).filter(|other| other.start <= middle)?;
            numbers[index]
        })
        .collect()
}

/// What has to be added to a rank's own numbers, if its steps agree on that.
fn agreed_shift(own: &[Option<u64>], counterparts: Vec<Option<u64>>) -> Option<u64> {
    let mut votes: BTreeMap<u64, usize> = BTreeMap::new();
    for (own, counterpart) in own.iter().zip(counterparts) {
        if let Some((own, counterpart)) = own.zip(counterpart) {
            *votes.entry(counterpart.wrapping_sub(own)).or_default() += 1;
        }
    }
    let total: usize = votes.values().sum();
    let (shift, count) = votes.into_iter().max_by_key(|&(_, count)| count)?;
    (count as f64 >= MIN_AGREEMENT * total as f64).then_some(shift)
}
