//! The options that choose a job and its ranks, which every command that takes a job shares.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Error, Result, bail};
use clap::builder::{NonEmptyStringValueParser, RangedI64ValueParser};
use clap::value_parser;

use super::quantities::parse_time;
use super::terminal;
use crate::error::Usage;
use crate::fleet::{Engine, Fleet, Manners, hosts};
use crate::hang;
use crate::monitor::Choice;
use crate::target::jobs::{Job, sort_into_jobs};
use crate::target::{Scope, Trainer, discovery};
use crate::timeline::{Notice, Numbers, Time};

const JOB: &str = "Job";
const FLEET: &str = "Other hosts";
pub const MSMONITOR: &str = "In msMonitor's spelling";

#[derive(clap::Args)]
pub struct Selectors {
    /// A trainer, or a launcher, script or container that stands for the trainers under it; may be a list
    #[arg(short, long, help_heading = JOB, value_delimiter = ',', conflicts_with_all = ["all", "slurm_job", "kube"])]
    #[arg(value_parser = RangedI64ValueParser::<u32>::new().range(1..=i32::MAX.into()))]
    pid: Vec<u32>,

    /// Every trainer on this host
    #[arg(long, help_heading = JOB)]
    all: bool,

    /// Only these ranks, such as 0,4-7
    #[arg(long, visible_alias = "rank-list", help_heading = JOB, value_name = "LIST")]
    ranks: Option<Numbers>,

    /// Only this job, as `npu-trace list` names it, where there are several
    #[arg(long, help_heading = JOB, value_name = "NAME")]
    job: Option<String>,

    /// Over ssh: names, patterns such as node[01-64], or a host file
    #[arg(long, group = "engine", help_heading = FLEET, value_name = "HOSTS", value_parser = NonEmptyStringValueParser::new())]
    hosts: Vec<String>,

    /// With srun, in this job's allocation
    #[arg(long, group = "engine", help_heading = FLEET, value_name = "ID", value_parser = parse_slurm_job)]
    slurm_job: Option<String>,

    /// With kubectl: the pods that have these labels, such as job-name=llama
    #[arg(long, group = "engine", help_heading = FLEET, value_name = "LABELS", value_parser = NonEmptyStringValueParser::new())]
    kube: Option<String>,

    /// The namespace of those pods [default: kubectl's]
    #[arg(short, long, help_heading = FLEET, value_name = "NAME", requires = "kube")]
    namespace: Option<String>,

    /// The ssh command, with any options, such as "ssh -p 2222"
    #[arg(long, help_heading = FLEET, value_name = "COMMAND", requires = "engine", conflicts_with_all = ["slurm_job", "kube"])]
    ssh: Option<String>,

    /// Connect to this many hosts at a time
    #[arg(long, help_heading = FLEET, value_name = "N", default_value_t = 32, requires = "engine")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    parallel: u16,

    /// Give up on a host that does not answer for this long
    #[arg(long, help_heading = FLEET, value_name = "TIME", value_parser = parse_time, default_value = "20s", requires = "engine")]
    connect_timeout: Time,

    /// --pid; 0 is --all
    #[arg(long, help_heading = MSMONITOR, value_name = "LIST", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["pid", "all", "slurm_job", "kube"], value_parser = value_parser!(u32).range(..=i64::from(i32::MAX)))]
    pids: Vec<u32>,

    /// Only the first N ranks of each host
    #[arg(long, help_heading = MSMONITOR, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    process_limit: Option<u32>,

    /// --hosts with one host; localhost is this one
    #[arg(long, group = "engine", help_heading = MSMONITOR, value_name = "HOST", value_parser = NonEmptyStringValueParser::new())]
    hostname: Option<String>,
}

pub struct Found {
    pub jobs: Vec<Job>,
    /// `None` for this host alone.
    pub fleet: Option<Fleet>,
    /// What was asked for and is not there, but for hosts.
    pub notices: Vec<Notice>,
}

fn parse_slurm_job(text: &str) -> Result<String, &'static str> {
    let is_id = text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "_+".contains(c));
    is_id.then(|| text.into()).ok_or("expected a job's id, such as 4711")
}

impl Selectors {
    pub fn names_any(&self) -> bool {
        self.all
            || !(self.pid.is_empty() && self.pids.is_empty())
            || self.is_remote()
            || [
                self.ranks.is_some(),
                self.job.is_some(),
                self.process_limit.is_some(),
                self.hostname.is_some(),
            ]
            .contains(&true)
    }

    pub fn is_remote(&self) -> bool {
        !self.host_arguments().is_empty() || self.slurm_job.is_some() || self.kube.is_some()
    }

    fn host_arguments(&self) -> Vec<String> {
        self.hosts.iter().chain(self.hostname.iter().filter(|name| *name != "localhost")).cloned().collect()
    }

