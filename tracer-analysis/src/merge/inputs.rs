//! What the user names to be read: traces of ours, other profilers' captures, or directories of either.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Result, bail};

use super::{Selection, SummaryBuilder, TracePart, merge};
use crate::analysis::{RankSummary, Summary};
use crate::formats::fs::is_same_file;
use crate::formats::import::{self, Capture, Detail, Input, Source};
use crate::formats::perfetto::Writer;
use crate::model::{
    CaptureOutcome, Diagnose, Diagnostic, Notice, NoticeKind, Provenance, RangeSet, Rank, StepData,
};

/// Each holds a whole rank's capture in memory.
const MAX_READERS: usize = 8;

#[derive(Default)]
pub struct Inputs {
    traces: Vec<(PathBuf, File)>,
    sources: Vec<Source>,
    passed_over: Vec<Notice>,
    /// A named directory holds the output as one of its captures.
    pub holds_output: bool,
}

/// An imported rank, with what has been made of its units.
struct Imported<'a, T> {
    path: &'a Path,
    rank: Rank,
    notices: Vec<Notice>,
    made: T,
}

/// Whether it lies in the directory for exports, where that is one below the named one.
fn is_earlier_export(source: &Source, output: &Path, named: &Path) -> bool {
    let mut above = source
        .path
        .ancestors()
        .skip(1)
        .take_while(|it| *it != named && it.starts_with(named));
    above.any(|it| is_same_file(it, output)) && source.is_export()
}

impl Inputs {
    /// An earlier `output` that lies in a named directory is passed over.
    pub fn find(paths: &[PathBuf], output: Option<&Path>) -> Result<Self> {
        let mut this = Self::default();
        for named in paths {
            let is_wanted = |path: &Path| {
                path == named || path.is_dir() || !output.is_some_and(|output| is_same_file(path, output))
            };
            let (inputs, passed_over) = import::find(named)?;
            this.passed_over.extend(passed_over);
            for input in inputs {
                match input {
                    Input::Foreign(source)
                        if output.is_some_and(|it| is_earlier_export(&source, it, named)) => {}
                    _ if !is_wanted(input.path()) => this.holds_output = true,
                    Input::Trace(path, file) => this.traces.push((path, file)),
                    Input::Foreign(source) => this.sources.push(source),
                }
            }
        }
        if this.paths().next().is_none() {
            bail!(
                Diagnostic::new(format!("{} holds nothing but the output", paths[0].display()))
                    .with_advice("Name the captures to read.")
            );
        }
        Ok(this)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.traces
            .iter()
            .map(|(path, _)| &**path)
            .chain(self.sources.iter().map(|source| &*source.path))
    }

    /// For merging. Each imported rank becomes a trace with no name.
    pub fn into_parts(self) -> Result<Vec<TracePart>> {
        let (imported, mut notices) = self.import(Detail::Everything, |rank, units| {
            spool(rank, units).diagnose(|| {
                Diagnostic::new("cannot write a temporary file")
                    .with_advice("Set TMPDIR to a directory with room.")
            })
        })?;
        let part = |path: &Path, file| TracePart::new(path.display().to_string(), file);
        let mut parts: Vec<TracePart> = imported
            .into_iter()
            .map(
                |Imported {
                     path,
                     rank,
                     notices: own,
                     made,
                 }| {
                    let ending = CaptureOutcome {
                        notices: own.into_iter().chain(notices.drain(..)).collect(),
                        ..CaptureOutcome::default()
                    };
                    TracePart {
                        is_agreed: true,
                        outcome: ending,
                        rank: Some(rank),
                        ..part(path, made)
                    }
                },
            )
            .collect();
        parts.extend(self.traces.into_iter().map(|(path, file)| part(&path, file)));
        // With no imported rank to carry them.
        parts
            .iter_mut()
            .take(1)
            .for_each(|part| part.outcome.notices.append(&mut notices));
        Ok(parts)
    }

    /// In order of rank. Another profiler's steps have the job's own numbers, so its ranks need no lining up.
    pub fn summarize(self, cut: &Selection) -> Result<(Vec<RankSummary>, CaptureOutcome)> {
        if !self.traces.is_empty() {
            let (parts, mut tally) = (self.into_parts()?, SummaryBuilder::default());
            let mut ending = merge(&parts, cut)?.write(&mut tally)?;
            tally.conclude(&mut ending);
            return Ok((tally.into_ranks(), ending));
        }
        let (mut imported, notices) = self.import(Detail::Figures, |_, units| {
            let mut summary = Summary::default();
            units
                .iter()
                .filter(|unit| cut.keeps_step(unit.step))
                .for_each(|unit| summary.add(unit));
            Ok((
                summary,
                units.iter().filter_map(|unit| unit.step).collect::<Vec<_>>(),
            ))
        })?;
        let ranks = imported.iter().map(|it| it.rank.rank.into()).collect();
        imported.retain(|it| cut.keeps(it.rank.rank));
        let mut ending = CaptureOutcome {
            notices,
            ..CaptureOutcome::default()
        };
        ending.notices.extend(cut.check(
            ranks,
            imported.iter().flat_map(|it| it.made.1.iter().copied()).collect(),
        )?);
        let summary = |Imported {
                           rank,
                           notices,
                           made: (summary, _),
                           ..
                       }| {
            ending.merge(CaptureOutcome {
                notices,
                ..CaptureOutcome::default()
            });
            RankSummary { rank, summary }
        };
        Ok((imported.into_iter().map(summary).collect(), ending))
    }

