//! What `--level` adds, and the calls and arguments that probes see.

use std::collections::BTreeSet;

use harness::{Job, MICROSECOND, Slice, Time, Tracer, require, settings};

use crate::support::{Capture, capture, light_trainer};

#[test]
fn level_0_probes_nothing_that_runs_once_per_kernel() {
    require!(Root);
    let capture = capture(light_trainer(""), "--iterations 2", 0);

    assert_eq!(
        capture.count_per_step("aclrtSynchronizeStreamWithTimeout"),
        [1, 1]
    );
    let is_detail = |slice: &&Slice| {
        slice.category != "kernel"
            && ["aclnn", "aclrtLaunch", "aclrtMalloc", "rt"]
                .iter()
                .any(|prefix| slice.name.starts_with(prefix))
    };
    let detail = capture.trace.slices.iter().find(is_detail);
    assert_eq!(detail.map(|slice| &slice.name), None);
}

#[test]
fn level_1_links_each_enqueue_to_its_operator_and_shows_acl_calls() {
    require!(Root);
    let capture = capture(light_trainer(""), "--iterations 2 --level 1", 0);

    capture.compare().assert_everything();
    capture.assert_operators_lead_to_kernels();
    assert_eq!(capture.count_per_step("aclrtMalloc"), [1, 1]);
    assert_eq!(
        capture.trace.named("aclrtMalloc")[0].number("bytes"),
        Some(2 << 20)
    );
    assert!(capture.trace.named("rtMalloc").is_empty());
}

#[test]
fn level_1_shows_operators_with_no_kernel_and_with_several() {
    require!(Root);
    let capture = capture(light_trainer("--kernels 187"), "--level 1", 0);

    capture.assert_operators_lead_to_kernels();
    let kernels = capture.trace.in_category("kernel");
    let launches: Vec<&Slice> = kernels
        .iter()
        .filter_map(|kernel| capture.trace.cause_of(kernel))
        .collect();
    let operators = capture
        .trace
        .in_category("api")
        .into_iter()
        .filter(|call| call.name.starts_with("aclnn"));
    let kernel_counts: BTreeSet<usize> = operators
        .map(|operator| launches.iter().filter(|launch| operator.encloses(launch)).count())
        .collect();
    assert!(kernel_counts.is_superset(&[0, 1, 2].into()), "{kernel_counts:?}");
}

#[test]
fn level_2_shows_the_runtimes_calls_inside_acls() {
    require!(Root);
    let capture = capture(light_trainer(""), "--iterations 2 --level 2", 0);

    capture.compare().assert_everything();
    capture.assert_operators_lead_to_kernels();
    for (outer, inner) in [
        ("aclrtMalloc", "rtMalloc"),
        ("aclrtMemcpy", "rtMemcpy"),
        ("aclrtLaunchKernelWithHostArgs", "rtsLaunchKernelWithHostArgs"),
    ] {
        let outer = capture.trace.named(outer);
        let inner = capture.trace.named(inner);
        assert!(!outer.is_empty(), "{} and {}", outer.len(), inner.len());
        assert!(outer.len() == inner.len(), "{} and {}", outer.len(), inner.len());
        assert!(
            outer
                .iter()
                .zip(inner)
                .all(|(outer, inner)| outer.encloses(inner)),
            "{:?}",
            outer[0]
        );
    }
}

#[test]
fn level_2_shows_libmsptis_own_functions() {
    require!(Root);
    let capture = capture(light_trainer(""), "--duration 1500ms --level 2", 0);

    let flushes = capture.trace.named("msptiActivityFlushAll");
    assert!(!flushes.is_empty());
    assert!(
        flushes
            .iter()
            .all(|flush| flush.category == "api" && flush.thread().is_some())
    );
}

#[test]
fn without_the_task_queue_launches_are_on_the_calling_threads() {
    require!(Root);
    for level in [0, 1] {
        let job = light_trainer("").env("TASK_QUEUE_ENABLE", "0");
        let capture = capture(job, &format!("--iterations 2 --level {level}"), 0);

        capture.compare().assert_everything();
        let kernels = capture.trace.in_category("kernel");
        let threads: BTreeSet<_> = kernels
            .iter()
            .map(|kernel| capture.trace.cause_of(kernel).unwrap().thread())
            .collect();
        assert_eq!(
            threads.len(),
            2,
            "the main thread and the one that runs the backward pass"
        );
    }
}

#[test]
fn every_kind_of_collective_has_its_arguments_even_those_passed_on_the_stack() {
    require!(Root);
    let capture = capture(light_trainer("--all-collectives"), "--iterations 2", 0);

    let collectives = capture.compare().assert_collectives();
    let names: BTreeSet<&str> = collectives
        .iter()
        .map(|(_, collective)| &*collective.api)
        .collect();
    assert_eq!(
        names,
        [
            "HcclAllGather",
            "HcclAllReduce",
            "HcclAlltoAll",
            "HcclBroadcast",
            "HcclReduceScatter"
        ]
        .into()
    );
    // These are the seventh and eighth arguments of HcclAlltoAll, and earlier ones of HcclAllGather.
    let calls = capture.trace.in_category("api");
    let handles = |name| {
        let call = calls.iter().find(|call| call.name == name).unwrap();
        ["communicator_handle", "stream_handle"].map(|key| &call.args[key])
    };
    assert_eq!(handles("HcclAlltoAll"), handles("HcclAllGather"));
    assert_ne!(handles("HcclAlltoAll"), handles("HcclAllReduce"));
}

