//! Checks the verdicts and the findings for captures in the vendor's format, from the files to the report.

mod capture;

use std::fs;

use tempfile::TempDir;
use tracer_analysis::analysis::{Cause, FindingKind, Report, VerdictKind};
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::model::{MILLISECOND, Notice};

use self::capture::{HEALTHY, Process, RankPlan, write_capture};

struct Analysed {
    report: Report,
    notices: Vec<Notice>,
}

fn analyse(capture: &TempDir) -> Analysed {
    let inputs = Inputs::find(&[capture.path().into()], None).unwrap();
    let (ranks, outcome) = inputs.summarize(&Selection::default()).unwrap();
    assert!(outcome.is_complete(), "{:?}", outcome.notices);
    Analysed {
        report: Report::of(&ranks),
        notices: outcome.notices,
    }
}

fn report(plans: &[RankPlan]) -> Report {
    analyse(&write_capture(plans)).report
}

/// A healthy job in which only rank 1 follows `plan`.
fn with_rank_1(size: usize, plan: RankPlan) -> Vec<RankPlan> {
    let mut plans = vec![HEALTHY; size];
    plans[1] = plan;
    plans
}

fn idle_for(idle: f64) -> RankPlan {
    RankPlan { idle, ..HEALTHY }
}

fn idle_during(idle: f64, process: Process, name: &'static str) -> RankPlan {
    RankPlan {
        during_idle: Some((process, name)),
        ..idle_for(idle)
    }
}

fn kinds(report: &Report) -> Vec<FindingKind> {
    report.findings.iter().map(|finding| finding.kind).collect()
}

/// The rank and the cause of the first finding, if that is a slow rank.
fn slow_rank(report: &Report) -> Option<(u32, Cause)> {
    let first = report.findings.first()?;
    first.rank.zip(first.cause)
}

#[test]
fn the_rank_that_is_waited_for_is_named_with_its_cause_even_in_a_pair() {
    let loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";
    let faults = [
        (
            Cause::Device,
            RankPlan {
                kernel_time: 15.75,
                ..HEALTHY
            },
        ),
        (
            Cause::UnevenWork,
            RankPlan {
                kernel_count: 10,
                ..idle_for(8.0)
            },
        ),
        (Cause::Host, idle_for(32.0)),
        (Cause::DataLoading, idle_during(32.0, Process::Python, loader)),
        (
            Cause::GarbageCollection,
            idle_during(32.0, Process::GarbageCollector, "GC"),
        ),
    ];
    for size in [2, 3, 16] {
        for (cause, plan) in faults {
            let report = report(&with_rank_1(size, plan));
            assert_eq!(slow_rank(&report), Some((1, cause)), "of {size} ranks");
            assert_eq!(report.findings[0].cost, Some(30 * MILLISECOND));
            assert!(!kinds(&report)[1..].contains(&FindingKind::SlowRank));
        }
    }
}

#[test]
fn a_slow_rank_is_told_apart_from_a_heavy_stage() {
    let in_stage = |stage| RankPlan {
        stage: Some(stage),
        kernel: ["MatMul", "Conv2D"][stage as usize],
        ..HEALTHY
    };
    let mut plans = [0, 0, 0, 1, 1, 1].map(in_stage);
    assert_eq!(slow_rank(&report(&plans)), None);
    plans[2].kernel_time *= 1.3;
    assert_eq!(slow_rank(&report(&plans)), Some((2, Cause::Device)));

    for plan in &mut plans {
        plan.kernel_time = HEALTHY.kernel_time;
        plan.kernel_count += 4 * plan.stage.unwrap();
    }
    let uneven = report(&plans);
    assert_eq!(uneven.verdict.kind, VerdictKind::Imbalance);
    assert_eq!(uneven.findings[0].ranks, [3, 4, 5]);
}

#[test]
fn a_job_without_a_slow_rank_still_gets_a_verdict() {
    let verdict = |plans: &[RankPlan]| report(plans).verdict.kind;
    assert_eq!(verdict(&with_rank_1(4, idle_for(6.0))), VerdictKind::Nobody);
    assert_eq!(verdict(&[idle_for(60.0); 4]), VerdictKind::HostBound);
    assert_eq!(verdict(&[HEALTHY]), VerdictKind::NotEnoughData);
}

#[test]
fn a_rank_that_is_absent_is_named() {
    let capture = write_capture(&[HEALTHY; 4]);
    fs::remove_dir_all(capture.path().join("rank2_ascend_pt")).unwrap();
    let Analysed { report, notices } = analyse(&capture);

    let names_rank_2 = |notice: &Notice| notice.diagnostic.text.ends_with("has no capture of rank 2");
    assert!(notices.iter().any(names_rank_2), "{notices:?}");
    assert!(
        report.verdict.text.contains("among the 3 of 4"),
        "{:?}",
        report.verdict
    );
}

#[test]
fn each_rule_fires_on_its_own_fault_and_the_costliest_comes_first() {
    use FindingKind::{AiCpu, AllocationChurn, Compilation, FormatConversion, GarbageCollection, HostBound};

    let found = |plan| kinds(&report(&[plan]));
    let on_ai_cpu = RankPlan {
        core: "AI_CPU",
        ..HEALTHY
    };
    let converting = RankPlan {
        kernel: "trans_TransData_0",
        ..idle_for(30.0)
    };
    let compiling = idle_during(30.0, Process::Cann, "AscendCL@aclopCompileAndExecute");
    let freeing = idle_during(30.0, Process::Cann, "AscendCL@aclrtFree");
    let collecting = idle_during(30.0, Process::GarbageCollector, "GC");

    assert_eq!(found(HEALTHY), []);
    assert_eq!(found(on_ai_cpu), [AiCpu]);
    assert_eq!(found(converting), [FormatConversion, HostBound]);
    assert_eq!(found(compiling), [Compilation]);
    assert_eq!(found(freeing), [HostBound, AllocationChurn]);
    assert_eq!(found(collecting), [HostBound, GarbageCollection]);
}
