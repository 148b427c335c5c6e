//! `attach --start-step 10 --iterations 2`, on a job that was started with nothing set.

use std::collections::HashSet;

use harness::{Job, Tracer, now, require};

use crate::support::{Capture, capture, light_trainer};

#[test]
fn the_two_steps_asked_for_match_the_truth_one_for_one() {
    require!(Root);
    let capture = capture(Job::trainer(""), "--start-step 10 --iterations 2", 0);
    let comparison = capture.compare();

    assert_eq!(capture.trace.step_numbers(), [10, 11]);
    assert_eq!(capture.trace.in_category("step").len(), 2);
    comparison.assert_host_side();
    let kernels = comparison.assert_kernels();
    let collectives = comparison.assert_collectives();
    assert_eq!(kernels.len(), 2 * 187);
    assert_eq!(collectives.len(), 2 * 4);

    let traced: HashSet<usize> = kernels
        .iter()
        .map(|(slice, _)| capture.trace.cause_of(slice).unwrap().id)
        .collect();
    let real: HashSet<u64> = kernels.iter().map(|(_, kernel)| kernel.launch).collect();
    let launches = capture
        .trace
        .slices
        .iter()
        .filter(|slice| slice.category == "api" && slice.name.contains("Launch"));
    assert_eq!(traced.len(), real.len());
    assert_eq!(launches.count(), real.len());
    assert!(capture.trace.in_category("health").is_empty());
}

#[test]
fn steps_are_counted_from_the_attach() {
    require!(Root);
    let job = Job::trainer("--kernels 20").start();
    job.wait_for_steps(4);
    let before_attach = now();
    let tracer = Tracer::attach(&job, "--start-step 10").start();
    tracer.wait_for("waiting");
    let after_attach = now();
    let capture = Capture::of(tracer.wait().expect_status(0), job);

    let recorded = capture.compare().steps()[0].truth.step;
    let earlier = || capture.truth.steps.iter().filter(|step| step.step < recorded);
    // An optimizer that is under way at the attach is not seen. A step's first collective comes before its optimizer.
    let is_seen = |step| {
        capture
            .truth
            .collectives
            .iter()
            .all(|collective| collective.step != Some(step) || collective.call_start > after_attach)
    };
    let min_steps = earlier().filter(|step| is_seen(step.step)).count();
    let max_steps = earlier().filter(|step| step.end > before_attach).count();
    assert!(
        (min_steps..=max_steps).contains(&10),
        "{min_steps} to {max_steps} steps ended between the attach and step 10"
    );
}

#[test]
fn by_default_the_next_whole_step_is_recorded_with_its_phases() {
    require!(Root);
    let capture = capture(light_trainer(""), "", 0);

    assert_eq!(capture.trace.step_numbers(), [1]);
    capture.compare().assert_everything();
    let phases = [
        "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
        "Optimizer.zero_grad#AdamW.zero_grad",
        "backward",
        "Optimizer.step#AdamW.step",
    ]
    .map(|name| match capture.trace.named(name)[..] {
        [phase] => phase,
        ref slices => panic!("{name} is there {} times", slices.len()),
    });
    assert!(
        phases.windows(2).all(|pair| pair[0].end <= pair[1].start),
        "{phases:#?}"
    );
    assert_eq!(phases[3].end, capture.trace.whole_steps()[0].end);
}

#[test]
fn the_terminal_shows_the_progress_and_then_the_answers() {
    require!(Root);
    let Capture { outcome, .. } = capture(Job::trainer(""), "--start-step 10 --iterations 2", 0);

    let mut progress = outcome.stderr.as_str();
    for text in [
        "Attached to pid",
        "CANN 9.1.0",
        "waiting",
        "recording step 10",
        "writing",
    ] {
        let (_, rest) = progress
            .split_once(text)
            .unwrap_or_else(|| panic!("{text:?} is missing or out of order"));
        progress = rest;
    }
    assert!(!outcome.stderr.contains("warning"));
    let file = outcome.file();
    let name = file.file_name().unwrap().to_str().unwrap();
    assert!(name.starts_with("npu-trace-"), "{name}");
    for text in [
        "374 kernels, 8 collectives",
        "\n10 ",
        "\n11 ",
        "top kernels",
        name,
        "ui.perfetto.dev",
    ] {
        assert!(outcome.stdout.contains(text), "the summary lacks {text:?}");
    }
}

#[test]
fn the_trace_says_how_it_was_made() {
    require!(Root);
    let Capture { trace, .. } = capture(light_trainer(""), "--iterations 2 --level 1", 0);

    let options = &trace.metadata["npu-trace.capture"]["options"];
    assert_eq!(options["iterations"].as_str(), Some("2"));
    assert_eq!(options["level"].as_str(), Some("1"));
    let (_, rank) = trace
        .metadata
        .iter()
        .find(|(key, _)| key.starts_with("npu-trace.rank."))
        .unwrap();
    assert_eq!(rank["versions"]["CANN"], "9.1.0");
    assert_eq!(rank["versions"]["torch_npu"], "2.13.0");
    assert_eq!(
        trace.metadata["npu-trace.end"]["lost"],
        serde_json::json!({"agent": 0, "probes": 0})
    );
}

#[test]
fn one_rank_of_two_is_traced_alone_and_titled_with_its_real_device() {
    require!(Root);
    let job = light_trainer("--ranks 2")
        .env("ASCEND_RT_VISIBLE_DEVICES", "4,6")
        .start();
    job.wait_for_steps(2);
    let pid = job.pid_of_rank(1);
    let outcome = Tracer::attach_to(pid, "--iterations 2").run().expect_status(0);
    let Capture { trace, truth, .. } = Capture::of(outcome, job);

    harness::Comparison::of_rank(&trace, &truth, 1).assert_everything();
    let [title] = &trace.titles[..] else {
        panic!("{:?}", trace.titles)
    };
    assert!(title.starts_with("rank 1 · npu:6 · "), "{title}");
    assert!(title.ends_with(&format!(" · pid {pid}")), "{title}");
    assert!(truth.profiling.iter().all(|switch| switch.pid == pid));
}
