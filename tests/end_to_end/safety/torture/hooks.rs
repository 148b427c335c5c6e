//! Our Python in jobs that compile, export, copy or coalesce in every step, with the tracer killed at random instants.
//!
//! Each line of such a job says what it can see of its own work: how often it has compiled, how many nodes its export
//! has, how long its pickle is. All of that must be as in a run that was left alone, and so must its log.

use std::thread;
use std::time::Duration;

use harness::{Random, Stream, Tracer, require, settings};

use crate::stacks::Stack;

const EVERYTHING: &str = "--grads --weights --activations --optimizer --collectives";
const COMMANDS: [&str; 6] = [
    "tensors --duration 1h",
    "tensors --duration 1h --save-inputs inputs --collectives",
    "attach --iterations 100000 --with-modules --record-shapes",
    "attach --at-step 100000",
    "attach --iterations 100000 --step-marker py:begin_step",
    "attach --iterations 100000 --step-marker py:Linear.forward",
];

fn torture(job: &str, disruptions: usize) {
    let ranks = if job == "coalescing" { 2 } else { 1 };
    let stack = Stack::start(ranks, &format!("odd_jobs.py {job}"));
    let mut random = Random::new(job.len() as u64, 0);
    let whole = stack
        .tracer("tensors", &format!("{EVERYTHING} --iterations 9"))
        .run();
    assert!(matches!(whole.status.code(), Some(0 | 3)));
    assert!(whole.json()["steps"].as_array().unwrap().len() == 9);

    let mut running = Vec::new();
    for command in COMMANDS.iter().cycle().take(disruptions) {
        let (name, arguments) = command.split_once(' ').unwrap();
        running.push(Tracer::on(stack.job.pid(), name, arguments).start());
        thread::sleep(Duration::from_millis(300 + u64::from(random.below(900))) * settings::time_scale());
        // Now and then two are in the job at once, and leave in either order.
        while running.len() > random.below(2) as usize {
            let tracer = running.swap_remove(random.below(running.len() as u32) as usize);
            tracer.signal(random.pick(&[libc::SIGKILL, libc::SIGKILL, libc::SIGINT]));
            tracer.wait();
        }
    }
    drop(running);
    stack.job.wait_for_steps(4);
    let log = stack.job.process().text(Stream::Stderr);
    assert!(!log.contains("npu-trace"), "{log}");
    assert!(!log.contains("npu_trace"), "{log}");
    stack.assert_matches_untraced_run();
}

#[test]
#[ignore = "slow tier"]
fn hooks_harm_no_job_that_compiles() {
    require!(Root, Stacks);
    for job in ["compiled_optimizer", "compiling_anew"] {
        torture(job, 6);
    }
}

#[test]
#[ignore = "slow tier"]
fn hooks_harm_no_job_that_compiles_in_many_disruptions() {
    require!(Root, Stacks);
    let jobs = [
        "compiled_optimizer",
        "compiled_step",
        "compiled_backward",
        "compiling_anew",
    ];
    for job in jobs {
        torture(job, 36);
    }
}

#[test]
#[ignore = "slow tier"]
fn hooks_harm_no_job_that_exports_copies_or_coalesces_in_many_disruptions() {
    require!(Root, Stacks);
    let jobs = [
        "exporting_strictly",
        "exporting",
        "copying",
        "coalescing",
        "own_group",
    ];
    for job in jobs {
        torture(job, 36);
    }
}
