//! `attach --start-step 10 --iterations 2`, on a job that was started with nothing set.

use harness::{Comparison, Job, Tracer, require};

#[test]
fn the_two_steps_asked_for_match_the_truth_one_for_one() {
    require!(Root);
    let job = Job::trainer("").start();
    let outcome = Tracer::attach(&job, "--start-step 10 --iterations 2").run().expect_status(0);
    let (trace, truth) = (outcome.trace(), job.finish());

    assert_eq!(trace.step_numbers(), [10, 11]);
    Comparison::new(&trace, &truth).assert_everything();
}
