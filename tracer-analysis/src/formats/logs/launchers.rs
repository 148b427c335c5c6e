//! The lines in which launchers, Slurm and shells say how a process ended.

use super::fields::{self, Line, captured, captured_rank, cut, regex};
use crate::model::logs::{Cause, Event, ExitStatus, LogTime, ProcessLog};
use crate::model::{Name, RangeSet};

/// A line of srun names the tasks of one node, which has no more ranks than this.
const MAX_TASKS_IN_A_LINE: usize = 64;

/// Reads the launchers' lines of one stream.
#[derive(Default)]
pub struct LauncherReader {
    /// What the current entry of torchrun's summary has said so far.
    entry: ProcessLog,
    entry_time: Option<LogTime>,
    dead_actor: Option<ProcessLog>,
    /// Slurm is ending the remaining tasks.
    is_cancelled: bool,
    /// A launcher that is not Slurm has written here.
    pub has_launcher: bool,
    /// The pid of the torchrun that has reported a failure.
    pub failed_launcher: Option<u32>,
    /// The Slurm job that a line names.
    pub slurm_job: Option<Name>,
}

impl LauncherReader {
    /// What the line says about processes, or `None` if it is no launcher's.
    pub fn read(&mut self, line: &Line) -> Option<Vec<ProcessLog>> {
        if let Some(processes) = self.read_slurm(line) {
            return Some(processes);
        }
        let torchrun = self.read_torchrun(line).or_else(|| self.read_summary(line));
        self.has_launcher |= torchrun.is_some();
        torchrun.or_else(|| {
            Some(vec![
                self.read_dead_actor(line)
                    .or_else(|| read_other_launchers(line))?,
            ])
        })
    }

    /// Ray's driver describes an actor that has died in several lines.
    fn read_dead_actor(&mut self, line: &Line) -> Option<ProcessLog> {
        if line.body.contains("The actor died unexpectedly") {
            self.dead_actor = Some(ProcessLog::default());
        }
        let actor = self.dead_actor.as_mut()?;
        if let Some(field) = regex!(r"^\s+(?:pid: (\d+)|ip: (\S+))$").captures(line.body) {
            actor.pid = actor.pid.or(captured(field.get(1)));
            actor.server = actor
                .server
                .take()
                .or(field.get(2).map(|address| cut(address.as_str())));
        }
        if !line.body.contains("worker process has died") {
            return None;
        }
        actor.add(line.symptom(Event::fault(Cause::Exit, "died unexpectedly", true)));
        self.dead_actor.take()
    }

    fn read_torchrun(&mut self, line: &Line) -> Option<Vec<ProcessLog>> {
        let text = line.body;
        let stopping = regex!(r"Sending process (\d+) closing signal|Unable to shutdown process (\d+)");
        let failed = regex!(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+) \(pid: (\d+)\)");
        let mut process = ProcessLog::default();
        if let Some(found) = stopping.captures(text) {
            process.pid = captured(found.get(1).or(found.get(2)));
            process.add(line.symptom(Event::StoppedByLauncher));
        } else if let Some(found) = failed.captures(text) {
            process.local_rank = captured_rank(found.get(2));
            process.pid = captured(found.get(3));
            process.add(line.symptom(Event::Exit(ExitStatus::of_number(captured(found.get(1))?))));
            let own_pid = regex!(r"^[A-Z]\d{4} [\d:.]+ +(\d+) ").captures(text);
            self.failed_launcher = own_pid.and_then(|pid| captured(pid.get(1))).or(Some(0));
        } else if text.contains("death signal") {
            let event = Event::fault(Cause::Stopped, "was stopped by a signal to its launcher", false);
            process.add(line.symptom(event));
        } else {
            return None;
        }
        Some(vec![process])
    }

    fn read_summary(&mut self, line: &Line) -> Option<Vec<ProcessLog>> {
        let field = regex!(r"^ *(time|host|rank|exitcode) +: (\S+)").captures(line.body)?;
        match &field[1] {
            "time" => self.entry_time = fields::time(&field[2]),
            "host" => self.entry.host_name = Some(cut(&field[2])),
            "rank" => {
                self.entry.local_rank = Some(fields::rank(line.body, &["local_rank:"])?);
                self.entry.rank = captured_rank(field.get(2));
            }
            _ => {
                let mut process = std::mem::take(&mut self.entry);
                process.pid = Some(fields::number(line.body, &["pid:"])?);
                let line = Line {
                    time: self.entry_time.take(),
                    ..*line
                };
                process.add(line.symptom(Event::Exit(ExitStatus::of_number(captured(field.get(2))?))));
                return Some(vec![process]);
            }
        }
        Some(Vec::new())
    }

