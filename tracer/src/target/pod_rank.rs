//! A rank variable that numbers a whole pod or task, and that its trainers have only inherited.
//!
//! torchrun gives each trainer its own. `torch.multiprocessing.spawn` and the like pass the rank as an argument, and
//! leave what the cluster's operator or scheduler has set.

use super::environment::Environment;
use super::job_key::JobKey;
use super::maps::Maps;
use super::process::Process;
use super::rank_variables::{
    DEVICE_VARIABLES, SIZE_VARIABLES, named_rank, rank_and_device_values, rank_variable_names,
};
use super::trainer_hints::{has_device_threads, may_train};
use crate::os::ProcessTree;

/// The variables that describe the trainer's pod or task, and not the trainer itself.
pub fn foreign_variables(
    tree: &ProcessTree,
    process: &Process,
    environment: &Environment,
) -> Vec<&'static str> {
    let Some(rank) = named_rank(environment) else {
        return Vec::new();
    };
    // The highest ancestor from which the rank was inherited without a change, with its variables.
    let mut origin = None;
    let mut replaces_another = false;
    for ancestor in tree.ancestors(process.pid()) {
        let Some((_, their_variables)) = open_with_environment(ancestor) else {
            break;
        };
        match named_rank(&their_variables) {
            Some(other) if other == rank => origin = Some((ancestor, their_variables)),
            other => {
                replaces_another = other.is_some();
                break;
            }
        }
    }

    // The Ascend operator lists the pod's chips in LOCAL_RANK, and counts those of all pods as the size.
    let has_many_chips = environment
        .get("LOCAL_RANK")
        .is_some_and(|list| list.contains(','));
    if has_many_chips && !replaces_another {
        return rank_variable_names().collect();
    }
    let Some((_, inherited)) = origin.filter(|(origin, _)| has_peer(tree, *origin, process, environment))
    else {
        return Vec::new();
    };
    let others = SIZE_VARIABLES.into_iter().chain(DEVICE_VARIABLES);
    others
        .filter(|name| environment.get(name) == inherited.get(name))
        .chain(rank_variable_names())
        .collect()
}

/// Whether another trainer of the same job has inherited the same rank from `origin`.
fn has_peer(tree: &ProcessTree, origin: u32, process: &Process, environment: &Environment) -> bool {
    let pid = process.pid();
    let parent = tree.ancestors(pid).next();
    let job_of = |process: &Process, environment: &Environment| {
        Some(JobKey::of(process, environment, tree.stat(process.pid())?.pgrp))
    };
    let has_device = |pid| Process::open(pid).is_ok_and(|process| has_device_threads(&process));
    // Under `run`, ranks are found before they have opened their devices.
    let is_starting = !has_device_threads(process) && parent.is_some_and(may_train);

    let family = tree
        .processes()
        .map(|(other, _)| other)
        .filter(|other| *other == origin || tree.is_under(*other, origin));
    for other in family.filter(|other| *other != pid) {
        let is_sibling = tree.ancestors(other).next() == parent;
        if !(has_device(other) || (is_starting && is_sibling && may_train(other))) {
            continue;
        }
        let Some((peer, their_variables)) = open_with_environment(other) else {
            continue;
        };
        let is_helper = (tree.is_under(other, pid) || tree.is_under(pid, other))
            && rank_and_device_values(&their_variables) == rank_and_device_values(environment);
        if !is_helper
            && named_rank(&their_variables) == named_rank(environment)
            && job_of(&peer, &their_variables) == job_of(process, environment)
        {
            return true;
        }
    }
    false
}

fn open_with_environment(pid: u32) -> Option<(Process, Environment)> {
    let process = Process::open(pid).ok()?;
    let environment = Environment::read(&process, &Maps::read(&process).ok()?);
    Some((process, environment))
}