#[test]
fn a_kernel_that_carries_out_a_collective_is_marked_so() {
    require!(Root);
    let capture = capture(light_trainer("--collective-kernels"), "--iterations 2", 0);

    capture.compare().assert_everything();
    let marked_kernels = capture
        .trace
        .slices
        .iter()
        .filter(|slice| slice.flag("in_collective"))
        .count();
    assert_eq!(marked_kernels, 2 * 4);
}

#[test]
fn markers_match_the_truth_with_and_without_the_agent() {
    require!(Root);
    for (options, device_ranges) in [("", 2), ("--no-agent", 0)] {
        let capture = capture(
            light_trainer("--markers"),
            &format!("--iterations 2 {options}"),
            0,
        );
        let steps: Vec<Option<u64>> = capture
            .compare()
            .steps()
            .iter()
            .map(|step| Some(step.truth.step))
            .collect();
        let real: Vec<_> = capture
            .truth
            .markers
            .iter()
            .filter(|marker| steps.contains(&marker.step))
            .collect();
        let (on_host, on_device): (Vec<&Slice>, _) = capture
            .trace
            .in_category("marker")
            .into_iter()
            .partition(|slice| slice.thread().is_some());

        assert_eq!(on_host.len(), 4, "{options}");
        assert_eq!(real.len(), 4, "{options}");
        assert_eq!(on_device.len(), device_ranges, "{options}");
        let tolerance = 100 * MICROSECOND * Time::from(settings::time_scale());
        for (slice, marker) in on_host.into_iter().zip(real) {
            assert_eq!(slice.name, marker.name);
            assert_eq!(slice.thread(), Some(marker.tid));
            assert!(marker.start - tolerance <= slice.start, "{slice:?} {marker:?}");
            assert!(slice.end <= marker.end + tolerance, "{slice:?} {marker:?}");
            assert_eq!(slice.duration() > 0, marker.name == "forward pass", "{slice:?}");
        }
    }
}

#[test]
fn exceptions_pass_through_probed_functions() {
    require!(Root);
    let capture = capture(light_trainer("--throw"), "--iterations 3 --level 2", 0);

    capture.compare().assert_kernels();
    assert_eq!(capture.count_per_step("backward"), [2, 2, 2]);
    assert_eq!(capture.trace.in_category("collective").len(), 3 * 4);
    let thrown_through = capture
        .trace
        .named("aclnnInverse")
        .into_iter()
        .filter(|slice| slice.category == "api");
    let ends: Vec<bool> = thrown_through
        .map(|call| call.text("inferred").is_some_and(|parts| parts.contains("end")))
        .collect();
    assert_eq!(ends, [true; 3], "a call that never returned has an inferred end");
}

#[test]
fn perf_events_give_the_same_trace_where_uprobe_multi_is_missing() {
    require!(Root);
    let job = light_trainer("").start();
    let tracer = Tracer::attach(&job, "--iterations 2 --level 1 -v").env("NPU_TRACE_NO_UPROBE_MULTI", "1");
    let capture = Capture::of(
        tracer
            .run()
            .expect_status(0)
            .expect_message("one perf event per probe"),
        job,
    );

    capture.compare().assert_everything();
    capture.assert_operators_lead_to_kernels();
}

#[test]
fn twice_verbose_shows_what_the_bpf_programs_log() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = Tracer::attach(&job, "-vv --json").run().expect_status(0);
    let capture = Capture::of(
        outcome.expect_message(&format!("thread {} hit site", job.pid())),
        job,
    );

    assert_eq!(capture.outcome.json()["complete"], true);
    capture.compare().assert_everything();
}

#[test]
fn a_probe_that_costs_more_than_the_budget_is_dropped_and_the_trace_says_so() {
    require!(Root);
    let job = Job::trainer("--step-ms 50 --kernels 400");
    let capture = capture(job, "--level 1 --iterations 60 --overhead-budget 0.5%", 3);

    capture.assert_notice("probe_dropped");
    capture.assert_health_slice("so it was dropped");
    capture.compare().assert_kernels();
    let steps = capture.trace.whole_steps();
    let operators = |step: &Slice| {
        capture
            .trace
            .slices
            .iter()
            .filter(|slice| {
                slice.number("queue_delay_ns").is_some()
                    && slice.name.starts_with("aclnn")
                    && step.encloses(slice)
            })
            .count()
    };
    assert!(operators(steps[0]) > 0);
    assert!(operators(steps[59]) == 0);
}
