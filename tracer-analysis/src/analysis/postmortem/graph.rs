//! Who waited for whom.
//!
//! A wait that names its peer is an edge to that peer. A wait that does not is an edge to every member of its
//! communicator that did not wait in it. The cause is where the edges end.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::job::Job;
use crate::model::Name;
use crate::model::logs::{Event, Peer, Stage, Symptom, Wait};

/// If more ranks of a communicator left no log, they are not listed one by one.
const MAX_LISTED_MISSING: usize = 16;

#[derive(Clone, Eq, Hash, PartialEq)]
enum Node {
    Member(usize),
    /// Those that did not wait in this communicator. Without one, the ranks that did not wait at all.
    Absent(Option<Name>),
}

/// A wait of one member for another.
#[derive(Clone, Copy)]
pub struct Edge {
    /// The position of the waiter's symptom.
    pub symptom: usize,
    /// The log names the peer.
    pub is_named: bool,
}

pub struct WaitGraph {
    /// The edges out of [`Node::Absent`] have no wait.
    graph: DiGraph<Node, Option<Edge>>,
    nodes: HashMap<Node, NodeIndex>,
    /// The members that waited in each communicator.
    pub waiting_in: HashMap<Option<Name>, Vec<usize>>,
    /// Who reported each member through HCCL's heartbeat, and the position of that symptom.
    pub accusers: HashMap<usize, Vec<(usize, usize)>>,
    /// The members that did not connect to the root of a new communicator.
    pub unconnected: HashSet<usize>,
    /// The member that stands for the ranks without a log that are not listed.
    pub unlisted: Option<usize>,
}

impl WaitGraph {
    pub fn of(job: &mut Job) -> Self {
        let mut graph = Self {
            graph: DiGraph::new(),
            nodes: HashMap::default(),
            waiting_in: HashMap::default(),
            accusers: HashMap::default(),
            unconnected: HashSet::default(),
            unlisted: None,
        };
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

    fn node(&mut self, node: Node) -> NodeIndex {
        *self
            .nodes
            .entry(node.clone())
            .or_insert_with(|| self.graph.add_node(node))
    }

    fn add_edge(&mut self, from: Node, to: Node, edge: Option<Edge>) {
        let from = self.node(from);
        let to = self.node(to);
        self.graph.add_edge(from, to, edge);
    }

    fn add_named(&mut self, from: usize, to: usize, symptom: usize) {
        let edge = Edge {
            symptom,
            is_named: true,
        };
        self.add_edge(Node::Member(from), Node::Member(to), Some(edge));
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
        let node = self.node(Node::Member(index));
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
        let has_peer = self.graph.edges_directed(node, Outgoing).next().is_some();
        (!has_peer && !is_too_late).then_some((index, position, group))
    }

    fn has_edges(&self, index: usize) -> bool {
        let node = self.nodes.get(&Node::Member(index));
        node.is_some_and(|node| self.graph.edges_directed(*node, Outgoing).next().is_some())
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
                    .get_or_insert_with(|| job.with_name("the ranks without a log".into())),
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

    fn member(&self, node: NodeIndex) -> Option<usize> {
        match self.graph[node] {
            Node::Member(index) => Some(index),
            Node::Absent(_) => None,
        }
    }

    /// Where the waiting ends: each is one member that waits for nobody, or several that wait only for each other.
    pub fn ends(&self) -> Vec<Vec<usize>> {
        let mut ends = Vec::new();
        for component in petgraph::algo::kosaraju_scc(&self.graph) {
            let inside: HashSet<NodeIndex> = component.iter().copied().collect();
            if component
                .iter()
                .flat_map(|node| self.graph.neighbors(*node))
                .all(|next| inside.contains(&next))
            {
                let mut members: Vec<usize> =
                    component.iter().filter_map(|node| self.member(*node)).collect();
                members.sort_unstable();
                ends.push(members);
            }
        }
        ends.sort();
        ends
    }

    /// Those that waited for this member directly, with their waits. Those that name it come first.
    pub fn waiters(&self, index: usize) -> Vec<(usize, Edge)> {
        let mut waiters = Vec::new();
        let mut targets: Vec<NodeIndex> = self
            .nodes
            .get(&Node::Member(index))
            .copied()
            .into_iter()
            .collect();
        while let Some(target) = targets.pop() {
            for edge in self.graph.edges_directed(target, Incoming) {
                match self.member(edge.source()).zip(*edge.weight()) {
                    Some(waiter) => waiters.push(waiter),
                    None => targets.push(edge.source()),
                }
            }
        }
        waiters.sort_by_key(|(waiter, edge)| (!edge.is_named, *waiter));
        waiters
    }

    /// Those that one of this member's waits names.
    pub fn peers(&self, index: usize, symptom: usize) -> impl Iterator<Item = usize> {
        let node = self.nodes.get(&Node::Member(index));
        let edges = node
            .into_iter()
            .flat_map(|node| self.graph.edges_directed(*node, Outgoing));
        let edges = edges.filter(move |edge| edge.weight().is_some_and(|edge| edge.symptom == symptom));
        edges.filter_map(|edge| self.member(edge.target()))
    }

    /// How many waits name this member.
    pub fn times_named(&self, index: usize) -> usize {
        let node = self.nodes.get(&Node::Member(index));
        let edges = node
            .into_iter()
            .flat_map(|node| self.graph.edges_directed(*node, Incoming));
        edges
            .filter(|edge| edge.weight().is_some_and(|edge| edge.is_named))
            .count()
    }

    /// The longest of the shortest chains of waiting that end at this member.
    pub fn chain_to(&self, index: usize) -> Vec<usize> {
        let Some(end) = self.nodes.get(&Node::Member(index)).copied() else {
            return Vec::new();
        };
        let mut waits_for: HashMap<NodeIndex, NodeIndex> = HashMap::default();
        let mut queue = VecDeque::from([end]);
        let mut farthest = end;
        while let Some(node) = queue.pop_front() {
            farthest = node;
            for waiter in self.graph.neighbors_directed(node, Incoming) {
                if waiter != end && !waits_for.contains_key(&waiter) {
                    waits_for.insert(waiter, node);
                    queue.push_back(waiter);
                }
            }
        }
        let nodes = std::iter::successors(Some(farthest), |node| waits_for.get(node).copied());
        let chain: Vec<usize> = nodes.filter_map(|node| self.member(node)).collect();
        if chain.len() > 1 { chain } else { Vec::new() }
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
