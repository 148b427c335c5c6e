//! Turns the waits in the logs into the edges of the [`WaitGraph`].
//!
//! A wait that names its peer is an edge to that peer. A wait that does not is an edge to every member of its
//! communicator that did not wait in it.

use foldhash::{HashMap, HashSet};

use super::graph::{Edge, Node, WaitGraph};
use super::job::Job;
use crate::model::Name;
use crate::model::language::phrase;
use crate::model::logs::{Event, Peer, Stage, Symptom, Wait};

/// If more ranks of a communicator left no log, they are not listed one by one.
const MAX_LISTED_MISSING: usize = 16;

impl WaitGraph {
    pub fn of(job: &mut Job) -> Self {
        let mut graph = Self::default();
        let logged = job.members.len();
        for index in 0..logged {
            graph.add_accusations(job, index);
            graph.add_gathering(job, index);
        }
        let waiting: Vec<usize> = (0..logged)
            .filter(|index| job.members[*index].is_waiting())
            .collect();
        let unnamed: Vec<_> = waiting
            .iter()
            .filter_map(|index| graph.add_waits(job, *index))
            .collect();
        let mut has_absent = HashMap::default();
        for (index, symptom, group) in unnamed {
            if *has_absent
                .entry(group.clone())
                .or_insert_with(|| graph.add_absent(job, group.as_ref()))
            {
                let edge = Edge {
                    symptom,
                    is_named: false,
                };
                graph.add_edge(Node::Member(index), Node::Absent(group), Some(edge));
            }
        }
        graph
    }

    fn add_accusations(&mut self, job: &mut Job, index: usize) {
        for position in 0..job.members[index].log.symptoms.len() {
            if let Event::Heartbeat { accused, .. } = job.members[index].log.symptoms[position].event.clone()
                && let Some(accused) = job.resolve(index, &accused, None)
            {
                self.accusers.entry(accused).or_default().push((index, position));
                if job.members[index].is_waiting() && !job.members[accused].is_waiting() {
                    self.add_named(index, accused, position);
                }
            }
        }
    }

    fn add_gathering(&mut self, job: &mut Job, root: usize) {
        let log = &job.members[root].log;
        let is_gathering = |symptom: &Symptom| symptom.wait().is_some_and(|wait| !wait.connected.is_empty());
        let Some((position, newest)) = log
            .symptoms
            .iter()
            .position(is_gathering)
            .zip(log.groups.last().cloned())
        else {
            return;
        };
        let connected = log.symptoms[position]
            .wait()
            .into_iter()
            .flat_map(|wait| &wait.connected);
        let connected: HashSet<u32> = connected.copied().collect();
        for rank in (0..newest.size.unwrap_or(0)).filter(|rank| !connected.contains(rank)) {
            if let Some(absent) = job.in_group(&newest.group, rank).filter(|absent| *absent != root) {
                self.unconnected.insert(absent);
                self.add_named(root, absent, position);
            }
        }
    }

