//! `tensors` on the real MindSpore, in PyNative mode.

use super::*;

fn start(mode: &str) -> Job {
    Job::script("mindspore/bin/python", "mindspore_job.py", mode).start()
}

/// What the job has printed after each of its first steps: its loss, and the norms of its gradients.
fn printed_figures(job: &Job) -> Vec<Value> {
    let text = job.process().text(Stream::Stdout);
    let lines = text.lines().filter_map(|line| line.strip_prefix("figures "));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[ignore = "slow tier"]
fn the_statistics_are_the_jobs_own_and_its_losses_those_of_a_run_left_alone() {
    require!(Root, MindSpore);
    for mode in ["eager", "cell", "float16"] {
        let job = start(mode);
        let options = "--iterations 3 --grads --activations --weights --optimizer --ops norm,max,mean,zeros --print-struct";
        let outcome = tensors(&job, options).run().expect_status(0);
        job.wait_for_steps(2);
        let figures = printed_figures(&job);
        job.finish();

        let result = outcome.json();
        assert_eq!(
            (&result["numbering"], &result["anomaly_count"]),
            (&json!("job"), &json!(0)),
            "{mode}"
        );
        assert_eq!(result["rows"]["grad_unreduced"], 3 * 4, "{mode}");
        assert_eq!(result["rows"]["update"], 3 * 4, "{mode}");
        let is_near = |ours: f64, own: &Value| (ours / own.as_f64().unwrap() - 1.0).abs() < 1e-3;
        for step in result["training"].as_array().unwrap() {
            let own = &figures[step["step"].as_u64().unwrap() as usize];
            assert!(
                is_near(step["loss"].as_f64().unwrap(), &own["loss"]),
                "{mode}: {step} against {own}"
            );
        }
        let mut compared = 0;
        for (key, norm) in table_of(&outcome, 0)
            .iter()
            .filter(|(key, _)| key.statistic == "norm")
        {
            let own = &figures[key.step as usize][format!("{} {}", key.kind, key.name)];
            assert!(
                own.is_null() || is_near(*norm, own),
                "{mode}: {key:?} is {norm}, and not {own}"
            );
            compared += usize::from(!own.is_null());
        }
        assert!(compared >= 3 * 5, "{mode}: {compared}");

        let alone = start(mode);
        alone.wait_until_steps(figures.len());
        alone.wait_for_steps(1);
        assert_eq!(printed_figures(&alone)[..figures.len()], figures, "{mode}");
        alone.finish();
    }
}

#[test]
#[ignore = "slow tier"]
fn a_nan_is_traced_to_its_cell_and_an_overflow_of_the_loss_scale_is_none() {
    require!(Root, MindSpore);
    let job = start("float16");
    let running = tensors(&job, "--grads --activations --until-alert").start();
    running.wait_for("sampled step");
    for fault in ["overflow", "nan"] {
        fs::write(job.directory().join(fault), "").unwrap();
        job.wait_for_steps(5);
    }
    let result = running.wait().expect_status(0).json();
    job.finish();

    assert_eq!(result["anomalies"][0]["name"], "mlp.output", "{result}");
    assert_eq!(result["anomalies"][0]["rule"], "NaN");
}

#[test]
#[ignore = "slow tier"]
fn what_is_compiled_is_refused_or_named_and_the_job_goes_on() {
    require!(Root, MindSpore);
    for (mode, options, status, message) in [
        ("graph", "", 1, "in graph mode"),
        ("jit", "", 1, "whole step is compiled"),
        (
            "jit-cell",
            "--grads --activations --iterations 2",
            3,
            "inside mindspore.jit",
        ),
        (
            "eager",
            "--collectives",
            1,
            "--collectives cannot be used on MindSpore",
        ),
    ] {
        let job = start(mode);
        tensors(&job, options)
            .run()
            .expect_status(status)
            .expect_message(message);
        job.wait_for_steps(3);
        job.finish();
    }
}

#[test]
#[ignore = "slow tier"]
fn a_torch_job_that_only_imports_mindspore_is_read_as_torchs() {
    require!(Root, Torch, MindSpore);
    let job = Job::script("torch/bin/python", "torch_beside_mindspore.py", "--step-ms 50")
        .env("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        .env("MINDSPORE_ENVIRONMENT", harness::settings::tool("mindspore"))
        .start();

    let outcome = tensors(&job, "--iterations 2 --grads").run().expect_status(0);

    assert!(outcome.json()["rows"]["grad_reduced"].as_u64().unwrap() > 0);
    job.finish();
}
