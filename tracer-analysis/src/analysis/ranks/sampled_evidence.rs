//! The evidence that stacks and counters add to a slow rank's cause, if the capture has them.

use crate::analysis::advice;
use crate::analysis::finding::Cause;
use crate::analysis::statistics::share;
use crate::analysis::summary::{LineTotals, RankSummary, Summary};
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::{Name, Time, counter};

/// Something on the host is mentioned if it explains more than this share of the delay.
const MIN_EXPLAINED_SHARE: f64 = 0.25;
/// A clock is mentioned if it is at most this share of the peers' clock.
const LOW_CLOCK_SHARE: f64 = 0.95;
/// A rate of disk reads or faults is mentioned if it exceeds twice that of the peers by more than this.
const MIN_RATE_MARGIN: f64 = 10.0;

/// Further evidence about a slow rank.
#[derive(Default)]
pub(super) struct SampledEvidence {
    pub sentences: Vec<String>,
    /// Advice that is more specific than that of the cause.
    pub advice: Option<&'static str>,
    /// The line of Python at which the rank loses its time.
    pub line: Option<Name>,
}

/// A slow rank, and the peers that it is compared with.
struct SlowRank<'a> {
    summary: &'a Summary,
    peers: &'a [&'a RankSummary],
    delay: Time,
}

/// A value on the slow rank, and the median on its peers. A peer without the value counts as 0.
struct ComparedValue {
    own: f64,
    usual: f64,
}

impl SampledEvidence {
    /// The evidence for why `slow` is later than its `peers` by `delay`.
    pub fn of(cause: Cause, slow: &RankSummary, peers: &[&RankSummary], delay: Time) -> Self {
        let slow = SlowRank {
            summary: &slow.summary,
            peers,
            delay,
        };
        let mut evidence = Self::default();
        match cause {
            Cause::Copies => {}
            Cause::Device | Cause::UnevenWork => evidence.sentences.extend(slow.low_clock()),
            Cause::Host | Cause::DataLoading | Cause::GarbageCollection | Cause::Link => {
                if let Some(sentence) = slow.throttling() {
                    evidence.sentences.push(sentence);
                    evidence.advice = Some(phrase(advice::CPU_THROTTLING));
                } else if let Some(sentence) = slow.cpu_contention() {
                    evidence.sentences.push(sentence);
                    evidence
                        .sentences
                        .extend(slow.summary.counters.describe_competitors());
                    evidence.advice = Some(phrase(advice::CPU_CONTENTION));
                }
                evidence.sentences.extend(slow.disk_reads());
                evidence.sentences.extend(slow.major_faults());
                if let Some((excess, line)) = slow.python_line() {
                    let sentence = tr!(
                        "For {time} of that its host is at {line}.",
                        time = time(excess),
                        line
                    );
                    evidence.sentences.push(sentence);
                    evidence.line = Some(line);
                }
            }
        }
        evidence
    }
}

impl SlowRank<'_> {
    fn compare(&self, value_of: impl Fn(&Summary) -> Option<f64>) -> Option<ComparedValue> {
        let own = value_of(self.summary)?;
        let mut others: Vec<f64> = self
            .peers
            .iter()
            .map(|peer| value_of(&peer.summary).unwrap_or(0.0))
            .collect();
        others.sort_by(f64::total_cmp);
        let usual = *others.get(others.len() / 2)?;
        Some(ComparedValue { own, usual })
    }

    fn compare_counter(&self, name: Name) -> Option<ComparedValue> {
        self.compare(|summary| Some(summary.counters.get(&name)?.mean))
    }

    fn high_rate(&self, name: Name) -> Option<ComparedValue> {
        self.compare_counter(name)
            .filter(|rate| rate.own > 2.0 * rate.usual + MIN_RATE_MARGIN)
    }

    fn is_explained_by(&self, excess: Time) -> bool {
        share(excess, self.delay) > MIN_EXPLAINED_SHARE
    }

    /// How much more of a step than its peers the rank spends in some state, if that explains enough of the delay.
    fn excess_time(&self, share_of: impl Fn(&Summary) -> Option<f64>) -> Option<Time> {
        let ComparedValue { own, usual } = self.compare(share_of)?;
        let step_time = self.summary.mean_time(|step| Some(step.duration));
        let excess = ((own - usual) * step_time as f64) as Time;
        self.is_explained_by(excess).then_some(excess)
    }

    fn low_clock(&self) -> Option<String> {
        let ComparedValue { own, usual } = self
            .compare_counter(counter::CLOCK)
            .filter(|clock| clock.own <= LOW_CLOCK_SHARE * clock.usual)?;
        let temperature = match self.compare_counter(counter::TEMPERATURE) {
            Some(ComparedValue { own, usual }) => tr!(
                ", at {own} C against {usual}",
                own = format_args!("{own:.0}"),
                usual = format_args!("{usual:.0}")
            ),
            None => String::new(),
        };
        Some(tr!(
            "Its clock is {own} MHz against their {usual}{temperature}.",
            own = format_args!("{own:.0}"),
            usual = format_args!("{usual:.0}"),
            temperature
        ))
    }

    fn throttling(&self) -> Option<String> {
        let excess = self.excess_time(|summary| summary.counters.throttled_share())?;
        Some(tr!(
            "Its cgroup is throttled for {time} more a step.",
            time = time(excess)
        ))
    }

    /// The threads' waits are added up, because the forward and the backward pass have a thread each.
    fn cpu_contention(&self) -> Option<String> {
        let excess = self
            .excess_time(|summary| Some(summary.counters.run_queue_waits().map(|wait| wait.share).sum()))?;
        let thread = self.summary.counters.worst_run_queue_wait()?.thread;
        Some(tr!(
            "Its launching threads wait {time} more a step for a core, and thread {thread} waits longest.",
            thread,
            time = time(excess)
        ))
    }

    fn disk_reads(&self) -> Option<String> {
        let ComparedValue { own, usual } = self.high_rate(counter::DISK_READ)?;
        Some(tr!(
            "It reads {own} MB/s from disk against their {usual}.",
            own = format_args!("{own:.0}"),
            usual = format_args!("{usual:.0}")
        ))
    }

    fn major_faults(&self) -> Option<String> {
        let ComparedValue { own, usual } = self.high_rate(counter::MAJOR_FAULTS)?;
        Some(tr!(
            "It has {own} major page faults a second against their {usual}.",
            own = format_args!("{own:.0}"),
            usual = format_args!("{usual:.0}")
        ))
    }

    /// How much of the delay the costliest line explains, and that line.
    fn python_line(&self) -> Option<(Time, Name)> {
        let excess_at = |line: &Name| {
            let time_per_step = |summary: &Summary| {
                Some(sampled_lines(summary).time_at(line)? as f64 * summary.per_step_factor())
            };
            let ComparedValue { own, usual } = self.compare(time_per_step)?;
            Some((own - usual) as Time)
        };
        let (excess, line) = sampled_lines(self.summary)
            .iter()
            .filter_map(|(line, _)| Some((excess_at(line)?, line)))
            .max()?;
        self.is_explained_by(excess)
            .then(|| (excess.min(self.delay), line.clone()))
    }
}

/// The lines at which the device was idle. Without device data, these are the lines at which the host was busy.
fn sampled_lines(summary: &Summary) -> &LineTotals {
    let idleness = &summary.idleness;
    if idleness.idle_lines.is_empty() {
        &idleness.busy_lines
    } else {
        &idleness.idle_lines
    }
}
