//! Jobs that `run` starts, with its tracer killed at random instants: before the gate, at it, and while recording.

use std::thread;
use std::time::Duration;

use harness::{Job, JobBuilder, Random, Stream, require, settings, wait_until};

use super::job_kind::{JobKind, NATIVE};
use super::record::results_of;

const LAUNCHES_OF_EACH_KIND: usize = 20;
const STEPS: &str = "30";
const OPTIONS: [&str; 4] = [
    "",
    "--level 2",
    "--iterations 3 --with-native-stack",
    "--no-agent",
];

/// Waits for the job to end, asserts that it passed its own checks and ran its exit handlers, and returns its
/// results.
#[track_caller]
fn results_at_end(job: &Job) -> Vec<String> {
    job.process().wait();
    let output = job.process().text(Stream::Stdout);
    let log = job.process().text(Stream::Stderr);
    assert!(output.contains("exiting"), "{log}");
    assert!(!log.contains("trainer:"), "{log}");
    assert!(!log.contains("stand-in lib"), "{log}");
    results_of(job)
}

fn short_job(kind: JobKind) -> JobBuilder {
    kind.job().args(&["--steps", STEPS])
}

#[test]
#[ignore = "slow tier"]
fn two_hundred_jobs_survive_the_tracer_that_started_with_them() {
    require!(Root);
    let mut random = Random::new(1, 0);
    let tracer = settings::tracer().display().to_string();
    for kind in NATIVE {
        let untraced = results_at_end(&short_job(kind).spawn());
        for _ in 0..LAUNCHES_OF_EACH_KIND {
            let words = format!(
                "{tracer} run -o job.pftrace --overhead-budget 100% {} --",
                random.pick(&OPTIONS)
            );
            let job = short_job(kind)
                .under(&words.split_whitespace().collect::<Vec<_>>())
                .spawn();
            let tracer = wait_until("the tracer has started", || {
                job.process().children().get(1).copied()
            });
            thread::sleep(Duration::from_millis(random.below(400).into()) * settings::time_scale());
            if job.process().children().contains(&tracer) {
                // SAFETY: `kill` touches no memory, and the second child of our own child is its tracer.
                unsafe { libc::kill(tracer as i32, libc::SIGKILL) };
            }
            assert_eq!(results_at_end(&job), untraced, "{kind:?} under `{words}`");
        }
    }
}
