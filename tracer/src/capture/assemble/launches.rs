//! Holds MSPTI's launches and device work until their step is sealed, joined by correlation id.
//!
//! One counter numbers every kernel and collective of the process. A host record carries its thread's latest
//! number, so only the earliest record with a number launched it, and a call that launches several shows the last.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use smallvec::{SmallVec, smallvec};
use tracer_analysis::model::event::{Api, Work, WorkKind};
use tracer_analysis::model::{Name, Time, kernels};

use super::calls::Calls;
use super::cut::Fingerprint;
use super::hosts::Host;
use super::id_map::IdMap;
use super::seal::EARLIEST_KERNEL;

/// Threads that share a stream can number their kernels out of turn, by less than this.
const ID_DISORDER: u64 = 32;
/// The most kernels that one call is taken to have launched and lost.
const MAX_LOST_IN_ONE_CALL: usize = 64;
/// Of the launches that come too late to be recorded, one in this many is kept, to tell how far the device has got.
const LATE_SAMPLING: u64 = 256;

/// What one id led to: nearly always one kernel.
pub type Works = SmallVec<[Work; 1]>;

#[derive(Debug)]
pub struct Launch {
    pub record: Api,
    /// What libnnopbase called it, if MSPTI had that record too.
    pub label: Option<Name>,
    pub is_collective: bool,
    /// It was made within MSPTI's record of a collective.
    pub is_for_collective: bool,
    /// The probed call in which it was made.
    pub host: Option<Host>,
    /// That call was chosen as the nearest, for want of one that contains it.
    pub host_is_inferred: bool,
    pub issued: Time,
    /// Its step was decided by the order of launches and not by its time.
    pub was_moved: bool,
}

impl Launch {
    /// Whether only its own time says which step it belongs to.
    pub fn is_placed_by_time(&self) -> bool {
        self.host.as_ref().is_none_or(|host| host.enqueued.is_none())
    }
}

/// A launch, and the work that it is known or taken to have caused.
pub struct Launched {
    pub launch: Launch,
    pub own: Works,
    /// Work numbered just below it that has no launch record.
    pub companions: Vec<Work>,
    /// Numbers just below it that have neither.
    pub lost: Vec<u64>,
}

/// Work whose id leads to no launch.
pub struct Unlinked {
    pub work: Work,
    /// Its name and id are those of an earlier launch.
    ///
    /// MSPTI keeps a launch whose kernel it never saw, as at the end of a capture, under the task's 16-bit number.
    /// When the number comes round, that launch takes the new kernel's times, and the slot stays one behind.
    pub is_mislabelled: bool,
}

#[derive(Default)]
pub struct Launches {
    /// Ids up to this one are from before this capture.
    pub last_stale_id: u64,
    /// Launches that are made after this time will be in no unit.
    pub horizon: Option<Time>,
    /// The highest id of the launches before it, and whether any has come after it.
    last_timely_id: u64,
    has_late: bool,
    by_id: IdMap<Launch>,
    /// Sorted. A new one nearly always comes last.
    by_time: VecDeque<(Time, u64)>,
    /// Every launch before this place in `by_time` has its work.
    first_unanswered: Cell<(Time, u64)>,
    work: IdMap<Works>,
    /// Work whose id leads to no launch, by its start.
    unlinked: BTreeMap<(Time, u64), Unlinked>,
    /// Per stream, the highest id of a kernel and when that started.
    stream_fronts: HashMap<(u32, u32), (u64, Time)>,
    /// Launches that were sealed without their work, which is dropped if it still comes.
    given_up: BTreeSet<u64>,
    last_taken_id: u64,
    works_seen: u64,
    /// The issue time of the newest launch that has been answered.
    pub newest_answered: Time,
    /// When the newest work started.
    pub newest_work: Time,
    /// A kernel with no name has come that is not of the AI CPU, so the job has been profiled before.
    pub lacks_names: bool,
    /// How many works are held.
    held_works: usize,
}

