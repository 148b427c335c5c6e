//! Writes one dump: a trace of the last steps, and what `report`, `hang` and `postmortem` say, as text and as JSON.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tracer_analysis::analysis::hang::HangVerdict;
use tracer_analysis::analysis::postmortem::Run;
use tracer_analysis::merge::{Selection, TracePart, TraceWriter, WrittenTrace, merge};
use tracer_analysis::model::metrics::{Dump, DumpReason, MonitorMessage};
use tracer_analysis::model::text::printable;
use tracer_analysis::model::{
    CaptureOutcome, Category, Diagnostic, Notice, NoticeKind, Provenance, Slice, StepData, key,
};
use tracer_analysis::render;

use super::deaths;
use super::dump_files::DumpFiles;
use super::event::MonitorEvent;
use super::settings::FlightRecorderSettings;
use crate::os::threads;
use crate::target::Trainer;
use crate::worker::hang;
use crate::worker::logs::{self, TrainerLogs};

/// The width of the text file, in columns.
const TEXT_WIDTH: usize = 100;
/// How many of each rank's newest collectives the JSON file lists.
const MAX_LISTED_COLLECTIVES: usize = 8;

/// All that is needed to write a dump of one job. It owns its data, so that another thread can write it.
pub(super) struct DumpInput {
    pub reason: DumpReason,
    /// What happened, such as which step was slow.
    pub description: String,
    /// A rank has exited with an unknown status, so the dump is written only if the logs show a failure.
    pub needs_failure: bool,
    pub ranks: Vec<RankSteps>,
    pub settings: FlightRecorderSettings,
}

/// One rank's part of a dump.
pub(super) struct RankSteps {
    pub trainer: Trainer,
    pub logs: TrainerLogs,
    pub steps: Vec<StepData>,
}

/// What a dump says, while it is being put together.
struct DumpContents {
    /// The one line that the monitor prints.
    headline: String,
    /// The paragraphs of the text file.
    paragraphs: Vec<String>,
    json: Value,
}

impl DumpInput {
    /// Writes the dump. Returns the event that announces it, or that says why there is none.
    pub fn write(&self) -> MonitorEvent {
        report_outcome(&self.description, || self.write_files())
    }

    fn write_files(&self) -> Result<MonitorEvent> {
        let first = &self.ranks.first().context("the job has ended")?.trainer;
        let mut contents = DumpContents {
            headline: self.description.clone(),
            paragraphs: vec![self.description.clone()],
            json: json!({ "reason": self.reason.name(), "text": self.description }),
        };
        let mut paths: Vec<PathBuf> = Vec::new();

        if self.reason == DumpReason::Death {
            let ranks: Vec<_> = self
                .ranks
                .iter()
                .map(|rank| (&rank.trainer, &rank.logs))
                .collect();
            let run = deaths::examine(&ranks)?;
            if self.needs_failure && !deaths::is_failure(&run) {
                return Ok(MonitorEvent::FoundNoFailure);
            }
            add_postmortem(&mut contents, run);
        } else if self.reason != DumpReason::SlowStep {
            let verdict = self.add_hang_diagnosis(&mut contents);
            if self.reason == DumpReason::Hang && verdict == HangVerdict::Idle {
                return Ok(MonitorEvent::FoundIdle(first.job.clone()));
            }
        }
        let files = DumpFiles::new(&self.settings.directory, &first.rank.host, self.reason)?;
        if self.ranks.iter().any(|rank| !rank.steps.is_empty()) {
            let trace = self.write_trace(&files.path(".pftrace"))?;
            self.add_report(&mut contents, &trace);
            paths.push(trace.path);
        }
        paths.push(files.write(".txt", &contents.paragraphs.join("\n\n"))?);
        paths.push(files.write(".json", &format!("{:#}", contents.json))?);
        files.enforce_size_limit(self.settings.max_bytes)?;
        Ok(MonitorEvent::DumpEnded(MonitorMessage::Dump(Dump {
            host: first.rank.host.clone(),
            job: first.job.name().into(),
            reason: self.reason,
            text: contents.headline,
            files: paths.iter().map(|path| path.to_string_lossy().into()).collect(),
        })))
    }

    /// Examines the job as `hang` does, which takes a few seconds.
    fn add_hang_diagnosis(&self, contents: &mut DumpContents) -> HangVerdict {
        let trainers: Vec<Trainer> = self.ranks.iter().map(|rank| rank.trainer.clone()).collect();
        let (snapshot, mut diagnosis) = hang::examine(|| hang::take_snapshot(&trainers), None, |_, _| true);
        if diagnosis.needs_logs() {
            diagnosis = diagnosis.with_logs(&snapshot, &logs::read_running(&trainers).unwrap_or_default());
        }
        let outcome = CaptureOutcome {
            notices: snapshot.notices.clone(),
            ..CaptureOutcome::default()
        };
        let hang_json = render::hang::json(&snapshot, &diagnosis, &outcome);
        let verdict = hang_json["verdict"].as_str().unwrap_or_default();
        contents.headline += &format!(": {verdict}. {}", diagnosis.text);
        contents
            .paragraphs
            .push(render::hang::text(&snapshot, &diagnosis, false, TEXT_WIDTH));
        contents.json["hang"] = hang_json;
        contents.json["last_collectives"] = self.ranks.iter().map(RankSteps::last_collectives).collect();
        diagnosis.verdict
    }

