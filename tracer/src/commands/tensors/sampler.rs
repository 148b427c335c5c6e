//! Makes all ranks sample the same steps.
//!
//! Until the ranks' steps are aligned, each rank samples every step from the first that may be wanted, and its reports
//! are held. So the window can be chosen afterwards, however short the steps are.

use anyhow::Result;
use tracer_analysis::align::{aligned_by_time_notice, not_aligned_notice};
use tracer_analysis::model::metrics::{MonitorMessage, RankLabel};
use tracer_analysis::model::{MILLISECOND, Time};

use super::alignment::{self, MIN_ENDS, RankEnds, RankOffsets};
use super::rank::{NEVER, SampledRank, StepPlan};
use super::samples::TensorSamples;
use super::settings::TensorSettings;
use super::window::{Numbering, TensorWindow, WindowStart};
use crate::capture::group::stalled_rank_timeout;
use crate::sources::bridge::PythonEvent;
use crate::worker::tensors::{TensorCommand, TensorEvent};

/// An attempt to align takes time in proportion to the ranks, so the pause between two attempts does too.
const ALIGNMENT_PAUSE_PER_RANK: Time = MILLISECOND / 2;

/// Commands a job's ranks, and records their reports. It sees only events, so the ranks may be on any host.
pub struct TensorSampler {
    pub settings: TensorSettings,
    pub start: WindowStart,
    /// It is `None` until the ranks' steps are aligned.
    pub window: Option<TensorWindow>,
    pub samples: TensorSamples,
    /// They have the same indices as the ranks of `samples`.
    pub(super) ranks: Vec<SampledRank>,
    is_paused: bool,
    /// The settings have changed. The window starts again once every rank has confirmed that.
    is_restarting: bool,
    clock_error: Time,
    first_report_at: Option<Time>,
    next_alignment_at: Time,
}

impl TensorSampler {
    /// The times of two ranks may differ by `clock_error`.
    pub(super) fn new(settings: TensorSettings, start: WindowStart, clock_error: Time) -> Self {
        Self {
            settings,
            start,
            window: None,
            samples: TensorSamples::default(),
            ranks: Vec::new(),
            is_paused: false,
            is_restarting: false,
            clock_error,
            first_report_at: None,
            next_alignment_at: Time::MIN,
        }
    }

    /// Starts sampling on a rank. Its events must come with its index, in the order of these calls.
    pub(super) fn add_rank(&mut self, label: RankLabel, send: Box<dyn Fn(TensorCommand)>) {
        let first_step = match self.start {
            WindowStart::AfterSteps(steps) => steps,
            WindowStart::AtJobStep(_) => 1,
        };
        let plan = StepPlan::every_step_from(first_step);
        self.ranks
            .push(SampledRank::start(send, &self.settings.measurements, plan));
        self.samples.add_rank(label);
    }

    /// Whether every rank that is still sampled has ended this step, by the numbers that users see.
    pub fn has_passed(&self, step: u64) -> bool {
        self.ranks
            .iter()
            .all(|rank| rank.has_ended || rank.last_ended_as_shown >= Some(step))
    }

    pub(super) fn is_over(&self) -> bool {
        self.ranks.iter().all(|rank| rank.has_ended)
    }

    /// Whether every rank has reported every step of a window that has an end.
    pub(super) fn is_complete(&self) -> bool {
        let last_step = self.window_plan().map(|plan| plan.last);
        last_step.is_some() && self.ranks.iter().all(|rank| rank.last_ended >= last_step)
    }

    pub(super) fn stop(&mut self) {
        for rank in &mut self.ranks {
            rank.stop();
        }
    }

    /// Replaces the settings. The count of sampled steps starts again.
    pub(super) fn change_settings(&mut self, settings: TensorSettings, is_paused: bool) {
        self.settings = settings;
        self.is_paused = is_paused;
        self.is_restarting = self.window.is_some();
        self.update_ranks();
    }

    /// Takes in one event. Events of a rank that has ended are ignored.
    pub(super) fn on_event(&mut self, index: usize, event: TensorEvent, now: Time) {
        let rank = &mut self.ranks[index];
        if rank.has_ended {
            return;
        }
        match event {
            TensorEvent::Ended { failure } => rank.end(failure),
            TensorEvent::Python(PythonEvent::Step(report)) => {
                self.first_report_at.get_or_insert(now);
                if report.table.as_ref().is_some_and(|table| table.has_no_gradients) {
                    self.samples
                        .notices
                        .extend(self.settings.measurements.drop_training());
                }
                rank.pending_reports.push(report);
            }
            TensorEvent::Python(PythonEvent::CommandReceived { step }) => rank.on_update_confirmed(step),
            TensorEvent::Python(PythonEvent::Structure(module)) => self.samples.add_module(index, module),
            TensorEvent::Python(PythonEvent::CollectiveSite(site)) => {
                self.samples.ranks[index].collective_sites.push(site)
            }
            TensorEvent::Python(_) => {}
        }
    }

    /// Sends the commands that are due, and returns the rows of the steps whose numbers are now known.
    pub(super) fn tick(&mut self, now: Time) -> Result<Vec<MonitorMessage>> {
        if self.window.is_none() && now >= self.next_alignment_at {
            self.next_alignment_at = now + ALIGNMENT_PAUSE_PER_RANK * self.ranks.len() as Time;
            self.choose_window(self.are_stragglers_overdue(now))?;
        }
        self.finish_restart();
        Ok(self.record_pending_reports())
    }

    /// Returns the rows of the steps that are still held, because no more events will be taken in.
    pub(super) fn finish(&mut self) -> Result<Vec<MonitorMessage>> {
        if self.window.is_none() {
            self.choose_window(true)?;
        }
        Ok(self.record_pending_reports())
    }

