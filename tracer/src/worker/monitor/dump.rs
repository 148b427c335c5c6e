//! Writes one dump: a trace of the last steps, and what `report` and `hang` say, as text and as JSON.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tracer_analysis::analysis::Report;
use tracer_analysis::merge::{Selection, TracePart, TraceWriter, WrittenTrace, merge};
use tracer_analysis::model::metrics::{Dump, MonitorMessage};
use tracer_analysis::model::text::printable;
use tracer_analysis::model::{
    CaptureOutcome, Category, Diagnostic, Notice, NoticeKind, Provenance, Slice, StepData, key,
};
use tracer_analysis::render;

use super::FlightRecorderSettings;
use crate::exporters::Directory;
use crate::target::Trainer;
use crate::worker::hang;

const WIDTH: usize = 100;
const LAST_COLLECTIVES: usize = 8;
const ENDINGS: [&str; 4] = [".pftrace", ".pftrace.partial", ".txt", ".json"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    SlowStep,
    Hang,
    Demand,
}

pub struct Subject {
    pub reason: Reason,
    /// What happened.
    pub text: String,
    pub ranks: Vec<(Trainer, Vec<StepData>)>,
    pub settings: FlightRecorderSettings,
}

impl Reason {
    fn name(self) -> &'static str {
        match self {
            Self::SlowStep => "slow-step",
            Self::Hang => "hang",
            Self::Demand => "demand",
        }
    }
}

impl Subject {
    pub fn write(self) -> MonitorMessage {
        self.try_to_write().map_or_else(
            |error| {
                MonitorMessage::Notice(Notice::warning(
                    NoticeKind::DumpFailed,
                    Diagnostic::of(&error).prefixed(format!("{}, but no dump was written", self.text)),
                ))
            },
            MonitorMessage::Dump,
        )
    }

    fn try_to_write(&self) -> Result<Dump> {
        let first = &self.ranks.first().context("the job has ended")?.0;
        let (host, directory) = (
            first.rank.host.clone(),
            Directory::open(&self.settings.directory)?,
        );
        directory.check_room()?;
        let prefix = format!(
            "npu-trace-dump-{}-",
            host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
        );
        let stem = format!(
            "{prefix}{}-{}",
            jiff::Zoned::now().strftime("%Y%m%d-%H%M%S%3f"),
            self.reason.name()
        );
        let (mut result, mut lines) = (
            json!({ "reason": self.reason.name(), "text": self.text }),
            vec![self.text.clone()],
        );
        let (mut text, mut files) = (self.text.clone(), Vec::new());

        if self.reason != Reason::SlowStep {
            let trainers: Vec<Trainer> = self.ranks.iter().map(|it| it.0.clone()).collect();
            let (look, answer) = hang::examine(|| hang::take_snapshot(&trainers), None, |_, _| true);
            result["hang"] = render::hang::json(
                &look,
                &answer,
                &CaptureOutcome {
                    notices: look.notices.clone(),
                    ..CaptureOutcome::default()
                },
            );
            result["last_collectives"] = self.ranks.iter().map(last_collectives).collect();
            lines.push(render::hang::text(&look, &answer, false, WIDTH));
            text += &format!(
                ": {}. {}",
                result["hang"]["verdict"].as_str().unwrap_or_default(),
                answer.text
            );
        }
        if self.ranks.iter().any(|(_, units)| !units.is_empty()) {
            let WrittenTrace {
                path,
                ranks,
                outcome: ending,
                ..
            } = self.trace(&directory, &stem)?;
            let report = Report::of(&ranks);
            (result["verdict"], result["findings"]) = (json!(report.verdict), json!(report.findings));
            result["notices"] = json!(ending.notices);
            lines.push(render::findings::lines(&report, ranks.len(), usize::MAX, true, WIDTH).join("\n"));
            lines.extend(
                ending
                    .notices
                    .iter()
                    .map(|it| format!("note: {}", printable(&it.diagnostic.text))),
            );
            if let Some(finding) = report
                .findings
                .first()
                .filter(|_| self.reason == Reason::SlowStep)
            {
                text += &format!(": {}", finding.text);
            }
            files.push(path.to_string_lossy().into());
        }
        for (ending, content) in [(".txt", lines.join("\n\n")), (".json", format!("{result:#}"))] {
            let name = format!("{stem}{ending}");
            writeln!(directory.append_to(&name)?, "{content}")?;
            files.push(directory.path.join(name).to_string_lossy().into());
        }
        make_room(&directory, &prefix, &stem, self.settings.max_bytes)?;
        Ok(Dump {
            host,
            job: first.job.name().into(),
            reason: self.reason.name().into(),
            text,
            files,
        })
    }

