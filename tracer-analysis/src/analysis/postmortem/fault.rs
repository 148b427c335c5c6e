//! Decides whether a process failed by itself, or only because another did.

use crate::model::language::{phrase, tr};
use crate::model::logs::{
    AllocatorState, Cause, Event, Exception, ExitStatus, LogLine, LogTime, ProcessLog, Stage, Symptom,
};

/// A process that logs again this much later has outlived an error that can be caught.
const OUTLIVED_AFTER: LogTime = 120;
/// The words of exceptions that CANN causes. They report an earlier error, which has the cause.
const FROM_CANN: [&str; 7] = ["NPU", "ACL", "acl", "HCCL", "Hccl", "Inner error", "Ascend"];
/// The words of exceptions that a victim gets too, when it waits for its device.
const WHILE_WAITING: [&str; 6] = [
    "ynchroniz",
    "Sync stream",
    "Inner error",
    "507011",
    "507899",
    "AsyncCopy",
];

/// A failure of the process itself.
#[derive(Clone)]
pub struct Fault {
    pub cause: Cause,
    /// The rest of a sentence about the process.
    pub meaning: String,
    /// It is known to have ended the process, and no other process can have caused it.
    pub is_certain: bool,
    /// A traceback or an exit status shows that something went wrong, and not only a line of CANN.
    pub has_ended: bool,
    pub time: Option<LogTime>,
    pub evidence: Vec<LogLine>,
    pub allocator: Option<AllocatorState>,
}

impl Fault {
    pub fn of(log: &ProcessLog) -> Option<Self> {
        fatal_error(log)
            .or_else(|| exception(log))
            .or_else(|| exit(log))
            .or_else(|| Self::of_symptom(catchable_error(log)?))
    }

    pub fn of_symptom(symptom: &Symptom) -> Option<Self> {
        let Event::Fault {
            cause,
            meaning,
            is_fatal,
            allocator,
        } = &symptom.event
        else {
            return None;
        };
        Some(Self {
            cause: *cause,
            meaning: translated_meaning(meaning),
            is_certain: *is_fatal,
            has_ended: *is_fatal,
            time: symptom.time,
            evidence: symptom.lines(),
            allocator: allocator.as_deref().copied(),
        })
    }
}

fn current(log: &ProcessLog) -> impl DoubleEndedIterator<Item = &Symptom> {
    log.symptoms.iter().filter(|symptom| !symptom.is_outlived)
}

/// The waits that are surely for other ranks.
fn waits_for_others(log: &ProcessLog) -> impl Iterator<Item = &Symptom> {
    log.waits()
        .filter(|(_, wait)| wait.stage != Stage::Unknown)
        .map(|(symptom, _)| symptom)
}

fn is_before(first: &Symptom, second: &Symptom) -> bool {
    match first.time.zip(second.time) {
        Some((first, second)) => first + 1 < second,
        None => first.line.file == second.line.file && first.line.line < second.line.line,
    }
}

fn fatal_error(log: &ProcessLog) -> Option<Fault> {
    let is_own = |symptom: &&Symptom| match symptom.event {
        Event::Fault { is_fatal: false, .. } => false,
        // A time-out tears down the kernels that follow it.
        Event::Fault {
            cause: Cause::AiCoreError,
            ..
        } => !waits_for_others(log).any(|wait| is_before(wait, symptom)),
        // The AI CPU runs collectives too, and reports their time-outs as its own exception.
        Event::Fault {
            cause: Cause::AiCpuError,
            ..
        } => waits_for_others(log).all(|wait| is_before(symptom, wait)),
        Event::Fault { cause, .. } => !matches!(cause, Cause::Stopped | Cause::Exit),
        _ => false,
    };
    let errors = current(log).filter(is_own);
    Fault::of_symptom(errors.min_by_key(|symptom| (symptom.cause(), symptom.detail.is_none()))?)
}

/// The newest error that a job can catch, unless the process is seen to go on. One with figures is preferred.
pub fn catchable_error(log: &ProcessLog) -> Option<&Symptom> {
    let is_recent = |symptom: &&Symptom| {
        let times = symptom.time.zip(log.last_time);
        times.is_none_or(|(time, last)| last - time <= OUTLIVED_AFTER)
    };
    catchable_errors(log).filter(is_recent).max_by_key(has_figures)
}

/// All errors that a job can catch.
pub fn catchable_errors(log: &ProcessLog) -> impl DoubleEndedIterator<Item = &Symptom> {
    current(log).filter(|symptom| {
        matches!(symptom.event, Event::Fault { is_fatal: false, cause, .. } if cause != Cause::Stopped)
    })
}

fn has_figures(symptom: &&Symptom) -> bool {
    matches!(
        symptom.event,
        Event::Fault {
            allocator: Some(_),
            ..
        }
    )
}

