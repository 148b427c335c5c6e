//! Traces each trainer of a new job as it appears.
//!
//! One that opens an NPU waits at the gate. Others are looked for: a process that opened its device round the gate,
//! and PyTorch with no NPU, which is traced on the chance that it will make steps and forgotten if it makes none.

use std::collections::HashSet;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tracer_analysis::model::{CaptureOutcome, Diagnostic, Notice, NoticeKind, RangeSet, Rank, StepData};

use super::{Gate, ParentSignals};
use crate::capture::group::{CaptureGroup, CaptureObserver, RankHandle, RankOutcome, WindowRule};
use crate::capture::{CaptureCommand, CaptureEvent, CaptureOptions, RankSink, Recorder, Sink, Start, thread};
use crate::commands::captures::TICK_INTERVAL;
use crate::os::{Clock, ProcessTree};
use crate::target::{Trainer, cann, discovery};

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
    options: &'a CaptureOptions,
    ranks: Option<&'a RangeSet>,
    recorder: &'a mut Recorder,
    pub team: CaptureGroup,
    /// Each comes with its rank's index in the group.
    events: (Sender<(usize, CaptureEvent)>, Receiver<(usize, CaptureEvent)>),
    clock: Clock,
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
        if self.needs_step {
            self.rank = Some(rank.clone())
        } else {
            self.sink.introduce(rank)
        }
    }

    fn record(&mut self, unit: StepData) {
        // Step 0 is where a process that makes no steps stays until it ends.
        if unit.whole_step().is_some() || unit.step > Some(0) {
            self.rank
                .take()
                .into_iter()
                .for_each(|rank| self.sink.introduce(&rank));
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
        options: &'a CaptureOptions,
        ranks: Option<&'a RangeSet>,
        recorder: &'a mut Recorder,
    ) -> Self {
        let (team, (followed, known, ungated)) =
            (CaptureGroup::new(WindowRule::Independent), Default::default());
        Self {
            gate,
            options,
            ranks,
            recorder,
            team,
            events: mpsc::channel(),
            clock: Clock::start(),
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
        news: &mut ParentSignals,
        observer: &mut dyn CaptureObserver,
    ) -> Result<(CaptureGroup, Vec<JoinHandle<impl Sized + use<>>>)> {
        let (mut stops, mut over_since, mut ended_at) = (0, None, None);
        loop {
            news.listen();
            if news.stops > stops {
                stops += 1;
                self.team
                    .ranks
                    .iter()
                    .for_each(|member| member.send(CaptureCommand::Stop));
            }
            if stops == 0 {
                self.admit(news.parent)?;
                self.look(news)?;
            }
            self.poll(observer);
            self.release();

            let are_over =
                self.counted().all(|(member, _)| member.outcome.is_some()) && !self.has_tentative_steps();
            let now = Instant::now();
            over_since = over_since
                .or(Some(now))
                .filter(|_| are_over && self.has_recorded_window());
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
                observer.notice(
                    &Notice::note(NoticeKind::InBackground, text).with_advice("Ctrl-C stops waiting."),
                );
            }
        }
        self.team
            .ranks
            .iter()
            .for_each(|member| member.send(CaptureCommand::GiveUp));
        while !self.team.is_over() {
            self.poll(observer);
        }
        self.release();
        Ok((self.team, self.followed.into_iter().map(|it| it.thread).collect()))
    }

    /// Waits a moment for the captures' events, and keeps the group going.
    fn poll(&mut self, observer: &mut dyn CaptureObserver) {
        let first = self.events.1.recv_timeout(TICK_INTERVAL).ok();
        for (index, event) in first.into_iter().chain(self.events.1.try_iter().take(4096)) {
            self.team.on_event(index, event, self.clock.now(), observer);
        }
        self.team.tick(self.clock.now(), observer);
    }

    fn counted(&self) -> impl Iterator<Item = (&RankHandle, &Followed)> {
        self.team
            .ranks
            .iter()
            .zip(&self.followed)
            .filter(|(member, _)| !member.is_ignored)
    }

    /// A process that only looks at the device and exits, before the training starts, has not.
    fn has_recorded_window(&self) -> bool {
        self.options.has_window()
            && self
                .counted()
                .any(|(member, _)| matches!(member.outcome, Some(RankOutcome::Ended(_, None))))
    }

    /// Whether a process that was traced on the chance has ended a step that is not in the trace yet.
    fn has_tentative_steps(&self) -> bool {
        let mut open = self
            .team
            .ranks
            .iter()
            .filter(|member| member.is_ignored && member.outcome.is_none());
        open.any(|member| {
            member
                .status
                .as_ref()
                .is_some_and(|status| status.position.steps_ended > 0)
        })
    }

    fn admit(&mut self, root: u32) -> Result<()> {
        while let Some((pid, stream)) = self.gate.accept() {
            let tree = ProcessTree::read();
            let Some(trainer) = discovery::describe(&tree, pid).filter(|_| tree.is_under(pid, root)) else {
                continue;
            };
            let same = self
                .team
                .ranks
                .iter()
                .filter(|member| member.rank.pid == pid && member.is_ignored);
            same.for_each(|member| member.send(CaptureCommand::GiveUp));
            self.known.insert(pid);
            self.follow(&trainer, Start::AtBirth, Some(stream))?;
        }
        Ok(())
    }

    fn look(&mut self, news: &ParentSignals) -> Result<()> {
        let root = news.parent;
        let now = Instant::now();
        if now < self.next_look {
            return Ok(());
        }
        let tree = ProcessTree::read();
        let is_ours = |pid| pid == std::process::id() || tree.is_under(pid, std::process::id());
        let has_processes = tree
            .processes()
            .any(|(pid, _)| tree.is_under(pid, root) && !is_ours(pid));
        self.empty_looks = if has_processes || !news.has_job_ended {
            0
        } else {
            self.empty_looks + 1
        };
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
                && self.team.ranks.iter().all(|it| it.rank.pid != pid)
            {
                self.follow(&trainer, Start::AtBirth, None)?;
            }
        }
        self.next_look = now
            + LOOK_INTERVAL
                .max(20 * now.elapsed())
                .max(self.pause_once_settled());
        Ok(())
    }

    /// Once trainers come through the gate, others are unlikely.
    fn pause_once_settled(&self) -> Duration {
        if self.known.is_empty() {
            Duration::ZERO
        } else {
            GATE_PATIENCE
        }
    }

    fn follow(&mut self, trainer: &Trainer, start: Start, held: Option<UnixStream>) -> Result<()> {
        if self
            .ranks
            .is_some_and(|ranks| !ranks.contains(trainer.rank.rank.into()))
        {
            return Ok(());
        }
        let (needs_step, has_steps) = (!trainer.has_device, Arc::new(AtomicBool::new(false)));
        let options = CaptureOptions {
            start,
            no_agent: self.options.no_agent || needs_step,
            ..self.options.clone()
        };
        let sink = Tentative {
            sink: self
                .recorder
                .sink(trainer.world_size.unwrap_or(0).saturating_sub(1)),
            rank: None,
            needs_step,
            has_steps: has_steps.clone(),
        };
        let index = self.team.ranks.len();
        let events = self.events.0.clone();
        let (commands, thread) = thread::start(trainer, &options, sink, move |event| {
            _ = events.send((index, event))
        })?;
        self.team
            .add(trainer.rank.clone(), move |command| _ = commands.send(command));
        self.followed.push(Followed {
            thread,
            held,
            has_steps,
        });
        self.team
            .ranks
            .last_mut()
            .into_iter()
            .for_each(|member| member.is_ignored = needs_step);
        Ok(())
    }

    fn release(&mut self) {
        for (member, followed) in self.team.ranks.iter_mut().zip(&mut self.followed) {
            let is_ready = member
                .status
                .as_ref()
                .is_some_and(|it| it.origin.is_some_and(|origin| origin <= it.now));
            followed.held.take_if(|_| is_ready || member.outcome.is_some());
            member.is_ignored &= !followed.has_steps.load(Ordering::Relaxed);
        }
    }
}

