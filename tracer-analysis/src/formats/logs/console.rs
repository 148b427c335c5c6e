//! Reads one stream of console output, in which the lines of many processes are mixed.
//!
//! The stream is cut into parts, each of which ends with a launcher's failure. A restarted job is then a new part.

use foldhash::HashMap;

use super::fields::{Line, regex};
use super::hccl::HcclReader;
use super::launchers::LauncherReader;
use super::place::Place;
use super::prefix::{Prefixed, Speaker};
use super::traceback::{TracebackLine, TracebackReader};
use super::unnamed;
use crate::model::Name;
use crate::model::logs::{Console, ProcessLog};

/// After this many lines that show steps, the job has outlived the errors before them.
const PROGRESS_LINES: u32 = 3;
/// The processes of one console.
#[derive(Default)]
pub struct ConsoleReader {
    launcher: LauncherReader,
    voices: HashMap<Speaker, Voice>,
    /// The processes of the current part.
    pub(super) processes: Vec<ProcessLog>,
    /// The processes of the earlier parts.
    finished: Vec<ProcessLog>,
    part: u32,
    pub(super) world_size: Option<u32>,
    /// The lines that have shown steps since the last symptom.
    progress_lines: u32,
    /// The process of the newest entry in torchrun's summary, which may go on with a traceback.
    pub(super) summary_entry: Option<usize>,
}

/// The lines that have one prefix. Without a prefix, they can be those of several processes.
#[derive(Default)]
pub(super) struct Voice {
    pub(super) process: Option<usize>,
    pub(super) traceback: TracebackReader,
    pub(super) hccl: HcclReader,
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
    pub(super) fn process_of(
        &mut self,
        voice: &mut Voice,
        prefixed: &Prefixed,
        place: &Place,
    ) -> &mut ProcessLog {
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
