//! Holds MSPTI's launches and device work until their step is sealed, and joins them by correlation id.
//!
//! One counter numbers every kernel and collective of the process. A host record carries its thread's latest
//! id. So only the earliest record with an id is its launch, and a call that launches several kernels shows
//! only the last id.
//!
//! Work whose id leads to no launch is kept as *unlinked*, and goes in a step by its own time. Work that
//! comes after its launch was sealed is dropped, since it has been counted as missing.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::mem;

use foldhash::fast::FixedState;
use smallvec::smallvec;
use tracer_analysis::model::event::{Api, Work};
use tracer_analysis::model::{Name, NameCache, Time, kernels};

use super::call_tracker::CallTracker;
use super::id_map::IdMap;
use super::issue_order::{IssueKey, IssueOrder};
use super::launch::{Launch, LaunchWithWork, MAX_ID_DISORDER, MAX_KERNEL_LEAD, UnlinkedWork, WorkList};
use super::mislabelled::MislabelDetector;
use super::sequence_match::{Fingerprint, UNKNOWN};

/// The most kernels that one call is assumed to have launched and lost.
const MAX_LOST_IN_ONE_CALL: usize = 64;
/// Of the launches after the horizon, one in this many is kept, to show how far the device has got.
const LATE_SAMPLING: u64 = 256;
/// How many ids of missing work are remembered.
const MAX_GIVEN_UP: usize = 1 << 16;
/// How many launches [`LaunchTable::next_linked_start`] looks at.
const NEXT_LAUNCHES: usize = 64;

/// Orders unlinked work by its start, and then by its arrival.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct UnlinkedKey {
    start: Time,
    arrival: u64,
}

impl UnlinkedKey {
    fn first_at(start: Time) -> Self {
        Self { start, arrival: 0 }
    }
}

/// The launches and the device work that are not yet sealed.
#[derive(Default)]
pub struct LaunchTable {
    launches: IdMap<Launch>,
    issue_order: IssueOrder,
    work: IdMap<WorkList>,
    /// Work that is already known to have no launch.
    unlinked: BTreeMap<UnlinkedKey, UnlinkedWork>,
    /// How many kernels and collectives `work` and `unlinked` hold together.
    held_work_count: usize,
    /// By symbol. It saves parsing the symbol of every kernel.
    fingerprints: RefCell<NameCache<Fingerprint>>,
    mislabel_detector: MislabelDetector,
    /// The ids that were sealed without their work.
    given_up: BTreeSet<u64>,
    last_sealed_id: u64,
    /// Ids up to this one are from before this capture.
    pub last_stale_id: u64,

    /// Launches that are made after this time will be in no step of the window.
    pub horizon: Option<Time>,
    last_id_before_horizon: u64,
    has_launch_after_horizon: bool,

    /// How many kernels and collectives have come in all.
    pub arrived_work_count: u64,
    /// The issue time of the newest launch whose work has come.
    pub newest_issue_with_work: Time,
    pub newest_work_start: Time,
    /// A kernel with no name has come that is not of the AI CPU, so the job has been profiled before.
    pub lacks_names: bool,
}

/// Of the records with one id, the one with the lowest value is the launch: a collective's before any other,
/// the runtime's before an operator's, and then the earliest.
///
/// An operator's record is only the fallback, because MSPTI drops it for operators that first ran before the
/// attach.
fn precedence(record: &Api, is_collective: bool) -> impl PartialOrd + use<> {
    (!is_collective, !record.is_runtime, record.end)
}

