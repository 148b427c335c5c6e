//! Each stack against each command. A test makes its row of the table in docs/platforms.md from npu-trace's results, and
//! fails if the page has another. With `NPU_TRACE_TEST_WRITE_DOCS=1` it writes the row there.

use std::sync::Mutex;

use harness::settings;

use super::*;
use crate::tensors::table_of;

const EVERYTHING: &str = "--grads --weights --activations --optimizer --collectives";
const LLAMA: &str = "model.layers.1.mlp";
const GPT: &str = "decoder.layers.3.mlp";
const BLOCKS: &str = "layers.2.mlp";

/// A training stack to test, which is one row of the table.
struct StackCase {
    title: &'static str,
    /// The package whose version is shown.
    package: &'static str,
    command: &'static str,
    /// The fault goes into this layer of rank 1.
    layer: &'static str,
    /// The fault to plant: `nan` or `gradnan`.
    fault: &'static str,
    /// The functions that `--collectives` must see.
    collectives: &'static [&'static str],
}

fn version(package: &str) -> String {
    let folders = ["stacks", "torch"].map(|tool| settings::tool(tool).join("lib/python3.11/site-packages"));
    let mut names = folders
        .iter()
        .flat_map(|folder| fs::read_dir(folder).unwrap())
        .map(|entry| entry.unwrap().file_name());
    let version = |name: &str| {
        Some(
            name.strip_prefix(&format!("{package}-"))?
                .strip_suffix(".dist-info")?
                .to_owned(),
        )
    };
    names.find_map(|name| version(name.to_str()?)).unwrap()
}

fn line_of(text: &str) -> String {
    let source = fs::read_to_string(settings::repository().join("tests/stacks/faults.py")).unwrap();
    format!(
        "faults.py:{}",
        source.lines().position(|line| line.contains(text)).unwrap() + 1
    )
}

/// Checks the main command, then `--at-step`, and then a slow rank. Returns the cell of the table.
fn attach(stack: &Stack) -> String {
    let trace = stack
        .tracer("attach", "--start-step 10 --iterations 2")
        .run()
        .expect_status(3)
        .trace();
    let steps = [0, 1].map(|rank| stack.true_steps(&trace, rank));
    assert!(steps[0].len() == 2, "{steps:?}");
    assert!(steps[0] == steps[1], "{steps:?}");

    let first = stack.lines().last().unwrap().step + 30;
    let trace = stack
        .tracer("attach", &format!("--at-step {first} --iterations 2"))
        .run()
        .expect_status(3)
        .trace();
    assert_eq!(
        [0, 1].map(|rank| stack.true_steps(&trace, rank)),
        [[first, first + 1]; 2]
    );

    stack.plant("slow 1 0.15");
    let result = stack
        .tracer("attach", "--iterations 4 --with-stack")
        .run()
        .expect_status(3)
        .json();
    stack.remove_fault();
    let slow = finding(&result, "slow_rank").unwrap_or_else(|| panic!("{}", result["verdict"]));
    assert_eq!(slow["ranks"], json!([1]));
    let evidence = slow["evidence"].as_str().unwrap();
    assert!(evidence.contains(&line_of("the slow line")), "{slow}");
    "steps; slow rank 1 and its line".into()
}

/// Runs `monitor` and `hang` on the same hang, and returns their cells of the table.
fn monitor_and_hang(stack: &Stack) -> [String; 2] {
    let monitor = stack
        .tracer("monitor", "--report-interval-s 0.5 --on-hang 3s --dump-dir dumps")
        .start();
    await_event(&monitor, |event| {
        event["event"] == "interval" && event["ranks"][1]["steps"].as_u64() > Some(0)
    });
    stack.plant("stuck 1");
    let dump = await_event(&monitor, |event| event["event"] == "dump");
    let result = stack
        .tracer("hang", "--fail-on-finding")
        .run()
        .expect_status(4)
        .json();
    stack.remove_fault();
    stop(monitor);

    let line = line_of("time.sleep(0.5)");
    let text = result["text"].as_str().unwrap();
    assert!(result["culprits"] == json!([1]), "{text}");
    assert!(text.contains(&line), "{text}");
    let dump_text = dump["text"].as_str().unwrap();
    assert!(dump_text.contains("hung. Rank 1 "), "{dump_text}");
    assert!(dump_text.contains(&line), "{dump_text}");
    let is_pipeline = stack.command.contains("pipeline");
    assert_eq!(
        text.contains("Rank 0 waits to ") && text.contains(" rank 1, in group "),
        is_pipeline,
        "{text}"
    );
    let peer = if is_pipeline { "; rank 0's peer" } else { "" };
    [
        "hung rank 1 and its line".into(),
        format!("rank 1 and its line{peer}"),
    ]
}