impl Launches {
    pub fn push_api(&mut self, record: Api, calls: &mut Calls) {
        let is_collective = record.is_collective();
        if record.id <= self.last_stale_id || (record.is_runtime && !record.name.contains("Launch")) {
            return;
        }
        if self.horizon.is_some_and(|horizon| record.start > horizon) {
            self.has_late = true;
            if record.id <= self.last_timely_id || !record.id.is_multiple_of(LATE_SAMPLING) {
                return;
            }
        } else {
            self.last_timely_id = self.last_timely_id.max(record.id);
        }
        // An operator's record is the fallback: MSPTI drops it for operators that first ran before we came.
        let rank = |record: &Api, is_collective: bool| (!is_collective, !record.is_runtime, record.end);
        let label_in =
            |record: &Api| (!record.is_runtime && !record.is_collective()).then(|| record.name.clone());
        let mut label = label_in(&record);
        match self.by_id.get_mut(record.id) {
            Some(known) if rank(&known.record, known.is_collective) <= rank(&record, is_collective) => {
                if known.label.is_none() && record.start <= known.record.end {
                    known.label = label;
                }
                return;
            }
            Some(known) => {
                label = label.or(known.label.take().filter(|_| known.record.start <= record.end));
                let issued = known.issued;
                self.by_time.remove(self.place_of((issued, record.id)));
            }
            None if record.id <= self.last_taken_id && !self.work.contains(record.id) => return,
            None => {}
        }

        // The midpoint tolerates the error between the two clocks that the edges do not.
        let midpoint = record.start + (record.end - record.start) / 2;
        let (host, is_certain) = match is_collective {
            true => calls.claim_collective(record.tid, &record.name, midpoint).unzip(),
            false => (calls.host_at(record.tid, midpoint), None),
        };
        if is_collective {
            self.mark_launches_within(&record);
        }
        let issued = host
            .as_ref()
            .and_then(|host| host.enqueued)
            .unwrap_or(record.start);
        self.by_time
            .insert(self.place_of((issued, record.id)), (issued, record.id));
        self.first_unanswered
            .update(|first| first.min((issued, record.id)));
        let host_is_inferred = is_certain == Some(false);
        self.by_id.insert(
            record.id,
            Launch {
                record,
                label,
                is_collective,
                is_for_collective: false,
                host,
                host_is_inferred,
                issued,
                was_moved: false,
            },
        );
    }

    /// A collective is numbered and reported when its call ends, so the kernels that carry it out come just before.
    fn mark_launches_within(&mut self, collective: &Api) {
        for id in collective.id.saturating_sub(ID_DISORDER)..collective.id {
            let Some(launch) = self.by_id.get_mut(id) else {
                continue;
            };
            launch.is_for_collective |= launch.record.tid == collective.tid
                && (collective.start..=collective.end).contains(&launch.record.start);
        }
    }

    /// Where an entry is in `by_time`, or belongs.
    fn place_of(&self, entry: (Time, u64)) -> usize {
        match self.by_time.back() {
            Some(last) if *last < entry => self.by_time.len(),
            _ => self.by_time.partition_point(|other| *other < entry),
        }
    }

    pub fn push_work(&mut self, work: Work) {
        self.works_seen += 1;
        self.lacks_names |= work.name.is_empty() && !work.is_on_ai_cpu();
        let is_mislabelled = self.is_mislabelled(&work);
        if !is_mislabelled && self.given_up.remove(&work.id) {
            return;
        }
        self.newest_work = self.newest_work.max(work.start);
        let launch = self.by_id.get(work.id).filter(|_| !is_mislabelled);
        self.newest_answered = self.newest_answered.max(launch.map_or(0, |launch| launch.issued));
        if launch.is_none() && !is_mislabelled && self.has_late && work.id > self.last_timely_id {
            return;
        }
        self.held_works += 1;
        if is_mislabelled || (launch.is_none() && work.id <= self.last_stale_id.max(self.last_taken_id)) {
            self.unlinked
                .insert((work.start, self.works_seen), Unlinked { work, is_mislabelled });
        } else if let Some(others) = self.work.get_mut(work.id) {
            others.push(work);
        } else {
            self.work.insert(work.id, smallvec![work]);
        }
    }

