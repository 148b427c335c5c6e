//! The verdicts on real jobs whose cause is known. Without `NPU_TRACE_REAL_DATA`, these tests are skipped.

use tracer_analysis::analysis::{FindingKind, Report, VerdictKind};
use tracer_analysis::merge::{Inputs, Selection};

use super::real::real;

fn report_on(name: &str) -> Option<Report> {
    let inputs = Inputs::find(&[real(name)?], None).unwrap();
    let (ranks, _) = inputs.summarize(&Selection::default()).unwrap();
    Some(Report::of(&ranks))
}

#[test]
fn the_replay_of_every_real_job_is_within_two_percent() {
    for name in [
        "stage-imbalance",
        "pipeline-llm",
        "mindspore-2023",
        "alexnet-text-level1",
    ] {
        let Some(report) = report_on(name) else { return };
        let replay = report.replay.unwrap();
        assert!(
            50 * (replay.replayed - replay.step).abs() < replay.step,
            "{name}: {replay:?}"
        );
        assert!(replay.trusted, "{name}: {replay:?}");
    }
}

#[test]
fn the_published_slowdown_of_a_heavy_last_stage_is_reproduced() {
    let Some(report) = report_on("stage-imbalance") else {
        return;
    };
    assert_eq!(report.findings[0].kind, FindingKind::UnevenStages);
    assert_eq!(report.findings[0].ranks, [6, 7]);
    let slowdown = report.replay.unwrap().slowdown.unwrap();
    assert!((slowdown - 1.179).abs() < 0.02, "{slowdown}");
}

#[test]
fn the_stage_with_the_loss_is_named_from_two_ranks_of_four_without_a_host_side() {
    let Some(report) = report_on("pipeline-llm") else {
        return;
    };
    assert_eq!(report.verdict.kind, VerdictKind::Imbalance);
    assert_eq!(report.findings[0].ranks, [2]);
    assert!(
        report.findings[0]
            .advice
            .contains("of the 14 layers from stage 1"),
        "{:?}",
        report.findings[0]
    );
}

#[test]
fn no_rank_is_blamed_for_a_wait_in_the_first_step() {
    let Some(report) = report_on("mindspore-2023") else {
        return;
    };
    assert!(
        !report
            .findings
            .iter()
            .any(|finding| finding.kind.compares_ranks()),
        "{:?}",
        report.findings
    );
}
