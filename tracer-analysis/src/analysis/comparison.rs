//! Finds what changed from one capture to another. Each value is for the mean step of the mean rank.

use std::collections::BTreeMap;

use super::breakdown::Breakdown;
use super::finding::Finding;
use super::kernel_class::kernel_class;
use super::report::Report;
use super::statistics::CountAndTime;
use super::summary::{Listing, RankSummary, ShapeTotals, Summary};
use crate::model::{Name, Time, kernels, name};

const IDLE: Name = name!("idle");
const EXPOSED_COMMUNICATION: Name = name!("exposed communication");

/// One quantity in two captures. Each array has the value of capture A, and then that of capture B.
#[derive(Clone, Debug)]
pub struct Change {
    /// The name of the quantity.
    pub name: Name,
    /// The quantity, in nanoseconds or in bytes.
    pub values: [Option<f64>; 2],
    /// The number of calls or kernels that it is made of.
    pub counts: Option<[f64; 2]>,
}

/// The lists of changes in a comparison.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Section {
    /// The parts of a step, such as computing and idle time.
    Breakdown,
    /// Kernels by class, such as `matrix product`.
    KernelClasses,
    /// Kernels by type.
    Kernels,
    /// Operators, by the time of their kernels.
    Operators,
    /// Modules, by the time of the kernels that they launched themselves.
    Modules,
    /// Collectives by operation.
    Communication,
    /// Operators and ranges, by their time on the host.
    HostOperators,
    /// Modules, by their time on the host.
    HostModules,
    /// Calls into the runtime.
    ApiCalls,
    /// The device's memory.
    Memory,
}

/// The differences between two captures, A and B.
pub struct Comparison {
    /// The length of a step.
    pub step: Change,
    /// One capture lacks its steps' times on the host, so both are timed from the first kernel to the last.
    pub is_device_span: bool,
    /// Each section with its changes, of which the largest is first. A section that one capture lacks is empty.
    ///
    /// The breakdown is the first section. The sections that explain its largest change are next.
    pub sections: Vec<(Section, Vec<Change>)>,
    /// The first finding of each side that compares its ranks.
    pub hold_ups: [Option<Finding>; 2],
}

/// Which kernels and operators of two captures are taken for the same.
#[derive(Clone, Debug, Default)]
pub struct Pairing {
    /// A name that is a key here is listed under its value, on both sides.
    pub name_map: BTreeMap<String, String>,
    /// They must also have inputs of the same shapes.
    pub by_shape: bool,
}

/// A finding that only the slower side has, or has far worse, and that accounts for much of the difference.
#[derive(Clone, Copy)]
pub struct LateRanks<'a> {
    /// 0 for A, and 1 for B.
    pub side: usize,
    /// The finding on that side.
    pub finding: &'a Finding,
}

/// The ranks of capture A, and those of capture B.
type Sides<'a> = [&'a [RankSummary]; 2];

impl Change {
    /// B minus A.
    pub fn difference(&self) -> Option<f64> {
        let [a, b] = self.values;
        Some(b? - a?)
    }

    /// The difference as a share of A.
    pub fn ratio(&self) -> Option<f64> {
        let [a, _] = self.values;
        Some(self.difference()? / a.filter(|&a| a > 0.0)?)
    }

    /// The change in a value of the mean rank.
    fn of_ranks(name: Name, sides: Sides, value_of: impl Fn(&RankSummary) -> Option<f64>) -> Self {
        Self {
            name,
            values: sides.map(|ranks| mean_over_ranks(ranks, &value_of)),
            counts: None,
        }
    }

    /// The change in a time of the mean step.
    fn of_steps(name: Name, sides: Sides, time_of: fn(&Breakdown) -> Option<Time>) -> Self {
        Self::of_ranks(name, sides, |rank| Some(time_of(&rank.summary.mean()?)? as f64))
    }

    fn magnitude(&self) -> f64 {
        self.difference().unwrap_or(0.0).abs()
    }
}

impl Comparison {
    /// Compares the ranks of capture A with those of capture B.
    pub fn of(sides: Sides, pairing: &Pairing) -> Self {
        let has_inferred_steps =
            |rank: &RankSummary| rank.summary.mean().is_some_and(|step| step.is_inferred);
        let is_device_span = sides.into_iter().flatten().any(has_inferred_steps);
        let step = if is_device_span {
            Change::of_steps(name!("step"), sides, |step| Some(step.stage? + step.bubble?))
        } else {
            Change::of_steps(name!("step"), sides, |step| Some(step.duration))
        };
        let mut comparison = Self {
            step,
            is_device_span,
            sections: sections(sides, is_device_span, pairing),
            hold_ups: sides.map(|ranks| {
                let mut findings = Report::of(ranks).findings.into_iter();
                findings.find(|finding| finding.kind.compares_ranks())
            }),
        };
        for (_, changes) in &mut comparison.sections {
            changes.sort_by(|one, other| other.magnitude().total_cmp(&one.magnitude()));
        }
        comparison.put_explaining_sections_first();
        comparison
    }

