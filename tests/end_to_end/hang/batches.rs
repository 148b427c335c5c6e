//! Real torch_npu's coalesced collectives and batches of transfers, in a trace and in a hang.

use harness::{Host, require};

use super::*;

/// Returns how many of two steps' collectives were matched, and asserts that none was left unmatched.
fn matched_in_two_steps(job: &Job) -> Value {
    let summary = Tracer::attach(job, "--iterations 2 --json")
        .run()
        .expect_status(0)
        .json();
    assert_eq!(summary["collectives"]["unmatched"], 0, "{summary}");
    assert_eq!(summary["collectives"]["alone"], 0, "{summary}");
    summary["collectives"]["matched"].clone()
}

#[test]
fn collectives_that_share_a_number_are_each_matched() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::collectives(2, "coalesced").inside(&host).start();
    assert_eq!(matched_in_two_steps(&job), 2 * (3 + 1));
}

fn assert_pipeline_is_understood(form: &str) {
    let host = Host::boot("node");
    let job = Job::collectives(3, &format!("{form} --hang-rank 1"))
        .inside(&host)
        .start();
    // Each end of the two transfers is a batch, and one all-reduce follows.
    assert_eq!(matched_in_two_steps(&job), 2 * (4 + 1));

    // The middle stage has made the most batches. It stops before the all-reduce, in which the others then wait.
    std::fs::write(job.directory().join("hang"), "").unwrap();
    job.process().wait_for(Stream::Stdout, "the hang", |lines| {
        lines.iter().find(|line| *line == "hanging").cloned()
    });
    let result = hang_result(&job, "");
    assert_eq!(verdict(&result), "hung held_up [1]", "{}", result["text"]);
    assert_has(&result["text"], "has not entered all_reduce");
    assert_has(&result["text"], "in which ranks 0,2 wait");
}

#[test]
fn a_pipeline_whose_batches_take_numbers_is_matched_and_its_hang_explained() {
    require!(Root, Torch);
    assert_pipeline_is_understood("batched-sends");
}

#[test]
#[ignore = "slow tier"]
fn a_pipeline_whose_sends_are_grouped_is_matched_and_its_hang_explained() {
    require!(Root, Torch);
    assert_pipeline_is_understood("grouped-sends");
}
