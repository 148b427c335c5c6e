//! Real torch under the real torchrun, in which a rank fails.

use harness::{Host, Job, Stream, Tracer, require};

use super::verdict;

/// The console of a job of three ranks, in which rank 1 has this fault.
fn console_with(fault: &str) -> String {
    let host = Host::boot("node");
    let job = Job::stack("--nproc-per-node 3", &format!("dying_job.py {fault}"))
        .inside(&host)
        .spawn();
    job.process().wait();
    job.process().text(Stream::Stdout) + "\n" + &job.process().text(Stream::Stderr)
}

fn assert_verdicts(expected: &[(&str, &str)]) {
    for (fault, expected) in expected {
        let console = console_with(fault);
        let tracer = Tracer::new("postmortem --json console.log").with_file("console.log", &console);
        assert_eq!(
            verdict(&tracer.run().expect_status(0).json()),
            *expected,
            "{fault}: {console}"
        );
    }
}

#[test]
fn the_rank_that_raises_or_skips_a_collective_is_named_and_not_torchruns_root_cause() {
    require!(Root, Stacks);
    assert_verdicts(&[
        ("raise", "found python_exception [1]"),
        ("skip", "found collective_mismatch [1]"),
    ]);
}

#[test]
#[ignore = "slow tier"]
fn every_other_death_of_a_rank_has_its_cause() {
    require!(Root, Stacks);
    assert_verdicts(&[
        ("kill", "found signal [1]"),
        ("segfault", "found signal [1]"),
        ("memory", "found host_out_of_memory [1]"),
        ("exit", "found exit [1]"),
        ("stall", "found never_arrived [1]"),
        ("mismatch", "found collective_mismatch [1]"),
        ("none", "no_failure null []"),
    ]);
}