    /// The part of the step that changed most in the same direction as the whole step.
    pub fn explanation(&self) -> Option<&Change> {
        let direction = self
            .step
            .difference()
            .filter(|&difference| difference != 0.0)?
            .signum();
        let contribution = |change: &Change| change.difference().unwrap_or(0.0) * direction;
        let (_, breakdown) = &self.sections[0];
        breakdown
            .iter()
            .filter(|change| contribution(change) > 0.0)
            .max_by(|one, other| contribution(one).total_cmp(&contribution(other)))
    }

    /// The ranks that hold up the slower side, if that is what changed.
    pub fn late_ranks(&self) -> Option<LateRanks<'_>> {
        const MIN_EXPLAINED_SHARE: f64 = 0.5;
        const MIN_STEP_CHANGE: f64 = 0.02;

        let difference = self.step.difference()?;
        let side = usize::from(difference > 0.0);
        let finding = self.hold_ups[side].as_ref()?;
        let on_other_side = self.hold_ups[1 - side]
            .as_ref()
            .filter(|other| other.ranks == finding.ranks);
        let added_cost = finding.cost? - on_other_side.and_then(|other| other.cost).unwrap_or(0);
        let explains = self.step.ratio()?.abs() > MIN_STEP_CHANGE
            && added_cost as f64 > MIN_EXPLAINED_SHARE * difference.abs();
        explains.then_some(LateRanks { side, finding })
    }

    fn put_explaining_sections_first(&mut self) {
        let explaining: &[Section] = match self.explanation() {
            Some(change) if change.name == IDLE => &[Section::HostOperators, Section::ApiCalls],
            Some(change) if change.name == EXPOSED_COMMUNICATION => &[Section::Communication],
            _ => &[],
        };
        self.sections[1..].sort_by_key(|(section, _)| !explaining.contains(section));
    }
}

impl Pairing {
    fn mapped(&self, name: &str) -> Name {
        self.name_map.get(name).map_or(name, String::as_str).into()
    }

    /// The entries of one rank under the names by which they are paired. `by_shape` has those of them that have shapes.
    fn entries(
        &self,
        all: Vec<(Name, CountAndTime)>,
        by_shape: Option<&ShapeTotals>,
    ) -> Vec<(Name, CountAndTime)> {
        let mut entries = Vec::new();
        let mut without_shapes: BTreeMap<Name, CountAndTime> = BTreeMap::new();
        for (name, total) in all {
            without_shapes.entry(name).or_default().add(total);
        }
        for (name, shapes, total) in by_shape
            .iter()
            .filter(|_| self.by_shape)
            .flat_map(|totals| totals.iter())
        {
            if let Some(rest) = without_shapes.get_mut(name) {
                rest.count = rest.count.saturating_sub(total.count);
                rest.time -= total.time;
                entries.push((format!("{} [{shapes}]", self.mapped(name)).into(), total));
            }
        }
        let rest = without_shapes.into_iter().filter(|(_, total)| total.count > 0);
        entries.extend(rest.map(|(name, total)| (self.mapped(&name), total)));
        entries
    }
}

impl Summary {
    /// Whether any kernel or operator has the shapes of its inputs.
    pub fn has_shapes(&self) -> bool {
        !self.kernel_shapes.is_empty() || !self.operator_shapes.is_empty()
    }
}

fn sections(sides: Sides, is_device_span: bool, pairing: &Pairing) -> Vec<(Section, Vec<Change>)> {
    let listed = |listing: Listing| {
        if_on_both_sides(changes_by_name(sides, |summary| {
            let by_shape = match listing {
                Listing::OperatorsOnDevice => Some(&summary.launching_operator_shapes),
                Listing::OperatorsOnHost => Some(&summary.operator_shapes),
                _ => None,
            };
            pairing.entries(listing.entries(summary), by_shape)
        }))
    };
    let kernels_by = |group_of: fn(&str) -> Name, by_shape: bool| {
        if_on_both_sides(changes_by_name(sides, |summary| {
            let entries = Listing::Kernels.entries(summary).into_iter();
            let grouped = entries.map(|(kernel, total)| (group_of(&kernel), total));
            pairing.entries(grouped.collect(), by_shape.then_some(&summary.kernel_shapes))
        }))
    };
    let only_if = |condition: bool, changes: Vec<Change>| if condition { changes } else { Vec::new() };

    // A GPU and an NPU have different names for their kernels and calls, unless the user has paired them.
    let [is_a_gpu, is_b_gpu] = sides.map(|ranks| ranks.iter().any(|captured| captured.rank.is_gpu()));
    let is_same_device = is_a_gpu == is_b_gpu || !pairing.name_map.is_empty();
    let computing = Change::of_steps(name!("computing"), sides, |step| step.computing);
    let has_device_data = computing.difference().is_some();
    let breakdown = breakdown_changes(sides, computing, is_device_span);
    let kernel_types = kernels_by(|kernel| kernels::type_in(kernel).into(), true);
    let collectives = changes_by_name(sides, collective_entries);
    vec![
        (Section::Breakdown, breakdown),
        (Section::KernelClasses, kernels_by(kernel_class, false)),
        (Section::Kernels, only_if(is_same_device, kernel_types)),
        (Section::Operators, listed(Listing::OperatorsOnDevice)),
        (Section::Modules, listed(Listing::ModulesOnDevice)),
        (Section::Communication, only_if(has_device_data, collectives)),
        (Section::HostOperators, listed(Listing::OperatorsOnHost)),
        (Section::HostModules, listed(Listing::ModulesOnHost)),
        (Section::ApiCalls, only_if(is_same_device, listed(Listing::Calls))),
        (Section::Memory, memory_changes(sides)),
    ]
}

