//! The options that run Python in the job.

use std::{fs, thread};

use harness::{Host, Job, Outcome, Slice, Stream, Trace, Tracer, require, wait_until};
use serde_json::Value;

use crate::support::{Capture, assert_untouched, light_trainer};

fn report(outcome: &Outcome) -> Value {
    Tracer::new("report --json").arg(outcome.file()).run().json()
}

fn last_step(job: &Job) -> i64 {
    job.step_lines()
        .last()
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn operators_have_shapes_and_flops_and_lead_to_their_kernels_as_modules_do() {
    require!(Root, Torch);
    let job = Job::torch("--step-ms 20 --all-reduce").start();
    let outcome = Tracer::attach(&job, "--iterations 2 --with-flops --with-modules")
        .run()
        .expect_status(0);
    let capture = Capture::of(outcome, job);
    capture.compare().assert_everything();
    let trace = &capture.trace;

    let products = trace.named("aten::addmm");
    let described = |slice: &&Slice| {
        (
            slice.text("input_shapes").unwrap().to_owned(),
            slice.number("flops").unwrap(),
        )
    };
    let step = [
        ("32;8,16;16,32".to_owned(), 2 * 8 * 16 * 32),
        ("4;8,32;32,4".to_owned(), 2 * 8 * 32 * 4),
    ];
    assert_eq!(
        products.iter().map(described).collect::<Vec<_>>(),
        [step.clone(), step].concat()
    );
    assert_eq!(products[0].text("input_types"), Some("fp32;fp32;fp32"));
    let mut modules = Vec::new();
    for (slice, kernel) in capture.compare().assert_kernels() {
        let operator = trace
            .cause_of(trace.cause_of(slice).unwrap())
            .unwrap_or_else(|| panic!("no operator for {slice:?}"));
        assert_eq!(slice.text("operator"), Some(&*operator.name));
        assert_eq!(
            kernel.operator.as_deref() == Some("aclnnAddmm"),
            operator.name == "aten::addmm",
            "{kernel:?}"
        );
        modules.extend(slice.text("module"));
    }
    modules.dedup();
    assert_eq!(modules, ["0", "1", "2", "0", "1", "2"]);
    assert_eq!(capture.count_per_step("Linear: 2"), [1, 1]);

    let report = report(&capture.outcome);
    let time = products
        .iter()
        .map(|slice| slice.number("device_ns").unwrap())
        .sum::<i64>();
    let row = report["arithmetic"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == "aten::addmm")
        .unwrap();
    assert_eq!(row["flops"], 20480.0);
    assert!((row["flops_per_s"].as_f64().unwrap() - 20480e9 / time as f64).abs() < 1.0);
    assert_eq!(report["top_modules"].as_array().unwrap().len(), 3);
    assert_eq!(report["top_host_modules"][0]["name"], "Sequential");
}

#[test]
fn convolutions_and_attention_have_flops_and_the_job_computes_what_it_would_have() {
    require!(Root, Torch);
    let job = Job::tensors(1, "").start();
    let trace = Tracer::attach(&job, "--with-flops --with-modules")
        .run()
        .expect_status(3)
        .trace();
    assert_untouched(job, "");

    let flops = |name: &str| {
        trace
            .slices
            .iter()
            .filter(|slice| slice.name.contains(name))
            .filter_map(|slice| slice.number("flops"))
            .collect::<Vec<_>>()
    };
    let convolution = 2 * 2 * 16 * 16 * 4 * 3;
    let attention = 4 * 2 * 2 * 16 * 16 * 8;
    assert_eq!(flops("aten::conv"), [convolution, convolution]);
    assert_eq!(
        flops("attention"),
        [[attention; 3], [attention * 5 / 2; 3]].concat()
    );
    assert_eq!(trace.notice_kinds(), ["no_device_data"]);
}

#[test]
fn memory_is_in_the_trace_the_report_the_comparison_and_the_export() {
    require!(Root, Torch);
    let job = Job::torch("--step-ms 30 --ballast-mib 64").start();
    let outcome = Tracer::attach(&job, "--iterations 3 --profile-memory --export-type text --json")
        .run()
        .expect_status(0);
    job.finish();

    // The job holds that much from its start, and half as much again during each forward and backward pass.
    let report = report(&outcome);
    let memory = &report["ranks"][0]["memory"];
    let mebibytes = |bytes: &Value| bytes.as_u64().unwrap() >> 20;
    assert_eq!(
        [&memory["peak_allocated_bytes"], &memory["jobs_own_peak_bytes"]].map(mebibytes),
        [96, 96]
    );
    assert!([64, 96].contains(&mebibytes(&memory["allocated_before_bytes"])));
    assert!(mebibytes(&memory["peak_reserved_bytes"]) >= 96);
    let largest = memory["largest"].as_array().unwrap();
    assert_eq!([0, 1].map(|nth| mebibytes(&largest[nth]["bytes"])), [64, 32]);
    assert_eq!(largest[0]["earlier"], true);
    assert!((0.0..0.2).contains(&memory["fragmentation"].as_f64().unwrap()));

    let export = outcome
        .directory()
        .join(outcome.json()["exports"][0].as_str().unwrap());
    let compared = Tracer::new("compare --json")
        .arg(outcome.file())
        .arg(&export)
        .run()
        .json();
    let peak = compared["memory"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == "peak allocated")
        .unwrap();
    assert_eq!(
        [&peak["a_bytes"], &peak["b_bytes"]].map(|bytes| bytes.as_f64().unwrap() as u64 >> 20),
        [96, 96]
    );
    let blocks = fs::read_to_string(export.join("ASCEND_PROFILER_OUTPUT/operator_memory.csv")).unwrap();
    let first_block = blocks.lines().nth(1).unwrap();
    assert!(
        first_block.starts_with("(allocated before recording),6553"),
        "{blocks}"
    );
}

#[test]
fn at_step_goes_by_the_optimizers_count_on_every_rank_and_refuses_one_that_has_passed() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::torchrun(2, "--all-reduce --step-ms 100")
        .inside(&host)
        .start();
    job.wait_for_steps(6);
    let passed = Tracer::attach(&job, "--at-step 2")
        .run()
        .expect_status(1)
        .expect_message("step 2 has passed: the job is at step");
    assert!(passed.files().is_empty());

    let first = last_step(&job) + 40;
    let trace = Tracer::attach(&job, &format!("--at-step {first} --iterations 2"))
        .run()
        .expect_status(0)
        .trace();
    job.wait_for_steps(2);
    for rank in [0, 1].map(|rank| trace.of_rank(rank)) {
        assert_eq!(rank.step_numbers(), [first, first + 1]);
        let step = rank.whole_steps()[1];
        let prefix = format!("step {} ", first + 1);
        let is_its_end = |line: &String| {
            (line.rsplit(' ').next().unwrap().parse::<i64>().unwrap() - step.end).abs() < 30_000_000
        };
        assert!(
            job.step_lines()
                .iter()
                .any(|line| line.starts_with(&prefix) && is_its_end(line))
        );
    }
}

