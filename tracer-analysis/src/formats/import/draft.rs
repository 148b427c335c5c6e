//! A capture as its reader finds it, in no order, and how that is cut into units.
//!
//! As in a live capture, work belongs to the step that asked for it, however late it runs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use foldhash::HashMap;

use super::{Capture, issue};
use crate::formats::microseconds::LATEST;
use crate::model::{
    Category, DeviceCoverage, Diagnostic, Imported, Name, Notice, NoticeKind, Rank, Slice, StepData, Time,
    Track, kernels, key,
};

/// Longer than any capture. Times further apart are damaged, and sums of them would overflow.
const LONGEST: Time = 30 * 86_400 * crate::model::SECOND;

pub struct Draft {
    pub rank: Rank,
    pub pieces: Vec<Piece>,
    pub steps: Vec<Step>,
    pub notices: Vec<Notice>,
}

/// Until the draft is finished, its slice's cause is an index into all the pieces.
pub struct Piece {
    pub slice: Slice,
    /// The step that the file puts it in.
    pub step: Option<u64>,
    /// The thread that issued it, and when.
    pub origin: Option<(u32, Time)>,
    pub link: Option<Link>,
}

/// A number that a cause shares with its effects.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Link {
    Launch(i64),
    Launched(i64),
    Enqueue(i64),
    Dequeue(i64),
}

/// On the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub number: Option<u64>,
    pub start: Time,
    pub end: Time,
    /// Only our own exports have these two.
    pub partial: bool,
    pub missing: u64,
}

impl Default for Draft {
    fn default() -> Self {
        let rank = Rank {
            is_rank_inferred: true,
            imported: Some(Imported::default()),
            ..Rank::default()
        };
        Self {
            rank,
            pieces: Vec::new(),
            steps: Vec::new(),
            notices: Vec::new(),
        }
    }
}

impl Draft {
    pub fn imported(&mut self) -> &mut Imported {
        self.rank.imported.get_or_insert_default()
    }

    pub fn set_rank(&mut self, rank: Option<u32>) {
        if let Some(rank) = rank {
            (self.rank.rank, self.rank.is_rank_inferred) = (rank, false);
        }
    }

    pub fn push(&mut self, slice: Slice, link: Option<Link>) -> &mut Piece {
        self.pieces.push_mut(Piece {
            slice,
            step: None,
            origin: None,
            link,
        })
    }

    pub fn has_work(&self) -> bool {
        self.pieces.iter().any(|piece| piece.slice.category.is_work())
    }

    pub fn finish(mut self) -> Result<Vec<Capture>> {
        ensure!(
            !self.pieces.is_empty(),
            "it holds no kernel, and no other event with a duration"
        );
        let spans = self.pieces.iter().map(|it| (it.slice.start, it.slice.end));
        let spans = spans.chain(self.steps.iter().map(|step| (step.start, step.end)));
        let (first, last) = spans.fold((Time::MAX, Time::MIN), |all, it| {
            (all.0.min(it.0), all.1.max(it.1))
        });
        ensure!(
            first >= 0 && last <= LATEST && last - first <= LONGEST,
            Diagnostic::new(format!(
                "its times are negative or over 30 days apart, from {first} to {last} ns"
            ))
            .with_advice("It is damaged, or they are not in microseconds.")
        );
        if !self.has_work() {
            let notice = Notice::warning(
                NoticeKind::NoDeviceData,
                "the capture has no kernel and no collective",
            );
            self.notices
                .push(notice.with_advice("Profile with the device among the activities."));
        }

        self.pieces
            .iter_mut()
            .for_each(|piece| kernels::describe_imported(&mut piece.slice));
        self.link();
        let issued = issue::trace_back(&mut self.pieces);
        let mut devices: BTreeSet<u32> = self
            .pieces
            .iter()
            .filter(|it| it.slice.category.is_work())
            .filter_map(|it| device_of(&it.slice))
            .collect();
        // Work that names no device goes with the first that is named.
        if devices.len() > 1 {
            devices.remove(&UNKNOWN_DEVICE);
        }
        let Self {
            rank,
            pieces,
            steps,
            notices,
        } = self;
        let mut shares: Vec<Vec<Placed>> = (0..devices.len().max(1)).map(|_| Vec::new()).collect();
        for ((piece, issued), index) in pieces.into_iter().zip(issued).zip(0..) {
            let share =
                device_of(&piece.slice).and_then(|device| devices.iter().position(|it| *it == device));
            shares[share.unwrap_or(0)].push(Placed { piece, issued, index });
        }
        let capture = |(share, device): (Vec<Placed>, Option<&u32>)| {
            let mut rank = Rank {
                device: device.copied().filter(|it| *it != UNKNOWN_DEVICE).or(rank.device),
                ..rank.clone()
            };
            rank.is_rank_inferred |= devices.len() > 1;
            let mut units = cut(share, &steps, device.is_some());
            name_device(&mut units, rank.device.unwrap_or(0));
            Capture {
                rank,
                units,
                notices: notices.clone(),
            }
        };
        Ok(shares
            .into_iter()
            .zip(devices.iter().map(Some).chain([None]))
            .map(capture)
            .collect())
    }

