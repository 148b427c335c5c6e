//! Runs torch_npu's own profiler in the job for the window, and collects its folder.
//!
//! The profiler starts and stops only at the ends of steps, and our commands reach it a moment late. So its
//! profile may hold a few more steps than the window. If its folder cannot be copied, the folder stays in the
//! job, and a notice says where.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tracer_analysis::formats::folder::Folders;
use tracer_analysis::formats::fs::linux::{handle, open_without_following};
use tracer_analysis::model::{Diagnostic, MICROSECOND, MILLISECOND, Notice, NoticeKind, Time};

use super::assemble::WindowLength;
use super::context::CaptureContext;
use super::options::ProfilerOptions;
use super::process::TracedProcess;
use super::schedule::Schedule;
use crate::sources::bridge::Bridge;
use crate::sources::vendor_profiler_is_running;

/// How long a command may take to reach the job.
const COMMAND_LATENCY: Time = 100 * MILLISECOND;
/// Folders that lie deeper in a profile than this are not copied.
const MAX_FOLDER_DEPTH: u32 = 16;

/// One run of torch_npu's profiler in the job.
pub struct VendorProfiler {
    options: ProfilerOptions,
    state: ProfilerState,
    started_at: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum ProfilerState {
    NotStarted,
    Starting,
    Running,
    Stopping,
    /// The profile could not be copied, and the job has not yet been told to keep it.
    CopyFailed,
    Finished,
}

impl VendorProfiler {
    pub fn new(job: &TracedProcess, options: &ProfilerOptions) -> Result<Self> {
        ensure!(
            !vendor_profiler_is_running(&job.process),
            Diagnostic::new("the job's own profiler is recording")
                .with_advice("Attach again when it has finished.")
        );
        Ok(Self {
            options: options.clone(),
            state: ProfilerState::NotStarted,
            started_at: None,
        })
    }

    pub fn is_running(&self) -> bool {
        matches!(
            self.state,
            ProfilerState::Running | ProfilerState::Stopping | ProfilerState::CopyFailed
        )
    }

    /// Sends the command that is due, so that the profile covers the window.
    pub fn follow_window(&mut self, bridge: &mut Bridge, context: &CaptureContext) {
        let schedule = &context.schedule;
        let position = context.assembler.position();
        let first_step = schedule.window.first_step;
        let next_step = position.steps_ended + 1;
        let steps_of_latency = position
            .step_time
            .map_or(0, |step_time| (COMMAND_LATENCY / step_time.max(1)) as u64);
        let is_window_near = schedule.origin.is_none() || next_step + steps_of_latency >= first_step;
        let is_in_last_step = match schedule.window.length {
            WindowLength::Steps(count) => position.window_start.is_some() && next_step >= first_step + count,
            WindowLength::Time(_) => false,
        };

        let job_keeps_folder = self.options.destination.is_none() || self.state == ProfilerState::CopyFailed;
        let mut send = |command: &str| {
            bridge.send_command(
                "profiler",
                json!({ "wish": command, "is_kept": job_keeps_folder }),
            )
        };
        match self.state {
            ProfilerState::NotStarted if schedule.armed_at.is_some() && is_window_near => {
                send("begin");
                self.state = ProfilerState::Starting;
            }
            ProfilerState::Running if is_in_last_step || position.window_end.is_some() => {
                send("end");
                self.state = ProfilerState::Stopping;
            }
            ProfilerState::CopyFailed => {
                send("wait");
                self.state = ProfilerState::Finished;
            }
            _ => {}
        }
    }

    /// The profiler has started, at the step's end at `time`.
    pub fn on_started(&mut self, time: Time, has_op_attr: bool, schedule: &mut Schedule) -> Option<Notice> {
        // Counting starts a moment earlier, so that this end of a step counts.
        let time = time - MICROSECOND;
        self.state = ProfilerState::Running;
        self.started_at = Some(time);
        schedule.ensure_counting_from(time);
        let text = "this CANN or torch_npu does not record operators' attributes";
        (self.options.op_attr && !has_op_attr).then(|| Notice::warning(NoticeKind::NoVendorData, text))
    }

