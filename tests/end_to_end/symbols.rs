//! Where probed functions end, and `--symbols`: the user's own probes.

use harness::{Job, Outcome, Tracer, require};

use crate::support::{Capture, capture, light_trainer};

fn attach_with(job: &Job, catalogue: &str) -> Outcome {
    Tracer::attach(job, "--iterations 2 --symbols mine.toml")
        .with_file("mine.toml", catalogue)
        .run()
}

#[test]
fn a_users_function_is_traced_with_its_arguments() {
    require!(Root);
    let job = light_trainer("").start();
    let catalogue = r#"
        [[probe]]
        library = "libruntime.so"
        symbol = "rtMalloc"
        name = "my allocation"
        args = [{ name = "size", at = 2, as = "u64" }]
    "#;
    let capture = Capture::of(attach_with(&job, catalogue).expect_status(0), job);

    capture.compare().assert_everything();
    assert_eq!(capture.count_per_step("my allocation"), [1, 1]);
    for call in capture.trace.named("my allocation") {
        assert_eq!(call.number("size"), Some(2 << 20));
        assert!(call.duration() > 0);
    }
}

/// Asserts that each call of `outer` has a measured end, and holds one call of `inner` and nothing of the next step.
#[track_caller]
fn assert_ends_after(capture: &Capture, outer: &str, inner: &str) {
    let calls = capture.trace.named(outer);
    assert!(calls.len() >= 2, "{outer} was called {} times", calls.len());
    for call in &calls[..2] {
        let inside = capture
            .trace
            .slices
            .iter()
            .filter(|slice| slice.track == call.track && call.encloses(slice));
        let names: Vec<&str> = inside
            .map(|slice| slice.name.as_str())
            .filter(|name| *name != outer)
            .collect();
        assert!(
            matches!(names[..], [only] if only.starts_with(inner)),
            "{call:?} holds {names:?}"
        );
        assert_eq!(call.text("inferred"), None, "{call:?}");
    }
}

#[test]
fn functions_of_torch_npu_that_leave_by_a_jump_to_a_register_end_there() {
    require!(Root);
    let capture = capture(light_trainer("--graph"), "--iterations 3", 0);

    assert_ends_after(&capture, "Stream.synchronize", "aclrtSynchronizeStream");
    assert_ends_after(&capture, "NPUGraph.replay", "aclmdlRIExecuteAsync");
}

#[test]
fn the_real_stream_synchronize_ends_when_its_wait_does() {
    require!(Root, Torch);
    let capture = capture(
        Job::script("torch/bin/python", "stream_job.py", ""),
        "--iterations 3",
        0,
    );

    assert_ends_after(&capture, "Stream.synchronize", "aclrtSynchronizeStream");
}

#[test]
fn a_function_takes_the_exits_of_those_that_it_continues_in() {
    require!(Root);
    let job = light_trainer("").start();
    let catalogue = r#"
        [[probe]]
        library = "libacl_rt.so"
        symbol = "aclrtMemset"
        name = "clear"
        continues_in = [
            { library = "libruntime.so", suffix = "Impl" },
            { library = "libacl_rt_impl.so", symbol = "aclrtMemsetIm*" },
        ]
    "#;
    let capture = Capture::of(attach_with(&job, catalogue).expect_status(0), job);

    assert_eq!(capture.count_per_step("clear"), [1, 1]);
    for call in capture.trace.named("clear") {
        assert!(call.duration() > 0, "{call:?}");
        assert!(call.text("inferred").is_none(), "{call:?}");
    }
}

#[test]
fn a_symbol_that_is_not_there_is_named_and_the_rest_is_traced() {
    require!(Root);
    let job = light_trainer("").start();
    let catalogue = r#"
        [[probe]]
        library = "libruntime.so"
        symbol = "rtNoSuchFunction"

        [[probe]]
        library = "libabsent.so"
        symbol = "anything"
    "#;
    let outcome = attach_with(&job, catalogue).expect_status(3);
    let capture = Capture::of(
        outcome
            .expect_message("rtNoSuchFunction")
            .expect_message("libabsent.so"),
        job,
    );

    capture.assert_notice("symbol_missing");
    capture.compare().assert_everything();
}

#[test]
fn a_malformed_file_is_refused_with_its_line_before_the_job_is_touched() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = attach_with(
        &job,
        "[[probe]]\nlibrary = \"libruntime.so\"\nsymbl = \"rtMalloc\"\n",
    );
    let outcome = outcome
        .expect_status(1)
        .expect_message("mine.toml")
        .expect_message("line 3")
        .expect_message("symbl");

    assert!(outcome.files().is_empty());
    assert!(!job.has_agent());
    job.finish();
}