/// Asserts that `tensors` sees everything under its parameter's name. Then kills a tracer while its hooks are in
/// the job.
fn healthy_tensors(stack: &Stack, case: &StackCase) {
    let outcome = stack
        .tracer("tensors", &format!("{EVERYTHING} --iterations 2"))
        .run();
    let has_collectives = !case.collectives.is_empty();
    let outcome = outcome.expect_status(if has_collectives { 0 } else { 3 });
    let result = outcome.json();
    let tables = [0, 1].map(|rank| table_of(&outcome, rank));
    assert_eq!(result["anomaly_count"], 0, "{}", result["first"]);
    let names = |kind: &str| {
        let keys = tables
            .iter()
            .flat_map(|table| table.keys())
            .filter(|key| key.kind == kind);
        keys.map(|key| key.name.clone())
            .collect::<std::collections::BTreeSet<_>>()
    };
    for kind in ["grad_reduced", "param_origin", "param_updated", "exp_avg"] {
        assert_eq!(names(kind), names("grad_unreduced"), "{kind}");
    }
    for function in case.collectives {
        let kind = if *function == "recv" { "cc_post" } else { "cc_pre" };
        assert!(
            names(kind)
                .iter()
                .any(|name| name.starts_with(&format!("{function}@"))),
            "{:?}",
            names(kind)
        );
    }

    stack.wait_for_steps(2);
    let training = &result["training"][0];
    let lines: Vec<StepLine> = stack
        .lines()
        .into_iter()
        .filter(|line| training["step"] == line.step)
        .collect();
    let losses: Vec<f64> = lines.iter().filter_map(|line| line.number("loss")).collect();
    let is_near = |ours: &Value, reference: f64| (ours.as_f64().unwrap() / reference - 1.0).abs() < 1e-2;
    assert!(
        is_near(
            &training["loss"],
            losses.iter().sum::<f64>() / losses.len() as f64
        ),
        "{training}"
    );
    assert!(training["learning_rate"].as_f64() > Some(0.0));
    assert!(training["gradient_norm"].as_f64() > Some(0.0));
    // The job clips to less than that, so ours are from before. Each element is in one shard, or on both ranks.
    if let Some(norm) = lines[0].number("norm") {
        let rows = tables
            .iter()
            .flatten()
            .filter(|(key, _)| key.kind == "grad_reduced" && training["step"] == key.step);
        let ours = json!(rows.map(|(_, norm)| norm * norm).sum::<f64>().sqrt());
        assert!(is_near(&training["gradient_norm"], norm), "{training}");
        let has_experts = case.command.contains("--experts");
        assert!(
            is_near(&ours, norm) || is_near(&ours, norm * 2f64.sqrt()) || has_experts,
            "{ours} against {norm}"
        );
    }

    let killed = stack
        .tracer("tensors", &format!("{EVERYTHING} --duration 1h"))
        .start();
    killed.wait_for("sampled step");
    killed.signal(libc::SIGKILL);
    stack.wait_for_steps(3);
}

/// Plants the case's fault, asserts that `tensors` locates it, and returns the cell of the table.
fn first_nan(stack: &Stack, case: &StackCase) -> String {
    let (step, outcome) = stack.first_alert("--grads --activations", &format!("{} 1", case.fault));
    let first = outcome.json()["first"]["NaN"].take();
    let phase = if case.fault == "nan" {
        "forward"
    } else {
        "backward"
    };
    let expected = format!("first NaN: rank 1, step {step}, {}, {phase} (", case.layer);
    assert!(
        first.as_str().unwrap().starts_with(&expected),
        "{first}, in step {step}"
    );
    assert_eq!(
        first.as_str().unwrap().contains("pipeline stage 1"),
        case.command.contains("pipeline"),
        "{first}"
    );
    format!("step, rank 1, `{}`, {phase}", case.layer)
}

fn check_stack(case: StackCase) {
    let stack = Stack::start(2, case.command);
    let attach = attach(&stack);
    let [monitor, hang] = monitor_and_hang(&stack);
    healthy_tensors(&stack, &case);
    let before_nan = stack.lines();
    let tensors = first_nan(&stack, &case);
    drop(stack);
    assert_lines_match_untraced_run(2, case.command, &before_nan);

    let start = format!("| {} |", case.title);
    let version = format!("{} {}", case.package.replace('_', "-"), version(case.package));
    check_or_write_row(
        &start,
        &format!("{start} {version} | {attach} | {tensors} | {monitor} | {hang} |"),
    );
}

