//! Ends an interval: turns each rank's meter into metrics, and finds the stragglers of each job.

use tracer_analysis::analysis::{RankSummary, Report};
use tracer_analysis::model::Rank;
use tracer_analysis::model::metrics::RankMetrics;

use super::rank::{MonitoredRank, MonitoredRanks};
use super::settings::LiveSettings;

/// Returns the metrics of the ranks that have joined, in the order of their labels, and resets their meters.
pub(super) fn take_metrics(ranks: &mut MonitoredRanks, settings: &LiveSettings) -> Vec<RankMetrics> {
    let mut joined: Vec<&mut MonitoredRank> = ranks.values_mut().filter(|rank| rank.has_joined()).collect();
    joined.sort_by(|a, b| a.label.cmp(&b.label));
    let mut all_metrics = Vec::new();
    for job in joined.chunk_by_mut(|a, b| a.job() == b.job()) {
        let summaries: Vec<RankSummary> = job.iter_mut().map(|rank| take_summary(rank)).collect();
        let findings = Report::of(&summaries).findings;
        for rank in job {
            let straggler_finding = findings
                .iter()
                .find(|finding| finding.cause.is_some() && finding.ranks.contains(&rank.label.rank));
            let mut meter = std::mem::take(&mut rank.meter);
            let serving = std::mem::take(&mut meter.serving);
            all_metrics.push(RankMetrics {
                step: rank.history.newest_whole_step().map(|step| step.number),
                last_step_end_ns: rank.last_step_end,
                straggler: straggler_finding.map(|finding| finding.text.clone()),
                memory: rank.memory.clone(),
                serving: rank.engine.map(|engine| serving.into_metrics(engine.is_idle)),
                ..meter.into_metrics(rank.label.clone(), settings)
            });
        }
    }
    all_metrics
}

fn take_summary(rank: &mut MonitoredRank) -> RankSummary {
    RankSummary {
        // The ranks' intervals do not hold quite the same steps, so the ranks are compared by their means.
        rank: Rank {
            has_own_steps: true,
            ..rank.trainer.rank.clone()
        },
        summary: std::mem::take(&mut rank.meter.summary),
    }
}
