//! Reads the logs of trainers that are known: for `hang` while they wait, and for `monitor` when one has died.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};
use tracer_analysis::formats::logs::LogReader;
use tracer_analysis::model::logs::{Event, ExitStatus, LogLine, LogSummary, LogTime, ProcessLog, Symptom};

use super::kernel;
use crate::target::{Exit, ExitWatch, LogFiles, Process, Trainer};
use crate::worker::{NoCommand, Replies, Request};

/// The request for what the CANN logs of these running trainers say.
#[derive(Deserialize, Serialize)]
pub struct ReadTrainerLogs {
    pub trainers: Vec<Trainer>,
}

/// What must be found out about a trainer while it still runs.
#[derive(Clone, Default)]
pub struct TrainerLogs {
    files: Option<Arc<LogFiles>>,
    exit: Option<Arc<ExitWatch>>,
}

impl Request for ReadTrainerLogs {
    const NAME: &str = "trainer logs";
    type Command = NoCommand;
    type Reply = LogSummary;

    fn run(self, _: Receiver<NoCommand>, replies: Replies<LogSummary>) -> Result<()> {
        replies.send(read_running(&self.trainers)?);
        Ok(())
    }
}

impl TrainerLogs {
    pub fn watch(trainer: &Trainer) -> Self {
        let process = open(trainer);
        Self {
            files: process.as_ref().and_then(LogFiles::of).map(Arc::new),
            exit: process.and_then(ExitWatch::start),
        }
    }

    /// It is `None` while the process runs.
    pub fn exit(&self) -> Option<Exit> {
        self.exit.as_ref()?.exit()
    }

    pub fn has_exited(&self) -> bool {
        self.exit().is_some()
    }

    /// Whether the process is on its way out. Freeing a trainer's memory takes seconds.
    pub fn is_exiting(&self) -> bool {
        self.exit.as_ref().is_some_and(|watch| watch.is_exiting())
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit()?.status
    }
}

/// CANN's logs of trainers that run, and an entry for each that says who it is.
pub fn read_running(trainers: &[Trainer]) -> Result<LogSummary> {
    let mut reader = LogReader::default();
    let files = trainers
        .iter()
        .filter_map(|trainer| LogFiles::of(&open(trainer)?));
    for (path, file) in files.flat_map(|files| files.cann_logs()) {
        reader.read_stream(&path.to_string_lossy(), file)?;
    }
    Ok(on_host(
        reader.finish(),
        trainers.iter().map(|trainer| (trainer, Vec::new())),
    ))
}

/// All logs of a job of which some trainers have died, with their exit statuses.
pub fn read_dead(ranks: &[(&Trainer, &TrainerLogs)]) -> Result<LogSummary> {
    let mut reader = LogReader::default();
    let mut seen = HashSet::new();
    for files in ranks.iter().filter_map(|(_, logs)| logs.files.as_ref()) {
        for (path, file) in files.cann_logs().into_iter().chain(files.consoles()) {
            if seen.insert(path.clone()) {
                reader.read_stream(&path.to_string_lossy(), file)?;
            }
        }
    }
    // A container may not have the kernel's log, and the exit statuses say most of it.
    let _ = kernel::read(&mut reader);
    let failures = ranks.iter().filter_map(|(_, logs)| logs.exit());
    let failures = failures.filter(|exit| exit.status != Some(ExitStatus::Code(0)));
    let first = failures.map(|exit| exit.order).min();
    let events = ranks
        .iter()
        .map(|(trainer, logs)| (*trainer, exit_events(logs.exit(), first)));
    Ok(on_host(reader.finish(), events))
}

/// Once the first rank has failed, the others' ends follow from that, whatever their statuses are.
fn exit_events(exit: Option<Exit>, first_failure: Option<u64>) -> Vec<Event> {
    let Some((status, order)) = exit.and_then(|exit| Some((exit.status?, exit.order))) else {
        return Vec::new();
    };
    match status {
        ExitStatus::Code(0) => Vec::new(),
        _ if Some(order) == first_failure => vec![Event::Exit(status)],
        _ => vec![Event::Exit(status), Event::StoppedByLauncher],
    }
}

fn open(trainer: &Trainer) -> Option<Process> {
    Process::open_again(trainer.rank.pid, trainer.start_time)
}

fn on_host<'a>(
    mut summary: LogSummary,
    trainers: impl Iterator<Item = (&'a Trainer, Vec<Event>)>,
) -> LogSummary {
    let now = Offset::UTC
        .to_timestamp(jiff::Zoned::now().datetime())
        .ok()
        .map(|now| now.as_second());
    let mut host = "";
    for (trainer, events) in trainers {
        host = &trainer.rank.host;
        // The kernel's log has the host's pids.
        for report in summary
            .kernel_reports
            .iter_mut()
            .filter(|report| report.pid == Some(trainer.rank.pid))
        {
            report.pid = Some(trainer.rank.inner_pid);
        }
        summary.processes.push(identity(trainer, events, now));
    }
    summary.move_to_host(host);
    summary
}

fn identity(trainer: &Trainer, events: Vec<Event>, now: Option<LogTime>) -> ProcessLog {
    let rank = &trainer.rank;
    let symptoms = events.into_iter().map(|event| Symptom {
        event,
        line: LogLine::default(),
        detail: None,
        time: None,
        is_outlived: false,
    });
    ProcessLog {
        pid: Some(rank.inner_pid),
        rank: Some(rank.rank),
        device: rank.device,
        world_size: trainer.world_size,
        first_time: now,
        last_time: now,
        symptoms: symptoms.collect(),
        ..ProcessLog::default()
    }
}