/// Compares the row with the one in docs/platforms.md that begins with `start`, or replaces that one.
fn check_or_write_row(start: &str, row: &str) {
    static PAGE: Mutex<()> = Mutex::new(());
    let _guard = PAGE.lock();
    let path = settings::repository().join("docs/platforms.md");
    let page = fs::read_to_string(&path).unwrap();
    let old = page
        .lines()
        .find(|line| line.starts_with(start))
        .unwrap_or_else(|| panic!("the page has no row {start}"));
    if std::env::var_os("NPU_TRACE_TEST_WRITE_DOCS").is_some() {
        fs::write(&path, page.replace(old, row)).unwrap();
    } else {
        assert_eq!(old, row);
    }
}

macro_rules! rows {
    ($($(#[$tier:meta])* $name:ident: $title:literal, $package:literal, $command:literal, $layer:expr, $fault:literal, $collectives:expr;)*) => {$(
        #[test]
        $(#[$tier])*
        fn $name() {
            require!(Root, Stacks);
            let title = $title;
let package = $package;
let command = $command;
            check_stack(StackCase { title, package, command, layer: $layer, fault: $fault, collectives: &$collectives });
        }
    )*};
}

const SHARDED: [&str; 2] = ["all_gather_into_tensor", "reduce_scatter_tensor"];

rows! {
    trainer: "Trainer, DDP", "transformers", "hf_trainer.py", LLAMA, "gradnan", ["all_gather"];
    #[ignore = "slow tier"]
    trainer_with_lora: "Trainer, LoRA, recomputation", "peft", "hf_trainer.py --lora --recompute",
        "base_model.model.model.layers.1.mlp", "nan", ["all_gather"];
    #[ignore = "slow tier"]
    trainer_with_zero: "Trainer, ZeRO-2", "accelerate", "hf_trainer.py --zero 2", LLAMA, "nan", ["all_gather_into_tensor"];
    #[ignore = "slow tier"]
    deepspeed_alone: "DeepSpeed, no ZeRO", "deepspeed", "deepspeed_zero.py --stage 0", LLAMA, "nan", ["all_reduce"];
    #[ignore = "slow tier"]
    zero_1: "ZeRO-1", "deepspeed", "deepspeed_zero.py --stage 1", LLAMA, "nan", ["all_gather_into_tensor"];
    #[ignore = "slow tier"]
    zero_1_with_float32_sums: "ZeRO-1, float32 sums", "deepspeed", "deepspeed_zero.py --stage 1 --float32-sums",
        LLAMA, "gradnan", ["all_gather_into_tensor"];
    #[ignore = "slow tier"]
    zero_2: "ZeRO-2", "deepspeed", "deepspeed_zero.py --stage 2", LLAMA, "gradnan", ["all_gather_into_tensor"];
    #[ignore = "slow tier"]
    zero_3: "ZeRO-3, sub-groups", "deepspeed", "deepspeed_zero.py --stage 3", LLAMA, "nan", SHARDED;
    #[ignore = "slow tier"]
    megatron_pipeline: "Megatron, pipeline", "megatron_core", "megatron_gpt.py --pipeline 2", GPT, "nan", ["send", "recv"];
    #[ignore = "slow tier"]
    megatron_experts: "Megatron, distributed optimizer, experts", "megatron_core",
        "megatron_gpt.py --distributed-optimizer --experts 2", "decoder.layers.3.pre_mlp_layernorm", "nan", SHARDED;
    #[ignore = "slow tier"]
    megatron_compiled: "Megatron, compiled fusions, no `main_param`", "megatron_core",
        "megatron_gpt.py --fuser --distributed-optimizer --no-main-param", GPT, "gradnan", SHARDED;
    #[ignore = "slow tier"]
    megatron_reusing: "Megatron, weights invalid during the update", "megatron_core", "megatron_gpt.py --reuse",
        GPT, "gradnan", ["all_reduce"];
    fsdp2: "FSDP2", "torch", "torch_parallel.py fsdp2", BLOCKS, "gradnan", SHARDED;
    #[ignore = "slow tier"]
    fsdp2_recomputing: "FSDP2, selective recomputation", "torch", "torch_parallel.py fsdp2 --recompute selective",
        BLOCKS, "nan", SHARDED;
    #[ignore = "slow tier"]
    pipelining: "Pipelining, 1F1B", "torch", "torch_parallel.py pipeline", BLOCKS, "gradnan", ["send", "recv"];
    #[ignore = "slow tier"]
    tensor_parallel: "Tensor parallel, recomputation", "torch", "torch_parallel.py tensor --recompute reentrant",
        BLOCKS, "gradnan", ["all_reduce"];
    #[ignore = "slow tier"]
    ddp_in_eval_mode: "DDP, eval mode, compiled loss, GradScaler", "torch",
        "torch_parallel.py ddp --eval-mode --compile loss --scaler", BLOCKS, "nan", [];
}
