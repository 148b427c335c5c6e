//! The bridge to Python within a capture. What the window depends on ends the capture if it fails. The rest becomes a
//! notice, and the capture carries on.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Result;
use serde_json::json;
use tracer_analysis::model::event::{Entry, Event, ExitSeen, Role};
use tracer_analysis::model::{
    Category, CounterValue, Diagnostic, Name, Notice, NoticeKind, Sample, Samples, Slice, StepData, StepRule,
    Time, Track, counter, inputs, key, memory, origins,
};

use super::assemble::Assembler;
use super::schedule::Schedule;
use super::vendor::Vendor;
use super::{CaptureOptions, PythonOptions, TracedProcess};
use crate::os::Clock;
use crate::sources::ThreadNames;
use crate::sources::bridge::{Bridge, PythonEvent};

/// It bounds our memory, however long a step is.
const MAX_HELD: usize = 4_000_000;

#[derive(Default)]
pub struct Python {
    /// `None` if it was not wanted, or has gone.
    bridge: Option<Bridge>,
    wanted: PythonOptions,
    stays_out: bool,
    pub marker: Name,
    /// The parts that have yet to say that they have started or stopped.
    awaited: BTreeSet<String>,
    running: BTreeSet<String>,
    counts: VecDeque<(Time, u64)>,
    /// Operators and modules, until their unit is sealed.
    slices: Vec<Slice>,
    /// Of the device's memory. They may be older than the window.
    landmarks: Vec<Slice>,
    pub vendor: Option<Vendor>,
    /// Why there can be no window.
    pub failure: Option<Diagnostic>,
    is_job_exiting: bool,
    pub dropped: u64,
    pub notices: Vec<Notice>,
}

/// What its news bears on.
pub struct CaptureContext<'a> {
    pub job: &'a TracedProcess,
    pub clock: &'a Clock,
    pub threads: &'a mut ThreadNames,
    pub assembler: &'a mut Assembler,
    pub schedule: &'a mut Schedule,
    pub samples: &'a mut Samples,
}

/// The part that ends the steps of a job with several optimizers.
const TURNS: &str = "turns";

fn turns_untold(cause: &Diagnostic) -> Notice {
    let text = format!("the job's optimizers take turns, and each turn counts as a step: {cause}");
    Notice::note(NoticeKind::StepsInferred, text).with_advice("Name what ends a step with --step-marker.")
}

fn is_vital(part: &str) -> bool {
    ["count", "marker", "profiler"].contains(&part)
}

impl Python {
    /// A job that has several optimizers, and must run our Python anyway, is asked at once where its steps end.
    pub fn connect(
        job: &TracedProcess,
        options: &CaptureOptions,
        has_several_optimizers: bool,
    ) -> Result<Self> {
        let mut this = Self {
            wanted: options.python.clone(),
            stays_out: options.no_agent,
            ..Self::default()
        };
        if !options.needs_python() {
            return Ok(this);
        }
        let (function, profiler) = (options.marking_function(), options.python.profiler.as_ref());
        this.vendor = profiler.map(|it| Vendor::new(job, it)).transpose()?;
        match Bridge::connect(&job.process, &job.maps) {
            Ok(bridge) => this.bridge = Some(bridge),
            Err(error) if options.python.counts_by_job || function.is_some() || profiler.is_some() => {
                return Err(error);
            }
            Err(error) => this.fail("", Diagnostic::of(&error)),
        }
        if has_several_optimizers && this.bridge.is_some() {
            this.ask_for_steps(job);
        }
        if options.python.counts_by_job {
            this.start("count", json!({ "takes_turns": has_several_optimizers }));
        }
        if let Some(function) = function {
            this.marker = format!("py:{function}").into();
            this.start(
                "marker",
                json!({ "function": function, "range": this.marker, "is_probed": job.has_torch() }),
            );
        }
        if let Some(it) = profiler {
            let PythonOptions { shapes, memory, .. } = options.python;
            let settings = json!({
                "metrics": it.metrics, "l2_cache": it.l2_cache, "op_attr": it.op_attr, "level": options.level.max(1),
                "shapes": shapes, "memory": memory, "function": function, "is_kept": it.destination.is_none(),
            });
            this.start("profiler", settings);
        }
        Ok(this)
    }

    fn start(&mut self, part: &str, settings: serde_json::Value) {
        if let Some(bridge) = &mut self.bridge {
            bridge.start(part, settings);
            self.awaited.insert(part.into());
        }
    }

    pub fn arm(&mut self) {
        let PythonOptions {
            shapes,
            modules,
            memory,
            ..
        } = self.wanted;
        for (part, _) in [("operators", shapes), ("modules", modules), ("memory", memory)]
            .into_iter()
            .filter(|it| it.1)
        {
            self.start(part, json!({}));
        }
    }

