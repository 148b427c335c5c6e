//! Whether a job is stuck, and on whom. It only reads: the job may have hung long before, so no probe would fire, and
//! nothing may depend on the job's running any code. docs/hangs.md has the rules.

mod snapshot;
mod source;
mod watch;

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_analysis::analysis::hang::{HangDiagnosis, HangVerdict};
use tracer_analysis::model::Time;
use tracer_analysis::model::snapshot::JobSnapshot;

pub use self::snapshot::{ROUND, take_snapshot};
use super::{NoCommand, Replies, Request};
use crate::target::Trainer;

/// Without `--wait`, so that the answer comes within five seconds.
const USUAL_ROUNDS: u32 = 3;

/// Takes one snapshot of these trainers. It only reads.
#[derive(Deserialize, Serialize)]
pub struct TakeSnapshot {
    pub trainers: Vec<Trainer>,
}

impl Request for TakeSnapshot {
    const NAME: &str = "snapshot";
    type Command = NoCommand;
    type Reply = JobSnapshot;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<JobSnapshot>) -> Result<()> {
        replies.send(take_snapshot(&self.trainers));
        Ok(())
    }
}

/// Looks again and again, until there is progress, or `wait` is over, or `goes_on` says no. Returns the last look.
pub fn examine(
    mut look: impl FnMut() -> JobSnapshot,
    wait: Option<Duration>,
    mut goes_on: impl FnMut(&HangDiagnosis, Duration) -> bool,
) -> (JobSnapshot, HangDiagnosis) {
    let (started, mut seen) = (Instant::now(), look());
    for round in 2.. {
        seen = look().after(&seen);
        seen.length = started.elapsed().as_nanos() as Time;
        let answer = HangDiagnosis::of(&seen);
        let is_over = wait.map_or(
            round >= USUAL_ROUNDS || answer.verdict == HangVerdict::Hung,
            |it| started.elapsed() >= it,
        );
        if is_over || answer.verdict == HangVerdict::Progressing || !goes_on(&answer, started.elapsed()) {
            break;
        }
    }
    let answer = HangDiagnosis::of(&seen).in_the_end(&seen);
    (seen, answer)
}
