//! Real engines on the CPU: vLLM under HTTP requests, and `generate` of transformers.

use harness::{Server, require, wait_until};

use super::*;
use crate::stacks::Stack;

#[test]
#[ignore = "slow tier"]
fn real_vllm_is_captured_with_no_options_and_gives_the_same_answers() {
    require!(Root, Vllm);
    let server = Server::vllm("-tp 2 --no-enable-prefix-caching");
    let untraced = server.answers(6);
    assert_eq!(untraced.split_whitespace().count(), 6 * (2 + 16));

    let idle = server.tracer("attach", "--json").run().json();
    assert_eq!(idle["verdict"]["kind"], "idle");

    // Each request has a prompt of 4 tokens and gets 16, of which its prefill makes the first.
    let monitor = server
        .tracer("monitor", "--json --report-interval-s 0.5 --on-hang 2s")
        .start();
    await_event(&monitor, is_idle);
    let running = server.tracer("attach", "--json --iterations 96").start();
    running.wait_for("The server is idle");
    assert_eq!(server.answers(6), untraced);
    let outcome = running.wait();
    let one_request = [vec!["prefill 1 4"], vec!["decode 1 1"; 15]].concat();
    for rank in [0, 1] {
        let trace = outcome.trace().of_rank(rank);
        let batches: Vec<String> = traced_steps(&trace).iter().map(TracedStep::describe).collect();
        assert_eq!(batches, one_request.repeat(6));
        for phase in ["scheduling", "preparing inputs", "forward pass", "sampling"] {
            assert_eq!(trace.named(phase).len(), 96, "{phase}");
        }
    }
    await_event(&monitor, is_idle);
    assert_eq!(dumps(&monitor), [Value::Null; 0]);

    let clients =
        ["--new-tokens 100", "--prompt-tokens 60 --new-tokens 3"].map(|options| server.client(options));
    await_event(&monitor, |event| {
        event["ranks"][0]["serving"]["batches"]["mixed"].is_object()
    });
    let busy = server.tracer("attach", "--json").run().json();
    // A mixed step has 60 + 1 tokens. When the other client sends its next request, it may have 4 + 1.
    let mean_tokens = steps_of_kind(&busy, "mixed")["mean_tokens"].as_f64().unwrap();
    assert!((50.0..=61.0).contains(&mean_tokens), "{mean_tokens}");
    assert_eq!(steps_of_kind(&busy, "decode")["max_requests"], 2);
    drop(clients);

    monitor.signal(libc::SIGKILL);
    monitor.wait();
    wait_until("the server answers as before", || {
        (server.answers(6) == untraced).then_some(())
    });
}

#[test]
#[ignore = "slow tier"]
fn each_token_of_generate_is_a_step_and_the_tokens_stay_the_same() {
    require!(Root, Stacks);
    for options in ["", " --lora"] {
        let stack = Stack::start(1, &format!("generating.py{options}"));

        let outcome = stack.tracer("attach", "--iterations 36").run();

        let trace = outcome.trace();
        let batches: Vec<String> = traced_steps(&trace).iter().map(TracedStep::describe).collect();
        let count = |batch: &str| batches.iter().filter(|other| *other == batch).count();
        assert_eq!(
            (count("prefill 2 10"), count("decode 2 2")),
            (3, 33),
            "{batches:?}"
        );
        assert_eq!(outcome.json()["serving"]["engine"], "transformers");
        stack.assert_matches_untraced_run();
    }
}
