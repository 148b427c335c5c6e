//! Reads one stream of console output, in which the lines of many processes are mixed.
//!
//! The stream is cut into parts, each of which ends with a launcher's failure. A restarted job is then a new part.

use foldhash::HashMap;

use super::fields::{self, Line, captured, captured_rank, regex};
use super::hccl::HcclReader;
use super::launchers::LauncherReader;
use super::place::Place;
use super::prefix::{Prefixed, Speaker};
use super::signatures::{self, Sign};
use super::traceback::{Raised, TracebackLine, TracebackReader};
use super::{faults, unnamed};
use crate::model::Name;
use crate::model::logs::{Console, Event, ExitStatus, Peer, ProcessLog, Stage};

/// After this many lines that show steps, the job has outlived the errors before them.
const PROGRESS_LINES: u32 = 3;
/// Exceptions that code uses to choose its way. One that is being handled did not cause the next.
const CONTROL_FLOW: [&str; 5] = [
    "StopIteration",
    "KeyError",
    "Empty",
    "TimeoutError",
    "AttributeError",
];

/// The processes of one console.
#[derive(Default)]
pub struct ConsoleReader {
    launcher: LauncherReader,
    voices: HashMap<Speaker, Voice>,
    /// The processes of the current part.
    processes: Vec<ProcessLog>,
    /// The processes of the earlier parts.
    finished: Vec<ProcessLog>,
    part: u32,
    world_size: Option<u32>,
    /// The lines that have shown steps since the last symptom.
    progress_lines: u32,
    /// The process of the newest entry in torchrun's summary, which may go on with a traceback.
    summary_entry: Option<usize>,
}

/// The lines that have one prefix. Without a prefix, they can be those of several processes.
#[derive(Default)]
struct Voice {
    process: Option<usize>,
    traceback: TracebackReader,
    hccl: HcclReader,
}

impl ConsoleReader {
    pub fn process_count(&self) -> usize {
        self.processes.len() + self.finished.len() + self.voices.len()
    }

    /// Returns whether the following lines are wanted too.
    pub fn read(&mut self, line: &Line, prefixed: &Prefixed, is_triggered: bool, place: &Place) -> bool {
        let is_new_failure = line.body.contains("Sending process") || line.body.contains("failed (exitcode");
        if self.launcher.failed_launcher.is_some() && (is_new_failure || prefixed.has_torch_prefix) {
            self.end_part(line.file, place);
        }
        if let Some(reported) = self.launcher.read(line) {
            for process in reported {
                self.summary_entry = Some(self.add_reported(process, place));
            }
            return true;
        }
        if !is_triggered && !self.voices.contains_key(&prefixed.speaker) {
            self.count_progress(line.body);
            return false;
        }

        let mut voice = self.voices.remove(&prefixed.speaker).unwrap_or_default();
        if line.body.contains("traceback : Traceback") {
            voice.process = self.summary_entry;
        }
        let is_of_interest = match voice.traceback.read(line) {
            Some(TracebackLine::Inside) => true,
            Some(TracebackLine::End(raised)) => {
                self.add_exception(raised, line, prefixed, &mut voice, place);
                true
            }
            None if is_triggered && self.read_message(line, prefixed, &mut voice, place) => true,
            None => {
                if self.count_progress(line.body) {
                    voice.traceback.close();
                }
                is_triggered && regex!(r"^(?:Failures:|Root Cause)").is_match(line.body)
            }
        };
        if is_of_interest || voice.process.is_some() || voice.traceback.is_open() {
            self.voices.insert(prefixed.speaker.clone(), voice);
        }
        is_of_interest
    }

    /// Adds what a launcher says, to the process with that pid if there is one.
    fn add_reported(&mut self, mut reported: ProcessLog, place: &Place) -> usize {
        for time in reported
            .symptoms
            .iter()
            .filter_map(|symptom| symptom.time)
            .collect::<Vec<_>>()
        {
            reported.saw_time(time);
        }
        let is_same = |known: &ProcessLog| {
            let has_its_pid = known.pid.is_some() && known.pid == reported.pid;
            has_its_pid && !known.contradicts(&reported)
        };
        let index = self.processes.iter().rposition(is_same).unwrap_or_else(|| {
            self.processes.push(place.process());
            self.processes.len() - 1
        });
        self.processes[index].absorb(reported);
        index
    }

    /// The process that the voice speaks for now.
    fn process_of(&mut self, voice: &mut Voice, prefixed: &Prefixed, place: &Place) -> &mut ProcessLog {
        let index = *voice.process.get_or_insert_with(|| {
            let speaker = &prefixed.speaker;
            self.processes.push(ProcessLog {
                rank: speaker.rank,
                local_rank: speaker.local_rank.or(place.local_rank),
                pid: speaker.pid.or(place.pid),
                server: speaker.server.as_deref().map(Name::from),
                likely_rank: prefixed.likely_rank.or(place.likely_rank),
                ..place.process()
            });
            self.processes.len() - 1
        });
        self.progress_lines = 0;
        &mut self.processes[index]
    }

