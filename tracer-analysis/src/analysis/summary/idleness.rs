//! The gaps in which a rank's device ran nothing, and what its host did in them.

use super::lines::LineTotals;
use crate::analysis::breakdown::Breakdown;
use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::CountAndTime;
use crate::model::{Category, MICROSECOND, MILLISECOND, Name, Slice, Span, Spans, StepData, Time, phase};

/// A shorter gap is only the device's own switch from one kernel to the next.
const MIN_GAP: Time = 10 * MICROSECOND;
/// Gaps with no more work than this between them belong to one idle stretch.
const MAX_WORK_IN_STRETCH: Time = MILLISECOND;
/// A gap of this length in which the host makes no calls is a pause, which looks like a garbage collection.
const MIN_PAUSE: Time = 200 * MILLISECOND;
/// Only this many long gaps of a step are checked for pauses.
const MAX_PAUSES_PER_STEP: usize = 16;

/// A rank's idle time on the device, and its causes.
#[derive(Debug, Default)]
pub(in crate::analysis) struct Idleness {
    /// One entry for each entry of the summary's steps.
    pub by_step: Vec<StepIdleness>,
    /// The idle time that ended with work whose launch is known.
    pub before_known_launch: Time,
    /// The part of that time in which the launch had not yet been made when the gap began.
    pub before_late_launch: Time,
    /// The Python lines that the host was at while the device was idle.
    pub idle_lines: LineTotals,
    /// The Python lines that the host was at while it did not wait. They are kept only without device data.
    pub busy_lines: LineTotals,
}

/// The idle time of one step. The time in evaluation and checkpoints is left out.
#[derive(Debug, Default)]
pub(in crate::analysis) struct StepIdleness {
    by_activity: [ActivityIdleness; HostActivity::ALL.len()],
    /// The stretch with the most idle time.
    pub worst_stretch: Option<IdleStretch>,
    /// The long gaps in which the host made no calls.
    pub pauses: CountAndTime,
    /// How long the host waited for the device or for other ranks. It is known only without device data.
    pub host_waiting: Option<Time>,
}

/// One activity of the host in one step.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::analysis) struct ActivityIdleness {
    /// The idle time that is attributed to the activity.
    pub idle: Time,
    /// The number of its slices.
    pub count: u64,
    /// The duration of its longest slice.
    pub longest: Time,
}

/// A run of gaps on the device with very little work between them.
#[derive(Clone, Debug)]
pub(in crate::analysis) struct IdleStretch {
    pub step: Option<u64>,
    /// The time from the step's start to the first gap.
    pub offset: Time,
    /// The time from the start of the first gap to the end of the last.
    pub length: Time,
    /// The total length of the gaps.
    pub idle: Time,
    /// The range on the host that covers most of the stretch.
    pub during: Option<Name>,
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
    /// The idle time of all steps that is attributed to an activity.
    pub fn total(&self, activity: HostActivity) -> Time {
        self.by_step.iter().map(|step| step.activity(activity).idle).sum()
    }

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
        let excluded = phase::evaluation_and_checkpoints(step);
        let mut idleness = StepIdleness::default();
        idleness.count_activities(activities, &excluded);
        if let Some(waits) = host_waits {
            let whole = Spans::from_iter([(step.start, step.end)]);
            idleness.host_waiting = Some(whole.overlap(&waits));
            self.busy_lines
                .add(step, &whole.without(&waits).without(&excluded));
        }
        if breakdown.idle.is_some() {
            let gaps = self.add_gaps(step, work, copies).without(&excluded);
            let explained = idleness.attribute_gaps(&gaps, activities);
            idleness.worst_stretch = find_worst_stretch(step, &gaps);
            idleness.pauses = find_pauses(step, &gaps, &explained);
            self.idle_lines.add(step, &gaps);
        }
        self.by_step.push(idleness);
    }

    /// Returns the gaps of a step without its copies, and counts those that end with a known launch.
    fn add_gaps(&mut self, step: &StepData, work: &[&Slice], copies: &Spans) -> Spans {
        let mut busy_until = step.start.max(step.earlier_work_end());
        let mut gaps = Vec::new();
        for slice in work {
            if slice.start - busy_until >= MIN_GAP {
                let gap = (busy_until, slice.start);
                gaps.push(gap);
                if let Some(launch) = slice.cause {
                    let idle = slice.start - busy_until - copies.length_within(gap);
                    self.before_known_launch += idle;
                    if step.slices[launch as usize].end >= busy_until {
                        self.before_late_launch += idle;
                    }
                }
            }
            busy_until = busy_until.max(slice.end);
        }
        if step.end > busy_until {
            gaps.push((busy_until, step.end));
        }
        Spans::from_iter(gaps).without(copies)
    }
}