    fn read_slurm(&mut self, line: &Line) -> Option<Vec<ProcessLog>> {
        let text = line.body;
        if !regex!(r"^(?:srun|slurmstepd[^:\s]*): |error: (?:\*\*\* |Detected \d+ oom)").is_match(text) {
            return None;
        }
        if let Some(job) = regex!(r"(?:StepId=|\*\*\* (?:JOB|STEP) )(\d+)").captures(text) {
            self.slurm_job = Some(job[1].into());
        }
        let mut process = ProcessLog::default();
        let cancelled = regex!(r"\*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ (?:DUE TO ([A-Z ]+[A-Z]))?");
        if let Some(found) = regex!(r"error: (\S+): tasks? ([\d,-]+): (.*)").captures(text) {
            return self.read_tasks(line, &found[1], &found[2], &found[3]);
        } else if let Some(found) = regex!(r"Node failure on (\S+)").captures(text) {
            process.host_name = Some(cut(&found[1]));
            let event = Event::fault(
                Cause::DeviceLost,
                "was lost: Slurm reports a failure of the node",
                true,
            );
            process.add(line.symptom(event));
            self.is_cancelled = true;
        } else if let Some(found) = cancelled.captures(text) {
            self.is_cancelled = true;
            let meaning = match found.get(2).map(|reason| reason.as_str()) {
                Some("TASK FAILURE") => return Some(Vec::new()),
                Some(reason) => format!("was cancelled by Slurm, due to {}", reason.to_lowercase()),
                None => "was cancelled in Slurm".into(),
            };
            // Slurm also cancels a step when one of its tasks fails.
            let is_from_outside = &found[1] == "JOB" || found.get(2).is_some();
            process.add(line.symptom(Event::fault(Cause::Stopped, meaning, is_from_outside)));
        } else if text.contains("oom_kill event") || text.contains("oom-kill event") {
            let event = Event::fault(
                Cause::HostOutOfMemory,
                "went over the memory that Slurm allows",
                true,
            );
            process.add(line.symptom(event));
        } else {
            self.is_cancelled |= text.contains("Terminating ") || text.contains("Job step aborted");
            return Some(Vec::new());
        }
        Some(vec![process])
    }

    fn read_tasks(&self, line: &Line, host: &str, tasks: &str, outcome: &str) -> Option<Vec<ProcessLog>> {
        let tasks: RangeSet = tasks.parse().ok()?;
        let mut events = Vec::new();
        if outcome.starts_with("Out Of Memory") {
            events.push(Event::fault(
                Cause::HostOutOfMemory,
                "went over the memory that Slurm allows",
                true,
            ));
        } else {
            let code = fields::after(outcome, "exit code ").and_then(|code| code.trim().parse().ok());
            events.push(Event::Exit(
                code.map(ExitStatus::of_number)
                    .or_else(|| ExitStatus::of_signal_name(outcome))?,
            ));
        }
        if self.is_cancelled && (outcome.starts_with("Killed") || outcome.starts_with("Terminated")) {
            events.push(Event::StoppedByLauncher);
        }
        let tasks = tasks.numbers().take(MAX_TASKS_IN_A_LINE);
        let processes = tasks
            .filter_map(|task| u32::try_from(task).ok())
            .map(|task| ProcessLog {
                task: Some(task.min(fields::MAX_RANKS)),
                host_name: Some(cut(host)),
                symptoms: events.iter().map(|event| line.symptom(event.clone())).collect(),
                ..ProcessLog::default()
            });
        Some(processes.collect())
    }
}

/// torch's `spawn`, DeepSpeed, vLLM, Ray and shells.
fn read_other_launchers(line: &Line) -> Option<ProcessLog> {
    let text = line.body;
    let spawn = regex!(r"process (\d+) terminated with (?:signal (\w+)|exit code (\d+))");
    let shell = regex!(
        r"(?:: line \d+: +(\d+) |^)(Killed|Segmentation fault|Bus error|Aborted|Illegal instruction)(?:  |$| \(core)"
    );
    let mut process = ProcessLog::default();
    let event = if let Some(found) = spawn.captures(text) {
        process.local_rank = captured_rank(found.get(1));
        process.likely_rank = process.local_rank;
        Event::Exit(
            captured(found.get(3))
                .map(ExitStatus::of_number)
                .or_else(|| ExitStatus::of_signal_name(found.get(2)?.as_str()))?,
        )
    } else if let Some(found) = regex!(r"exits with return code = (-?\d+)").captures(text) {
        Event::Exit(ExitStatus::of_number(captured(found.get(1))?))
    } else if let Some(found) = regex!(r"Worker proc VllmWorker-(\d+) died").captures(text) {
        process.likely_rank = captured_rank(found.get(1));
        Event::fault(Cause::Exit, "died unexpectedly", true)
    } else if text.contains("A worker died or was killed") {
        process.pid = Some(fields::number(text, &["Worker PID:"])?);
        process.server = fields::address(text, &["Worker IP address:"]).map(Name::from);
        Event::fault(Cause::Exit, "died unexpectedly", true)
    } else {
        let found = shell.captures(text)?;
        process.pid = captured(found.get(1));
        Event::Exit(ExitStatus::of_signal_name(&found[2])?)
    };
    process.add(line.symptom(event));
    Some(process)
}