impl LaunchTable {
    /// Takes MSPTI's record of a host call. It is dropped unless it is the best record so far of a launch.
    pub fn push_api(&mut self, record: Api, calls: &mut CallTracker) {
        let may_be_launch = !record.is_runtime || record.name.contains("Launch");
        if record.id <= self.last_stale_id || !may_be_launch || !self.admit(&record) {
            return;
        }
        let is_collective = record.is_collective();
        let is_operator_record = !record.is_runtime && !is_collective;
        let mut label = is_operator_record.then(|| record.name.clone());
        match self.launches.get_mut(record.id) {
            Some(known)
                if precedence(&known.record, known.is_collective) <= precedence(&record, is_collective) =>
            {
                if known.label.is_none() && record.start <= known.record.end {
                    known.label = label;
                }
                return;
            }
            Some(replaced) => {
                if label.is_none() && replaced.record.start <= record.end {
                    label = replaced.label.take();
                }
                self.issue_order.remove(IssueKey {
                    issued: replaced.issued,
                    id: record.id,
                });
            }
            // The record repeats an id that has been sealed.
            None if record.id <= self.last_sealed_id && !self.work.contains(record.id) => return,
            None => {}
        }
        self.insert_launch(record, label, is_collective, calls);
    }

    /// Notes on which side of the horizon a record is, and returns whether to keep it.
    fn admit(&mut self, record: &Api) -> bool {
        if self.horizon.is_some_and(|horizon| record.start > horizon) {
            self.has_launch_after_horizon = true;
            record.id > self.last_id_before_horizon && record.id.is_multiple_of(LATE_SAMPLING)
        } else {
            self.last_id_before_horizon = self.last_id_before_horizon.max(record.id);
            true
        }
    }

    fn insert_launch(
        &mut self,
        record: Api,
        label: Option<Name>,
        is_collective: bool,
        calls: &mut CallTracker,
    ) {
        // MSPTI's clock and ours differ a little. That can put a record's edges outside its call, but not its
        // midpoint.
        let midpoint = record.start + (record.end - record.start) / 2;
        let mut is_call_inferred = false;
        let enclosing_call = if is_collective {
            self.mark_launches_within(&record);
            let claimed = calls.claim_collective(record.tid, &record.name, midpoint);
            is_call_inferred = claimed.as_ref().is_some_and(|claimed| claimed.is_inferred);
            claimed.map(|claimed| claimed.call)
        } else {
            calls.enclosing_call(record.tid, midpoint)
        };
        let enqueued = enclosing_call.as_ref().and_then(|call| call.enqueued);
        let issued = enqueued.unwrap_or(record.start);
        let id = record.id;
        let launch = Launch {
            record,
            label,
            is_collective,
            is_for_collective: false,
            enclosing_call: enclosing_call.map(Box::new),
            is_call_inferred,
            issued,
            was_moved: false,
        };
        self.issue_order.insert(IssueKey { issued, id });
        self.launches.insert(id, launch);
    }

    /// A collective is numbered and reported when its call ends, so the kernels that carry it out come just
    /// before it.
    fn mark_launches_within(&mut self, collective: &Api) {
        for id in collective.id.saturating_sub(MAX_ID_DISORDER)..collective.id {
            if let Some(launch) = self.launches.get_mut(id)
                && launch.record.tid == collective.tid
                && (collective.start..=collective.end).contains(&launch.record.start)
            {
                launch.is_for_collective = true;
            }
        }
    }

    /// Takes MSPTI's record of a kernel or a collective on the device.
    pub fn push_work(&mut self, work: Work) {
        self.arrived_work_count += 1;
        self.lacks_names |= work.name.is_empty() && !work.is_on_ai_cpu();
        let is_mislabelled = self.mislabel_detector.check(&work, self.last_stale_id);
        if !is_mislabelled && self.given_up.remove(&work.id) {
            return;
        }
        self.newest_work_start = self.newest_work_start.max(work.start);
        if is_mislabelled {
            return self.hold_unlinked(UnlinkedWork { work, is_mislabelled });
        }
        match self.launches.get(work.id) {
            Some(launch) => self.newest_issue_with_work = self.newest_issue_with_work.max(launch.issued),
            // Its launch was after the horizon.
            None if self.has_launch_after_horizon && work.id > self.last_id_before_horizon => return,
            None if work.id <= self.last_closed_id() => {
                return self.hold_unlinked(UnlinkedWork { work, is_mislabelled });
            }
            // Its launch may still come.
            None => {}
        }
        self.held_work_count += 1;
        match self.work.get_mut(work.id) {
            Some(with_same_id) => with_same_id.push(work),
            None => self.work.insert(work.id, smallvec![work]),
        }
    }

