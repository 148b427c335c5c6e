//! The ranks of one run, with their communicators and hosts.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::fault::Fault;
use super::members;
use super::result::Party;
use crate::model::logs::{AddressOwner, LogTime, ProcessLog, Wait};
use crate::model::{Name, RangeSet};

/// One process of the run.
#[derive(Default)]
pub struct Member {
    pub log: ProcessLog,
    pub host: Option<String>,
    pub fault: Option<Fault>,
    /// It is known only from other ranks' logs.
    pub is_missing: bool,
    pub named_as: Option<String>,
}

/// A communicator.
#[derive(Default)]
pub struct Group {
    pub size: Option<u32>,
    /// The member at each rank that is known.
    pub members: BTreeMap<u32, usize>,
}

pub struct Job<'a> {
    pub members: Vec<Member>,
    pub groups: HashMap<Name, Group>,
    /// The ranks below the highest that is known or stated, of which no log was given.
    pub missing_ranks: RangeSet,
    pub world_size: u32,
    pub(super) owners: &'a [AddressOwner],
    pub(super) by_rank: HashMap<u32, usize>,
    pub(super) by_address: HashMap<Name, Vec<usize>>,
    pub(super) by_server: HashMap<Name, Vec<usize>>,
    pub(super) by_host: HashMap<Option<String>, Vec<usize>>,
    /// The missing members whose global rank is not known, by what they are called.
    pub(super) by_name: HashMap<String, usize>,
    /// The number of devices a host has, if every known rank is on the device that this implies.
    pub(super) devices_per_host: Option<u32>,
}

impl Member {
    pub fn party(&self) -> Party {
        Party {
            host: self.host.clone(),
            device: self.log.device,
            rank: self.log.rank,
            pid: self.log.pid,
            logical_device: self.log.logical_device,
            named_as: self.named_as.clone(),
        }
    }

    /// Whether it gave up waiting, and has no fault that explains that.
    pub fn is_waiting(&self) -> bool {
        self.log.waits().next().is_some() && !self.fault.as_ref().is_some_and(|fault| fault.is_certain)
    }

    /// Whether it is a rank, and not a launcher, a driver or a tool.
    pub fn is_rank(&self) -> bool {
        self.log.rank.or(self.log.local_rank).is_some() || !self.log.groups.is_empty()
    }
}

impl<'a> Job<'a> {
    pub fn new(logs: Vec<ProcessLog>, owners: &'a [AddressOwner]) -> Self {
        let hosts = members::host_names(&logs, owners);
        let sizes = logs.iter().flat_map(|log| {
            let of_groups = log.groups.iter().map(|group| group.size);
            of_groups.chain([log.world_size, log.rank.map(|rank| rank + 1)])
        });
        let world_size = sizes.flatten().max().unwrap_or(0);
        let all_ranks = RangeSet::of_ranges(world_size.checked_sub(1).map(|last| (0, last.into())));
        let mut job = Self {
            members: Vec::new(),
            groups: HashMap::default(),
            missing_ranks: all_ranks.without(&RangeSet::of_ranks(logs.iter().filter_map(|log| log.rank))),
            world_size,
            owners,
            by_rank: HashMap::default(),
            by_address: HashMap::default(),
            by_server: HashMap::default(),
            by_host: HashMap::default(),
            by_name: HashMap::default(),
            devices_per_host: devices_per_host(&logs),
        };
        for (log, host) in logs.into_iter().zip(hosts) {
            let fault = Fault::of(&log);
            job.add(Member {
                log,
                host,
                fault,
                ..Member::default()
            });
        }
        job
    }

    pub fn add(&mut self, member: Member) -> usize {
        let index = self.members.len();
        let log = &member.log;
        for membership in &log.groups {
            let group = self.groups.entry(membership.group.clone()).or_default();
            group.size = group.size.max(membership.size);
            group.members.insert(membership.rank, index);
        }
        for address in &log.addresses {
            self.by_address.entry(address.clone()).or_default().push(index);
        }
        if let Some(server) = &log.server {
            self.by_server.entry(server.clone()).or_default().push(index);
        }
        self.by_rank.extend(log.rank.map(|rank| (rank, index)));
        self.by_host.entry(member.host.clone()).or_default().push(index);
        self.members.push(member);
        index
    }

    /// The members that share a host with this one, and itself.
    pub fn neighbours(&self, index: usize) -> &[usize] {
        self.by_host
            .get(&self.members[index].host)
            .map_or(&[], Vec::as_slice)
    }

    /// The communicator of one of this member's waits.
    pub fn group_of(&self, index: usize, wait: &Wait) -> Option<Name> {
        let groups = &self.members[index].log.groups;
        let in_tag = groups.iter().filter(|membership| {
            let rest = wait
                .tag
                .as_ref()
                .and_then(|tag| tag.split_once(membership.group.as_str()));
            rest.is_some_and(|(_, rest)| !rest.starts_with(|next: char| next.is_ascii_digit()))
        });
        let known = match &groups[..] {
            [only] if wait.tag.is_none() => Some(only),
            _ => in_tag.max_by_key(|membership| membership.group.len()),
        };
        wait.group
            .clone()
            .or(known.map(|membership| membership.group.clone()))
    }

    /// How much later an event of one member was than an event of another, if their clocks can be compared.
    pub fn delay(
        &self,
        (first, first_time): (usize, LogTime),
        (second, second_time): (usize, LogTime),
    ) -> Option<LogTime> {
        let first = &self.members[first];
        let second = &self.members[second];
        if first.host.is_some() && first.host == second.host {
            return Some(second_time - first_time);
        }
        let offset = first.log.groups.iter().find_map(|membership| {
            Some(second.log.membership(&membership.group)?.set_up_at? - membership.set_up_at?)
        })?;
        Some(second_time - first_time - offset)
    }
}

fn devices_per_host(logs: &[ProcessLog]) -> Option<u32> {
    let placed = || logs.iter().filter_map(|log| log.rank.zip(log.device));
    let count = (placed().map(|(_, device)| device).max()? + 1).next_power_of_two();
    (placed().count() > 1 && placed().all(|(rank, device)| rank % count == device)).then_some(count)
}
