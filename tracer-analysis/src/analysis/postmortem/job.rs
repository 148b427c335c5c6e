//! The ranks of one run, and whom each name in a log stands for. A rank that left no log is added when it is named.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::fault::Fault;
use super::members;
use super::result::Party;
use crate::model::logs::{AddressOwner, LogTime, Peer, ProcessLog, Wait};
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
    owners: &'a [AddressOwner],
    by_rank: HashMap<u32, usize>,
    by_address: HashMap<Name, Vec<usize>>,
    by_server: HashMap<Name, Vec<usize>>,
    by_host: HashMap<Option<String>, Vec<usize>>,
    /// The missing members whose global rank is not known, by what they are called.
    by_name: HashMap<String, usize>,
    /// The number of devices a host has, if every known rank is on the device that this implies.
    devices_per_host: Option<u32>,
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

    fn add(&mut self, member: Member) -> usize {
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

    /// The member that a peer stands for in a wait of `waiter`. It is `None` if the job cannot have such a member.
    pub fn resolve(&mut self, waiter: usize, peer: &Peer, group: Option<&Name>) -> Option<usize> {
        let in_group = |job: &mut Self, rank: u32| match group {
            Some(group) => job.in_group(group, rank),
            None if job.members[waiter].log.groups.len() <= 1 => job.with_rank(rank),
            None => None,
        };
        match peer {
            Peer::Rank(rank) => in_group(self, *rank),
            Peer::Device(server, device) => self.with_device(waiter, server.as_ref(), *device),
            Peer::Address(address, rank) => {
                if let Some(known) = self.with_address(waiter, address) {
                    return Some(known);
                }
                let by_rank = rank.and_then(|rank| in_group(self, rank));
                let is_impossible = rank.is_some_and(|rank| self.has_sizes() && rank >= self.world_size);
                by_rank.or_else(|| (!is_impossible).then(|| self.with_unknown_address(address)))
            }
        }
    }

    fn has_sizes(&self) -> bool {
        self.groups.values().any(|group| group.size.is_some())
    }

    /// The member with this global rank.
    pub fn with_rank(&mut self, rank: u32) -> Option<usize> {
        if let Some(index) = self.by_rank.get(&rank) {
            return Some(*index);
        }
        if rank >= self.world_size && self.has_sizes() {
            return None;
        }
        let mut member = Member {
            is_missing: true,
            ..Member::default()
        };
        member.log.rank = Some(rank);
        if let Some(count) = self.devices_per_host {
            let first = rank - rank % count;
            let on_its_host = (first..first + count).filter_map(|rank| self.by_rank.get(&rank));
            if let Some(neighbour) = on_its_host
                .map(|index| &self.members[*index])
                .find(|known| !known.is_missing)
            {
                member.host.clone_from(&neighbour.host);
                member.log.server.clone_from(&neighbour.log.server);
                member.log.device = Some(rank % count);
            }
        }
        Some(self.add(member))
    }

    /// The member with this rank in a communicator.
    pub fn in_group(&mut self, name: &Name, rank: u32) -> Option<usize> {
        let unknown = Group::default();
        let group = self.groups.get(name).unwrap_or(&unknown);
        if let Some(index) = group.members.get(&rank) {
            return Some(*index);
        }
        if group.size.is_some_and(|size| rank >= size) {
            return None;
        }
        match self.global_rank(group, rank) {
            Some(global) => self.with_rank(global),
            None => Some(self.with_name(format!("rank {rank} of {name}"))),
        }
    }

    /// The ranks of a communicator are evenly spaced in all common layouts.
    fn global_rank(&self, group: &Group, rank: u32) -> Option<u32> {
        let known = group.members.iter().filter_map(|(own, index)| {
            let global = self.members[*index].log.rank?;
            Some((i64::from(*own), i64::from(global)))
        });
        let known: Vec<(i64, i64)> = known.take(8).collect();
        let (first, first_global) = *known.first()?;
        let stride = match known.get(1) {
            Some((second, second_global)) => (second_global - first_global) / (second - first),
            None if first == first_global && group.size.is_none_or(|size| size == self.world_size) => 1,
            None => return None,
        };
        let global_of = |own: i64| first_global + stride * (own - first);
        let is_even = known.iter().all(|(own, global)| global_of(*own) == *global);
        u32::try_from(global_of(rank.into())).ok().filter(|_| is_even)
    }

    /// The addresses of links inside a host repeat on every host, so the waiter's own host comes first.
    fn with_address(&self, waiter: usize, address: &Name) -> Option<usize> {
        let holders = self.by_address.get(address).or(self.by_server.get(address));
        let holders = holders.map_or(&[][..], Vec::as_slice);
        let mut near = self
            .neighbours(waiter)
            .iter()
            .filter(|index| self.members[**index].log.addresses.contains(address));
        let only = if let [only] = holders { Some(only) } else { None };
        near.find(|index| **index != waiter).or(only).copied()
    }

    fn with_unknown_address(&mut self, address: &Name) -> usize {
        let owner = self.owners.iter().find(|owner| owner.address == *address);
        let folder_name = |owner: &AddressOwner| owner.folder.rsplit('/').next().map(String::from);
        let host = owner.and_then(|owner| owner.host.as_deref().map(String::from).or(folder_name(owner)));
        let device = owner.and_then(|owner| owner.device);
        let on_host = self.by_host.get(&host).into_iter().flatten();
        let known = on_host
            .copied()
            .find(|index| device.is_some() && self.members[*index].log.device == device);
        known.unwrap_or_else(|| {
            let index = self.with_name(format!("the owner of {address}"));
            self.members[index].host = host;
            self.members[index].log.device = device;
            index
        })
    }

    fn with_device(&mut self, waiter: usize, server: Option<&Name>, device: u32) -> Option<usize> {
        let on_host = match server {
            Some(server) => self.by_server.get(server).map_or(&[][..], Vec::as_slice),
            None => self.neighbours(waiter),
        };
        let with_it = on_host
            .iter()
            .copied()
            .filter(|index| self.members[*index].log.device == Some(device));
        if let Some(known) = with_it.max_by_key(|index| self.members[*index].is_rank()) {
            return Some(known);
        }
        if self.missing_ranks.is_empty() && self.has_sizes() {
            return None;
        }
        let neighbour = on_host.first().map(|index| &self.members[*index]);
        let host = neighbour
            .and_then(|known| known.host.clone())
            .or(server.map(Name::to_string));
        let first_rank = neighbour.and_then(|known| known.log.rank?.checked_sub(known.log.device?));
        let rank = self.devices_per_host.and_then(|count| {
            let is_on_it = |rank: &u64| rank % u64::from(count) == u64::from(device);
            let mut fitting = self.missing_ranks.numbers().take(64).filter(is_on_it);
            let only_fitting = fitting
                .next()
                .filter(|_| fitting.next().is_none() && self.missing_ranks.count() <= 64);
            first_rank
                .map(|first| first + device)
                .or(only_fitting.map(|rank| rank as u32))
        });
        let index = match rank.and_then(|rank| self.with_rank(rank)) {
            Some(index) => index,
            None => self.with_name(format!(
                "device {device} of {}",
                host.as_deref().unwrap_or("the same host")
            )),
        };
        let member = &mut self.members[index];
        if member.is_missing {
            member.host = member.host.take().or(host);
            member.log.device = Some(device);
            member.named_as = None;
        }
        Some(index)
    }

    /// The missing member that is known only by this description.
    pub fn with_name(&mut self, name: String) -> usize {
        if let Some(index) = self.by_name.get(&name) {
            return *index;
        }
        let index = self.add(Member {
            is_missing: true,
            named_as: Some(name.clone()),
            ..Member::default()
        });
        self.by_name.insert(name, index);
        index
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
