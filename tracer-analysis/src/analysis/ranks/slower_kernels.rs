//! Finds which of a slow rank's kernels are slower. A slow device slows down all of them, and more work only some.

use std::collections::BTreeMap;

use foldhash::HashSet;

use crate::analysis::replay::{Profile, Replay};
use crate::analysis::statistics::{CountAndTime, share};

/// Work counts as slower if it grows by at least this share of the growth of all work.
const MIN_GROWTH_SHARE: f64 = 0.4;
/// The experts are the cause if they have this share of the extra time, and the rest hardly grows.
const MIN_EXPERT_SHARE: f64 = 0.75;
/// Attention grows with the square of the sequences' length. It stands out if it grows this much more than the rest.
const MIN_ATTENTION_RATIO: f64 = 1.6;
/// All types count as slower if this share of them is. That takes several types, as a whole pass may be one kernel.
const MIN_SLOWER_TYPE_SHARE: f64 = 0.8;
const MIN_SLOWER_TYPES: usize = 4;

/// Where a slow lane's extra computing is.
pub(super) struct SlowerKernels {
    /// The share of the peers' computing that is in work which is slower on this lane.
    pub share: f64,
    pub are_the_experts: bool,
    pub are_mostly_attention: bool,
}

/// The time of some work on the slow lane, and the time that its peers would take for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Growth {
    own: f64,
    usual: f64,
    /// How many times as often as on the peers the work occurs, all of them together.
    count_ratio: f64,
}

impl Growth {
    /// How much longer the work takes, as a share of the usual time.
    fn rate(self) -> f64 {
        self.extra() / self.usual.max(1.0)
    }

    fn extra(self) -> f64 {
        self.own - self.usual
    }

    fn sum(parts: impl Iterator<Item = Self>) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            own: sum.own + part.own,
            usual: sum.usual + part.usual,
            ..sum
        })
    }
}

impl SlowerKernels {
    pub fn of(replay: &Replay, lane: usize, peers: &[usize], own: &Profile, usual: &Profile) -> Self {
        let by_type = growth_by_type(replay, &[lane], peers);
        let by_class: Vec<(u32, Growth)> = own
            .classes
            .iter()
            .filter_map(|(&class, pieces)| Some((class, growth(*pieces, usual.piece_time(class)?))))
            .collect();
        let pieces = replay
            .steps
            .iter()
            .flat_map(|graph| &graph.pieces[graph.lanes[lane].pieces.clone()]);
        let expert_classes: HashSet<u32> = pieces
            .filter(|piece| piece.is_expert)
            .map(|piece| piece.class)
            .collect();

        let (experts, others) = split(&by_class, |class| expert_classes.contains(&class));
        let (attention, rest) = split(&by_type, |type_index| replay.types.get(type_index).is_attention);
        let is_substantial = |part: Growth, other: Growth| part.usual > 0.1 * other.usual;
        Self {
            share: slower_share(&by_type).min(slower_share(&by_class)),
            are_the_experts: is_substantial(others, experts)
                && experts.extra() > MIN_EXPERT_SHARE * (experts.extra() + others.extra()).abs()
                && others.rate() < MIN_GROWTH_SHARE * experts.rate(),
            are_mostly_attention: is_substantial(attention, rest)
                && is_substantial(rest, attention)
                && attention.rate() > MIN_ATTENTION_RATIO * rest.rate().abs(),
        }
    }
}

fn growth(own: CountAndTime, usual_each: f64) -> Growth {
    Growth {
        own: own.time as f64,
        usual: usual_each * own.count as f64,
        count_ratio: 1.0,
    }
}

/// The growth of each type of kernel that both `lanes` and `others` have.
pub(super) fn growth_by_type(replay: &Replay, lanes: &[usize], others: &[usize]) -> Vec<(u32, Growth)> {
    let totals_of = |lanes: &[usize]| {
        let mut totals: BTreeMap<u32, CountAndTime> = BTreeMap::new();
        for (&type_index, &total) in lanes.iter().flat_map(|&lane| &replay.kernel_totals[lane]) {
            totals.entry(type_index).or_default().add(total);
        }
        totals
    };
    let theirs = totals_of(others);
    let growth_of = |(type_index, own)| {
        let usual: &CountAndTime = theirs.get(&type_index)?;
        let growth = growth(own, share(usual.time, usual.count as i64));
        let count_ratio = own.count as f64 / usual.count as f64;
        Some((
            type_index,
            Growth {
                count_ratio,
                ..growth
            },
        ))
    };
    totals_of(lanes).into_iter().filter_map(growth_of).collect()
}

/// The sums of the wanted parts and of the others.
fn split(parts: &[(u32, Growth)], is_wanted: impl Fn(u32) -> bool) -> (Growth, Growth) {
    let sum = |wanted: bool| {
        Growth::sum(
            parts
                .iter()
                .filter(|&&(key, _)| is_wanted(key) == wanted)
                .map(|&(_, growth)| growth),
        )
    };
    (sum(true), sum(false))
}

/// The share of the usual time that is in the slower parts. It is 1 if the parts do not show the extra time.
fn slower_share(parts: &[(u32, Growth)]) -> f64 {
    let all = Growth::sum(parts.iter().map(|&(_, growth)| growth));
    if all.rate() <= 0.0 {
        return 1.0;
    }
    let slower = parts
        .iter()
        .filter(|(_, growth)| growth.rate() >= MIN_GROWTH_SHARE * all.rate());
    slower.map(|(_, growth)| growth.usual).sum::<f64>() / all.usual.max(1.0)
}

/// The rates of the types that take a noticeable time, in rising order.
///
/// A type is left out if its count is out of proportion. The loss, for example, adds products of another size.
fn rates(by_type: &[(u32, Growth)]) -> Vec<f64> {
    let total: f64 = by_type.iter().map(|(_, growth)| growth.usual).sum();
    let mut substantial: Vec<Growth> = by_type
        .iter()
        .map(|&(_, growth)| growth)
        .filter(|growth| growth.usual > 0.005 * total)
        .collect();
    substantial.sort_by(|one, other| one.count_ratio.total_cmp(&other.count_ratio));
    let usual_ratio = substantial
        .get(substantial.len() / 2)
        .map_or(1.0, |growth| growth.count_ratio);
    substantial.retain(|growth| (growth.count_ratio / usual_ratio - 1.0).abs() < 0.02);
    let mut rates: Vec<f64> = substantial.iter().map(|growth| growth.rate()).collect();
    rates.sort_by(f64::total_cmp);
    rates
}

/// How much longer the median type takes.
pub(super) fn median_rate(by_type: &[(u32, Growth)]) -> Option<f64> {
    let rates = rates(by_type);
    rates.get(rates.len() / 2).copied()
}

/// The same, if nearly all types are slower by about that much.
pub(super) fn common_rate(by_type: &[(u32, Growth)]) -> Option<f64> {
    let median = median_rate(by_type)?;
    let rates = rates(by_type);
    let slower_count = rates
        .iter()
        .filter(|&&rate| rate >= MIN_GROWTH_SHARE * median)
        .count();
    let are_all_slower =
        slower_count >= MIN_SLOWER_TYPES && slower_count as f64 >= MIN_SLOWER_TYPE_SHARE * rates.len() as f64;
    are_all_slower.then_some(median)
}
