//! MSPTI is asked for no more than is needed, and is not left to fill the job's memory.

use harness::{Job, JobBuilder, Stream, Trace, Tracer, require, wait_until};

use super::support::{ANY_OVERHEAD, expect_notice, is_profiling, memory_kib, print_always, variant};

/// About 25,000 launches a second, none of which the device answers.
fn silent_job() -> JobBuilder {
    Job::trainer("--step-ms 150 --kernels 4000").env("STAND_IN_BUSY_CHANNEL", "1")
}

#[test]
fn a_capture_stops_mspti_when_the_device_is_silent() {
    require!(Root);
    for job in [silent_job(), silent_job().on(&variant("generation-D"))] {
        let job = job.start();
        let tracer = Tracer::attach(&job, &format!("--duration 1h --allow-old-mspti {ANY_OVERHEAD}")).start();
        wait_until("MSPTI has started", || is_profiling(&job).then_some(()));
        wait_until("MSPTI has stopped", || (!is_profiling(&job)).then_some(()));
        tracer.signal(libc::SIGINT);
        let outcome = expect_notice(tracer.wait(), "no_device_data").expect_message("answered none of");
        assert!(outcome.trace().whole_steps().len() > 2);
        job.stop();
    }
}

#[test]
fn monitors_of_a_silent_device_share_one_limit_on_the_jobs_memory() {
    require!(Root);
    let job = silent_job().start();
    let before = memory_kib(job.pid());
    let monitor_until = |notices: &[&str]| {
        let monitor = Tracer::on(job.pid(), "monitor", "--json --report-interval-s 1").start();
        let is_wanted = |line: &&String| notices.iter().any(|notice| line.contains(notice));
        let line = monitor.process().wait_for(Stream::Stdout, "a notice", |lines| {
            lines.iter().find(is_wanted).cloned()
        });
        monitor.signal(libc::SIGTERM);
        monitor.wait().expect_status(3);
        line
    };
    let notices = ["answered none of", "mspti_backlog_full"];
    assert!(
        (0..4).any(|_| monitor_until(&notices).contains(notices[1])),
        "MSPTI is started again and again"
    );

    let starts = job.truth().profiling.len();
    monitor_until(&notices[1..]);
    assert_eq!(job.truth().profiling.len(), starts, "MSPTI was started once more");
    let growth = memory_kib(job.pid()) - before;
    print_always(&format!("a silent device grew the job by {growth} KiB"));
    assert!(growth < 20 << 10);
    job.stop();
}

fn collective_markers(trace: &Trace) -> usize {
    trace
        .in_category("marker")
        .iter()
        .filter(|marker| marker.text("domain") == Some("communication"))
        .count()
}

#[test]
fn torch_npu_marks_its_collectives_only_when_asked_to() {
    require!(Root, Torch);
    let job = Job::script("torch/bin/python", "collective_job.py", "plain")
        .with_cann_environment()
        .start();
    let capture = |arguments: &str| Tracer::attach(&job, arguments).run().expect_status(0).trace();
    let has_seen_markers_on = || job.step_lines().iter().any(|line| line.contains("markers True"));

    let monitor = Tracer::on(job.pid(), "monitor", "").start();
    wait_until("MSPTI has started", || is_profiling(&job).then_some(()));
    job.wait_for_steps(3);
    monitor.signal(libc::SIGTERM);
    monitor.wait().expect_status(0);
    assert!(!has_seen_markers_on(), "a monitor does not need markers");

    assert_eq!(collective_markers(&capture("")), 0);
    assert!(has_seen_markers_on());
    assert!(collective_markers(&capture("--mstx-domain-include communication")) > 0);
    job.finish();
}
