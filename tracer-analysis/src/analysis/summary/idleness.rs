//! The gaps in which a rank's device ran nothing, and what its host did in them.

use super::Activity;
use super::lines::Lines;
use crate::analysis::Breakdown;
use crate::model::{Category, MICROSECOND, MILLISECOND, Name, Slice, Spans, StepData, Time, phase};

/// A shorter gap is the device's own turn from one kernel to the next.
const SHORTEST_GAP: Time = 10 * MICROSECOND;
/// Gaps with no more work than this between them are one stretch.
const LONGEST_BREAK: Time = MILLISECOND;
/// A gap as long as this in which the host calls nothing looks like a garbage collection.
const SILENCE: Time = 200 * MILLISECOND;

#[derive(Debug, Default)]
pub struct Idleness {
    pub by_unit: Vec<StepIdleness>,
    /// Idle time that ended with work whose launch is known, and how much of it with a launch that came in the gap.
    pub before_known_launch: Time,
    pub before_late_launch: Time,
    pub lines: Lines,
    /// Where the device was not recorded: the lines that the host was at while it did not wait.
    pub busy_lines: Lines,
}

/// What happens while the job evaluates or saves is left out.
#[derive(Debug, Default)]
pub struct StepIdleness {
    /// By [`Activity`]: the idle time, and how many slices there were with the longest.
    pub idle: [Time; Activity::ALL.len()],
    pub slices: [(u64, Time); Activity::ALL.len()],
    /// The one with the most idle time.
    pub worst: Option<Stretch>,
    pub silent: (u64, Time),
    /// Only where the device was not recorded.
    pub host_waiting: Option<Time>,
}

#[derive(Clone, Debug)]
pub struct Stretch {
    pub step: Option<u64>,
    /// From the step's start.
    pub offset: Time,
    pub length: Time,
    pub idle: Time,
    /// The range on the host that covers most of it.
    pub during: Option<Name>,
}

impl Idleness {
    pub fn total(&self, activity: Activity) -> Time {
        self.by_unit.iter().map(|unit| unit.idle[activity as usize]).sum()
    }

    /// Of equal ones, the first.
    pub fn worst_of<'a>(units: impl DoubleEndedIterator<Item = &'a StepIdleness>) -> Option<&'a Stretch> {
        units
            .rev()
            .filter_map(|it| it.worst.as_ref())
            .max_by_key(|it| it.idle)
    }

    /// `work` is in order of start.
    pub fn add(
        &mut self,
        unit: &StepData,
        breakdown: &Breakdown,
        work: &[&Slice],
        copies: &Spans,
        activities: &[(Activity, &Slice)],
        host_waits: Option<Spans>,
    ) {
        let (mut own, interludes) = (StepIdleness::default(), phase::interludes(unit));
        let is_training = |slice: &Slice| {
            interludes
                .within((slice.start, slice.end.max(slice.start + 1)))
                .next()
                .is_none()
        };
        for (activity, slice) in activities.iter().filter(|it| is_training(it.1)) {
            let (count, longest) = &mut own.slices[*activity as usize];
            (*count, *longest) = (*count + 1, slice.duration().max(*longest));
        }
        if let Some(waits) = host_waits {
            let whole: Spans = [(unit.start, unit.end)].into_iter().collect();
            own.host_waiting = Some(whole.overlap(&waits));
            self.busy_lines
                .add(unit, &whole.without(&waits).without(&interludes));
        }
        if breakdown.idle.is_none() {
            return self.by_unit.push(own);
        }
        let gaps = self.find_gaps(unit, work, copies).without(&interludes);
        let mut claimed = Spans::default();
        own.idle = Activity::ALL.map(|activity| {
            let slices = activities
                .iter()
                .filter(|(it, _)| *it == activity)
                .map(|(_, slice)| slice);
            let after = |end| {
                gaps.within((end, Time::MAX))
                    .next()
                    .filter(|gap| gap.0 <= end + LONGEST_BREAK)
            };
            let spans: Spans = match activity {
                Activity::Synchronising => slices.filter_map(|slice| after(slice.end)).collect(),
                _ => slices.map(|slice| (slice.start, slice.end)).collect(),
            };
            let idle = gaps.overlap(&spans.without(&claimed));
            if activity != Activity::Synchronising {
                claimed = claimed.iter().chain(spans.iter()).collect();
            }
            idle
        });
        self.lines.add(unit, &gaps);
        own.note_stretches(unit, &gaps);
        own.note_silences(unit, &gaps, &claimed);
        self.by_unit.push(own);
    }

    fn find_gaps(&mut self, unit: &StepData, work: &[&Slice], copies: &Spans) -> Spans {
        let mut reached = unit
            .start
            .max(unit.device.and_then(|it| it.busy_until).unwrap_or(Time::MIN));
        let mut gaps = Vec::new();
        for slice in work {
            if slice.start - reached >= SHORTEST_GAP {
                gaps.push((reached, slice.start));
                if let Some(launch) = slice.cause.map(|it| &unit.slices[it as usize]) {
                    let copying: Time = copies
                        .within((reached, slice.start))
                        .map(|(start, end)| end - start)
                        .sum();
                    let idle = slice.start - reached - copying;
                    self.before_known_launch += idle;
                    self.before_late_launch += if launch.end >= reached { idle } else { 0 };
                }
            }
            reached = reached.max(slice.end);
        }
        gaps.extend((unit.end > reached).then_some((reached, unit.end)));
        Spans::from_iter(gaps).without(copies)
    }
}

impl StepIdleness {
    fn note_stretches(&mut self, unit: &StepData, gaps: &Spans) {
        let gaps: Vec<_> = gaps.iter().collect();
        let idle = |run: &[(Time, Time)]| run.iter().map(|(start, end)| end - start).sum::<Time>();
        let Some(run) = gaps
            .chunk_by(|a, b| b.0 - a.1 <= LONGEST_BREAK)
            .max_by_key(|run| idle(run))
        else {
            return;
        };
        let (start, end) = (run[0].0, run[run.len() - 1].1);
        let overlap = |slice: &Slice| slice.end.min(end) - slice.start.max(start);
        let is_range = |slice: &&Slice| {
            slice.category == Category::Framework
                && !slice.inferred.end
                && !slice.name.starts_with("ProfilerStep#")
        };
        let ranges = unit
            .slices
            .iter()
            .filter(is_range)
            .filter(|slice| overlap(slice) > (end - start) / 2);
        // A module's callers cover a little more than it does, and say less.
        let most = ranges.clone().map(overlap).max().unwrap_or(0);
        let ranges = ranges.filter(|slice| overlap(slice) >= most - most / 4);
        let during = ranges
            .min_by_key(|slice| slice.duration())
            .map(|slice| slice.name.clone());
        self.worst = Some(Stretch {
            step: unit.step,
            offset: start - unit.start,
            length: end - start,
            idle: idle(run),
            during,
        });
    }

    fn note_silences(&mut self, unit: &StepData, gaps: &Spans, claimed: &Spans) {
        let calls = || unit.slices.iter().filter(|slice| slice.category == Category::Api);
        for (start, end) in gaps.iter().filter(|(start, end)| end - start >= SILENCE).take(16) {
            let busy: Spans = calls()
                .map(|it| (it.start, it.end))
                .chain(claimed.iter())
                .collect();
            let heard: Time = busy.within((start, end)).map(|(start, end)| end - start).sum();
            if heard < (end - start) / 100 && calls().next().is_some() {
                self.silent = (self.silent.0 + 1, self.silent.1 + end - start);
            }
        }
    }
}
