//! Turns what a replay saves into the cost of a finding, and names its ranks and steps.

use super::limits::MIN_SLOW_SHARE;
use crate::analysis::finding::Finding;
use crate::analysis::replay::Replay;
use crate::analysis::statistics::{median, scaled, share};
use crate::analysis::workload::Workload;
use crate::model::language::tr;
use crate::model::quantity::time;
use crate::model::text::shorten;
use crate::model::{RangeSet, Time};

const MAX_RANK_LIST_WIDTH: usize = 48;

impl Replay<'_> {
    /// A time of the replay as a share of its mean step.
    pub(in crate::analysis) fn share_of_step(&self, time: Time) -> f64 {
        share(time, self.check.measured)
    }

    pub(super) fn workload(&self) -> Workload {
        Workload::of(self.ranks[0])
    }

    /// Whether a saving is large enough for a verdict.
    pub(super) fn is_costly(&self, saving: Time) -> bool {
        self.share_of_step(saving) > MIN_SLOW_SHARE
    }

    /// Scales a time of the replay to one step. They differ if steps that are not aligned were replayed as one.
    pub(in crate::analysis) fn per_step(&self, time: Time) -> Time {
        let has_steps = self.ranks.iter().all(|rank| rank.summary.has_whole_steps());
        if self.steps[0].number.is_some() || !has_steps {
            return time;
        }
        let periods = self
            .ranks
            .iter()
            .map(|rank| rank.summary.mean_time(|step| Some(step.period())));
        scaled(median(periods).unwrap_or(0), self.share_of_step(time))
    }

    /// A time of the replay as text, for one step.
    pub(super) fn time(&self, replayed: Time) -> String {
        time(self.per_step(replayed))
    }

    /// Such as ` by 2.00 ms`, or nothing if the replay cannot be trusted.
    pub(super) fn by_time(&self, saving: Time) -> String {
        if self.check.is_trusted() {
            tr!(" by {time}", time = self.time(saving))
        } else {
            String::new()
        }
    }

    /// The finding for these lanes. It has the cost `saving`, unless the replay cannot be trusted.
    pub(super) fn priced(&self, finding: Finding, lanes: &[usize], saving: Time) -> Finding {
        let saving = self.check.is_trusted().then_some(saving);
        let ranks: Vec<u32> = lanes.iter().map(|&lane| self.rank_number(lane)).collect();
        Finding {
            rank: finding.rank.or(ranks.iter().min().copied()),
            ranks,
            cost: saving.map(|saving| self.per_step(saving)),
            share: saving.map(|saving| self.share_of_step(saving)),
            ..finding
        }
    }

    /// Such as `ranks 4-5,7`.
    pub(super) fn rank_list(&self, lanes: &[usize]) -> String {
        let ranks = RangeSet::of_ranks(lanes.iter().map(|&lane| self.rank_number(lane)));
        shorten(&ranks.labelled("rank"), MAX_RANK_LIST_WIDTH)
    }

    /// Such as `steps 3,7-9`, in the numbers that a lane's rank has for them.
    pub(super) fn step_list(&self, lane: usize, steps: &[usize]) -> String {
        let number =
            |&step: &usize| self.ranks[lane].summary.steps[self.steps[step].lanes[lane].steps.start].step;
        let numbers: RangeSet = steps.iter().filter_map(number).collect();
        shorten(&numbers.labelled("step"), MAX_RANK_LIST_WIDTH)
    }

    /// The hosts that have exactly these lanes, if other hosts were captured too.
    pub(super) fn whole_hosts(&self, lanes: &[usize]) -> Option<Vec<&str>> {
        let host = |lane: usize| self.ranks[lane].rank.host.as_str();
        let mut hosts: Vec<&str> = lanes.iter().map(|&lane| host(lane)).collect();
        hosts.sort_unstable();
        hosts.dedup();
        let on_hosts = (0..self.ranks.len()).filter(|&lane| hosts.binary_search(&host(lane)).is_ok());
        let are_whole = on_hosts.count() == lanes.len() && lanes.len() < self.ranks.len();
        (are_whole && lanes.len() > hosts.len() && !hosts.contains(&"")).then_some(hosts)
    }
}
