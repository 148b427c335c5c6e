//! Reads other profilers' captures side by side, and gives each of their ranks a number.

use std::collections::BTreeSet;
use std::iter;
use std::path::Path;

use anyhow::{Context, Result};

use super::rounds::{CaptureOutline, PlannedCapture, RankCapture, Renumbering, plan_joins};
use crate::formats::import::{Detail, ForeignCapture, RankStream};
use crate::formats::parallel::map_in_parallel;
use crate::model::{Diagnostic, Notice, NoticeKind, RangeSet, Rank, StepData};

/// The ranks of all captures that could be read.
pub struct Imports<'a, T> {
    /// In order of rank.
    pub ranks: Vec<ReducedRank<'a, T>>,
    /// The notices that are not about one capture's content.
    pub notices: Vec<Notice>,
}

/// An imported rank whose steps have been reduced to something smaller, such as a summary or a file.
pub struct ReducedRank<'a, T> {
    pub path: &'a Path,
    pub rank: Rank,
    pub notices: Vec<Notice>,
    pub reduced: T,
}

/// The steps of one rank, in order of time.
pub type Steps<'s> = &'s mut dyn Iterator<Item = StepData>;

/// One rank of one capture, after its first reading.
struct FirstReading<'a, T> {
    imported: ReducedRank<'a, T>,
    capture: &'a ForeignCapture,
    /// The rank's index among those of its capture.
    position: usize,
    outline: CaptureOutline,
}

/// Reads the captures, and calls `reduce` on each rank as soon as it is read.
///
/// A capture that cannot be read becomes a notice, unless none can. `passed_over` joins the notices.
pub fn import_all<'a, T: Send>(
    captures: &'a [ForeignCapture],
    passed_over: Vec<Notice>,
    detail: Detail,
    reduce: impl Fn(&Rank, Steps) -> Result<T> + Sync,
) -> Result<Imports<'a, T>> {
    let results = map_in_parallel(captures, |capture| -> Result<Vec<_>> {
        let mut readings = Vec::new();
        for (position, mut stream) in capture.read(detail)?.into_iter().enumerate() {
            let mut outline = CaptureOutline::default();
            let rank_so_far = stream.rank.clone();
            let reduced = reduce(
                &rank_so_far,
                &mut stream.by_ref().inspect(|step| outline.add(step)),
            )?;
            let (rank, notices) = stream.finish()?;
            let imported = ReducedRank {
                path: &capture.path,
                reduced,
                rank,
                notices,
            };
            readings.push(FirstReading {
                imported,
                capture,
                position,
                outline,
            });
        }
        Ok(readings)
    });
    let mut readings = Vec::new();
    let mut errors = Vec::new();
    for result in results {
        match result {
            Ok(read) => readings.extend(read),
            Err(error) => errors.push(error),
        }
    }
    if readings.is_empty() && !errors.is_empty() {
        return Err(errors.swap_remove(0));
    }

    let mut notices: Vec<Notice> = errors
        .iter()
        .map(|error| Notice::warning(NoticeKind::RankUnreadable, Diagnostic::of(error)))
        .collect();
    notices.extend(passed_over);
    let mut ranks = join_captures(readings, detail, reduce, &mut notices)?;
    notices.extend(number_ranks(&mut ranks));
    notices.extend(absent_ranks(&ranks));
    Ok(Imports { ranks, notices })
}

/// Returns one rank for each process.
///
/// Which captures belong together is known only once all have been read. If any do, all are read a second time.
fn join_captures<'a, T: Send>(
    readings: Vec<FirstReading<'a, T>>,
    detail: Detail,
    reduce: impl Fn(&Rank, Steps) -> Result<T> + Sync,
    notices: &mut Vec<Notice>,
) -> Result<Vec<ReducedRank<'a, T>>> {
    let captures: Vec<RankCapture> = readings.iter().map(FirstReading::as_capture).collect();
    let Some(plan) = plan_joins(&captures)? else {
        return Ok(readings.into_iter().map(|reading| reading.imported).collect());
    };
    notices.push(plan.notice);
    let readings: Vec<_> = readings.into_iter().map(FirstReading::without_result).collect();
    let ranks = map_in_parallel(&plan.processes, |planned| {
        read_process(&readings, planned, detail, &reduce)
    });
    ranks.into_iter().collect()
}