impl StepIdleness {
    pub fn activity(&self, activity: HostActivity) -> ActivityIdleness {
        self.by_activity[activity as usize]
    }

    fn count_activities(&mut self, activities: &[ActivitySlice], excluded: &Spans) {
        for &ActivitySlice { activity, slice } in activities {
            // An instant needs a length to intersect anything.
            if !excluded.intersects((slice.start, slice.end.max(slice.start + 1))) {
                let total = &mut self.by_activity[activity as usize];
                total.count += 1;
                total.longest = total.longest.max(slice.duration());
            }
        }
    }

    /// Attributes the gaps to the activities. Returns the times of all activities other than synchronisation.
    fn attribute_gaps(&mut self, gaps: &Spans, activities: &[ActivitySlice]) -> Spans {
        let mut explained = Spans::default();
        for activity in HostActivity::ALL {
            let slices = activities
                .iter()
                .filter(|entry| entry.activity == activity)
                .map(|entry| entry.slice);
            let is_synchronisation = activity == HostActivity::Synchronisation;
            let spans: Spans = if is_synchronisation {
                slices.filter_map(|slice| gap_after(gaps, slice.end)).collect()
            } else {
                slices.map(Slice::span).collect()
            };
            self.by_activity[activity as usize].idle = gaps.overlap(&spans.without(&explained));
            if !is_synchronisation {
                explained = explained.iter().chain(spans.iter()).collect();
            }
        }
        explained
    }
}

/// The rest of the gap that is open at `time`, or the gap that begins very soon after it.
fn gap_after(gaps: &Spans, time: Time) -> Option<Span> {
    gaps.within((time, Time::MAX))
        .next()
        .filter(|&(start, _)| start <= time + MAX_WORK_IN_STRETCH)
}

fn find_worst_stretch(step: &StepData, gaps: &Spans) -> Option<IdleStretch> {
    let gaps: Vec<Span> = gaps.iter().collect();
    let idle_time = |stretch: &[Span]| stretch.iter().map(|(start, end)| end - start).sum::<Time>();
    let stretch = gaps
        .chunk_by(|(_, end), (next_start, _)| next_start - end <= MAX_WORK_IN_STRETCH)
        .max_by_key(|stretch| idle_time(stretch))?;
    let &(start, _) = stretch.first()?;
    let &(_, end) = stretch.last()?;
    Some(IdleStretch {
        step: step.step,
        offset: start - step.start,
        length: end - start,
        idle: idle_time(stretch),
        during: covering_range(step, (start, end)).map(|range| range.name.clone()),
    })
}

/// The framework's range that best says what the host did in a span. It covers more than half of the span.
fn covering_range(step: &StepData, (start, end): Span) -> Option<&Slice> {
    let overlap = |slice: &Slice| slice.end.min(end) - slice.start.max(start);
    let candidates = step.slices.iter().filter(|slice| {
        slice.category == Category::Framework
            && !slice.inferred.end
            && !slice.name.starts_with("ProfilerStep#")
            && overlap(slice) > (end - start) / 2
    });
    // A module's callers cover a little more than it does, but say less. So take the shortest of the nearly best.
    let max_overlap = candidates.clone().map(overlap).max()?;
    candidates
        .filter(|slice| overlap(slice) >= max_overlap - max_overlap / 4)
        .min_by_key(|slice| slice.duration())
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
