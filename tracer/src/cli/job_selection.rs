//! The options that choose a job and its ranks, which every command that takes a job shares.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{NonEmptyStringValueParser, RangedI64ValueParser};
use clap::value_parser;
use tracer_analysis::model::{Diagnostic, RangeSet, Time, Usage};

use super::headings::{JOB, MSMONITOR};
use super::quantities::parse_time;
use super::terminal;
use crate::commands::job::{self, FoundJobs, JobFilter};
use crate::hosts::{ConnectOptions, ConnectProgress, Hosts, Transport, host_list};
use crate::target::{Scope, engines};
use crate::worker::monitor::TrainerFilter;

const OTHER_HOSTS: &str = "Other hosts";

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

    /// Over ssh: names, patterns such as node[01-64], or a host file
    #[arg(long, group = "transport", help_heading = OTHER_HOSTS, value_name = "HOSTS", value_parser = NonEmptyStringValueParser::new())]
    hosts: Vec<String>,

    /// With srun, in this job's allocation
    #[arg(long, group = "transport", help_heading = OTHER_HOSTS, value_name = "ID", value_parser = parse_slurm_job)]
    slurm_job: Option<String>,

    /// With kubectl: the pods that have these labels, such as job-name=llama
    #[arg(long, group = "transport", help_heading = OTHER_HOSTS, value_name = "LABELS", value_parser = NonEmptyStringValueParser::new())]
    kube: Option<String>,

    /// The namespace of those pods [default: kubectl's]
    #[arg(short, long, help_heading = OTHER_HOSTS, value_name = "NAME", requires = "kube")]
    namespace: Option<String>,

    /// The ssh command, with any options, such as "ssh -p 2222"
    #[arg(long, help_heading = OTHER_HOSTS, value_name = "COMMAND", requires = "transport", conflicts_with_all = ["slurm_job", "kube"])]
    ssh: Option<String>,

    /// Connect to this many hosts at a time
    #[arg(long, help_heading = OTHER_HOSTS, value_name = "N", default_value_t = 32, requires = "transport")]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    parallel: u16,

    /// Give up on a host that does not answer for this long
    #[arg(long, help_heading = OTHER_HOSTS, value_name = "TIME", value_parser = parse_time, default_value = "20s", requires = "transport")]
    connect_timeout: Time,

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

/// `_` and `+` are for the parts of an array job and of a heterogeneous job.
fn parse_slurm_job(text: &str) -> Result<String, &'static str> {
    let is_allowed = |character: char| matches!(character, '0'..='9' | '_' | '+');
    if text.starts_with(|first: char| first.is_ascii_digit()) && text.chars().all(is_allowed) {
        Ok(text.into())
    } else {
        Err("expected a job's id, such as 4711")
    }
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
        !self.ssh_host_arguments().is_empty() || self.slurm_job.is_some() || self.kube.is_some()
    }

    fn ssh_host_arguments(&self) -> Vec<String> {
        let other_host = self.hostname.iter().filter(|name| *name != "localhost");
        self.hosts.iter().chain(other_host).cloned().collect()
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
        let hosts = match self.transport()? {
            None => Hosts::local(self.scope())?,
            Some(transport) => {
                let options = ConnectOptions {
                    parallel: self.parallel.into(),
                    timeout: Duration::from_nanos(self.connect_timeout as u64),
                };
                Hosts::connect(&transport, options, show_connected_host)?
            }
        };
        let filter = JobFilter {
            name: self.job.clone(),
            ranks: self.ranks.clone(),
            max_ranks_per_host: self.process_limit,
            expects_all_ranks: self.slurm_job.is_some(),
        };
        job::find(hosts, &filter)
    }

    /// How to reach the other hosts. It is `None` if the job is on this host.
    fn transport(&self) -> Result<Option<Transport>, Usage> {
        let transport = if let Some(job) = self.slurm_job.clone() {
            Transport::Slurm { job }
        } else if let Some(selector) = self.kube.clone() {
            Transport::Kube {
                selector,
                namespace: self.namespace.clone(),
            }
        } else if self.is_remote() {
            self.ssh_transport()?
        } else {
            return Ok(None);
        };
        Ok(Some(transport))
    }

    fn ssh_transport(&self) -> Result<Transport, Usage> {
        let hosts =
            host_list::resolve(&self.ssh_host_arguments()).map_err(|error| Usage(Diagnostic::of(&error)))?;
        let program = split_ssh_command(self.ssh.as_deref().unwrap_or("ssh"))?;
        let scope = self.scope();
        if hosts.len() > 1 && matches!(scope, Scope::Processes(_)) {
            return Err(Usage::new(
                "a pid means something on one host only",
                "Choose with --job or --ranks instead.",
            ));
        }
        Ok(Transport::Ssh {
            program,
            hosts,
            scope,
        })
    }
}

/// Splits the value of `--ssh` into words, as a shell would.
fn split_ssh_command(command: &str) -> Result<Vec<String>, Usage> {
    match shlex::split(command) {
        None => Err(Usage::new(
            "--ssh has a quote that is not closed",
            "Write the command as you would in a shell.",
        )),
        Some(words) if words.is_empty() => Err(Usage::new(
            "--ssh names no command",
            "Give one, such as --ssh \"ssh -p 2222\".",
        )),
        Some(words) => Ok(words),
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
