//! Attaching again and again leaves nothing behind in the job.

use harness::{Job, Tracer, require};

use super::support::{ANY_OVERHEAD, maps, memory_kib, print_always, proc_entries, wait_until_agent_is_idle};

/// The first captures load the libraries, and fill the C library's caches of stacks and arenas.
const WARM_UP_CYCLES: usize = 10;
/// Those caches can still gain an entry or two when threads happen to overlap.
const SPARE_MAPPINGS: usize = 8;
/// Half of it is for libmspti's table of task ids, whose pages are touched as the ids advance. A page lost in
/// each of 500 cycles would be twice as much.
const SPARE_MEMORY_KIB: usize = 1024;

/// What a job holds of each resource that could leak.
#[derive(Debug)]
struct ResourceUsage {
    threads: usize,
    descriptors: usize,
    mappings: usize,
    memory_kib: usize,
}

fn usage_after(cycles: usize, job: &Job) -> ResourceUsage {
    for _ in 0..cycles {
        Tracer::attach(job, ANY_OVERHEAD).run().expect_status(0);
        wait_until_agent_is_idle(job);
    }
    job.wait_for_steps(2);
    let pid = job.pid();
    ResourceUsage {
        threads: proc_entries(pid, "task").len(),
        descriptors: proc_entries(pid, "fd").len(),
        mappings: maps(pid).lines().count(),
        memory_kib: memory_kib(pid),
    }
}

fn assert_no_leak_in(cycles: usize) {
    let job = Job::trainer("--step-ms 20 --kernels 8 --markers").start();
    let before = usage_after(WARM_UP_CYCLES, &job);
    let after = usage_after(cycles, &job);
    print_always(&format!(
        "before {cycles} attach cycles: {before:?}\nafter them: {after:?}"
    ));

    assert_eq!(after.threads, before.threads);
    assert_eq!(after.descriptors, before.descriptors);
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
