//! Steps that are skipped, that have several optimizers or a phase in them, and those of a job that is restarted.

use super::*;

fn assert_one_skipped_step_is_marked(stack: &Stack, rank: u32) {
    let running = stack.tracer("attach", "--iterations 80").start();
    running.wait_for("recording step");
    stack.wait_for_steps(4);
    let step = stack.plant(&format!("nan {rank} once"));
    let outcome = running.wait().expect_status(3);
    let steps = stack.true_steps(&outcome.trace(), 0);
    let result = outcome.json();
    let marked = result["ranks"][0]["steps"]
        .as_array()
        .unwrap()
        .iter()
        .zip(&steps)
        .filter(|(reported, _)| reported["skipped"] == true);
    assert_eq!(steps.len(), 80);
    assert_eq!(marked.map(|(_, step)| *step).collect::<Vec<_>>(), vec![step]);
    assert!(finding(&result, "skipped_steps").is_some());
}

/// Asserts that each command counts skipped steps. The job has NaNs from before the attach, as it does when
/// somebody is asked to investigate.
fn assert_skipped_steps_are_steps(ranks: u32, command: &str, layer: &str, has_own_count: bool) {
    let stack = Stack::start(ranks, command);
    let rank = ranks - 1;
    // One step that a job skips by itself cannot be told from outside.
    if has_own_count {
        assert_one_skipped_step_is_marked(&stack, rank);
    }

    let monitor = stack
        .tracer("monitor", "--report-interval-s 0.5 --on-hang 2s --dump-dir dumps")
        .start();
    await_event(&monitor, |event| {
        event["event"] == "interval" && event["ranks"][0]["step"].as_u64() > Some(3)
    });
    stack.plant(&format!("nan {rank}"));
    stack.wait_for_steps(50);
    let events = stop(monitor);
    assert!(total(&events, "skipped_steps") >= 40.0);
    assert!(events.iter().all(|event| event["event"] != "dump"));

    let trace = stack
        .tracer("attach", "--start-step 3 --iterations 3")
        .run()
        .expect_status(3)
        .trace();
    assert_eq!(stack.true_steps(&trace, 0).len(), 3);
    let before = stack.lines().last().unwrap().step;
    let result = stack.tracer("tensors", "").run().expect_status(0).json();
    let first = result["first"]["NaN"].as_str().unwrap();
    let step = result["steps"][0].as_u64().unwrap();
    assert!(
        first.starts_with(&format!("first NaN: rank {rank}, step {step}, {layer}, forward")),
        "{first}"
    );
    assert_eq!(result["training"][0]["skipped"], true);
    assert_eq!(step > before, has_own_count);

    stack.remove_fault();
    let (step, outcome) = stack.first_alert("--grads --activations", &format!("gradnan {rank} once"));
    let first = outcome.json()["anomalies"][0].take();
    assert!(first["name"] == layer, "{first}");
    assert!(first["rank"] == rank, "{first}");
    assert!((first["step"] == step || !has_own_count), "{first}");
}

/// Asserts that `--at-step` records the step that the job gives that number, some steps from now.
#[track_caller]
fn assert_at_step_is_the_jobs_own(stack: &Stack, steps_ahead: u64) {
    let first = stack.lines().last().unwrap().step + steps_ahead;
    let trace = stack
        .tracer("attach", &format!("--at-step {first}"))
        .run()
        .expect_status(3)
        .trace();
    assert_eq!(stack.true_steps(&trace, 0), [first]);
}

#[test]
#[ignore = "slow tier"]
fn a_step_that_deepspeed_skips_is_a_step() {
    require!(Root, Stacks);
    assert_skipped_steps_are_steps(2, "deepspeed_zero.py --stage 2", "model.layers.1.mlp", true);
}

#[test]
fn a_step_that_a_gradient_scaler_skips_is_a_step() {
    require!(Root, Stacks);
    assert_skipped_steps_are_steps(2, "torch_parallel.py ddp --scaler", "layers.2.mlp", true);
}

#[test]
#[ignore = "slow tier"]
fn a_step_that_the_job_skips_by_itself_is_a_step() {
    require!(Root, Stacks);
    assert_skipped_steps_are_steps(1, "odd_jobs.py skipping", "1", false);
}

