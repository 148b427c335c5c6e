//! Statistics of a job's tensors. Each rank's Python computes them; this chooses the same steps on all, and judges them.
//!
//! Until the ranks' steps have been lined up, each samples every step from the first that may be wanted. So the window can
//! be chosen after the fact.

mod alerts;
mod anomaly;
mod config;
mod numbering;
mod rows;
mod settings;
pub mod training;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel, TensorRow};
use tracer_analysis::model::{Diagnostic, Name, Notice, NoticeKind};

pub use self::alerts::Alerts;
use self::alerts::Source;
pub use self::anomaly::Anomaly;
pub use self::config::Config;
pub use self::settings::{Measures, OPS, Rule, Settings, bare};
use self::training::Training;
use crate::sources::bridge::{PythonEvent, Structure, TensorStep};
use crate::worker::tensors::{TensorCommand, TensorEvent};

const NEVER: u64 = 1 << 52;

#[derive(Clone, Copy)]
pub enum Start {
    /// Counted from the attach.
    After(u64),
    /// By the job's own count.
    At(u64),
}

pub struct Session {
    pub members: Vec<Member>,
    pub settings: Settings,
    start: Start,
    /// Its first step, once the ranks have been lined up, and whose numbers those are.
    pub window: Option<(u64, Option<String>)>,
    pub alerts: Alerts,
    /// The steps that some rank has given.
    pub steps: BTreeSet<u64>,
    pub kinds: BTreeMap<Name, u64>,
    /// All that were judged, also those that are in no table.
    pub tensors: u64,
    pub training: Training,
    /// The names in the settings that something has gone by.
    pub matched: BTreeSet<String>,
    /// What could not be looked at, and on which ranks, by cause.
    pub unseen: BTreeMap<Name, (BTreeSet<Name>, BTreeSet<u32>)>,
    pub notices: Vec<Notice>,
    pub is_paused: bool,
    /// The window starts anew once every rank has said from which step it follows the new settings.
    is_changing: bool,
}

pub struct Member {
    pub who: RankLabel,
    order: Box<dyn Fn(TensorCommand)>,
    /// Until the window has been chosen.
    held: Vec<TensorStep>,
    offset: i64,
    /// Orders that it has not yet answered, and the step during which it heard the last.
    unanswered: u32,
    heard_at: u64,
    /// The newest step that has ended: by the numbers of the window, and by those that are shown.
    reached: Option<u64>,
    shown: Option<u64>,
    pub structure: Vec<Structure>,
    /// Of its newest step.
    pub rows: Vec<TensorRow>,
    is_stopping: bool,
    pub is_gone: bool,
    pub failure: Option<Diagnostic>,
}

fn plan(first: i64, interval: u64, last: i64) -> Value {
    json!({ "first": first, "interval": interval, "last": last })
}

impl Session {
    pub fn new(settings: Settings, start: Start) -> Self {
        let (members, window, alerts, steps, kinds, notices, is_paused) = Default::default();
        let (tensors, training, matched, unseen) = Default::default();
        Self {
            tensors,
            training,
            matched,
            unseen,
            members,
            settings,
            start,
            window,
            alerts,
            steps,
            kinds,
            notices,
            is_paused,
            is_changing: false,
        }
    }

    pub fn add(&mut self, who: RankLabel, order: impl Fn(TensorCommand) + 'static) {
        let first = match self.start {
            Start::After(first) => first,
            Start::At(_) => 1,
        };
        order(TensorCommand::Start(
            json!({ "settings": self.settings.measures, "plan": plan(first as i64, 1, NEVER as i64) }),
        ));
        let (held, offset, reached, shown, structure, rows, is_stopping, is_gone, failure) =
            Default::default();
        let order = Box::new(order);
        self.members.push(Member {
            who,
            order,
            held,
            offset,
            unanswered: 0,
            heard_at: 0,
            reached,
            shown,
            structure,
            rows,
            is_stopping,
            is_gone,
            failure,
        });
    }

    pub fn is_over(&self) -> bool {
        self.members.iter().all(|it| it.is_gone)
    }

