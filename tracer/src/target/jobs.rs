//! Sorts trainers into jobs, so that two are never taken for one.

use std::collections::{BTreeMap, BTreeSet};

use tracer_analysis::model::RangeSet;

use super::engines::number_worlds;
pub use super::job_key::JobKey;
use super::trainer::{Controller, Trainer};

/// The trainers that were found of one training job.
pub struct Job {
    /// Unique among the jobs that were sorted together.
    pub name: String,
    /// In order of rank.
    pub trainers: Vec<Trainer>,
}

impl Job {
    pub fn ranks(&self) -> RangeSet {
        self.trainers
            .iter()
            .map(|trainer| trainer.rank.rank.into())
            .collect()
    }

    /// The processes that give its workers their work, each with its host.
    pub fn controllers(&self) -> impl Iterator<Item = (&str, &Controller)> {
        let mut by_host_and_pid = BTreeMap::new();
        for trainer in &self.trainers {
            for controller in &trainer.controllers {
                by_host_and_pid.insert((trainer.rank.host.as_str(), controller.pid), controller);
            }
        }
        by_host_and_pid
            .into_iter()
            .map(|((host, _), controller)| (host, controller))
    }
}

fn is_on_same_host(a: &Trainer, b: &Trainer) -> bool {
    (&a.rank.host, &a.rank.boot_id) == (&b.rank.host, &b.rank.boot_id)
}

/// The ranks that the trainers were given, leaving out inferred ones.
fn named_ranks(trainers: &[Trainer]) -> impl Iterator<Item = u32> {
    trainers
        .iter()
        .filter(|trainer| !trainer.rank.is_rank_inferred)
        .map(|trainer| trainer.rank.rank)
}

/// A job has each rank once. On the master's own host, the master address may be `localhost`.
fn are_one_job(known: &[Trainer], new: &[Trainer]) -> bool {
    let first_new = &new[0];
    if first_new.job.is_of_ray {
        return known[0].job == first_new.job;
    }
    let ranks: BTreeSet<u32> = named_ranks(known).collect();
    let addresses: BTreeSet<_> = known
        .iter()
        .chain(new)
        .filter_map(|trainer| trainer.job.address.as_ref())
        .collect();
    let has_same_master = match known.iter().find(|trainer| is_on_same_host(trainer, first_new)) {
        Some(neighbour) => neighbour.job == first_new.job,
        None if addresses.is_empty() => !ranks.is_empty() && !first_new.rank.is_rank_inferred,
        None => addresses.len() == 1,
    };
    known[0].job.attributes == first_new.job.attributes
        && has_same_master
        && named_ranks(new).all(|rank| !ranks.contains(&rank))
}

/// Groups the trainers of one job that have one parent.
fn group_siblings(mut trainers: Vec<Trainer>) -> Vec<Vec<Trainer>> {
    trainers.sort_by(|a, b| (&a.rank.host, a.parent, a.rank.pid).cmp(&(&b.rank.host, b.parent, b.rank.pid)));
    let mut families: Vec<Vec<Trainer>> = Vec::new();
    for trainer in trainers {
        let is_sibling = |family: &&mut Vec<Trainer>| {
            is_on_same_host(&family[0], &trainer)
                && family[0].parent == trainer.parent
                && are_one_job(family, std::slice::from_ref(&trainer))
        };
        match families.iter_mut().find(is_sibling) {
            Some(family) => family.push(trainer),
            None => families.push(vec![trainer]),
        }
    }
    families
}

/// Sorts trainers, from any number of hosts, into jobs.
pub fn sort_into_jobs(trainers: Vec<Trainer>) -> Vec<Job> {
    // Siblings are kept together, so that two runs with the same settings do not exchange ranks.
    let mut families = group_siblings(trainers);
    families.sort_by_key(|family| family[0].job.address.is_none());

    let mut jobs: Vec<Job> = Vec::new();
    for family in families {
        if let Some(job) = jobs.iter_mut().find(|job| are_one_job(&job.trainers, &family)) {
            job.trainers.extend(family);
            continue;
        }
        let name = family[0].job.name();
        let same_name_count = jobs
            .iter()
            .filter(|job| job.trainers[0].job.name() == name)
            .count();
        let name = if same_name_count == 0 {
            name.to_owned()
        } else {
            format!("{name}~{}", same_name_count + 1)
        };
        jobs.push(Job {
            name,
            trainers: family,
        });
    }
    for job in &mut jobs {
        // Each host has numbered only the worlds that it has.
        if job
            .trainers
            .iter()
            .any(|trainer| !is_on_same_host(trainer, &job.trainers[0]))
        {
            number_worlds(&mut job.trainers);
        }
        job.trainers.sort_by_key(|trainer| trainer.rank.rank);
    }
    jobs
}

#[cfg(test)]
mod tests {
    use tracer_analysis::model::Rank;

    use super::*;

    /// Each process is `HOST PARENT RANK`, and then its variables. Returns the indices of each job's processes.
    fn jobs(processes: &[&str]) -> Vec<Vec<u32>> {
        let trainer = |(text, pid): (&&str, u32)| {
            let words: Vec<&str> = text.split(' ').collect();
            let variables = words[3..].iter().map(|word| word.split_once('=').unwrap());
            let environment = variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let parent = words[1].parse().unwrap();
            let rank = words[2].parse().ok();
            let rank = Rank {
                rank: rank.unwrap_or(0),
                is_rank_inferred: rank.is_none(),
                host: words[0].into(),
                pid,
                ..Rank::default()
            };
            Trainer {
                job: JobKey::from_variables(&environment, 1, u64::from(parent)),
                parent,
                ..Trainer::for_tests(rank)
            }
        };
        let jobs = sort_into_jobs(processes.iter().zip(0..).map(trainer).collect());
        jobs.iter()
            .map(|job| job.trainers.iter().map(|trainer| trainer.rank.pid).collect())
            .collect()
    }

    #[test]
    fn ranks_that_meet_at_one_address_are_one_job_even_if_its_own_host_calls_it_localhost() {
        let ranks = [
            "a 1 0 MASTER_ADDR=localhost MASTER_PORT=1",
            "b 1 1 MASTER_ADDR=a MASTER_PORT=1",
        ];
        let others = [
            "b 2 2 MASTER_ADDR=a MASTER_PORT=2",
            "c 1 2 MASTER_ADDR=c MASTER_PORT=1",
        ];
        assert_eq!(jobs(&[ranks, others].concat()), [vec![0, 1], vec![2], vec![3]]);
    }

    #[test]
    fn two_runs_with_the_same_settings_keep_their_own_ranks() {
        let ranks =
            ["a 1 0", "a 2 1", "a 1 1", "a 2 0"].map(|start| format!("{start} RANK_TABLE_FILE=t.json"));
        assert_eq!(jobs(&ranks.each_ref().map(String::as_str)), [[0, 2], [3, 1]]);
    }

    #[test]
    fn trainers_with_no_variables_go_by_their_process_group() {
        assert_eq!(
            jobs(&["a 1 ?", "a 1 ?", "a 2 ?", "b 1 ?"]),
            [vec![0, 1], vec![2], vec![3]]
        );
    }
}
