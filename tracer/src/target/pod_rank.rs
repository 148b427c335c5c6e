//! A rank variable that numbers a whole pod or task, and that its trainers have only inherited.
//!
//! torchrun gives each trainer its own. `torch.multiprocessing.spawn` and the like pass the rank as an argument, and
//! leave what the cluster's operator or scheduler has set.

use super::discovery::{has_device_threads, may_train};
use super::identity::{self, DEVICE_VARIABLES, RANK_VARIABLES, SIZE_VARIABLES};
use super::jobs::JobKey;
use super::{Environment, Maps, Process};
use crate::os::ProcessTree;

/// The variables that say nothing of this trainer itself.
pub fn foreign_variables(
    tree: &ProcessTree,
    process: &Process,
    environment: &Environment,
) -> Vec<&'static str> {
    let Some(rank) = identity::named_rank(environment) else {
        return Vec::new();
    };
    let mut origin = None;
    let mut replaces_another = false;
    for ancestor in tree.ancestors(process.pid()) {
        let Some((_, theirs)) = read(ancestor) else { break };
        match identity::named_rank(&theirs) {
            Some(other) if other == rank => origin = Some((ancestor, theirs)),
            other => {
                replaces_another = other.is_some();
                break;
            }
        }
    }

    // The Ascend operator lists the pod's chips there, and counts those of all pods as the size.
    let has_many_chips = environment
        .get("LOCAL_RANK")
        .is_some_and(|list| list.contains(','));
    if has_many_chips && !replaces_another {
        return RANK_VARIABLES.into();
    }
    let Some((_, inherited)) = origin.filter(|(origin, _)| has_peer(tree, *origin, process, environment))
    else {
        return Vec::new();
    };
    let others = SIZE_VARIABLES.into_iter().chain(DEVICE_VARIABLES);
    others
        .filter(|name| environment.get(name) == inherited.get(name))
        .chain(RANK_VARIABLES)
        .collect()
}

/// Whether another trainer of its job has the same rank from `origin`.
fn has_peer(tree: &ProcessTree, origin: u32, process: &Process, environment: &Environment) -> bool {
    let pid = process.pid();
    let parent = tree.ancestors(pid).next();
    let job_of = |process: &Process, environment: &Environment| {
        Some(JobKey::of(process, environment, tree.stat(process.pid())?.pgrp))
    };
    let has_device = |pid| Process::open(pid).is_ok_and(|process| has_device_threads(&process));
    // Under `run`, ranks are met before they have opened their devices.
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
        let Some((peer, theirs)) = read(other) else {
            continue;
        };
        let is_helper = (tree.is_under(other, pid) || tree.is_under(pid, other))
            && identity::rank_variables(&theirs) == identity::rank_variables(environment);
        if !is_helper
            && identity::named_rank(&theirs) == identity::named_rank(environment)
            && job_of(&peer, &theirs) == job_of(process, environment)
        {
            return true;
        }
    }
    false
}

fn read(pid: u32) -> Option<(Process, Environment)> {
    let process = Process::open(pid).ok()?;
    let environment = Environment::read(&process, &Maps::read(&process).ok()?);
    Some((process, environment))
}
