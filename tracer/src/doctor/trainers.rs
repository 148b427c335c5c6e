//! The checks of a host and of the trainers chosen on it, with a short capture of each if that is asked for.

use anyhow::Result;

use super::{Check, SelfCheck, State, host, job};
use crate::capture::{Job, Options};
use crate::error::describe;
use crate::target::Trainer;
use crate::team::{Observer, Outcome, Team};

/// `observer` is given if there is to be a capture.
pub fn examine(trainers: &[Trainer], options: &Options, observer: Option<&mut dyn Observer>) -> Vec<Check> {
    let failure = |name, error| vec![Check::new(name, State::Failed, describe(&error))];
    let looked =
        |trainer| Job::of(trainer).map_or_else(|error| failure("job", error), |it| job(&it, options));
    let mut by_trainer: Vec<Vec<Check>> = trainers.iter().map(looked).collect();
    let mut checks = host(!trainers.is_empty());
    match observer.map(|observer| capture(trainers, options, observer)) {
        Some(Ok(captured)) => {
            by_trainer.iter_mut().zip(captured).for_each(|(checks, more)| checks.extend(more))
        }
        Some(Err(error)) => checks.extend(failure("capture", error)),
        None => {}
    }
    for (trainer, own) in trainers.iter().zip(by_trainer) {
        checks.extend(own.into_iter().map(|check| Check { rank: Some(trainer.rank.rank), ..check }));
    }
    checks
}

fn capture(trainers: &[Trainer], options: &Options, observer: &mut dyn Observer) -> Result<Vec<Vec<Check>>> {
    let mut team = Team::independent();
    let threads = trainers.iter().map(|trainer| team.add_local(trainer, options, SelfCheck::default()));
    let threads = threads.collect::<Result<Vec<_>>>()?;
    team.run(observer);
    let judge = |(thread, outcome): (std::thread::JoinHandle<SelfCheck>, _)| match (thread.join(), outcome) {
        (Ok(self_check), Some(Outcome::Ended(ending, _))) => self_check.checks(&ending),
        (_, Some(Outcome::Failed(error))) => vec![Check::new("capture", State::Failed, error)],
        _ => vec![Check::new("capture", State::Failed, "it broke off")],
    };
    Ok(threads.into_iter().zip(team.members.into_iter().map(|member| member.outcome)).map(judge).collect())
}