#[test]
fn earlier_skips_are_counted_although_we_come_in_the_middle_of_the_scalers_call() {
    require!(Root, Stacks);
    let stack = Stack::start(1, "odd_jobs.py waiting_in_its_scaler");
    stack.wait_for_steps(4);

    assert_at_step_is_the_jobs_own(&stack, 12);
}

#[test]
fn optimizers_that_take_turns_are_one_step() {
    require!(Root, Stacks);
    let stack = Stack::start(1, "odd_jobs.py adversarial");
    let trace = stack
        .tracer("attach", "--iterations 5")
        .run()
        .expect_status(3)
        .trace();
    assert_eq!(stack.true_steps(&trace, 0).len(), 5);
    assert_eq!(trace.named("Optimizer.step#AdamW.step").len(), 10);
    let first = stack.lines().last().unwrap().step + 30;
    let trace = stack
        .tracer("attach", &format!("--at-step {first} --iterations 2"))
        .run()
        .expect_status(3)
        .trace();
    assert_eq!(stack.true_steps(&trace, 0), [first, first + 1]);

    let result = stack
        .tracer("tensors", "--iterations 4")
        .run()
        .expect_status(0)
        .json();
    assert_eq!(result["rows"]["grad_reduced"], 4 * (6 + 2));
    let without_agent = stack.tracer("attach", "--no-agent").run();
    without_agent.expect_message("each turn counts as a step");
    stack.assert_matches_untraced_run();
}

#[test]
fn at_step_takes_the_count_of_whichever_optimizer_has_one() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "torch_parallel.py ddp --muon");
    stack.tracer("attach", "--iterations 2").run().expect_status(3);
    let rank = fs::read_to_string(format!(
        "/proc/{0}/task/{0}/children",
        stack.job.process().child()
    ))
    .unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/maps", rank.split(' ').next().unwrap())).unwrap();
    assert!(
        !maps.contains("memfd:npu-trace"),
        "optimizers that run together need nothing in the job"
    );

    assert_at_step_is_the_jobs_own(&stack, 40);
    stack
        .tracer("tensors", "")
        .run()
        .expect_status(0)
        .expect_message("by the optimizer's count");
}

#[test]
fn megatrons_count_goes_before_the_optimizers() {
    require!(Root, Stacks);
    let stack = Stack::start(1, "odd_jobs.py counting_like_megatron");
    let refused = stack.tracer("attach", "--at-step 10").run().expect_status(1);
    refused
        .expect_message("the job is at step 5")
        .expect_message("Megatron's count");
}

#[test]
fn evaluation_and_checkpoints_are_phases_and_a_stall_is_a_slow_step() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "hf_trainer.py --every 12");
    let outcome = stack.tracer("attach", "--iterations 13").run().expect_status(3);
    let trace = outcome.trace().of_rank(0);
    let result = outcome.json();
    let steps = stack.true_steps(&trace, 0);
    for (name, metric) in [("evaluation", "evaluation_us"), ("checkpoint", "checkpoint_us")] {
        let marked = result["ranks"][0]["steps"]
            .as_array()
            .unwrap()
            .iter()
            .zip(&steps)
            .filter(|(reported, _)| reported[metric].is_f64());
        let marked: Vec<u64> = marked.map(|(_, step)| *step).collect();
        let expected = steps
            .iter()
            .copied()
            .filter(|step| step % 12 == 0)
            .collect::<Vec<_>>();
        assert_eq!(marked, expected, "{name}");
        assert!(finding(&result, name).is_some());
        assert!(!trace.named(name).is_empty());
    }
    assert!(
        finding(&result, "data_loading").is_none(),
        "{}",
        result["findings"]
    );

    let monitor = stack
        .tracer(
            "monitor",
            "--report-interval-s 0.5 --on-slow-step 5x --dump-dir dumps",
        )
        .start();
    stack.wait_for_steps(30);
    let events = stop(monitor);
    assert!(total(&events, "evaluation_us") > 0.0);
    assert!(total(&events, "checkpoint_us") > 0.0);
    assert_eq!(events.iter().find(|event| event["event"] == "dump"), None);

    let count = stack.lines().last().unwrap().step;
    let hinted = stack.tracer("attach", &format!("--start-step {count}")).start();
    hinted.wait_for("by the Trainer's count");
    hinted.wait_for(&format!("--at-step {count}"));
}