    /// The ranks were not started together, so they are lined up as separate captures would be: by their collectives.
    fn trace(&self, directory: &Directory, stem: &str) -> Result<WrittenTrace> {
        let options = [("dump".into(), self.text.clone())].into();
        let provenance = Provenance {
            tool_version: env!("CARGO_PKG_VERSION").into(),
            options,
        };
        let path = directory.path.join(format!("{stem}.pftrace"));
        let mut desk = TraceWriter::create(&path, self.settings.max_bytes, &provenance)?;
        let part = |(trainer, units): &(Trainer, Vec<StepData>)| {
            let file = desk.scratch_file()?;
            let mut own = TraceWriter::sending(Box::new(file.try_clone()?), u64::MAX, &provenance)?;
            let index = own.add_rank(trainer.rank.clone());
            units.iter().for_each(|unit| own.write(index, unit));
            own.finish(CaptureOutcome {
                notices: lack(units)
                    .map(|it| it.for_ranks([trainer.rank.rank]))
                    .into_iter()
                    .collect(),
                ..CaptureOutcome::default()
            })?;
            Ok(TracePart::new(trainer.rank.title(), file))
        };
        let parts: Result<Vec<TracePart>> = self.ranks.iter().map(part).collect();
        match parts.and_then(|parts| merge(&parts, &Selection::default())?.write(&mut desk)) {
            Ok(ending) => desk.finish(ending),
            Err(error) => {
                desk.discard();
                Err(error)
            }
        }
    }
}

fn lack(units: &[StepData]) -> Option<Notice> {
    let missing: u64 = units.iter().filter_map(|it| it.device).map(|it| it.missing).sum();
    if units.is_empty() {
        Some(Notice::warning(NoticeKind::LeftBehind, "it had given no step"))
    } else if missing > 0 {
        Some(Notice::warning(
            NoticeKind::DeviceRecordsMissing,
            format!("{missing} of the device's records are missing"),
        ))
    } else {
        units
            .iter()
            .all(|it| it.device.is_none())
            .then(|| Notice::note(NoticeKind::NoDeviceData, "the device was not recorded"))
    }
}

/// Those that finished. The ones that did not are in the process groups, which `hang` reads.
fn last_collectives((trainer, units): &(Trainer, Vec<StepData>)) -> Value {
    let mut all: Vec<&Slice> = units
        .iter()
        .flat_map(|it| &it.slices)
        .filter(|it| it.category == Category::Collective)
        .collect();
    all.sort_by_key(|it| it.end);
    let describe = |it: &&Slice| {
        let (communicator, sequence, bytes) = (
            it.text(key::COMMUNICATOR),
            it.number(key::SEQUENCE),
            it.number(key::BYTES),
        );
        json!({ "name": it.name, "communicator": communicator, "sequence": sequence, "bytes": bytes, "start_ns": it.start, "end_ns": it.end })
    };
    let last: Vec<Value> = all[all.len().saturating_sub(LAST_COLLECTIVES)..]
        .iter()
        .map(describe)
        .collect();
    json!({ "rank": trainer.rank.rank, "collectives": last })
}

/// The end of a dump's name as it was written. One that a user has added to is theirs.
fn is_time_and_reason(text: &str) -> bool {
    let is_number = |it: &str, digits| it.len() == digits && it.bytes().all(|it| it.is_ascii_digit());
    let reasons = [Reason::SlowStep, Reason::Hang, Reason::Demand].map(Reason::name);
    matches!(text.splitn(3, '-').collect::<Vec<_>>()[..],
        [day, time, reason] if is_number(day, 8) && is_number(time, 9) && reasons.contains(&reason))
}

/// Removes this host's oldest dumps, those of earlier runs too, until all fit. One that is too large by itself goes alone.
fn make_room(directory: &Directory, prefix: &str, newest: &str, max_bytes: u64) -> Result<()> {
    let mut dumps: BTreeMap<String, (SystemTime, u64)> = BTreeMap::new();
    for entry in fs::read_dir(directory.pinned(""))?.flatten() {
        let (name, Ok(metadata)) = (entry.file_name().to_string_lossy().into_owned(), entry.metadata())
        else {
            continue;
        };
        let is_ours = |stem: &&str| stem.strip_prefix(prefix).is_some_and(is_time_and_reason);
        if let Some(stem) = ENDINGS
            .iter()
            .find_map(|it| name.strip_suffix(it))
            .filter(is_ours)
        {
            dumps.entry(stem.into()).or_insert((metadata.modified()?, 0)).1 += metadata.len();
        }
    }
    let remove = |stem: &str| {
        ENDINGS
            .iter()
            .for_each(|it| _ = fs::remove_file(directory.pinned(&format!("{stem}{it}"))))
    };
    let mut total = dumps.remove(newest).map_or(0, |it| it.1);
    if total > max_bytes {
        remove(newest);
    }
    ensure!(
        total <= max_bytes,
        Diagnostic::new("it alone is larger than --max-size")
            .with_advice("Raise that, or lower --keep-steps.")
    );
    let mut older: Vec<_> = dumps.into_iter().collect();
    older.sort_by_key(|(_, (time, _))| *time);
    for (stem, (_, bytes)) in older.into_iter().rev() {
        total += bytes;
        if total > max_bytes {
            remove(&stem);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_that_a_user_has_renamed_is_not_removed_to_make_room() {
        let place = tempfile::tempdir().unwrap();
        let names = [
            "d-20260101-120000123-hang.txt",
            "d-20260101-120000123-hang-notes.txt",
        ];
        names
            .iter()
            .for_each(|name| fs::write(place.path().join(name), "text").unwrap());
        make_room(
            &Directory::open(place.path()).unwrap(),
            "d-",
            "d-20260102-120000123-hang",
            1,
        )
        .unwrap();
        assert_eq!(names.map(|name| place.path().join(name).exists()), [false, true]);
    }
}
