//! Traces each trainer of a new job as it appears.
//!
//! One that opens an NPU waits at the gate. Others are looked for: a process that opened its device round the gate,
//! and PyTorch with no NPU, which is traced on the chance that it will make steps and forgotten if it makes none.

use std::collections::HashSet;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::{Gate, News};
use crate::capture::{Options, Order, Start};
use crate::recording::{RankSink, Recorder, Sink};
use crate::target::{Trainer, Tree, cann, discovery};
use crate::team::{Member, Observer, Outcome, Team};
use crate::timeline::{Ending, Notice, Numbers, Rank, Unit};

/// The job's processes are looked through this often, or less if that would take over a twentieth of the time.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A process opens its device a moment before it comes to the gate. It is given this long to do so.
const GATE_PATIENCE: Duration = Duration::from_secs(2);
/// One look misses a process that is forked while `/proc` is read, and also its parent, if that exits at once.
const EMPTY_LOOKS: u32 = 2;
/// Once every window is over, further ranks are waited for this long.
const LINGER: Duration = Duration::from_millis(300);

pub struct Follower<'a> {
    gate: Gate,
    options: &'a Options,
    ranks: Option<&'a Numbers>,
    recorder: &'a mut Recorder,
    pub team: Team,
    followed: Vec<Followed>,
    /// Those that have a device, traced or not.
    known: HashSet<u32>,
    /// Those that have a device and have not come to the gate, and since when.
    ungated: Vec<(u32, Instant)>,
    next_look: Instant,
    /// How many looks in a row, since the command ended, found nothing that it left running.
    empty_looks: u32,
}

/// Goes with the member of the same place.
struct Followed {
    thread: JoinHandle<Tentative>,
    /// Dropping it lets the process go on.
    held: Option<UnixStream>,
    has_steps: Arc<AtomicBool>,
}

/// A sink that can keep a rank out of the trace until it has made a step.
struct Tentative {
    sink: RankSink,
    rank: Option<Rank>,
    needs_step: bool,
    has_steps: Arc<AtomicBool>,
}

impl Sink for Tentative {
    fn introduce(&mut self, rank: &Rank) {
        if self.needs_step { self.rank = Some(rank.clone()) } else { self.sink.introduce(rank) }
    }

    fn record(&mut self, unit: Unit) {
        // Step 0 is where a process that makes no steps stays until it ends.
        if unit.whole_step().is_some() || unit.step > Some(0) {
            self.rank.take().into_iter().for_each(|rank| self.sink.introduce(&rank));
            self.has_steps.store(true, Ordering::Relaxed);
        }
        if self.rank.is_none() {
            self.sink.record(unit);
        }
    }

    fn is_full(&self) -> bool {
        self.sink.is_full()
    }
}

impl<'a> Follower<'a> {
    pub fn new(
        gate: Gate,
        options: &'a Options,
        ranks: Option<&'a Numbers>,
        recorder: &'a mut Recorder,
    ) -> Self {
        let (team, (followed, known, ungated)) = (Team::independent(), Default::default());
        Self {
            gate,
            options,
            ranks,
            recorder,
            team,
            followed,
            known,
            ungated,
            next_look: Instant::now(),
            empty_looks: 0,
        }
    }

    /// Returns when every window is over or the job has ended, with the captures' threads, which take the last probes out.
    pub fn run(
        mut self,
        news: &mut News,
        observer: &mut dyn Observer,
    ) -> Result<(Team, Vec<JoinHandle<impl Sized + use<>>>)> {
        let (mut stops, mut over_since, mut ended_at) = (0, None, None);
        loop {
            news.listen();
            if news.stops > stops {
                stops += 1;
                self.team.members.iter().for_each(|member| member.order(Order::Stop));
            }
            if stops == 0 {
                self.admit(news.parent)?;
                self.look(news)?;
            }
            self.team.turn(observer);
            self.release();

            let are_over =
                self.counted().all(|(member, _)| member.outcome.is_some()) && !self.has_tentative_steps();
            let now = Instant::now();
            over_since = over_since.or(Some(now)).filter(|_| are_over && self.has_recorded_window());
            // A launcher may leave its ranks to start in the background.
            let is_all_gone = self.empty_looks >= EMPTY_LOOKS;
            let is_job_over = news.has_job_ended && (self.counted().next().is_some() || is_all_gone);
            if are_over && (stops > 0 || is_job_over || over_since.is_some_and(|since| now - since > LINGER))
            {
                break;
            }
            let is_in_background = news.has_job_ended && self.counted().next().is_none();
            if is_in_background && ended_at.get_or_insert(now).elapsed() > GATE_PATIENCE {
                let text = "the command has ended, but what it left running may still start training";
                observer.notice(&Notice::remark("in_background", text).advise("Ctrl-C stops waiting."));
            }
        }
        self.team.members.iter().for_each(|member| member.order(Order::GiveUp));
        self.team.run(observer);
        self.release();
        Ok((self.team, self.followed.into_iter().map(|it| it.thread).collect()))
    }

    fn counted(&self) -> impl Iterator<Item = (&Member, &Followed)> {
        self.team.members.iter().zip(&self.followed).filter(|(member, _)| !member.is_ignored)
    }

    /// A process that only looks at the device and exits, before the training starts, has not.
    fn has_recorded_window(&self) -> bool {
        self.options.has_window()
            && self.counted().any(|(member, _)| matches!(member.outcome, Some(Outcome::Ended(_, None))))
    }

