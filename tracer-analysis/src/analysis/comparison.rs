//! What changed from one capture to another. Each figure is for the typical step of the mean rank.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Breakdown, Listing, RankSummary};
use crate::model::{Name, Time, kernels, name};

#[derive(Clone, Debug)]
pub struct Change {
    pub name: Name,
    /// On each side, in nanoseconds or bytes.
    pub values: [Option<f64>; 2],
    pub counts: Option<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    Breakdown,
    KernelClasses,
    Kernels,
    Operators,
    Communication,
    HostOperators,
    ApiCalls,
    Memory,
}

pub struct Comparison {
    pub step: Change,
    /// One side does not say when its steps began on the host, so both are timed from first to last kernel.
    pub is_device_span: bool,
    /// In each, the largest change comes first. A section that one side lacks altogether is empty.
    pub sections: Vec<(Section, Vec<Change>)>,
}

/// Kernels' names differ between devices, but most say what they do.
const CLASSES: [(&str, &[&str]); 7] = [
    ("attention", &["attention", "flash", "fmha", "sdpa"]),
    (
        "layout and type",
        &[
            "transdata",
            "transpose",
            "nchwto",
            "nhwcto",
            "_cast",
            "copy",
            "tensormove",
            "contiguous",
            "concat",
        ],
    ),
    (
        "convolution",
        &[
            "conv2d", "conv3d", "convol", "wgrad", "dgrad", "fprop", "winograd", "scudnn",
        ],
    ),
    ("matrix product", &["matmul", "gemm", "gemv", "nvjet", "cutlass"]),
    ("normalisation", &["norm", "softmax", "bn_"]),
    ("optimizer", &["adam", "foreach", "multi_tensor", "sgd", "lamb_"]),
    ("reduction and pooling", &["reduce", "pool"]),
];

fn class_of(kernel: &str) -> Name {
    if kernels::Purpose::of_name(kernel) == kernels::Purpose::Fused {
        return name!("fused with communication");
    }
    // The marks that begin with an underscore are for the start of a word.
    let kernel = format!("_{}", kernels::type_in(kernel).to_ascii_lowercase());
    CLASSES
        .iter()
        .find(|(_, marks)| marks.iter().any(|mark| kernel.contains(mark)))
        .map_or("other", |(class, _)| class)
        .into()
}

impl Change {
    pub fn difference(&self) -> Option<f64> {
        Some(self.values[1]? - self.values[0]?)
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.difference()? / self.values[0].filter(|base| *base > 0.0)?)
    }
}

type Sides<'a> = [&'a [RankSummary]; 2];
type Entries = Vec<(Name, (u64, Time))>;

fn mean(ranks: &[RankSummary], figure: impl Fn(&RankSummary) -> Option<f64>) -> Option<f64> {
    let recorded: Vec<_> = ranks.iter().filter(|it| !it.summary.steps.is_empty()).collect();
    let sum = recorded.iter().map(|it| figure(it)).sum::<Option<f64>>();
    sum.filter(|_| !recorded.is_empty())
        .map(|sum| sum / recorded.len() as f64)
}

fn by_name(sides: Sides, entries: impl Fn(&RankSummary) -> Entries) -> Vec<Change> {
    let mut sums: BTreeMap<Name, [[f64; 2]; 2]> = BTreeMap::new();
    for (side, ranks) in sides.into_iter().enumerate() {
        let recorded = ranks.iter().filter(|it| !it.summary.steps.is_empty());
        let count = recorded.clone().count() as f64;
        for rank in recorded {
            let scale = rank.summary.scale() / count;
            for (name, (count, time)) in entries(rank) {
                let [counts, times] = sums.entry(name).or_default();
                (counts[side], times[side]) = (
                    counts[side] + count as f64 * scale,
                    times[side] + time as f64 * scale,
                );
            }
        }
    }
    sums.into_iter()
        .map(|(name, [counts, times])| Change {
            name,
            values: times.map(Some),
            counts: Some(counts),
        })
        .collect()
}

