//! The rules, on captures whose every time is chosen.

use std::fs;

use super::made::{self, CANN, COLLECTOR, PYTHON, Plan, USUAL};
use super::*;

#[test]
fn the_rank_that_is_waited_for_is_named_with_its_cause_even_in_a_pair() {
    let waiting = |during| Plan {
        idle: 32.0,
        during,
        ..USUAL
    };
    let faults = [
        (
            "device",
            Plan {
                kernel_time: 15.75,
                ..USUAL
            },
        ),
        (
            "uneven_work",
            Plan {
                kernels: 10,
                idle: 8.0,
                ..USUAL
            },
        ),
        ("host", waiting(None)),
        (
            "data_loading",
            waiting(Some((
                PYTHON,
                "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
            ))),
        ),
        ("garbage_collection", waiting(Some((COLLECTOR, "GC")))),
    ];
    for (size, (cause, plan)) in [2, 3, 16]
        .into_iter()
        .flat_map(|size| faults.map(|it| (size, it)))
    {
        let report = report(made::with_one(size, 1, plan).path());
        assert_eq!(culprit(&report), Some((1, cause)), "of {size} ranks");
        assert_eq!(report["findings"][0]["cost_us"], 30_000.0);
        assert_eq!(kinds(&report).iter().filter(|it| **it == "slow_rank").count(), 1);
    }
}

#[test]
fn only_like_stages_are_compared() {
    let stage = |stage| Plan {
        stage: Some(stage),
        kernels: 8 + 4 * stage,
        ..USUAL
    };
    let mut plans = [0, 0, 0, 1, 1, 1].map(stage);
    assert_eq!(culprit(&report(made::job(&plans).path())), None);
    plans[2].kernel_time *= 1.3;
    assert_eq!(culprit(&report(made::job(&plans).path())), Some((2, "device")));
    assert_eq!(
        report(made::job(&[stage(0), stage(1)]).path())["verdict"]["kind"],
        "not_enough_data"
    );
}

#[test]
fn nobody_all_host_bound_and_too_little_data_are_answers() {
    let verdict = |job: TempDir| report(job.path())["verdict"]["kind"].clone();
    assert_eq!(
        verdict(made::with_one(4, 1, Plan { idle: 6.0, ..USUAL })),
        "nobody"
    );
    assert_eq!(
        verdict(made::job(&[Plan { idle: 60.0, ..USUAL }; 4])),
        "host_bound"
    );
    assert_eq!(verdict(made::job(&[USUAL])), "not_enough_data");
}

#[test]
fn a_rank_that_is_absent_is_named() {
    let job = made::job(&[USUAL; 4]);
    fs::remove_dir_all(job.path().join("rank2_ascend_pt")).unwrap();
    let outcome = run("report", &[job.path()]).expect_message("has no capture of rank 2");
    assert!(outcome.stdout.contains("among the 3 of 4"), "{}", outcome.stdout);
}

#[test]
fn each_rule_fires_on_its_own_fault_and_the_dearest_comes_first() {
    let waiting = |during| Plan {
        idle: 30.0,
        during: Some(during),
        ..USUAL
    };
    assert_eq!(kinds(&report(made::job(&[USUAL]).path())), [""; 0]);
    for (plan, expected) in [
        (
            Plan {
                core: "AI_CPU",
                ..USUAL
            },
            &["ai_cpu"][..],
        ),
        (
            Plan {
                kernel: "trans_TransData_0",
                idle: 30.0,
                ..USUAL
            },
            &["format_conversion", "host_bound"],
        ),
        (
            waiting((CANN, "AscendCL@aclopCompileAndExecute")),
            &["host_bound", "compilation"],
        ),
        (
            waiting((CANN, "AscendCL@aclrtFree")),
            &["host_bound", "allocation_churn"],
        ),
        (waiting((COLLECTOR, "GC")), &["host_bound", "garbage_collection"]),
    ] {
        assert_eq!(kinds(&report(made::job(&[plan]).path())), expected);
    }
}
