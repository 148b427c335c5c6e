//! Reads other profilers' captures side by side, and gives each of their ranks a number.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

use anyhow::{Result, bail};

use crate::formats::import::{Detail, ForeignCapture, ImportedRank};
use crate::model::{Diagnostic, Notice, NoticeKind, RangeSet, Rank, StepData};

/// Each reader holds a whole rank's capture in memory.
const MAX_READERS: usize = 8;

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

/// Reads the captures, and calls `reduce` on each rank as soon as it is read.
///
/// A capture that cannot be read becomes a notice, unless none can. `passed_over` joins the notices.
pub fn import_all<'a, T: Send>(
    captures: &'a [ForeignCapture],
    passed_over: Vec<Notice>,
    detail: Detail,
    reduce: impl Fn(&Rank, &[StepData]) -> Result<T> + Sync,
) -> Result<Imports<'a, T>> {
    let results = map_in_parallel(captures, |capture| -> Result<Vec<_>> {
        let mut ranks = Vec::new();
        for ImportedRank { rank, steps, notices } in capture.read(detail)? {
            let reduced = reduce(&rank, &steps)?;
            ranks.push(ReducedRank {
                path: &capture.path,
                rank,
                notices,
                reduced,
            });
        }
        Ok(ranks)
    });
    let mut ranks = Vec::new();
    let mut errors = Vec::new();
    for result in results {
        match result {
            Ok(read) => ranks.extend(read),
            Err(error) => errors.push(error),
        }
    }
    if ranks.is_empty() && !errors.is_empty() {
        return Err(errors.swap_remove(0));
    }

    let mut notices: Vec<Notice> = errors
        .iter()
        .map(|error| Notice::warning(NoticeKind::RankUnreadable, Diagnostic::of(error)))
        .collect();
    notices.extend(passed_over);
    notices.extend(number_ranks(&mut ranks)?);
    notices.extend(absent_ranks(&ranks));
    Ok(Imports { ranks, notices })
}

/// Returns the results in the order of `items`. The calling thread works too, so it needs no other thread to start.
fn map_in_parallel<'a, I: Sync, T: Send>(items: &'a [I], work: impl Fn(&'a I) -> T + Sync) -> Vec<T> {
    let next_index = AtomicUsize::new(0);
    let work_until_done = || {
        let mut results = BTreeMap::new();
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else {
                return results;
            };
            results.insert(index, work(item));
        }
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let thread_count = cores.min(MAX_READERS).min(items.len());
    thread::scope(|scope| {
        let threads: Vec<_> = (1..thread_count)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work_until_done).ok())
            .collect();
        let mut results = work_until_done();
        for thread in threads {
            // To go on after a panic would silently leave out all that the thread had read.
            results.extend(
                thread
                    .join()
                    .unwrap_or_else(|payload| panic::resume_unwind(payload)),
            );
        }
        results.into_values().collect()
    })
}

/// Gives the captures that name no rank the lowest free numbers, and sorts all by rank. Returns a notice if that matters.
fn number_ranks<T>(ranks: &mut [ReducedRank<T>]) -> Result<Option<Notice>> {
    let taken = named_ranks(ranks)?;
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
        return Ok(None);
    }
    let text = "the capture names no rank, so they are numbered in the order of hosts, devices and files";
    Ok(Some(
        Notice::note(NoticeKind::RanksNumbered, text).for_ranks(given_numbers),
    ))
}

/// The ranks that the captures name themselves. It is an error if two name the same.
fn named_ranks<T>(ranks: &[ReducedRank<T>]) -> Result<BTreeSet<u32>> {
    let mut path_of_rank = BTreeMap::new();
    for ReducedRank { path, rank, .. } in ranks {
        if !rank.is_rank_inferred
            && let Some(other_path) = path_of_rank.insert(rank.rank, path)
        {
            let text = format!(
                "rank {} is in both {} and {}",
                rank.rank,
                other_path.display(),
                path.display()
            );
            let advice =
                "They are two captures. Name one of them, or hold them against each other with compare.";
            bail!(Diagnostic::new(text).with_advice(advice));
        }
    }
    Ok(path_of_rank.into_keys().collect())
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