    pub fn stop(&mut self) {
        self.members.iter_mut().for_each(Member::stop);
    }

    fn last_step(&self) -> u64 {
        let Settings { count, interval, .. } = self.settings;
        let first = self.window.as_ref().map_or(0, |it| it.0);
        count.map_or(NEVER, |count| {
            count
                .saturating_sub(1)
                .saturating_mul(interval)
                .saturating_add(first)
                .min(NEVER)
        })
    }

    /// Whether every rank has given every step of a window that has an end.
    pub fn is_complete(&self) -> bool {
        self.members.iter().all(|it| it.reached >= Some(self.last_step()))
    }

    /// Whether every rank that is still there has given this step.
    pub fn has_passed(&self, step: u64) -> bool {
        self.members.iter().all(|it| it.is_gone || it.shown >= Some(step))
    }

    /// The most that any rank has ended while the window is not chosen.
    pub fn steps_held(&self) -> usize {
        self.members.iter().map(|it| it.held.len()).max().unwrap_or(0)
    }

    /// The count starts anew.
    pub fn change(&mut self, settings: Settings, is_paused: bool) {
        (self.settings, self.is_paused, self.is_changing) = (settings, is_paused, self.window.is_some());
        self.tell_all();
    }

    fn finish_change(&mut self) {
        let present = || self.members.iter().filter(|it| !it.is_gone);
        if let Some((first, _)) = &mut self.window
            && self.is_changing
            && present().all(|it| it.unanswered == 0)
        {
            let passed = |it: &Member| it.reached.max(it.heard_at.checked_add_signed(it.offset));
            let newest = present().filter_map(passed).max().unwrap_or(0).min(NEVER);
            (*first, self.is_changing) = ((newest + 1).max(self.settings.not_before), false);
            self.tell_all();
        }
    }

    fn tell_all(&mut self) {
        let steps = match self.window {
            _ if self.is_paused => Some((NEVER, 1, NEVER)),
            Some(_) if self.is_changing => Some((self.settings.not_before, 1, NEVER)),
            Some((first, _)) => Some((first, self.settings.interval, self.last_step())),
            None => None,
        };
        for it in &mut self.members {
            let mut order = json!({ "settings": self.settings.measures });
            if let Some((first, interval, last)) = steps {
                order["plan"] = plan(first as i64 - it.offset, interval, last as i64 - it.offset);
            }
            it.unanswered += 1;
            (it.order)(TensorCommand::Tell(order));
        }
    }

    /// Returns the steps that are now known.
    pub fn hear(&mut self, place: usize, word: TensorEvent) -> Result<Vec<MonitorMessage>> {
        let Some(member) = self.members.get_mut(place).filter(|it| !it.is_gone) else {
            return Ok(Vec::new());
        };
        match word {
            TensorEvent::Gone(failure) => (member.is_gone, member.failure) = (true, failure),
            TensorEvent::Python(PythonEvent::Step(step)) => member.held.push(step),
            TensorEvent::Python(PythonEvent::Heard { step }) => {
                (member.unanswered, member.heard_at) = (member.unanswered.saturating_sub(1), step);
            }
            TensorEvent::Python(PythonEvent::Structure(it)) if member.structure.len() < 1 << 16 => {
                member.structure.push(it)
            }
            TensorEvent::Python(_) => {}
        }
        if self.window.is_none() {
            self.choose_window(false)?;
        }
        self.finish_change();
        Ok(self.take_held())
    }

