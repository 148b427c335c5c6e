//! The rule for RDMA's errors (CQE). They show a broken link, but a peer's death causes them too.

use foldhash::HashMap;

use super::advice::COLLECT;
use super::blame::{Blame, Case};
use crate::model::language::{phrase, tr};
use crate::model::logs::{Cause, LogLine, LogTime, ProcessLog, Stage, Symptom};

/// HCCL's time-out for a collective, if the log does not state it.
pub const DEFAULT_EXEC_TIMEOUT: LogTime = 1836;
/// A wait can begin this long after the error that causes it.
pub const LONGEST_STEP: LogTime = 900;

/// A member that could not send to another.
struct BrokenLink {
    sender: usize,
    peer: Option<usize>,
    lines: Vec<LogLine>,
}

/// Whether the process ran on for longer than any wait that the error could have caused. HCCL then retried with success.
pub fn is_outlived(symptom: &Symptom, log: &ProcessLog) -> bool {
    let is_rdma_error = symptom.wait().is_some_and(|wait| wait.stage == Stage::Sending);
    let limit = log.exec_timeout.unwrap_or(DEFAULT_EXEC_TIMEOUT) + LONGEST_STEP;
    let is_much_later = |other: &Symptom| {
        other
            .time
            .zip(symptom.time)
            .is_some_and(|(later, time)| later - time > limit)
    };
    is_rdma_error
        && log
            .symptoms
            .iter()
            .filter(|other| other.event != symptom.event)
            .any(is_much_later)
}

pub fn broken_links(case: &Case) -> Option<Blame> {
    let links = find(case);
    let mut senders: Vec<usize> = links.iter().map(|link| link.sender).collect();
    senders.dedup();
    let mut peers: Vec<usize> = links.iter().filter_map(|link| link.peer).collect();
    peers.sort_unstable();
    peers.dedup();
    let members = &case.job.members;

    // A peer that logged nothing, while ranks without such errors timed out, had died.
    let is_silent = |index: &usize| !members[*index].is_missing && !members[*index].is_waiting();
    if senders.is_empty() || peers.iter().any(is_silent) && case.waiting().len() > senders.len() {
        return None;
    }
    let evidence = links.iter().flat_map(|link| link.lines.clone());
    let to_peers = if peers.is_empty() {
        String::new()
    } else {
        tr!(" to {names}", names = case.names(&peers))
    };
    let failure = tr!(
        "RDMA gave up sending from {names}{to_peers}.",
        names = case.names(&senders),
        to_peers
    );

    let on_one_host = |indices: &[usize]| {
        let host = |index: &usize| &members[*index].host;
        !indices.is_empty()
            && indices
                .iter()
                .all(|index| host(index).is_some() && host(index) == host(&indices[0]))
    };
    let blame = if let Some(common) = common_end(&links) {
        let text = tr!(
            "{failure} All these links end at {names}, so its port has failed, or it has died.",
            failure,
            names = case.names(&[common])
        );
        Blame::found(Cause::LinkError, vec![common], text)
    } else if senders.len() > 1 && on_one_host(&senders) && !on_one_host(&peers) {
        let text = tr!(
            "{failure} The senders share a host, so look at its ports first. Peers that have died cause this too.",
            failure
        );
        Blame {
            suspects: peers,
            ..Blame::found(Cause::LinkError, senders, text)
        }
    } else {
        let are_alive = !peers.is_empty() && peers.iter().all(|index| members[*index].is_waiting());
        peers.retain(|index| !senders.contains(index));
        let ends = [peers, senders].concat();
        if are_alive {
            Blame::found(
                Cause::LinkError,
                ends,
                tr!(
                    "{failure} Both ends were alive, so the link between them failed.",
                    failure
                ),
            )
        } else {
            let text = tr!(
                "{failure} Either the link failed, or the peer had died.{missing_logs}",
                failure,
                missing_logs = case.describe_missing()
            );
            let blame = Blame::undecided(Cause::LinkError, ends, text);
            let advice = tr!(
                "{logs} from the peer's host. {advice}",
                logs = phrase(COLLECT),
                advice = blame.advice
            );
            blame.with_advice(advice)
        }
    };
    Some(blame.with_evidence(evidence))
}

fn find(case: &Case) -> Vec<BrokenLink> {
    let mut links = Vec::new();
    for sender in case.waiting() {
        let symptoms = case.job.members[sender].log.symptoms.iter().enumerate();
        for (position, symptom) in symptoms.filter(|(_, symptom)| !symptom.is_outlived) {
            if symptom.wait().is_some_and(|wait| wait.stage == Stage::Sending) {
                let mut peers: Vec<Option<usize>> = case.graph.peers(sender, position).map(Some).collect();
                peers.resize(peers.len().max(1), None);
                links.extend(peers.into_iter().map(|peer| BrokenLink {
                    sender,
                    peer,
                    lines: symptom.lines(),
                }));
            }
        }
    }
    links
}

/// The one member at which all broken links end, if they have different other ends.
fn common_end(links: &[BrokenLink]) -> Option<usize> {
    let mut pairs: Vec<[usize; 2]> = links
        .iter()
        .filter_map(|link| Some([link.sender.min(link.peer?), link.sender.max(link.peer?)]))
        .collect();
    pairs.sort_unstable();
    pairs.dedup();
    let mut counts: HashMap<usize, usize> = HashMap::default();
    for end in pairs.iter().flatten() {
        *counts.entry(*end).or_default() += 1;
    }
    let mut common = counts
        .into_iter()
        .filter(|(_, count)| *count == pairs.len() && *count > 1);
    common.next().map(|(end, _)| end)
}