fn exception(log: &ProcessLog) -> Option<Fault> {
    let on_its_line = |raised: &Symptom| {
        let line = raised.line.clone();
        current(log).filter(move |other| other.line == line && other.exception().is_none())
    };
    let is_own = |raised: &&Symptom| {
        let is_passed_on =
            |other: &Symptom| other.event == Event::Relay || other.cause() == Some(Cause::Stopped);
        // Only a collective that Python called afterwards, or the watchdog, can time out after an own exception.
        let is_later_call = |wait: &Symptom| {
            let is_call = wait
                .wait()
                .is_some_and(|wait| wait.operation.is_some() && wait.tag.is_none());
            is_call && wait.line.file == raised.line.file && wait.line.line > raised.line.line
        };
        !on_its_line(raised).any(is_passed_on) && waits_for_others(log).all(is_later_call)
    };
    let mut exceptions = current(log).filter(|symptom| symptom.exception().is_some());
    let raised = exceptions.rfind(is_own)?;
    let Exception {
        text,
        location,
        is_uncaught,
        is_from_main,
    } = raised.exception()?;

    let has_words = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let is_wait = on_its_line(raised).any(|other| other.wait().is_some());
    let reported_error = catchable_error(log).filter(|_| has_words(&FROM_CANN) || is_wait);
    let explanation = on_its_line(raised).filter(|other| other.cause().is_some());
    let explanation = reported_error
        .into_iter()
        .chain(explanation)
        .max_by_key(has_figures);
    let waits_for_device = log.waits().any(|(_, wait)| wait.stage == Stage::Unknown);
    if explanation.is_none() && (is_wait || waits_for_device && (has_words(&FROM_CANN) || !is_uncaught)) {
        return None;
    }

    let mut fault = explanation.and_then(Fault::of_symptom).unwrap_or(Fault {
        cause: Cause::PythonException,
        meaning: tr!("raised {text}", text),
        is_certain: false,
        has_ended: false,
        time: log.exit().and_then(|(exit, _)| exit.time),
        evidence: Vec::new(),
        allocator: None,
    });
    if let Some(location) = location {
        fault.meaning = tr!(
            "{meaning}, in {location}",
            meaning = fault.meaning.trim_end_matches(['.', ' ']),
            location
        );
    }
    let own_lines = raised.lines();
    fault.evidence.retain(|line| !own_lines.contains(line));
    fault.evidence.extend(own_lines);
    // A kernel that communicates also times out when a peer is missing.
    let may_be_victim = match fault.cause {
        Cause::AiCoreError | Cause::AiCpuError => true,
        Cause::PythonException => has_words(&WHILE_WAITING),
        _ => false,
    };
    let has_failed = log.exit().is_some() && !log.has(&Event::StoppedByLauncher);
    fault.has_ended = true;
    fault.is_certain = (*is_uncaught || *is_from_main || has_failed) && !may_be_victim;
    Some(fault)
}

fn exit(log: &ProcessLog) -> Option<Fault> {
    let was_stopped =
        log.has(&Event::StoppedByLauncher) || current(log).any(|known| known.cause() == Some(Cause::Stopped));
    if was_stopped || log.has(&Event::Relay) || log.waits().next().is_some() {
        return None;
    }
    let Some((symptom, status)) = log.exit() else {
        let died = current(log).find(|symptom| symptom.cause() == Some(Cause::Exit))?;
        return Fault::of_symptom(died);
    };
    let mut fault = Fault {
        cause: match status {
            ExitStatus::Code(_) => Cause::Exit,
            ExitStatus::Signal(_) => Cause::Signal,
        },
        meaning: status.to_string(),
        // A victim ends in these ways too, and its own words may be in a file that is missing.
        is_certain: !matches!(
            status,
            ExitStatus::EXCEPTION | ExitStatus::ABORTED | ExitStatus::TERMINATED
        ),
        has_ended: true,
        time: symptom.time,
        evidence: symptom.lines(),
        allocator: None,
    };
    if !fault.is_certain
        && let Some(mut error) = catchable_error(log).and_then(Fault::of_symptom)
    {
        error.evidence.append(&mut fault.evidence);
        error.has_ended = true;
        return Some(error);
    }
    Some(fault)
}

/// The logs were read in English, perhaps on another host. Two kinds of meaning end with words from the log.
fn translated_meaning(meaning: &str) -> String {
    if let Some((meaning, kernel)) = meaning.split_once(", in the kernel ") {
        tr!(
            "{meaning}, in the kernel {kernel}",
            meaning = phrase(meaning),
            kernel
        )
    } else if let Some(reason) = meaning.strip_prefix("was cancelled by Slurm, due to ") {
        tr!("was cancelled by Slurm, due to {reason}", reason)
    } else {
        phrase(meaning).into()
    }
}
