//! Attaching again and again leaves nothing behind in the job.

use harness::{Job, Tracer, require};

use super::support::{ANY_OVERHEAD, maps, memory_kib, numbers_in, publish, wait_until_left_alone};

/// The first captures load the libraries, and fill the C library's caches of stacks and arenas.
const WARM_UP_CYCLES: usize = 10;
/// Those caches can still gain an entry or two when threads happen to overlap.
const SPARE_MAPPINGS: usize = 8;
/// Half of it is for libmspti's table of task ids, whose pages are touched as the ids advance. A page lost in
/// each of 500 cycles would be twice as much.
const SPARE_MEMORY_KIB: usize = 1024;

#[derive(Debug)]
struct Holdings {
    threads: usize,
    descriptors: usize,
    mappings: usize,
    memory_kib: usize,
}

fn holdings_after(cycles: usize, job: &Job) -> Holdings {
    for _ in 0..cycles {
        Tracer::attach(job, ANY_OVERHEAD).run().expect_status(0);
        wait_until_left_alone(job);
    }
    job.wait_for_steps(2);
    let pid = job.pid();
    Holdings {
        threads: numbers_in(pid, "task").len(),
        descriptors: numbers_in(pid, "fd").len(),
        mappings: maps(pid).lines().count(),
        memory_kib: memory_kib(pid),
    }
}

fn assert_no_leak_in(cycles: usize) {
    let job = Job::trainer("--step-ms 20 --kernels 8 --markers").start();
    let before = holdings_after(WARM_UP_CYCLES, &job);
    let after = holdings_after(cycles, &job);
    publish(&format!(
        "before {cycles} attach cycles: {before:?}\nafter them: {after:?}"
    ));

    assert_eq!(
        (after.threads, after.descriptors),
        (before.threads, before.descriptors)
    );
    assert!(after.mappings <= before.mappings + SPARE_MAPPINGS);
    assert!(after.memory_kib <= before.memory_kib + SPARE_MEMORY_KIB);
    job.finish();
}

#[test]
fn thirty_attach_cycles_leak_nothing() {
    require!(Root);
    assert_no_leak_in(30);
}

#[test]
#[ignore = "slow tier"]
fn five_hundred_attach_cycles_leak_nothing() {
    require!(Root);
    assert_no_leak_in(500);
}
