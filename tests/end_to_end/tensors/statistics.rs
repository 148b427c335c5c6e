//! The statistics, against the real msprobe's and against the job's own.

use super::*;
use crate::support::read_with;

#[test]
fn the_statistics_equal_msprobes_and_the_losses_those_of_a_run_left_alone() {
    require!(Root, Torch, Msprobe);
    let config = json!({
        "targets": {}, "ops": ["norm", "min", "max", "mean", "nans", "zeros"], "eps": 1e-4, "ndigits": 9, "collect_times": 3,
        "wg_distribution": true, "monitor_mbs_grad": true, "param_distribution": true, "mv_distribution": true,
        "xy_distribution": true, "recording_l2_features": true, "sa_order": "b,s,h,d",
        "l2_targets": { "attention_hook": ["0:layers.1.attention"], "linear_hook": [] },
    });
    let job = Job::tensors(1, "--accumulate 2 --step-ms 100").start();
    let outcome = tensors(&job, "--config c.json")
        .with_file("c.json", &config.to_string())
        .run()
        .expect_status(0);
    assert_untouched(job, "--accumulate 2");

    let ours = table_of(&outcome, 0);
    let first = outcome.json()["steps"][0].as_i64().unwrap();
    let mut config = config;
    config["start_step"] = first.into();
    fs::write(outcome.directory().join("c.json"), config.to_string()).unwrap();
    let arguments = format!(
        "--accumulate 2 --step-ms 0 --steps {} --msprobe {}/c.json",
        first + 3,
        outcome.directory().display()
    );
    let probed = Job::script("msprobe/bin/python", "tensor_job.py", &arguments)
        .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        .spawn();
    assert!(probed.process().wait().success());

    let mut compared: BTreeMap<String, usize> = BTreeMap::new();
    for (key, reference) in read_table(&probed.directory().join("monitor_output"), 0) {
        // msprobe calls the model by no name, and writes NaN for a gradient that there is not.
        let Some(own) = ours.get(&key) else {
            assert!(
                key.name.starts_with('.') || reference.is_nan(),
                "we lack {key:?}: {reference}"
            );
            continue;
        };
        // msprobe's power iteration has three rounds from a random start. Ours sums an input's gradient over all its users.
        let tolerance = if key.kind == "linear_hook" { 0.5 } else { 1e-5 };
        let is_shared_input = ["mlp.input", "qkv.input", "up.input"]
            .iter()
            .any(|suffix| key.name.ends_with(suffix));
        if !(key.kind == "actv_grad" && is_shared_input) {
            assert!(
                (own - reference).abs() <= 2e-9 + tolerance * reference.abs(),
                "{key:?}: {own} against {reference}"
            );
        }
        *compared.entry(key.kind).or_default() += 1;
    }
    let kinds = "actv actv_grad attention_hook exp_avg exp_avg_sq grad_reduced grad_unreduced linear_hook param_origin param_updated";
    assert_eq!(compared.keys().cloned().collect::<Vec<_>>().join(" "), kinds);
    assert_eq!(compared["grad_unreduced"], 3 * 2 * 20 * 6);
}

/// Asserts that a rank's reduced gradients are those that it printed, in the step of that number.
#[track_caller]
fn assert_norms(job: &Job, table: &StatisticsTable, rank: u32) {
    let text = job.process().text(Stream::Stdout);
    let mut count = 0;
    for (StatisticKey { step, name, .. }, own) in table.iter().filter(|(key, _)| key.kind == "grad_reduced") {
        let prefix = format!("norms {rank} {step} ");
        let norms: Value =
            serde_json::from_str(text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap()).unwrap();
        assert!(
            (norms[name].as_f64().unwrap() - own).abs() < 1e-6,
            "{name} in step {step}: {own} against {}",
            norms[name]
        );
        count += 1;
    }
    assert_eq!(count, 2 * 20);
}

#[test]
fn a_compiled_models_gradients_are_found_and_its_modules_are_named_as_unseen() {
    require!(Root, Torch);
    let job = Job::tensors(1, "--say-norms --like compiled").start();
    let outcome = tensors(&job, "--iterations 2 --interval 3")
        .run()
        .expect_status(0);
    let table = table_of(&outcome, 0);
    job.wait_for_steps(1);
    assert_norms(&job, &table, 0);

    let values_of = |kind: &str| {
        table
            .iter()
            .filter(|(key, _)| key.kind == kind)
            .map(|(_, value)| *value)
            .collect::<Vec<_>>()
    };
    assert_eq!(values_of("grad_unreduced"), values_of("grad_reduced"));
    tensors(&job, "--activations")
        .run()
        .expect_status(3)
        .expect_message("Model (inside torch.compile)");
    tensors(&job, "--targets layers.1,nosuch")
        .run()
        .expect_status(3)
        .expect_message("the name nosuch");
    job.stop();
}