    fn are_stragglers_overdue(&self, now: Time) -> bool {
        let step_times = self.ranks.iter().filter_map(|rank| rank.ends().longest_step());
        match (self.first_report_at, step_times.max()) {
            (Some(since), Some(step_time)) => now - since > stalled_rank_timeout(step_time),
            _ => false,
        }
    }

    /// Opens the window if the ranks can be aligned. With `cannot_wait`, ranks with too few ends are left behind.
    fn choose_window(&mut self, cannot_wait: bool) -> Result<()> {
        let all_ends: Vec<RankEnds> = self.ranks.iter().map(SampledRank::ends).collect();
        let most_ends = all_ends.iter().map(|rank| rank.ends.len()).max().unwrap_or(0);
        let needed_ends = most_ends.clamp(1, MIN_ENDS);

        let mut included = Vec::new();
        let mut included_ends = Vec::new();
        let mut left_behind = Vec::new();
        for (index, rank) in all_ends.into_iter().enumerate() {
            let may_catch_up = !rank.is_final && !cannot_wait;
            if rank.ends.len() >= needed_ends || may_catch_up {
                included.push(index);
                included_ends.push(rank);
            } else {
                left_behind.push(index);
            }
        }
        let Some(alignment) = alignment::align(&included_ends, self.clock_error, cannot_wait) else {
            return Ok(());
        };

        let largest_offset = alignment.offsets.iter().flatten().max();
        let attach_step = largest_offset.map_or(0, |offset| (*offset).max(0) as u64);
        let first_step = self.start.first_step(attach_step, &alignment.numbering)?;
        for index in left_behind {
            self.leave_behind(index);
        }
        self.set_offsets(&included, &alignment);
        self.window = Some(TensorWindow {
            first_step: first_step.max(self.settings.not_before),
            numbering: alignment.numbering,
        });
        self.update_ranks();
        Ok(())
    }

    fn leave_behind(&mut self, index: usize) {
        let rank = &mut self.ranks[index];
        // Its steps have no numbers in the window.
        rank.pending_reports.clear();
        if !rank.has_ended {
            rank.stop();
            rank.end(Some("it ended no step while the others did".into()));
        }
    }

    /// A rank that could not be aligned is sampled all the same, by its own numbers, and a warning says so.
    fn set_offsets(&mut self, indices: &[usize], alignment: &RankOffsets) {
        let mut unaligned_ranks = Vec::new();
        for (index, offset) in indices.iter().zip(&alignment.offsets) {
            match offset {
                Some(offset) => self.ranks[*index].offset = *offset,
                None => unaligned_ranks.push(self.samples.ranks[*index].label.rank),
            }
        }
        if !unaligned_ranks.is_empty() {
            self.samples
                .notices
                .push(not_aligned_notice().for_ranks(unaligned_ranks));
        }
        if alignment.is_by_time {
            self.samples.notices.push(aligned_by_time_notice());
        }
    }

    fn window_plan(&self) -> Option<StepPlan> {
        let first = self.window.as_ref()?.first_step;
        let interval = self.settings.interval;
        let length = match self.settings.step_count {
            Some(count) => count.saturating_sub(1).saturating_mul(interval),
            None => NEVER,
        };
        let last = first.saturating_add(length).min(NEVER);
        Some(StepPlan {
            first,
            interval,
            last,
        })
    }

    fn update_ranks(&mut self) {
        let plan = if self.is_paused {
            Some(StepPlan::every_step_from(NEVER))
        } else if self.is_restarting {
            Some(StepPlan::every_step_from(self.settings.not_before))
        } else {
            self.window_plan()
        };
        for rank in &mut self.ranks {
            rank.update(&self.settings.measurements, plan);
        }
    }

    /// Starts the window again at the first step that every rank runs with the new settings.
    fn finish_restart(&mut self) {
        let running = || self.ranks.iter().filter(|rank| !rank.has_ended);
        if let Some(window) = &mut self.window
            && self.is_restarting
            && running().all(SampledRank::has_confirmed_updates)
        {
            let last_old_step = running().filter_map(SampledRank::last_step_before_update).max();
            let first_new_step = last_old_step.unwrap_or(0).min(NEVER) + 1;
            window.first_step = first_new_step.max(self.settings.not_before);
            self.is_restarting = false;
            self.update_ranks();
        }
    }

    /// Also stops each rank that has ended the window's last step.
    fn record_pending_reports(&mut self) -> Vec<MonitorMessage> {
        let mut messages = Vec::new();
        let (Some(window), Some(plan)) = (&self.window, self.window_plan()) else {
            return messages;
        };
        let is_recording = !self.is_paused && !self.is_restarting;
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            for report in std::mem::take(&mut rank.pending_reports) {
                let Some(step) = report.step.checked_add_signed(rank.offset) else {
                    continue;
                };
                // The job's own count jumps when the job goes back to a checkpoint. The window's numbers do not.
                let shown_step = match (&window.numbering, &report.count) {
                    (Numbering::Job { .. }, Some(count)) => count.finished_steps.saturating_sub(1),
                    _ => step,
                };
                if report.has_ended {
                    rank.last_ended = rank.last_ended.max(Some(step));
                    rank.last_ended_as_shown = rank.last_ended_as_shown.max(Some(shown_step));
                }
                if is_recording && plan.contains(step) {
                    messages.extend(self.samples.add_report(index, shown_step, report, &self.settings));
                }
            }
            if is_recording && rank.last_ended >= Some(plan.last) {
                rank.stop();
            }
        }
        messages
    }
}
