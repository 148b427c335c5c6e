//! How findings are merged and ordered, and what must not cause one.

use super::builder::{busy_step, finding_kinds, idle_step, job, late_step, rank, step};
use crate::analysis::diagnosis::{Diagnosis, State};
use crate::analysis::{Cause, FindingKind, Report, VerdictKind};
use crate::model::{CaptureOutcome, Category, counter, key};

#[test]
fn a_rank_that_only_waits_for_a_core_is_not_listed_as_throttled() {
    let waiting = busy_step().counter(format!("{}main", counter::RUN_QUEUE).into(), 50.0);
    let throttled = busy_step().counter(counter::THROTTLED, 50.0);
    let report = Report::of(&job([waiting, throttled.clone(), throttled]));

    let found: Vec<_> = report
        .findings
        .into_iter()
        .map(|finding| (finding.kind, finding.ranks))
        .collect();
    assert_eq!(
        found,
        [
            (FindingKind::CpuContention, vec![0]),
            (FindingKind::CpuThrottling, vec![1, 2])
        ]
    );
}

#[test]
fn a_fault_on_all_ranks_has_culprits_only_if_it_costs_some_far_more() {
    let culprits = |percents: [f64; 3]| {
        let ranks = job(percents.map(|percent| idle_step(50.0).counter(counter::THROTTLED, percent)));
        let diagnosis = Diagnosis::of_report(&ranks, &Report::of(&ranks), &CaptureOutcome::default());
        assert_eq!(diagnosis.state, State::Slow);
        diagnosis.culprits
    };

    assert_eq!(culprits([6.0, 40.0, 8.0]), [1]);
    assert_eq!(culprits([30.0, 40.0, 8.0]), [0, 1]);
    assert!(culprits([30.0, 40.0, 35.0]).is_empty());
}

#[test]
fn a_slow_rank_is_blamed_beside_an_absent_one_only_if_it_explains_more() {
    let verdict = |arrival_of_absent: f64| {
        let end = arrival_of_absent + 1.0;
        let mut ranks = job([100.0, 200.0, 100.0].map(|arrival| {
            step(end)
                .kernel("MatMul", 0.0, arrival)
                .all_reduce("world", arrival, end)
                .with(key::BYTES, 1024_u32)
        }));
        for captured in &mut ranks {
            captured.rank.world_size = Some(4);
        }
        Report::of(&ranks).verdict
    };

    assert_eq!(verdict(250.0).text, "Rank 1 is slow.");
    assert_eq!(verdict(500.0).kind, VerdictKind::NotEnoughData);
}

#[test]
fn a_clock_that_always_reads_zero_has_not_dropped() {
    assert_eq!(
        finding_kinds(&job([busy_step().counter(counter::CLOCK, 0.0)])),
        []
    );
}

#[test]
fn steps_without_an_optimizer_or_a_backward_pass_are_ordinary_steps() {
    let decode = busy_step().on_host(Category::Framework, "decode", 0.0, 100.0);
    let server = rank(0, vec![decode; 3]);

    assert_eq!(server.summary.whole_steps().count(), 3);
    assert_eq!(finding_kinds(&[server]), []);
}

#[test]
fn the_only_rank_in_all_slow_communicators_is_blamed_for_its_link() {
    let in_two = |first: &str, second: &str| {
        let transfer = |communicator: &str| if communicator.contains('0') { 30.0 } else { 15.0 };
        let first_end = 40.0 + transfer(first);
        let second_end = 70.0 + transfer(second);
        step(100.0)
            .kernel("MatMul", 0.0, 40.0)
            .all_reduce(first, 40.0, first_end)
            .with(key::BYTES, 64_u32 << 20)
            .all_reduce(second, first_end, second_end)
            .with(key::BYTES, 64_u32 << 20)
    };
    // Each communicator is named after its two ranks.
    let report = Report::of(&job([
        in_two("01", "02"),
        in_two("01", "13"),
        in_two("23", "02"),
        in_two("23", "13"),
    ]));

    assert_eq!(report.findings[0].cause, Some(Cause::Link));
    assert_eq!(report.verdict.text, "Rank 0 is slow.");
}

#[test]
fn a_report_on_one_rank_opens_with_what_is_known_of_it() {
    let verdict = |step| Report::of(&[rank(3, vec![step; 2])]).verdict;

    let healthy = verdict(idle_step(4.0));
    assert_eq!(healthy.kind, VerdictKind::NotEnoughData);
    assert_eq!(
        healthy.text,
        "A step of rank 3 takes 100.0 ms: 96.0 ms computing, 4.00 ms idle. Comparing ranks needs more of them."
    );

    let late = verdict(late_step(60.0));
    assert_eq!(late.kind, VerdictKind::HostBound);
    assert_eq!(
        late.text,
        "A step of rank 3 takes 100.0 ms: 60.0 ms idle, 40.0 ms computing. Its main problem costs 60% of that time: \
         it is host-bound, so the device waits for launches. Comparing ranks needs more of them."
    );
}

/// The evidence for a thread that waits for half of the time, while these processes use its core.
fn contention_evidence(uses: &[(&str, f64)]) -> String {
    let mut step = busy_step().counter(format!("{}7 main", counter::RUN_QUEUE).into(), 50.0);
    for (process, percent) in uses {
        step = step.counter(format!("{}{process}", counter::COMPETITOR).into(), *percent);
    }
    let evidence = Report::of(&job([step])).findings.remove(0).evidence;
    evidence.replace("Thread 7 main is in the run queue for 50% of the time.", "")
}

#[test]
fn the_processes_that_use_most_of_a_contended_core_are_named() {
    assert_eq!(
        contention_evidence(&[("9 sshd", 2.0), ("11 npu-trace", 15.0), ("12 my backup", 40.0)]),
        " That core is used by my backup (pid 12)."
    );
    assert_eq!(
        contention_evidence(&[
            ("1 loader", 4.0),
            ("2 loader", 4.5),
            ("3 loader", 3.0),
            ("4 loader", 2.0)
        ]),
        " That core is used by loader (pids 2, 1, 3 and 1 other)."
    );
    assert_eq!(
        contention_evidence(&[("11 npu-trace", 45.0)]),
        " That core is used by npu-trace (pid 11)."
    );
    assert_eq!(contention_evidence(&[("9 sshd", 2.0)]), "");
}
