//! Runs `npu-trace attach`, and times its stages by when their lines of `--verbose` arrive.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::cores::CoreSet;
use super::job::SETTLING_TIME;
use super::process::{Exit, Line, Process, Stream};
use crate::paths;
use crate::shell::command;

/// Without this option a dense job would lose probes, and look cheap.
pub const EVERY_PROBE: &str = "--overhead-budget 100%";

/// By this time in its window, a capture at level 0 has removed its calibration probes, if it is going to.
pub const CALIBRATION_TIME: Duration = Duration::from_millis(1300);

/// A running command of npu-trace.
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
pub struct Summary {
    json: Value,
}

/// What one run of npu-trace took.
pub struct Usage {
    pub seconds: f64,
    pub peak_megabytes: f64,
}

fn pid_list(pids: &[u32]) -> String {
    let pids: Vec<String> = pids.iter().map(u32::to_string).collect();
    pids.join(",")
}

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
        let file = PathBuf::from(format!("{}.pftrace", pids[0]));
        let pids = pid_list(pids);
        let _ = fs::remove_file(&file);
        let mut tracer = command(
            paths::tracer(),
            &format!("attach --verbose --json --pid {pids} {options}"),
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

    pub fn on_files(name: &str, path: &str, cores: CoreSet) -> Result<Self> {
        let mut reader = command(paths::tracer(), &format!("{name} --json {path}"));
        Ok(Self {
            process: Process::spawn(&mut reader, cores)?,
            file: path.into(),
        })
    }

    /// Starts `monitor` or `tensors` on a job. Returns once it has printed `ready_text`.
    pub fn watch(arguments: &str, pids: &[u32], ready_text: &str, cores: CoreSet) -> Result<Self> {
        let pids = pid_list(pids);
        let process = Process::spawn(
            &mut command(paths::tracer(), &format!("{arguments} --pid {pids}")),
            cores,
        )?;
        let find = |stream: &Stream| stream.find(process.started, |line| line.contains(ready_text));
        process.wait_until(&format!("said {ready_text:?}"), || {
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
            self.process.error_message("ended early")
        );
        self.process.signal(libc::SIGINT);
        self.process.wait()?;
        Ok(())
    }

    pub fn record(pid: u32, options: &str, time: Duration, cores: CoreSet) -> Result<Self> {
        Self::attach(
            pid,
            &format!("{options} --duration {}ms", time.as_millis()),
            cores,
        )
    }

    /// Waits for a line of the log that starts with `message`, and returns it.
    pub fn logged(&self, message: &str) -> Result<Line> {
        let marker = format!("] {message}");
        let find = || {
            self.process
                .stderr
                .find(self.process.started, |line| line.contains(&marker))
        };
        self.process.wait_until(&format!("logged {message:?}"), find)
    }

    pub fn time_of(&self, message: &str) -> Result<Instant> {
        Ok(self.logged(message)?.at)
    }

    /// The time at which the last rank logged `message`. Call this once the tracer has finished.
    pub fn last_time_of(&self, message: &str) -> Result<Instant> {
        let marker = format!("] {message}");
        let lines = self.process.stderr.lines();
        let last = lines.iter().rfind(|line| line.text.contains(&marker));
        Ok(last
            .with_context(|| format!("the tracer never logged {message:?}"))?
            .at)
    }

    /// The part of a finished window of `time` in which the probes did not change.
    pub fn steady_part(&self, time: Duration) -> Result<Range<Instant>> {
        let armed = self.time_of("armed")?;
        let calibrated = self
            .process
            .stderr
            .find(armed, |line| line.ends_with("] calibrated"));
        let last_change = calibrated.map_or(armed, |line| line.at);
        Ok(last_change + SETTLING_TIME..armed + time)
    }

    /// Fails if events are missing: a capture that drops data would look faster than it is.
    pub fn finish(&self) -> Result<Capture> {
        let exit = self.process.wait()?;
        let summary = self.summary()?;
        if !summary.lacks_only_labels() {
            self.process.wait_for_success()?;
        }
        Ok(Capture { exit, summary })
    }

    /// Fails if records could not wait on disk. That depends on the machine, and would be taken for our speed.
    pub fn check_spooled(&self) -> Result<()> {
        let stderr = &self.process.stderr;
        match stderr.find(self.process.started, |line| line.contains("] cannot spool")) {
            Some(line) => bail!("{}\nSet TMPDIR to another disk.", line.text),
            None => Ok(()),
        }
    }

    /// Like [`Self::finish`], but returns the time and the memory that the tracer took.
    pub fn finish_with_usage(&self) -> Result<Usage> {
        let peak_megabytes = self.peak_memory()?;
        let time = self.finish()?.exit.at - self.process.started;
        Ok(Usage {
            seconds: time.as_secs_f64(),
            peak_megabytes,
        })
    }

    /// Waits for the tracer to end, and returns its peak resident size in megabytes.
    ///
    /// The size is polled, because the one that comes with a process's exit would include its parent's.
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
        let text: String = stdout.lines().iter().map(|line| line.text.as_str()).collect();
        serde_json::from_str(&text)
            .map(|json| Summary { json })
            .with_context(|| self.process.error_message("printed no summary"))
    }
}

impl Summary {
    pub fn number(&self, pointer: &str) -> Result<f64> {
        self.json
            .pointer(pointer)
            .and_then(Value::as_f64)
            .with_context(|| format!("the summary lacks {pointer}"))
    }

    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.json.pointer(pointer)?.as_str()
    }

    pub fn events(&self) -> Result<f64> {
        self.number("/overhead/events")
    }

    /// The number of the first rank's slices, including those of the steps themselves.
    pub fn slices(&self) -> Result<f64> {
        Ok(self.number("/ranks/0/slices")? + self.step_count()? as f64)
    }

    /// The number of the first rank's steps.
    pub fn step_count(&self) -> Result<usize> {
        let steps = self.json["ranks"][0]["steps"].as_array();
        Ok(steps.context("the summary lacks the steps")?.len())
    }

    /// MSPTI confuses a few kernels with those of an earlier subscription, and processes that are not one job share
    /// no step. Neither saves any work.
    fn lacks_only_labels(&self) -> bool {
        let notices = self.json["notices"].as_array().into_iter().flatten();
        let kinds: Vec<&Value> = notices
            .filter(|notice| notice["incomplete"] == true)
            .map(|notice| &notice["kind"])
            .collect();
        let is_about_labels = |kind: &&Value| *kind == "kernels_unidentified" || *kind == "steps_not_aligned";
        !kinds.is_empty() && kinds.iter().all(is_about_labels)
    }
}
