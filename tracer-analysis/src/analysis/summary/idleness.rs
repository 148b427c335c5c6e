//! The gaps in which a rank's device ran nothing, and what its host did in them.

use std::cmp::Reverse;

use borsh::{BorshDeserialize, BorshSerialize};

use super::gaps::{Gap, MIN_GAP};
use super::launches::{GapContext, LaunchTiming};
use super::lines::LineTotals;
use super::one_offs::OneOffs;
use super::stretches::{IdleStretch, MAX_WORK_IN_STRETCH, find_worst_stretch};
use crate::analysis::breakdown::Breakdown;
use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::CountAndTime;
use crate::model::{Category, MILLISECOND, Slice, Span, Spans, StepData, Time, phase};

/// A gap of this length in which the host makes no calls is a pause, which looks like a garbage collection.
const MIN_PAUSE: Time = 200 * MILLISECOND;
/// A shorter call does not compile its operator, but only launches it.
const MIN_COMPILATION: Time = 5 * MILLISECOND;
/// Only this many long gaps of a step are checked for pauses.
const MAX_PAUSES_PER_STEP: usize = 16;

/// A rank's idle time on the device, and its causes.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct Idleness {
    /// One entry for each entry of the summary's steps.
    pub by_step: Vec<StepIdleness>,
    /// What the capture has that does not recur.
    pub one_offs: OneOffs,
    /// The Python lines that the host was at while the device was idle.
    pub idle_lines: LineTotals,
    /// The Python lines that the host was at while it did not wait. They are kept only without device data.
    pub busy_lines: LineTotals,
}

/// The idle time of one step. The time in evaluation and checkpoints is left out.
#[derive(BorshDeserialize, BorshSerialize, Clone, Debug, Default)]
pub(in crate::analysis) struct StepIdleness {
    by_activity: [ActivityIdleness; HostActivity::ALL.len()],
    /// The idle time that does not recur.
    pub one_off: Time,
    /// The copying that does not recur.
    pub one_off_copying: Time,
    /// The idle time that recurs while operators compile.
    pub compiling: Time,
    /// Whether the work that ended the other idle time had been launched.
    pub launches: LaunchTiming,
    /// The stretch with the most idle time.
    pub worst_stretch: Option<IdleStretch>,
    /// The long gaps in which the host made no calls.
    pub pauses: CountAndTime,
    /// How long the host waited for the device or for other ranks. It is known only without device data.
    pub host_waiting: Option<Time>,
}

/// One activity of the host in one step.
#[derive(BorshDeserialize, BorshSerialize, Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct ActivityIdleness {
    /// The idle time that is attributed to the activity.
    pub idle: Time,
    /// The number of its slices.
    pub count: u64,
    /// The number and the time of its slices that have no other of them inside. A compiling call, for
    /// example, lies inside the call that also runs the operator.
    pub innermost: CountAndTime,
    /// The duration of its longest slice.
    pub longest: Time,
}

/// A slice on the host, with the activity that it shows.
pub(in crate::analysis) struct ActivitySlice<'a> {
    pub activity: HostActivity,
    pub slice: &'a Slice,
}

/// The stretch with the most idle time in any of the steps. In a tie, it is the first.
pub(in crate::analysis) fn worst_stretch<'a>(
    steps: impl DoubleEndedIterator<Item = &'a StepIdleness>,
) -> Option<&'a IdleStretch> {
    steps
        .rev()
        .filter_map(|step| step.worst_stretch.as_ref())
        .max_by_key(|stretch| stretch.idle)
}

impl Idleness {
    /// Adds a step. `work` is its kernels and collectives, in order of start.
    pub fn add(
        &mut self,
        step: &StepData,
        breakdown: &Breakdown,
        work: &[&Slice],
        copies: &Spans,
        activities: &[ActivitySlice],
        host_waits: Option<Spans>,
    ) {
        let phases = phase::evaluation_and_checkpoints(step);
        let mut idleness = StepIdleness::default();
        if let Some(waits) = host_waits {
            let whole = Spans::from_iter([(step.start, step.end)]);
            idleness.host_waiting = Some(whole.overlap(&waits));
            self.busy_lines.add(step, &whole.without(&waits).without(&phases));
        }
        if breakdown.idle.is_none() {
            idleness.count_activities(activities, |_| &phases);
            self.by_step.push(idleness);
            return;
        }

        let all_gaps = Gap::all(step, work);
        let one_offs = self.one_offs.add(step, work, &all_gaps);
        let phases_and_edges = union(&phases, &one_offs.edges);
        let phases_and_one_offs = union(&phases, &one_offs.all);
        // A collection or a fetch is worth naming even if it is the only one.
        let excluded_for = |activity| match activity {
            HostActivity::GarbageCollection | HostActivity::DataLoading => &phases_and_edges,
            _ => &phases_and_one_offs,
        };
        let long_gaps = all_gaps
            .iter()
            .filter(|gap| gap.length() >= MIN_GAP || gap.next.is_none());
        let gaps = long_gaps.map(|gap| gap.span).collect::<Spans>().without(copies);
        let recurring = gaps.without(&phases_and_one_offs);

        idleness.count_activities(activities, excluded_for);
        let explained = idleness.attribute_gaps(&gaps, activities, excluded_for);
        idleness.worst_stretch = find_worst_stretch(step, &recurring);
        idleness.pauses = find_pauses(step, &recurring, &explained);
        self.idle_lines.add(step, &gaps.without(&phases));

        let is_compiling = |entry: &ActivitySlice| {
            entry.activity == HostActivity::Compilation && entry.slice.duration() >= MIN_COMPILATION
        };
        let compiling = observed_spans(activities, is_compiling).without(&one_offs.all);
        idleness.one_off = gaps.overlap(&one_offs.all);
        idleness.one_off_copying = copies.overlap(&one_offs.all);
        idleness.compiling = gaps.overlap(&compiling);

        let ignored = union(&union(&one_offs.all, &compiling), copies);
        let waits = observed_spans(activities, |entry| {
            entry.activity == HostActivity::Synchronisation
        });
        let context = GapContext {
            ignored: &ignored,
            copies,
            host_busy: explained.without(&waits).without(&ignored),
            host_waits: waits.without(&ignored),
        };
        idleness.launches = LaunchTiming::of(step, work, &all_gaps, &context);
        self.by_step.push(idleness);
    }
}

