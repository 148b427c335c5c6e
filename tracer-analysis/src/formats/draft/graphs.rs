//! The work of a replayed graph. It has no launches of its own, and repeats the numbers that it was recorded with.

use foldhash::{HashMap, HashSet};

use super::slice::{DraftSlice, DraftStep, RequestedSlice};
use crate::align::CollectiveKind;
use crate::model::{Category, MICROSECOND, Name, Slice, StepData, Time, Track, key};

/// A call with one of these in its name runs a whole graph.
const GRAPH_LAUNCHES: [&str; 3] = ["aclmdlRIExecute", "aclmdlExecute", "GraphLaunch"];
/// A device that has work waiting pauses for less than this between two kernels.
const MIN_IDLE_GAP: Time = 20 * MICROSECOND;

/// Kernels and collectives that follow each other on the device and have no launches.
struct UnlinkedRun<'r, 'w> {
    work: &'r mut [&'w mut RequestedSlice],
    /// When the work before the run was asked for.
    previous_request: Option<Time>,
    /// When the work before the run ended.
    previous_end: Time,
}

fn is_graph_launch(slice: &Slice) -> bool {
    slice.category == Category::Api && GRAPH_LAUNCHES.iter().any(|part| slice.name.contains(part))
}

/// If a graph was recorded during the capture, all its replays point to the launches of the recording. This removes those links.
pub fn unlink_replayed_work(slices: &mut [DraftSlice]) {
    if !slices
        .iter()
        .any(|draft_slice| is_graph_launch(&draft_slice.slice))
    {
        return;
    }
    let mut effects: HashMap<(u32, Name), Vec<usize>> = HashMap::default();
    for (index, DraftSlice { slice, .. }) in slices.iter().enumerate() {
        if slice.category.is_work()
            && let Some(cause) = slice.cause
            && !is_graph_launch(&slices[cause as usize].slice)
        {
            effects
                .entry((cause, slice.name.clone()))
                .or_default()
                .push(index);
        }
    }
    for index in effects
        .into_values()
        .filter(|indices| indices.len() > 1)
        .flatten()
    {
        slices[index].slice.cause = None;
        slices[index].origin = None;
    }
}

/// Infers when the work that has no launch was asked for. `steps` are in order, and there is at least one.
pub fn infer_request_times(slices: &mut [RequestedSlice], steps: &[DraftStep]) {
    let mut launches: Vec<Time> = slices
        .iter()
        .filter(|requested| is_graph_launch(&requested.slice))
        .map(|requested| requested.slice.start)
        .collect();
    launches.sort_unstable();
    let mut work: Vec<&mut RequestedSlice> = slices
        .iter_mut()
        .filter(|requested| requested.slice.category.is_work())
        .collect();
    work.sort_by_key(|requested| requested.slice.start);

    let mut previous_request = None;
    let mut previous_end = Time::MIN;
    let mut rest = work.as_mut_slice();
    while !rest.is_empty() {
        let unlinked_count = rest.iter().take_while(|work| work.requested_at.is_none()).count();
        let (current, later) = rest.split_at_mut(unlinked_count.max(1));
        if unlinked_count > 0 {
            // The device works in order, so the run's graph was launched before the work that follows it.
            let next_request = later.first().and_then(|work| work.requested_at);
            let launch_count = launches.partition_point(|time| next_request.is_none_or(|next| *time <= next));
            let mut run = UnlinkedRun {
                work: current,
                previous_request,
                previous_end,
            };
            run.infer_requests(&launches[..launch_count], steps);
        }
        previous_request = current[current.len() - 1].requested_at;
        previous_end = current
            .iter()
            .map(|work| work.slice.end)
            .fold(previous_end, Time::max);
        rest = later;
    }
}

impl UnlinkedRun<'_, '_> {
    fn infer_requests(&mut self, launches: &[Time], steps: &[DraftStep]) {
        for work in self.work.iter_mut() {
            work.slice.inferred.step = work.step.is_none() && steps.len() > 1;
        }
        let launches = &launches[launches.partition_point(|time| Some(*time) <= self.previous_request)..];
        if !self.split_evenly(launches) {
            self.follow_times(launches, steps);
        }
    }

    /// Gives each launch an equal part of the run, if all parts have the same work. This is right even if the host is steps ahead.
    fn split_evenly(&mut self, launches: &[Time]) -> bool {
        if launches.len() < 2 || !self.work.len().is_multiple_of(launches.len()) {
            return false;
        }
        let length = self.work.len() / launches.len();
        let sorted_names = |replay: &[&mut RequestedSlice]| {
            let mut names: Vec<Name> = replay.iter().map(|work| work.slice.name.clone()).collect();
            names.sort_unstable();
            names
        };
        let names = sorted_names(&self.work[..length]);
        let mut replays = self.work.chunks(length).zip(launches);
        if !replays.all(|(replay, launch)| replay[0].slice.start >= *launch && sorted_names(replay) == names)
        {
            return false;
        }
        for (index, work) in self.work.iter_mut().enumerate() {
            work.requested_at = Some(launches[index / length]);
        }
        true
    }

    /// Work goes with the last graph that was launched before it. Without one, it goes with the work before it, unless
    /// the device was idle when a new step began.
    fn follow_times(&mut self, launches: &[Time], steps: &[DraftStep]) {
        let last_step_end = steps[steps.len() - 1].end;
        for work in self.work.iter_mut() {
            let start = work.slice.start;
            let launch = launches[..launches.partition_point(|time| *time <= start)].last();
            let step = steps[..steps.partition_point(|step| step.start <= start)].last();
            let was_idle = start.saturating_sub(self.previous_end) >= MIN_IDLE_GAP;
            let new_step = step.filter(|step| was_idle && step.start >= self.previous_end);
            let inherited = self
                .previous_request
                .filter(|_| start <= last_step_end)
                .map(|previous| new_step.map_or(previous, |step| step.start.max(previous)));
            work.requested_at = launch.copied().or(inherited);
            self.previous_request = work.requested_at;
            self.previous_end = self.previous_end.max(work.slice.end);
        }
    }
}

/// Removes the sequence numbers of each communicator that has one number in several steps.
///
/// Such numbers do not tell its collectives apart, so these are then known by their step and their position in it.
pub fn forget_repeated_sequences(steps: &mut [StepData]) {
    let mut first_steps: HashMap<(&Name, i64), usize> = HashMap::default();
    let mut repeating: HashSet<Track> = HashSet::default();
    for (step_index, step) in steps.iter().enumerate() {
        for slice in &step.slices {
            if let Track::Communicator(communicator) = &slice.track
                && let Some(sequence) = slice.number(key::SEQUENCE)
                && CollectiveKind::of(slice.operation()).involves_all()
                && *first_steps.entry((communicator, sequence)).or_insert(step_index) != step_index
            {
                repeating.insert(slice.track.clone());
            }
        }
    }
    if repeating.is_empty() {
        return;
    }
    for slice in steps.iter_mut().flat_map(|step| &mut step.slices) {
        if repeating.contains(&slice.track) {
            slice.args.retain(|(name, _)| *name != key::SEQUENCE);
        }
    }
}