    /// The profiler is not among them: it can stop only at a step's end.
    pub fn stop(&mut self) {
        let Some(bridge) = &mut self.bridge else { return };
        self.awaited = self
            .running
            .iter()
            .filter(|part| !is_vital(part) && *part != TURNS)
            .cloned()
            .collect();
        self.awaited.iter().for_each(|part| bridge.stop(part));
    }

    /// For a job whose optimizers take turns.
    pub fn ask_for_steps(&mut self, job: &TracedProcess) {
        if self.stays_out {
            return self
                .notices
                .push(turns_untold(&"--no-agent keeps us out of the job".into()));
        } else if self.bridge.is_none() {
            match Bridge::connect(&job.process, &job.maps) {
                Ok(bridge) => self.bridge = Some(bridge),
                Err(error) => self.notices.push(turns_untold(&Diagnostic::of(&error))),
            }
        }
        self.start(TURNS, json!({ "ranges": StepRule::TOLD_RANGES }));
    }

    pub fn tells_steps(&self) -> bool {
        self.bridge.is_some() && (self.awaited.contains(TURNS) || self.running.contains(TURNS))
    }

    pub fn is_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn follows_operators(&self) -> bool {
        self.wanted.follows_operators()
    }

    /// How far its news has come: that which ends steps, and the rest.
    pub fn watermarks(&self, job: &TracedProcess, clock: &Clock) -> (Time, Time) {
        let until = self
            .bridge
            .as_ref()
            .and_then(|it| it.until)
            .map_or(Time::MAX, |it| clock.of_wall(it));
        (
            if self.marker.is_empty() || job.has_torch() {
                Time::MAX
            } else {
                until
            },
            until,
        )
    }

    fn fail(&mut self, part: &str, error: Diagnostic) {
        let is_needed = if part.is_empty() {
            self.awaited.iter().chain(&self.running).any(|it| is_vital(it))
        } else {
            is_vital(part)
        };
        let what = match part {
            "operators" => "operators or shapes",
            "modules" => "modules",
            "memory" => "figures of memory",
            _ => "data from the job's Python",
        };
        let parts = || {
            self.awaited
                .iter()
                .chain(&self.running)
                .filter(|it| part.is_empty() || *it == part)
        };
        self.notices
            .extend(parts().any(|it| it == TURNS).then(|| turns_untold(&error)));
        if is_needed {
            self.failure.get_or_insert(error);
        } else if !parts().eq([TURNS]) {
            self.notices.push(Notice::warning(
                NoticeKind::NoPythonData,
                error.prefixed(format!("no {what}")),
            ));
        }
        [&mut self.awaited, &mut self.running]
            .into_iter()
            .for_each(|parts| parts.retain(|it| it != part && !part.is_empty()));
    }

    pub fn listen(&mut self, around: &mut CaptureContext) {
        let (Some(bridge), mut news) = (&mut self.bridge, Vec::new()) else {
            return;
        };
        let outcome = bridge.poll(&mut news);
        self.dropped = bridge.dropped;
        news.into_iter().for_each(|it| self.hear(it, around));
        while let Some(is_same) = self
            .counts
            .front()
            .and_then(|it| around.assembler.count_by_job(it.0, it.1))
        {
            let (time, _) = self.counts.pop_front().unwrap_or_default();
            around.schedule.has_counted_from(time);
            let is_in_time = around
                .assembler
                .position()
                .window_end
                .is_none_or(|end| time <= end);
            if !is_same
                && is_in_time
                && self
                    .notices
                    .iter()
                    .all(|it| it.kind != NoticeKind::StepsMisnumbered)
            {
                let text = "the job skipped or repeated a step's number near the window, so ours may be off from its own";
                self.notices
                    .push(Notice::warning(NoticeKind::StepsMisnumbered, text));
            }
        }
        if let Some((vendor, bridge)) = self.vendor.as_mut().zip(self.bridge.as_mut()) {
            vendor.steer(bridge, around);
        }
        if let Err(error) = outcome {
            self.bridge = None;
            if !self.is_job_exiting {
                self.fail("", Diagnostic::of(&error));
            }
            self.awaited.clear();
        }
        around.assembler.expect_told_steps(self.tells_steps());
    }

