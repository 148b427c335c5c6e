//! Kernels as CANN really names them, those that communicate, copies, and steps that end unlike each other.

use std::collections::BTreeSet;

use harness::{Job, Tracer, require};
use serde_json::Value;

use crate::support::{Capture, capture, light_trainer};

const WITHOUT_BPF: [&str; 2] = [env!("CARGO_BIN_EXE_confine"), "without-bpf"];

/// The names in a JSON list of rows.
fn names(rows: &Value) -> BTreeSet<&str> {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row["name"].as_str().unwrap())
        .collect()
}

fn finding_kinds(json: &Value) -> Vec<&str> {
    json["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["kind"].as_str().unwrap())
        .collect()
}

/// The sum of a metric over a rank's steps.
fn total(json: &Value, rank: usize, metric: &str) -> f64 {
    let steps = json["ranks"][rank]["steps"].as_array().unwrap();
    steps
        .iter()
        .map(|step| {
            step[metric]
                .as_f64()
                .unwrap_or_else(|| panic!("no {metric} in {step}"))
        })
        .sum()
}

#[test]
fn kernels_are_listed_exported_and_compared_by_type() {
    require!(Root, RealData);
    let capture = capture(Job::trainer("--step-ms 50"), "--iterations 2", 0);
    capture.compare().assert_everything();
    let symbols = capture
        .trace
        .named("MatMulV2")
        .into_iter()
        .map(|slice| slice.text("symbol"));
    assert!(
        symbols.collect::<BTreeSet<_>>().len() > 1,
        "the type has only one tiling"
    );
    let types: BTreeSet<&str> = capture.truth.kernels.iter().map(|kernel| &*kernel.name).collect();
    let trace = capture.outcome.file();

    let report = Tracer::new("report --json --top 100").arg(&trace).run().json();
    assert_eq!(names(&report["top_kernels"]), types);
    assert!(
        names(&report["top_operators"]).contains("aclnnAddmm"),
        "{}",
        report["top_operators"]
    );

    let export = Tracer::new("convert --to text -o text")
        .arg(&trace)
        .run()
        .expect_status(0);
    let exported = Tracer::new("report --json --top 100")
        .arg(export.directory().join("text"))
        .run()
        .json();
    assert_eq!(names(&exported["top_kernels"]), types);

    let real = harness::settings::real_data()
        .unwrap()
        .join("alexnet-text-level1");
    let comparison = Tracer::new("compare --json --top 100")
        .arg(&trace)
        .arg(real)
        .run()
        .json();
    let rows = comparison["kernels"].as_array().unwrap().iter();
    let shared = rows
        .filter(|row| row["a_us"] != 0.0 && row["b_us"] != 0.0)
        .cloned()
        .collect();
    assert!(
        names(&shared).is_superset(&["MatMulV2", "Conv2D", "TransData", "Relu"].into()),
        "{shared}"
    );
}

#[test]
fn kernels_that_carry_out_collectives_are_not_computing_in_a_group_or_without_bpf() {
    require!(Root);
    for carrier in ["1", "2", "3"] {
        let job = light_trainer("--all-collectives").env("STAND_IN_COLLECTIVE_KERNELS", carrier);
        let job = job.env("STAND_IN_GROUPS", "1").start();
        let unprobed = Tracer::attach(&job, "--iterations 2 --json")
            .under(&WITHOUT_BPF)
            .run();
        let capture = Capture::of(Tracer::attach(&job, "--iterations 2").run().expect_status(0), job);

        capture.compare().assert_everything();
        let trace = unprobed.trace();
        let carriers = trace
            .in_category("kernel")
            .into_iter()
            .filter(|slice| slice.flag("in_collective"));
        assert_eq!(
            carriers.count(),
            trace.in_category("collective").len(),
            "carrier {carrier}"
        );
        assert!(total(&unprobed.json(), 0, "computing_us") < 0.2 * total(&unprobed.json(), 0, "duration_us"));
    }
}

#[test]
fn ranks_that_wait_in_a_fused_kernel_are_not_computing_and_the_late_one_is_named() {
    require!(Root);
    let job =
        Job::trainer("--step-ms 60 --kernels 40 --collectives 0 --ranks 2 --slow-rank 1 --slow-cause device");
    let capture = capture(job.env("STAND_IN_FUSED", "1"), "--iterations 3 --json", 0);

    crate::support::assert_same_steps(&capture.trace, &capture.truth, &[0, 1]);
    let json = capture.outcome.json();
    assert_eq!(json["findings"][0]["rank"], 1, "{json:#}");
    assert_eq!(json["findings"][0]["cause"], "device", "{json:#}");
    assert!(total(&json, 0, "fused_us") > 3.0 * total(&json, 1, "fused_us"));
    assert!(total(&json, 0, "computing_us") < total(&json, 1, "computing_us"));
}

#[test]
fn after_an_earlier_profiler_kernels_are_named_by_their_operators_or_counted() {
    require!(Root);
    let job = light_trainer("").env("STAND_IN_PROFILED_BEFORE", "1").start();
    let unprobed = Tracer::attach(&job, "--iterations 2")
        .under(&WITHOUT_BPF)
        .run()
        .trace();
    let capture = Capture::of(Tracer::attach(&job, "--iterations 2").run().expect_status(0), job);

    let traced: BTreeSet<&str> = capture
        .trace
        .in_category("kernel")
        .iter()
        .map(|slice| &*slice.name)
        .collect();
    let operators: BTreeSet<&str> = capture
        .truth
        .kernels
        .iter()
        .filter_map(|kernel| kernel.operator.as_deref())
        .collect();
    assert_eq!(traced, operators);
    assert!(unprobed.notice_kinds().contains(&"kernels_unnamed"));
}

#[test]
fn tasks_that_no_probe_sees_leave_the_queue_stay_in_their_steps_and_lend_no_name() {
    require!(Root);
    for level in [0, 1] {
        let job = light_trainer("")
            .env("STAND_IN_CUSTOM_KERNELS", "1")
            .env("STAND_IN_QUEUE_LAG_US", "20000");
        let capture = capture(job, &format!("--iterations 12 --level {level}"), 0);

        capture.compare().assert_everything();
        assert!(!capture.trace.notice_kinds().contains(&"step_ends_unsure"));
        let custom = capture.trace.named("Unique");
        assert_eq!(
            Vec::from_iter(custom.iter().map(|slice| slice.text("operator"))),
            [Some("aclnnUnique"); 12]
        );
    }
}

#[test]
fn where_following_the_queue_costs_too_much_ends_are_recognised_by_their_kernels() {
    require!(Root);
    let job = Job::trainer("--step-ms 40 --kernels 1000").env("STAND_IN_QUEUE_LAG_US", "10000");
    let capture = capture(job, "--iterations 50", 0);

    capture.compare().assert_everything();
    let is_recognised = |slice: &&harness::Slice| slice.text("inferred") == Some("step");
    assert!(
        capture.trace.in_category("kernel").iter().any(is_recognised),
        "the probes never went"
    );
}

#[test]
fn steps_that_begin_or_end_with_different_kernels_have_their_own_at_the_default_level() {
    require!(Root, Torch);
    for edge in ["start", "end"] {
        let capture = capture(
            Job::torch(&format!("--step-ms 10 --vary {edge}")),
            "--iterations 30",
            0,
        );

        assert!(
            !capture.trace.notice_kinds().contains(&"step_ends_unsure"),
            "{edge}"
        );
        // The truth of real torch has no step for a kernel, so the job's pattern is the measure.
        let kernels = capture.trace.in_category("kernel");
        let count = |step: i64| {
            kernels
                .iter()
                .filter(|slice| slice.number("step") == Some(step))
                .count()
        };
        let counts: Vec<usize> = capture.trace.step_numbers().into_iter().map(count).collect();
        let min_count = counts.iter().min().unwrap();
        let is_in_turn = |pair: &[usize]| pair[1] - min_count == (pair[0] - min_count + 1) % 3;
        assert!(counts.windows(2).all(is_in_turn), "{edge}: {counts:?}");
    }
}

#[test]
fn chrome_json_says_what_was_inferred_of_a_slice_and_reads_it_back() {
    require!(Root);
    let capture = capture(light_trainer("--graph"), "--iterations 2", 0);
    let json = Tracer::new("convert -o job.json")
        .arg(capture.outcome.file())
        .run()
        .expect_status(0);
    let back = Tracer::new("convert -o back.pftrace")
        .arg(json.directory().join("job.json"))
        .run()
        .expect_status(0)
        .trace();

    let inferred = |trace: &harness::Trace| {
        let kernels = trace.in_category("kernel").into_iter();
        kernels
            .filter_map(|slice| Some((slice.measured_start(), slice.text("inferred")?.to_owned())))
            .collect::<BTreeSet<_>>()
    };
    assert!(!inferred(&back).is_empty());
    assert_eq!(inferred(&back), inferred(&capture.trace));
}

#[test]
fn large_copies_are_not_idle_time_and_have_a_finding() {
    require!(Root, Torch);
    for mode in ["", "--copy-async"] {
        let job = Job::torch(&format!("--copy-mib 64 {mode}")).start();
        if mode.is_empty() {
            let json = Tracer::attach(&job, "--iterations 3 --json")
                .under(&WITHOUT_BPF)
                .run()
                .json();
            assert!(finding_kinds(&json).contains(&"copies"), "{json:#}");
        }
        let capture = Capture::of(
            Tracer::attach(&job, "--iterations 3 --json")
                .run()
                .expect_status(0),
            job,
        );

        let json = capture.outcome.json();
        assert!(finding_kinds(&json).contains(&"copies"), "{json:#}");
        assert!(
            total(&json, 0, "copying_us") > 4.0 * total(&json, 0, "computing_us"),
            "{json:#}"
        );
        let finding = json["findings"]
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["kind"] == "copies")
            .unwrap();
        let evidence = finding["evidence"].as_str().unwrap();
        assert!(evidence.starts_with("4 large copies move 256"), "{finding}");
    }
}
