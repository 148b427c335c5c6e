//! `--symbols`: the user's own probes.

use harness::{Job, Outcome, Tracer, require};

use crate::support::{Capture, light_trainer};

fn attach_with(job: &Job, catalogue: &str) -> Outcome {
    Tracer::attach(job, "--iterations 2 --symbols mine.toml").with_file("mine.toml", catalogue).run()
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
    let capture = Capture::of(outcome.expect_message("rtNoSuchFunction").expect_message("libabsent.so"), job);

    capture.assert_notice("symbol_missing");
    capture.compare().assert_everything();
}

#[test]
fn a_malformed_file_is_refused_with_its_line_before_the_job_is_touched() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = attach_with(&job, "[[probe]]\nlibrary = \"libruntime.so\"\nsymbl = \"rtMalloc\"\n");
    let outcome =
        outcome.expect_status(1).expect_message("mine.toml").expect_message("line 3").expect_message("symbl");

    assert!(outcome.files().is_empty());
    assert!(!job.has_agent());
    job.finish();
}