    /// Whether a process that was traced on the chance has ended a step that is not in the trace yet.
    fn has_tentative_steps(&self) -> bool {
        let mut open =
            self.team.members.iter().filter(|member| member.is_ignored && member.outcome.is_none());
        open.any(|member| member.status.as_ref().is_some_and(|status| status.position.steps_ended > 0))
    }

    fn admit(&mut self, root: u32) -> Result<()> {
        while let Some((pid, stream)) = self.gate.accept() {
            let tree = Tree::read();
            let Some(trainer) = discovery::describe(&tree, pid).filter(|_| tree.is_under(pid, root)) else {
                continue;
            };
            let same = self.team.members.iter().filter(|member| member.rank.pid == pid && member.is_ignored);
            same.for_each(|member| member.order(Order::GiveUp));
            self.known.insert(pid);
            self.follow(&trainer, Start::AtBirth, Some(stream))?;
        }
        Ok(())
    }

    fn look(&mut self, news: &News) -> Result<()> {
        let root = news.parent;
        let now = Instant::now();
        if now < self.next_look {
            return Ok(());
        }
        let tree = Tree::read();
        let is_ours = |pid| pid == std::process::id() || tree.is_under(pid, std::process::id());
        let has_processes = tree.processes().any(|(pid, _)| tree.is_under(pid, root) && !is_ours(pid));
        self.empty_looks = if has_processes || !news.has_job_ended { 0 } else { self.empty_looks + 1 };
        let is_known =
            |pid| self.known.contains(&pid) || tree.ancestors(pid).any(|it| self.known.contains(&it));
        for trainer in discovery::newcomers_under(&tree, root, is_known) {
            let pid = trainer.rank.pid;
            if trainer.has_device {
                match self.ungated.iter().find(|(other, _)| *other == pid) {
                    None => self.ungated.push((pid, now)),
                    Some((_, since)) if now - *since > GATE_PATIENCE => {
                        self.known.insert(pid);
                        self.follow(&trainer, Start::AfterBirth, None)?;
                    }
                    Some(_) => {}
                }
            } else if discovery::is_without_npu(&trainer)
                && self.team.members.iter().all(|it| it.rank.pid != pid)
            {
                self.follow(&trainer, Start::AtBirth, None)?;
            }
        }
        self.next_look = now + LOOK_INTERVAL.max(20 * now.elapsed()).max(self.pause_once_settled());
        Ok(())
    }

    /// Once trainers come through the gate, others are unlikely.
    fn pause_once_settled(&self) -> Duration {
        if self.known.is_empty() { Duration::ZERO } else { GATE_PATIENCE }
    }

    fn follow(&mut self, trainer: &Trainer, start: Start, held: Option<UnixStream>) -> Result<()> {
        if self.ranks.is_some_and(|ranks| !ranks.contains(trainer.rank.rank.into())) {
            return Ok(());
        }
        let (needs_step, has_steps) = (!trainer.has_device, Arc::new(AtomicBool::new(false)));
        let options =
            Options { start, no_agent: self.options.no_agent || needs_step, ..self.options.clone() };
        let sink = Tentative {
            sink: self.recorder.sink(trainer.world_size.unwrap_or(0).saturating_sub(1)),
            rank: None,
            needs_step,
            has_steps: has_steps.clone(),
        };
        let thread = self.team.add_local(trainer, &options, sink)?;
        self.followed.push(Followed { thread, held, has_steps });
        self.team.members.last_mut().into_iter().for_each(|member| member.is_ignored = needs_step);
        Ok(())
    }

    fn release(&mut self) {
        for (member, followed) in self.team.members.iter_mut().zip(&mut self.followed) {
            let is_ready =
                member.status.as_ref().is_some_and(|it| it.origin.is_some_and(|origin| origin <= it.now));
            followed.held.take_if(|_| is_ready || member.outcome.is_some());
            member.is_ignored &= !followed.has_steps.load(Ordering::Relaxed);
        }
    }
}

/// What the trace ends with. It is an error if the job had no trainer.
pub fn ending(team: &Team, options: &Options, wanted: Option<&Numbers>) -> Result<Ending> {
    let ranks = || team.members.iter().filter(|member| !member.is_ignored).map(|member| &member.rank);
    let absent = wanted
        .map(|wanted| wanted.without(&ranks().map(|rank| rank.rank.into()).collect()))
        .unwrap_or_default();
    if ranks().next().is_none() {
        let whose = wanted.map(|wanted| format!(" as {}", wanted.labelled("rank"))).unwrap_or_default();
        bail!(
            "no process of the job opened an NPU or made a PyTorch step{whose}, so there is no trace\n\
             run follows the job's children on this host. For ranks that start elsewhere, use attach."
        );
    }

    let mut ending = team.ending(|_| true)?;
    if !absent.is_empty() {
        ending.notices.push(Notice::missing("ranks_absent", format!("no rank {absent} was started here")));
    }
    let on_cpu: Vec<u32> =
        ranks().filter(|rank| !rank.versions.contains_key("CANN")).map(|rank| rank.rank).collect();
    if !on_cpu.is_empty() {
        let text = "with no NPU to wait for, it was joined as it imported torch, so a very early step may be missing";
        ending.notices.push(Notice::remark("joined_at_import", text).concerning(on_cpu.clone()));
        ending.notices.extend((!options.no_agent).then(|| cann::not_loaded().concerning(on_cpu)));
    }
    Ok(ending)
}
