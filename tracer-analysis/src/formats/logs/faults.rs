//! Turns a line with a known error into a symptom, with the figures and names that it holds.

use super::fields::{Line, captured, cut, regex, value};
use super::signatures::Sign;
use crate::model::logs::{AllocatorState, Cause, Event, ProcessLog, Symptom};

/// The symptom that a line with this sign reports.
pub fn symptom(line: &Line, sign: Sign) -> Symptom {
    let mut event = sign.event();
    match &mut event {
        Event::Fault {
            cause: Cause::DeviceOutOfMemory,
            allocator,
            ..
        } => *allocator = allocator_state(line.body).map(Box::new),
        Event::Wait(wait) => {
            // torch's watchdog names the collective, but not its group.
            if let Some(work) = regex!(r"SeqNum=\d+, OpType=(\w+)").captures(line.body) {
                wait.operation = Some(cut(&work[1]));
            }
        }
        _ => {}
    }
    line.symptom(event)
}

/// Adds the symptom, unless it only repeats the newest, as the lines of one failure do.
pub fn add(line: &Line, sign: Sign, process: &mut ProcessLog) {
    let new = symptom(line, sign);
    let repeats = |known: &Symptom| known.event == new.event && known.time == new.time && new.time.is_some();
    if !process.symptoms.iter().any(repeats) {
        process.add(new);
    }
}

/// If the line names the kernel that failed, makes it the detail of the process's newest fault on a core.
pub fn name_kernel(line: &Line, process: &mut ProcessLog) {
    let Some(kernel) = value(line.body, &["fault kernel_name=", "fault op_name="]) else {
        return;
    };
    let is_on_a_core =
        |symptom: &&mut Symptom| matches!(symptom.cause(), Some(Cause::AiCoreError | Cause::AiCpuError));
    for symptom in process.symptoms.iter_mut().filter(is_on_a_core) {
        if let Event::Fault { meaning, .. } = &mut symptom.event
            && !meaning.contains(", in the kernel ")
        {
            *meaning = cut(&format!("{meaning}, in the kernel {kernel}"));
            symptom.detail = Some(line.kept()).filter(|detail| *detail != symptom.line);
        }
    }
}

fn allocator_state(message: &str) -> Option<AllocatorState> {
    let mut state = AllocatorState::default();
    let sizes =
        regex!(r"(allocate (?:more than )?|Requested size: )?([\d.]+) ?(bytes|KiB|MiB|GiB|TiB|EB) ?([a-z]*)");
    for size in sizes.captures_iter(message) {
        let power = match &size[3] {
            "KiB" => 10,
            "MiB" => 20,
            "GiB" => 30,
            "TiB" => 40,
            "EB" => 60,
            _ => 0,
        };
        let bytes = (captured::<f64>(size.get(2))? * (1u64 << power) as f64) as u64;
        match &size[4] {
            _ if size.get(1).is_some() => state.requested = bytes,
            "total" => state.total = Some(bytes),
            "already" => state.allocated = Some(bytes),
            "current" => state.active = Some(bytes),
            "free" => state.free = Some(bytes),
            "allowed" => state.allowed = Some(bytes),
            "reserved" => state.reserved = Some(bytes),
            _ => {}
        }
    }
    (state.requested > 0).then_some(state)
}
