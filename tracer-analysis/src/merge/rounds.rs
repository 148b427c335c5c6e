//! Plans how several captures of one process become one rank. A profiler's schedule with `repeat=2` leaves two.
//!
//! The captures that all ranks made at the same time are a round. Each round is renumbered alike on all ranks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};

use super::outline::StepRange;
use crate::model::{Diagnostic, Name, Notice, NoticeKind, Rank, StepData, Time, Track, key};

/// If sequence numbers restart, each round adds this to them. No capture has so many collectives.
const SEQUENCES_PER_ROUND: i64 = 1_000_000_000;

/// What is needed of one rank's capture to place it among the others.
#[derive(Default)]
pub struct CaptureOutline {
    has_step: bool,
    start: Time,
    end: Time,
    steps: Option<StepRange>,
    /// The lowest sequence number of each communicator.
    first_sequences: BTreeMap<Name, i64>,
}

/// One capture of one rank.
pub struct RankCapture<'a> {
    pub path: &'a Path,
    pub rank: &'a Rank,
    pub outline: &'a CaptureOutline,
}

/// What is added to the numbers in one round, so that they follow those of the round before.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Renumbering {
    step_offset: u64,
    sequence_offset: i64,
}

/// One capture in a [`JoinPlan`].
pub struct PlannedCapture {
    /// The index among the captures that were planned.
    pub index: usize,
    pub renumbering: Renumbering,
}

/// Which captures make up each process.
pub struct JoinPlan {
    /// The captures of each process, in order of time.
    pub processes: Vec<Vec<PlannedCapture>>,
    pub notice: Notice,
}

/// What the captures of one process have in common.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum ProcessKey<'a> {
    Rank(u32),
    Unnamed {
        host: &'a str,
        pid: u32,
        device: u32,
    },
    /// Too little is known, so the capture with this index stays alone.
    Unknown(usize),
}

impl CaptureOutline {
    /// Takes the next step, in order of time.
    pub fn add(&mut self, step: &StepData) {
        if !std::mem::replace(&mut self.has_step, true) {
            self.start = step.start;
        }
        self.end = step.end;
        StepRange::widen(&mut self.steps, step);
        for slice in &step.slices {
            if let Track::Communicator(communicator) = &slice.track
                && let Some(sequence) = slice.number(key::SEQUENCE)
            {
                let first = self
                    .first_sequences
                    .entry(communicator.clone())
                    .or_insert(sequence);
                *first = sequence.min(*first);
            }
        }
    }

    fn restarts_sequences_of(&self, earlier: &Self) -> bool {
        let mut firsts = self.first_sequences.iter();
        firsts.any(|(communicator, first)| earlier.first_sequences.get(communicator) >= Some(first))
    }
}

impl Renumbering {
    /// Renumbers a step and its collectives.
    pub fn apply(self, mut step: StepData) -> StepData {
        step.step = step.step.map(|number| number.saturating_add(self.step_offset));
        for slice in &mut step.slices {
            if let Some(sequence) = slice.number(key::SEQUENCE) {
                slice.set(key::SEQUENCE, sequence.saturating_add(self.sequence_offset));
            }
        }
        step
    }
}

/// Returns `None` if each process has one capture. It is an error if two captures of a rank are not of one process.
pub fn plan_joins(captures: &[RankCapture]) -> Result<Option<JoinPlan>> {
    let processes = group_by_process(captures)?;
    let Some(longest) = processes.iter().max_by_key(|indices| indices.len()) else {
        return Ok(None);
    };
    if longest.len() == 1 {
        return Ok(None);
    }
    let round_starts: Vec<Time> = longest
        .iter()
        .map(|index| captures[*index].outline.start)
        .collect();
    let mut round_of_capture = vec![0; captures.len()];
    for indices in &processes {
        let mut earliest = 0;
        for (position, &index) in indices.iter().enumerate() {
            // A process that lacks some rounds has those that are nearest in time.
            let latest = round_starts.len() - (indices.len() - position);
            let distance = |round: &usize| round_starts[*round].abs_diff(captures[index].outline.start);
            round_of_capture[index] = (earliest..=latest).min_by_key(distance).unwrap_or(latest);
            earliest = round_of_capture[index] + 1;
        }
    }

    let mut successions = processes.iter().flat_map(|indices| indices.array_windows());
    let sequences_restart = successions.any(|[earlier, later]| {
        captures[*later]
            .outline
            .restarts_sequences_of(captures[*earlier].outline)
    });
    let step_offsets = step_offsets(captures, &round_of_capture, round_starts.len());
    let planned = |index: &usize| {
        let round = round_of_capture[*index];
        let renumbering = Renumbering {
            step_offset: step_offsets[round],
            sequence_offset: if sequences_restart {
                round as i64 * SEQUENCES_PER_ROUND
            } else {
                0
            },
        };
        PlannedCapture {
            index: *index,
            renumbering,
        }
    };
    Ok(Some(JoinPlan {
        processes: processes
            .iter()
            .map(|indices| indices.iter().map(planned).collect())
            .collect(),
        notice: joined_notice(&step_offsets),
    }))
}