    fn hear(&mut self, news: PythonEvent, around: &mut CaptureContext) {
        let clock = *around.clock;
        let mut track = |tid| {
            around
                .threads
                .announce(&around.job.process, tid)
                .into_iter()
                .for_each(|name| around.assembler.push(name));
            around.assembler.track(tid)
        };
        let mut span = |name, tid, start, end| {
            Slice::new(
                Category::Framework,
                name,
                track(tid),
                clock.of_wall(start),
                clock.of_wall(end),
            )
        };
        let instant = |name, time, bytes: u64| {
            let mut slice = Slice::new(
                Category::Derived,
                name,
                Track::Other(memory::TRACK),
                clock.of_wall(time),
                0,
            );
            slice.set(key::BYTES, bytes);
            slice
        };
        match news {
            PythonEvent::Started { part } => _ = (self.awaited.remove(&part), self.running.insert(part)),
            PythonEvent::Stopped { part } => _ = (self.awaited.remove(&part), self.running.remove(&part)),
            PythonEvent::Failed { part, text } => self.fail(&part, text.into()),
            PythonEvent::Count {
                time,
                finished,
                whose,
            } => {
                let first = around.schedule.extent.first_step;
                if around.schedule.origin.is_none() && self.counts.is_empty() && finished >= first {
                    let text =
                        format!("step {first} has passed: the job is at step {finished}, by {whose} count");
                    self.fail(
                        "count",
                        Diagnostic::new(text)
                            .with_advice("Choose a later one, or count from now with --start-step."),
                    );
                } else if self.failure.is_none() {
                    self.counts.push_back((clock.of_wall(time), finished));
                }
            }
            PythonEvent::Edge { time, tid, is_start } => {
                track(tid);
                let (role, exit) = if is_start {
                    (Role::RangeOpen, ExitSeen::Usually)
                } else {
                    (Role::RangeClose, ExitSeen::Never)
                };
                around.assembler.push(Event::Entry(Entry::unprobed(
                    role,
                    self.marker.clone(),
                    tid,
                    clock.of_wall(time),
                    exit,
                )));
            }
            PythonEvent::Module { .. } | PythonEvent::Operator { .. } if self.slices.len() >= MAX_HELD => {
                self.dropped += 1
            }
            PythonEvent::Module {
                call: (start, end, tid, name, class),
            } => {
                let slice = self
                    .slices
                    .push_mut(span(format!("{class}: {name}").into(), tid, start, end));
                slice.set(key::MODULE, name);
            }
            PythonEvent::Operator {
                start,
                end,
                tid,
                name,
                inputs,
            } => {
                let flops = inputs::flops(&name, &inputs).filter(|_| self.wanted.flops);
                let slice = self.slices.push_mut(span(name, tid, start, end));
                for (key, text) in inputs::describe(&inputs)
                    .into_iter()
                    .flat_map(|it| [key::INPUT_SHAPES, key::INPUT_TYPES].into_iter().zip(it))
                {
                    slice.set(key, Name::from(text));
                }
                flops
                    .into_iter()
                    .for_each(|flops| slice.set(key::FLOPS, flops as i64));
            }
            PythonEvent::MemoryBefore { time, bytes } => {
                self.landmarks.push(instant(memory::BEFORE, time, bytes))
            }
            PythonEvent::Blocks { time, largest } => {
                self.landmarks.retain(|it| it.name != memory::BLOCK);
                for (bytes, is_earlier) in largest.into_iter().take(64) {
                    self.landmarks
                        .push_mut(instant(memory::BLOCK, time, bytes))
                        .set(key::EARLIER, is_earlier);
                }
            }
            PythonEvent::Memory { time, figures } => {
                for (counter, bytes) in [
                    counter::ALLOCATED,
                    counter::RESERVED,
                    counter::SPLIT,
                    counter::MAX_EVER,
                ]
                .into_iter()
                .zip(figures)
                {
                    around.samples.add(Sample::Reading(CounterValue {
                        counter,
                        time: clock.of_wall(time),
                        value: bytes as f64 / memory::MEBIBYTE,
                    }));
                }
            }
            news @ (PythonEvent::Profiling { .. } | PythonEvent::Profiled { .. }) => {
                self.notices.extend(
                    self.vendor
                        .as_mut()
                        .into_iter()
                        .flat_map(|it| it.hear(&news, around)),
                );
            }
            PythonEvent::Exiting => self.is_job_exiting = true,
            PythonEvent::Heard { .. }
            | PythonEvent::Step(_)
            | PythonEvent::Structure(_)
            | PythonEvent::Piece { .. } => {}
        }
    }

    pub fn forget_before(&mut self, time: Time) {
        if self.slices.first().is_some_and(|it| it.end < time) {
            self.slices.retain(|it| it.end >= time);
        }
    }

    pub fn give_to(&mut self, unit: &mut StepData) {
        let first = unit.slices.len();
        let due = self.slices.extract_if(.., |it| it.start < unit.end);
        let own: Vec<Slice> = due.filter(|it| it.start >= unit.start).collect();
        if !own.is_empty() {
            unit.slices.extend(own);
            origins::link(unit, first);
        }
        for mut slice in self
            .landmarks
            .extract_if(.., |it| it.start < unit.end)
            .collect::<Vec<_>>()
        {
            (slice.start, slice.end) = (slice.start.max(unit.start), slice.end.max(unit.start));
            unit.slices.push(slice);
        }
    }

    /// Whether the vendor's profiler has yet to hand over what it recorded.
    pub fn is_profiling(&self) -> bool {
        self.bridge.is_some()
            && self.failure.is_none()
            && self.vendor.as_ref().is_some_and(Vendor::is_running)
    }
}