    fn hold_unlinked(&mut self, unlinked: UnlinkedWork) {
        let key = UnlinkedKey {
            start: unlinked.work.start,
            arrival: self.arrived_work_count,
        };
        self.unlinked.insert(key, unlinked);
        self.held_work_count += 1;
    }

    /// No further launch is expected with an id up to this one.
    fn last_closed_id(&self) -> u64 {
        self.last_stale_id.max(self.last_sealed_id)
    }

    pub fn get(&self, id: u64) -> Option<&Launch> {
        self.launches.get(id)
    }

    /// A measure of the memory in use, in launches or kernels.
    pub fn size(&self) -> usize {
        self.launches
            .capacity()
            .max(self.work.capacity())
            .max(self.held_work_count)
    }

    /// When the device started on the work of the launches that are next to be sealed.
    pub fn next_linked_start(&self) -> Option<Time> {
        let next_ids = self.issue_order.ids().take(NEXT_LAUNCHES);
        let next_work = next_ids.filter_map(|id| self.work.get(id)).flatten();
        next_work.map(|work| work.start).min()
    }

    /// Whether MSPTI has reported no launch and no work in this capture.
    pub fn has_seen_nothing(&self) -> bool {
        self.arrived_work_count == 0 && self.last_sealed_id == 0 && self.issue_order.is_empty()
    }

    /// Whether every launch that was issued before `time` has its work.
    pub fn all_have_work_before(&self, time: Time) -> bool {
        self.issue_order
            .all_have_work_before(time, |id| self.work.contains(id))
    }

    /// The launches of kernels that were issued from `from` on and before `to`, in order.
    pub fn kernel_launches(&self, from: Time, to: Time) -> impl DoubleEndedIterator<Item = &Launch> {
        let launches = self
            .issue_order
            .ids_between(from, to)
            .filter_map(|id| self.launches.get(id));
        launches.filter(|launch| !launch.is_collective)
    }

    pub fn fingerprint(&self, launch: &Launch) -> Fingerprint {
        let Some(kernel) = self.work.get(launch.record.id).and_then(|work| work.first()) else {
            return UNKNOWN;
        };
        let of_symbol = |symbol: &Name| FixedState::default().hash_one(kernels::type_in(symbol));
        *self.fingerprints.borrow_mut().get(&kernel.name, of_symbol)
    }

    /// Moves launches into the step that ends at `end`, by giving them an issue time just before it.
    ///
    /// A launch is moved if only its own time puts it between `end` and `until`, and `is_wanted` holds for
    /// it.
    pub fn move_back(&mut self, end: Time, until: Time, is_wanted: impl Fn(&Launch) -> bool) {
        self.issue_order
            .move_back(end, until, |id| match self.launches.get_mut(id) {
                Some(launch) if launch.is_placed_by_time() && is_wanted(launch) => {
                    launch.issued = end - 1;
                    launch.was_moved = true;
                    true
                }
                _ => false,
            });
    }

    /// Removes the launches that were issued before `time`, with their work, in order of id.
    pub fn take_before(&mut self, time: Time) -> Vec<LaunchWithWork> {
        let mut ids = self.issue_order.take_before(time);
        ids.sort_unstable();
        let mut taken = Vec::with_capacity(ids.len());
        for id in ids {
            if let Some(launch) = self.launches.remove(id) {
                taken.push(self.join_with_work(launch));
            }
        }
        taken
    }

