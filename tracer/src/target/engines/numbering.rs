//! Gives each worker of a job a rank of its own, where the job has several worlds that each count from 0.

use std::collections::BTreeMap;

use crate::target::trainer::Trainer;

/// Numbers the worlds of one job one after the other, with servers last. The first keeps its own ranks.
///
/// Among several worlds, the workers that have no rank are numbered in the order of their hosts and pids.
pub fn number_worlds(trainers: &mut [Trainer]) {
    trainers.sort_by_key(|trainer| (trainer.rank.host.clone(), trainer.rank.pid));
    let mut by_name: BTreeMap<String, Vec<&mut Trainer>> = BTreeMap::new();
    for trainer in trainers {
        if let Some(role) = &trainer.rank.role {
            by_name.entry(role.world.name.clone()).or_default().push(trainer);
        }
    }
    if by_name.len() < 2 {
        return;
    }
    let mut worlds: Vec<Vec<&mut Trainer>> = by_name.into_values().collect();
    worlds.sort_by_key(|members| {
        let first = &members[0].rank;
        let kind = first
            .role
            .as_ref()
            .map(|role| (role.is_server, role.world.rank.is_none()));
        (kind, first.host.clone(), first.pid)
    });

    let mut total: u32 = 0;
    for members in &mut worlds {
        let places = || {
            members
                .iter()
                .filter_map(|trainer| Some(&trainer.rank.role.as_ref()?.world))
        };
        let mut next_free = places()
            .filter_map(|world| world.rank?.checked_add(1))
            .max()
            .unwrap_or(0);
        let size = places().filter_map(|world| world.size).max().unwrap_or(0);
        for trainer in members.iter_mut() {
            let own = trainer.rank.role.as_ref().and_then(|role| role.world.rank);
            trainer.rank.rank = total.saturating_add(own.unwrap_or(next_free));
            trainer.rank.is_rank_inferred = false;
            next_free = next_free.saturating_add(own.is_none().into());
        }
        total = total.saturating_add(size.max(next_free));
    }
    for trainer in worlds.into_iter().flatten() {
        trainer.rank.world_size = Some(total);
        trainer.world_size = Some(total);
    }
}
