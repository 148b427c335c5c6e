//! Attaching again and again leaves nothing behind in the job.

use harness::{Job, Tracer, require, wait_until};

use super::support::{ANY_OVERHEAD, maps, memory_kib, print_always, proc_entries, wait_until_agent_is_idle};

/// The first captures load the libraries, and fill the C library's caches of stacks and arenas.
const WARM_UP_CYCLES: usize = 10;
/// Those caches can still gain an entry or two when threads happen to overlap.
const SPARE_MAPPINGS: usize = 8;
/// Half of it is for libmspti's table of task ids, whose pages are touched as the ids advance. A page lost in
/// each of 500 cycles would be twice as much.
const SPARE_MEMORY_KIB: usize = 1024;

/// A hook that is under way when the tracer goes may still leave a few scalars. The job's tensors have 256 KiB.
const SPARE_DEVICE_BYTES: usize = 8 << 10;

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

/// The device memory that uncollected_job.py holds at the end of a step from now.
fn allocated_bytes(job: &Job) -> usize {
    job.wait_for_steps(2);
    let line = job.step_lines().pop().unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn our_python_keeps_no_tensor_of_a_job_that_collects_no_garbage() {
    require!(Root, Torch);
    let job = Job::script("torch/bin/python", "uncollected_job.py", "")
        .with_cann_environment()
        .start();
    let before = allocated_bytes(&job);

    for (command, arguments, once_hooked) in [
        (
            "attach",
            "--iterations 100000 --with-modules --record-shapes",
            "recording",
        ),
        ("tensors", "--duration 1h --activations --grads --weights", "step"),
    ] {
        let tracer = Tracer::on(job.pid(), command, arguments).start();
        tracer.wait_for(once_hooked);
        job.wait_for_steps(10);
        tracer.signal(libc::SIGKILL);
        tracer.wait();

        wait_until(&format!("the tensors are freed after {command}"), || {
            (allocated_bytes(&job) <= before + SPARE_DEVICE_BYTES).then_some(())
        });
    }
}