/// Returns the indices of each process's captures, in order of time.
fn group_by_process(captures: &[RankCapture]) -> Result<Vec<Vec<usize>>> {
    let mut groups: BTreeMap<ProcessKey, Vec<usize>> = BTreeMap::new();
    for (index, RankCapture { rank, .. }) in captures.iter().enumerate() {
        let key = match rank.device {
            _ if !rank.is_rank_inferred => ProcessKey::Rank(rank.rank),
            Some(device) if rank.pid != 0 => ProcessKey::Unnamed {
                host: &rank.host,
                pid: rank.pid,
                device,
            },
            _ => ProcessKey::Unknown(index),
        };
        groups.entry(key).or_default().push(index);
    }
    let mut processes = Vec::new();
    for (key, mut indices) in groups {
        indices.sort_by_key(|index| captures[*index].outline.start);
        let obstacle = indices.array_windows().find_map(|[earlier, later]| {
            let pair = [&captures[*earlier], &captures[*later]];
            Some((
                pair.map(|capture| capture.path.display()),
                obstacle_to_joining(pair)?,
            ))
        });
        match (key, obstacle) {
            (_, None) => processes.push(indices),
            (ProcessKey::Rank(rank), Some(([earlier, later], reason))) => bail!(
                Diagnostic::new(format!(
                    "rank {rank} is in both {earlier} and {later}, and {reason}"
                ))
                .with_advice("Name one of them, or hold them against each other with compare.")
            ),
            _ => processes.extend(indices.into_iter().map(|index| vec![index])),
        }
    }
    processes.sort_unstable();
    Ok(processes)
}

/// Why the later capture does not continue the earlier one.
fn obstacle_to_joining([earlier, later]: [&RankCapture; 2]) -> Option<&'static str> {
    let first = earlier.rank;
    let second = later.rank;
    let differ =
        |one: Option<u32>, other: Option<u32>| one.zip(other).is_some_and(|(one, other)| one != other);
    let details = first.imported.as_ref().zip(second.imported.as_ref());
    let groups_differ = details.is_some_and(|(first, second)| {
        let mut groups = first.members.iter();
        groups.any(|(name, members)| second.members.get(name).is_some_and(|other| other != members))
    });
    if first.host != second.host || first.pid != second.pid || differ(first.device, second.device) {
        Some("they are of different processes")
    } else if groups_differ || differ(first.world_size, second.world_size) {
        Some("they are of different jobs")
    } else if later.outline.start < earlier.outline.end || later.outline.start == earlier.outline.start {
        Some("they cover the same time, so one is probably a copy")
    } else if first.pid == 0 {
        Some("they do not say whether they are of one process")
    } else {
        None
    }
}

/// What to add to the step numbers of each round, so that they are higher than those of the rounds before it.
fn step_offsets(captures: &[RankCapture], round_of_capture: &[usize], round_count: usize) -> Vec<u64> {
    let mut ranges: Vec<Vec<StepRange>> = vec![Vec::new(); round_count];
    for (capture, round) in captures.iter().zip(round_of_capture) {
        ranges[*round].extend(capture.outline.steps);
    }
    let mut next_step = 0u64;
    let mut offsets = Vec::new();
    for ranges in ranges {
        let first = ranges.iter().map(|range| range.first).min();
        let offset = first.map_or(0, |first| next_step.saturating_sub(first));
        if let Some(last) = ranges.iter().map(|range| range.last).max() {
            next_step = last.saturating_add(offset).saturating_add(1);
        }
        offsets.push(offset);
    }
    offsets
}

fn joined_notice(step_offsets: &[u64]) -> Notice {
    let mut text = format!(
        "up to {} captures of each process were joined in order of time",
        step_offsets.len()
    );
    if step_offsets.iter().any(|offset| *offset > 0) {
        text += "; their step numbers repeat, so the later steps were given higher numbers";
    }
    Notice::note(NoticeKind::CapturesJoined, text)
        .with_advice("To read only some of them, name those, or use --steps.")
}
