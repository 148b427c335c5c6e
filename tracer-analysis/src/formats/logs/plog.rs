//! Reads the lines that CANN writes: its plog, its device logs, and the same lines in a console.

use foldhash::HashMap;

use super::fields::{self, Line};
use super::hccl::{self, HcclReader};
use super::identity::IdentityReader;
use super::place::Place;
use super::{faults, signatures};
use crate::model::Names;
use crate::model::logs::{Event, LogTime, ProcessLog};

/// Errors that are this close in time belong to one failure.
const BURST_SECONDS: LogTime = 60;
const LEVELS: [&str; 6] = [
    "[ERROR] ",
    "[INFO] ",
    "[WARNING] ",
    "[EVENT] ",
    "[TRACE] ",
    "[DEBUG] ",
];

/// A line of the form `[LEVEL] MODULE(PID,PROGRAM):YYYY-MM-DD-hh:mm:ss.mmm.uuu MESSAGE`.
pub struct CannLine<'a> {
    is_error: bool,
    module: &'a str,
    pid: u32,
    time: LogTime,
    message: &'a str,
}

/// The processes of one stream of CANN's lines.
#[derive(Default)]
pub struct PlogReader {
    processes: Vec<Process>,
    /// The newest process of each pid.
    by_pid: HashMap<u32, usize>,
}

#[derive(Default)]
struct Process {
    log: ProcessLog,
    identity: IdentityReader,
    hccl: HcclReader,
    has_errors: bool,
    /// When the newest burst of errors began.
    burst_start: Option<LogTime>,
}

impl<'a> CannLine<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let level = LEVELS.iter().find(|level| text.starts_with(**level))?;
        let (module, rest) = text[level.len()..].split_once('(')?;
        let (pid, rest) = rest.split_once(',')?;
        let (_, rest) = rest.split_once(')')?;
        let rest = rest.strip_prefix(':')?;
        Some(Self {
            is_error: *level == LEVELS[0],
            module,
            pid: pid.parse().ok()?,
            time: fields::time(rest)?,
            message: rest.split_once(' ').map_or("", |(_, message)| message),
        })
    }
}

impl Process {
    /// In a file that mixes other files, one pid can stand for several processes. So the lines that say who a process
    /// is are kept apart from its errors. The analysis joins them where that leaves no doubt.
    fn is_ended_by(&self, cann: &CannLine, is_triggered: bool) -> bool {
        let goes_back = self
            .log
            .last_time
            .is_some_and(|last| cann.time + BURST_SECONDS < last);
        let changes_kind = if cann.is_error {
            !self.has_errors && (self.log.server.is_some() || self.log.started_at.is_some())
        } else {
            self.has_errors && is_triggered && !cann.message.contains("be ignored")
        };
        goes_back || changes_kind
    }
}

impl PlogReader {
    pub fn process_count(&self) -> usize {
        self.processes.len()
    }

    pub fn read(
        &mut self,
        cann: &CannLine,
        line: &Line,
        is_triggered: bool,
        place: &Place,
        names: &mut Names,
    ) {
        let pid = place.pid.filter(|_| place.is_device_log).unwrap_or(cann.pid);
        let is_other_part =
            |index: &usize| place.pid.is_none() && self.processes[*index].is_ended_by(cann, is_triggered);
        let mut index = match self.by_pid.get(&pid).filter(|index| !is_other_part(index)) {
            Some(index) => *index,
            None => self.start_process(pid, place),
        };
        let line = Line {
            body: cann.message,
            time: Some(cann.time),
            ..*line
        };
        let may_name_process = is_triggered && (!cann.is_error || cann.message.contains("rankNum["));
        if may_name_process
            && let Some(identity) = self.processes[index]
                .identity
                .read(cann.message, cann.time, names)
        {
            index = self.identify(index, identity, place);
        }
        if cann.is_error {
            self.processes[index].has_errors = true;
            self.read_error(index, cann, &line, place);
        } else if is_triggered {
            hccl::read_heartbeat(&line, &mut self.processes[index].log);
        }
        let log = &mut self.processes[index].log;
        if is_triggered && cann.message.contains("error log can be ignored") {
            log.symptoms
                .retain(|symptom| symptom.time < Some(cann.time - BURST_SECONDS));
        }
        log.saw_time(cann.time);
    }

    fn start_process(&mut self, pid: u32, place: &Place) -> usize {
        let mut process = Process::default();
        process.log = ProcessLog {
            pid: Some(pid),
            ..place.process()
        };
        self.processes.push(process);
        self.by_pid.insert(pid, self.processes.len() - 1);
        self.processes.len() - 1
    }

    /// A file that mixes hosts or runs can have one pid for several processes. Returns the process that this is.
    fn identify(&mut self, mut index: usize, identity: ProcessLog, place: &Place) -> usize {
        let known = &self.processes[index].log;
        if place.pid.is_none() && known.contradicts(&identity) {
            index = self.start_process(known.pid.unwrap_or_default(), place);
        }
        self.processes[index].log.absorb(identity);
        index
    }

    fn read_error(&mut self, index: usize, cann: &CannLine, line: &Line, place: &Place) {
        let Process {
            log,
            hccl,
            burst_start,
            ..
        } = &mut self.processes[index];
        let is_hccl = cann.module == "HCCL" && HcclReader::may_read(cann.message);
        let understood = if is_hccl {
            hccl.read(line, log)
        } else {
            Default::default()
        };

        if let Some(membership) = understood.membership {
            let mut identity = ProcessLog::default();
            identity.groups.push(membership);
            if place.pid.is_none() && log.contradicts(&identity) {
                identity.symptoms.extend(log.symptoms.pop());
            }
            let index = self.identify(index, identity, place);
            self.processes[index].has_errors = true;
            self.processes[index].log.saw_time(cann.time);
            return;
        }
        if understood.is_understood {
            return;
        }
        if let Some(sign) = signatures::of_error(cann.message)
            .and_then(|_| signatures::of_error(signatures::without_boilerplate(cann.message)))
        {
            faults::add(line, sign, log);
            faults::name_kernel(line, log);
        } else if cann.message.contains("fault ") {
            faults::name_kernel(line, log);
        } else if burst_start.is_none_or(|start| (cann.time - start).abs() > BURST_SECONDS) {
            *burst_start = Some(cann.time);
            log.symptoms.retain(|symptom| symptom.event != Event::OtherError);
            log.add(line.symptom(Event::OtherError));
        }
    }

    /// The file's name says whose it is. Lines with another pid are then those of a forked child, or of another namespace.
    pub fn finish(self, place: &Place) -> Vec<ProcessLog> {
        let mut logs: Vec<ProcessLog> = self.processes.into_iter().map(|process| process.log).collect();
        if let Some(pid) = place.pid
            && !self.by_pid.contains_key(&pid)
            && let Some(first) = logs.first_mut()
        {
            first.pid = Some(pid);
        }
        logs
    }
}