    fn add_exception(
        &mut self,
        mut raised: Raised,
        line: &Line,
        prefixed: &Prefixed,
        voice: &mut Voice,
        place: &Place,
    ) {
        let is_in_summary = voice.process.is_some() && voice.process == self.summary_entry;
        let has_failed = |index: usize| {
            self.processes[index]
                .symptoms
                .iter()
                .any(|known| known.exception().is_some())
        };
        let is_one_process =
            prefixed.speaker != Speaker::default() || place.pid.or(place.local_rank).is_some();
        if !is_one_process && !is_in_summary && !raised.is_chained && voice.process.is_some_and(has_failed) {
            voice.process = None;
        }
        let sign = signatures::of_exception(signatures::without_boilerplate(line.body));
        let in_torch =
            raised.collective.is_some() && !regex!(r"^(?:Value|Type|Assertion)Error").is_match(line.body);
        let sign = sign.or(in_torch.then_some(Sign::Waiting(Stage::Unknown)));
        if matches!(sign, Some(Sign::Relay)) && !is_one_process {
            voice.process = None;
        }
        raised.exception.is_uncaught = (prefixed.has_torch_prefix || is_in_summary) && !raised.is_harmless;

        let process = self.process_of(voice, prefixed, place);
        let is_wait = matches!(sign, Some(Sign::Waiting(_)));
        if raised.is_chained {
            forget_handled_exception(process, is_wait);
        }
        let mut symptom = line.symptom(Event::Exception(Box::new(raised.exception.clone())));
        symptom.detail = raised.frame_line;
        symptom.is_outlived = raised.is_harmless && !is_wait;
        if let Some(sign) = sign {
            let mut explained = faults::symptom(line, sign);
            explained.detail.clone_from(&symptom.detail);
            explained.is_outlived = symptom.is_outlived;
            if let Event::Wait(wait) = &mut explained.event
                && raised.collective.is_some()
            {
                wait.operation = raised.collective;
                wait.location = raised.exception.location;
                wait.peers = absent_from_barrier(line.body);
            }
            process.add(explained);
        }
        process.add(symptom);
        self.follow_ray_task(line, voice, place);
    }

    /// Ray's driver goes on with the traceback of the task that failed.
    fn follow_ray_task(&mut self, line: &Line, voice: &mut Voice, place: &Place) {
        let Some(task) = regex!(r"ray::\S+ \(pid=(\d+), ip=([^,)\s]+)").captures(line.body) else {
            return;
        };
        self.processes.push(ProcessLog {
            pid: captured(task.get(1)),
            server: Some(task[2].into()),
            ..place.process()
        });
        voice.process = Some(self.processes.len() - 1);
        voice.traceback.start(0);
    }