    fn link(&mut self) {
        let links = self
            .pieces
            .iter()
            .zip(0..)
            .filter_map(|(piece, index)| Some((piece.link?, index)));
        let causes: HashMap<Link, u32> = links
            .filter(|(link, _)| matches!(link, Link::Launch(_) | Link::Enqueue(_)))
            .collect();
        for piece in &mut self.pieces {
            piece.slice.cause = match piece.link {
                Some(Link::Launched(id)) => causes.get(&Link::Launch(id)).copied(),
                Some(Link::Dequeue(id)) => causes.get(&Link::Enqueue(id)).copied(),
                _ => None,
            };
        }
    }
}

/// Stands in a stream's track until the draft is finished, where the file names no device.
pub const UNKNOWN_DEVICE: u32 = u32::MAX;

pub fn thread(id: u32) -> Track {
    Track::Thread {
        id,
        name: Name::default(),
    }
}

fn device_of(slice: &Slice) -> Option<u32> {
    match slice.track {
        Track::Stream { device, .. } => Some(device),
        Track::Communicator(_) => Some(slice.number(key::DEVICE).map_or(UNKNOWN_DEVICE, |it| it as u32)),
        _ => None,
    }
}

fn name_device(units: &mut [StepData], known: u32) {
    for slice in units.iter_mut().flat_map(|unit| &mut unit.slices) {
        if let Track::Stream {
            device: device @ UNKNOWN_DEVICE,
            ..
        } = &mut slice.track
        {
            *device = known;
        }
    }
}

struct Placed {
    piece: Piece,
    issued: Option<Time>,
    /// Among all the draft's pieces.
    index: u32,
}

/// The steps of a capture that has them only as a column of its kernel table, or not at all.
fn infer_steps(share: &[Placed]) -> Vec<Step> {
    let has_numbers = share.iter().any(|it| it.piece.step.is_some());
    let mut spans: BTreeMap<Option<u64>, (Time, Time)> = BTreeMap::new();
    for Piece { slice, step, .. } in share
        .iter()
        .map(|it| &it.piece)
        .filter(|it| it.step.is_some() == has_numbers)
    {
        let span = spans.entry(*step).or_insert((slice.start, slice.end));
        *span = (span.0.min(slice.start), span.1.max(slice.end));
    }
    spans
        .into_iter()
        .map(|(number, (start, end))| Step {
            number,
            start,
            end,
            ..Step::default()
        })
        .collect()
}

