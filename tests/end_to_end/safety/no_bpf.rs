//! Where BPF cannot be used, the main command works through the agent alone.

use harness::{Comparison, Job, Outcome, Tracer, require};

use super::kernels::assert_steps_and_kernels;
use super::support::{AGENT, CONFINE, expect_notice, finish_with_a_correct_capture, small_trainer};

#[track_caller]
fn attach_without_bpf(job: &Job, arguments: &str) -> Outcome {
    let outcome = Tracer::attach(job, arguments)
        .under(&[CONFINE, "without-bpf"])
        .run();
    expect_notice(outcome, "no_probes").expect_message("BPF")
}

#[test]
fn the_main_command_gives_the_same_steps_and_kernels() {
    require!(Root);
    let job = small_trainer("").start();
    let traces = [(); 2].map(|()| attach_without_bpf(&job, "--start-step 10 --iterations 2").trace());
    job.wait_for_steps(2);
    for trace in &traces {
        assert_eq!(trace.step_numbers(), [10, 11]);
        let truth = job.truth();
        assert_steps_and_kernels(trace, &truth);
        let collectives = Comparison::new(trace, &truth).true_collectives().len();
        assert_eq!(trace.in_category("collective").len(), collectives);
    }
    finish_with_a_correct_capture(job);
}

#[test]
fn accumulation_exceptions_and_forks_do_not_confuse_the_steps() {
    require!(Root);
    let job =
        small_trainer("--accumulate 2 --optimizers 2 --nested-optimizer --throw --fork-every 1").start();
    let trace = attach_without_bpf(&job, "--iterations 3").trace();
    assert_eq!(trace.whole_steps().len(), 3);
    assert_steps_and_kernels(&trace, &job.finish());
}

#[test]
fn a_tracer_that_is_killed_leaves_the_job_to_go_on() {
    require!(Root);
    let job = small_trainer("--signals").start();
    for log_line in ["borrowed ", "Attached to pid", "recording", "last records"] {
        let tracer = Tracer::attach(&job, "-v --iterations 2")
            .under(&[CONFINE, "without-bpf"])
            .start();
        tracer.wait_for(log_line);
        tracer.signal(libc::SIGKILL);
        tracer.wait();
        job.wait_for_steps(2);
    }
    let trace = attach_without_bpf(&job, "").trace();
    assert_steps_and_kernels(&trace, &job.finish());
}

#[test]
fn with_no_agent_either_there_is_nothing_to_trace_with() {
    require!(Root);
    let job = small_trainer("").start();
    let outcome = Tracer::attach(&job, "--no-agent")
        .under(&[CONFINE, "without-bpf"])
        .run();
    assert!(outcome.expect_status(1).expect_message("BPF").files().is_empty());
    assert!(!job.has_mapped(AGENT));
    job.finish();
}

#[test]
fn real_torch_gives_its_steps_through_its_own_range_callback() {
    require!(Root, Torch);
    let job = Job::torch("--step-ms 20 --all-reduce --throw").start();
    let traces = [(); 2].map(|()| attach_without_bpf(&job, "--start-step 10 --iterations 2").trace());
    Tracer::attach(&job, "").run().expect_status(0);

    let truth = job.finish();
    for trace in &traces {
        assert_eq!(trace.step_numbers(), [10, 11]);
        assert_steps_and_kernels(trace, &truth);
    }
}
