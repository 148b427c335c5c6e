//! The result of `postmortem`, for programs.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::analysis::postmortem::Run;
use crate::model::Notice;
use crate::model::logs::LogTime;

/// The answer for the chosen run, and a line about each run.
pub fn json(runs: &[Run], chosen: usize, notices: &[Notice]) -> Value {
    let run_json = |(position, run): (usize, &Run)| {
        json!({
            "run": position + 1,
            "start": run.start.and_then(local_time),
            "end": run.end.and_then(local_time),
            "processes": run.processes,
            "verdict": run.postmortem.verdict,
            "cause": run.postmortem.cause,
        })
    };
    let mut result = json!(runs[chosen].postmortem);
    result["run"] = json!(chosen + 1);
    result["runs"] = runs.iter().enumerate().map(run_json).collect();
    result["complete"] = json!(notices.iter().all(|notice| !notice.incomplete));
    result["notices"] = json!(notices);
    result
}

/// A time as its host's clock showed it.
pub fn local_time(time: LogTime) -> Option<String> {
    Some(Timestamp::from_second(time).ok()?.strftime("%F %T").to_string())
}
