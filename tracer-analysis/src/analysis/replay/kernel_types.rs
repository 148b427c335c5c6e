//! One numbering of the kernel types of all ranks.

use foldhash::HashMap;

use crate::analysis::kernel_class::kernel_class;
use crate::analysis::summary::RankSummary;
use crate::model::Name;
use crate::model::kernels::Purpose;

/// The kernel types of a job.
pub(in crate::analysis) struct KernelTypes {
    pub all: Vec<JobKernelType>,
    /// For each lane, the job's index of each of the rank's own types.
    indices: Vec<Vec<u32>>,
}

/// One type of kernel.
pub(in crate::analysis) struct JobKernelType {
    pub name: Name,
    pub purpose: Purpose,
    pub is_attention: bool,
}

impl KernelTypes {
    pub(super) fn of(ranks: &[&RankSummary]) -> Self {
        let mut all = Vec::new();
        let mut by_name: HashMap<&Name, u32> = HashMap::default();
        let mut indices = Vec::new();
        for rank in ranks {
            let mut own_indices = Vec::new();
            for (name, purpose) in rank.summary.timeline.types.entries() {
                own_indices.push(*by_name.entry(name).or_insert_with(|| {
                    all.push(JobKernelType {
                        name: name.clone(),
                        purpose: *purpose,
                        is_attention: kernel_class(name).as_str() == "attention",
                    });
                    all.len() as u32 - 1
                }));
            }
            indices.push(own_indices);
        }
        Self { all, indices }
    }

    pub(super) fn job_index(&self, lane: usize, own_index: u32) -> u32 {
        self.indices[lane][own_index as usize]
    }

    pub fn get(&self, index: u32) -> &JobKernelType {
        &self.all[index as usize]
    }
}
