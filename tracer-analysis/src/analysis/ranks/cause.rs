//! Finds why a slow rank is slow.
//!
//! Its own work consists of computing, copying and idle time. So the delay is in one of these.

use super::advice::{BALANCE_EXPERTS, BALANCE_SEQUENCES};
use super::limits::{MAX_PEERS, MIN_SLOW_SHARE};
use super::slower_kernels::SlowerKernels;
use crate::analysis::finding::Cause;
use crate::analysis::host_activity::HostActivity;
use crate::analysis::replay::{Profile, Replay};
use crate::analysis::statistics::{median, share};
use crate::analysis::summary::{Summary, worst_stretch};
use crate::model::Time;
use crate::model::language::{phrase, tr};
use crate::model::quantity::percent;

/// Inputs count as equally large if they differ by less than this share.
const MAX_EQUAL_INPUT_SHARE: f64 = 0.002;
/// The activities that can explain extra idle time, each with its cause and its words in the evidence.
const IDLE_ACTIVITIES: [(HostActivity, Cause, &str); 4] = [
    (
        HostActivity::GarbageCollection,
        Cause::GarbageCollection,
        "in garbage collections",
    ),
    (
        HostActivity::DataLoading,
        Cause::DataLoading,
        "in the data loader",
    ),
    (HostActivity::Compilation, Cause::Host, "while operators compile"),
    (
        HostActivity::Allocation,
        Cause::Host,
        "in calls that allocate memory",
    ),
];

/// The cause of a rank's delay.
pub(super) struct Explanation {
    pub cause: Cause,
    /// The cause in words, for one rank and for several.
    pub reason: [&'static str; 2],
    /// The extra work cannot be dropped, but other ranks could take a share of it.
    pub is_shareable: bool,
    pub evidence: String,
    /// Advice that is more specific than that of the cause.
    pub advice: Option<&'static str>,
}

/// A slow lane, and the lanes that it is compared with.
struct Suspect<'a> {
    replay: &'a Replay<'a>,
    lane: usize,
    peers: &'a [usize],
    steps: &'a [usize],
}

/// A quantity in the mean step: that of the slow rank, and the median of its peers.
struct Compared {
    own: i64,
    usual: i64,
}

impl Compared {
    fn excess(&self) -> i64 {
        self.own - self.usual
    }

    fn growth(&self) -> f64 {
        if self.usual > 0 {
            share(self.excess(), self.usual)
        } else {
            0.0
        }
    }
}

impl Explanation {
    pub fn new(cause: Cause, evidence: String) -> Self {
        let reason = match cause {
            Cause::Device => [phrase("its device is slower"), phrase("their devices are slower")],
            Cause::UnevenWork => [phrase("it has more work"), phrase("they have more work")],
            Cause::DataLoading => [
                phrase("it waits for its data"),
                phrase("they wait for their data"),
            ],
            Cause::GarbageCollection => [phrase("Python collects garbage"); 2],
            Cause::Copies => [
                phrase("its copies of memory take longer"),
                phrase("their copies of memory take longer"),
            ],
            Cause::Host => [
                phrase("its host is slow to launch"),
                phrase("their hosts are slow to launch"),
            ],
            Cause::Link => [phrase("its link is slower"), phrase("their links are slower")],
        };
        Self {
            cause,
            reason,
            is_shareable: false,
            evidence,
            advice: None,
        }
    }
}

/// Explains why a lane's own work takes longer in some steps than that of its `peers`, whose profile is `usual`.
pub(super) fn find_cause(
    replay: &Replay,
    lane: usize,
    peers: &[usize],
    usual: &Profile,
    steps: &[usize],
) -> Explanation {
    let suspect = Suspect {
        replay,
        lane,
        peers: &peers[..peers.len().min(MAX_PEERS)],
        steps,
    };
    let own = replay.profile(&replay.durations, &[lane], steps);
    let extra_idle = own.work.idle - usual.work.idle;
    if own.work.computing - usual.work.computing >= extra_idle {
        suspect.explain_computing(&own, usual)
    } else {
        suspect.explain_idle_time(extra_idle)
    }
}

/// Explains why a lane is idle for `extra_idle` more than its `peers`.
pub(super) fn find_cause_of_idle_time(
    replay: &Replay,
    lane: usize,
    peers: &[usize],
    extra_idle: Time,
) -> Explanation {
    let suspect = Suspect {
        replay,
        lane,
        peers: &peers[..peers.len().min(MAX_PEERS)],
        steps: &replay.all_steps(),
    };
    suspect.explain_idle_time(extra_idle)
}

/// The idle time that an activity can explain in one of a summary's steps.
///
/// A gap beside an overlapped collective is not attributed to any activity, so its longest slice counts too.
pub(super) fn time_in_activity(summary: &Summary, step: usize, activity: HostActivity) -> Time {
    let in_step = summary.idleness.by_step[step].activity(activity);
    in_step.idle.max(in_step.longest)
}

