//! Commands beside a monitor that is running.

use super::*;
use crate::support::Capture;

/// Runs a command such as `monitor --status` against the job's monitor.
fn control(job: &Job, arguments: &str) -> Outcome {
    Tracer::new(&format!("monitor --pid {} {arguments}", job.pid())).run()
}

/// A monitor in its own network namespace. It will get SIGSTOP, and would block the control commands of other
/// tests if they could see it.
fn isolated_monitor(job: &Job, arguments: &str) -> RunningTracer {
    monitor(job, arguments).under(&["unshare", "--net"]).start()
}

#[test]
fn interval_kinds_and_filter_change_without_a_step_being_lost_or_counted_twice() {
    require!(Root);
    let job = light_trainer("").start();
    let running = monitor(&job, "--mspti-activity-kind none").start();
    let first = await_intervals(&running, 2);
    let await_kind = |kind: &str, count: i64| {
        let has_count =
            |metrics: &Value| metrics["kinds"][kind]["count"] == count * metrics["steps"].as_i64().unwrap();
        await_output(&running, |text| rank_metrics(text, 0).pop().filter(has_count))
    };

    control(&job, "--update --mspti-activity-kind Kernel").expect_status(0);
    await_kind("Kernel", 40);
    control(
        &job,
        "--update --mspti-activity-kind Kernel,MemSet,Communication --report-interval-s 1",
    )
    .expect_status(0);
    await_kind("MemSet", 1);
    control(&job, "--update --filter Communication:allReduce")
        .expect_status(0)
        .expect_message("keeps nothing");
    let collectives = await_kind("Kernel", 0)["kinds"]["Communication"]["count"]
        .as_i64()
        .unwrap();
    assert_eq!(collectives % 4, 0);

    let status = &control(&job, "--status --json").expect_status(0).json()["monitors"][0];
    assert_eq!(status["report_interval_s"], json!(1.0));
    assert_eq!(status["filter"], "Communication:allReduce");
    let status_text = control(&job, "--status").stdout;
    assert!(status_text.contains("kinds     Kernel, Communication, MemSet"));
    control(&job, "--stop").expect_status(0);
    let all = rank_metrics(&running.wait().expect_status(0).stdout, 0);
    assert_eq!(
        control(&job, "--status").expect_status(0).stdout,
        "No monitor is running.\n"
    );
    control(&job, "--stop")
        .expect_status(1)
        .expect_message("no such monitor");
    let truth = job.finish();

    // MSPTI was started once, and the steps add up to the time that passed.
    assert_eq!(truth.profiling.iter().filter(|switch| switch.on).count(), 1);
    assert_eq!(all.last().unwrap()["step"], sum(&all, "/steps"));
    let step_times: Vec<_> = truth
        .steps
        .windows(2)
        .map(|pair| pair[1].end - pair[0].end)
        .collect();
    let longest = *step_times.iter().max().unwrap();
    let shortest = *step_times.iter().min().unwrap();
    for interval in all.iter().skip_while(|interval| **interval != first) {
        let [median, p99] =
            ["step_median_us", "step_p99_us"].map(|key| (1e3 * interval[key].as_f64().unwrap()) as i64);
        assert!(median > shortest - 1_000_000, "{interval}");
        assert!(p99 < longest + 1_000_000, "{interval}");
    }
}

#[test]
fn attach_works_meanwhile_and_the_monitor_goes_on() {
    require!(Root);
    let job = light_trainer("").start();
    let running = monitor(&job, "").start();
    await_intervals(&running, 1);
    let attached = Tracer::attach(&job, "--iterations 3 --level 1")
        .run()
        .expect_status(0);
    let later = await_intervals(&running, 3);
    stop(running, 0);

    assert_eq!(
        later["kinds"]["Kernel"]["count"],
        40 * later["steps"].as_i64().unwrap()
    );
    Capture::of(attached, job).compare().assert_everything();
}

#[test]
fn a_monitor_that_does_not_answer_is_named_unless_it_ends_meanwhile() {
    require!(Root, Program("unshare"), Program("nsenter"));
    let job = light_trainer("").start();
    let running = isolated_monitor(&job, "--mspti-activity-kind none");
    await_intervals(&running, 1);
    let pid = running.process().pid();
    let status =
        || Tracer::new("monitor --status").under(&["nsenter", "--net", "--target", &pid.to_string()]);
    // The listener, and each call that waits for it.
    let sockets = || {
        let table = std::fs::read_to_string(format!("/proc/{pid}/net/unix")).unwrap();
        table.matches("@npu-trace-monitor-").count()
    };

    running.signal(libc::SIGSTOP);
    status()
        .run()
        .expect_status(3)
        .expect_message(&format!("monitor {pid} does not answer"));

    let before = sockets();
    let asking = status().start();
    harness::wait_until("the question is asked", || (sockets() > before).then_some(()));
    running.signal(libc::SIGKILL);
    assert_eq!(asking.wait().expect_status(0).stdout, "No monitor is running.\n");
    job.finish();
}

#[test]
#[ignore = "slow tier"]
fn the_device_is_taken_up_again_after_the_monitor_was_stopped_for_too_long() {
    require!(Root, Program("unshare"));
    let job = light_trainer("").start();
    let running = isolated_monitor(&job, "");
    await_intervals(&running, 2);
    running.signal(libc::SIGSTOP);
    harness::wait_until("the agent gives up", || {
        (!job.truth().is_profiling()).then_some(())
    });
    running.signal(libc::SIGCONT);

    await_output(&running, |text| {
        rank_metrics(text, 0)
            .pop()
            .filter(|metrics| metrics["computing"].is_null())
    });
    await_output(&running, |text| {
        rank_metrics(text, 0)
            .pop()
            .filter(|metrics| metrics["computing"].is_number())
    });
    stop(running, 3).expect_message("the agent stopped");
    job.finish();
}