    /// The profiler has stopped, and has written to `directory`, which is a path as the job sees it.
    pub fn on_finished(&mut self, job: &TracedProcess, directory: &str) -> Vec<Notice> {
        match self.collect(job, Path::new(directory)) {
            Ok(notices) => {
                self.state = ProfilerState::Finished;
                notices
            }
            Err(error) => {
                self.state = ProfilerState::CopyFailed;
                let prefix = format!("the vendor's profile stays in the job's {directory}");
                vec![Notice::warning(
                    NoticeKind::NoVendorData,
                    Diagnostic::of(&error).prefixed(prefix),
                )]
            }
        }
    }

    /// Copies the profile to its destination, if it has one. The profiler only logs its failures, so we judge
    /// by its files.
    fn collect(&self, job: &TracedProcess, directory: &Path) -> Result<Vec<Notice>> {
        let parent = job
            .process
            .resolve(directory)
            .and_then(|path| open_without_following(&job.process.in_root(&path)).ok())
            .context("it cannot be found")?;
        let name = names_in(&parent)?.into_iter().next().context("it is empty")?;
        let profile = open_without_following(&handle(&parent).join(&name))?;
        let has_cann_data = names_in(&profile)?
            .iter()
            .any(|entry| entry.as_encoded_bytes().starts_with(b"PROF_"));

        let name = name.to_string_lossy();
        let location = match &self.options.destination {
            Some(destination) => copy_profile(job, &profile, &name, destination)?
                .display()
                .to_string(),
            None => format!(
                "the job's {} on {}",
                directory.join(&*name).display(),
                job.rank.host
            ),
        };
        let text = format!("kernels and counters are in {location}");
        let advice = "Parse it where CANN is, with torch_npu.profiler.profiler.analyse. \
            `npu-trace report` then reads it too.";
        let mut notices = vec![Notice::note(NoticeKind::VendorProfile, text).with_advice(advice)];
        if !has_cann_data {
            let text = "CANN's part of the profiler wrote nothing, so there are no kernels or counters";
            let advice = "The job's log, or CANN's, says why.";
            notices.push(Notice::warning(NoticeKind::NoVendorData, text).with_advice(advice));
        }
        Ok(notices)
    }

    /// Says what is wrong with the profile, once the capture has ended.
    pub fn final_notice(&self, window_start: Option<Time>) -> Option<Notice> {
        let window_start = window_start?;
        let text = match self.state {
            ProfilerState::Finished if self.started_at <= Some(window_start) => return None,
            ProfilerState::Finished => "the vendor's profiler started after the window did",
            _ => "the vendor's profile is missing: its profiler starts and stops only at the end of a step",
        };
        Some(Notice::warning(NoticeKind::NoVendorData, text))
    }
}

fn names_in(folder: &File) -> io::Result<Vec<OsString>> {
    Ok(fs::read_dir(handle(folder))?
        .flatten()
        .map(|entry| entry.file_name())
        .collect())
}

/// Copies a profile into a new folder in `destination`, and returns that folder.
fn copy_profile(job: &TracedProcess, profile: &File, name: &str, destination: &Path) -> Result<PathBuf> {
    let mut folders = Folders::within(destination)?;
    let name_for_attempt = |attempt| match attempt {
        0 => name.to_string(),
        _ => format!("{attempt}_{name}"),
    };
    let target = folders.add(name_for_attempt, 0)?;
    let job_uid = job.process.path("").metadata()?.uid();
    copy_folder(profile, &target, job_uid, MAX_FOLDER_DEPTH)?;
    Ok(folders.finish()?.pop().unwrap_or_default())
}

/// Copies only the folders and plain files that belong to `owner`, and follows no link. The job controls what
/// is there, and must not be able to make us copy another user's files.
fn copy_folder(source: &File, target: &Path, owner: u32, depth_left: u32) -> io::Result<()> {
    for entry in fs::read_dir(handle(source))? {
        let name = entry?.file_name();
        let child = open_without_following(&handle(source).join(&name))?;
        let child_target = target.join(&name);
        let metadata = child.metadata()?;
        if metadata.uid() != owner {
            continue;
        }
        if metadata.is_dir() && depth_left > 0 {
            fs::create_dir(&child_target)?;
            copy_folder(&child, &child_target, owner, depth_left - 1)?;
        } else if metadata.is_file() {
            io::copy(
                &mut File::open(handle(&child))?,
                &mut File::create_new(child_target)?,
            )?;
        }
    }
    Ok(())
}