    /// A stream runs its kernels in the order of their launches, so one that runs after much later ones is not itself.
    fn is_mislabelled(&mut self, work: &Work) -> bool {
        if work.id == 0 || !matches!(work.kind, WorkKind::Kernel { .. }) {
            return false;
        }
        let front = self.stream_fronts.entry((work.device, work.stream)).or_default();
        *front = (*front).max((work.id, work.start));
        work.id <= self.last_stale_id || (front.0 - work.id > ID_DISORDER && work.start > front.1)
    }

    pub fn get(&self, id: u64) -> Option<&Launch> {
        self.by_id.get(id)
    }

    pub fn pending(&self) -> usize {
        self.by_id.room().max(self.work.room()).max(self.held_works)
    }

    /// When the first work started of the launches that wait.
    pub fn next_linked_start(&self) -> Option<Time> {
        let answered = self
            .by_time
            .iter()
            .take(64)
            .filter_map(|(_, id)| self.work.get(*id));
        answered.flatten().map(|work| work.start).min()
    }

    pub fn is_untouched(&self) -> bool {
        self.works_seen == 0 && self.last_taken_id == 0 && self.by_time.is_empty()
    }

    pub fn works_seen(&self) -> u64 {
        self.works_seen
    }

    /// Whether every launch issued before `time` has its work.
    pub fn are_answered_before(&self, time: Time) -> bool {
        let from = self.first_unanswered.get().min((time, 0));
        let mut waiting = self.by_time.range(self.place_of(from)..self.place_of((time, 0)));
        let unanswered = waiting.find(|(_, id)| !self.work.contains(*id));
        self.first_unanswered.set(
            unanswered
                .copied()
                .unwrap_or(self.first_unanswered.get().max((time, 0))),
        );
        unanswered.is_none()
    }

    /// The launches issued in a span, in order.
    pub fn issued_in(&self, from: Time, to: Time) -> impl DoubleEndedIterator<Item = &Launch> {
        let [from, to] = [from, to.max(from)].map(|time| self.place_of((time, 0)));
        self.by_time
            .range(from..to)
            .filter_map(|(_, id)| self.by_id.get(*id))
    }

    pub fn fingerprint(&self, launch: &Launch) -> Option<Fingerprint> {
        let work = self.work.get(launch.record.id)?.first()?;
        Some(FixedState::default().hash_one(kernels::type_in(&work.name)))
    }

    /// Takes the launches that only their time puts between `end` and `until` to have been issued just before `end`,
    /// if they are `wanted`.
    pub fn move_back(&mut self, end: Time, until: Time, wanted: impl Fn(&Launch) -> bool) {
        let [from, to] = [end - 1, until.max(end)].map(|time| self.place_of((time, 0)));
        for (issued, id) in self
            .by_time
            .range_mut(from..to)
            .filter(|(issued, _)| *issued >= end)
        {
            if let Some(launch) = self
                .by_id
                .get_mut(*id)
                .filter(|it| it.is_placed_by_time() && wanted(it))
            {
                (*issued, launch.issued, launch.was_moved) = (end - 1, end - 1, true);
            }
        }
        let mut sorted: Vec<_> = self.by_time.range(from..to).copied().collect();
        sorted.sort_unstable();
        self.by_time
            .range_mut(from..to)
            .zip(sorted)
            .for_each(|(entry, new)| *entry = new);
    }

