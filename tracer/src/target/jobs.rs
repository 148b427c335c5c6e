//! Sorts trainers into jobs, so that two are never taken for one.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use tracer_analysis::model::RangeSet;

use super::{Environment, Process, Trainer, identity, rank_table};

const ADDRESS_VARIABLES: [&str; 2] = ["MASTER_ADDR", "MS_SCHED_HOST"];
const PORT_VARIABLES: [&str; 2] = ["MASTER_PORT", "MS_SCHED_PORT"];
/// Ranks that meet at no address are of one job if they agree in these.
const LAUNCH_VARIABLES: [&str; 4] = [
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "SLURM_STEP_ID",
];

/// What the ranks of one job have in common.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct JobKey {
    /// For people. Two jobs can have the same.
    name: String,
    /// The same on every host.
    traits: Vec<String>,
    /// Where the ranks meet, if that means the same on every host.
    address: Option<String>,
    /// Otherwise, what tells the job from others on its own host.
    place: Option<u64>,
}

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
}

impl JobKey {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn of(process: &Process, environment: &Environment, process_group: i32) -> Self {
        let network = process
            .path("ns/net")
            .metadata()
            .map_or(0, |metadata| metadata.ino());
        Self::from_variables(environment, network, process_group.unsigned_abs().into())
    }

    pub(super) fn from_variables(environment: &Environment, network: u64, process_group: u64) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| environment.get(name));
        let slurm = environment.get("SLURM_JOB_ID");
        let size = identity::world_size(environment).map(|size| size.to_string());
        let traits = |own: &[Option<&str>]| {
            own.iter()
                .chain([&slurm, &size.as_deref()])
                .map(|it| it.unwrap_or_default().into())
                .collect()
        };
        if let Some((address, port)) = first(&ADDRESS_VARIABLES).zip(first(&PORT_VARIABLES)) {
            let is_local = address.starts_with("127.") || ["localhost", "::1", "0.0.0.0"].contains(&address);
            return Self {
                name: format!("{address}:{port}"),
                traits: traits(&[Some(port), environment.get("TORCHELASTIC_RUN_ID")]),
                address: (!is_local).then(|| address.into()),
                place: is_local.then_some(network),
            };
        }
        let (launch, table) = (first(&LAUNCH_VARIABLES), first(&rank_table::VARIABLES));
        let name = match (slurm, launch, table) {
            (Some(id), ..) => format!("slurm-{id}"),
            (_, Some(launch), _) => format!("mpi-{launch}"),
            (.., Some(table)) => table.into(),
            _ => format!("group-{process_group}"),
        };
        let is_shared = slurm.or(launch).or(table).is_some();
        let address = is_shared.then(|| name.clone());
        Self {
            name,
            traits: traits(&[launch, table]),
            address,
            place: (!is_shared).then_some(process_group),
        }
    }
}

fn is_on_same_host(a: &Trainer, b: &Trainer) -> bool {
    (&a.rank.host, &a.rank.boot_id) == (&b.rank.host, &b.rank.boot_id)
}

fn named_ranks(trainers: &[Trainer]) -> impl Iterator<Item = u32> {
    trainers
        .iter()
        .filter(|it| !it.rank.is_rank_inferred)
        .map(|it| it.rank.rank)
}

/// A job has each rank once. The host at which its ranks meet may call itself `localhost`.
fn are_one_job(known: &[Trainer], new: &[Trainer]) -> bool {
    let (theirs, ours) = (&known[0].job, &new[0].job);
    let ranks: BTreeSet<u32> = named_ranks(known).collect();
    let addresses: BTreeSet<_> = known
        .iter()
        .chain(new)
        .filter_map(|it| it.job.address.as_ref())
        .collect();
    let meet = match known.iter().find(|it| is_on_same_host(it, &new[0])) {
        Some(neighbour) => neighbour.job == *ours,
        None => {
            addresses.len() == 1
                || (addresses.is_empty() && !ranks.is_empty() && !new[0].rank.is_rank_inferred)
        }
    };
    theirs.traits == ours.traits && meet && named_ranks(new).all(|rank| !ranks.contains(&rank))
}

pub fn sort_into_jobs(mut trainers: Vec<Trainer>) -> Vec<Job> {
    // Siblings first, so that two runs with the same settings do not trade ranks.
    trainers.sort_by(|a, b| (&a.rank.host, a.parent, a.rank.pid).cmp(&(&b.rank.host, b.parent, b.rank.pid)));
    let mut families: Vec<Vec<Trainer>> = Vec::new();
    for trainer in trainers {
        let is_kin = |family: &&mut Vec<Trainer>| {
            is_on_same_host(&family[0], &trainer)
                && family[0].parent == trainer.parent
                && are_one_job(family, std::slice::from_ref(&trainer))
        };
        match families.iter_mut().find(is_kin) {
            Some(family) => family.push(trainer),
            None => families.push(vec![trainer]),
        }
    }

    let mut jobs: Vec<Job> = Vec::new();
    families.sort_by_key(|family| family[0].job.address.is_none());
    for family in families {
        if let Some(job) = jobs.iter_mut().find(|job| are_one_job(&job.trainers, &family)) {
            job.trainers.extend(family);
            continue;
        }
        let name = &family[0].job.name;
        let namesakes = jobs
            .iter()
            .filter(|job| job.trainers[0].job.name == *name)
            .count();
        let name = if namesakes == 0 {
            name.clone()
        } else {
            format!("{name}~{}", namesakes + 1)
        };
        jobs.push(Job {
            name,
            trainers: family,
        });
    }
    jobs.iter_mut()
        .for_each(|job| job.trainers.sort_by_key(|trainer| trainer.rank.rank));
    jobs
}

#[cfg(test)]
mod tests {
    use super::*;
    use tracer_analysis::model::Rank;

    /// Each is `HOST PARENT RANK`, and then its variables. The result has each job's places in the list.
    fn jobs(processes: &[&str]) -> Vec<Vec<u32>> {
        let trainer = |(text, pid): (&&str, u32)| {
            let words: Vec<&str> = text.split(' ').collect();
            let variables = words[3..].iter().map(|word| word.split_once('=').unwrap());
            let environment = variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect();
            let (parent, rank) = (words[1].parse().unwrap(), words[2].parse().ok());
            let (host, is_rank_inferred) = (words[0].into(), rank.is_none());
            Trainer {
                rank: Rank {
                    rank: rank.unwrap_or(0),
                    is_rank_inferred,
                    host,
                    pid,
                    ..Rank::default()
                },
                job: JobKey::from_variables(&environment, 1, u64::from(parent)),
                parent,
                command: String::new(),
                start_time: 0,
                world_size: None,
                container: None,
                has_device: true,
                rank_table_fault: None,
            }
        };
        let jobs = sort_into_jobs(processes.iter().zip(0..).map(trainer).collect());
        jobs.iter()
            .map(|job| job.trainers.iter().map(|it| it.rank.pid).collect())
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
        let ranks = ["a 1 0", "a 2 1", "a 1 1", "a 2 0"].map(|it| format!("{it} RANK_TABLE_FILE=t.json"));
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
