//! Matches each collective across the ranks of a trace, and counts those that cannot be.
//!
//! A rank is a member of the communicators that it is seen to use. A collective is matched if each member that
//! should show it does, with the same operation and size and in the same step. A batch of transfers does not tell its
//! peers, so it is matched if another member has a transfer in that step.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::identity::{Collective, CollectiveId, CollectiveKind, Sequence, collectives_in};
use crate::model::{CollectiveMatching, Name, Slice, StepData, Value, key};

/// A communicator's collectives are judged in batches of this many, so that a long capture does not keep them all.
const BATCH: usize = 4096;

#[derive(Default)]
pub struct CollectiveMatcher {
    /// For each rank that has had a unit, the steps that it shows whole.
    ranks: Vec<Option<WholeSteps>>,
    communicators: BTreeMap<Name, Communicator>,
    tally: CollectiveMatching,
}

type WholeSteps = Option<RangeInclusive<u64>>;

#[derive(Default)]
struct Communicator {
    members: BTreeMap<usize, Member>,
    /// Each collective is in both, as it is known only later whether any member has transfers that bend its numbers.
    by_identity: Ledger,
    by_position: Ledger,
    has_transfers: bool,
    transfers: Vec<Transfer>,
    /// The rank and the step of each.
    batches: Vec<(usize, u64)>,
}

#[derive(Default)]
struct Ledger {
    entries: BTreeMap<CollectiveId, Entry>,
    /// For each member, the first and the last collective that it showed.
    shown: BTreeMap<usize, Option<RangeInclusive<CollectiveId>>>,
}

#[derive(Default)]
struct Member {
    rank_in_group: Option<i64>,
    peers: Option<RangeInclusive<i64>>,
}

struct Entry {
    ranks: usize,
    shape: Shape,
    step: Option<u64>,
    /// What the ranks disagree on.
    difference: Option<&'static str>,
}

#[derive(PartialEq)]
struct Shape(Name, Option<Value>, Option<Value>);

struct Transfer {
    rank: usize,
    step: u64,
    is_send: bool,
    peer: i64,
    shape: Shape,
}

enum Verdict {
    Matched,
    Alone,
    Unmatched(String),
}

impl Shape {
    /// Operations whose name ends in `v` or `vc` have a size for each rank.
    fn of(name: Name, slice: &Slice) -> Self {
        let is_even = !name.trim_end_matches(['_', 'c']).ends_with('v');
        Self(
            name,
            slice.arg(key::DATA_TYPE).cloned(),
            slice.arg(key::COUNT).filter(|_| is_even).cloned(),
        )
    }
}

fn widen<T: Copy + Ord>(range: &mut Option<RangeInclusive<T>>, to: T) {
    *range = Some(
        range
            .as_ref()
            .map_or(to..=to, |it| to.min(*it.start())..=to.max(*it.end())),
    );
}

fn count(tally: &mut CollectiveMatching, communicator: &str, verdict: Verdict) {
    match verdict {
        Verdict::Matched => tally.matched += 1,
        Verdict::Alone => tally.alone += 1,
        Verdict::Unmatched(reason) => {
            tally.unmatched += 1;
            tally
                .example
                .get_or_insert_with(|| format!("in communicator {communicator}, {reason}"));
        }
    }
}

impl CollectiveMatcher {
    /// Ranks are numbered from 0 in the order of these calls.
    pub fn add_rank(&mut self) {
        self.ranks.push(None);
    }

    /// `is_aligned` says that the unit's step is the same as that of this number on the other ranks.
    pub fn add_unit(&mut self, rank: usize, unit: &StepData, is_aligned: bool) {
        let (step, whole_step) = (
            unit.step.filter(|_| is_aligned),
            unit.whole_step().filter(|_| is_aligned),
        );
        let whole_steps = self.ranks[rank].get_or_insert_default();
        whole_step.into_iter().for_each(|step| widen(whole_steps, step));
        for mut collective in collectives_in(unit) {
            collective
                .identity
                .take_if(|it| !is_aligned && matches!(it, CollectiveId::Position { .. }));
            collective.position.take_if(|_| !is_aligned);
            let communicator = self
                .communicators
                .entry(collective.communicator.clone())
                .or_default();
            if let Some(verdict) = communicator.add(rank, &collective, step, whole_step) {
                count(&mut self.tally, collective.communicator, verdict);
            }
        }

        let is_due =
            |it: &Communicator| it.by_identity.entries.len() + it.transfers.len() + it.batches.len() > BATCH;
        if self.communicators.values().any(is_due) && self.ranks.iter().all(Option::is_some) {
            self.judge(false);
        }
    }