/// Reads the captures of one process one after another, so that only one is in memory.
fn read_process<'a, T>(
    readings: &[FirstReading<'a, ()>],
    planned: &[PlannedCapture],
    detail: Detail,
    reduce: impl Fn(&Rank, Steps) -> Result<T>,
) -> Result<ReducedRank<'a, T>> {
    let first = &readings[planned[0].index].imported;
    let mut rank = first.rank.clone();
    let mut notices = Vec::new();
    for PlannedCapture { index, .. } in planned {
        let imported = &readings[*index].imported;
        rank.absorb(&imported.rank);
        notices.extend(imported.notices.iter().cloned());
    }
    let mut failure = None;
    let mut planned = planned.iter();
    let mut current: Option<(RankStream, Renumbering)> = None;
    let mut next_step = || -> Result<Option<StepData>> {
        loop {
            if let Some((stream, renumbering)) = &mut current
                && let Some(step) = stream.next()
            {
                return Ok(Some(renumbering.apply(step)));
            }
            current.take().map(|(stream, _)| stream.finish()).transpose()?;
            let Some(PlannedCapture { index, renumbering }) = planned.next() else {
                return Ok(None);
            };
            current = Some((readings[*index].read_again(detail)?, *renumbering));
        }
    };
    let mut steps = iter::from_fn(|| next_step().map_err(|error| failure = Some(error)).ok()?).fuse();
    let reduced = reduce(&rank, &mut steps)?;
    if let Some(error) = failure {
        return Err(error);
    }
    Ok(ReducedRank {
        path: first.path,
        rank,
        notices,
        reduced,
    })
}

impl<'a, T> FirstReading<'a, T> {
    fn as_capture(&self) -> RankCapture<'_> {
        RankCapture {
            path: self.imported.path,
            rank: &self.imported.rank,
            outline: &self.outline,
        }
    }

    fn without_result(self) -> FirstReading<'a, ()> {
        FirstReading {
            imported: ReducedRank {
                path: self.imported.path,
                rank: self.imported.rank,
                notices: self.imported.notices,
                reduced: (),
            },
            capture: self.capture,
            position: self.position,
            outline: self.outline,
        }
    }

    fn read_again(&self, detail: Detail) -> Result<RankStream> {
        let stream = self.capture.read(detail)?.into_iter().nth(self.position);
        stream.with_context(|| format!("{} changed while it was read", self.capture.path.display()))
    }
}

/// Gives the captures that name no rank the lowest free numbers, and sorts all by rank. Returns a notice if that matters.
fn number_ranks<T>(ranks: &mut [ReducedRank<T>]) -> Option<Notice> {
    let named = ranks.iter().filter(|imported| !imported.rank.is_rank_inferred);
    let taken: BTreeSet<u32> = named.map(|imported| imported.rank.rank).collect();
    ranks.sort_by_cached_key(|imported| (imported.rank.host.clone(), imported.rank.device));
    let unnamed = ranks.iter_mut().filter(|imported| imported.rank.is_rank_inferred);
    let free_numbers = (0..).filter(|number| !taken.contains(number));
    let mut given_numbers = Vec::new();
    for (imported, number) in unnamed.zip(free_numbers) {
        imported.rank.rank = number;
        imported.rank.is_rank_inferred = false;
        given_numbers.push(number);
    }
    ranks.sort_by_key(|imported| imported.rank.rank);
    for imported in ranks.iter_mut() {
        for notice in &mut imported.notices {
            notice.ranks = BTreeSet::from([imported.rank.rank]);
        }
    }

    if ranks.len() < 2 || given_numbers.is_empty() {
        return None;
    }
    let text = "the capture names no rank, so they are numbered in the order of hosts, devices and files";
    Some(Notice::note(NoticeKind::RanksNumbered, text).for_ranks(given_numbers))
}

/// The notice about the job's ranks that have no capture. One capture alone was probably chosen on purpose.
fn absent_ranks<T>(sorted_ranks: &[ReducedRank<T>]) -> Option<Notice> {
    let [first, .., last] = sorted_ranks else {
        return None;
    };
    let stated_size = sorted_ranks
        .iter()
        .filter_map(|imported| imported.rank.world_size)
        .max();
    let details = sorted_ranks
        .iter()
        .filter_map(|imported| imported.rank.imported.as_ref());
    let members = details.flat_map(|details| details.members.values().flatten());
    let highest_rank = members.copied().fold(last.rank.rank, u32::max);
    let world_size = stated_size.unwrap_or(0).max(highest_rank.saturating_add(1));
    let present: RangeSet = sorted_ranks
        .iter()
        .map(|imported| imported.rank.rank.into())
        .collect();
    let absent = RangeSet::of_ranges([(0, u64::from(world_size) - 1)]).without(&present);
    if absent.is_empty() {
        return None;
    }
    let directory = first
        .path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    let directory = directory.unwrap_or(Path::new(".")).display();
    let text = format!("{directory} has no capture of {}", absent.labelled("rank"));
    Some(
        Notice::note(NoticeKind::RanksAbsent, text)
            .with_advice("A slow rank among those that are missing cannot be named."),
    )
}
