//! Reaches the workers: the one in this process, or one on each of a job's hosts.
//!
//! On another host, this same binary serves requests over the standard input and output that ssh, Slurm or Kubernetes
//! give it, and ends when they close. There is no daemon, port or certificate of ours.
//!
//! A command sees only [`Hosts`] and [`Session`]. They assign trainers to hosts, correct clocks and apply time-outs.

mod binary;
mod bootstrap;
mod connecting;
mod connection;
mod destination;
mod dial;
mod host;
mod host_file;
pub mod host_list;
mod host_patterns;
mod kube;
pub mod kube_pods;
pub mod manifest;
mod pipe_runtimes;
mod session;
mod set;
mod slurm;
mod slurm_record;
mod slurm_step;
mod slurm_tasks;
#[cfg(test)]
pub mod testing;
mod transport;

pub use self::connecting::ConnectOptions;
pub use self::destination::HostFailure;
pub use self::host::{ClockEstimate, Host, HostEvent};
pub use self::session::Session;
pub use self::set::{ConnectProgress, Hosts};
pub use self::slurm_record::SlurmRecord;
pub use self::transport::Transport;