    /// Reads the sources side by side. One that cannot be read becomes a notice, unless none can.
    fn import<T: Send>(
        &self,
        detail: Detail,
        make: impl Fn(&Rank, &[StepData]) -> Result<T> + Sync,
    ) -> Result<(Vec<Imported<'_, T>>, Vec<Notice>)> {
        let read = |index: usize| -> Option<(usize, Result<Vec<Imported<T>>>)> {
            let source = self.sources.get(index)?;
            let one = |Capture { rank, units, notices }| {
                Ok(Imported {
                    made: make(&rank, &units)?,
                    path: &source.path,
                    rank,
                    notices,
                })
            };
            Some((
                index,
                source
                    .read(detail)
                    .and_then(|captures| captures.into_iter().map(one).collect()),
            ))
        };
        let next = AtomicUsize::new(0);
        let work = || std::iter::from_fn(|| read(next.fetch_add(1, Ordering::Relaxed))).collect::<Vec<_>>();
        let readers = thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MAX_READERS)
            .min(self.sources.len());
        let outcomes: BTreeMap<usize, _> = thread::scope(|scope| {
            let others: Vec<_> = (1..readers)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            work()
                .into_iter()
                .chain(others.into_iter().flat_map(|it| it.join().unwrap_or_default()))
                .collect()
        });

        let (mut imported, mut errors) = (Vec::new(), Vec::new());
        outcomes
            .into_values()
            .for_each(|outcome| outcome.map_or_else(|error| errors.push(error), |it| imported.extend(it)));
        if imported.is_empty() && !errors.is_empty() {
            return Err(errors.swap_remove(0));
        }
        let mut notices: Vec<Notice> = errors
            .iter()
            .map(|error| Notice::warning(NoticeKind::RankUnreadable, Diagnostic::of(error)))
            .collect();
        notices.extend(self.passed_over.iter().cloned());
        notices.extend(number_ranks(&mut imported)?);
        Ok((imported, notices))
    }
}

fn spool(rank: &Rank, units: &[StepData]) -> std::io::Result<File> {
    let file = tempfile::tempfile()?;
    let provenance = Provenance {
        tool_version: env!("CARGO_PKG_VERSION").into(),
        ..Provenance::default()
    };
    let mut writer = Writer::new(BufWriter::new(file.try_clone()?), &provenance)?;
    writer.set_behind(true);
    let id = writer.add_rank(rank, units.first().map_or(0, |unit| unit.start))?;
    units.iter().try_for_each(|unit| writer.write_unit(id, unit))?;
    writer.flush().map(|()| file)
}

/// Gives the captures that name no rank the lowest free numbers, and sorts all by rank.
fn number_ranks<T>(imported: &mut [Imported<T>]) -> Result<Vec<Notice>> {
    let mut taken: BTreeMap<u32, &Path> = BTreeMap::new();
    for it in imported.iter().filter(|it| !it.rank.is_rank_inferred) {
        if let Some(other) = taken.insert(it.rank.rank, it.path) {
            bail!(
                Diagnostic::new(format!(
                    "rank {} is in both {} and {}",
                    it.rank.rank,
                    other.display(),
                    it.path.display()
                ))
                .with_advice(
                    "They are two captures. Name one of them, or hold them against each other with compare."
                )
            );
        }
    }
    imported.sort_by(|a, b| (&a.rank.host, a.rank.device).cmp(&(&b.rank.host, b.rank.device)));
    let (unnamed, free) = (
        imported.iter_mut().filter(|it| it.rank.is_rank_inferred),
        (0..).filter(|it| !taken.contains_key(it)),
    );
    let mut numbered = BTreeSet::new();
    for (it, number) in unnamed.zip(free) {
        (it.rank.rank, it.rank.is_rank_inferred) = (number, false);
        numbered.insert(number);
    }
    imported.sort_by_key(|it| it.rank.rank);
    imported.iter_mut().for_each(|it| {
        it.notices
            .iter_mut()
            .for_each(|notice| notice.ranks = [it.rank.rank].into())
    });

    let mut notices = Vec::new();
    if let [first, .., last] = &imported[..] {
        let text = "the capture names no rank, so they are numbered in the order of hosts, devices and files";
        notices.extend(
            (!numbered.is_empty()).then(|| Notice::note(NoticeKind::RanksNumbered, text).for_ranks(numbered)),
        );
        let size = imported
            .iter()
            .filter_map(|it| it.rank.world_size)
            .max()
            .unwrap_or(0)
            .max(last.rank.rank.saturating_add(1));
        let absent = RangeSet::of_ranges([(0, u64::from(size) - 1)])
            .without(&imported.iter().map(|it| it.rank.rank.into()).collect());
        let place = first
            .path
            .parent()
            .filter(|it| !it.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        let text = format!(
            "{} has no capture of {}",
            place.display(),
            absent.labelled("rank")
        );
        notices.extend((!absent.is_empty()).then(|| {
            Notice::note(NoticeKind::RanksAbsent, text)
                .with_advice("A slow rank among those that are missing cannot be named.")
        }));
    }
    Ok(notices)
}
