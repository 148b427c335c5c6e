//! Arms, polls and stops all the sources of one capture, in the order that they depend on.
//!
//! The assembler must know a call before it gets MSPTI's record of a launch in that call. So each poll
//! fetches MSPTI's records first and pushes them last. Without that order, a launch would lose its operator
//! and perhaps its step.

use std::collections::VecDeque;

use log::info;
use tracer_analysis::model::event::{Entry, Event, ProbeRole};
use tracer_analysis::model::{Diagnostic, MILLISECOND, Notice, NoticeKind, Overhead, SECOND, StepData, Time};

use super::assemble::{Assembler, Watermarks};
use super::context::CaptureContext;
use super::device::DeviceSource;
use super::host_probes::HostProbes;
use super::options::StartMode;
use super::python::PythonSource;
use super::training_loop::TrainingLoopWatcher;
use crate::sources::agent::RawRecord;
use crate::sources::rl::PhaseSampler;
use crate::sources::sampler::Sampler;

/// A probe's event gets its time stamp up to this long before it can be read.
const PROBE_LATENCY: Time = 2 * MILLISECOND;
/// A window is known to have opened only some time after it has. So samples from before it are kept for this
/// long, or for [`SAMPLE_LIFETIME_STEPS`] if that is longer.
const SAMPLE_LIFETIME: Time = 600 * SECOND;
const SAMPLE_LIFETIME_STEPS: Time = 4;

/// The sources of one capture. When it is dropped, they leave the job in the order of these fields.
pub struct SourceSet {
    pub probes: HostProbes,
    pub device: DeviceSource,
    pub python: PythonSource,
    pub training_loop: TrainingLoopWatcher,
    pub sampler: Sampler,
    pub overhead: Overhead,
    pub has_window_opened: bool,
}

/// Passes the events of one poll to the assembler, and notes what other sources need to know about them.
struct EventRouter<'a> {
    context: &'a mut CaptureContext,
    training_loop: &'a mut TrainingLoopWatcher,
    /// The ends of RL steps that are not yet pushed, oldest first.
    rl_step_ends: VecDeque<Entry>,
    /// The thread of the last record that had one.
    last_record_thread: Option<u32>,
    task_count: u64,
    /// The job has started a profiler of its own.
    saw_other_profiler: bool,
}

impl EventRouter<'_> {
    fn push(&mut self, event: Event) {
        if let Some(tid) = event.thread() {
            self.context.announce_thread(tid);
        }
        match &event {
            Event::Entry(entry) => {
                self.push_skipped_steps_until(entry.time);
                self.push_rl_step_ends_until(entry.time);
                self.training_loop.on_entry(entry);
                self.saw_other_profiler |=
                    entry.role == ProbeRole::Profiler && !self.context.threads.is_agent_thread(entry.tid);
            }
            Event::Task(_) => self.task_count += 1,
            _ => {}
        }
        self.context.assembler.push(event);
    }

    /// Does for one of the agent's records what cannot wait until it is decoded.
    fn on_record(&mut self, record: &RawRecord) {
        if let Some(tid) = record.thread() {
            if self.last_record_thread.replace(tid) != Some(tid) {
                self.context.announce_thread(tid);
            }
        } else if let Some(entry) = record.framework_entry(&self.context.clock) {
            self.push(Event::Entry(entry));
        }
    }

    fn push_rl_step_ends_until(&mut self, time: Time) {
        while let Some(end) = self.rl_step_ends.pop_front_if(|end| end.time <= time) {
            self.context.announce_thread(end.tid);
            self.context.assembler.push(Event::Entry(end));
        }
    }

    /// Skipped steps are found by reading the job's memory, and must be sorted in among the probes' events.
    fn push_skipped_steps_until(&mut self, time: Time) {
        while let Some(skipped_step) = self.training_loop.take_skipped_step_until(time) {
            self.context.assembler.push(skipped_step);
        }
    }
}

