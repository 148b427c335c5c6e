//! `npu-trace doctor`.

use std::fs;

use harness::{Job, JobBuilder, Outcome, StandIn, Tracer, require};
use serde_json::Value;

use super::support::{
    AGENT, CONFINE, finish_with_a_correct_capture, maps, proc_entries, small_trainer, status_field, variant,
};

/// Returns the checks, having asserted their shape and that the exit status follows from them.
#[track_caller]
fn checks_of(outcome: &Outcome) -> Vec<Value> {
    let checks = outcome.json()["checks"]
        .as_array()
        .expect("a list of checks")
        .clone();
    for check in &checks {
        let is_text = |key: &str| check[key].as_str().is_some_and(|text| !text.is_empty());
        assert!(is_text("name"), "{check}");
        assert!(is_text("text"), "{check}");
        assert!(check.get("advice").is_some(), "{check}");
        let states = ["ok", "warning", "failed", "skipped"];
        assert!(states.iter().any(|state| check["state"] == *state), "{check}");
        assert!(
            check["state"] != "failed" || is_text("advice"),
            "a failure has no remedy: {check}"
        );
    }
    let status = if in_state(&checks, "failed").is_empty() {
        0
    } else {
        3
    };
    assert_eq!(outcome.status.code(), Some(status), "{}", outcome.stdout);
    checks
}

/// The checks in this state, as one text in lower case.
fn in_state(checks: &[Value], state: &str) -> String {
    checks
        .iter()
        .filter(|check| check["state"] == state)
        .map(|check| format!("{check}\n").to_lowercase())
        .collect()
}

/// Runs `doctor` on the job, and returns its checks.
fn examine(job: &Job, arguments: &str) -> Vec<Value> {
    checks_of(&Tracer::new(&format!("doctor --json --pid {} {arguments}", job.pid())).run())
}

#[test]
fn the_host_alone_is_examined_with_a_line_for_each_check() {
    require!(Root);
    let checks = checks_of(&Tracer::new("doctor --json").run());
    assert_eq!(in_state(&checks, "failed"), "");
    assert!(
        ["ptrace", "bpf"]
            .iter()
            .all(|word| in_state(&checks, "ok").contains(word)),
        "{checks:#?}"
    );

    let text = Tracer::new("doctor").run().expect_status(0).stdout;
    for check in checks {
        assert!(
            text.contains(check["name"].as_str().unwrap()),
            "{check} is not in:\n{text}"
        );
    }
}

#[test]
fn a_job_is_examined_without_being_touched() {
    require!(Root);
    let job = small_trainer("").start();
    let pid = job.pid();
    // A stop under ptrace would wake an idle thread, which otherwise never runs.
    let idle = proc_entries(pid, "task")
        .into_iter()
        .filter(|tid| status_field(*tid, "Name").unwrap() == "idle");
    let idle: Vec<u32> = idle.collect();
    let state = || {
        let switches: Vec<_> = idle
            .iter()
            .map(|tid| status_field(*tid, "voluntary_ctxt_switches"))
            .collect();
        let code: Vec<String> = maps(pid)
            .lines()
            .filter(|line| line.contains("xp "))
            .map(Into::into)
            .collect();
        (switches, code, proc_entries(pid, "task"))
    };
    job.wait_for_steps(2);
    let before = state();
    let checks = examine(&job, "");

    assert!(!idle.is_empty());
    assert_eq!(state(), before);
    assert_eq!(in_state(&checks, "failed"), "");
    let healthy = in_state(&checks, "ok");
    for word in ["9.1.0", "mspti", "step", "libtorch_cpu", "libhccl"] {
        assert!(healthy.contains(word), "nothing is said of {word}:\n{healthy}");
    }
    assert!(job.finish().profiling.is_empty());
}

#[test]
fn what_would_keep_mspti_out_is_named_with_its_remedy() {
    require!(Root);
    let without_mspti = StandIn::private();
    fs::remove_file(without_mspti.libmspti()).unwrap();
    for (stand_in, remedy) in [
        (without_mspti, "libmspti"),
        (variant("generation-C"), "--allow-old-mspti"),
    ] {
        let job = small_trainer("").on(&stand_in).start();
        let checks = examine(&job, "");
        assert!(
            (in_state(&checks, "failed") + &in_state(&checks, "warning")).contains(remedy),
            "{checks:#?}"
        );
        assert!(!job.has_mapped(AGENT));
        job.finish();
    }
}

#[test]
fn the_lack_of_bpf_is_found_by_trying() {
    require!(Root);
    let outcome = Tracer::new("doctor --json")
        .under(&[CONFINE, "without-bpf"])
        .run();
    let checks = checks_of(&outcome);
    assert!(
        (in_state(&checks, "failed") + &in_state(&checks, "warning")).contains("bpf"),
        "{checks:#?}"
    );
}

#[test]
fn a_trial_capture_of_a_healthy_job_passes() {
    require!(Root);
    let job = small_trainer("").start();
    let without = examine(&job, "");
    let with = examine(&job, "--capture");
    assert_eq!(in_state(&with, "failed"), "");
    assert!(
        in_state(&with, "ok").lines().count() >= in_state(&without, "ok").lines().count() + 3,
        "{with:#?}"
    );
    assert!(!job.truth().profiling.is_empty());
    finish_with_a_correct_capture(job);
}

fn assert_trial_capture_fails(job: JobBuilder, word: &str) {
    let job = job.start();
    assert_eq!(in_state(&examine(&job, ""), "failed"), "");
    let checks = examine(&job, "--capture");
    assert!(in_state(&checks, "failed").contains(word), "{checks:#?}");
    job.finish();
}

#[test]
fn a_trial_capture_fails_when_launches_have_no_kernels() {
    require!(Root);
    assert_trial_capture_fails(small_trainer("").env("STAND_IN_BUSY_CHANNEL", "1"), "kernel");
}

#[test]
fn a_trial_capture_fails_when_the_clocks_disagree() {
    require!(Root);
    assert_trial_capture_fails(small_trainer("").env("STAND_IN_DEVICE_SKEW_US", "5000"), "clock");
}

#[test]
fn doctor_does_not_advise_an_option_that_was_given() {
    require!(Root);
    let job = small_trainer("").on(&variant("generation-C")).start();
    let checks = examine(&job, "--allow-old-mspti");
    let warnings = in_state(&checks, "warning");
    assert!(
        warnings.contains("MSPTI") || warnings.contains("libmspti"),
        "{checks:#?}"
    );
    assert!(!warnings.contains("--allow-old-mspti"), "{warnings}");
    job.finish();
}