    pub fn finish(mut self) -> CollectiveMatching {
        self.judge(true);
        self.tally
    }

    /// Judges everything, or only what all members have got past.
    fn judge(&mut self, everything: bool) {
        let whole_steps = |rank: usize| self.ranks[rank].as_ref().and_then(Option::as_ref);
        let shows = |rank: usize, step: u64| whole_steps(rank).is_some_and(|steps| steps.contains(&step));
        for (name, communicator) in &mut self.communicators {
            let members: Vec<usize> = communicator.members.keys().copied().collect();
            let last_step = members
                .iter()
                .map(|rank| whole_steps(*rank).map(|steps| *steps.end()))
                .min()
                .flatten();
            let is_due = |step: u64| everything || Some(step) <= last_step;
            let [by_identity, by_position] = [&mut communicator.by_identity, &mut communicator.by_position]
                .map(|ledger| ledger.judge(&members, everything, shows));
            let mut verdicts = if communicator.has_transfers {
                by_position
            } else {
                by_identity
            };
            verdicts.extend(communicator.judge_batches(is_due));
            verdicts.extend(communicator.judge_transfers(is_due, shows));
            verdicts
                .into_iter()
                .for_each(|verdict| count(&mut self.tally, name, verdict));
        }
    }
}

impl Ledger {
    fn add(&mut self, rank: usize, identity: CollectiveId, slice: &Slice, step: Option<u64>) {
        widen(self.shown.entry(rank).or_default(), identity);
        let shape = || Shape::of(slice.name.clone(), slice);
        let new = || Entry {
            ranks: 0,
            shape: shape(),
            step,
            difference: None,
        };
        let entry = self.entries.entry(identity).or_insert_with(new);
        entry.ranks += 1;
        if entry.shape != shape() {
            entry.difference = Some("operation, type or size");
        } else if entry.step.zip(step).is_some_and(|(theirs, ours)| theirs != ours) {
            entry.difference = Some("step");
        }
    }

    fn judge(
        &mut self,
        members: &[usize],
        everything: bool,
        shows: impl Fn(usize, u64) -> bool,
    ) -> Vec<Verdict> {
        let shown_by = |rank: &usize| self.shown.get(rank)?.as_ref();
        let last = members
            .iter()
            .map(|rank| shown_by(rank).map(|shown| *shown.end()))
            .min()
            .flatten();
        let judge = |(
            identity,
            Entry {
                ranks,
                shape,
                step,
                difference,
            },
        ): (CollectiveId, Entry)| {
            let should_show = |rank: &&usize| {
                shown_by(rank).is_some_and(|shown| shown.contains(&identity))
                    || step.is_some_and(|step| shows(**rank, step))
            };
            let expected = members.iter().filter(should_show).count();
            let label = || match identity {
                CollectiveId::Sequence(Sequence { number, .. }) => format!("{} number {number}", shape.0),
                CollectiveId::Position { step, nth } => format!("collective {} of step {step}", nth + 1),
            };
            match difference {
                Some(what) => Verdict::Unmatched(format!("the ranks differ in the {what} of {}", label())),
                None if ranks < expected => {
                    Verdict::Unmatched(format!("{} is on {ranks} of {expected} ranks", label()))
                }
                None if ranks == 1 => Verdict::Alone,
                None => Verdict::Matched,
            }
        };
        self.entries
            .extract_if(.., |identity, _| everything || Some(*identity) <= last)
            .map(judge)
            .collect()
    }
}