/// What the trace ends with. It is an error if the job had no trainer.
pub fn ending(
    team: &CaptureGroup,
    options: &CaptureOptions,
    wanted: Option<&RangeSet>,
) -> Result<CaptureOutcome> {
    let ranks = || {
        team.ranks
            .iter()
            .filter(|member| !member.is_ignored)
            .map(|member| &member.rank)
    };
    let absent = wanted
        .map(|wanted| wanted.without(&ranks().map(|rank| rank.rank.into()).collect()))
        .unwrap_or_default();
    if ranks().next().is_none() {
        let whose = wanted
            .map(|wanted| format!(" as {}", wanted.labelled("rank")))
            .unwrap_or_default();
        bail!(
            Diagnostic::new(format!(
                "no process of the job opened an NPU or made a PyTorch step{whose}, so there is no trace"
            ))
            .with_advice(
                "run follows the job's children on this host. For ranks that start elsewhere, use attach."
            )
        );
    }

    team.check_any_traced()?;
    let mut ending = team.outcome_of(0..team.ranks.len());
    if !absent.is_empty() {
        ending.notices.push(Notice::warning(
            NoticeKind::RanksAbsent,
            format!("no rank {absent} was started here"),
        ));
    }
    let on_cpu: Vec<u32> = ranks()
        .filter(|rank| !rank.versions.contains_key("CANN"))
        .map(|rank| rank.rank)
        .collect();
    if !on_cpu.is_empty() {
        let text = "with no NPU to wait for, it was joined as it imported torch, so a very early step may be missing";
        ending
            .notices
            .push(Notice::note(NoticeKind::JoinedAtImport, text).for_ranks(on_cpu.clone()));
        ending
            .notices
            .extend((!options.no_agent).then(|| cann::not_loaded().for_ranks(on_cpu)));
    }
    Ok(ending)
}
