//! `npu-trace run`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use harness::host::USER_ID;
use harness::{Host, Job, JobBuilder, Outcome, StandIn, Stream, Trace, Tracer, Truth, require, settings};

use crate::support::{assert_same_steps, light_trainer};

/// Starts the job under `npu-trace run`. The job's process is then npu-trace itself.
fn under_run(job: JobBuilder, arguments: &str) -> Job {
    let tracer = settings::tracer().into_os_string().into_string().unwrap();
    let words = format!("run -o job.pftrace --overhead-budget 100% {arguments} --");
    let wrapper = [&*tracer]
        .into_iter()
        .chain(words.split_whitespace())
        .collect::<Vec<_>>();
    job.under(&wrapper).spawn()
}

/// Waits for `npu-trace run`, asserts its exit status, and returns the trace and the truth log.
#[track_caller]
fn finish_run(job: &Job, status: i32) -> (Trace, Truth) {
    assert_eq!(job.process().wait().code(), Some(status));
    (Trace::load(&job.directory().join("job.pftrace")), job.truth())
}

/// Runs a script under `npu-trace run`. `$0` in the script is the native trainer.
fn shell(script: &str) -> Outcome {
    Tracer::new("run -- sh -c")
        .arg(script)
        .arg(StandIn::shared().trainer())
        .run()
}

#[test]
fn every_rank_is_recorded_from_its_first_kernel_to_its_last() {
    require!(Root);
    let (trace, truth) = finish_run(&under_run(light_trainer("--ranks 2 --steps 4"), ""), 0);

    for rank in [0, 1] {
        let trace = trace.of_rank(rank);
        assert_eq!(trace.step_numbers(), [0, 1, 2, 3]);
        let steps: Vec<_> = trace
            .in_category("kernel")
            .iter()
            .map(|slice| slice.number("step"))
            .collect();
        let real = truth
            .kernels
            .iter()
            .filter(|kernel| kernel.rank == rank)
            .map(|kernel| kernel.step.map(|step| step as i64));
        assert_eq!(steps, real.collect::<Vec<_>>());
    }
}

#[test]
fn a_window_counts_the_jobs_own_steps_and_is_written_while_the_job_goes_on() {
    require!(Root);
    let job = under_run(
        Job::trainer("--ranks 3 --step-ms 5 --kernels 12"),
        "--ranks 0,2 --start-step 30 --iterations 2",
    );
    job.process().wait_for(Stream::Stdout, "a summary", |lines| {
        lines.iter().find(|line| line.starts_with("Trace:")).map(drop)
    });
    let trace = Trace::load(&job.directory().join("job.pftrace"));
    let truth = job.finish();

    assert_eq!(assert_same_steps(&trace, &truth, &[0, 2]), [30, 31]);
    let rank_0 = trace.of_rank(0);
    let comparison = harness::Comparison::new(&rank_0, &truth);
    assert_eq!(comparison.steps()[0].truth.step, 30);
}