#[test]
fn under_fsdp_each_rank_gives_its_own_shards_and_its_collectives() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::tensors(2, "--say-norms --like fsdp").inside(&host).start();
    job.wait_for_steps(4);
    let outcome = tensors(
        &job,
        "--iterations 2 --grads --weights --activations --collectives",
    )
    .run()
    .expect_status(0);
    job.wait_for_steps(4);

    for rank in [0, 1] {
        assert_norms(&job, &table_of(&outcome, rank), rank);
    }
    assert!(
        table_of(&outcome, 1)
            .keys()
            .any(|key| key.kind == "cc_post" && key.name.starts_with("all_reduce@tensor_job.py["))
    );
}

#[test]
fn targets_structure_stacks_and_the_other_exporters_work_and_recomputing_counts_once() {
    require!(Root, Torch, TensorBoard);
    let job = Job::tensors(1, "--recompute").start();
    let wanted = "--activations --optimizer --targets layers.2.mlp --print-struct --stack-info --ops max --tensorboard b --sqlite t.db";
    let outcome = Tracer::new(&format!("tensors --pid {} {wanted}", job.pid()))
        .run()
        .expect_status(0);
    let killed = tensors(&job, "--grads --activations --collectives --duration 1h").start();
    killed.wait_for("sampled step");
    killed.signal(libc::SIGKILL);
    assert_untouched(job, "--recompute");

    let table = table_of(&outcome, 0);
    let directory = outcome.directory();
    let count = |kind: &str| table.keys().filter(|key| key.kind == kind).count();
    assert_eq!(
        ["actv", "actv_grad", "exp_avg", "mg_direction", "update"].map(count),
        [6, 6, 4, 4, 4 * 30]
    );
    assert!(table.keys().all(|key| key.name.starts_with("layers.2.mlp.")));
    let in_bins: f64 = table
        .iter()
        .filter(|(key, _)| key.kind == "update" && key.name.ends_with("up.weight"))
        .map(|(_, value)| value)
        .sum();
    assert!((400.0..=512.0).contains(&in_bins));
    let module_line = "0:layers.0.qkv (Linear)  float32[2,16,16] -> float32[2,16,48]";
    assert!(outcome.stdout.contains(module_line), "{}", outcome.stdout);
    let structure = directory.join("monitor_output/module_struct/rank0/module_struct.json");
    assert!(structure.exists());

    let (key, value) = table.iter().find(|(key, _)| key.kind == "exp_avg").unwrap();
    let point = &read_with("tensorboard", &directory.join("b"), &[])["rank_0"]
        [format!("0:{}/rank0/exp_avg_max", key.name)][0];
    let query = format!(
        "SELECT step, value FROM TENSORS WHERE kind = 'exp_avg' AND name = '{}'",
        key.name
    );
    for found in [point, &read_with("sqlite", &directory.join("t.db"), &[&query])[0]] {
        assert!(found[0] == key.step, "{found}");
        assert!((found[1].as_f64().unwrap() - value).abs() < 1e-6, "{found}");
    }
}

#[test]
fn an_npus_statistics_come_back_in_one_transfer_a_step() {
    require!(Root, Torch);
    let job = Job::torch("--step-ms 20").start();
    let steps = tensors(&job, "--iterations 3 --weights --grads")
        .run()
        .expect_status(0)
        .json()["steps"]
        .take();
    let truth = job.finish();

    // The job's own is the loss.
    let fetches = |step: &Value| {
        truth
            .copies
            .iter()
            .filter(|copy| copy.kind == 2 && copy.step == step.as_u64())
            .count()
    };
    let after = json!(truth.steps.last().unwrap().step);
    assert_eq!(fetches(&steps[1]), 2);
    assert_eq!(fetches(&after), 1);
}

#[test]
fn a_job_with_no_framework_is_refused() {
    require!(Root, Pythons);
    let job = Job::script("pythons/3.11/bin/python", "python_job.py", "serve").start();
    tensors(&job, "")
        .run()
        .expect_status(1)
        .expect_message("neither PyTorch nor MindSpore");
    assert!(!job.has_agent());
}
