//! Consoles of launchers other than a current torchrun, and torch_npu's out-of-memory message.

use tracer_analysis::analysis::postmortem::{MemoryKind, Run};

use crate::wording::{Identity, torchrun_summary, traceback};
use crate::{default_run, examine_bytes, outline};

const PEER_CLOSED: &str =
    "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [192.0.2.1]:9";
const STEPS: &str = "step 1 loss 2.0\nstep 2 loss 1.9\nstep 3 loss 1.8\nstep 4 loss 1.7\n";

fn examine(console: &str) -> Vec<Run> {
    examine_bytes("console.log", console.as_bytes())
}

fn verdict(console: &str) -> String {
    outline(&examine(console))
}

/// A traceback with this prefix in place of torch's.
fn prefixed(prefix: &str, exception: &str) -> String {
    traceback(0, exception).replace("[rank0]: ", prefix)
}

/// Ranks that are not listed were stopped by the launcher.
fn summary(seconds: i64, failures: &[(u32, i32)]) -> String {
    let identity = |rank| Identity {
        rank,
        host: 0,
        device: rank,
        pid: seconds as u32 + rank,
    };
    let stopped = (0..4)
        .filter(|rank| failures.iter().all(|(failed, _)| failed != rank))
        .map(|rank| (rank, -15));
    let exits: Vec<(Identity, i32)> = failures
        .iter()
        .copied()
        .chain(stopped)
        .map(|(rank, status)| (identity(rank), status))
        .collect();
    torchrun_summary(
        "node",
        seconds,
        &exits
            .iter()
            .map(|(who, status)| (who, *status))
            .collect::<Vec<_>>(),
    )
}

#[test]
fn a_traceback_without_a_prefix_belongs_to_the_one_rank_that_failed() {
    let own = prefixed("", "KeyError: 'label'");
    assert_eq!(
        verdict(&(own.clone() + &summary(100, &[(2, 1)]))),
        "Found python_exception: rank 2"
    );

    let with_victim = own + &prefixed("", PEER_CLOSED) + &summary(100, &[(0, 1), (2, 1)]);
    assert_eq!(
        verdict(&with_victim),
        "Undecided python_exception: rank 0?, rank 2?"
    );
}

#[test]
fn a_restart_in_one_console_is_another_run() {
    let first = traceback(1, "ValueError: one") + &summary(100, &[(1, 1)]);
    let runs = examine(&(first + STEPS + &summary(130, &[(3, -11)])));

    assert_eq!((runs.len(), outline(&runs).as_str()), (2, "Found signal: rank 3"));
}

#[test]
fn an_exception_is_the_cause_although_its_finally_then_timed_out() {
    let barrier = "  File \"/lib/torch/distributed/distributed_c10d.py\", line 5, in barrier\nRuntimeError: Timed out waiting 5ms";
    let chain = |first| {
        let own = traceback(1, first)
            + "[rank1]: During handling of the above exception, another exception occurred:\n";
        own + &traceback(1, barrier) + &traceback(0, barrier) + &traceback(2, barrier)
    };

    assert_eq!(
        verdict(&chain("ValueError: no label")),
        "Found python_exception: rank 1"
    );
    assert_eq!(verdict(&chain("StopIteration")), "Undecided timeout:");
}

#[test]
fn slurms_tasks_are_ranks_unless_a_launcher_runs_in_them() {
    let victims = prefixed(" 0: ", PEER_CLOSED) + &prefixed(" 1: ", PEER_CLOSED);
    let exits = "srun: error: n1: task 2: Killed\nsrun: error: n0: tasks 0-1: Exited with exit code 1\n";
    assert_eq!(verdict(&(victims + exits)), "Found signal: rank 2");

    let memory = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n0: task 0: Out Of Memory\n";
    assert_eq!(
        verdict(&(summary(100, &[(3, -9)]) + memory)),
        "Found host_out_of_memory: rank 3"
    );
}

#[test]
fn a_job_that_slurm_cancels_has_no_culprit() {
    let console = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n\
                   slurmstepd: error: *** JOB 7 ON n0 CANCELLED AT 2026-05-28T01:00:00 DUE TO TIME LIMIT ***\n\
                   srun: error: n0: tasks 0-1: Killed\n";
    assert_eq!(verdict(&(traceback(2, PEER_CLOSED) + console)), "Found stopped:");
}