impl Communicator {
    /// Returns a verdict if there is no need to wait for the other ranks.
    fn add(
        &mut self,
        rank: usize,
        it: &Collective,
        step: Option<u64>,
        whole_step: Option<u64>,
    ) -> Option<Verdict> {
        let (member, slice) = (self.members.entry(rank).or_default(), it.slice);
        member.rank_in_group = slice.number(key::RANK_IN_GROUP).or(member.rank_in_group);
        self.has_transfers |= !it.kind.involves_all();
        match (it.identity, whole_step, slice.number(key::PEER)) {
            (Some(identity), ..) => {
                self.by_identity.add(rank, identity, slice, step);
                it.position
                    .into_iter()
                    .for_each(|position| self.by_position.add(rank, position, slice, step));
                None
            }
            (None, None, _) => Some(Verdict::Alone),
            (None, Some(step), _) if it.kind == CollectiveKind::Batch => {
                self.batches.push((rank, step));
                None
            }
            (None, Some(step), Some(peer)) => {
                widen(&mut member.peers, peer);
                let (is_send, shape) = (
                    it.kind == CollectiveKind::Send,
                    Shape::of("transfer".into(), slice),
                );
                self.transfers.push(Transfer {
                    rank,
                    step,
                    is_send,
                    peer,
                    shape,
                });
                None
            }
            (None, Some(_), None) => Some(Verdict::Unmatched(format!(
                "the peer of {} is not known",
                slice.name
            ))),
        }
    }

    fn judge_batches(&mut self, is_due: impl Fn(u64) -> bool) -> Vec<Verdict> {
        let mut ranks_in: BTreeMap<u64, BTreeSet<usize>> = BTreeMap::new();
        for (rank, step) in self
            .batches
            .iter()
            .copied()
            .chain(self.transfers.iter().map(|it| (it.rank, it.step)))
        {
            ranks_in.entry(step).or_default().insert(rank);
        }
        // The peer of one that is alone may be a rank that was not traced.
        let judge = |(_, step): (usize, u64)| {
            if ranks_in[&step].len() > 1 {
                Verdict::Matched
            } else {
                Verdict::Alone
            }
        };
        self.batches
            .extract_if(.., |(_, step)| is_due(*step))
            .map(judge)
            .collect()
    }

    /// Each member's own number, as its peers name it. torch_npu gives a pair of ranks a communicator of its own,
    /// in which they are 0 and 1, whatever they are in their process group.
    fn places(&self) -> HashMap<usize, i64> {
        let peers: Vec<_> = self.members.values().map(|member| member.peers.clone()).collect();
        let is_pair = peers == [Some(1..=1), Some(0..=0)] || peers == [Some(0..=0), Some(1..=1)];
        let place = |member: &Member| match &member.peers {
            Some(peers) if is_pair => Some(1 - peers.start()),
            _ => member.rank_in_group,
        };
        self.members
            .iter()
            .filter_map(|(rank, member)| Some((*rank, place(member)?)))
            .collect()
    }

    /// In each step, the sends from one rank to another go with the other's receives, in order.
    fn judge_transfers(
        &mut self,
        is_due: impl Fn(u64) -> bool,
        shows: impl Fn(usize, u64) -> bool,
    ) -> Vec<Verdict> {
        let places = self.places();
        let mut channels: BTreeMap<_, [Vec<Transfer>; 2]> = BTreeMap::new();
        for it in self.transfers.extract_if(.., |it| is_due(it.step)) {
            let (own, peer) = (places.get(&it.rank).copied(), Some(it.peer));
            let channel = if it.is_send {
                (it.step, own, peer)
            } else {
                (it.step, peer, own)
            };
            channels.entry(channel).or_default()[usize::from(it.is_send)].push(it);
        }
        let mut verdicts = Vec::new();
        for ((step, ..), [receives, sends]) in channels {
            verdicts.extend(sends.iter().zip(&receives).map(|(send, receive)| {
                match send.shape == receive.shape {
                    true => Verdict::Matched,
                    false => {
                        Verdict::Unmatched(format!("a send of step {step} differs in size from its receive"))
                    }
                }
            }));
            for it in sends
                .iter()
                .skip(receives.len())
                .chain(receives.iter().skip(sends.len()))
            {
                let is_peer = |(rank, place): (&usize, &i64)| {
                    *place == it.peer && *rank != it.rank && shows(*rank, step)
                };
                verdicts.push(match places.iter().any(is_peer) {
                    true => {
                        Verdict::Unmatched(format!("a send or receive of step {step} lacks its other end"))
                    }
                    false => Verdict::Alone,
                });
            }
        }
        verdicts
    }
}