fn breakdown_changes(sides: Sides, computing: Change, is_device_span: bool) -> Vec<Change> {
    let mut changes = vec![
        computing,
        Change::of_steps(EXPOSED_COMMUNICATION, sides, |step| step.exposed_communication),
    ];
    let mut rare = vec![Change::of_steps(name!("fused kernels"), sides, |step| step.fused)];
    if is_device_span {
        // The gaps between a step's first and last kernel include its copies.
        changes.push(Change::of_steps(IDLE, sides, |step| step.free));
    } else {
        changes.push(Change::of_steps(IDLE, sides, |step| step.idle));
        rare.push(Change::of_steps(name!("copying"), sides, |step| step.copying));
    }
    rare.retain(|change| change.values.iter().flatten().any(|&time| time > 0.0));
    changes.extend(rare);
    changes
}

fn memory_changes(sides: Sides) -> Vec<Change> {
    let mut changes = vec![
        Change::of_ranks(name!("peak allocated"), sides, |rank| {
            Some(rank.peak_allocated()? as f64)
        }),
        Change::of_ranks(name!("peak reserved"), sides, |rank| {
            Some(rank.peak_reserved()? as f64)
        }),
        Change::of_ranks(name!("allocated when recording began"), sides, |rank| {
            Some(rank.summary.memory.before? as f64)
        }),
        Change::of_ranks(name!("free in split blocks"), sides, |rank| {
            Some(rank.summary.memory.fragmentation? * rank.peak_reserved()? as f64)
        }),
        Change::of_ranks(name!("largest block"), sides, |rank| {
            Some(rank.summary.memory.largest.first()?.bytes as f64)
        }),
        Change::of_ranks(name!("asked of the driver"), sides, |rank| {
            let bytes = rank.summary.allocated_bytes as f64 * rank.summary.per_step_factor();
            (bytes > 0.0).then_some(bytes)
        }),
    ];
    changes.retain(|change| change.values.iter().any(Option::is_some));
    changes
}

fn collective_entries(summary: &Summary) -> Vec<(Name, CountAndTime)> {
    let totals = summary.collective_records.totals.iter();
    totals
        .map(|(key, total)| (key.operation.clone(), total.calls))
        .collect()
}

fn ranks_with_data(ranks: &[RankSummary]) -> Vec<&RankSummary> {
    ranks
        .iter()
        .filter(|rank| !rank.summary.steps.is_empty())
        .collect()
}

/// The mean of a value over the ranks that have any data. It is unknown if any of them lacks the value.
fn mean_over_ranks(ranks: &[RankSummary], value_of: impl Fn(&RankSummary) -> Option<f64>) -> Option<f64> {
    let ranks = ranks_with_data(ranks);
    let sum: f64 = ranks.iter().copied().map(value_of).sum::<Option<f64>>()?;
    (!ranks.is_empty()).then(|| sum / ranks.len() as f64)
}

/// One change for each name that `entries_of` gives on either side.
fn changes_by_name(sides: Sides, entries_of: impl Fn(&Summary) -> Vec<(Name, CountAndTime)>) -> Vec<Change> {
    #[derive(Default)]
    struct Sums {
        counts: [f64; 2],
        times: [f64; 2],
    }

    let mut sums_by_name: BTreeMap<Name, Sums> = BTreeMap::new();
    for (side, ranks) in sides.into_iter().enumerate() {
        let ranks = ranks_with_data(ranks);
        for rank in &ranks {
            let factor = rank.summary.per_step_factor() / ranks.len() as f64;
            // Entries come in the order of a hash table. The sums must not depend on that, even in their last digits.
            let mut entries = entries_of(&rank.summary);
            entries.sort_by_key(|(_, total)| (total.time, total.count));
            for (name, total) in entries {
                let sums = sums_by_name.entry(name).or_default();
                sums.counts[side] += total.count as f64 * factor;
                sums.times[side] += total.time as f64 * factor;
            }
        }
    }
    sums_by_name
        .into_iter()
        .map(|(name, sums)| Change {
            name,
            values: sums.times.map(Some),
            counts: Some(sums.counts),
        })
        .collect()
}

/// The changes, or none if one capture has none of the things that they count.
fn if_on_both_sides(changes: Vec<Change>) -> Vec<Change> {
    let side_has_any = |side: usize| {
        changes
            .iter()
            .filter_map(|change| change.counts)
            .any(|counts| counts[side] > 0.0)
    };
    if side_has_any(0) && side_has_any(1) {
        changes
    } else {
        Vec::new()
    }
}