#[test]
fn at_step_is_refused_where_the_job_keeps_no_count() {
    require!(Root, Torch);
    let job = Job::tensors(1, "--sgd").start();
    Tracer::attach(&job, "--at-step 900")
        .run()
        .expect_status(1)
        .expect_message("SGD has none");
}

fn assert_marks_steps(interpreter: &str) {
    let job = Job::script(interpreter, "python_job.py", "serve").start();
    Tracer::attach(&job, "--step-marker py:Motor.execute_model")
        .run()
        .expect_status(1)
        .expect_message("__main__.Engine.execute_model");
    let outcome = Tracer::attach(
        &job,
        "--step-marker py:execute_model --iterations 4 --with-modules",
    )
    .run();
    let trace = outcome
        .expect_status(3)
        .expect_message("no modules: the job has not imported torch")
        .trace();
    assert!(trace.whole_steps().len() == 4, "{interpreter}");
    assert!(
        trace
            .whole_steps()
            .iter()
            .all(|step| step.duration() >= 20_000_000),
        "{interpreter}"
    );

    let killed = Tracer::attach(&job, "--step-marker py:execute_model --iterations 100000").start();
    killed.wait_for("recording step");
    killed.signal(libc::SIGKILL);
    assert!(job.step_lines().iter().any(|line| line.contains("wrapped")));
    wait_until("the function is the job's own", || {
        job.step_lines().pop().filter(|line| line.contains("own"))
    });
    job.wait_for_steps(3);
    assert_eq!(job.process().text(Stream::Stderr), "", "{interpreter}");
}

