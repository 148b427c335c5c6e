//! The options that choose a job and its ranks, which every command that takes a job shares.

use anyhow::Result;
use clap::builder::{NonEmptyStringValueParser, RangedI64ValueParser};
use clap::value_parser;
use std::path::PathBuf;
use tracer_analysis::model::text::quoted;
use tracer_analysis::model::{RangeSet, Usage};

use super::headings::{JOB, MSMONITOR};
use super::host_selection::HostSelectionArgs;
use super::terminal;
use crate::commands::job::{self, FoundJobs, JobFilter};
use crate::hosts::{ConnectProgress, Hosts, Transport};
use crate::target::{Scope, engines};
use crate::worker::monitor::TrainerFilter;

/// The flags that choose the hosts, the job and its ranks.
#[derive(clap::Args)]
pub struct JobSelectionArgs {
    /// A trainer, or a launcher, server, Ray driver or container that stands for the trainers under it; may be a list
    #[arg(short, long, help_heading = JOB, value_delimiter = ',', conflicts_with_all = ["all", "slurm_job", "kube"])]
    #[arg(value_parser = RangedI64ValueParser::<u32>::new().range(1..=i32::MAX.into()))]
    pid: Vec<u32>,

    /// Every trainer on this host
    #[arg(long, help_heading = JOB)]
    all: bool,

    /// Only these ranks, such as 0,4-7
    #[arg(long, visible_alias = "rank-list", help_heading = JOB, value_name = "LIST")]
    ranks: Option<RangeSet>,

    /// Only this job, as `npu-trace list` names it, where there are several
    #[arg(long, help_heading = JOB, value_name = "NAME")]
    job: Option<String>,

    /// Also recognise the engines that this TOML file describes; may be repeated
    #[arg(long, help_heading = JOB, value_name = "FILE")]
    engines: Vec<PathBuf>,

    #[command(flatten)]
    pub hosts: HostSelectionArgs,

    /// --pid; 0 is --all
    #[arg(long, help_heading = MSMONITOR, value_name = "LIST", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["pid", "all", "slurm_job", "kube"], value_parser = value_parser!(u32).range(..=i64::from(i32::MAX)))]
    pids: Vec<u32>,

    /// Only the first N ranks of each host
    #[arg(long, help_heading = MSMONITOR, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    process_limit: Option<u32>,

    /// --hosts with one host; localhost is this one
    #[arg(long, group = "transport", help_heading = MSMONITOR, value_name = "HOST", value_parser = NonEmptyStringValueParser::new())]
    hostname: Option<String>,
}

impl JobSelectionArgs {
    /// Whether any flag that chooses trainers was given.
    pub fn names_any(&self) -> bool {
        self.all
            || !self.pid.is_empty()
            || !self.pids.is_empty()
            || self.is_remote()
            || self.ranks.is_some()
            || self.job.is_some()
            || self.process_limit.is_some()
            || self.hostname.is_some()
    }

    /// Whether the trainers are reached through ssh, Slurm or Kubernetes.
    pub fn is_remote(&self) -> bool {
        self.hosts.is_given() || self.other_hostname().is_some()
    }

    /// Whether the host is named as msMonitor names it.
    pub fn has_hostname(&self) -> bool {
        self.hostname.is_some()
    }

    fn other_hostname(&self) -> Option<&String> {
        self.hostname.as_ref().filter(|name| *name != "localhost")
    }

    /// How the other hosts are reached. It is `None` if the job is on this host.
    pub fn transport(&self) -> Result<Option<Transport>, Usage> {
        self.hosts.transport(self.other_hostname(), self.scope())
    }

    /// The flags that name the hosts, as the quoted words of another command.
    pub fn words_for_hosts(&self) -> Vec<String> {
        let of_hostname = self
            .other_hostname()
            .into_iter()
            .flat_map(|name| ["--hosts".into(), quoted(name)]);
        of_hostname.chain(self.hosts.words()).collect()
    }

    /// The flags that name the job. `ranks` takes the place of those that the user chose.
    pub fn words(&self, ranks: Option<&RangeSet>) -> Vec<String> {
        let mut words = self.words_for_hosts();
        match self.scope() {
            Scope::Processes(pids) => {
                let pids: Vec<String> = pids.iter().map(u32::to_string).collect();
                words.extend(["--pid".into(), pids.join(",")]);
            }
            _ if words.is_empty() => words.push("--all".into()),
            _ => {}
        }
        words.extend(self.job.iter().flat_map(|job| ["--job".into(), quoted(job)]));
        words.extend(
            self.engines
                .iter()
                .flat_map(|path| ["--engines".into(), quoted(&path.to_string_lossy())]),
        );
        words.extend(
            ranks
                .or(self.ranks.as_ref())
                .iter()
                .flat_map(|ranks| ["--ranks".into(), ranks.to_string()]),
        );
        words
    }

    /// Where on a host to search for trainers.
    pub fn scope(&self) -> Scope {
        let pids = [&self.pid[..], &self.pids].concat();
        if pids.is_empty() || pids.contains(&0) {
            Scope::Host
        } else {
            Scope::Processes(pids)
        }
    }

    /// The filter for a command that keeps running, and so also takes the trainers that start later.
    pub fn trainer_filter(&self, found: &FoundJobs) -> TrainerFilter {
        // `list` may show a job under a longer name than the one by which its trainers know it.
        let job = self.job.as_deref().map(|typed_name| match found.jobs.first() {
            Some(job) => job.trainers[0].job.name().into(),
            None => typed_name.into(),
        });
        TrainerFilter {
            trainers: found.trainers(),
            scope: self.scope(),
            ranks: self.ranks.clone(),
            job,
            max_ranks: self.process_limit,
            host: None,
        }
    }

    /// Connects to the hosts and finds the trainers. No trainer is touched.
    pub fn find(&self) -> Result<FoundJobs> {
        let engine_files = self.engines.iter().map(|path| engines::load(path));
        engines::use_files(&engine_files.collect::<Result<Vec<_>>>()?)?;
        let transport = self.transport()?;
        let expects_all_ranks = matches!(transport, Some(Transport::Slurm { .. }));
        let hosts = match transport {
            None => Hosts::local(self.scope())?,
            Some(transport) => Hosts::connect(&transport, self.hosts.options(), show_connected_host)?,
        };
        let filter = JobFilter {
            name: self.job.clone(),
            ranks: self.ranks.clone(),
            max_ranks_per_host: self.process_limit,
            expects_all_ranks,
        };
        job::find(hosts, &filter)
    }
}

fn show_connected_host(progress: ConnectProgress) {
    let ConnectProgress {
        name,
        trainers,
        done,
        total,
    } = progress;
    let found = match trainers {
        None => "failed".into(),
        Some([]) => "no trainer".into(),
        Some(trainers) => {
            let ranks: RangeSet = trainers.iter().map(|trainer| trainer.rank.rank.into()).collect();
            ranks.labelled("rank")
        }
    };
    terminal::progress(&format!("host {done} of {total}, {name}: {found}"));
}