#[test]
fn the_jobs_status_comes_first_and_then_the_traces() {
    require!(Root);
    let failed_job = shell(r#""$0" --steps 1; exit 42"#).expect_status(42);
    assert_eq!(failed_job.files().len(), 1);
    shell(r#""$0" --steps 1; kill -KILL $$"#).expect_status(137);
    let without_npu = shell("true")
        .expect_status(1)
        .expect_message("no process of the job opened an NPU");
    assert!(without_npu.files().is_empty());
    let absent = Tracer::new("run -- absent")
        .run()
        .expect_status(127)
        .expect_message("no program absent");
    assert!(absent.files().is_empty());
    let unwritable = Tracer::new("run -o /proc/trace -- echo started")
        .run()
        .expect_status(1);
    assert_eq!(unwritable.stdout, "");
    finish_run(&under_run(light_trainer("--steps 2"), "--start-step 5"), 3);
}

#[test]
fn ranks_that_a_launcher_leaves_in_the_background_are_followed() {
    require!(Root);
    let outcome = shell(r#"(sleep 0.5; exec "$0" --steps 2 --step-ms 20) &"#).expect_status(0);
    assert_eq!(outcome.trace().step_numbers(), [0, 1]);
}

#[test]
fn a_trainer_that_bypasses_the_gate_is_joined_late_and_the_trace_says_so() {
    require!(Root);
    let outcome =
        shell(r#"unset LD_PRELOAD; exec "$0" --steps 150 --step-ms 50 --kernels 20"#).expect_status(3);
    let trace = outcome.expect_message("its first steps may be missing").trace();
    assert!((1..150).contains(&trace.whole_steps().len()));
}

#[test]
fn a_signal_goes_to_the_job_and_the_trace_is_finished() {
    require!(Root);
    let job = under_run(light_trainer(""), "");
    job.wait_for_steps(3);
    job.process().signal(libc::SIGTERM);
    let status = job.process().wait().code();

    assert_eq!(status, Some(128 + libc::SIGTERM));
    assert_eq!(
        Trace::load(&job.directory().join("job.pftrace")).step_numbers()[..2],
        [0, 1]
    );
}

#[test]
fn the_job_keeps_its_terminal_and_gets_one_ctrl_c_once() {
    require!(Root, Program("script"));
    let job = r#"test -t 0 && read word && echo "read $word"; trap 'echo caught' INT; touch ready; sleep 20; sleep 1; exit 7"#;
    let type_input = r#"{ echo hello; until [ -e ready ]; do sleep 0.1; done; sleep 0.3; printf '\003'; sleep 2; } | script -qec "exec $0 $*" /dev/null"#;
    let outcome = Tracer::new("run -- sh job.sh")
        .with_file("job.sh", job)
        .under(&["sh", "-c", type_input])
        .run()
        .expect_status(7);

    assert!(outcome.stdout.contains("read hello"), "{}", outcome.stdout);
    assert_eq!(outcome.stdout.matches("caught").count(), 1);
}

#[test]
fn a_tracer_that_is_killed_at_the_gate_lets_the_job_go_on() {
    require!(Root);
    let job = under_run(
        light_trainer("--steps 80").env("STAND_IN_SUBSCRIBE_MS", "2000"),
        "",
    );
    harness::wait_until("the job is held", || {
        (job.process().children().len() == 2 && job.truth().mspti_loads.len() == 1).then_some(())
    });
    // SAFETY: `kill` touches no memory, and the second child of our own child is its tracer.
    unsafe { libc::kill(job.process().children()[1] as i32, libc::SIGKILL) };

    assert_eq!(job.process().wait().code(), Some(1));
    assert_eq!(job.step_lines().len(), 80);
}

#[test]
fn under_sudo_the_job_runs_as_the_caller_with_the_callers_variables() {
    require!(Root, Cluster);
    let host = Host::boot("node");
    let stand_in = StandIn::private();
    let script = r#"echo "$(id -un) $(id -Gn) $HOME $CHOICE $LD_LIBRARY_PATH"; "$0" --steps 1"#;
    let tracer = Tracer::new("run -- sh -c").arg(script).arg(stand_in.trainer());
    let binary = stand_in.root().join("npu-trace");
    fs::copy(settings::tracer(), &binary).unwrap();
    let tracer =
        tracer
            .with_binary(binary)
            .under(&["env", "CHOICE=mine", "LD_LIBRARY_PATH=/opt/lib", "sudo"]);
    let outcome = tracer.under(&host.user_command_prefix()).run().expect_status(0);

    assert_eq!(
        outcome.stdout.lines().next(),
        Some("tester tester trainers /run/home mine /opt/lib")
    );
    assert_eq!(outcome.trace().step_numbers(), vec![0]);
    assert_eq!(fs::metadata(outcome.file()).unwrap().uid(), USER_ID);
}

#[test]
fn real_torch_is_followed_into_the_libraries_that_it_loads_later() {
    require!(Root, Torch);
    let (trace, truth) = finish_run(&under_run(Job::torch("--all-reduce --steps 3"), ""), 0);

    assert_eq!(trace.step_numbers(), [0, 1, 2]);
    assert_eq!(trace.in_category("kernel").len(), truth.kernels.len());
    let sequences: Vec<_> = trace
        .in_category("collective")
        .iter()
        .map(|slice| slice.number("sequence"))
        .collect();
    assert_eq!(sequences, [1, 2, 3].map(Some));
}

#[test]
fn torch_with_no_npu_gives_its_steps() {
    require!(Root, Torch);
    let job = Job::torch("--device cpu --steps 3").env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0");
    let (trace, _) = finish_run(&under_run(job, ""), 3);

    assert_eq!(trace.step_numbers(), [0, 1, 2]);
    assert_eq!(trace.notice_kinds(), ["joined_at_import", "no_device_data"]);
}
