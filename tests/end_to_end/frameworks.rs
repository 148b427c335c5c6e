//! Steps in more than plain PyTorch.

use harness::{Job, Time, Trace, Tracer, require};

use crate::support::capture;

/// Asserts that each of the trace's steps holds the end of one of the job's.
#[track_caller]
fn assert_one_step_each(job: &Job, trace: &Trace, count: usize) {
    job.wait_for_steps(2);
    let ends: Vec<Time> = job
        .step_lines()
        .iter()
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect();
    let within = |step: &&harness::Slice| {
        ends.iter()
            .filter(|end| (step.start..step.end).contains(end))
            .count()
    };
    assert_eq!(
        trace.whole_steps().iter().map(within).collect::<Vec<_>>(),
        vec![1; count]
    );
}

#[test]
fn a_compiled_model_keeps_its_steps_and_a_compiled_optimizer_gets_them_from_zero_grad() {
    require!(Root, Torch);
    for (part, notices) in [
        ("model", &["no_device_data"][..]),
        ("step", &["no_device_data", "steps_inferred"]),
    ] {
        let job = Job::torch(&format!(
            "--device cpu --step-ms 30 --accumulate 2 --optimizers 2 --compile {part}"
        ));
        let job = job.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0").start();
        job.wait_for_steps(3);
        let trace = Tracer::attach(&job, "--iterations 4")
            .run()
            .expect_status(3)
            .trace();

        assert_eq!(trace.notice_kinds(), notices);
        assert_one_step_each(&job, &trace, 4);
        job.finish();
    }
}

#[test]
fn backward_passes_can_mark_the_steps() {
    require!(Root);
    let capture = capture(
        crate::support::light_trainer(""),
        "--step-marker backward --iterations 3",
        0,
    );
    assert_eq!(capture.count_per_step("Optimizer.step#AdamW.step"), [1, 1, 1]);
}

#[test]
#[ignore = "slow tier"]
fn mindspore_has_steps_in_each_of_its_modes() {
    require!(Root, MindSpore);
    for (mode, moment) in [
        ("eager", "a backward pass"),
        ("jit", "a compiled function"),
        ("graph", "a graph"),
    ] {
        let job = Job::script("mindspore/bin/python", "mindspore_job.py", mode).start();
        let outcome = Tracer::attach(&job, "--start-step 3 --iterations 4")
            .run()
            .expect_status(3);

        let trace = outcome
            .expect_message(&format!("MindSpore starts {moment}"))
            .trace();
        assert_one_step_each(&job, &trace, 4);
        job.finish();
    }
}
