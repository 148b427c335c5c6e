//! The floating-point operations of one step, from whichever source knows the most of them.

use borsh::{BorshDeserialize, BorshSerialize};
use serde::Serialize;

use crate::model::{Category, Slice, StepData, Time, key};

/// The mstx domain in which torch_npu's profiler names a range `FLOPS-OPERATOR`.
const FLOPS_DOMAIN: &str = "mfu_flops";
/// MSPTI's types of the kernels that run on the cube cores.
const CUBE_KERNEL_TYPES: [&str; 2] = ["KERNEL_AICORE", "KERNEL_MIX_AIC"];

/// Where a count of FLOPs comes from.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FlopsSource {
    /// The shapes in the vendor's kernel table.
    KernelShapes,
    /// The framework's operators.
    Operators,
    /// The vendor's `mfu_flops` ranges.
    Ranges,
}

/// The FLOPs of one step.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug)]
pub(in crate::analysis) struct StepFlops {
    pub source: FlopsSource,
    pub flops: f64,
    /// The time of the kernels whose FLOPs are counted. It is 0 if the source does not say which those are.
    pub counted_time: Time,
    /// The time of all kernels on the cube cores.
    pub cube_time: Time,
}

impl StepFlops {
    /// Returns `None` if the step has no count.
    pub fn of(step: &StepData) -> Option<Self> {
        let mut kernels = Self::none(FlopsSource::KernelShapes);
        let mut operators = Self::none(FlopsSource::Operators);
        let mut ranges = Self::none(FlopsSource::Ranges);
        for slice in &step.slices {
            match slice.category {
                Category::Kernel => kernels.add(slice.number(key::FLOPS), Some(slice.duration())),
                Category::Framework => {
                    operators.add(slice.number(key::FLOPS), slice.number(key::DEVICE_TIME))
                }
                Category::Marker => ranges.add(flops_in_name(slice), None),
                _ => {}
            }
        }
        let best = [ranges, operators, kernels]
            .into_iter()
            .filter(|count| count.flops > 0.0)
            .max_by(|one, other| one.flops.total_cmp(&other.flops))?;
        let cube_kernels = step.slices.iter().filter(|slice| is_cube_kernel(slice));
        Some(Self {
            cube_time: cube_kernels.map(Slice::duration).fold(0, Time::saturating_add),
            ..best
        })
    }

    fn none(source: FlopsSource) -> Self {
        Self {
            source,
            flops: 0.0,
            counted_time: 0,
            cube_time: 0,
        }
    }

    fn add(&mut self, flops: Option<i64>, device_time: Option<Time>) {
        if let Some(flops @ 1..) = flops {
            self.flops += flops as f64;
            self.counted_time = self.counted_time.saturating_add(device_time.unwrap_or(0));
        }
    }
}

/// A range may also be drawn on the device, so only the one on the host counts.
fn flops_in_name(marker: &Slice) -> Option<i64> {
    marker.thread_id()?;
    marker
        .text(key::DOMAIN)
        .filter(|domain| domain.as_str() == FLOPS_DOMAIN)?;
    marker.name.split_once('-')?.0.parse().ok()
}

fn is_cube_kernel(slice: &Slice) -> bool {
    slice.category == Category::Kernel
        && slice
            .text(key::KERNEL_TYPE)
            .is_some_and(|core| CUBE_KERNEL_TYPES.contains(&core.as_str()))
}