    pub fn scope(&self) -> Scope {
        let pids = [&self.pid[..], &self.pids].concat();
        if pids.is_empty() || pids.contains(&0) { Scope::Host } else { Scope::Processes(pids) }
    }

    /// For a command that goes on, and so takes in trainers that come later.
    pub fn choice(&self, found: &Found) -> Choice {
        Choice {
            trainers: found.jobs.iter().flat_map(|job| job.trainers.clone()).collect(),
            scope: self.scope(),
            ranks: self.ranks.clone(),
            job: self
                .job
                .as_ref()
                .map(|name| found.jobs.first().map_or(&**name, |job| job.trainers[0].job.name()).into()),
            most: self.process_limit,
            host: None,
        }
    }

    fn engine(&self) -> Result<Option<Engine>> {
        let usage = |text: &str| Error::new(Usage(text.into()));
        if let Some(job) = self.slurm_job.clone() {
            return Ok(Some(Engine::Slurm { job }));
        } else if let Some(selector) = self.kube.clone() {
            return Ok(Some(Engine::Kube { selector, namespace: self.namespace.clone() }));
        } else if !self.is_remote() {
            return Ok(None);
        }
        let hosts =
            hosts::resolve(&self.host_arguments()).map_err(|error| usage(&crate::error::describe(&error)))?;
        let Some(program) = shlex::split(self.ssh.as_deref().unwrap_or("ssh")) else {
            return Err(usage(
                "--ssh has a quote that is not closed\nWrite the command as you would in a shell.",
            ));
        };
        if program.is_empty() {
            return Err(usage("--ssh names no command\nGive one, such as --ssh \"ssh -p 2222\"."));
        } else if hosts.len() > 1 && matches!(self.scope(), Scope::Processes(_)) {
            return Err(usage(
                "a pid means something on one host only\nChoose with --job or --ranks instead.",
            ));
        }
        Ok(Some(Engine::Ssh { program, hosts, scope: self.scope() }))
    }

    /// Looks, and touches no trainer.
    pub fn find(&self) -> Result<Found> {
        let manners = Manners {
            parallel: self.parallel.into(),
            timeout: Duration::from_nanos(self.connect_timeout as u64),
        };
        let fleet = self.engine()?.map(|engine| Fleet::connect(&engine, manners, show_host)).transpose()?;
        let trainers =
            fleet.as_ref().map_or_else(|| discovery::find(&self.scope()), |fleet| Ok(fleet.trainers()))?;
        let (mut jobs, mut notices) = (sort_into_jobs(trainers), Vec::new());
        if let Some(name) = self.job.as_ref().filter(|_| !jobs.is_empty()) {
            if jobs.iter().all(|job| job.name != *name) {
                bail!("there is no job {name}\n{}", choices(&jobs));
            }
            jobs.retain(|job| job.name == *name);
        }
        if let Some(wanted) = self.ranks.as_ref().filter(|_| !jobs.is_empty()) {
            notices.extend(keep_ranks(&mut jobs, wanted)?);
        } else if let [job] = &jobs[..] {
            notices.extend(self.absent_ranks(job));
        }
        if let Some(limit) = self.process_limit {
            let mut counts = std::collections::HashMap::new();
            let mut is_within = |it: &Trainer| {
                *counts.entry(it.rank.host.clone()).and_modify(|n| *n += 1).or_insert(1) <= limit
            };
            jobs.iter_mut().for_each(|job| job.trainers.retain(&mut is_within));
            jobs.retain(|job| !job.trainers.is_empty());
        }
        notices.extend(rank_table_notices(&jobs));
        Ok(Found { jobs, fleet, notices })
    }

    /// A scheduler's job stands for all of its ranks. A list of hosts may be meant to leave some out.
    fn absent_ranks(&self, job: &Job) -> Option<Notice> {
        let size = job
            .trainers
            .iter()
            .filter_map(|trainer| trainer.world_size)
            .max()
            .filter(|_| self.is_remote())?;
        let absent = Numbers::of_ranges([(0, size.checked_sub(1)?.into())]).without(&job.ranks());
        let text =
            format!("the job has {size} ranks, and these hosts do not show {}", absent.labelled("rank"));
        let is_known = !absent.is_empty() && job.trainers.iter().all(|it| !it.rank.is_rank_inferred);
        let incomplete = self.slurm_job.is_some();
        is_known.then(|| Notice { incomplete, ..Notice::remark("ranks_absent", text) })
    }
}

