//! Builds jobs with the groups and the traffic of Megatron and of FSDP, and with no metadata.

use crate::analysis::{RankSummary, Summary};
use crate::model::{
    Category, DeviceCoverage, ImportedDetails, MILLISECOND, Rank, Slice, StepData, Track, key,
};

const LAYERS: u32 = 6;
pub const ACTIVATION_BYTES: i64 = 8 << 20;
pub const GRADIENT_BYTES: i64 = 96 << 20;

/// One step of one rank, in which nothing overlaps.
pub struct Program {
    pub rank: u32,
    pub step: StepData,
}

/// The ranks that lie `stride` apart and form groups of `size`, as `(size, stride)`.
pub type Axis = (u32, u32);

pub fn members((size, stride): Axis, rank: u32) -> Vec<u32> {
    let first = rank - rank / stride % size * stride;
    (0..size).map(|index| first + index * stride).collect()
}

fn name(axis: Axis, rank: u32) -> String {
    format!("{axis:?} {}", members(axis, rank)[0])
}

impl Program {
    /// Adds a slice of 1 ms at the end.
    pub fn push(&mut self, category: Category, name: &str, track: Track) -> &mut Slice {
        let start = self.step.end;
        self.step.end += MILLISECOND;
        let slice = Slice::new(category, name.into(), track, start, self.step.end);
        self.step.slices.push_mut(slice)
    }

    pub fn kernel(&mut self, name: &str) -> &mut Slice {
        self.push(Category::Kernel, name, Track::Stream { device: 0, id: 1 })
    }

    pub fn collective(&mut self, operation: &str, axis: Axis, bytes: i64) {
        if axis.0 > 1 {
            let track = Track::Communicator(name(axis, self.rank).into());
            self.push(Category::Collective, &format!("hcom_{operation}_"), track)
                .set(key::BYTES, bytes);
        }
    }

    /// A forward and a backward pass. `after_layer` is told whether it is in the backward pass.
    pub fn passes(&mut self, after_layer: impl Fn(&mut Self, bool)) {
        for is_backward in [false, true] {
            for _ in 0..LAYERS {
                for _ in 0..1 + u32::from(is_backward) {
                    self.kernel("MatMulV2");
                }
                after_layer(self, is_backward);
            }
        }
    }
}

/// A job in which each rank runs `program` once.
pub fn job(world_size: u32, program: impl Fn(&mut Program)) -> Vec<RankSummary> {
    let summarise = |rank| {
        let step = StepData {
            step: Some(1),
            device: Some(DeviceCoverage::default()),
            ..StepData::default()
        };
        let mut built = Program { rank, step };
        program(&mut built);
        let mut summary = Summary::default();
        summary.add(&built.step);
        let rank = Rank {
            rank,
            host: format!("node{}", rank / 8),
            world_size: Some(world_size),
            ..Rank::default()
        };
        RankSummary { rank, summary }
    };
    (0..world_size).map(summarise).collect()
}

/// Megatron's traffic for two micro-batches, without the transfers between stages.
pub fn megatron(tensor: u32, data: u32, pipeline: u32) -> Vec<RankSummary> {
    let world_size = tensor * data * pipeline;
    job(world_size, |program| {
        for _ in 0..2 {
            program.passes(|program, _| program.collective("allReduce", (tensor, 1), ACTIVATION_BYTES));
        }
        program.collective("allReduce", (data, tensor), GRADIENT_BYTES);
        program.collective("allReduce", (pipeline, tensor * data), GRADIENT_BYTES);
        program.collective("allReduce", (world_size, 1), 4);
        program.kernel("ApplyAdamW");
    })
}

/// Gives each rank metadata that names these groups.
pub fn name_groups(ranks: &mut [RankSummary], roles: &[(&str, Axis)]) {
    for RankSummary { rank, .. } in ranks {
        let mut imported = ImportedDetails::default();
        for (role, axis) in roles {
            let communicator = name(*axis, rank.rank);
            imported.roles.insert(communicator.clone(), role.to_string());
            imported.members.insert(communicator, members(*axis, rank.rank));
        }
        rank.imported = Some(imported);
    }
}
