//! Acts on the events that come from the job's Python.

use tracer_analysis::model::event::{Entry, Event, ExitSeen, ProbeRole};
use tracer_analysis::model::serving::Batch;
use tracer_analysis::model::{
    Category, CounterValue, Diagnostic, Name, Sample, Slice, StepData, Time, counter, memory,
};

use super::engine_steps::ReportedStep;
use super::job_counts::JobCount;
use super::parts::BridgePart;
use super::source::PythonSource;
use crate::capture::context::CaptureContext;
use crate::sources::bridge::PythonEvent;

impl PythonSource {
    /// Acts on the events that have come since the last call.
    pub fn poll(&mut self, context: &mut CaptureContext) {
        self.poll_bridge(context);
        context.notices.append(&mut self.notices);
        let now = context.clock.now();
        if let Some(engine) = &mut self.engine {
            engine.check_wait(now);
        }
        let engine = self.engine_status(now);
        let is_waiting = engine.is_some_and(|engine| engine.is_waiting);
        context
            .assembler
            .change(move |assembler| assembler.set_engine_waiting(is_waiting));
        if engine.is_none() {
            context.job.rank.serving_engine = None;
        }
    }

    fn poll_bridge(&mut self, context: &mut CaptureContext) {
        let Some(bridge) = &mut self.bridge else { return };
        let mut events = Vec::new();
        let polled = bridge.poll(&mut events);
        self.dropped_events = bridge.dropped;
        for event in events {
            self.on_event(event, context);
        }
        self.job_counts.apply(context, &mut self.notices);
        if let (Some(profiler), Some(bridge)) = (&mut self.vendor_profiler, &mut self.bridge) {
            profiler.follow_window(bridge, context);
        }
        if let Err(error) = polled {
            self.bridge = None;
            if !self.is_job_exiting {
                self.on_bridge_failed(Diagnostic::of(&error));
            }
            self.parts.awaited.clear();
        }
        self.tell_whether_it_reports_steps(context);
    }

    fn on_event(&mut self, event: PythonEvent, context: &mut CaptureContext) {
        let clock = context.clock;
        match event {
            PythonEvent::Started { part } => {
                if let Some(part) = BridgePart::from_name(&part) {
                    self.parts.on_started(part);
                }
            }
            PythonEvent::Stopped { part } => {
                if let Some(part) = BridgePart::from_name(&part) {
                    self.parts.on_stopped(part);
                }
            }
            PythonEvent::Failed { part, text } => match BridgePart::from_name(&part) {
                Some(part) => self.on_part_failed(part, text),
                None => self.on_bridge_failed(text),
            },
            PythonEvent::Count {
                time,
                finished,
                whose,
            } => {
                let time = clock.of_wall(time);
                self.on_job_count(JobCount { time, finished }, &whose, context);
            }
            PythonEvent::MarkerEdge { time, tid, is_start } => {
                self.on_marker_edge(clock.of_wall(time), tid, is_start, context)
            }
            PythonEvent::EngineStep {
                batch: (kind, requests, tokens),
                phase_ends,
            } => {
                if let Some(engine) = &mut self.engine {
                    engine.on_step(ReportedStep {
                        batch: Batch {
                            kind,
                            requests,
                            tokens,
                        },
                        phase_ends: phase_ends.map(|end| clock.of_wall(end)),
                    });
                }
            }
            PythonEvent::EngineWaiting { time } => {
                if let Some(engine) = &mut self.engine {
                    engine.on_waiting(clock.of_wall(time));
                }
            }
            PythonEvent::EngineWoke { time, has_waited } => {
                if let Some(engine) = &mut self.engine {
                    engine.on_work(clock.of_wall(time), has_waited);
                }
            }
            PythonEvent::Module { .. } | PythonEvent::Operator { .. } if self.slices.is_full() => {
                self.dropped_events += 1
            }
            PythonEvent::Module {
                call: (start, end, tid, name, class),
            } => {
                let call = call_slice(format!("{class}: {name}").into(), tid, start, end, context);
                self.slices.add_module(call, name);
            }
            PythonEvent::Operator {
                start,
                end,
                tid,
                name,
                inputs,
            } => {
                let call = call_slice(name, tid, start, end, context);
                self.slices.add_operator(call, &inputs, self.options.flops);
            }
            PythonEvent::MemoryBefore { time, bytes } => {
                self.slices.add_memory_before(clock.of_wall(time), bytes)
            }
            PythonEvent::Blocks { time, largest } => {
                self.slices.set_largest_blocks(clock.of_wall(time), largest)
            }
            PythonEvent::KeptBlocks { time, steps, changes } => {
                self.slices.add_comparison(clock.of_wall(time), steps, changes)
            }
            PythonEvent::NoKeptBlocks { text } => {
                let cause =
                    Diagnostic::new(text).with_advice("A later release of torch_npu can record them.");
                self.warn_of_missing("lines that keep memory", cause);
            }
            PythonEvent::Memory { time, bytes } => add_memory_readings(clock.of_wall(time), bytes, context),
            PythonEvent::Profiling { time, has_op_attr } => {
                if let Some(profiler) = &mut self.vendor_profiler {
                    self.notices.extend(profiler.on_started(
                        clock.of_wall(time),
                        has_op_attr,
                        &mut context.schedule,
                    ));
                }
            }
            PythonEvent::Profiled { directory } => {
                if let Some(profiler) = &mut self.vendor_profiler {
                    self.notices
                        .extend(profiler.on_finished(&context.job, &directory));
                }
            }
            PythonEvent::Exiting => self.is_job_exiting = true,
            // These are for `npu-trace tensors`.
            PythonEvent::CommandReceived { .. }
            | PythonEvent::Step(_)
            | PythonEvent::Structure(_)
            | PythonEvent::CollectiveSite(_)
            | PythonEvent::FilePiece { .. } => {}
        }
    }

