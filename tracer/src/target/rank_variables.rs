//! The environment variables that give a process its rank, the size of its job, and its device.

use super::environment::Environment;

/// The variables in which a framework's launcher gives the rank, the most trusted first.
const LAUNCHER_RANK_VARIABLES: [&str; 3] = ["RANK", "RANK_ID", "MS_NODE_ID"];
/// The variables in which a scheduler or MPI gives the number of a task. A launcher's variables come first.
const SCHEDULER_RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];
pub(super) const SIZE_VARIABLES: [&str; 5] = [
    "WORLD_SIZE",
    "RANK_SIZE",
    "MS_WORKER_NUM",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
];
pub(super) const DEVICE_VARIABLES: [&str; 3] = ["LOCAL_RANK", "ASCEND_DEVICE_ID", "DEVICE_ID"];

/// The names of all variables that hold a rank.
pub(super) fn rank_variable_names() -> impl Iterator<Item = &'static str> {
    LAUNCHER_RANK_VARIABLES
        .into_iter()
        .chain(SCHEDULER_RANK_VARIABLES)
}

/// The rank that the variables give.
///
/// A scheduler's number is that of a task, which is a rank only if the task has not started ranks of its own.
pub(super) fn named_rank(environment: &Environment) -> Option<u32> {
    let tasks = environment.number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"]);
    let is_one_rank_per_task = tasks
        .zip(world_size(environment))
        .is_none_or(|(tasks, ranks)| tasks == ranks);
    environment
        .number(&LAUNCHER_RANK_VARIABLES)
        .or(environment
            .number(&SCHEDULER_RANK_VARIABLES)
            .filter(|_| is_one_rank_per_task))
        .or_else(|| single_host_rank(environment))
}

/// In a job that has only one host, the local rank is the rank.
fn single_host_rank(environment: &Environment) -> Option<u32> {
    let local_size = environment.number(&["LOCAL_WORLD_SIZE"])?;
    let world_size = environment.number(&["WORLD_SIZE"])?;
    environment
        .number(&["LOCAL_RANK"])
        .filter(|_| local_size == world_size)
}

pub fn world_size(environment: &Environment) -> Option<u32> {
    environment.number(&SIZE_VARIABLES)
}

/// The values of the rank and device variables. A parent and its child are different ranks only if these differ.
pub(super) fn rank_and_device_values(environment: &Environment) -> Vec<Option<u32>> {
    rank_variable_names()
        .chain(DEVICE_VARIABLES)
        .map(|name| environment.number(&[name]))
        .collect()
}