fn cut(mut share: Vec<Placed>, steps: &[Step], has_device: bool) -> Vec<StepData> {
    let is_inferred = steps.is_empty();
    let mut steps = if is_inferred {
        infer_steps(&share)
    } else {
        steps.to_vec()
    };
    steps.sort_by_key(|step| step.start);
    let unit = |step: &Step| StepData {
        step: step.number,
        start: step.start,
        end: step.end,
        partial: step.partial,
        is_inferred,
        device: has_device.then_some(DeviceCoverage {
            missing: step.missing,
            busy_until: None,
        }),
        ..StepData::default()
    };
    let mut units: Vec<StepData> = steps.iter().map(unit).collect();
    let (first, last) = (steps[0].start, steps[steps.len() - 1].end);
    let by_number: HashMap<u64, usize> = steps
        .iter()
        .zip(1..)
        .filter_map(|(it, place)| Some((it.number?, place)))
        .collect();
    // Work that was asked for before the first step or after the last has a unit of its own.
    let outside = StepData {
        is_inferred: true,
        ..unit(&Step {
            start: Time::MAX,
            ..Step::default()
        })
    };
    units.insert(0, outside.clone());
    units.push(outside);

    // A graph's kernels have no launches, and go with the work before them.
    let mut order: Vec<usize> = (0..share.len())
        .filter(|it| share[*it].piece.slice.category.is_work())
        .collect();
    order.sort_by_key(|it| share[*it].piece.slice.start);
    let mut last_issued = None;
    for it in order {
        let Placed { piece, issued, .. } = &mut share[it];
        piece.slice.inferred.step = issued.is_none() && piece.step.is_none() && steps.len() > 1;
        last_issued = issued.or(last_issued.filter(|_| piece.slice.start <= last));
        *issued = last_issued;
    }

    let mut places = vec![(0, 0); share.last().map_or(0, |it| it.index as usize + 1)];
    let mut is_here = vec![false; places.len()];
    for Placed {
        piece: Piece { slice, step, .. },
        issued,
        index,
    } in share
    {
        let time = issued.unwrap_or(slice.start);
        let place = match step.and_then(|step| by_number.get(&step)) {
            Some(place) => *place,
            None if slice.category.is_work() && time < first => 0,
            None if slice.category.is_work() && time > last => units.len() - 1,
            None => steps.partition_point(|step| step.start <= time).max(1),
        };
        (places[index as usize], is_here[index as usize]) = ((place, units[place].slices.len() as u32), true);
        units[place].slices.push(slice);
    }
    for (own, unit) in units.iter_mut().enumerate() {
        for slice in &mut unit.slices {
            let cause = slice
                .cause
                .map(|it| it as usize)
                .filter(|it| is_here.get(*it) == Some(&true));
            slice.cause = cause
                .map(|it| places[it])
                .filter(|(place, _)| *place == own)
                .map(|(_, at)| at);
        }
    }
    units.retain(|unit| unit.start != Time::MAX || !unit.slices.is_empty());
    settle_edges(&mut units, first);
    units
}

/// Makes the units follow each other, as writers need, and tells each when the device became free for it.
fn settle_edges(units: &mut [StepData], first_step_start: Time) {
    let (mut reached, mut busy_until) = (0, None);
    for (index, unit) in units.iter_mut().enumerate() {
        let work = || unit.slices.iter().filter(|slice| slice.category.is_work());
        let (first, last) = (work().map(|it| it.start).min(), work().map(|it| it.end).max());
        if unit.start == Time::MAX {
            let limit = if index == 0 { first_step_start } else { Time::MAX };
            (unit.start, unit.end) = (first.unwrap_or(0).min(limit), last.unwrap_or(0).min(limit));
        }
        // With the host unknown, the gap before a step's first kernel is that step's.
        unit.start = if unit.is_inferred && index > 0 {
            reached
        } else {
            unit.start.max(reached)
        };
        unit.end = unit.end.max(unit.start);
        reached = unit.end;
        unit.device
            .iter_mut()
            .for_each(|device| device.busy_until = busy_until);
        busy_until = busy_until.max(last);
    }
}

/// Whether a range on the host is the profiler's mark of a step, and of which.
pub fn profiler_step(slice: &Slice) -> Option<Step> {
    let number = slice.name.strip_prefix("ProfilerStep#")?.parse().ok()?;
    (slice.category == Category::Framework).then_some(Step {
        number: Some(number),
        start: slice.start,
        end: slice.end,
        ..Step::default()
    })
}
