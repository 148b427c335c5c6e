//! Model FLOPs utilisation: the FLOPs of a step, over those that the chip could do in the same time.

use crate::analysis::statistics::{saturating_sum, share};
use crate::analysis::summary::{FlopsSource, RankSummary, StepFlops};
use crate::analysis::typical_steps::typical_indices;
use crate::model::{Chip, CubeCores, Rank, SECOND, Time};

/// The result is a lower bound if the FLOPs of less than this share of the cube kernels' time are counted.
const MIN_COUNTED_SHARE: f64 = 0.9;

/// The arithmetic of the mean rank in a typical step. Only ranks with known FLOPs count.
#[derive(Clone, Debug, PartialEq)]
pub struct Mfu {
    /// Where the count comes from.
    pub source: FlopsSource,
    /// The FLOPs of a step.
    pub flops_per_step: f64,
    /// The rate over the whole step.
    pub flops_per_second: f64,
    /// The share of the cube kernels' time whose FLOPs are counted, if that is known.
    pub counted_share: Option<f64>,
    /// The peak of one device, if it is known and is the same for all ranks.
    pub peak: Option<Peak>,
}

/// The peak rate of one device.
#[derive(Clone, Debug, PartialEq)]
pub enum Peak {
    /// The peak with 16-bit floats of the chip that the capture describes.
    OfChip {
        /// The name of the SoC.
        name: Option<String>,
        /// Its cores and their clock.
        cube: CubeCores,
    },
    /// The user gave it, in FLOP/s.
    Given(f64),
}

/// The sums of one rank's typical steps that have FLOPs.
struct RankFlops<'a> {
    rank: &'a Rank,
    steps: Vec<StepFlops>,
    duration: Time,
}

impl Mfu {
    /// Returns `None` if no rank has FLOPs.
    pub(super) fn of(ranks: &[RankSummary]) -> Option<Self> {
        let counted: Vec<RankFlops> = ranks.iter().filter_map(RankFlops::of).collect();
        let first = counted.first()?;
        let mean = |divisor: fn(&RankFlops) -> f64| {
            let of_ranks = counted.iter().map(|rank| rank.flops() / divisor(rank));
            of_ranks.sum::<f64>() / counted.len() as f64
        };
        let steps = || counted.iter().flat_map(|rank| &rank.steps);
        let counted_time = saturating_sum(steps().map(|step| step.counted_time));
        let cube_time = saturating_sum(steps().map(|step| step.cube_time));

        // A rank whose chip is not known is taken to have that of the others.
        let mut peaks = counted.iter().filter_map(|counted| Peak::of(counted.rank));
        let peak = peaks.next();
        let peak = peak.filter(|first| peaks.all(|other| first.is_close_to(&other)));
        Some(Self {
            source: first.steps[0].source,
            flops_per_step: mean(|rank| rank.steps.len() as f64),
            flops_per_second: mean(|rank| rank.duration as f64 / SECOND as f64),
            counted_share: (counted_time > 0 && cube_time > 0)
                .then(|| share(counted_time, cube_time).min(1.0)),
            peak,
        })
    }

    /// The rate as a share of the peak.
    pub fn utilisation(&self) -> Option<f64> {
        Some(self.flops_per_second / self.peak.as_ref()?.flops_per_second())
    }

    /// Whether a large part of the arithmetic is not counted, or may not be.
    pub fn is_lower_bound(&self) -> bool {
        self.counted_share.is_none_or(|share| share < MIN_COUNTED_SHARE)
    }
}

impl Peak {
    fn of(rank: &Rank) -> Option<Self> {
        let observed_clock = || Some(rank.imported.as_ref()?.megahertz?.1);
        let chip = Chip {
            megahertz: rank.chip.megahertz.or_else(observed_clock),
            ..rank.chip.clone()
        };
        Some(Self::OfChip {
            cube: chip.cube_cores()?,
            name: chip.name,
        })
    }

    /// The peak in FLOP/s.
    pub fn flops_per_second(&self) -> f64 {
        match self {
            Self::OfChip { cube, .. } => cube.peak(),
            Self::Given(peak) => *peak,
        }
    }

    /// Clock rates that were measured differ by their rounding.
    fn is_close_to(&self, other: &Self) -> bool {
        (self.flops_per_second() / other.flops_per_second() - 1.0).abs() < 0.01
    }
}

impl<'a> RankFlops<'a> {
    fn of(RankSummary { rank, summary }: &'a RankSummary) -> Option<Self> {
        let mut indices = typical_indices(&summary.steps);
        indices.retain(|index| summary.flops[*index].is_some());
        let duration = saturating_sum(indices.iter().map(|index| summary.steps[*index].duration));
        (duration > 0).then(|| Self {
            rank,
            steps: indices.iter().filter_map(|index| summary.flops[*index]).collect(),
            duration,
        })
    }

    fn flops(&self) -> f64 {
        self.steps.iter().map(|step| step.flops).sum()
    }
}
