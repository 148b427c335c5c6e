//! Runs `npu-trace attach`, and times its stages by when their lines of `--verbose` arrive.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cores::CoreSet;
use super::job::SETTLING_TIME;
use super::process::{Exit, Process, Stream};
use crate::paths;
use crate::shell::command;

/// Without it a dense job would lose probes, and look cheap.
pub const EVERY_PROBE: &str = "--overhead-budget 100%";

pub struct Tracer {
    pub process: Process,
    pub file: PathBuf,
}

/// A capture from which no event is missing.
pub struct Capture {
    pub exit: Exit,
    pub summary: Summary,
}

/// What `--json` printed.
pub struct Summary(Value);

impl Tracer {
    pub fn attach(pid: u32, options: &str, cores: CoreSet) -> Result<Self> {
        Self::attach_with(&[pid], options, cores, |_| {})
    }

    pub fn attach_with(
        pids: &[u32],
        options: &str,
        cores: CoreSet,
        adjust: impl Fn(&mut Command),
    ) -> Result<Self> {
        let (file, pid) = (
            PathBuf::from(format!("{}.pftrace", pids[0])),
            pids.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        );
        let _ = fs::remove_file(&file);
        let mut tracer = command(
            paths::tracer(),
            &format!("attach --verbose --json --pid {pid} {options}"),
        );
        adjust(tracer.arg("--output").arg(&file));
        Ok(Self {
            process: Process::spawn(&mut tracer, cores)?,
            file,
        })
    }

    pub fn convert(directory: &str, cores: CoreSet) -> Result<Self> {
        let mut convert = command(
            paths::tracer(),
            &format!("convert --json {directory} -o merged.pftrace"),
        );
        Ok(Self {
            process: Process::spawn(&mut convert, cores)?,
            file: "merged.pftrace".into(),
        })
    }

    pub fn report(capture: &str, cores: CoreSet) -> Result<Self> {
        let mut report = command(paths::tracer(), &format!("report --json {capture}"));
        Ok(Self {
            process: Process::spawn(&mut report, cores)?,
            file: capture.into(),
        })
    }

    /// `monitor` or `tensors`, on a job. Returns once it has printed `sign`.
    pub fn watch(arguments: &str, pids: &[u32], sign: &str, cores: CoreSet) -> Result<Self> {
        let pids = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let process = Process::spawn(
            &mut command(paths::tracer(), &format!("{arguments} --pid {pids}")),
            cores,
        )?;
        let find = |stream: &Stream| stream.find(process.started, |line| line.contains(sign));
        process.wait_until(&format!("said {sign:?}"), || {
            find(&process.stdout).or_else(|| find(&process.stderr))
        })?;
        Ok(Self {
            process,
            file: PathBuf::new(),
        })
    }

    /// Ends what `watch` started, which must not have ended by itself.
    pub fn interrupt(&self) -> Result<()> {
        ensure!(
            self.process.exit().is_none(),
            self.process.complaint("ended early")
        );
        self.process.signal(libc::SIGINT);
        self.process.wait().map(drop)
    }

    pub fn record(pid: u32, options: &str, time: Duration, cores: CoreSet) -> Result<Self> {
        Self::attach(
            pid,
            &format!("{options} --duration {}ms", time.as_millis()),
            cores,
        )
    }

    /// Waits for a line of the log that starts with `message`, and returns its time and the rest of it.
    pub fn logged(&self, message: &str) -> Result<(Instant, String)> {
        let marker = format!("] {message}");
        let find = || {
            self.process
                .stderr
                .find(self.process.started, |line| line.contains(&marker))
        };
        let (at, line) = self.process.wait_until(&format!("logged {message:?}"), find)?;
        Ok((at, line.split_once(&marker).map_or("", |(_, rest)| rest).into()))
    }

    pub fn time_of(&self, message: &str) -> Result<Instant> {
        Ok(self.logged(message)?.0)
    }

    /// When the last rank logged it, once the tracer has finished.
    pub fn last_time_of(&self, message: &str) -> Result<Instant> {
        let marker = format!("] {message}");
        let last = self
            .process
            .stderr
            .lines()
            .iter()
            .rfind(|(_, line)| line.contains(&marker))
            .map(|(at, _)| *at);
        last.with_context(|| format!("the tracer never logged {message:?}"))
    }

    /// The part of a finished window of `time` in which the probes did not change.
    pub fn steady_part(&self, time: Duration) -> Result<Range<Instant>> {
        let armed = self.time_of("armed")?;
        let calibrated = self
            .process
            .stderr
            .find(armed, |line| line.ends_with("] calibrated"));
        Ok(calibrated.map_or(armed, |(at, _)| at) + SETTLING_TIME..armed + time)
    }

    /// Fails if events are missing: dropping data is no way to be fast.
    pub fn finish(&self) -> Result<Capture> {
        let (exit, summary) = (self.process.wait()?, self.summary()?);
        if !summary.lacks_only_labels() {
            self.process.wait_for_success()?;
        }
        Ok(Capture { exit, summary })
    }

    /// Also returns the peak resident size. The figure that comes with a process's exit would include its parent's.
    pub fn finish_with_peak_memory(&self) -> Result<(Capture, f64)> {
        let peak = self.peak_memory()?;
        Ok((self.finish()?, peak))
    }

    /// In seconds and megabytes.
    pub fn time_and_memory(&self) -> Result<(f64, f64)> {
        let (capture, peak) = self.finish_with_peak_memory()?;
        Ok(((capture.exit.at - self.process.started).as_secs_f64(), peak))
    }

    /// Waits for it to end.
    pub fn peak_memory(&self) -> Result<f64> {
        let mut peak = None;
        self.process.wait_until("ended", || {
            peak = self.process.memory("VmHWM").or(peak);
            self.process.exit()
        })?;
        peak.context("the tracer ended at once")
    }

    pub fn summary(&self) -> Result<Summary> {
        let stdout = &self.process.stdout;
        self.process
            .wait_until("closed its output", || stdout.is_closed().then_some(()))?;
        let text: String = stdout.lines().iter().map(|(_, line)| line.as_str()).collect();
        serde_json::from_str(&text)
            .map(Summary)
            .with_context(|| self.process.complaint("printed no summary"))
    }
}

impl Summary {
    pub fn number(&self, pointer: &str) -> Result<f64> {
        self.0
            .pointer(pointer)
            .and_then(Value::as_f64)
            .with_context(|| format!("the summary lacks {pointer}"))
    }

    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.0.pointer(pointer)?.as_str()
    }

    pub fn events(&self) -> Result<f64> {
        self.number("/overhead/events")
    }

    /// With those that stand for the steps.
    pub fn slices(&self) -> Result<f64> {
        let steps = self.0["ranks"][0]["steps"]
            .as_array()
            .context("the summary lacks the steps")?;
        Ok(self.number("/ranks/0/slices")? + steps.len() as f64)
    }

    /// MSPTI confuses a few kernels with those of an earlier subscription, and processes that are not one job share
    /// no step. Neither saves any work.
    fn lacks_only_labels(&self) -> bool {
        let notices = self.0["notices"].as_array().into_iter().flatten();
        let mut lacks = notices
            .filter(|notice| notice["incomplete"] == true)
            .map(|it| &it["kind"])
            .peekable();
        lacks.peek().is_some()
            && lacks.all(|kind| kind == "kernels_unidentified" || kind == "steps_not_aligned")
    }
}