impl Suspect<'_> {
    fn compare(&self, value_of: impl Fn(usize, usize) -> i64) -> Compared {
        let mean = |lane: usize| {
            let sum: f64 = self.steps.iter().map(|&step| value_of(lane, step) as f64).sum();
            (sum / self.steps.len() as f64) as i64
        };
        Compared {
            own: mean(self.lane),
            usual: median(self.peers.iter().map(|&peer| mean(peer))).unwrap_or(0),
        }
    }

    /// Compares a value that each step of a summary has.
    fn compare_summaries(&self, value_of: impl Fn(&Summary, usize) -> i64) -> Compared {
        self.compare(|lane, step| {
            let own_steps = self.replay.steps[step].lanes[lane].steps.clone();
            let values = own_steps.map(|own_step| value_of(&self.replay.ranks[lane].summary, own_step));
            values.fold(0, i64::saturating_add)
        })
    }

    /// Decides whether a rank computes for longer because it has more work, or because its device is slower.
    fn explain_computing(&self, own: &Profile, usual: &Profile) -> Explanation {
        let replay = self.replay;
        let explanation = |cause, detail: &str| {
            let (own, usual) = (replay.time(own.work.computing), replay.time(usual.work.computing));
            Explanation::new(
                cause,
                tr!(
                    "It computes for {own} against their {usual}, {detail}",
                    own,
                    usual,
                    detail
                ),
            )
        };
        let shareable = |detail: &str, advice| Explanation {
            is_shareable: true,
            advice: Some(advice),
            ..explanation(Cause::UnevenWork, detail)
        };
        let kernels = self.compare(|lane, step| replay.steps[step].lanes[lane].kernel_count as i64);
        if kernels.growth() > MIN_SLOW_SHARE {
            let (own, usual) = (replay.per_step(kernels.own), replay.per_step(kernels.usual));
            return explanation(
                Cause::UnevenWork,
                &tr!("in {own} kernels against {usual}.", own, usual),
            );
        }

        let slower = SlowerKernels::of(replay, self.lane, self.peers, own, usual);
        if slower.are_the_experts {
            return Explanation {
                reason: [
                    phrase("its experts are overloaded"),
                    phrase("their experts are overloaded"),
                ],
                ..shareable(
                    phrase("and the difference is in the experts' kernels between the all-to-alls."),
                    phrase(BALANCE_EXPERTS),
                )
            };
        }
        let elements = self.compare_summaries(|summary, step| summary.timeline.steps[step].input_elements);
        if elements.growth() > MIN_SLOW_SHARE {
            return shareable(
                &tr!(
                    "on inputs that are {percent} larger.",
                    percent = percent(elements.growth())
                ),
                phrase(BALANCE_SEQUENCES),
            );
        }
        if slower.are_mostly_attention {
            return shareable(
                phrase("and attention slows down most, as longer sequences would make it."),
                phrase(BALANCE_SEQUENCES),
            );
        }
        if elements.usual > 0 && elements.growth().abs() < MAX_EQUAL_INPUT_SHARE {
            return explanation(
                Cause::Device,
                phrase("in the same kernels on inputs of the same size."),
            );
        }
        // A slow device slows down most kernels.
        if slower.share < 0.5 {
            let detail = tr!(
                "but only {percent} of the computing is slower, as larger inputs would make it.",
                percent = percent(slower.share)
            );
            return Explanation {
                is_shareable: true,
                ..explanation(Cause::UnevenWork, &detail)
            };
        }
        let detail = match elements.usual {
            0 => phrase(
                "in the same kernels. The capture has no shapes, so larger inputs would look the same.",
            ),
            _ => phrase("in the same kernels on inputs of about the same size."),
        };
        explanation(Cause::Device, detail)
    }

    /// Finds the copies or the activity of the host that explain more than half of `extra_idle`, if any do.
    fn explain_idle_time(&self, extra_idle: Time) -> Explanation {
        let replay = self.replay;
        let copying = self.compare_summaries(|summary, step| summary.steps[step].copying.unwrap_or(0));
        if copying.excess() > extra_idle / 2 {
            let (own, usual) = (replay.time(copying.own), replay.time(copying.usual));
            return Explanation::new(
                Cause::Copies,
                tr!("It copies for {own} against their {usual}.", own, usual),
            );
        }

        let evidence = tr!(
            "Its device is idle for {time} more than theirs",
            time = replay.time(extra_idle)
        );
        let excess_in = |activity| {
            self.compare_summaries(|summary, step| time_in_activity(summary, step, activity))
                .excess()
        };
        let largest = IDLE_ACTIVITIES
            .into_iter()
            .max_by_key(|&(activity, ..)| excess_in(activity));
        if let Some((activity, cause, words)) = largest
            && excess_in(activity) > extra_idle / 2
        {
            let part = replay.time(excess_in(activity).min(extra_idle));
            return Explanation::new(
                cause,
                tr!(
                    "{evidence}, {part} of it {words}.",
                    evidence,
                    part,
                    words = phrase(words)
                ),
            );
        }
        let by_step = &replay.ranks[self.lane].summary.idleness.by_step;
        let own_steps = self
            .steps
            .iter()
            .flat_map(|&step| &by_step[replay.steps[step].lanes[self.lane].steps.clone()]);
        match worst_stretch(own_steps).and_then(|stretch| stretch.during.as_ref()) {
            Some(range) => Explanation::new(
                Cause::Host,
                tr!("{evidence}, longest during {range}.", evidence, range),
            ),
            None => Explanation::new(Cause::Host, tr!("{evidence}.", evidence)),
        }
    }
}
