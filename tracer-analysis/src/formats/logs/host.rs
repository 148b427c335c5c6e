//! The lines that are about a host: the kernel's log, and the output of `hccn_tool`.

use jiff::fmt::strtime::BrokenDownTime;

use super::fields::{self, Line, captured, captured_rank, cut, regex};
use super::place::Place;
use crate::model::logs::{AddressOwner, Cause, Event, ExitStatus, LogTime, ProcessLog};

/// A host's log keeps this many reports, the newest.
const MAX_KERNEL_REPORTS: usize = 64;

/// What one stream says about its host.
#[derive(Default)]
pub struct HostReader {
    pub kernel_reports: Vec<ProcessLog>,
    pub addresses: Vec<AddressOwner>,
    /// The device whose address the next line gives.
    queried_device: Option<u32>,
}

impl HostReader {
    pub fn is_following(&self) -> bool {
        self.queried_device.is_some()
    }

    /// Returns whether the line is about the host.
    pub fn read(&mut self, line: &Line, is_triggered: bool, place: &Place) -> bool {
        if let Some(device) = self.queried_device.take()
            && let Some(address) = line.body.strip_prefix("ipaddr:")
        {
            self.addresses.retain(|known| known.device != Some(device));
            self.addresses.push(AddressOwner {
                address: cut(address.trim()),
                folder: place.folder.clone(),
                host: place.worker.clone(),
                device: Some(device),
            });
            return true;
        }
        if !is_triggered {
            return false;
        }
        if let Some(query) = regex!(r"hccn_tool -i (\d{1,2}) -ip -g").captures(line.body) {
            self.queried_device = captured_rank(query.get(1));
            return true;
        }
        let Some(report) = kernel_report(line, place) else {
            return false;
        };
        if self.kernel_reports.len() == MAX_KERNEL_REPORTS {
            self.kernel_reports.remove(0);
        }
        self.kernel_reports.push(report);
        true
    }
}

fn kernel_report(line: &Line, place: &Place) -> Option<ProcessLog> {
    let text = line.text;
    let (pid, program, event) =
        if let Some(kill) = regex!(r"Killed process (\d+)[^(]*\((.*?)\),? total-vm").captures(text) {
            let meaning = if text.contains("cgroup out of memory") {
                "was killed by the kernel, because its cgroup ran out of memory"
            } else {
                "was killed by the kernel, because its host ran out of memory"
            };
            (
                kill.get(1),
                kill.get(2),
                Event::fault(Cause::HostOutOfMemory, meaning, true),
            )
        } else {
            let crash = regex!(r"([^\s\]]+)\[(\d+)\]: segfault at").captures(text)?;
            (
                crash.get(2),
                crash.get(1),
                Event::Exit(ExitStatus::of_signal_name("SIGSEGV")?),
            )
        };
    let line = Line {
        time: kernel_time(text),
        ..*line
    };
    let host_name = regex!(r" ([\w.-]+) kernel: ").captures(text);
    Some(ProcessLog {
        pid: captured(pid),
        program: program.map(|program| cut(program.as_str())),
        host_name: host_name.map(|name| cut(&name[1])),
        symptoms: vec![line.symptom(event)],
        ..place.process()
    })
}

/// Syslog gives no year. So all of the kernel's times are put into one leap year.
fn kernel_time(text: &str) -> Option<LogTime> {
    if let Some(time) = regex!(r"^\d{4}(-\d\d-\d\d.\d\d:\d\d:\d\d)").captures(text) {
        return fields::time(&format!("2000{}", &time[1]));
    }
    let time = regex!(r"^(?:\[\w{3} )?(\w{3}) +(\d+ \d\d:\d\d:\d\d)").captures(text)?;
    let time = BrokenDownTime::parse("%Y %b %d %T", format!("2000 {} {}", &time[1], &time[2])).ok()?;
    fields::time(&time.to_datetime().ok()?.to_string())
}
