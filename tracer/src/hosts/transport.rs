//! The ways to get a shell on each host of a job.

use std::time::Duration;

use anyhow::Result;

use super::destination::{Destination, Destinations, words};
use super::kube;
use crate::os::Caller;
use crate::target::Scope;

/// How other hosts are reached, and which.
pub enum Transport {
    Ssh {
        program: Vec<String>,
        hosts: Vec<String>,
        scope: Scope,
    },
    Slurm {
        job: String,
    },
    Kube {
        selector: String,
        namespace: Option<String>,
    },
    /// These nodes of a Kubernetes cluster, whatever runs on them.
    KubeNodes(Vec<String>),
}

impl Transport {
    /// The nodes of a Slurm job are not reached one by one, so there are none for it.
    pub(super) fn destinations(&self, caller: &Caller, timeout: Duration) -> Result<Destinations> {
        let reachable = match self {
            Self::Ssh {
                program,
                hosts,
                scope,
            } => hosts.iter().map(|host| by_ssh(program, host, scope)).collect(),
            Self::Slurm { .. } => Vec::new(),
            Self::KubeNodes(nodes) => {
                let without_pods = nodes.iter().map(|node| (node.clone(), Vec::new()));
                return kube::through_daemon_set(without_pods.collect(), caller, timeout);
            }
            Self::Kube { selector, namespace } => {
                return kube::destinations(selector, namespace.as_deref(), caller, timeout);
            }
        };
        Ok(Destinations {
            reachable,
            failures: Vec::new(),
        })
    }
}

fn by_ssh(program: &[String], host: &str, scope: &Scope) -> Destination {
    let options = words("-T -x -o BatchMode=yes -o ClearAllForwardings=yes -o LogLevel=ERROR --");
    let shown = shlex::try_join(program.iter().map(String::as_str)).unwrap_or_default();
    Destination {
        name: host.into(),
        command: [program, &options, &[host.into(), "sh".into()]].concat(),
        scope: scope.clone(),
        host_name: None,
        advice: format!("Check that `{shown} {host} true` works without asking anything."),
        is_ssh: true,
    }
}