    /// Removes the launches issued before `time`, in order of id, with their work.
    pub fn take_before(&mut self, time: Time) -> Vec<Launched> {
        let mut ids: Vec<u64> = self
            .by_time
            .drain(..self.place_of((time, 0)))
            .map(|(_, id)| id)
            .collect();
        ids.sort_unstable();
        let mut taken = Vec::with_capacity(ids.len());
        for id in ids {
            let Some(launch) = self.by_id.remove(id) else {
                continue;
            };
            let own = self.work.remove(id).unwrap_or_default();
            let (mut companions, mut lost) = (Vec::new(), Vec::new());
            let floor = self.last_taken_id.max(self.last_stale_id);
            for below in (floor.saturating_add(1)..id)
                .rev()
                .take_while(|below| !self.by_id.contains(*below))
            {
                match self.work.remove(below) {
                    Some(work) => companions.extend(work),
                    None if lost.len() == MAX_LOST_IN_ONE_CALL => break,
                    None => lost.push(below),
                }
            }
            // The numbers below the first launch may have gone to another client of MSPTI, before we came.
            lost.retain(|_| self.last_taken_id != 0);
            lost.reverse();
            lost.iter()
                .chain(own.is_empty().then_some(&id))
                .for_each(|id| self.give_up(*id));
            self.held_works -= own.len() + companions.len();
            self.last_taken_id = self.last_taken_id.max(id);
            taken.push(Launched {
                launch,
                own,
                companions,
                lost,
            });
        }
        taken
    }

    fn give_up(&mut self, id: u64) {
        if self.given_up.len() == 1 << 16 {
            self.given_up.pop_first();
        }
        self.given_up.insert(id);
    }

    /// Removes the work that started before `time` and that no launch will claim, in order of start.
    pub fn take_unlinked_before(&mut self, time: Time) -> Vec<Unlinked> {
        // What is numbered between the last launch that was taken and the next is that one's.
        let first_claimed = |id: u64| {
            if self.last_taken_id == 0 {
                id
            } else {
                id.min(self.last_taken_id.saturating_add(1))
            }
        };
        let next_launch = self
            .by_id
            .iter()
            .next()
            .map_or(u64::MAX, |(id, _)| first_claimed(id));
        let unclaimed = self.work.iter().take_while(|(id, _)| *id < next_launch);
        let ids: Vec<u64> = unclaimed
            .filter(|(_, works)| works.iter().all(|it| it.start < time))
            .map(|(id, _)| id)
            .collect();
        let orphans = ids.into_iter().filter_map(|id| self.work.remove(id)).flatten();
        let mut taken: Vec<Unlinked> = orphans
            .map(|work| Unlinked {
                work,
                is_mislabelled: false,
            })
            .collect();
        let later = self.unlinked.split_off(&(time, 0));
        taken.extend(std::mem::replace(&mut self.unlinked, later).into_values());
        self.held_works -= taken.len();
        taken.sort_by_key(|it| it.work.start);
        taken
    }

    /// Removes the mislabelled kernels that ran before any launch that waits was made. If those are fewer than
    /// `count`, it makes up that number from those that ran before the work of such a launch.
    pub fn take_mislabelled(&mut self, count: usize) -> Vec<Unlinked> {
        let next_launch = self
            .by_id
            .iter()
            .next()
            .map_or(Time::MIN, |(_, it)| it.record.start - EARLIEST_KERNEL);
        // From the horizon on, most launches are not kept.
        let next_launch = next_launch.min(self.horizon.unwrap_or(Time::MAX));
        let until = (self.next_linked_start().unwrap_or(Time::MAX), 0);
        let mut left = count;
        let is_taken = |_: &_, it: &mut Unlinked| {
            let is_taken = it.is_mislabelled && (left > 0 || it.work.start < next_launch);
            left = left.saturating_sub(is_taken.into());
            is_taken
        };
        let taken: Vec<_> = self
            .unlinked
            .extract_if(..until, is_taken)
            .map(|(_, it)| it)
            .collect();
        self.held_works -= taken.len();
        taken
    }
}