#[test]
#[ignore = "slow tier"]
fn an_evaluation_with_no_function_is_a_phase_and_one_slow_step_is_named() {
    require!(Root, Stacks);
    let stack = Stack::start(1, "odd_jobs.py evaluating");
    let running = stack.tracer("attach", "--iterations 40").start();
    running.wait_for("recording step");
    stack.wait_for_steps(2);
    // Just after a step whose number ends in 2, so well away from an evaluation.
    harness::wait_until("that step", || {
        stack.lines().last().filter(|line| line.step % 10 == 2).map(drop)
    });
    stack.job.process().signal_child(libc::SIGSTOP);
    std::thread::sleep(std::time::Duration::from_secs(2));
    stack.job.process().signal_child(libc::SIGCONT);
    let outcome = running.wait().expect_status(3);

    let result = Tracer::new("report --json --fail-on-finding")
        .arg(outcome.file())
        .run()
        .expect_status(4)
        .json();
    assert!(finding(&result, "evaluation").is_some(), "{}", result["findings"]);
    assert!(
        finding(&result, "data_loading").is_none(),
        "{}",
        result["findings"]
    );
    let slow = finding(&result, "slow_step").unwrap()["text"].as_str().unwrap();
    assert!(slow.contains(" took 2"), "{slow}");
    assert!(slow.contains(" times as long as a typical one"), "{slow}");
}

#[test]
fn the_monitor_follows_the_ranks_that_torchrun_starts_anew() {
    require!(Root, Stacks);
    let stack = Stack::spawn(
        1,
        "--max-restarts 1 --monitor-interval 0.2",
        "odd_jobs.py skipping",
        &[],
    );
    stack.job.wait_until_steps(3);
    let monitor = stack.tracer("monitor", "--report-interval-s 0.5").start();
    let is_stepping =
        |event: &Value| event["event"] == "interval" && event["ranks"][0]["steps"].as_u64() > Some(0);
    let pid = await_event(&monitor, is_stepping)["ranks"][0]["pid"]
        .as_i64()
        .unwrap();
    // SAFETY: `kill` touches no memory, and the process is a rank of this test's job.
    unsafe { libc::kill(pid as i32, libc::SIGKILL) };
    await_event(&monitor, |event| {
        is_stepping(event) && event["ranks"][0]["pid"] != pid
    });
}

/// On real torch_npu over the stand-in, whose kernels compute nothing.
fn assert_steps_have_their_kernels(ranks: u32, command: &str) {
    let stack = Stack::start(ranks, command);
    let trace = stack
        .tracer("attach", "--start-step 10 --iterations 2")
        .run()
        .expect_status(0)
        .trace();
    for rank in 0..ranks {
        assert_eq!(stack.true_steps(&trace, rank).len(), 2);
        let own = trace.of_rank(rank);
        let truth = stack.job.truth();
        let steps = own.whole_steps();
        let kernels = own.in_category("kernel");
        // The same work in each step gives the same kernels, so any whole number of steps has as many.
        let lines: Vec<StepLine> = stack
            .lines()
            .into_iter()
            .filter(|line| line.rank == rank)
            .collect();
        let after = lines.iter().position(|line| line.end > steps[1].end).unwrap();
        let span = lines[after - 2].end..lines[after].end;
        let launched = truth
            .kernels
            .iter()
            .filter(|kernel| kernel.rank == rank && span.contains(&kernel.start));
        assert_eq!(kernels.len(), launched.count(), "rank {rank}");
        assert!(kernels.iter().all(|kernel| own.cause_of(kernel).is_some()));
        assert!(kernels.len() > 100);
    }
}

#[test]
fn the_trainers_steps_have_their_kernels_on_torch_npu() {
    require!(Root, Torch, Stacks);
    assert_steps_have_their_kernels(1, "hf_trainer.py --npu");
}

#[test]
#[ignore = "slow tier"]
fn fsdp2s_steps_have_their_kernels_on_torch_npu() {
    require!(Root, Torch, Stacks);
    assert_steps_have_their_kernels(2, "torch_parallel.py fsdp2 --npu");
}
