//! msMonitor's options, in its spelling and with its values.

use std::collections::BTreeSet;

use harness::{MILLISECOND, Trace, Tracer, now, require};

use crate::support::light_trainer;

fn categories(trace: &Trace) -> String {
    let all = BTreeSet::from_iter(trace.slices.iter().map(|slice| &*slice.category));
    Vec::from_iter(all).join(" ")
}

#[test]
fn its_usual_command_chooses_ranks_and_makes_the_directory() {
    require!(Root);
    let job = light_trainer("--ranks 4").start();
    let arguments = "--hostname localhost --rank-list 1,2,3 --process-limit 2 --start-step -1 --iterations 2 \
        --activities CPU,NPU --profiler-level Level1 --msprof-tx --log-file out/today --profile-start-time 0";
    let outcome = Tracer::new(&format!("attach --pids {} {arguments}", job.pid()))
        .run()
        .expect_status(0);
    let truth = job.finish();

    let file = std::fs::read_dir(outcome.directory().join("out/today"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    let trace = Trace::load(&file.path());
    assert_eq!(crate::support::assert_same_steps(&trace, &truth, &[1, 2]), [1, 2]);
    assert!(
        trace
            .slices
            .iter()
            .any(|slice| slice.number("queue_delay_ns").is_some()),
        "it is not level 1"
    );
}

#[test]
fn activities_levels_and_domains_leave_out_what_they_say() {
    require!(Root);
    let job = light_trainer("--markers").start();
    for (arguments, expected) in [
        ("--activities CPU", "framework marker step"),
        ("--activities NPU", "api collective kernel marker step"),
        ("--profiler-level Level_none --msprof-tx", "framework marker step"),
        (
            "--mstx-domain-exclude default",
            "api collective framework kernel step",
        ),
        (
            "--mstx-domain-include communication",
            "api collective framework kernel step",
        ),
        (
            "--mstx-domain-include a,default --mstx-domain-exclude default",
            "api collective framework kernel marker step",
        ),
    ] {
        let trace = Tracer::attach(&job, arguments).run().expect_status(0).trace();
        assert_eq!(categories(&trace), expected, "{arguments}");
    }
    job.finish();
}

#[test]
fn a_window_can_be_given_by_the_clock() {
    require!(Root);
    let job = light_trainer("").start();
    let start = now() / MILLISECOND + 3000;
    let trace = Tracer::attach(&job, &format!("--profile-start-time {start} --duration-ms 500"))
        .run()
        .expect_status(0)
        .trace();
    Tracer::attach(&job, "--profile-start-time 1000")
        .run()
        .expect_status(2)
        .expect_message("has passed");
    job.finish();

    let spans: Vec<_> = trace
        .slices
        .iter()
        .filter(|slice| slice.track == "All steps")
        .collect();
    assert_eq!(spans[0].start, start * MILLISECOND);
    assert_eq!(spans[spans.len() - 1].end, (start + 500) * MILLISECOND);
}
