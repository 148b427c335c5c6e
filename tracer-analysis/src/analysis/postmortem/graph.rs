//! Who waited for whom. The cause is where the edges end.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use crate::model::Name;

#[derive(Clone, Eq, Hash, PartialEq)]
pub enum Node {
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

#[derive(Default)]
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
    pub fn node(&mut self, node: Node) -> NodeIndex {
        *self
            .nodes
            .entry(node.clone())
            .or_insert_with(|| self.graph.add_node(node))
    }

    pub fn add_edge(&mut self, from: Node, to: Node, edge: Option<Edge>) {
        let from = self.node(from);
        let to = self.node(to);
        self.graph.add_edge(from, to, edge);
    }

    pub fn add_named(&mut self, from: usize, to: usize, symptom: usize) {
        let edge = Edge {
            symptom,
            is_named: true,
        };
        self.add_edge(Node::Member(from), Node::Member(to), Some(edge));
    }

    pub fn has_edges(&self, index: usize) -> bool {
        let node = self.nodes.get(&Node::Member(index));
        node.is_some_and(|node| self.graph.edges_directed(*node, Outgoing).next().is_some())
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