    /// Reads a line outside a traceback. Returns whether it reports trouble.
    fn read_message(&mut self, line: &Line, prefixed: &Prefixed, voice: &mut Voice, place: &Place) -> bool {
        let size = regex!(r"world[ _]size\W{1,60}(\d+)|connected to (\d+) peer ranks");
        if let Some(found) = size.captures(line.body) {
            let size = captured_rank(found.get(1)).or(captured_rank(found.get(2)).map(|peers| peers + 1));
            self.world_size = self.world_size.max(size);
        }
        let text = signatures::without_boilerplate(line.body);
        let stated_pid = regex!(r"[(\[]PID: ?(\d+)").captures(text);
        let stated_pid: Option<u32> = stated_pid.and_then(|pid| captured(pid.get(1)));
        let crash = fields::after(text, "Fatal Python error: ").and_then(ExitStatus::of_signal_name);
        let is_abort = text.contains("what():");
        let sign = if is_abort {
            signatures::of_exception(text)
        } else {
            signatures::of_error(text)
        };
        let is_hccl = regex!(r"EI00(?:02|05|12|13)|Exception Location").is_match(text);
        if stated_pid.is_none()
            && crash.is_none()
            && sign.is_none()
            && !is_hccl
            && !text.contains("fault kernel")
        {
            return false;
        }

        let stated_rank =
            fields::rank(text, &["RankID:", "[Rank "]).filter(|_| prefixed.speaker.rank.is_none());
        if prefixed.speaker == Speaker::default() {
            self.choose_process(voice, stated_pid, crash.is_some());
        }
        let time = regex!(r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d").find(text);
        let time = time.and_then(|time| fields::time(time.as_str())).or(line.time);
        let line = Line { time, ..*line };
        let mut hccl = std::mem::take(&mut voice.hccl);
        let process = self.process_of(voice, prefixed, place);
        process.pid = stated_pid.or(process.pid);
        process.logical_device = process.logical_device.or(fields::rank(text, &["Device:"]));
        if text.contains("RankID:") {
            process.rank = process.rank.or(stated_rank);
        } else {
            process.likely_rank = process.likely_rank.or(stated_rank);
        }
        if let Some(time) = time {
            process.saw_time(time);
        }

        if text.contains("ERR99999") {
            // torch_npu prints this after every uncaught exception.
            unnamed::mark_uncaught(process);
        } else if let Some(status) = crash {
            process.add(line.symptom(Event::Exit(status)));
        } else if is_hccl {
            if let Some(membership) = hccl.read(&line, process).membership {
                process.join_group(membership);
            }
        } else if let Some(sign) = sign {
            faults::add(&line, sign, process);
        }
        faults::name_kernel(&line, process);
        voice.hccl = hccl;
        true
    }

    /// Without a prefix, a line belongs to the process whose pid it states, or else to the last speaker.
    fn choose_process(&self, voice: &mut Voice, stated_pid: Option<u32>, starts_failure: bool) {
        let current_pid = voice.process.and_then(|index| self.processes[index].pid);
        if starts_failure {
            voice.process = None;
        } else if stated_pid.is_some() && current_pid.is_some() && current_pid != stated_pid {
            voice.process = self.processes.iter().rposition(|known| known.pid == stated_pid);
        }
    }

    /// Returns whether the job has now outlived its errors.
    fn count_progress(&mut self, text: &str) -> bool {
        let progress =
            regex!(r"(?i-u:\b(?:loss|iteration|iter|step|epoch|throughput)\b)[^a-zA-Z]{0,12}\d|\b200 OK");
        if self.launcher.failed_launcher.is_some() || !progress.is_match(text) {
            return false;
        }
        self.progress_lines += 1;
        if self.progress_lines == PROGRESS_LINES {
            for process in &mut self.processes {
                unnamed::mark_outlived(process);
            }
            self.forget_old_errors();
        }
        self.progress_lines >= PROGRESS_LINES
    }

    /// A server logs caught exceptions for weeks. Of those without a name, only the newest is kept.
    fn forget_old_errors(&mut self) {
        let is_forgettable = |process: &ProcessLog| {
            unnamed::is_unnamed(process) && process.symptoms.iter().all(|symptom| symptom.is_outlived)
        };
        while let [.., older, newest] = &self.processes[..]
            && is_forgettable(older)
            && is_forgettable(newest)
        {
            self.processes.swap_remove(self.processes.len() - 2);
            self.voices.remove(&Speaker::default());
            self.summary_entry = None;
        }
    }

    fn end_part(&mut self, file: &Name, place: &Place) {
        let mut processes = std::mem::take(&mut self.processes);
        unnamed::assign_to_ranks(&mut processes);
        let console = Console {
            modified: None,
            file: file.clone(),
            part: self.part,
            run: place.run.clone(),
            launcher: self.launcher.failed_launcher.take(),
            has_launcher: self.launcher.has_launcher,
        };
        for process in &mut processes {
            process.console = Some(console.clone());
            process.world_size = self.world_size;
        }
        self.finished.append(&mut processes);
        self.voices.clear();
        self.summary_entry = None;
        self.part += 1;
    }

    /// The Slurm job that a line has named.
    pub fn slurm_job(&self) -> Option<Name> {
        self.launcher.slurm_job.clone()
    }

    pub fn finish(mut self, file: &Name, place: &Place) -> Vec<ProcessLog> {
        self.end_part(file, place);
        self.finished
    }
}

/// The last exception of a chain is the one that counts. But if that is a time-out in a `finally`, the first does.
fn forget_handled_exception(process: &mut ProcessLog, is_followed_by_wait: bool) {
    let Some(position) = process
        .symptoms
        .iter()
        .rposition(|symptom| symptom.exception().is_some())
    else {
        return;
    };
    let handled = &process.symptoms[position];
    let class = handled
        .exception()
        .and_then(|exception| exception.text.split(':').next());
    let is_control_flow = CONTROL_FLOW
        .iter()
        .any(|name| class.is_some_and(|class| class.ends_with(name)));
    if !is_followed_by_wait || is_control_flow {
        process.symptoms.remove(position);
    }
}

/// `monitored_barrier` names the ranks that did not arrive.
fn absent_from_barrier(text: &str) -> Vec<Peer> {
    let absent = regex!(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier").captures(text);
    let ranks = absent
        .iter()
        .flat_map(|absent| absent.get(1))
        .flat_map(|list| list.as_str().split(','));
    let ranks = ranks.filter_map(|rank| rank.trim().parse().ok());
    ranks.map(Peer::Rank).collect()
}
