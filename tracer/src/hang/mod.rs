//! Whether a job is stuck, and on whom. It only reads: the job may have hung long before, so no probe would fire, and
//! nothing may depend on the job's running any code. docs/hangs.md has the rules.

mod look;
pub mod render;
mod sight;
mod source;
#[cfg(test)]
mod tests;
mod transfers;
mod verdict;
mod waits;
mod watch;

use std::time::{Duration, Instant};

pub use self::look::{ROUND, look};
pub use self::sight::{Conduct, Look, Sight, ThreadSight};
pub use self::verdict::{Answer, Verdict};
use crate::timeline::Time;

/// Without `--wait`, so that the answer comes within five seconds.
const USUAL_ROUNDS: u32 = 3;

/// Looks again and again, until there is progress, or `wait` is over, or `goes_on` says no. Returns the last look.
pub fn examine(
    mut look: impl FnMut() -> Look,
    wait: Option<Duration>,
    mut goes_on: impl FnMut(&Answer, Duration) -> bool,
) -> (Look, Answer) {
    let (started, mut seen) = (Instant::now(), look());
    for round in 2.. {
        seen = look().after(&seen);
        seen.length = started.elapsed().as_nanos() as Time;
        let answer = Answer::of(&seen);
        let is_over = wait
            .map_or(round >= USUAL_ROUNDS || answer.verdict == Verdict::Hung, |it| started.elapsed() >= it);
        if is_over || answer.verdict == Verdict::Progressing || !goes_on(&answer, started.elapsed()) {
            break;
        }
    }
    let answer = Answer::of(&seen).in_the_end(&seen);
    (seen, answer)
}
