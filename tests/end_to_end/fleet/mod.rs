//! Jobs on several hosts, which are namespaces of this machine.

mod kube;
mod slurm;
mod ssh;