impl SourceSet {
    /// Moves what the sources have into the assembler, and returns how far they have got.
    pub fn poll(&mut self, context: &mut CaptureContext) -> Watermarks {
        for sample in self.sampler.take() {
            context.samples.add(sample);
        }
        context.notices.extend(self.sampler.take_failures());
        context.clock.check();
        self.python.poll(context);
        let python_watermarks = self.python.watermarks(context);
        self.device.check_agent(context);

        let clock = context.clock;
        let device_loss = self.device.fetch(&clock);
        let now = clock.now();
        context.notices.extend(self.training_loop.poll(now));
        // Without probes, the agent reports torch's ranges.
        let agent_reports_ranges = !self.probes.are_available() && context.job.has_torch();
        let calls_reported_until = if agent_reports_ranges {
            self.device.agent_watermark()
        } else {
            now
        };
        let (rl_step_ends, phases_until) =
            (context.phases.as_ref()).map_or((VecDeque::new(), Time::MAX), PhaseSampler::take_step_ends);
        let calls_until = phases_until.min(calls_reported_until - PROBE_LATENCY);

        let mut router = EventRouter {
            context,
            training_loop: &mut self.training_loop,
            rl_step_ends,
            last_record_thread: None,
            task_count: 0,
            saw_other_profiler: false,
        };
        self.probes.poll(&clock, &mut |event| {
            self.overhead.events += 1;
            router.push(event);
        });
        if let Some(loss) = device_loss {
            router.push(loss);
        }
        let records = self.device.skim(&clock, |record| router.on_record(record));
        self.overhead.events += records.count;
        router.context.assembler.push_records(records, &clock);
        router.push_skipped_steps_until(calls_until);
        router.push_rl_step_ends_until(Time::MAX);
        let EventRouter {
            task_count,
            saw_other_profiler,
            ..
        } = router;

        self.device.count_tasks(task_count, now);
        self.device
            .yield_to_other_profiler(context, saw_other_profiler, now);
        let probes = calls_until.min(python_watermarks.steps);
        let mspti = self
            .device
            .mspti_watermark()
            .min(probes)
            .min(python_watermarks.all);
        Watermarks { probes, mspti }
    }

    /// Starts and removes sources as the schedule and the budget demand. It is called after each poll.
    pub fn adjust(&mut self, context: &mut CaptureContext) {
        if context.assembler.needs_steps_from_python() && !self.python.reports_steps() {
            self.python.ask_for_steps(&context.job);
            self.python.tell_whether_it_reports_steps(context);
        }
        let now = context.clock.now();
        if context.schedule.should_arm(now, &context.assembler.position()) {
            self.begin_arming(context, now);
        }
        // A new job is held until it is armed, perhaps while it holds the GIL. Its Python may not be able to
        // answer.
        let awaits_python = self.python.is_awaited() && !context.schedule.start.is_of_new_job();
        if context.schedule.is_arming() && !self.device.is_starting() && !awaits_python {
            self.finish_arming(context);
        }
        self.probes.review_calibration(context, now);
        self.probes
            .follow_new_libraries(context, self.device.is_running());

        let position = context.assembler.position();
        if position.window_start.is_none() {
            let lifetime = SAMPLE_LIFETIME.max(SAMPLE_LIFETIME_STEPS * position.step_time.unwrap_or(0));
            context.samples.forget_before(now - lifetime);
            self.python.forget_before(now - lifetime);
        } else if !self.has_window_opened {
            self.has_window_opened = true;
            self.probes.on_window_opened(now);
        }
        if position.window_end.is_none() {
            self.probes
                .enforce_budget(context, self.python.follows_operators(), now);
        }
        if let Some(origin) = context.schedule.take_new_origin() {
            let count_from = match context.schedule.start {
                StartMode::AtJobStart => Assembler::count_from_job_start,
                _ => Assembler::count_from,
            };
            context
                .assembler
                .change(move |assembler| count_from(assembler, origin));
        }
    }

    /// Whether no source needs MSPTI's records soon, or would pile up data of its own until steps are sealed.
    pub fn allow_deferring(&self, context: &CaptureContext) -> bool {
        !self.probes.calibration.is_running() && !self.python.is_connected() && context.phases.is_none()
    }

    /// Starts the sources that take time to start. The probes follow later, as they depend on whether MSPTI
    /// runs.
    fn begin_arming(&mut self, context: &mut CaptureContext, now: Time) {
        info!("arming");
        // The runtime announces tasks only while MSPTI runs. If the probe missed one, the pairing by order
        // would shift.
        if self.device.is_old_generation() {
            self.probes.attach_task_probe(context);
        }
        self.device.start(context, now);
        self.python.arm();
        if let Err(error) = self.sampler.start(context.clock) {
            let diagnostic = Diagnostic::of(&error).prefixed("nothing is sampled");
            context
                .notices
                .push(Notice::warning(NoticeKind::NoSamples, diagnostic));
        }
    }

    fn finish_arming(&mut self, context: &mut CaptureContext) {
        self.probes.arm(context, self.device.is_running());
        let now = context.clock.now();
        info!("armed");
        context.schedule.on_armed(now);
        context.assembler.change(move |assembler| assembler.on_armed(now));
    }

    /// Asks every source but the sampler to stop. MSPTI and Python still hand over records after that.
    pub fn begin_stopping(&mut self, context: &CaptureContext) {
        self.device.stop(context.clock.now());
        self.python.stop();
        self.probes.stop(&context.clock, &mut self.overhead);
    }

    /// Adds to a sealed step what does not go through the assembler: Python's slices, the loop's phases and
    /// the samples.
    pub fn add_to(&mut self, step: &mut StepData, context: &mut CaptureContext) {
        let is_last = context.assembler.position().window_end == Some(step.end);
        self.python.add_to(step);
        self.training_loop.add_phases_to(step);
        if let Some(phases) = &context.phases {
            phases.add_phases_to(step);
        }
        context.samples.give_to(step, is_last);
    }
}
