//! Keeps our count of steps equal to the job's own count, for `--at-step`.
//!
//! The job's first count sets ours. Later counts correct ours as long as the window has not been reached. If
//! the two differ after that, the user gets one notice.

use std::collections::VecDeque;

use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, Time};

use crate::capture::context::CaptureContext;
use crate::capture::schedule::Schedule;

/// With the first step that ends after `time`, the job has finished `finished` steps.
#[derive(Clone, Copy)]
pub struct JobCount {
    pub time: Time,
    pub finished: u64,
}

/// The job's own counts that have not yet been compared with ours.
#[derive(Default)]
pub struct JobCounts {
    pending: VecDeque<JobCount>,
    has_reported_mismatch: bool,
}

impl JobCounts {
    /// Fails if `count` is the job's first, and shows that the job has passed the window's first step.
    ///
    /// `whose` names what keeps the count, such as "DeepSpeed's".
    pub fn check_not_passed(
        &self,
        count: JobCount,
        whose: &str,
        schedule: &Schedule,
    ) -> Result<(), Diagnostic> {
        let first_step = schedule.window.first_step;
        let finished = count.finished;
        let is_first_count = schedule.origin.is_none() && self.pending.is_empty();
        if is_first_count && finished >= first_step {
            let text =
                format!("step {first_step} has passed: the job is at step {finished}, by {whose} count");
            let advice = "Choose a later one, or count from now with --start-step.";
            return Err(Diagnostic::new(text).with_advice(advice));
        }
        Ok(())
    }

    pub fn push(&mut self, count: JobCount) {
        self.pending.push_back(count);
    }

    /// Gives the assembler each count whose step it has seen end.
    pub fn apply(&mut self, context: &mut CaptureContext, notices: &mut Vec<Notice>) {
        while let Some(&JobCount { time, finished }) = self.pending.front() {
            let agreement = context
                .assembler
                .change(move |assembler| assembler.count_by_job(time, finished));
            let Some(counts_agree) = agreement else {
                return;
            };
            self.pending.pop_front();
            context.schedule.on_job_count(time);
            let window_end = context.assembler.position().window_end;
            let affects_window = window_end.is_none_or(|end| time <= end);
            if !counts_agree && affects_window && !self.has_reported_mismatch {
                self.has_reported_mismatch = true;
                let text = "the job skipped or repeated a step's number near the window, \
                    so ours may be off from its own";
                notices.push(Notice::warning(NoticeKind::StepsMisnumbered, text));
            }
        }
    }
}
