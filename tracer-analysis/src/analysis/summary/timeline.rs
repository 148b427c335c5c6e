//! The order and the times of a rank's kernels, which the replay needs. A kernel takes about eight bytes.

use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use prost::encoding::{decode_varint, encode_varint};

use super::kernel_store::{KernelBytes, KernelStore};
use super::launch_times::{LaunchTime, LaunchTimes};
use crate::model::kernels::Purpose;
use crate::model::{Category, NameMap, Slice, StepData, Time, key, name};

/// A job may put a counter in its names. After this many types, all new ones count as one.
const MAX_TYPES: usize = 1 << 14;

/// The kernels of each step of one rank.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct Timeline {
    /// One entry for each of the summary's first steps.
    pub steps: Vec<StepTimeline>,
    /// The types of kernel, such as `MatMulV2`.
    pub types: NameMap<Purpose>,
}

/// The kernels of one step.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug)]
pub(in crate::analysis) struct StepTimeline {
    /// The step's start, or the end of the work of earlier steps if that is later.
    pub start: Time,
    /// The step's end, or the end of its work if that is later.
    pub end: Time,
    /// The start of its first kernel or collective, which may be before `start`.
    pub work_start: Time,
    /// How long before `start` the host began the step.
    pub host_lead: Time,
    /// The median time between two launches, or 0 if that is not known.
    pub launch_pace: Time,
    /// The number of elements in its kernels' inputs. It is 0 if the capture has no shapes.
    pub input_elements: i64,
    /// For each kernel, four varints: its type, the time since the start before it, its duration, and its launch.
    encoded: KernelBytes,
}

/// One kernel of a timeline.
#[derive(Clone, Copy, Debug)]
pub(in crate::analysis) struct Kernel {
    pub type_index: u32,
    pub start: Time,
    pub end: Time,
    pub launch: LaunchTime,
}

impl Timeline {
    /// `work` is the step's kernels and collectives, in order of start.
    pub fn add(&mut self, step: &StepData, work: &[&Slice], input_elements: f64) {
        let start = step.start.max(step.earlier_work_end());
        let work_start = work.first().map_or(start, |slice| slice.start);
        let launches = LaunchTimes::of(step, work);
        let mut launch_times = launches.kernels.into_iter();
        let mut encoded = Vec::new();
        let mut previous_start = work_start;
        for kernel in work.iter().filter(|slice| slice.category == Category::Kernel) {
            encode_varint(self.type_index(kernel).into(), &mut encoded);
            encode_varint(kernel.start.abs_diff(previous_start), &mut encoded);
            encode_varint(kernel.end.abs_diff(kernel.start), &mut encoded);
            let launch = launch_times.next().unwrap_or_default();
            encode_varint(
                launch.work.unsigned_abs() << 1 | u64::from(launch.follows_wait),
                &mut encoded,
            );
            previous_start = kernel.start;
        }
        let ends = work.iter().map(|slice| slice.end);
        self.steps.push(StepTimeline {
            start,
            end: ends.fold(step.end.max(start), Time::max),
            work_start,
            host_lead: start.saturating_sub(step.start),
            launch_pace: launches.pace,
            input_elements: input_elements as i64,
            encoded: KernelBytes::InMemory(encoded.into()),
        });
    }

    /// Offers the store the kernels of the newest step.
    pub fn store_newest(&mut self, store: &Arc<dyn KernelStore>) {
        if let Some(step) = self.steps.last_mut() {
            step.encoded.offer_to(store);
        }
    }

    /// Whether a store has failed to give kernels back, so that a step may have seemed to have none.
    pub fn has_lost_kernels(&self) -> bool {
        self.steps.iter().any(|step| step.encoded.has_store_failed())
    }

    fn type_index(&mut self, kernel: &Slice) -> u32 {
        let name = kernel.text(key::OP_TYPE).unwrap_or(&kernel.name);
        let is_left_out = self.types.entries().len() >= MAX_TYPES && self.types.index_of(name).is_none();
        let name = if is_left_out { &name!("(others)") } else { name };
        self.types.index_or_insert_with(name, || Purpose::of(kernel)) as u32
    }
}

impl StepTimeline {
    /// The kernels, in order of start.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        let encoded = self.encoded.read().unwrap_or_default();
        let mut position = 0;
        let mut start = self.work_start;
        std::iter::from_fn(move || {
            let mut rest = encoded.get(position..).filter(|rest| !rest.is_empty())?;
            let mut next = || decode_varint(&mut rest).ok();
            let type_index = next()? as u32;
            start = start.saturating_add_unsigned(next()?);
            let end = start.saturating_add_unsigned(next()?);
            let launch = next()?;
            position = encoded.len() - rest.len();
            Some(Kernel {
                type_index,
                start,
                end,
                launch: LaunchTime {
                    work: (launch >> 1) as Time,
                    follows_wait: launch & 1 == 1,
                },
            })
        })
    }
}
