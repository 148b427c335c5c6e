//! Whom each name in a log stands for. A rank that left no log is added to the job when it is named.

use super::job::{Group, Job, Member};
use crate::model::Name;
use crate::model::language::{phrase, tr};
use crate::model::logs::{AddressOwner, Peer};

impl Job<'_> {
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
            None => Some(self.with_name(tr!("rank {rank} of {name}", rank, name))),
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
            let index = self.with_name(tr!("the owner of {address}", address));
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
            None => self.with_name(tr!(
                "device {device} of {host}",
                device,
                host = host.as_deref().unwrap_or(phrase("the same host"))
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
}
