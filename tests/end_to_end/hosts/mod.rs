//! Jobs on several hosts, which are namespaces of this machine.

mod identity;
mod kube;
mod pods;
pub mod slurm;
mod ssh;
mod ssh_command;