#[test]
fn the_worker_is_named_and_not_the_driver_that_passes_its_error_on() {
    let worker = prefixed(
        "(Worker_TP2 pid=14) ERROR 09-17 05:36:01 [executor.py:6] ",
        "KeyError: 'req-1'",
    );
    let core = prefixed(
        "(EngineCore pid=9) ",
        "RuntimeError: Worker failed with error 'NPU out of memory'",
    );
    assert_eq!(verdict(&(worker + &core)), "Found python_exception: rank 2");

    let task = "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::Actor.update()\x1b[39m (pid=77, ip=192.0.2.5, actor_id=1)\n  \
                File \"/job/actor.py\", line 8, in update\nKeyError: 'x'";
    assert_eq!(
        verdict(&prefixed("", task)),
        "Found python_exception: pid 77 on 192.0.2.5"
    );

    let died = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n\tpid: 78\n\tip: 192.0.2.6\n\
                The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR";
    assert_eq!(verdict(&prefixed("", died)), "Found exit: pid 78 on 192.0.2.6");
}

#[test]
fn a_container_runtimes_own_format_is_read() {
    let console = traceback(1, "ValueError: one") + &summary(100, &[(1, 1)]);
    let wrap = |form: fn(&str) -> String| console.lines().map(|line| form(line) + "\n").collect::<String>();

    for form in [
        |line: &str| format!("2026-05-28T01:00:00.123456789Z stderr F {line}"),
        |line: &str| format!("[pod/llm-1/main] {line}"),
        |line: &str| serde_json::json!({ "log": format!("{line}\n"), "stream": "stderr" }).to_string(),
    ] {
        assert_eq!(verdict(&wrap(form)), "Found python_exception: rank 1");
    }
    let utf_16: Vec<u8> = format!("\u{feff}{console}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(
        outline(&examine_bytes("console.log", &utf_16)),
        "Found python_exception: rank 1"
    );
}

#[test]
fn an_out_of_memory_error_that_the_job_caught_is_no_death() {
    let caught = prefixed(
        "",
        "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 60.00 GiB total capacity)",
    );
    assert_eq!(verdict(&(caught.repeat(3) + STEPS)), "NoFailure :");
    assert_eq!(
        verdict(&(caught + STEPS + &summary(100, &[(3, -9)]))),
        "Found signal: rank 3"
    );
}

#[test]
fn the_figures_of_the_message_say_what_took_the_memory() {
    for (request, allocated, active, free, reserved, kind) in [
        (
            "52.00 MiB",
            59.36,
            59.36,
            "20.00 MiB free",
            59.9,
            MemoryKind::Tensors,
        ),
        (
            "2.00 GiB",
            40.0,
            40.0,
            "0.50 GiB free",
            58.0,
            MemoryKind::Fragmentation,
        ),
        (
            "2.00 GiB",
            40.0,
            57.0,
            "0.50 GiB free",
            58.0,
            MemoryKind::HeldForStreams,
        ),
        (
            "2.00 GiB",
            44.0,
            44.0,
            "0.50 GiB free",
            45.0,
            MemoryKind::OutsideAllocator,
        ),
        (
            "22.00 MiB",
            10.24,
            10.24,
            "19.52 MiB free",
            10.65,
            MemoryKind::OtherProcess,
        ),
        (
            "128.00 GiB",
            10.0,
            10.0,
            "48.00 GiB free",
            11.0,
            MemoryKind::LargeRequest,
        ),
        (
            "2.00 GiB",
            29.0,
            29.0,
            "29.00 GiB free; 30.00 GiB allowed",
            29.5,
            MemoryKind::Limit,
        ),
    ] {
        let message = format!(
            "torch.OutOfMemoryError: NPU out of memory. Tried to allocate {request} (NPU 3; 60.96 GiB total capacity; \
             {allocated} GiB already allocated; {active} GiB current active; {free}; {reserved} GiB reserved in total by PyTorch)"
        );
        let runs = examine(&traceback(3, &message));

        assert_eq!(outline(&runs), "Found device_out_of_memory: rank 3");
        assert_eq!(
            default_run(&runs).out_of_memory.as_ref().unwrap().kind,
            kind,
            "{message}"
        );
    }
}
