//! The result of `hang`, for programs.

use serde_json::{Value, json};

use super::rank_sets::{Role, similar_ranks};
use crate::analysis::hang::HangDiagnosis;
use crate::model::snapshot::{DeadRank, JobSnapshot, RankSnapshot, ThreadSnapshot};
use crate::model::{CaptureOutcome, SECOND};

/// The diagnosis, with every thread of every rank.
pub fn json(job: &JobSnapshot, diagnosis: &HangDiagnosis, outcome: &CaptureOutcome) -> Value {
    let mut ranks: Vec<Value> = job.ranks.iter().map(|rank| rank_json(rank, diagnosis)).collect();
    for DeadRank { rank, host } in &job.dead {
        let role = diagnosis.culprits.contains(rank).then_some(Role::Culprit.name());
        ranks.push(json!({ "rank": rank, "host": host, "pid": null, "role": role, "doing": "is dead" }));
    }
    ranks.sort_by_key(|entry| entry["rank"].as_u64());

    let mut result = json!(diagnosis);
    result["ranks"] = ranks.into();
    result["controllers"] = job.controllers.iter().map(controller_json).collect();
    result["alike"] = similar_ranks(job, diagnosis)
        .iter()
        .map(|set| Value::from_iter(set.ranks.iter().map(|rank| rank.rank.rank)))
        .collect();
    result["looked_s"] = json!(job.length as f64 / SECOND as f64);
    result["complete"] = json!(outcome.is_complete());
    result["notices"] = json!(outcome.notices);
    result
}

fn rank_json(rank: &RankSnapshot, diagnosis: &HangDiagnosis) -> Value {
    let mut entry = process_json(rank);
    entry["rank"] = json!(rank.rank.rank);
    entry["role"] = json!(Role::of(rank, diagnosis).map(Role::name));
    entry["advanced"] = json!(rank.has_advanced);
    entry["last_collective"] = json!(last_collective(rank));
    entry["process_groups"] = json!(rank.groups);
    entry["workers"] = rank.workers.iter().map(thread_json).collect();
    entry
}

fn controller_json(controller: &RankSnapshot) -> Value {
    let mut entry = process_json(controller);
    entry["role"] = json!(controller.rank.role.as_ref().map(|role| &role.name));
    entry
}

/// What ranks and controllers both have.
fn process_json(process: &RankSnapshot) -> Value {
    let thread = process.main_thread();
    json!({
        "host": process.rank.host,
        "pid": process.rank.pid,
        "title": process.rank.role.as_ref().map(|role| &role.title),
        "doing": process.description(),
        "location": thread.location(),
        "source": thread.source,
        "python_stack": thread.python,
        "native_stack": thread.native,
        "threads": Value::from_iter(process.threads.iter().map(thread_json)),
    })
}

/// The last collective of the process group that has issued most. Groups with unfinished work are preferred.
fn last_collective(rank: &RankSnapshot) -> Option<Value> {
    let group = rank.groups.iter().max_by_key(|group| {
        let has_unfinished_work = group.pending.as_ref().is_some_and(|pending| !pending.is_empty());
        (has_unfinished_work, group.issued)
    })?;
    Some(json!({ "group": group.name, "operation": group.last_operation, "sequence": group.issued }))
}

fn thread_json(thread: &ThreadSnapshot) -> Value {
    json!({
        "pid": thread.pid,
        "tid": thread.tid,
        "name": thread.name,
        "state": thread.state,
        "doing": thread.description(),
        "blocked": thread.blocked,
        "python_stack": thread.python,
        "native_stack": thread.native,
    })
}
