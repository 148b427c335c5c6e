//! Gives each Python exception in a console to its process.

use super::console::{ConsoleReader, Voice};
use super::faults;
use super::fields::{Line, captured, regex};
use super::place::Place;
use super::prefix::{Prefixed, Speaker};
use super::signatures::{self, Sign};
use super::traceback::Raised;
use crate::model::logs::{Event, Peer, ProcessLog, Stage};

/// Exceptions that code uses to choose its way. One that is being handled did not cause the next.
const CONTROL_FLOW: [&str; 5] = [
    "StopIteration",
    "KeyError",
    "Empty",
    "TimeoutError",
    "AttributeError",
];

impl ConsoleReader {
    pub(super) fn add_exception(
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
