//! The state of a job that makes steps, from the report on a capture.

use super::result::{Diagnosis, NextStep, State, json_name};
use crate::analysis::finding::{Finding, FindingKind};
use crate::analysis::ranks::can_compare_hosts;
use crate::analysis::report::{Report, is_server};
use crate::analysis::summary::RankSummary;
use crate::analysis::verdict::VerdictKind;
use crate::model::language::{phrase, tr};
use crate::model::quantity::time;
use crate::model::{CaptureOutcome, NoticeKind, RangeSet};

/// The findings that are faults of this run. The others say how a healthy job could be made faster.
const FAULTS: [FindingKind; 10] = [
    FindingKind::DataLoading,
    FindingKind::GarbageCollection,
    FindingKind::Compilation,
    FindingKind::AllocationChurn,
    FindingKind::GraphFallback,
    FindingKind::Retransmission,
    FindingKind::CpuContention,
    FindingKind::CpuThrottling,
    FindingKind::Frequency,
    FindingKind::NetworkRetries,
];
/// A fault that delays no rank more than the others makes a job slow from this share of a step on.
const MIN_SHARE_OF_FAULT: f64 = 0.2;
/// With one of these, the rank that is to blame may be one that was not seen.
const RANKS_UNSEEN: [NoticeKind; 5] = [
    NoticeKind::HostFailed,
    NoticeKind::RankFailed,
    NoticeKind::RankUnreadable,
    NoticeKind::RanksAbsent,
    NoticeKind::LeftBehind,
];

impl Diagnosis {
    /// `outcome` has all notices, also those about hosts that could not be reached.
    pub fn of_report(ranks: &[RankSummary], report: &Report, outcome: &CaptureOutcome) -> Self {
        if report.verdict.kind == VerdictKind::Idle {
            return Self::new(State::Idle, &report.verdict.text, NextStep::AwaitRequests);
        }
        let is_fault = |finding: &&Finding| {
            FAULTS.contains(&finding.kind) && finding.share.is_some_and(|share| share >= MIN_SHARE_OF_FAULT)
        };
        let compared = report
            .findings
            .first()
            .filter(|finding| finding.kind.compares_ranks());
        if let Some(finding) = compared.or(report.findings.iter().find(is_fault)) {
            return Self::of_finding(finding, ranks.len(), report);
        }
        if let Some(leak) = report
            .findings
            .iter()
            .find(|finding| finding.kind == FindingKind::MemoryGrowth)
        {
            return Self {
                state: State::Diverging,
                next: NextStep::Monitor,
                ..Self::of_finding(leak, ranks.len(), report)
            };
        }

        let Some(step) = ranks
            .iter()
            .find(|rank| rank.summary.has_whole_steps())
            .and_then(|rank| rank.summary.typical())
        else {
            let text = phrase("No whole step was recorded, so the job's speed is not known.");
            return Self::new(State::Undecided, text, NextStep::WaitLonger);
        };
        let mut notices = outcome.notices.iter();
        if notices.any(|notice| notice.incomplete && RANKS_UNSEEN.contains(&notice.kind)) {
            let seen = match report.verdict.kind {
                VerdictKind::NotEnoughData => &report.verdict.text,
                _ => phrase("Nothing is wrong with the ranks that were seen."),
            };
            let text = tr!(
                "{seen} Some ranks were not seen, and the warnings name them.",
                seen
            );
            return Self::new(State::Undecided, text, NextStep::WaitLonger);
        }
        let speed = tr!("A step takes {time}.", time = time(step.period()));
        let has_no_device_data = step.computing.is_none() && report.replay.is_none();
        let is_alone = ranks.len() == 1 && ranks[0].rank.world_size.unwrap_or(1) == 1;
        let text = match report.verdict.kind {
            _ if is_server(ranks) || report.rl.is_some() => report.verdict.text.clone(),
            VerdictKind::NotEnoughData if is_alone => tr!("{speed} No fault was found.", speed),
            VerdictKind::NotEnoughData if has_no_device_data && can_compare_hosts(ranks) => {
                tr!(
                    "{speed} No rank's host is slower than the others'. There is no data from the devices.",
                    speed
                )
            }
            VerdictKind::NotEnoughData => {
                return Self::new(
                    State::Undecided,
                    format!("{speed} {}", report.verdict.text),
                    NextStep::Capture,
                );
            }
            _ => format!("{speed} {}", report.verdict.text),
        };
        Self::new(State::Healthy, text, NextStep::Monitor)
    }

    fn of_finding(finding: &Finding, rank_count: usize, report: &Report) -> Self {
        let alike = report.findings.iter().filter(|other| other.kind == finding.kind);
        let mut named: Vec<u32> = alike.flat_map(|other| other.ranks.iter().copied()).collect();
        let mild = RangeSet::of_ranks(finding.mild_ranks.iter().copied());
        named.retain(|rank| !mild.contains((*rank).into()));
        named.sort_unstable();
        named.dedup();
        // In these, no rank is late, or the late one is chance.
        let blames_nobody = matches!(
            finding.kind,
            FindingKind::SlowCollective | FindingKind::SlowLink | FindingKind::GenerationTail
        );
        if named.len() == rank_count && rank_count > 1 {
            named.clear();
        }
        let (culprits, suspects) = if blames_nobody {
            (Vec::new(), named)
        } else {
            (named, Vec::new())
        };
        let mut text = tr!(
            "{text}. {evidence}",
            text = finding.text,
            evidence = finding.evidence
        );
        if let Some(first_letter) = text.get_mut(..1) {
            first_letter.make_ascii_uppercase();
        }
        Self {
            culprits,
            suspects,
            cause: finding.cause.and_then(json_name).or(json_name(finding.kind)),
            location: finding.line.as_ref().map(ToString::to_string),
            cost: finding.cost,
            share: finding.share,
            advice: Some(finding.advice.clone()),
            ..Self::new(State::Slow, text, NextStep::OpenTrace)
        }
    }
}