#[test]
fn a_function_marks_steps_in_every_python_and_is_given_back_when_the_tracer_is_killed() {
    require!(Root, Pythons);
    thread::scope(|scope| {
        for minor in 8..=13 {
            scope.spawn(move || {
                assert_marks_steps(&format!(
                    "pythons/3.{minor}/bin/{}",
                    ["python", "shared"][minor % 2]
                ))
            });
        }
    });
}

#[test]
fn a_function_marks_the_steps_of_torch_with_their_kernels() {
    require!(Root, Torch);
    let job = Job::torch("--inference --step-ms 20").start();
    let outcome = Tracer::attach(&job, "--step-marker py:Job.serve --iterations 3")
        .run()
        .expect_status(0);
    let capture = Capture::of(outcome, job);
    assert_eq!(capture.count_per_step("py:Job.serve"), [1, 1, 1]);
    capture.compare().assert_kernels();
}

#[test]
fn a_python_that_keeps_the_gil_is_a_time_out_and_a_job_with_none_is_told_so() {
    require!(Root, Pythons);
    let job = Job::script("pythons/3.12/bin/python", "python_job.py", "gil").start();
    Tracer::attach(&job, "--step-marker py:execute_model")
        .run()
        .expect_status(1)
        .expect_message("a thread keeps the GIL");
    job.wait_for_steps(5);
    assert!(job.step_lines().iter().all(|line| !line.contains("wrapped")));

    let native = light_trainer("").start();
    Tracer::attach(&native, "--at-step 5")
        .run()
        .expect_status(1)
        .expect_message("runs no CPython");
    let capture = Capture::of(
        Tracer::attach(&native, "--record-shapes").run().expect_status(3),
        native,
    );
    assert_eq!(capture.trace.notice_kinds(), ["no_python_data"]);
    capture.compare().assert_everything();
}

fn entries(path: &std::path::Path) -> Vec<String> {
    fs::read_dir(path)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[test]
fn the_vendors_profiler_runs_for_the_window_and_its_folder_is_put_beside_the_trace() {
    require!(Root, Torch);
    let scratch = harness::scratch_directory();
    let job = Job::torch("--step-ms 300").env("TMPDIR", scratch.path()).start();
    let has_no_profiler_files = || {
        entries(scratch.path())
            .iter()
            .all(|name| !name.starts_with("npu-trace"))
            .then_some(())
    };
    let outcome = Tracer::attach(&job, "--iterations 2 --aic-metrics MemoryUB --l2-cache")
        .run()
        .expect_status(0);
    wait_until("the job has removed its copy", has_no_profiler_files);

    let trace: Trace = outcome.trace();
    assert_eq!(trace.whole_steps().len(), 2);
    assert_eq!(trace.notice_kinds(), vec!["vendor_profile"]);
    let folder_name = entries(outcome.directory())
        .into_iter()
        .find(|name| name.ends_with("_ascend_pt"))
        .unwrap();
    let folder = outcome.directory().join(folder_name);
    let settings = fs::read_to_string(folder.join("PROF_000001_stand_in/settings")).unwrap();
    let [metrics, switches] = [0, 1].map(|nth| settings.split(' ').nth(nth).unwrap().parse::<u64>().unwrap());
    assert_eq!(metrics, 5);
    assert_eq!(switches & 0x10, 0x10);
    let ranges =
        String::from_utf8_lossy(&fs::read(folder.join("FRAMEWORK/torch.op_range")).unwrap()).into_owned();
    assert_eq!(ranges.matches("Optimizer.zero_grad#").count(), 2);
    assert!(!folder.join("ASCEND_PROFILER_OUTPUT").exists());
    assert!(job.truth().mspti_loads.is_empty());

    let killed = Tracer::attach(&job, "--iterations 1000 --l2-cache").start();
    killed.wait_for("recording step");
    assert!(has_no_profiler_files().is_none());
    killed.signal(libc::SIGKILL);
    wait_until(
        "the profiler has stopped, and its files are gone",
        has_no_profiler_files,
    );
    Tracer::attach(&job, "").run().expect_status(0);
    Tracer::attach(&job, "--duration 0.5 --l2-cache")
        .run()
        .expect_status(0);
    job.finish();

    let silent = Job::torch("--step-ms 50")
        .env("STAND_IN_SILENT_PROFILER", "1")
        .start();
    Tracer::attach(&silent, "--op-attr")
        .run()
        .expect_status(3)
        .expect_message("CANN's part of the profiler wrote nothing");
    silent.finish();
}
