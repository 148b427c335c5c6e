//! Merging separate captures, and cutting parts out of a trace.

use std::fs;
use std::path::Path;

use harness::{Comparison, Outcome, Tracer, require};

use crate::support::{assert_same_steps, capture, light_trainer};

fn convert(traces: &[&Path], arguments: &str) -> Outcome {
    traces
        .iter()
        .fold(
            Tracer::new(&format!("convert -o all.pftrace {arguments}")),
            Tracer::arg,
        )
        .run()
}

#[test]
fn captures_that_began_steps_apart_are_lined_up_by_their_collectives() {
    require!(Root);
    let job = light_trainer("--ranks 2").start();
    let early = Tracer::attach(&job, "--ranks 0 --iterations 60").start();
    early.wait_for("recording");
    job.wait_for_steps(6);
    let late = Tracer::attach(&job, "--ranks 1 --iterations 2")
        .run()
        .expect_status(0);
    let early = early.wait().expect_status(0);
    let truth = job.finish();

    let merged = convert(&[&late.file(), &early.file()], "").expect_status(0);
    let steps = merged.trace().of_rank(1).step_numbers();
    assert!(steps[0] > 3, "{steps:?}");
    let cut = convert(
        &[&merged.file()],
        &format!("--json --steps {}-{}", steps[0], steps[1]),
    )
    .expect_status(0);
    assert_eq!(assert_same_steps(&cut.trace(), &truth, &[0, 1]), steps);
    assert_eq!(cut.json()["collectives"]["matched"], 8);
}

#[test]
fn captures_that_share_no_step_say_so() {
    require!(Root);
    let job = light_trainer("--ranks 2").start();
    let [first, second] = [0, 1].map(|rank| {
        Tracer::attach(&job, &format!("--ranks {rank}"))
            .run()
            .expect_status(0)
    });
    job.finish();

    let merged = convert(&[&first.file(), &second.file()], "--json").expect_status(3);
    assert_eq!(merged.json()["ranks"][1]["has_own_steps"], true);
    assert_eq!(merged.trace().notice_kinds(), ["steps_not_aligned"]);
    merged.expect_message("rank 1: the steps could not be lined up");
}

#[test]
fn a_cut_keeps_all_of_what_was_asked_for_and_names_what_is_not_there() {
    require!(Root);
    let whole = capture(light_trainer("--ranks 3"), "--iterations 3 --level 1", 0);
    let file = whole.outcome.file();

    let part = convert(&[&file], "--ranks 0,2 --steps 2")
        .expect_status(0)
        .trace();
    assert_eq!(assert_same_steps(&part, &whole.truth, &[0, 2]), [2]);
    let copy = convert(&[whole.outcome.directory()], "").expect_status(0).trace();
    assert_eq!(copy.slices.len(), whole.trace.slices.len());
    assert_eq!(copy.arrows().count(), whole.trace.arrows().count());
    convert(&[&file], "--steps 3-4")
        .expect_status(3)
        .expect_message("there is no step 4");
    let refused = convert(&[&file], "--ranks 5")
        .expect_status(1)
        .expect_message("ranks 0-2");
    assert!(refused.files().is_empty());
}

#[test]
fn bad_inputs_are_named_and_nothing_is_lost() {
    require!(Root);
    let whole = capture(light_trainer(""), "--iterations 30", 0);
    let file = whole.outcome.file();
    let other = whole.outcome.directory().join("other");
    let bytes = fs::read(&file).unwrap();

    for (content, message) in [
        (&b""[..], "not a trace"),
        (b"{}", "not a trace"),
        (&bytes, "is in both"),
    ] {
        fs::write(&other, content).unwrap();
        let refused = convert(&[&file, &other], "")
            .expect_status(1)
            .expect_message(message);
        assert!(refused.files().is_empty());
    }
    convert(&[Path::new("absent")], "")
        .expect_status(1)
        .expect_message("cannot read absent");
    Tracer::new("convert -o")
        .arg(&file)
        .arg(&file)
        .run()
        .expect_status(2)
        .expect_message("would be overwritten");
    assert_eq!(fs::read(&file).unwrap(), bytes);

    // The file ends with the findings, which are no part of the capture. The cut is just before them.
    let end_of_capture = Vec::from_iter(0..bytes.len()).partition_point(|&length| {
        fs::write(&other, &bytes[..length]).unwrap();
        convert(&[&other], "").status.code() != Some(0)
    });
    fs::write(&other, &bytes[..end_of_capture - 9]).unwrap();
    let rescued = convert(&[&other], "")
        .expect_status(3)
        .expect_message("was cut off")
        .trace();
    Comparison::new(&rescued, &whole.truth).assert_everything();
}