impl Comparison {
    pub fn of(sides: Sides) -> Self {
        let figure = |name: Name, figure: &dyn Fn(&Breakdown) -> Option<Time>| Change {
            name,
            values: sides.map(|ranks| mean(ranks, |it| figure(&it.summary.mean()?).map(|time| time as f64))),
            counts: None,
        };
        let is_device_span = sides
            .iter()
            .flat_map(|ranks| *ranks)
            .any(|it| it.summary.mean().is_some_and(|step| step.is_inferred));
        let (step, idle) = match is_device_span {
            true => (
                figure(name!("step"), &|it| Some(it.stage? + it.bubble?)),
                figure(name!("idle"), &|it| it.free),
            ),
            false => (
                figure(name!("step"), &|it| Some(it.duration)),
                figure(name!("idle"), &|it| it.idle),
            ),
        };
        let mut breakdown = vec![
            figure(name!("computing"), &|it| it.computing),
            figure(name!("exposed communication"), &|it| it.exposed_communication),
            idle,
        ];
        // The gaps between a step's first and last kernel include its copies.
        let copying = (!is_device_span).then(|| figure(name!("copying"), &|it| it.copying));
        let rare = [figure(name!("fused kernels"), &|it| it.fused)]
            .into_iter()
            .chain(copying);
        breakdown.extend(rare.filter(|it| it.values.iter().flatten().any(|time| *time > 0.0)));

        let both_have = |changes: Vec<Change>| {
            let has = |side: usize| {
                changes
                    .iter()
                    .any(|it| it.counts.is_some_and(|counts| counts[side] > 0.0))
            };
            if has(0) && has(1) { changes } else { Vec::new() }
        };
        let listed = |listing: Listing| both_have(by_name(sides, |it| listing.entries(&it.summary)));
        let classes = by_name(sides, |it| {
            Listing::Kernels
                .entries(&it.summary)
                .into_iter()
                .map(|(name, sums)| (class_of(&name), sums))
                .collect()
        });
        let types = by_name(sides, |it| {
            let entries = Listing::Kernels.entries(&it.summary).into_iter();
            entries
                .map(|(name, sums)| (kernels::type_in(&name).into(), sums))
                .collect()
        });
        let operations = by_name(sides, |it| {
            it.summary
                .exchanges
                .sums
                .iter()
                .map(|((_, name), sum)| (name.clone(), (sum.count, sum.time)))
                .collect()
        });
        let is_same_device =
            sides[0].iter().any(|it| it.rank.is_gpu()) == sides[1].iter().any(|it| it.rank.is_gpu());
        let on_one_device = |changes| if is_same_device { changes } else { Vec::new() };
        let has_devices = breakdown[0].difference().is_some();
        let mut sections = vec![
            (Section::Breakdown, breakdown),
            (Section::KernelClasses, both_have(classes)),
            (Section::Kernels, on_one_device(both_have(types))),
            (Section::Operators, listed(Listing::OperatorsOnDevice)),
            (
                Section::Communication,
                if has_devices { operations } else { Vec::new() },
            ),
            (Section::HostOperators, listed(Listing::OperatorsOnHost)),
            (Section::ApiCalls, on_one_device(listed(Listing::Calls))),
            (Section::Memory, memory(sides)),
        ];
        for (_, changes) in &mut sections {
            changes.sort_by(|a, b| {
                b.difference()
                    .unwrap_or(0.0)
                    .abs()
                    .total_cmp(&a.difference().unwrap_or(0.0).abs())
            });
        }
        let mut this = Self {
            step,
            is_device_span,
            sections,
        };
        this.put_explanation_first();
        this
    }

    /// The part of the step that moved most in the direction in which the step did.
    pub fn explanation(&self) -> Option<&Change> {
        let direction = self.step.difference().filter(|it| *it != 0.0)?.signum();
        let moved = |it: &Change| it.difference().unwrap_or(0.0) * direction;
        self.sections[0]
            .1
            .iter()
            .filter(|it| moved(it) > 0.0)
            .max_by(|a, b| moved(a).total_cmp(&moved(b)))
    }

    fn put_explanation_first(&mut self) {
        let first: &[Section] = match self.explanation().map(|it| &*it.name) {
            Some("idle") => &[Section::HostOperators, Section::ApiCalls],
            Some("exposed communication") => &[Section::Communication],
            _ => &[],
        };
        self.sections[1..].sort_by_key(|(section, _)| !first.contains(section));
    }
}

fn memory(sides: Sides) -> Vec<Change> {
    let change = |name, figure: &dyn Fn(&RankSummary) -> Option<f64>| Change {
        name,
        values: sides.map(|ranks| mean(ranks, figure)),
        counts: None,
    };
    let mut changes = vec![
        change(name!("peak allocated"), &|it| Some(it.peaks()[0]? as f64)),
        change(name!("peak reserved"), &|it| Some(it.peaks()[1]? as f64)),
        change(name!("allocated when recording began"), &|it| {
            Some(it.summary.memory.before? as f64)
        }),
        change(name!("free in split blocks"), &|it| {
            Some(it.summary.memory.fragmentation? * it.peaks()[1]? as f64)
        }),
        change(name!("largest block"), &|it| {
            Some(it.summary.memory.largest.first()?.bytes as f64)
        }),
        change(name!("asked of the driver"), &|it| {
            Some(it.summary.allocated_bytes as f64 * it.summary.scale()).filter(|it| *it > 0.0)
        }),
    ];
    changes.retain(|it| it.values.iter().any(Option::is_some));
    changes
}
