//! Finds the probed call in which MSPTI's record of a launch was made.
//!
//! MSPTI reports late, so a thread's operators, launches and collectives are remembered for a while after
//! they end. A record belongs to the innermost of them that contains its time. A record that is in none has
//! no operator and no enqueue, and only its own time decides its step.

use std::cell::Cell;
use std::collections::VecDeque;

use tracer_analysis::model::event::ProbeRole;
use tracer_analysis::model::{MILLISECOND, Name, Time, vocabulary};

/// How far MSPTI's host clock may have drifted from ours when a collective's record is matched with its call.
const CLOCK_SLACK: Time = MILLISECOND;
/// How many calls are searched on either side of a time.
const MAX_SEARCHED: usize = 256;
/// How many collectives of groups may wait for their records.
const MAX_GROUPED: usize = 1 << 14;

/// A probed call in which launches may be made.
#[derive(Clone, Debug)]
pub struct EnclosingCall {
    pub serial: u64,
    pub role: ProbeRole,
    /// A collective's own name, or the name that a launch gives its kernel.
    pub name: Option<Name>,
    /// The operator that this call is, or lies inside.
    pub operator: Option<Name>,
    /// When the task that this call belongs to was enqueued.
    pub enqueued: Option<Time>,
    /// This call is, or lies inside, a collective's call or the end of a group.
    pub in_collective: bool,
    pub start: Time,
    /// `Time::MAX` while the call is open.
    pub end: Time,
}

/// The call that a collective's record was matched with.
pub struct CollectiveCall {
    pub call: EnclosingCall,
    /// No call contains the record's time, so the nearest was chosen.
    pub is_inferred: bool,
}

/// A collective that was called inside a group. It is launched only when the group ends.
#[derive(Clone)]
struct GroupedCollective {
    call: EnclosingCall,
    /// The serial number of the call that ended the group.
    group_end: Option<u64>,
}

/// One thread's recent calls in which launches may have been made.
#[derive(Clone, Default)]
pub struct EnclosingCalls {
    /// In order of start.
    calls: VecDeque<EnclosingCall>,
    group_depth: u32,
    /// In order of start.
    grouped: VecDeque<GroupedCollective>,
    /// What [`Self::count_started_by`] returned last.
    last_started_count: Cell<usize>,
}

/// Whether a call with this role launches collectives.
pub fn launches_collectives(role: ProbeRole) -> bool {
    matches!(role, ProbeRole::Collective | ProbeRole::GroupEnd)
}

impl EnclosingCall {
    /// How far `time` lies outside the call. It is 0 inside.
    fn distance_to(&self, time: Time) -> Time {
        (self.start - time).max(time.saturating_sub(self.end)).max(0)
    }

    /// Whether it is a call of the collective that MSPTI has given this name.
    fn is_call_of(&self, collective: &str) -> bool {
        let Some(name) = &self.name else { return false };
        let called = vocabulary::operation(name);
        let recorded = vocabulary::operation(collective);
        called.eq_ignore_ascii_case(recorded) || (called == "Recv" && recorded == "receive")
    }
}

impl EnclosingCalls {
    pub fn open(&mut self, call: EnclosingCall) {
        if call.role == ProbeRole::Collective && self.group_depth > 0 {
            if self.grouped.len() == MAX_GROUPED {
                self.grouped.pop_front();
            }
            self.grouped.push_back(GroupedCollective {
                call: call.clone(),
                group_end: None,
            });
        } else if call.role == ProbeRole::GroupEnd && self.group_depth == 0 {
            let newest_first = self.grouped.iter_mut().rev();
            for grouped in newest_first.take_while(|grouped| grouped.group_end.is_none()) {
                grouped.group_end = Some(call.serial);
            }
        }
        self.calls.push_back(call);
    }

    /// Ends the call with this serial number, if it is one of these calls.
    pub fn close(&mut self, serial: u64, time: Time) {
        let not_older = self
            .calls
            .iter_mut()
            .rev()
            .take_while(|call| call.serial >= serial);
        if let Some(call) = not_older.last()
            && call.serial == serial
        {
            call.end = time;
        }
    }

    /// Ends the operators that are still open.
    pub fn close_operators(&mut self, time: Time) {
        for call in &mut self.calls {
            if call.role == ProbeRole::Operator && call.end == Time::MAX {
                call.end = time.max(call.start);
            }
        }
    }

    pub fn start_group(&mut self) {
        self.group_depth = self.group_depth.saturating_add(1);
    }

    /// Returns when the group's last collective was enqueued.
    pub fn end_group(&mut self) -> Option<Time> {
        self.group_depth = self.group_depth.saturating_sub(1);
        let last = self
            .grouped
            .back()
            .filter(|grouped| grouped.group_end.is_none())?;
        last.call.enqueued
    }

    /// How many of the calls began no later than `time`. Records come in order, so it is mostly the same as last time.
    fn count_started_by(&self, time: Time) -> usize {
        let has_started = |call: &EnclosingCall| call.start <= time;
        let last_count = self.last_started_count.get();
        let is_same = last_count
            .checked_sub(1)
            .and_then(|index| self.calls.get(index))
            .is_some_and(has_started)
            && !self.calls.get(last_count).is_some_and(has_started);
        if !is_same {
            self.last_started_count
                .set(self.calls.partition_point(has_started));
        }
        self.last_started_count.get()
    }

    /// The innermost call that the thread was in at `time`.
    pub fn at(&self, time: Time) -> Option<&EnclosingCall> {
        let started = self.count_started_by(time);
        let mut newest_first = self.calls.range(..started).rev().take(MAX_SEARCHED);
        // Between two launches of one operator, the calls just before are the operator's earlier launches.
        let nearest = newest_first.find(|call| call.end >= time || call.role != ProbeRole::Launch)?;
        (nearest.end >= time).then_some(nearest)
    }

    /// Finds the call that issued the collective of this name which was launched at `time`.
    ///
    /// The end of a group launches the group's collectives in the order of their calls, so each of those
    /// calls is given out once. All sends and receives of a group become one batch, whose only call is the
    /// end of the group.
    pub fn claim_collective(&mut self, name: &str, time: Time) -> Option<CollectiveCall> {
        let started = self.count_started_by(time);
        let can_launch = |call: &&EnclosingCall| launches_collectives(call.role);
        let before = self
            .calls
            .range(..started)
            .rev()
            .take(MAX_SEARCHED)
            .find(can_launch);
        let after = self.calls.range(started..).take(MAX_SEARCHED).find(can_launch);
        let nearest = before
            .into_iter()
            .chain(after)
            .min_by_key(|call| call.distance_to(time))?;
        let distance = nearest.distance_to(time);
        if distance > CLOCK_SLACK {
            return None;
        }

        let index_in_group = self
            .grouped
            .iter()
            .position(|grouped| grouped.group_end == Some(nearest.serial) && grouped.call.is_call_of(name));
        let call = match index_in_group {
            Some(index) => self.grouped.remove(index)?.call,
            None => nearest.clone(),
        };
        Some(CollectiveCall {
            call,
            is_inferred: distance > 0,
        })
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.calls.pop_front_if(|call| call.end < time).is_some() {}
        // There are far fewer calls once calibration has ended.
        if self.calls.len() < self.calls.capacity() / 8 {
            self.calls.shrink_to(2 * self.calls.len());
        }
        let oldest_serial = self.calls.front().map_or(u64::MAX, |call| call.serial);
        let is_forgotten =
            |grouped: &mut GroupedCollective| grouped.group_end.is_some_and(|serial| serial < oldest_serial);
        while self.grouped.pop_front_if(is_forgotten).is_some() {}
    }
}
