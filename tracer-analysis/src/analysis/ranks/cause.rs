//! Finds why a slow rank is slow.
//!
//! Apart from communication, a step consists of computing, copying and idle time. So the delay is in one of these.

use super::peers::MIN_SLOW_SHARE;
use crate::analysis::finding::Cause;
use crate::analysis::host_activity::HostActivity;
use crate::analysis::statistics::{median, share};
use crate::analysis::summary::{RankSummary, Summary, worst_stretch};
use crate::model::quantity::{percent, time};
use crate::model::{MICROSECOND, Time};

/// A shorter kernel is too noisy to compare between ranks.
const MIN_COMPARED_KERNEL_TIME: Time = 5 * MICROSECOND;
/// The number of input elements is capped, so that differences fit in an `i64`.
const MAX_INPUT_ELEMENTS: f64 = 1e18;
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

/// The cause of a rank's delay, with a sentence of evidence.
pub(super) struct Explanation {
    pub cause: Cause,
    pub evidence: String,
}

/// A quantity in the mean step: that of the slow rank, and the median of its peers.
struct Compared {
    own: i64,
    usual: i64,
}

impl Compared {
    fn of(slow: &RankSummary, peers: &[&RankSummary], value_of: impl Fn(&Summary) -> i64) -> Self {
        Self {
            own: value_of(&slow.summary),
            usual: median(peers.iter().map(|peer| value_of(&peer.summary))).unwrap_or(0),
        }
    }

    /// Compares a total over the whole capture, after scaling it to one step.
    fn of_total(slow: &RankSummary, peers: &[&RankSummary], total_of: impl Fn(&Summary) -> f64) -> Self {
        Self::of(slow, peers, |summary| {
            (total_of(summary) * summary.per_step_factor()) as i64
        })
    }

    fn excess(&self) -> i64 {
        self.own - self.usual
    }

    fn is_clearly_more(&self) -> bool {
        self.usual > 0 && share(self.excess(), self.usual) > MIN_SLOW_SHARE
    }
}

/// Explains why `slow` is later than its `peers` by `delay`.
pub(super) fn find_cause(slow: &RankSummary, peers: &[&RankSummary], delay: Time) -> Explanation {
    let computing = Compared::of(slow, peers, |summary| summary.mean_time(|step| step.computing));
    if computing.excess() >= delay / 2 {
        return explain_computing(slow, peers, &computing);
    }
    let remaining_delay = delay - computing.excess();
    let copying = Compared::of(slow, peers, |summary| summary.mean_time(|step| step.copying));
    if copying.excess() > remaining_delay / 2 {
        return Explanation {
            cause: Cause::Copies,
            evidence: format!(
                "It copies for {} against their {}.",
                time(copying.own),
                time(copying.usual)
            ),
        };
    }
    explain_idle_time(slow, peers, remaining_delay)
}

/// Decides whether a rank computes for longer because it has more work, or because its device is slower.
fn explain_computing(slow: &RankSummary, peers: &[&RankSummary], computing: &Compared) -> Explanation {
    let explanation = |cause, detail: &str| Explanation {
        cause,
        evidence: format!(
            "It computes for {} against their {}, {detail}",
            time(computing.own),
            time(computing.usual)
        ),
    };
    let kernels = Compared::of_total(slow, peers, |summary| summary.kernels as f64);
    if kernels.is_clearly_more() {
        let detail = format!("in {} kernels against {}.", kernels.own, kernels.usual);
        return explanation(Cause::UnevenWork, &detail);
    }
    let elements = Compared::of_total(slow, peers, |summary| {
        summary.patterns.input_elements.min(MAX_INPUT_ELEMENTS)
    });
    if elements.is_clearly_more() {
        let growth = percent(share(elements.excess(), elements.usual));
        return explanation(Cause::UnevenWork, &format!("on inputs that are {growth} larger."));
    }
    if elements.usual > 0 {
        return explanation(Cause::Device, "in the same kernels on inputs of the same size.");
    }
    if let Some(peer) = peers.first() {
        let KernelCounts { slower, compared } = compare_kernels(&slow.summary, &peer.summary);
        // A slow device slows down most kernels.
        if 3 * slower < compared {
            let detail = format!(
                "but only {slower} of its {compared} longer kernels are slower, as larger inputs would make them."
            );
            return explanation(Cause::UnevenWork, &detail);
        }
    }
    explanation(
        Cause::Device,
        "in the same kernels. The capture has no shapes, so larger inputs would look the same.",
    )
}

/// Finds the activity of the host that explains more than half of `extra_idle`, if any does.
fn explain_idle_time(slow: &RankSummary, peers: &[&RankSummary], extra_idle: Time) -> Explanation {
    let mut cause = Cause::Host;
    let mut evidence = format!("Its device is idle for {} more than theirs", time(extra_idle));
    let excess_in = |activity| {
        Compared::of_total(slow, peers, |summary| summary.idleness.total(activity) as f64).excess()
    };
    let largest = IDLE_ACTIVITIES
        .into_iter()
        .max_by_key(|&(activity, ..)| excess_in(activity));
    if let Some((activity, activity_cause, words)) = largest
        && excess_in(activity) > extra_idle / 2
    {
        cause = activity_cause;
        evidence += &format!(", {} of it {words}", time(excess_in(activity).min(extra_idle)));
    } else if let Some(stretch) = worst_stretch(slow.summary.idleness.by_step.iter())
        && let Some(range) = &stretch.during
    {
        evidence += &format!(", longest during {range}");
    }
    evidence += ".";
    Explanation { cause, evidence }
}

/// The numbers of different kernels that two ranks both have.
#[derive(Default)]
struct KernelCounts {
    /// The kernels that are long enough to compare.
    compared: usize,
    /// The compared kernels that take over 10% longer on the slow rank.
    slower: usize,
}

fn compare_kernels(slow: &Summary, peer: &Summary) -> KernelCounts {
    let mut counts = KernelCounts::default();
    for (name, own) in slow.by_symbol.iter() {
        let Some(theirs) = peer.by_symbol.get(name) else {
            continue;
        };
        let usual = theirs.mean_duration();
        if usual >= MIN_COMPARED_KERNEL_TIME {
            counts.compared += 1;
            counts.slower += usize::from(own.mean_duration() > usual + usual / 10);
        }
    }
    counts
}