impl StepIdleness {
    pub fn activity(&self, activity: HostActivity) -> ActivityIdleness {
        self.by_activity[activity as usize]
    }

    /// `excluded_for` gives the times at which an activity does not count.
    fn count_activities<'a>(
        &mut self,
        activities: &[ActivitySlice],
        excluded_for: impl Fn(HostActivity) -> &'a Spans,
    ) {
        // An instant needs a length to intersect anything.
        let is_counted = |&ActivitySlice { activity, slice }: &ActivitySlice| {
            !excluded_for(activity).intersects((slice.start, slice.end.max(slice.start + 1)))
        };
        let mut counted: Vec<&ActivitySlice> = activities.iter().filter(|entry| is_counted(entry)).collect();
        counted.sort_by_key(|entry| {
            (
                entry.activity as usize,
                entry.slice.start,
                Reverse(entry.slice.end),
            )
        });
        for (index, &&ActivitySlice { activity, slice }) in counted.iter().enumerate() {
            let total = &mut self.by_activity[activity as usize];
            total.count += 1;
            total.longest = total.longest.max(slice.duration());
            let has_inner = counted
                .get(index + 1)
                .is_some_and(|next| next.activity == activity && next.slice.end <= slice.end);
            if !has_inner && !slice.inferred.end {
                total.innermost.add_one(slice.duration());
            }
        }
    }

    /// Attributes the gaps to the activities. Returns the times of all activities other than synchronisation.
    fn attribute_gaps<'a>(
        &mut self,
        gaps: &Spans,
        activities: &[ActivitySlice],
        excluded_for: impl Fn(HostActivity) -> &'a Spans,
    ) -> Spans {
        let mut explained = Spans::default();
        for activity in HostActivity::ALL {
            let slices = activities
                .iter()
                .filter(|entry| entry.activity == activity)
                .map(|entry| entry.slice);
            let is_synchronisation = activity == HostActivity::Synchronisation;
            let spans: Spans = if is_synchronisation {
                let gaps = gaps.without(excluded_for(activity));
                slices.filter_map(|slice| gap_after(&gaps, slice.end)).collect()
            } else {
                slices.map(Slice::span).collect()
            };
            let own = spans.without(&explained).without(excluded_for(activity));
            self.by_activity[activity as usize].idle = gaps.overlap(&own);
            if !is_synchronisation {
                explained = union(&explained, &spans);
            }
        }
        explained
    }
}

fn union(one: &Spans, other: &Spans) -> Spans {
    one.iter().chain(other.iter()).collect()
}

/// The times of the wanted activities. An inferred end may be much too late, so such a slice is left out.
fn observed_spans(activities: &[ActivitySlice], is_wanted: impl Fn(&ActivitySlice) -> bool) -> Spans {
    activities
        .iter()
        .filter(|entry| !entry.slice.inferred.end && is_wanted(entry))
        .map(|entry| entry.slice.span())
        .collect()
}

/// The rest of the gap that is open at `time`, or the gap that begins very soon after it.
fn gap_after(gaps: &Spans, time: Time) -> Option<Span> {
    gaps.within((time, Time::MAX))
        .next()
        .filter(|&(start, _)| start <= time + MAX_WORK_IN_STRETCH)
}

/// Counts the long gaps in which the host is in calls or `explained` activities for under 1% of the time.
fn find_pauses(step: &StepData, gaps: &Spans, explained: &Spans) -> CountAndTime {
    let mut pauses = CountAndTime::default();
    let mut long_gaps = gaps
        .iter()
        .filter(|(start, end)| end - start >= MIN_PAUSE)
        .peekable();
    let calls = || step.slices.iter().filter(|slice| slice.category == Category::Api);
    // If no calls were recorded at all, their absence from a gap means nothing.
    if long_gaps.peek().is_none() || calls().next().is_none() {
        return pauses;
    }
    let active: Spans = calls().map(Slice::span).chain(explained.iter()).collect();
    for (start, end) in long_gaps.take(MAX_PAUSES_PER_STEP) {
        if active.length_within((start, end)) < (end - start) / 100 {
            pauses.add_one(end - start);
        }
    }
    pauses
}
