//! The command itself: its inputs, its text and its exit statuses.

use harness::Tracer;

use super::{plog_of_ring, verdict};

const RAISED: &str =
    "[rank2]: Traceback (most recent call last):\n[rank2]: ValueError: \x1b]0;title\x07 \u{202e}x\n";

/// Runs a shell command in a folder with the logs of four ranks. `"$@"` is `npu-trace postmortem`.
fn with_logs(script: &str) -> Tracer {
    let files = (0..4).map(plog_of_ring);
    let tracer = files.fold(Tracer::new("postmortem"), |tracer, (name, text)| {
        tracer.with_file(&name, &text)
    });
    tracer.under(&["sh", "-c", script, "sh"])
}

#[test]
fn a_folder_an_archive_and_standard_input_give_the_same_rank() {
    for script in [
        r#""$@" --json . plog-100*"#,
        r#"tar czf logs.tgz plog*; rm plog*; "$@" --json ."#,
        r#"python3 -m zipfile -c logs.zip plog*; "$@" --json logs.zip"#,
        r#"grep -n . plog* | "$@" --json -"#,
    ] {
        let result = with_logs(script).run().expect_status(0).json();
        assert_eq!(verdict(&result), "found never_arrived [3]", "{script}");
        assert_eq!(result["chain"].as_array().unwrap().len(), 4, "{script}");
    }
}

#[test]
fn an_archive_that_is_cut_off_is_read_as_far_as_it_goes() {
    let script = r#"seq 200000 >z.log; tar czf all.tgz plog* z.log; head -c 100000 all.tgz >cut.tgz; "$@" --json cut.tgz"#;
    let outcome = with_logs(script)
        .run()
        .expect_status(3)
        .expect_message("could not be read to its end");

    assert_eq!(verdict(&outcome.json()), "found never_arrived [3]");
}

#[test]
fn the_answer_fits_one_screen_and_a_log_cannot_control_the_terminal() {
    let tracer = with_logs(r#"rm plog-102*; "$@" --fail-on-finding ."#).with_file("\x1b[2Jconsole", RAISED);
    let text = tracer.run().expect_status(4).stdout;

    assert!(
        text.starts_with("FOUND: python_exception. Culprit: rank 2."),
        "{text}"
    );
    assert!(
        text.contains("console:2") && !text.contains(['\x1b', '\x07', '\u{202e}']),
        "{text}"
    );
    assert!(text.lines().count() <= 24, "{text}");
}

#[test]
fn what_cannot_be_examined_is_refused_with_the_reason() {
    for (script, status, message) in [
        (r#""$@""#, 2, "no logs are named"),
        (r#""$@" absent"#, 1, "cannot read absent"),
        (r#"mkdir empty; "$@" empty"#, 1, "there is no log to read"),
        (r#"printf '\3757zXZ' >logs.xz; "$@" logs.xz"#, 1, "packed with xz"),
        (r#""$@" --run 2 ."#, 2, "These logs hold 1 run."),
    ] {
        with_logs(script)
            .run()
            .expect_status(status)
            .expect_message(message);
    }
}
