//! What `tensors` must inspect, and what it must not blame.

use harness::{Process, settings};

use super::*;
use crate::tensors::table_of;

#[test]
fn a_sparse_gradient_and_a_frozen_backbone_are_inspected_and_the_failed_modules_inputs_are_kept() {
    require!(Root, Stacks);
    let stack = Stack::start(1, "odd_jobs.py sparse");
    let (step, outcome) = stack.first_alert("--grads --optimizer", "gradnan 0 once");
    let first = outcome.json()["first"]["NaN"].take();
    assert_eq!(
        first,
        format!("first NaN: rank 0, step {step}, table.weight, optimizer (gradient after reduction)")
    );
    drop(stack);

    let stack = Stack::start(1, "odd_jobs.py sparse");
    let (step, outcome) = stack.first_alert("--save-inputs inputs", "nan 0 once");
    let result = outcome.json();
    assert_eq!(
        result["first"]["NaN"],
        format!("first NaN: rank 0, step {step}, backbone.1, forward (its output)")
    );
    let load = "import sys, torch; it = torch.load(sys.argv[1]); x = it['args'][0]; print(it['module'], *x.shape, bool(x.isfinite().all()))";
    let mut python = std::process::Command::new(settings::python());
    python.args(["-c", load]).arg(
        outcome
            .directory()
            .join(result["saved_inputs"][0]["path"].as_str().unwrap()),
    );
    assert_eq!(
        Process::output_of(python.env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")).trim(),
        "backbone.1 8 16 True"
    );
}

#[test]
fn a_loss_scale_that_overflows_by_design_is_no_anomaly() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "torch_parallel.py ddp --float16");
    let arguments = "--grads --activations --until-alert --iterations 16 --fail-on-finding";
    let result = stack.tracer("tensors", arguments).run().expect_status(0).json();
    let steps = result["training"].as_array().unwrap();
    let skips = steps.windows(2).filter(|pair| pair[0]["skipped"] == true);
    let is_halved = |pair: &[Value]| {
        pair[1]["loss_scale"].as_f64() == pair[0]["loss_scale"].as_f64().map(|scale| scale / 2.0)
    };
    assert!(steps.len() == 16, "{steps:?}");
    assert!(skips.clone().count() > 0, "{steps:?}");
    assert!(skips.clone().all(is_halved), "{steps:?}");

    let (_, outcome) = stack.first_alert("--grads --activations", "nan 1 once");
    let first = outcome.json()["anomalies"][0].take();
    assert!(first["rank"] == 1, "{first}");
    assert!(first["name"] == "layers.2.mlp.output", "{first}");
}

#[test]
fn a_spike_shows_through_clipping_and_no_rank_is_blamed_for_what_a_reduction_gave() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "megatron_gpt.py --distributed-optimizer");
    let (step, outcome) = stack.first_alert("--alert turbulence=20", "spike 1 once");
    let result = outcome.json();
    let norms = |training: &Value| training["gradient_norm"].as_f64().unwrap();
    let spiked = result["training"]
        .as_array()
        .unwrap()
        .iter()
        .find(|training| training["step"] == step)
        .unwrap();
    let largest = table_of(&outcome, 0)
        .into_iter()
        .filter(|(key, _)| key.kind == "grad_reduced")
        .map(|(_, value)| value)
        .fold(0.0, f64::max);
    assert!(
        norms(spiked) > 20.0 * norms(&result["training"][0]),
        "{spiked}, {largest}"
    );
    assert!(largest > 10.0, "{spiked}, {largest}");
    assert_eq!(result["anomalies"][0]["rank"], 1);

    let (_, outcome) = stack.first_alert("--weights", "gradnan 1 once");
    let first = outcome.json()["first"]["NaN"].take();
    assert!(
        first.as_str().unwrap().starts_with("first NaN: rank unknown, "),
        "{first}"
    );
}

#[test]
fn coalesced_collectives_and_batched_transfers_have_their_true_outputs() {
    require!(Root, Stacks);
    let stack = Stack::start(2, "odd_jobs.py coalescing");
    let outcome = stack
        .tracer("tensors", "--collectives --iterations 2")
        .run()
        .expect_status(0);
    let tables = [0, 1].map(|rank| table_of(&outcome, rank));
    let values_of = |rank: usize, kind: &str, function: &str| {
        let rows = tables[rank]
            .iter()
            .filter(|(key, _)| key.kind == kind && key.name.starts_with(function));
        rows.map(|(_, value)| *value).collect::<Vec<_>>()
    };
    assert_eq!(values_of(0, "cc_post", "all_reduce@odd_jobs.py").len(), 2 * 6);
    assert_eq!(
        values_of(0, "cc_post", "all_reduce"),
        values_of(1, "cc_post", "all_reduce")
    );
    assert_ne!(
        values_of(0, "cc_pre", "all_reduce"),
        values_of(1, "cc_pre", "all_reduce")
    );
    assert_eq!(
        [values_of(0, "cc_pre", "send"), values_of(1, "cc_post", "recv")],
        [[2.0; 2]; 2]
    );
}