    /// Adds the waits that name a peer. If there is none, returns the member, its clearest wait and that wait's group.
    fn add_waits(&mut self, job: &mut Job, index: usize) -> Option<(usize, usize, Option<Name>)> {
        self.node(Node::Member(index));
        let symptoms = job.members[index].log.symptoms.iter().enumerate();
        let current = symptoms.filter(|(_, symptom)| !symptom.is_outlived);
        let waits: Vec<(usize, Wait)> = current
            .filter_map(|(position, symptom)| Some((position, symptom.wait()?.clone())))
            .collect();
        let mut groups = Vec::new();
        for (position, wait) in &waits {
            let newest = || {
                job.members[index]
                    .log
                    .groups
                    .last()
                    .map(|membership| membership.group.clone())
            };
            let is_set_up = wait.stage <= Stage::Joining;
            let group = if is_set_up {
                newest()
            } else {
                job.group_of(index, wait)
            };
            for peer in &wait.peers {
                if let Some(peer) = job
                    .resolve(index, peer, group.as_ref())
                    .filter(|peer| *peer != index)
                {
                    self.add_named(index, peer, *position);
                }
            }
            let root = group
                .as_ref()
                .filter(|_| wait.stage == Stage::Joining)
                .and_then(root_of);
            if let Some(root) = root.filter(|_| !self.unconnected.contains(&index))
                && let Some(root) = job.resolve(index, &root, None).filter(|root| *root != index)
                && (job.members[root].is_missing || self.has_edges(root))
            {
                self.add_named(index, root, *position);
            }
            groups.push((*position, wait.stage, group));
        }
        let mut distinct: Vec<&Option<Name>> = groups.iter().map(|(.., group)| group).collect();
        distinct.sort();
        distinct.dedup();
        if distinct.len() > 1 {
            distinct.retain(|group| group.is_some());
        }
        for group in distinct {
            self.waiting_in.entry(group.clone()).or_default().push(index);
        }
        let (position, stage, group) = groups
            .into_iter()
            .min_by_key(|(_, stage, group)| (group.is_none(), *stage))?;
        // It gave up on a root that had waited for it in vain.
        let is_too_late = stage == Stage::Joining && self.unconnected.contains(&index);
        (!self.has_edges(index) && !is_too_late).then_some((index, position, group))
    }

    /// Returns whether anybody is absent.
    fn add_absent(&mut self, job: &mut Job, name: Option<&Name>) -> bool {
        let in_group: HashSet<usize> = self.waiting_in[&name.cloned()].iter().copied().collect();
        let waits_in_unknown_group: HashSet<usize> = self
            .waiting_in
            .get(&None)
            .into_iter()
            .flatten()
            .copied()
            .collect();
        let is_absent = |index: &usize| !in_group.contains(index) && !waits_in_unknown_group.contains(index);
        let group = name.and_then(|name| job.groups.get(name));
        let (mut absent, unknown): (Vec<usize>, Vec<u32>) = match group.filter(|group| group.size.is_some()) {
            Some(group) => {
                let ranks = (0..group.size.unwrap_or(0)).filter(|rank| !group.members.contains_key(rank));
                (group.members.values().copied().collect(), ranks.collect())
            }
            None => {
                let may_be_cause = |index: &usize| {
                    let member = &job.members[*index];
                    let has_failed = member.fault.as_ref().is_some_and(|fault| fault.has_ended);
                    (member.is_rank() || has_failed) && !member.is_waiting()
                };
                let ranks = job.missing_ranks.numbers().map(|rank| rank as u32);
                (
                    (0..job.members.len()).filter(may_be_cause).collect(),
                    ranks.collect(),
                )
            }
        };
        let has_size = group.is_some_and(|group| group.size.is_some());
        if unknown.len() > MAX_LISTED_MISSING && job.missing_ranks.count() > MAX_LISTED_MISSING as u64 {
            absent.push(
                *self
                    .unlisted
                    .get_or_insert_with(|| job.with_name(phrase("the ranks without a log").into())),
            );
        } else {
            absent.extend(
                unknown
                    .into_iter()
                    .filter_map(|rank| match name.filter(|_| has_size) {
                        Some(name) => job.in_group(name, rank),
                        None => job.with_rank(rank),
                    }),
            );
        }
        absent.retain(is_absent);
        for index in &absent {
            self.add_edge(Node::Absent(name.cloned()), Node::Member(*index), None);
        }
        !absent.is_empty()
    }
}

/// The root of a communicator is in its name, `IP%NIC_PORT_DEVICE_MICROSECONDS`.
fn root_of(group: &Name) -> Option<Peer> {
    let (server, rest) = group.split_once('%')?;
    Some(Peer::Device(
        Some(server.into()),
        rest.rsplit('_').nth(1)?.parse().ok()?,
    ))
}
