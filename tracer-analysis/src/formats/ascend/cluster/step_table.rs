//! The summary's table of steps: a row for each rank, and then the highest times of each pipeline stage.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::rank_tables::{RankTables, StepRow};
use crate::formats::ascend::read::rank_facts::json_integer;

pub struct StepTable {
    pub rows: Vec<SummaryRow>,
    /// Megatron's arguments say where each rank is.
    pub has_positions: bool,
}

pub struct SummaryRow {
    pub subject: Subject,
    pub step: StepRow,
}

/// What a row is about.
pub enum Subject {
    Rank {
        rank: u32,
        /// Its index in data, pipeline and tensor parallelism.
        position: Option<[u32; 3]>,
    },
    Stage(BTreeSet<u32>),
}

/// The degrees of parallelism of a job that has no others.
#[derive(Clone, Copy)]
struct Degrees {
    tensor: u32,
    data: u32,
}

impl StepTable {
    pub fn of(ranks: &[RankTables], stages: &[BTreeSet<u32>]) -> Self {
        let degrees = Degrees::of(ranks);
        let mut rows = Vec::new();
        let mut highest: IndexMap<(&str, Option<usize>), StepRow> = IndexMap::new();
        for tables in ranks {
            let rank = tables.rank;
            let stage = stages.iter().position(|stage| stage.contains(&rank));
            for step in &tables.steps {
                let position = degrees.map(|degrees| degrees.position_of(rank));
                rows.push(SummaryRow {
                    subject: Subject::Rank { rank, position },
                    step: step.clone(),
                });
                let of_stage = highest.entry((&step.step, stage)).or_insert_with(|| step.clone());
                for (highest, time) in of_stage.times.iter_mut().zip(step.times) {
                    if time > *highest {
                        *highest = time;
                    }
                }
            }
        }
        if !stages.is_empty() {
            rows.extend(highest.into_iter().map(|((_, stage), step)| SummaryRow {
                subject: Subject::Stage(stage.map(|index| stages[index].clone()).unwrap_or_default()),
                step,
            }));
        }
        Self {
            rows,
            has_positions: degrees.is_some(),
        }
    }
}

impl Degrees {
    fn of(ranks: &[RankTables]) -> Option<Self> {
        let arguments = ranks
            .iter()
            .find_map(|tables| tables.metadata.get("distributed_args"))?;
        let degree = |name: &str| json_integer(&arguments[name]).unwrap_or(1).max(1);
        let tensor = degree("tensor_model_parallel_size");
        let data = degree("data_parallel_size");
        let size = tensor
            .checked_mul(data)?
            .checked_mul(degree("pipeline_model_parallel_size"))?;
        let fits = size == degree("world_size") && ranks.iter().all(|tables| tables.rank < size);
        fits.then_some(Self { tensor, data })
    }

    /// Megatron numbers the ranks by tensor, then by data, and then by pipeline parallelism.
    fn position_of(self, rank: u32) -> [u32; 3] {
        let Self { tensor, data } = self;
        [rank / tensor % data, rank / tensor / data, rank % tensor]
    }
}
