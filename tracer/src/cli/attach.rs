//! `npu-trace attach`.

use std::thread::JoinHandle;

use anyhow::{Result, bail};

use super::destination::DestinationArgs;
use super::options::CaptureArgs;
use super::progress::Progress;
use super::selectors::Selectors;
use super::{Status, require_root, summary};
use crate::capture::{Cutoff, Options, Start};
use crate::error::Usage;
use crate::fleet::Fleet;
use crate::recording::{Cut, Desk, RankSink, Recorder, merge};
use crate::target::{Process, Scope, Trainer};
use crate::team::{Observer, Outcome, Team};
use crate::timeline::{Ending, Provenance};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace attach --pid 1234
  sudo npu-trace attach --pid 1234 --start-step 10 --iterations 2
  sudo npu-trace attach --all --ranks 0,4-7 --duration 5s -o serve.pftrace
  npu-trace attach --hosts 'node[01-64]' --iterations 2
  npu-trace attach --slurm-job 4711 --iterations 2

Exit status: 0 complete, 1 failed, 2 wrong usage, 3 written but incomplete.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    selectors: Selectors,

    #[command(flatten)]
    capture: CaptureArgs,

    #[command(flatten)]
    destination: DestinationArgs,
}

/// What the ways of capturing have in common.
struct Task<'a> {
    trainers: &'a [Trainer],
    options: Options,
    provenance: Provenance,
    team: Team,
    progress: Progress,
}

pub fn run(Args { selectors, capture, destination }: Args) -> Result<Status> {
    // msMonitor's commands name no process, and mean all.
    if !selectors.names_any() && destination.log_file.is_none() {
        let ways = "Name it with --pid, --all, --hosts, --slurm-job or --kube. `npu-trace list` shows what is running.";
        bail!(Usage(format!("which job?\n{ways}")));
    }
    destination.check()?;
    let (mut options, provenance) = (capture.options()?, capture.provenance());
    destination.complete(&mut options);
    if !selectors.is_remote() {
        require_root(&match selectors.scope() {
            Scope::Processes(pids) => format!("attach --pid {}", Process::open(pids[0])?.pid()),
            _ => "attach --all".into(),
        })?;
    }
    let mut found = selectors.find()?;
    let mut ending = Ending { notices: found.all_notices(), ..Ending::default() };
    let mut progress = Progress::new(&options);
    ending.notices.iter().for_each(|notice| progress.notice(notice));
    progress.warnings.flush();
    let trainers = &found.one_job()?.to_vec();
    if found.fleet.is_none() && !options.no_agent {
        options.allow_old_mspti = capture.target.allows_old_mspti(trainers);
    }

    progress.catch_interruptions()?;
    let mut desk = destination.open(&trainers[0].rank.host, &provenance)?;
    let mut team = Team::independent();
    if trainers.len() > 1 && !options.inside.counts_by_job {
        (options.start, team) =
            (Start::Agreed, Team::agreeing(found.fleet.as_ref().map_or(0, Fleet::clock_error)));
    }
    let (mut task, mut threads) = (Task { trainers, options, provenance, team, progress }, Vec::new());
    let outcome = match found.fleet.take() {
        Some(fleet) => task.capture_on(fleet, &mut desk),
        None => {
            let mut recorder = Recorder::start(desk)?;
            let outcome = task.capture_here(&mut recorder, &mut threads);
            desk = recorder.stop()?;
            outcome
        }
    };
    match outcome.and_then(|own| task.check_window().map(|()| own)) {
        Ok(own) => ending.absorb(own),
        Err(error) => {
            task.progress.warnings.flush();
            desk.discard();
            return Err(error);
        }
    }
    ending.notices.extend(task.team.notices());

    let recorded = destination.finish(desk, ending)?;
    let status = summary::show(&recorded, &mut task.progress.warnings, destination.json);
    threads.into_iter().for_each(|thread| drop(thread.join()));
    Ok(status)
}

impl Task<'_> {
    fn capture_here(
        &mut self,
        recorder: &mut Recorder,
        threads: &mut Vec<JoinHandle<RankSink>>,
    ) -> Result<Ending> {
        for trainer in self.trainers {
            threads.push(self.team.add_local(trainer, &self.options, recorder.sink(trainer.rank.rank))?);
        }
        self.team.run(&mut self.progress);
        self.team.ending(|_| true)
    }

    fn capture_on(&mut self, fleet: Fleet, desk: &mut Desk) -> Result<Ending> {
        let asked = (&self.options, &self.provenance);
        let parts = fleet.capture(self.trainers, asked, desk, &mut self.team, &mut self.progress)?;
        super::terminal::progress("merging");
        merge(&parts, &Cut::default())?.write(desk)
    }

    /// A time-out with nothing to show is a failure.
    fn check_window(&self) -> Result<()> {
        let members = &self.team.members;
        let has_timed_out =
            members.iter().any(|it| matches!(it.outcome, Some(Outcome::Ended(_, Some(Cutoff::TimedOut)))));
        let mut statuses = members.iter().filter_map(|member| member.status.as_ref());
        if has_timed_out && statuses.clone().all(|status| status.position.window_start.is_none()) {
            let advice =
                statuses.next().map(|status| self.progress.untold_advice(status)).unwrap_or_default();
            bail!("the window never opened, so there is no trace\n{advice}To wait longer, raise --timeout.");
        }
        Ok(())
    }
}
