//! What the end-to-end tests share: jobs on the stand-in, the tracer, and readers of what both leave behind.
//!
//! Nothing here links to the product. It runs the binary as a user would, and decodes the trace by itself.
//!
//! ```text
//! require!(Root);
//! let job = Job::trainer("--kernels 20").start();
//! let outcome = Tracer::attach(&job, "--iterations 2").run().expect_status(0);
//! Comparison::new(&outcome.trace(), &job.finish()).assert_everything();
//! ```
//!
//! tests/README.md lists the variables that configure it.

mod cluster;
mod comparison;
pub mod host;
mod job;
mod kubernetes;
pub mod prerequisites;
mod process;
mod random;
mod server;
pub mod settings;
mod stand_in;
mod trace;
mod tracer;
pub mod truth;

pub use cluster::Cluster;
pub use comparison::{Comparison, MatchedStep};
pub use host::Host;
pub use job::{Job, JobBuilder};
pub use kubernetes::Kubernetes;
pub use process::{Process, Stream, wait_until};
pub use random::Random;
pub use server::{Server, with_vllm_variables};
pub use stand_in::{StandIn, scratch_directory};
pub use trace::{Slice, Trace};
pub use tracer::{Outcome, RunningTracer, Tracer};
pub use truth::Truth;

/// Nanoseconds, since the Unix epoch where it is an instant.
pub type Time = i64;

pub const MICROSECOND: Time = 1_000;
pub const MILLISECOND: Time = 1_000_000;

/// The time of the wall clock, which the truth log and traces also use.
pub fn now() -> Time {
    let since_epoch = std::time::UNIX_EPOCH.elapsed().expect("the clock is set");
    since_epoch.as_nanos() as Time
}
