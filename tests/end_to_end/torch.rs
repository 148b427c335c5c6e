//! Real, unmodified torch and torch_npu, training on the stand-in.

use harness::{Job, JobBuilder, Tracer, require};

use crate::support::{Capture, capture};

const OPTIMIZER: &str = "Optimizer.step#AdamW.step";

fn torch(arguments: &str) -> JobBuilder {
    Job::torch(&format!("--step-ms 40 {arguments}"))
}

fn losses(job: &Job) -> Vec<String> {
    job.step_lines()
        .iter()
        .map(|line| line.split(' ').nth(3).unwrap().into())
        .collect()
}

#[test]
fn the_main_command_matches_the_truth_and_changes_no_loss() {
    require!(Root, Torch);
    let job = torch("").start();
    let outcomes = [0, 1].map(|level| {
        Tracer::attach(&job, &format!("--start-step 10 --iterations 2 --level {level}"))
            .run()
            .expect_status(0)
    });
    job.wait_for_steps(2);
    let traced_losses = losses(&job);
    let mut truth = job.finish();

    for (level, outcome) in outcomes.into_iter().enumerate() {
        let outcome = outcome
            .expect_message("torch 2.13.0")
            .expect_message("torch_npu 2.13.0");
        let capture = Capture {
            trace: outcome.trace(),
            outcome,
            truth,
        };
        assert_eq!(capture.trace.step_numbers(), [10, 11]);
        capture.compare().assert_everything();
        for phase in ["Optimizer.zero_grad#AdamW.zero_grad", "backward", OPTIMIZER] {
            assert_eq!(capture.count_per_step(phase), [1, 1], "{phase}");
        }
        if level == 1 {
            capture.assert_operators_lead_to_kernels();
        }
        truth = capture.truth;
    }

    let untraced = Job::torch(&format!("--steps {}", traced_losses.len())).spawn();
    untraced.process().wait();
    assert_eq!(traced_losses, losses(&untraced));
    untraced.wait();
    assert_ne!(
        traced_losses.first(),
        traced_losses.last(),
        "the model does not learn"
    );
}

#[test]
fn all_reduces_carry_torchs_own_sequence_numbers() {
    require!(Root, Torch);
    let capture = capture(torch("--all-reduce"), "--start-step 3 --iterations 3", 0);

    let comparison = capture.compare();
    comparison.assert_everything();
    let collectives = comparison.assert_collectives();
    assert_eq!(collectives.len(), 3);
    // The job makes one a step, and its process group counts from 1.
    for (slice, collective) in collectives {
        assert_eq!(
            slice.number("sequence"),
            collective.step.map(|step| step as i64 + 1)
        );
    }
}

#[test]
fn accumulation_with_chained_and_nested_optimizers_makes_one_step() {
    require!(Root, Torch);
    let capture = capture(
        torch("--accumulate 3 --optimizers 2 --nested"),
        "--iterations 2",
        0,
    );

    capture.compare().assert_everything();
    assert_eq!(capture.count_per_step("backward"), [3, 3]);
    assert_eq!(capture.count_per_step("Optimizer.step#DerivedAdamW.step"), [4, 4]);
}

#[test]
fn errors_raised_through_probed_functions_are_caught_as_before() {
    require!(Root, Torch);
    let capture = capture(torch("--throw"), "--iterations 3 --level 2", 0);

    capture.compare().assert_everything();
    assert_eq!(capture.count_per_step("backward"), [2, 2, 2]);
}

#[test]
fn data_loader_workers_are_forked_and_end_during_a_capture() {
    require!(Root, Torch);
    // An epoch has six steps, and each has workers of its own.
    let capture = capture(torch("--workers 2"), "--iterations 14 --level 1", 0);

    assert_eq!(capture.trace.whole_steps().len(), 14);
    capture.compare().assert_everything();
}

#[test]
fn inference_is_traced_by_its_range() {
    require!(Root, Torch);
    let capture = capture(torch("--inference"), "--step-marker serve --iterations 2", 0);

    capture.compare().assert_everything();
    assert_eq!(capture.count_per_step("serve"), [1, 1]);
}

#[test]
fn torch_on_the_cpu_gives_its_steps_and_says_that_there_is_no_device() {
    require!(Root, Torch);
    let job = torch("--device cpu")
        .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        .start();
    let outcome = Tracer::attach(&job, "--iterations 2")
        .run()
        .expect_status(3)
        .expect_message("not loaded CANN");
    assert!(!job.has_agent());
    let capture = Capture::of(outcome, job);

    assert_eq!(capture.compare().steps().len(), 2);
    assert_eq!(capture.count_per_step(OPTIMIZER), [1, 1]);
    capture.assert_notice("no_device_data");
}
