//! The options that say how a job's hosts are reached.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use tracer_analysis::model::text::quoted;
use tracer_analysis::model::{Diagnostic, Time, Usage};

use super::quantities::parse_time;
use crate::hosts::{ConnectOptions, Transport, host_list};
use crate::target::Scope;

const OTHER_HOSTS: &str = "Other hosts";

/// The flags for ssh, Slurm and Kubernetes.
#[derive(clap::Args)]
pub struct HostSelectionArgs {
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

impl HostSelectionArgs {
    pub fn is_given(&self) -> bool {
        !self.hosts.is_empty() || self.slurm_job.is_some() || self.kube.is_some()
    }

    pub fn slurm_job(&self) -> Option<&str> {
        self.slurm_job.as_deref()
    }

    /// The flags that name the hosts, as the quoted words of another command.
    pub fn words(&self) -> Vec<String> {
        let flags = [
            ("--slurm-job", &self.slurm_job),
            ("--kube", &self.kube),
            ("-n", &self.namespace),
            ("--ssh", &self.ssh),
        ];
        let of_hosts = self.hosts.iter().map(|hosts| ("--hosts", hosts));
        let given = flags
            .into_iter()
            .filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
        of_hosts
            .chain(given)
            .flat_map(|(flag, value)| [flag.into(), quoted(value)])
            .collect()
    }

    pub fn options(&self) -> ConnectOptions {
        ConnectOptions {
            parallel: self.parallel.into(),
            timeout: Duration::from_nanos(self.connect_timeout as u64),
            needs_root: true,
        }
    }

    /// How to reach the other hosts, with one more for ssh. It is `None` if the job is on this host.
    pub fn transport(&self, other_host: Option<&String>, scope: Scope) -> Result<Option<Transport>, Usage> {
        let ssh_hosts: Vec<String> = self.hosts.iter().chain(other_host).cloned().collect();
        let transport = if let Some(job) = self.slurm_job.clone() {
            Transport::Slurm { job }
        } else if let Some(selector) = self.kube.clone() {
            Transport::Kube {
                selector,
                namespace: self.namespace.clone(),
            }
        } else if ssh_hosts.is_empty() {
            return Ok(None);
        } else {
            self.ssh_transport(&ssh_hosts, scope)?
        };
        Ok(Some(transport))
    }

    fn ssh_transport(&self, arguments: &[String], scope: Scope) -> Result<Transport, Usage> {
        let hosts = host_list::resolve(arguments).map_err(|error| Usage(Diagnostic::of(&error)))?;
        let program = split_ssh_command(self.ssh.as_deref().unwrap_or("ssh"))?;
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
