//! Takes the snapshots from which `hang` decides whether a job is stuck, and on which rank. docs/hangs.md has the rules.
//!
//! This code only reads. The job may have hung long before, so no probe would fire, and nothing may depend on the job
//! running any code.

mod job_snapshot;
mod observer;
mod rank_snapshot;
mod source_line;

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::analysis::hang::{HangDiagnosis, HangVerdict};
use tracer_analysis::model::Time;
use tracer_analysis::model::snapshot::JobSnapshot;

pub use self::job_snapshot::take_snapshot;
use super::{NoCommand, Replies, Request};
use crate::target::Trainer;

/// The most snapshots that are taken without `--wait`, so that the answer comes within five seconds.
const MAX_SNAPSHOTS_WITHOUT_WAIT: u32 = 3;

/// The request for one snapshot of these trainers.
#[derive(Deserialize, Serialize)]
pub struct TakeSnapshot {
    pub trainers: Vec<Trainer>,
    pub threads: Threads,
}

/// Which threads of each rank are sent.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Threads {
    All,
    /// The one that runs the steps, which is all that the verdict needs.
    Main,
}

impl Request for TakeSnapshot {
    const NAME: &str = "snapshot";
    type Command = NoCommand;
    type Reply = JobSnapshot;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<JobSnapshot>) -> Result<()> {
        let mut snapshot = take_snapshot(&self.trainers);
        if self.threads == Threads::Main {
            for rank in &mut snapshot.ranks {
                rank.threads.truncate(1);
            }
        }
        replies.send(snapshot);
        Ok(())
    }
}

/// Takes snapshots until the job advances, `wait` is over, or `should_continue` returns false.
///
/// It takes at least two. Returns the last snapshot, and the diagnosis.
pub fn examine(
    mut take_snapshot: impl FnMut() -> JobSnapshot,
    wait: Option<Duration>,
    mut should_continue: impl FnMut(&HangDiagnosis, Duration) -> bool,
) -> (JobSnapshot, HangDiagnosis) {
    let started = Instant::now();
    let mut snapshot = take_snapshot();
    for count in 2.. {
        snapshot = take_snapshot().after(&snapshot);
        snapshot.number_unranked_workers();
        snapshot.length = started.elapsed().as_nanos() as Time;
        let diagnosis = HangDiagnosis::of(&snapshot);
        let is_over = match wait {
            Some(wait) => started.elapsed() >= wait,
            None => {
                count >= MAX_SNAPSHOTS_WITHOUT_WAIT
                    || matches!(diagnosis.verdict, HangVerdict::Hung | HangVerdict::Idle)
            }
        };
        let is_progressing = diagnosis.verdict == HangVerdict::Progressing;
        if is_over || is_progressing || !should_continue(&diagnosis, started.elapsed()) {
            break;
        }
    }
    let diagnosis = HangDiagnosis::of(&snapshot).finalized(&snapshot);
    (snapshot, diagnosis)
}