    fn add_report(&self, contents: &mut DumpContents, trace: &WrittenTrace) {
        let report = trace.report();
        contents.json["verdict"] = json!(report.verdict);
        contents.json["findings"] = json!(report.findings);
        contents.json["notices"] = json!(trace.outcome.notices);
        let findings = render::findings::lines(report, trace.ranks.len(), usize::MAX, true, TEXT_WIDTH);
        contents.paragraphs.push(findings.join("\n"));
        for notice in &trace.outcome.notices {
            contents
                .paragraphs
                .push(format!("note: {}", printable(&notice.diagnostic.text)));
        }
        if self.reason == DumpReason::SlowStep
            && let Some(finding) = report.findings.first()
        {
            contents.headline += &format!(": {}", finding.text);
        }
    }

    /// The ranks' captures did not start together. So they are merged as separate traces would be, which aligns their
    /// steps by their collectives.
    fn write_trace(&self, path: &Path) -> Result<WrittenTrace> {
        let provenance = Provenance {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            options: [("dump".into(), self.description.clone())].into(),
        };
        let mut writer = TraceWriter::create(path, self.settings.max_bytes, &provenance)?;
        let parts: Result<Vec<TracePart>> = self
            .ranks
            .iter()
            .map(|rank| rank.write_scratch_trace(&writer, &provenance))
            .collect();
        match parts.and_then(|parts| merge(&parts, &Selection::default())?.write(&mut writer)) {
            Ok(outcome) => writer.finish(outcome),
            Err(error) => {
                writer.discard();
                Err(error)
            }
        }
    }
}

impl RankSteps {
    /// Writes a trace of this rank alone, in a temporary file beside the merged trace.
    fn write_scratch_trace(&self, merged: &TraceWriter, provenance: &Provenance) -> Result<TracePart> {
        let rank = &self.trainer.rank;
        let file = merged.scratch_file()?;
        let mut writer = TraceWriter::streaming_to(Box::new(file.try_clone()?), u64::MAX, provenance)?;
        let index = writer.add_rank(rank.clone());
        for step in &self.steps {
            writer.write(index, step);
        }
        let notice = self.missing_data().map(|notice| notice.for_ranks([rank.rank]));
        writer.finish(CaptureOutcome {
            notices: notice.into_iter().collect(),
            ..CaptureOutcome::default()
        })?;
        Ok(TracePart::new(rank.title(), file))
    }

    fn missing_data(&self) -> Option<Notice> {
        let missing: u64 = self
            .steps
            .iter()
            .filter_map(|step| step.device)
            .map(|device| device.missing)
            .sum();
        if self.steps.is_empty() {
            Some(Notice::warning(NoticeKind::LeftBehind, "it had given no step"))
        } else if missing > 0 {
            let text = format!("{missing} of the device's records are missing");
            Some(Notice::warning(NoticeKind::DeviceRecordsMissing, text))
        } else if self.steps.iter().all(|step| step.device.is_none()) {
            Some(Notice::note(
                NoticeKind::NoDeviceData,
                "the device was not recorded",
            ))
        } else {
            None
        }
    }

    /// The newest collectives that finished. Unfinished ones are in the process groups, which `hang` reads.
    fn last_collectives(&self) -> Value {
        let slices = self.steps.iter().flat_map(|step| &step.slices);
        let mut collectives: Vec<&Slice> = slices
            .filter(|slice| slice.category == Category::Collective)
            .collect();
        collectives.sort_by_key(|collective| collective.end);
        let skipped = collectives.len().saturating_sub(MAX_LISTED_COLLECTIVES);
        let newest: Vec<Value> = collectives
            .into_iter()
            .skip(skipped)
            .map(collective_json)
            .collect();
        json!({ "rank": self.trainer.rank.rank, "collectives": newest })
    }
}

fn add_postmortem(contents: &mut DumpContents, run: Run) {
    contents.headline += &format!(". {}", run.postmortem.text);
    let runs = [run];
    contents
        .paragraphs
        .push(render::postmortem::text(&runs, 0, TEXT_WIDTH));
    contents.json["postmortem"] = render::postmortem::json(&runs, 0, &[]);
}

fn collective_json(collective: &Slice) -> Value {
    json!({
        "name": collective.name,
        "communicator": collective.text(key::COMMUNICATOR),
        "sequence": collective.number(key::SEQUENCE),
        "bytes": collective.number(key::BYTES),
        "start_ns": collective.start,
        "end_ns": collective.end,
    })
}

/// The monitor neither ends nor starts another dump until it has this message, so even a panic must give one.
fn report_outcome(description: &str, write: impl FnOnce() -> Result<MonitorEvent>) -> MonitorEvent {
    match threads::catch_panic(write) {
        Ok(event) => event,
        Err(error) => {
            let diagnostic =
                Diagnostic::of(&error).prefixed(format!("{description}, but no dump was written"));
            MonitorEvent::DumpEnded(MonitorMessage::Notice(Notice::warning(
                NoticeKind::DumpFailed,
                diagnostic,
            )))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_while_writing_becomes_a_notice() {
        let MonitorEvent::DumpEnded(MonitorMessage::Notice(notice)) =
            report_outcome("asked for", || panic!("a bug"))
        else {
            panic!("no failure was reported")
        };
        assert_eq!(notice.kind, NoticeKind::DumpFailed);
        assert_eq!(
            notice.diagnostic.text,
            "asked for, but no dump was written: internal error: a bug"
        );
    }
}
