//! `diagnose` with no option but the selector, on faults that are planted in real stacks. docs/diagnose.md has the table.

use harness::{Process, Server, wait_until};

use super::*;
use crate::diagnose::answer;

const ON_NPU: &str = "torch_parallel.py fsdp2 --npu";
const THROUGH_TEE: [&str; 4] = ["sh", "-c", r#""$@" 2>&1 | tee console.log"#, "sh"];

/// Starts a job as people do, with its output through `tee`.
fn spawn(ranks: u32, command: &str, step_sleep: &str) -> Stack {
    let host = Host::boot("node");
    let wrapper = [host.command_prefix(), THROUGH_TEE.map(Into::into).into()].concat();
    let job = Job::stack(&format!("--nproc-per-node {ranks}"), command).env("STEP_SLEEP", step_sleep);
    Stack {
        job: job.inside(&host).under(&wrapper).spawn(),
        ranks,
        command: command.into(),
        _host: host,
    }
}

fn start(command: &str, step_sleep: &str) -> Stack {
    let stack = spawn(2, command, step_sleep);
    stack.job.wait_until_steps(10);
    stack
}

fn diagnose(stack: &Stack) -> Outcome {
    stack.tracer("diagnose", "").run()
}

fn pid_of_rank(stack: &Stack, rank: usize) -> u32 {
    let listed = stack.tracer("list", "").run().json();
    listed["trainers"][rank]["pid"].as_u64().unwrap() as u32
}

fn run(command: &str) {
    Process::output_of(std::process::Command::new("sh").args(["-c", command]));
}

#[test]
#[ignore = "slow tier"]
fn faults_of_a_rank_on_real_torch_npu() {
    require!(Root, Stacks);
    let stack = start(ON_NPU, "0.1");
    assert_eq!(answer(&diagnose(&stack)), "healthy [] null");

    for (fault, expected) in [
        ("loader 1 0.15", "slow [1] data_loading"),
        ("slow 0 0.15", "slow [0] host"),
        ("garbage 1", "slow [1] garbage_collection"),
        ("leak 0 4", "diverging [0] memory_growth"),
    ] {
        stack.plant(fault);
        let outcome = diagnose(&stack);
        assert_eq!(answer(&outcome), expected);
        if fault.starts_with("slow") {
            assert!(outcome.json()["location"].as_str().unwrap().contains("faults.py"));
        }
        stack.remove_fault();
    }

    run(&format!("kill -STOP {}", pid_of_rank(&stack, 1)));
    assert_eq!(answer(&diagnose(&stack)), "hung [1] held_up");
}

/// These need both cores, so `cargo xtask test --full` runs them with no other test beside them.
mod alone {
    use super::*;

    /// A host-bound job whose ranks are each pinned to one core.
    fn start_pinned() -> Stack {
        let stack = start(ON_NPU, "0");
        for rank in [0, 1] {
            run(&format!(
                "taskset --all-tasks --pid --cpu-list {rank} {}",
                pid_of_rank(&stack, rank)
            ));
        }
        stack
    }

    #[test]
    #[ignore = "slow tier"]
    fn the_tracer_makes_no_pinned_rank_slower_than_the_other() {
        require!(Root, Stacks);
        let stack = start_pinned();

        let outcome = diagnose(&stack);

        assert_eq!(answer(&outcome), "slow [] cpu_contention");
    }

    #[test]
    #[ignore = "slow tier"]
    fn a_stolen_core() {
        require!(Root, Stacks);
        let stack = start_pinned();
        let spin = || {
            Process::spawn(std::process::Command::new("taskset").args([
                "--cpu-list",
                "1",
                "sha256sum",
                "/dev/zero",
            ]))
        };
        let _thieves = [spin(), spin(), spin(), spin()];

        let outcome = diagnose(&stack);

        // Which of the rank's threads starves decides whether its peer waits for it.
        let answer = answer(&outcome);
        assert!(
            ["slow [1] host", "slow [1] cpu_contention"].contains(&answer.as_str()),
            "{answer}"
        );
        assert!(outcome.json()["text"].as_str().unwrap().contains("sha256sum"));
    }
}

#[test]
#[ignore = "slow tier"]
fn uneven_stages() {
    require!(Root, Stacks);
    let stack = start("torch_parallel.py pipeline --npu --split 2 22", "0.05");
    assert_eq!(answer(&diagnose(&stack)), "slow [1] uneven_work");
}

#[test]
#[ignore = "slow tier"]
fn a_skipped_collective() {
    require!(Root, Stacks);
    let stack = spawn(3, "dying_job.py skip --timeout 600", "0");
    stack
        .job
        .process()
        .wait_for(Stream::Stdout, "the last good step", |lines| {
            (lines.concat().matches("step 2").count() == 3).then_some(())
        });
    assert_eq!(answer(&diagnose(&stack)), "hung [1] mismatch");
}

#[test]
#[ignore = "slow tier"]
fn the_trainer_is_healthy_then_has_a_nan_and_then_loses_a_rank() {
    require!(Root, Stacks);
    let stack = start("hf_trainer.py", "0.1");
    assert_eq!(answer(&diagnose(&stack)), "healthy [] null");

    stack.plant("nan 1");
    stack.wait_for_steps(8);
    assert!(answer(&diagnose(&stack)).starts_with("diverging"));

    run(&format!("kill -KILL {}", pid_of_rank(&stack, 1)));
    wait_until("torchrun has ended", || stack.job.process().status());
    let console = stack.job.directory().join("console.log");
    assert_eq!(
        answer(&Tracer::new("diagnose --json").arg(console).run()),
        "dead [1] signal"
    );
}

#[test]
#[ignore = "slow tier"]
fn a_nan_and_its_layer() {
    require!(Root, Stacks);
    let stack = start("deepspeed_zero.py --stage 2", "0.05");
    stack.plant("nan 1");
    stack.wait_for_steps(3);

    let outcome = diagnose(&stack);
    assert_eq!(answer(&outcome), "diverging [1] not_finite");
    assert!(outcome.json()["next"].as_str().unwrap().ends_with("--tensors"));

    let outcome = stack.tracer("diagnose", "--tensors").run();
    assert_eq!(answer(&outcome), "diverging [1] not_finite");
    assert!(
        outcome.json()["location"]
            .as_str()
            .unwrap()
            .contains("layers.1.mlp")
    );
}

#[test]
#[ignore = "slow tier"]
fn real_vllm_is_idle_and_then_healthy() {
    require!(Root, Vllm);
    let server = Server::vllm("-tp 2");
    assert_eq!(answer(&server.tracer("diagnose", "--json").run()), "idle [] null");

    let client = server.client("--new-tokens 100");
    client
        .process()
        .wait_for(Stream::Stdout, "an answer", |lines| lines.first().map(drop));
    assert_eq!(
        answer(&server.tracer("diagnose", "--json").run()),
        "healthy [] null"
    );
}
