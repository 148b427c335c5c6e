//! Matches sends with receives, and batches of them with other transfers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::coverage::{StepCoverage, extend_range};
use super::result::MatchResult;
use super::signature::Signature;
use crate::align::identity::{Collective, CollectiveKind};
use crate::model::{key, name};

/// The transfers of one communicator that have not yet been checked.
#[derive(Default)]
pub(super) struct UncheckedTransfers {
    singles: Vec<SingleTransfer>,
    batches: Vec<Batch>,
}

/// What one rank's collectives say about its number in a communicator.
#[derive(Default)]
pub(super) struct Membership {
    pub rank_in_group: Option<i64>,
    /// The range of the peers that it has named.
    peers: Option<RangeInclusive<i64>>,
}

/// One send or receive.
struct SingleTransfer {
    rank: usize,
    step: u64,
    is_send: bool,
    peer: i64,
    signature: Signature,
}

struct Batch {
    rank: usize,
    step: u64,
}

/// One direction between two members in one step. A member is given by its number in the communicator.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Route {
    step: u64,
    sender: Option<i64>,
    receiver: Option<i64>,
}

#[derive(Default)]
struct RouteTransfers {
    sends: Vec<SingleTransfer>,
    receives: Vec<SingleTransfer>,
}

impl UncheckedTransfers {
    pub fn count(&self) -> usize {
        self.singles.len() + self.batches.len()
    }

    /// Adds a transfer of a whole step. Returns its result if that does not depend on the other ranks.
    pub fn add(
        &mut self,
        rank: usize,
        step: u64,
        transfer: &Collective,
        membership: &mut Membership,
    ) -> Option<MatchResult> {
        if transfer.kind == CollectiveKind::Batch {
            self.batches.push(Batch { rank, step });
            return None;
        }
        let slice = transfer.slice;
        let Some(peer) = slice.number(key::PEER) else {
            return Some(MatchResult::Unmatched(format!(
                "the peer of {} is not known",
                slice.name
            )));
        };
        extend_range(&mut membership.peers, peer);
        self.singles.push(SingleTransfer {
            rank,
            step,
            is_send: transfer.kind == CollectiveKind::Send,
            peer,
            signature: Signature::of(name!("transfer"), slice),
        });
        None
    }

    /// Removes and checks the transfers of the steps that all members have passed, or of all steps if `is_final`.
    pub fn check(
        &mut self,
        members: &BTreeMap<usize, Membership>,
        coverage: &StepCoverage,
        is_final: bool,
    ) -> Vec<MatchResult> {
        let last_common_step = coverage.last_common_step(members.keys().copied());
        let is_due = |step: u64| is_final || Some(step) <= last_common_step;
        let mut results = self.check_batches(is_due);
        results.extend(self.check_singles(&member_numbers(members), coverage, is_due));
        results
    }

    fn check_batches(&mut self, is_due: impl Fn(u64) -> bool) -> Vec<MatchResult> {
        let mut ranks_by_step: BTreeMap<u64, BTreeSet<usize>> = BTreeMap::new();
        for batch in &self.batches {
            ranks_by_step.entry(batch.step).or_default().insert(batch.rank);
        }
        for transfer in &self.singles {
            ranks_by_step
                .entry(transfer.step)
                .or_default()
                .insert(transfer.rank);
        }
        // A batch that is alone is no fault: its peer may be a rank that was not traced.
        let result = |batch: Batch| match ranks_by_step[&batch.step].len() {
            1 => MatchResult::Alone,
            _ => MatchResult::Matched,
        };
        self.batches
            .extract_if(.., |batch| is_due(batch.step))
            .map(result)
            .collect()
    }

    /// In each step, pairs the sends from one rank to another with the other's receives, in order.
    fn check_singles(
        &mut self,
        numbers: &HashMap<usize, i64>,
        coverage: &StepCoverage,
        is_due: impl Fn(u64) -> bool,
    ) -> Vec<MatchResult> {
        let mut routes: BTreeMap<Route, RouteTransfers> = BTreeMap::new();
        for transfer in self.singles.extract_if(.., |transfer| is_due(transfer.step)) {
            let step = transfer.step;
            let own = numbers.get(&transfer.rank).copied();
            let peer = Some(transfer.peer);
            if transfer.is_send {
                let route = Route {
                    step,
                    sender: own,
                    receiver: peer,
                };
                routes.entry(route).or_default().sends.push(transfer);
            } else {
                let route = Route {
                    step,
                    sender: peer,
                    receiver: own,
                };
                routes.entry(route).or_default().receives.push(transfer);
            }
        }

        let mut results = Vec::new();
        for (Route { step, .. }, RouteTransfers { sends, receives }) in routes {
            for (send, receive) in sends.iter().zip(&receives) {
                results.push(if send.signature == receive.signature {
                    MatchResult::Matched
                } else {
                    MatchResult::Unmatched(format!("a send of step {step} differs in size from its receive"))
                });
            }
            let pair_count = sends.len().min(receives.len());
            for unpaired in sends[pair_count..].iter().chain(&receives[pair_count..]) {
                let peer_has_step = numbers.iter().any(|(&rank, &number)| {
                    number == unpaired.peer && rank != unpaired.rank && coverage.has_whole_step(rank, step)
                });
                results.push(if peer_has_step {
                    MatchResult::Unmatched(format!("a send or receive of step {step} lacks its other end"))
                } else {
                    MatchResult::Alone
                });
            }
        }
        results
    }
}

/// The number by which its peers name each member.
///
/// torch_npu gives a pair of ranks a communicator of its own. There they are 0 and 1, whatever their ranks in the
/// process group.
fn member_numbers(members: &BTreeMap<usize, Membership>) -> HashMap<usize, i64> {
    let peers: Vec<_> = members.values().map(|member| member.peers.clone()).collect();
    let is_pair = peers == [Some(1..=1), Some(0..=0)] || peers == [Some(0..=0), Some(1..=1)];
    let number = |member: &Membership| match &member.peers {
        Some(peers) if is_pair => Some(1 - peers.start()),
        _ => member.rank_in_group,
    };
    members
        .iter()
        .filter_map(|(&rank, member)| Some((rank, number(member)?)))
        .collect()
}
