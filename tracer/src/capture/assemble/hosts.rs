//! The probed calls of one thread in which MSPTI's records of launches may have been made.

use std::collections::VecDeque;

use tracer_analysis::model::event::Role;
use tracer_analysis::model::{MILLISECOND, Name, Time, vocabulary};

/// How far MSPTI's host clock may have drifted from ours when a collective's record is matched to its call.
const CLOCK_SLACK: Time = MILLISECOND;
/// How many calls are looked at on either side of a time.
const REACH: usize = 256;
/// The calls in groups that wait for their records cannot grow beyond this.
const MAX_GROUPED: usize = 1 << 14;

#[derive(Clone, Debug)]
pub struct Host {
    pub serial: u64,
    pub role: Role,
    /// A collective's own name, or the one that a launch gives its kernel.
    pub name: Option<Name>,
    /// The operator that it is, or lies inside.
    pub operator: Option<Name>,
    /// When the task that it belongs to was enqueued.
    pub enqueued: Option<Time>,
    /// It is, or lies inside, a collective's call or the end of a group.
    pub in_collective: bool,
    pub start: Time,
    pub end: Time,
}

#[derive(Default)]
pub struct Hosts {
    /// In order of start.
    calls: VecDeque<Host>,
    group_depth: u32,
    /// The collectives that groups have put off, in order, with the serial number of the end that launched each.
    grouped: VecDeque<(Host, Option<u64>)>,
}

impl Hosts {
    pub fn open(&mut self, host: Host) {
        if host.role == Role::Collective && self.group_depth > 0 {
            if self.grouped.len() == MAX_GROUPED {
                self.grouped.pop_front();
            }
            self.grouped.push_back((host.clone(), None));
        } else if host.role == Role::GroupEnd && self.group_depth == 0 {
            let waiting = self.grouped.iter_mut().rev().take_while(|(_, end)| end.is_none());
            waiting.for_each(|(_, end)| *end = Some(host.serial));
        }
        self.calls.push_back(host);
    }

    pub fn close(&mut self, serial: u64, time: Time) {
        let newer = self
            .calls
            .iter_mut()
            .rev()
            .take_while(|host| host.serial >= serial);
        newer
            .last()
            .filter(|host| host.serial == serial)
            .into_iter()
            .for_each(|host| host.end = time);
    }

    /// Ends those that are under way.
    pub fn close_operators(&mut self, time: Time) {
        let open = self
            .calls
            .iter_mut()
            .filter(|host| host.role == Role::Operator && host.end == Time::MAX);
        open.for_each(|host| host.end = time.max(host.start));
    }

    pub fn start_group(&mut self) {
        self.group_depth = self.group_depth.saturating_add(1);
    }

    /// Returns when the group's last collective was enqueued.
    pub fn end_group(&mut self) -> Option<Time> {
        self.group_depth = self.group_depth.saturating_sub(1);
        self.grouped.back().filter(|(_, end)| end.is_none())?.0.enqueued
    }

    /// The innermost that the thread was in at `time`.
    pub fn at(&self, time: Time) -> Option<&Host> {
        let started = self.calls.partition_point(|host| host.start <= time);
        // Between two launches of one operator, the calls just before are its earlier launches.
        let mut before = self.calls.range(..started).rev().take(REACH);
        before
            .find(|host| host.end >= time || host.role != Role::Launch)
            .filter(|host| host.end >= time)
    }

    /// The call that issued the collective of this name which was launched at `time`, and whether that is certain.
    ///
    /// A group's end launches its collectives in the order of their calls. It makes one batch of all its sends and
    /// receives, which has no call but the end.
    pub fn claim_collective(&mut self, name: &str, time: Time) -> Option<(Host, bool)> {
        let started = self.calls.partition_point(|host| host.start <= time);
        let launches = |host: &&Host| matches!(host.role, Role::Collective | Role::GroupEnd);
        let before = self.calls.range(..started).rev().take(REACH).find(launches);
        let after = self.calls.range(started..).take(REACH).find(launches);
        let distance = |host: &Host| (host.start - time).max(time.saturating_sub(host.end)).max(0);
        let nearest = before.into_iter().chain(after).min_by_key(|host| distance(host));
        let nearest = nearest.filter(|host| distance(host) <= CLOCK_SLACK)?;
        let is_its_call = |(call, end): &(Host, Option<u64>)| {
            *end == Some(nearest.serial) && call.name.as_deref().is_some_and(|call| is_call_of(call, name))
        };
        let member = self
            .grouped
            .iter()
            .position(is_its_call)
            .and_then(|at| self.grouped.remove(at));
        Some((
            member.map_or_else(|| nearest.clone(), |(call, _)| call),
            distance(nearest) == 0,
        ))
    }

    pub fn forget_before(&mut self, time: Time) {
        while self.calls.pop_front_if(|host| host.end < time).is_some() {}
        let oldest = self.calls.front().map_or(u64::MAX, |host| host.serial);
        while self
            .grouped
            .pop_front_if(|(_, end)| end.is_some_and(|end| end < oldest))
            .is_some()
        {}
    }
}

fn is_call_of(call: &str, collective: &str) -> bool {
    let (call, collective) = (vocabulary::operation(call), vocabulary::operation(collective));
    call.eq_ignore_ascii_case(collective) || (call, collective) == ("Recv", "receive")
}
