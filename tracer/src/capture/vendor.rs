//! torch_npu's own profiler, run in the job for the window. It starts and stops only at the ends of steps, and hears of
//! the window a moment late, so it may hold a few steps more.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tracer_analysis::formats::folder::Folders;
use tracer_analysis::formats::output::{handle, open_in_place};
use tracer_analysis::model::{Diagnostic, MICROSECOND, MILLISECOND, Notice, NoticeKind, Time};

use super::assemble::WindowLength;
use super::python::CaptureContext;
use super::{Profiler, TracedProcess};
use crate::sources::bridge::{Bridge, PythonEvent};
use crate::sources::vendor_profiler_is_running;

/// For an order to reach the job.
const LEAD: Time = 100 * MILLISECOND;
const DEEPEST: u32 = 16;

pub struct Vendor {
    wanted: Profiler,
    state: State,
    started_at: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Beginning,
    Running,
    Ending,
    /// Its folder could not be moved, so the job must not remove it.
    Stranded,
    Over,
}

impl Vendor {
    pub fn new(job: &TracedProcess, wanted: &Profiler) -> Result<Self> {
        ensure!(
            !vendor_profiler_is_running(&job.process),
            Diagnostic::new("the job's own profiler is recording")
                .with_advice("Attach again when it has finished.")
        );
        Ok(Self {
            wanted: wanted.clone(),
            state: State::Waiting,
            started_at: None,
        })
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running | State::Ending | State::Stranded)
    }

    pub fn steer(&mut self, bridge: &mut Bridge, around: &CaptureContext) {
        let (position, schedule) = (around.assembler.position(), &around.schedule);
        let (first, ended) = (schedule.extent.first_step, position.steps_ended);
        let steps_in_lead = position.step_time.map_or(0, |step| (LEAD / step.max(1)) as u64);
        let is_near = schedule.origin.is_none() || ended + 1 + steps_in_lead >= first;
        let is_last = match schedule.extent.length {
            WindowLength::Steps(count) => position.window_start.is_some() && ended + 1 >= first + count,
            WindowLength::Time(_) => false,
        };
        let order = match self.state {
            State::Waiting if schedule.armed_at.is_some() && is_near => (State::Beginning, "begin"),
            State::Running if is_last || position.window_end.is_some() => (State::Ending, "end"),
            State::Stranded => (State::Over, "wait"),
            _ => return,
        };
        let is_kept = self.wanted.destination.is_none() || self.state == State::Stranded;
        bridge.tell("profiler", json!({ "wish": order.1, "is_kept": is_kept }));
        self.state = order.0;
    }

    pub fn hear(&mut self, news: &PythonEvent, around: &mut CaptureContext) -> Vec<Notice> {
        match news {
            PythonEvent::Profiling { time, has_op_attr } => {
                let time = around.clock.of_wall(*time) - MICROSECOND;
                (self.state, self.started_at) = (State::Running, Some(time));
                around.schedule.count_unless_counting(time);
                let text = "this CANN or torch_npu does not record operators' attributes";
                Vec::from_iter(
                    (self.wanted.op_attr && !has_op_attr)
                        .then(|| Notice::warning(NoticeKind::NoVendorData, text)),
                )
            }
            PythonEvent::Profiled { directory } => {
                let outcome = self.collect(around.job, Path::new(directory));
                self.state = if outcome.is_ok() {
                    State::Over
                } else {
                    State::Stranded
                };
                let failure = |error| {
                    Diagnostic::of(&error)
                        .prefixed(format!("the vendor's profile stays in the job's {directory}"))
                };
                outcome
                    .unwrap_or_else(|error| vec![Notice::warning(NoticeKind::NoVendorData, failure(error))])
            }
            _ => Vec::new(),
        }
    }

    /// The profiler only logs its failures, so what it wrote is what counts.
    fn collect(&self, job: &TracedProcess, directory: &Path) -> Result<Vec<Notice>> {
        let held = job
            .process
            .resolve(directory)
            .and_then(|it| open_in_place(&it).ok())
            .context("it cannot be found")?;
        let name = fs::read_dir(handle(&held))?
            .flatten()
            .next()
            .context("it is empty")?
            .file_name();
        let (from, name) = (open_in_place(&handle(&held).join(&name))?, name.to_string_lossy());
        let parts: Vec<_> = fs::read_dir(handle(&from))?
            .flatten()
            .map(|it| it.file_name().to_string_lossy().into_owned())
            .collect();
        let place = match &self.wanted.destination {
            Some(destination) => {
                let mut folders = Folders::within(destination)?;
                let to = folders.add(
                    |nth| {
                        if nth == 0 {
                            name.to_string()
                        } else {
                            format!("{nth}_{name}")
                        }
                    },
                    0,
                )?;
                copy(&from, &to, job.process.path("").metadata()?.uid(), DEEPEST)?;
                folders.finish()?.pop().unwrap_or_default().display().to_string()
            }
            None => format!(
                "the job's {} on {}",
                directory.join(&*name).display(),
                job.rank.host
            ),
        };
        let advice = "Parse it where CANN is, with torch_npu.profiler.profiler.analyse. `npu-trace report` then reads it too.";
        let mut notices = vec![
            Notice::note(
                NoticeKind::VendorProfile,
                format!("kernels and counters are in {place}"),
            )
            .with_advice(advice),
        ];
        if !parts.iter().any(|it| it.starts_with("PROF_")) {
            let text = "CANN's part of the profiler wrote nothing, so there are no kernels or counters";
            notices.push(
                Notice::warning(NoticeKind::NoVendorData, text)
                    .with_advice("The job's log, or CANN's, says why."),
            );
        }
        Ok(notices)
    }

    /// What is wrong with it, once the capture has ended.
    pub fn lack(&self, window_start: Option<Time>) -> Option<Notice> {
        let text = match self.state {
            _ if window_start.is_none() => return None,
            State::Over if self.started_at <= window_start => return None,
            State::Over => "the vendor's profiler started after the window did",
            _ => "the vendor's profile is missing: its profiler starts and stops only at the end of a step",
        };
        Some(Notice::warning(NoticeKind::NoVendorData, text))
    }
}

/// Takes only folders and plain files that are the job's user's own, through no link.
fn copy(from: &File, to: &Path, owner: u32, depth: u32) -> io::Result<()> {
    for entry in fs::read_dir(handle(from))? {
        let name = entry?.file_name();
        let (held, to): (_, PathBuf) = (open_in_place(&handle(from).join(&name))?, to.join(&name));
        match held.metadata()? {
            found if found.uid() != owner => {}
            found if found.is_dir() && depth > 0 => {
                fs::create_dir(&to).and_then(|()| copy(&held, &to, owner, depth - 1))?
            }
            found if found.is_file() => {
                _ = io::copy(&mut File::open(handle(&held))?, &mut File::create_new(to)?)?
            }
            _ => {}
        }
    }
    Ok(())
}
