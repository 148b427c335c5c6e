//! Reads what torch, torch_npu and CANN print to a console outside a traceback.

use super::console::{ConsoleReader, Voice};
use super::fields::{self, Line, captured, captured_rank, regex};
use super::place::Place;
use super::prefix::{Prefixed, Speaker};
use super::{faults, signatures, unnamed};
use crate::model::logs::{Event, ExitStatus};

impl ConsoleReader {
    /// Reads a line outside a traceback. Returns whether it reports trouble.
    pub(super) fn read_message(
        &mut self,
        line: &Line,
        prefixed: &Prefixed,
        voice: &mut Voice,
        place: &Place,
    ) -> bool {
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
}
