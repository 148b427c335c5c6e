//! What a capture says about a rank apart from its slices: its host, its clock and its communicators.

use tracer_analysis::model::{ImportedDetails, MILLISECOND, Rank, SECOND, Time};

use crate::case::Case;
use crate::job::Job;
use crate::layout::{RANKS_PER_HOST, Role, host_of};
use crate::random::Random;

const EPOCH: Time = 1_760_000_000 * SECOND;
const MAX_CLOCK_ERROR: Time = 60 * MILLISECOND;

/// The source of what only a capture has: the errors of clocks, and the names of communicators.
fn labels(job: &Job) -> Random {
    job.random.keyed(usize::MAX)
}

/// A communicator's hash says nothing about its role or its members.
pub fn communicator_hash(job: &Job, id: usize) -> u64 {
    labels(job).fork().keyed(id).bits()
}

/// Metadata names the job's own groups. The others are known only by their hashes.
pub fn communicator_name(job: &Job, id: usize) -> String {
    let hash = communicator_hash(job, id);
    if job.recording.has_metadata && job.communicators.all[id].role != Role::Pair {
        format!("group_name_{}", hash >> 24)
    } else {
        format!("group {hash}")
    }
}

fn role_name(job: &Job, role: Role) -> &'static str {
    match role {
        Role::Tensor => "tp",
        Role::Context => "cp",
        Role::Data if job.layout.context > 1 => "dp_cp",
        Role::Data => "dp",
        Role::Expert => "ep",
        Role::ExpertData => "edp",
        Role::Pipeline | Role::Pair => "pp",
        Role::Model => "mp",
        Role::Embedding => "embd",
        Role::World => "default_group",
    }
}

pub fn describe_rank(case: &Case, rank: usize) -> Rank {
    let job = &case.job;
    let mut details = ImportedDetails::default();
    if job.recording.has_metadata {
        details.stage = Some(job.layout.place(rank).stage as u32);
        for role in Role::OF_GROUPS {
            if let Some(id) = job.communicators.id(role, rank) {
                let members = job.communicators.all[id]
                    .members
                    .iter()
                    .map(|&member| member as u32);
                details
                    .members
                    .insert(communicator_name(job, id), members.collect());
                details
                    .roles
                    .insert(communicator_name(job, id), role_name(job, role).into());
            }
        }
    }
    let knows_world = job.recording.has_metadata || !case.is_whole();
    Rank {
        rank: rank as u32,
        device: Some(device_of(rank)),
        host: format!("node{}", host_of(rank)),
        pid: pid_of(rank),
        world_size: knows_world.then_some(job.layout.world() as u32),
        imported: Some(details),
        ..Rank::default()
    }
}

pub fn device_of(rank: usize) -> u32 {
    (rank % RANKS_PER_HOST) as u32
}

pub fn pid_of(rank: usize) -> u32 {
    4000 + rank as u32
}

/// What a rank's clock shows at the start of the simulation.
pub fn clock_origin(job: &Job, rank: usize) -> Time {
    let error = labels(job).keyed(host_of(rank)).uniform(-1.0..1.0) * MAX_CLOCK_ERROR as f64;
    EPOCH + error as Time
}
