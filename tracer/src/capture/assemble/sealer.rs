//! Takes all that belongs to the oldest segment out of the store, and makes its step data.
//!
//! A call or a launch belongs to the segment in which it was issued, and work belongs with its launch. Work
//! with no launch belongs to a segment until the device turns to a later segment's work. A segment before the
//! window is taken out in the same way, and then thrown away.

use std::collections::BTreeSet;

use tracer_analysis::model::event::LossSource;
use tracer_analysis::model::{DeviceCoverage, StepData, Time};

use super::end_placer::{EndPlacer, QueueAtEnd};
use super::event_store::EventStore;
use super::kernel_names::KernelNamer;
use super::launch::{LaunchWithWork, UnlinkedWork};
use super::readiness::queue_passed_by;
use super::slice_builder::{MissingCounts, SegmentSlices, SliceBuilder};
use super::thread_calls::HostCall;
use super::window::{Segment, SegmentKind, Window};

/// The limit matters to a monitor's capture, which has no end.
const MAX_UNSURE_STEPS: usize = 1024;

/// When the probes were in place.
#[derive(Clone, Copy)]
pub struct ProbeCoverage {
    /// From this time on, every source that will run is running.
    pub armed_at: Option<Time>,
    /// The probes saw every enqueue from `armed_at` up to this time.
    pub enqueues_seen_until: Time,
}

/// Seals segments, oldest first, and keeps count of what they lack.
#[derive(Default)]
pub struct Sealer {
    pub end_placer: EndPlacer,
    pub missing_counts: MissingCounts,
    /// How many segments of the window MSPTI was silent in: see [`SegmentContents::is_mspti_silent`].
    pub silent_segments: u64,
    /// The steps at whose start or end some launches may have been put in the wrong step.
    pub unsure_steps: BTreeSet<u64>,
    namer: KernelNamer,
    /// The job is a server, whose device has nothing to report between its steps.
    may_rightly_idle: bool,
    /// When the device finished the work of the sealed segments.
    device_busy_until: Option<Time>,
}

/// One segment's share of the store.
struct SegmentContents {
    host_calls: Vec<HostCall>,
    has_replay: bool,
    launches: Vec<LaunchWithWork>,
    unlinked: Vec<UnlinkedWork>,
    /// When the last of the work ended.
    work_end: Option<Time>,
}

impl Sealer {
    pub fn new(is_server: bool) -> Self {
        let mut end_placer = EndPlacer::default();
        end_placer.are_steps_unlike = is_server;
        Self {
            end_placer,
            may_rightly_idle: is_server,
            ..Self::default()
        }
    }

    /// Removes the oldest segment from `window`. Returns its data, unless it lies before the window.
    pub fn seal_first_segment(
        &mut self,
        window: &mut Window,
        store: &mut EventStore,
        coverage: ProbeCoverage,
    ) -> Option<StepData> {
        let segment = window.segments.pop_front()?;
        self.place_end(&segment, window, store, coverage);
        let contents = SegmentContents::take(&segment, store);
        let busy_until = self.device_busy_until;
        self.device_busy_until = busy_until.max(contents.work_end);
        let is_whole = match segment.kind {
            SegmentKind::BeforeWindow => return None,
            SegmentKind::Step { is_whole, .. } => is_whole,
            SegmentKind::Stepless => true,
        };

        let was_device_recorded = store
            .device_recording
            .as_ref()
            .is_some_and(|recording| recording.start <= segment.start && segment.end <= recording.end);
        let expects_work = !self.may_rightly_idle || segment.kind != SegmentKind::Stepless;
        let was_silent = was_device_recorded && expects_work && contents.is_mspti_silent(&segment, store);
        if was_silent {
            self.silent_segments += 1;
        }

        let host_calls = contents
            .host_calls
            .into_iter()
            .filter_map(|call| trim_to_window(call, &segment, window.start()?))
            .collect();
        let is_paired_by_order = store.order_pairing.is_some();
        let mut builder = SliceBuilder::new(
            &store.calls,
            &mut self.missing_counts,
            &mut self.namer,
            host_calls,
            is_paired_by_order,
        );
        builder.add_launches(contents.launches);
        builder.add_unlinked(contents.unlinked);
        let SegmentSlices {
            mut slices,
            missing_records,
        } = builder.finish(was_device_recorded);
        slices.extend(store.losses.slices(segment.start, segment.end));

        let missing = missing_records + store.losses.count(LossSource::Agent, segment.start, segment.end);
        let was_armed = coverage
            .armed_at
            .is_some_and(|armed_at| armed_at <= segment.start);
        Some(StepData {
            step: segment.step_number(),
            start: segment.start,
            end: segment.end,
            partial: !is_whole || !was_armed,
            is_inferred: false,
            device: (was_device_recorded && !was_silent).then_some(DeviceCoverage { missing, busy_until }),
            slices,
            counter_values: Vec::new(),
        })
    }