    /// Removes the work of a launch, and that of the ids just below it that have no launch.
    fn join_with_work(&mut self, launch: Launch) -> LaunchWithWork {
        let id = launch.record.id;
        let own_work = self.work.remove(id).unwrap_or_default();
        let mut extra_work = Vec::new();
        let mut lost_ids = Vec::new();
        for lower_id in (self.last_closed_id().saturating_add(1)..id).rev() {
            if self.launches.contains(lower_id) {
                break;
            }
            match self.work.remove(lower_id) {
                Some(work) => extra_work.extend(work),
                None if lost_ids.len() == MAX_LOST_IN_ONE_CALL => break,
                None => lost_ids.push(lower_id),
            }
        }
        // The ids below the very first launch may have gone to another client of MSPTI, before the attach.
        if self.last_sealed_id == 0 {
            lost_ids.clear();
        }
        lost_ids.reverse();

        for lost_id in &lost_ids {
            self.give_up(*lost_id);
        }
        if own_work.is_empty() {
            self.give_up(id);
        }
        self.held_work_count -= own_work.len() + extra_work.len();
        self.last_sealed_id = self.last_sealed_id.max(id);
        LaunchWithWork {
            launch,
            own_work,
            extra_work,
            lost_ids,
        }
    }

    fn give_up(&mut self, id: u64) {
        if self.given_up.len() == MAX_GIVEN_UP {
            self.given_up.pop_first();
        }
        self.given_up.insert(id);
    }

    /// Removes the work that started before `time` and that no launch will claim, in order of start.
    pub fn take_unlinked_before(&mut self, time: Time) -> Vec<UnlinkedWork> {
        let first_claimed_id = self.first_claimed_id();
        let unclaimed_ids: Vec<u64> = self
            .work
            .iter()
            .take_while(|(id, _)| *id < first_claimed_id)
            .filter(|(_, with_id)| with_id.iter().all(|work| work.start < time))
            .map(|(id, _)| id)
            .collect();
        let mut taken = Vec::new();
        for id in unclaimed_ids {
            for work in self.work.remove(id).unwrap_or_default() {
                taken.push(UnlinkedWork {
                    work,
                    is_mislabelled: false,
                });
            }
        }
        let later = self.unlinked.split_off(&UnlinkedKey::first_at(time));
        let earlier = mem::replace(&mut self.unlinked, later);
        taken.extend(earlier.into_values());
        self.held_work_count -= taken.len();
        taken.sort_by_key(|unlinked| unlinked.work.start);
        taken
    }

    /// The lowest id whose work belongs to a launch that is still held.
    fn first_claimed_id(&self) -> u64 {
        match self.launches.iter().next() {
            None => u64::MAX,
            Some((next_id, _)) if self.last_sealed_id == 0 => next_id,
            // The ids between the last sealed launch and the next launch belong to the next.
            Some((next_id, _)) => next_id.min(self.last_sealed_id.saturating_add(1)),
        }
    }

    /// Removes the mislabelled kernels that ran before any held launch was made.
    ///
    /// If those are fewer than `wanted`, it takes more, from the kernels that ran before the held launches'
    /// own work.
    pub fn take_mislabelled(&mut self, wanted: usize) -> Vec<UnlinkedWork> {
        let next_launch_start = match self.launches.iter().next() {
            Some((_, launch)) => launch.record.start - MAX_KERNEL_LEAD,
            None => Time::MIN,
        };
        // From the horizon on, most launches are not kept, so the next one may have been made earlier than it
        // seems.
        let next_launch_start = next_launch_start.min(self.horizon.unwrap_or(Time::MAX));
        let until = UnlinkedKey::first_at(self.next_linked_start().unwrap_or(Time::MAX));

        let mut still_wanted = wanted;
        let should_take = |_: &UnlinkedKey, unlinked: &mut UnlinkedWork| {
            let is_taken =
                unlinked.is_mislabelled && (still_wanted > 0 || unlinked.work.start < next_launch_start);
            if is_taken {
                still_wanted = still_wanted.saturating_sub(1);
            }
            is_taken
        };
        let taken: Vec<UnlinkedWork> = self
            .unlinked
            .extract_if(..until, should_take)
            .map(|(_, unlinked)| unlinked)
            .collect();
        self.held_work_count -= taken.len();
        taken
    }
}