    /// With `cannot_wait`, the ranks that have ended no step are left behind.
    pub fn choose_window(&mut self, cannot_wait: bool) -> Result<()> {
        let ended = |it: &Member| it.held.iter().filter(|it| it.has_ended).count();
        let most = self.members.iter().map(ended).max().unwrap_or(0);
        let is_present = |it: &Member| ended(it) >= most.clamp(1, 2) || !(it.is_gone || cannot_wait);
        let ends: Vec<Vec<&TensorStep>> = self
            .members
            .iter()
            .filter(|it| is_present(it))
            .map(|it| it.held.iter().filter(|it| it.has_ended).collect())
            .collect();
        let Some((offsets, whose)) = numbering::offsets(&ends).filter(|it| !it.0.is_empty()) else {
            return Ok(());
        };
        let now = offsets.iter().max().map_or(0, |offset| (*offset).max(0) as u64);
        let first = match (self.start, &whose) {
            (Start::After(steps), _) => now + steps,
            (Start::At(step), Some(_)) if step > now => step,
            (Start::At(step), Some(whose)) => {
                bail!(
                    Diagnostic::new(format!(
                        "step {step} has passed: the job is at step {}, by {whose} count",
                        now + 1
                    ))
                    .with_advice("Choose a later one, or none.")
                )
            }
            (Start::At(_), None) => {
                bail!(
                    Diagnostic::new("the job keeps no count of its steps")
                        .with_advice("Use --start-step, which counts from now.")
                )
            }
        };
        let mut offsets = offsets.into_iter();
        for member in &mut self.members {
            match is_present(member).then(|| offsets.next()).flatten() {
                Some(offset) => member.offset = offset,
                None if member.is_gone => member.held.clear(),
                None => {
                    member.stop();
                    (member.is_gone, member.failure) =
                        (true, Some("it ended no step while the others did".into()));
                }
            }
        }
        self.window = Some((first.max(self.settings.not_before), whose));
        self.tell_all();
        Ok(())
    }

    pub fn take_held(&mut self) -> Vec<MonitorMessage> {
        let (Some((first, whose)), last, mut messages) = (self.window.clone(), self.last_step(), Vec::new())
        else {
            return Vec::new();
        };
        let is_taking = !self.is_paused && !self.is_changing;
        for place in 0..self.members.len() {
            for step in std::mem::take(&mut self.members[place].held) {
                let member = &mut self.members[place];
                let Some(number) = step.step.checked_add_signed(member.offset) else {
                    continue;
                };
                member.reached = member.reached.max(step.has_ended.then_some(number));
                // A job's own count jumps when it goes back to a checkpoint.
                let count = step.count.as_ref().filter(|_| whose.is_some());
                let shown = count.map_or(number, |it| it.0.saturating_sub(1));
                member.shown = member.shown.max(step.has_ended.then_some(shown));
                let is_wanted = (first..=last).contains(&number)
                    && (number - first).is_multiple_of(self.settings.interval);
                if is_wanted && is_taking {
                    messages.extend(self.judge(place, shown, step));
                }
            }
            if self.members[place].reached >= Some(last) && is_taking {
                self.members[place].stop();
            }
        }
        messages
    }

    fn judge(&mut self, place: usize, number: u64, step: TensorStep) -> Option<MonitorMessage> {
        let (member, mut sheet) = (&mut self.members[place], step.sheet?);
        let rank = member.who.rank;
        let Some(mut rows) = rows::read(&mut sheet) else {
            let notice = Notice::warning(NoticeKind::RankFailed, "a step's statistics are damaged");
            self.notices.push(notice.for_ranks([rank]));
            return None;
        };
        let source = Source {
            rank,
            step: number,
            pipeline_stage: step.stage,
            is_distributed: step.world > 1,
            is_overflow: sheet.is_overflow,
            layers: &sheet.layers,
        };
        self.alerts.check(&self.settings.rules, &source, &rows);
        self.tensors += rows.len() as u64;
        rows::trim(&mut rows, &self.settings.measures);
        rows.iter()
            .for_each(|row| *self.kinds.entry(row.kind.clone()).or_default() += 1);
        self.steps.insert(number);
        member.rows.clone_from(&rows);
        if step.has_ended {
            rows.extend(self.training.add(number, step.world, &sheet));
        }
        self.matched.extend(sheet.matched);
        for (cause, names) in sheet.unseen {
            let (all, ranks) = self.unseen.entry(cause).or_default();
            all.extend(names);
            ranks.insert(rank);
        }
        let time = step.time.min(1 << 62) as i64;
        Some(MonitorMessage::Tensors {
            who: member.who.clone(),
            step: number,
            time,
            rows,
        })
    }
}

impl Member {
    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            (self.order)(TensorCommand::Stop);
        }
    }
}