    /// Moves a segment's late launches into it. `window` holds the segments that follow.
    fn place_end(
        &mut self,
        segment: &Segment,
        window: &Window,
        store: &mut EventStore,
        coverage: ProbeCoverage,
    ) {
        let queue = &store.calls.queue;
        let next_segment = window.segments.front();
        let next_end = next_segment
            .map(|next| next.end)
            .or(queue.progress.end_after(segment.end));
        let were_enqueues_seen = coverage
            .armed_at
            .is_some_and(|armed_at| (armed_at..=coverage.enqueues_seen_until).contains(&segment.end));
        let queue_at_end = QueueAtEnd {
            passed_by: queue_passed_by(store, segment),
            was_followed: were_enqueues_seen && queue.has_matched_all_since(segment.end),
            consumer: queue.sole_consumer(),
            passage: queue.progress.passage(segment.end),
            next_end: next_end.unwrap_or(Time::MAX),
        };
        let is_sure = self
            .end_placer
            .place(segment, queue_at_end, &window.segments, &mut store.launches);
        store.calls.queue.progress.forget_before(segment.end);
        if !is_sure && self.unsure_steps.len() < MAX_UNSURE_STEPS {
            self.unsure_steps.extend(segment.step_number());
            self.unsure_steps
                .extend(next_segment.and_then(Segment::step_number));
        }
    }
}

impl SegmentContents {
    fn take(segment: &Segment, store: &mut EventStore) -> Self {
        let mut host_calls = store.held_calls.take_before(segment.end);
        let has_replay = host_calls.iter().any(|call| call.is_replay);
        let launches = store.launches.take_before(segment.end);
        host_calls.extend(take_queued_markers(segment, &launches, store));
        let linked_work = launches
            .iter()
            .flat_map(|launch| launch.own_work.iter().chain(&launch.extra_work));
        let linked_end = linked_work.map(|work| work.end).max();

        let mut unlinked_until = segment.end.max(linked_end.unwrap_or(0));
        if has_replay {
            unlinked_until = unlinked_until.max(end_of_graphs(store));
        }
        let mut unlinked = store.launches.take_unlinked_before(unlinked_until);
        let still_missing = missing_kernels_at_end(&launches, &unlinked);
        unlinked.extend(store.launches.take_mislabelled(still_missing));

        let unlinked_end = unlinked.iter().map(|unlinked| unlinked.work.end).max();
        Self {
            host_calls,
            has_replay,
            launches,
            unlinked,
            work_end: linked_end.max(unlinked_end),
        }
    }

    /// Whether MSPTI reported nothing in a whole step, or nothing in any segment so far.
    ///
    /// MSPTI's result codes hide most failures, so such a segment is not taken for one in which the device
    /// was idle.
    fn is_mspti_silent(&self, segment: &Segment, store: &EventStore) -> bool {
        let is_empty = self.launches.is_empty() && self.unlinked.is_empty() && !self.has_replay;
        let is_whole_step = matches!(segment.kind, SegmentKind::Step { is_whole: true, .. });
        is_empty && (is_whole_step || store.launches.has_seen_nothing())
    }
}

/// The time up to which the kernels of a sealed segment's graphs run. They have no launches, so they go on until
/// the work of a later launch begins.
///
/// If the next replay comes before any such launch, its kernels cannot be told from the earlier ones. They are
/// then assumed to start at once.
fn end_of_graphs(store: &EventStore) -> Time {
    let next_replay = store.held_calls.next_replay_start().unwrap_or(Time::MAX);
    let is_launch_first = store
        .launches
        .kernel_launches(Time::MIN, next_replay)
        .next()
        .is_some();
    match store.launches.next_linked_start() {
        Some(next_linked) if is_launch_first => next_linked,
        next_linked => next_replay.min(next_linked.unwrap_or(Time::MAX)),
    }
}

/// torch_npu makes its markers on the task queue's thread, which may get to them only after their step has
/// ended. The queue keeps its order, so a marker that comes before the step's last launch is the step's too.
fn take_queued_markers(
    segment: &Segment,
    launches: &[LaunchWithWork],
    store: &mut EventStore,
) -> Vec<HostCall> {
    let mut records = launches.iter().rev().map(|joined| &joined.launch.record);
    match records.find(|record| Some(record.tid) != segment.ended_by) {
        Some(last) if last.start > segment.end => {
            store.held_calls.take_markers(last.tid, segment.end..last.start)
        }
        _ => Vec::new(),
    }
}

/// Drops a call from before the window, unless it reaches the middle of `segment`. Then it is kept from the
/// window's start on. If all such calls were kept, a range around every step would leave a sliver of the step
/// before.
fn trim_to_window(mut call: HostCall, segment: &Segment, window_start: Time) -> Option<HostCall> {
    if call.issued >= window_start {
        return Some(call);
    }
    let was_queued = call.issued != call.slice.start;
    let middle = segment.start + (segment.end - segment.start) / 2;
    if was_queued || call.slice.end < middle {
        return None;
    }
    call.slice.start = window_start.min(call.slice.end);
    call.slice.inferred.start = true;
    Some(call)
}

/// How many of a segment's last kernels have not come, not even as mislabelled kernels.
fn missing_kernels_at_end(launches: &[LaunchWithWork], unlinked: &[UnlinkedWork]) -> usize {
    let newest_first = || {
        launches
            .iter()
            .rev()
            .filter(|joined| !joined.launch.is_collective)
    };
    let without_work: usize = newest_first()
        .take_while(|joined| joined.own_work.is_empty())
        .map(|joined| joined.lost_ids.len() + 1)
        .sum();
    let last_linked_start = newest_first()
        .find_map(|joined| joined.own_work.first())
        .map_or(Time::MIN, |work| work.start);
    let mislabelled = unlinked
        .iter()
        .filter(|unlinked| unlinked.is_mislabelled && unlinked.work.start > last_linked_start)
        .count();
    without_work.saturating_sub(mislabelled)
}