    fn on_marker_edge(&self, time: Time, tid: u32, is_start: bool, context: &mut CaptureContext) {
        let name = self.marker_range.clone();
        let entry = if is_start {
            Entry::unprobed(ProbeRole::RangeOpen, name, tid, time, ExitSeen::Usually)
        } else {
            Entry::unprobed(ProbeRole::RangeClose, name, tid, time, ExitSeen::Never)
        };
        context.announce_thread(tid);
        context.assembler.push(Event::Entry(entry));
    }

    fn on_job_count(&mut self, count: JobCount, whose: &str, context: &CaptureContext) {
        if let Err(cause) = self.job_counts.check_not_passed(count, whose, &context.schedule) {
            self.on_part_failed(BridgePart::Count, cause);
        } else if self.failure.is_none() {
            self.job_counts.push(count);
        }
    }

    pub fn forget_before(&mut self, time: Time) {
        self.slices.forget_before(time);
        if let Some(engine) = &mut self.engine {
            engine.forget_before(time);
        }
    }

    /// Adds to a sealed step its batch, its operators, its modules and what is known about memory.
    pub fn add_to(&mut self, step: &mut StepData) {
        self.slices.move_into(step);
        if let Some(engine) = &mut self.engine {
            engine.add_to(step);
        }
    }
}

/// The slice of a call in the job's Python, from its times on the wall clock.
fn call_slice(name: Name, tid: u32, start: u64, end: u64, context: &mut CaptureContext) -> Slice {
    let track = context.track(tid);
    let clock = &context.clock;
    Slice::new(
        Category::Framework,
        name,
        track,
        clock.of_wall(start),
        clock.of_wall(end),
    )
}

fn add_memory_readings(time: Time, bytes: [u64; 4], context: &mut CaptureContext) {
    let counters = [
        counter::ALLOCATED,
        counter::RESERVED,
        counter::SPLIT,
        counter::JOB_PEAK,
    ];
    for (counter, bytes) in counters.into_iter().zip(bytes) {
        let value = bytes as f64 / memory::MEBIBYTE;
        context
            .samples
            .add(Sample::Reading(CounterValue { counter, time, value }));
    }
}
