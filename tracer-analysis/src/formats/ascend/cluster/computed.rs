//! Computes each rank's tables from its steps, for a capture that does not have the vendor's own.

use anyhow::Result;

use super::rank_tables::{Collective, OperationId, RankTables, StepRow};
use crate::formats::ascend::write::columns::step_times;
use crate::formats::ascend::write::communication::CollectiveList;
use crate::formats::ascend::write::metadata::rank_metadata;
use crate::formats::ascend::write::work::work_of;
use crate::model::{Rank, StepData};

/// The tables of the ranks whose steps have been added.
#[derive(Default)]
pub struct ComputedTables {
    pub ranks: Vec<RankTables>,
    steps_added: Vec<i64>,
}

impl ComputedTables {
    /// Returns the index by which the rank's steps are added.
    pub fn add_rank(&mut self, rank: &Rank) -> usize {
        self.ranks.push(RankTables {
            rank: rank.rank,
            metadata: rank_metadata(rank),
            ..RankTables::default()
        });
        self.steps_added.push(0);
        self.ranks.len() - 1
    }

    pub fn add_step(&mut self, rank_index: usize, step: &StepData) -> Result<()> {
        let tables = &mut self.ranks[rank_index];
        let number = step
            .step
            .map_or(self.steps_added[rank_index], |number| number as i64);
        self.steps_added[rank_index] += 1;

        // The table cannot say that a time is only a lower bound.
        let is_whole =
            (!step.partial || step.step.is_none()) && step.device.is_some_and(|device| device.missing == 0);
        if let Some(times) = step_times(step).filter(|_| is_whole) {
            tables.steps.push(StepRow {
                step: step.step.map(|number| number.to_string()).unwrap_or_default(),
                times: times.map(|time| time.map(|time| time as f64 / 1e3)),
            });
        }

        let mut collectives = CollectiveList::default();
        collectives.add(step.step, &work_of(step, number));
        for entry in collectives.entries {
            tables.collectives.push(Collective {
                id: OperationId {
                    step: entry.step.to_string(),
                    is_p2p: entry.kind == "p2p",
                    key: entry.key(),
                },
                entry: serde_json::value::to_raw_value(&entry.to_json())?,
            });
        }
        Ok(())
    }
}
