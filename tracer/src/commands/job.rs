//! Finds the job that the user means, and its ranks. Every command that takes a job starts here, and `list` does nothing else.

use std::collections::HashMap;

use anyhow::{Result, bail};
use tracer_analysis::model::text::{printable, quoted};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, RangeSet};

use crate::hosts::Hosts;
use crate::target::Trainer;
use crate::target::jobs::{Job, sort_into_jobs};

const MAX_LISTED_JOBS: usize = 12;

/// Which of the hosts' trainers are wanted.
#[derive(Default)]
pub struct JobFilter {
    /// As `list` names it.
    pub name: Option<String>,
    pub ranks: Option<RangeSet>,
    pub max_ranks_per_host: Option<u32>,
    /// A scheduler's job stands for all of its ranks. A list of hosts may be meant to leave some out.
    pub expects_all_ranks: bool,
}

/// The wanted trainers by job, and the hosts on which they run.
pub struct FoundJobs {
    pub jobs: Vec<Job>,
    pub hosts: Hosts,
    /// Ranks that were asked for and are not there. [`Self::all_notices`] has the hosts too.
    pub notices: Vec<Notice>,
}

/// Sorts the hosts' trainers into jobs, and keeps those that the filter selects. No trainer is touched.
pub fn find(hosts: Hosts, filter: &JobFilter) -> Result<FoundJobs> {
    let mut jobs = sort_into_jobs(hosts.trainers());
    let mut notices = Vec::new();
    if jobs.is_empty() {
        return Ok(FoundJobs { jobs, hosts, notices });
    }
    if let Some(name) = &filter.name {
        if jobs.iter().all(|job| job.name != *name) {
            bail!(Diagnostic::new(format!("there is no job {name}")).with_advice(how_to_choose(&jobs)));
        }
        jobs.retain(|job| job.name == *name);
    }
    match (&filter.ranks, &jobs[..]) {
        (Some(wanted), _) => notices.extend(keep_ranks(&mut jobs, wanted)?),
        (None, [job]) if !hosts.is_local() => notices.extend(absent_ranks(job, filter.expects_all_ranks)),
        (None, _) => {}
    }
    if let Some(limit) = filter.max_ranks_per_host {
        keep_first_per_host(&mut jobs, limit);
    }
    notices.extend(rank_table_notices(&jobs));
    Ok(FoundJobs { jobs, hosts, notices })
}

impl FoundJobs {
    /// The hosts that failed, and then [`Self::notices`].
    pub fn all_notices(&self) -> Vec<Notice> {
        [self.hosts.notices(), self.notices.clone()].concat()
    }

    /// The trainers of all the jobs.
    pub fn trainers(&self) -> Vec<Trainer> {
        self.jobs.iter().flat_map(|job| job.trainers.clone()).collect()
    }

    /// It is an error if no host answered.
    pub fn check_hosts(&self) -> Result<()> {
        anyhow::ensure!(!self.hosts.is_empty(), "no host could be used");
        Ok(())
    }

    /// The trainers, in order of rank. It is an error unless they are of exactly one job.
    pub fn one_job(&self) -> Result<&[Trainer]> {
        self.check_hosts()?;
        match &self.jobs[..] {
            [job] => Ok(&job.trainers),
            [] => {
                let searched = if self.hosts.is_local() {
                    "this host"
                } else {
                    "the hosts that answered"
                };
                let advice = "If the job is still starting, try again once it has opened its devices. \
                              --pid takes any process, with or without an NPU.";
                bail!(Diagnostic::new(format!("no trainer was found on {searched}")).with_advice(advice))
            }
            jobs => {
                let text = format!("these trainers belong to {} different jobs", jobs.len());
                bail!(Diagnostic::new(text).with_advice(how_to_choose(jobs)))
            }
        }
    }
}

fn keep_trainers(jobs: &mut Vec<Job>, mut is_kept: impl FnMut(&Trainer) -> bool) {
    for job in jobs.iter_mut() {
        job.trainers.retain(&mut is_kept);
    }
    jobs.retain(|job| !job.trainers.is_empty());
}

/// Returns a notice if some of the wanted ranks are not there.
fn keep_ranks(jobs: &mut Vec<Job>, wanted: &RangeSet) -> Result<Option<Notice>> {
    let trainers: Vec<&Trainer> = jobs.iter().flat_map(|job| &job.trainers).collect();
    if trainers.len() > 1 && trainers.iter().all(|trainer| trainer.rank.is_rank_inferred) {
        let text = format!(
            "the variables of pid {} and the others name no rank",
            trainers[0].rank.pid
        );
        bail!(Diagnostic::new(text).with_advice("Choose with --pid instead."));
    }
    let present: RangeSet = trainers.iter().map(|trainer| trainer.rank.rank.into()).collect();
    let absent = wanted.without(&present);
    let diagnostic = Diagnostic::new(format!("there is no rank {absent} here"))
        .with_advice(format!("Found: {}.", present.labelled("rank")));
    if absent == *wanted {
        bail!(diagnostic);
    }
    keep_trainers(jobs, |trainer| wanted.contains(trainer.rank.rank.into()));
    Ok((!absent.is_empty()).then(|| Notice::warning(NoticeKind::RanksAbsent, diagnostic)))
}

fn keep_first_per_host(jobs: &mut Vec<Job>, limit: u32) {
    let mut counts: HashMap<String, u32> = HashMap::new();
    keep_trainers(jobs, |trainer| {
        let count = counts.entry(trainer.rank.host.clone()).or_default();
        *count += 1;
        *count <= limit
    });
}

fn absent_ranks(job: &Job, expects_all_ranks: bool) -> Option<Notice> {
    let size = job
        .trainers
        .iter()
        .filter_map(|trainer| trainer.world_size)
        .max()?;
    let absent = RangeSet::of_ranges([(0, size.checked_sub(1)?.into())]).without(&job.ranks());
    if absent.is_empty() || job.trainers.iter().any(|trainer| trainer.rank.is_rank_inferred) {
        return None;
    }
    let text = format!(
        "the job has {size} ranks, and these hosts do not show {}",
        absent.labelled("rank")
    );
    Some(Notice {
        incomplete: expects_all_ranks,
        ..Notice::note(NoticeKind::RanksAbsent, text)
    })
}

/// One for each different fault.
fn rank_table_notices(jobs: &[Job]) -> Vec<Notice> {
    let trainers = jobs.iter().flat_map(|job| &job.trainers);
    let mut faults: Vec<&Diagnostic> = trainers
        .filter_map(|trainer| trainer.rank_table_error.as_ref())
        .collect();
    faults.sort_by_key(|fault| &fault.text);
    faults.dedup();
    let advice = "Ranks are taken from the job's communicators instead, and are 0 where it uses none.";
    let notice = |fault: &Diagnostic| {
        Notice::warning(NoticeKind::RankTableUnusable, fault.clone()).with_advice(advice)
    };
    faults.into_iter().map(notice).collect()
}

fn how_to_choose(jobs: &[Job]) -> String {
    let mut lines = vec!["Choose one, or see them all with `npu-trace list`:".to_owned()];
    for job in jobs.iter().take(MAX_LISTED_JOBS) {
        let Trainer { rank, command, .. } = &job.trainers[0];
        let name = quoted(&job.name);
        let ranks = job.ranks().labelled("rank");
        lines.push(printable(&format!(
            "--job {name}  ({ranks}; pid {}, {command}, on {})",
            rank.pid, rank.host
        )));
    }
    lines.join("\n")
}