fn rank_table_notices(jobs: &[Job]) -> Vec<Notice> {
    let trainers = jobs.iter().flat_map(|job| &job.trainers);
    let faults: BTreeSet<&String> =
        trainers.filter_map(|trainer| trainer.rank_table_fault.as_ref()).collect();
    let advice = "Ranks are taken from the job's communicators instead, and are 0 where it uses none.";
    faults.into_iter().map(|fault| Notice::missing("rank_table_unusable", fault).advise(advice)).collect()
}

fn keep_ranks(jobs: &mut Vec<Job>, wanted: &Numbers) -> Result<Option<Notice>> {
    let trainers = || jobs.iter().flat_map(|job| &job.trainers);
    if let Some(unnamed) =
        trainers().find(|trainer| trainer.rank.is_rank_inferred).filter(|_| trainers().count() > 1)
        && trainers().all(|trainer| trainer.rank.is_rank_inferred)
    {
        bail!(
            "the variables of pid {} and the others name no rank\nChoose with --pid instead.",
            unnamed.rank.pid
        );
    }
    let there: Numbers = trainers().map(|trainer| trainer.rank.rank.into()).collect();
    let (absent, advice) = (wanted.without(&there), format!("Found: {}.", there.labelled("rank")));
    if absent == *wanted {
        bail!("there is no rank {absent} here\n{advice}");
    }
    jobs.iter_mut().for_each(|job| job.trainers.retain(|trainer| wanted.contains(trainer.rank.rank.into())));
    jobs.retain(|job| !job.trainers.is_empty());
    Ok((!absent.is_empty())
        .then(|| Notice::missing("ranks_absent", format!("there is no rank {absent} here")).advise(advice)))
}

fn choices(jobs: &[Job]) -> String {
    let line = |job: &Job| {
        let Trainer { rank, command, .. } = &job.trainers[0];
        let ranks = job.ranks().labelled("rank");
        terminal::printable(&format!(
            "--job {}  ({ranks}; pid {}, {command}, on {})",
            terminal::quoted(&job.name),
            rank.pid,
            rank.host
        ))
    };
    let lines: Vec<String> = jobs.iter().take(12).map(line).collect();
    format!("Choose one, or see them all with `npu-trace list`:\n{}", lines.join("\n"))
}

fn show_host(name: &str, trainers: Option<&[Trainer]>, (done, total): (usize, usize)) {
    let found = match trainers {
        None => "failed".into(),
        Some([]) => "no trainer".into(),
        Some(trainers) => trainers.iter().map(|it| it.rank.rank.into()).collect::<Numbers>().labelled("rank"),
    };
    terminal::progress(&format!("host {done} of {total}, {name}: {found}"));
}

impl Found {
    /// With the hosts that failed.
    pub fn all_notices(&self) -> Vec<Notice> {
        self.fleet.iter().flat_map(Fleet::notices).chain(self.notices.clone()).collect()
    }

    /// Reads from their process groups the ranks that no variable names, for a command that runs no capture.
    pub fn number_ranks(&mut self) -> Result<()> {
        let [job] = &mut self.jobs[..] else { return Ok(()) };
        let unnamed: Vec<Trainer> =
            job.trainers.iter().filter(|it| it.rank.is_rank_inferred).cloned().collect();
        if unnamed.is_empty() || (job.trainers.len() == 1 && job.trainers[0].world_size.unwrap_or(1) == 1) {
            return Ok(());
        }
        let look = self.fleet.as_ref().map_or_else(|| hang::look(&unnamed), |fleet| fleet.look(&unnamed));
        for Trainer { rank, .. } in &mut job.trainers {
            let sight = look.sights.iter().find(|it| (&it.rank.host, it.rank.pid) == (&rank.host, rank.pid));
            rank.rank = sight.map_or(rank.rank, |sight| sight.rank.rank);
        }
        job.trainers.sort_by_key(|trainer| trainer.rank.rank);
        if let Some([a, b]) = job.trainers.array_windows().find(|[a, b]| a.rank.rank == b.rank.rank) {
            bail!(
                "neither variables nor process groups give pids {} and {} ranks of their own\nChoose one with --pid.",
                a.rank.pid,
                b.rank.pid
            );
        }
        Ok(())
    }

    /// The trainers, if they are of one job.
    pub fn one_job(&self) -> Result<&[Trainer]> {
        match (&self.jobs[..], &self.fleet) {
            ([job], _) => Ok(&job.trainers),
            ([], Some(fleet)) if fleet.is_empty() => bail!("no host could be used"),
            ([], _) => bail!(
                "no trainer was found {}\nIf the job is still starting, try again once it has opened its devices. \
                 --pid takes any process, with or without an NPU.",
                if self.fleet.is_some() { "on the hosts that answered" } else { "on this host" }
            ),
            (jobs, _) => bail!("these trainers belong to {} different jobs\n{}", jobs.len(), choices(jobs)),
        }
    }
}
