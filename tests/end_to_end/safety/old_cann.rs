//! The generations of CANN before the newest, and graphs. tests/stand-in/README.md says how they differ.

use std::fs;

use harness::{Comparison, Job, Outcome, StandIn, Tracer, Truth, require};

use super::kernels::assert_steps_and_kernels;
use super::support::{expect_notice, small_trainer, variant};

const CONSENT: &str = "--allow-old-mspti";

fn generation(letter: char) -> StandIn {
    variant(&format!("generation-{letter}"))
}

fn opened_devices(truth: &Truth) -> Vec<u32> {
    truth
        .device_openings
        .iter()
        .map(|opening| opening.device)
        .collect()
}

/// Attaches with [`CONSENT`]. Generation A has no collectives on the device, so its trace is incomplete.
#[track_caller]
fn attach_with_consent(job: &Job, letter: char) -> Outcome {
    let outcome = Tracer::attach(job, &format!("{CONSENT} --iterations 3")).run();
    if letter == 'A' {
        expect_notice(outcome, "no_collectives")
    } else {
        outcome.expect_status(0)
    }
}

/// Asserts that libmspti is loaded only with [`CONSENT`]. The job uses its second visible device, so that neither
/// its own number for it nor the driver's is 0.
fn assert_traced_only_with_consent(letter: char) {
    let job = small_trainer("--kernels 60").on(&generation(letter));
    let job = job
        .env("ASCEND_RT_VISIBLE_DEVICES", "3,5,6")
        .env("LOCAL_RANK", "1")
        .start();
    let refused = expect_notice(Tracer::attach(&job, "").run(), "no_device_data")
        .expect_message(CONSENT)
        .trace();
    assert!(!job.has_mapped("libmspti"));

    let traces = [(); 2].map(|()| attach_with_consent(&job, letter).trace());
    let truth = job.finish();
    Comparison::new(&refused, &truth).assert_host_side();
    assert_eq!(opened_devices(&truth), [5]);
    for trace in &traces {
        let arrows = assert_steps_and_kernels(trace, &truth);
        if letter <= 'B' {
            assert!(
                arrows.iter().all(|arrow| arrow.is_inferred()),
                "these kernels have no usable ids"
            );
        }
        if letter == 'A' {
            assert!(trace.in_category("collective").is_empty());
        } else {
            Comparison::new(trace, &truth).assert_collectives();
        }
    }
}

#[test]
fn cann_8_1_is_traced_only_with_consent_and_has_no_collectives_on_the_device() {
    require!(Root);
    assert_traced_only_with_consent('A');
}

#[test]
fn cann_8_2_is_traced_only_with_consent() {
    require!(Root);
    assert_traced_only_with_consent('B');
}

#[test]
fn cann_8_3_is_traced_only_with_consent() {
    require!(Root);
    assert_traced_only_with_consent('C');
}

#[test]
fn cann_8_5_is_traced_only_with_consent() {
    require!(Root);
    assert_traced_only_with_consent('D');
}

#[test]
fn cann_9_0_needs_no_consent() {
    require!(Root);
    let job = small_trainer("").on(&generation('E')).start();
    let trace = Tracer::attach(&job, "--iterations 2")
        .run()
        .expect_status(0)
        .trace();
    Comparison::new(&trace, &job.finish()).assert_everything();
}

#[test]
fn a_lost_kernel_does_not_shift_the_pairing_by_order() {
    require!(Root);
    let job = small_trainer("--kernels 60")
        .on(&generation('B'))
        .env("STAND_IN_LOSE_KERNEL_EVERY", "37")
        .start();
    let outcome = Tracer::attach(&job, &format!("{CONSENT} --iterations 3")).run();
    let trace = expect_notice(outcome, "device_records_missing").trace();
    assert_steps_and_kernels(&trace, &job.finish());
}

#[test]
fn at_a_terminal_the_tracer_asks_and_only_a_yes_loads_libmspti() {
    require!(Root, Program("script"));
    let job = small_trainer("").on(&generation('C')).start();
    let answer = |line: &str| {
        let script = r#"line=$1; shift; echo "$line" | script --quiet --return --command "$*" /dev/null"#;
        Tracer::attach(&job, "")
            .under(&["sh", "-c", script, "sh", line])
            .run()
    };
    for line in ["n", ""] {
        let outcome = expect_notice(answer(line), "no_device_data");
        assert!(outcome.stdout.contains("[y/N]"), "{}", outcome.stdout);
        assert!(!job.has_mapped("libmspti"));
    }
    let trace = answer("y").expect_status(0).trace();
    assert_steps_and_kernels(&trace, &job.finish());
}

#[test]
fn a_libmspti_of_another_generation_is_never_loaded() {
    require!(Root, StandInMspti);
    let newest = StandIn::shared();
    let [a, d] = ['A', 'D'].map(generation);
    for (install, other_generation) in [
        (&newest, &d),
        (&newest, &a),
        (&d, &newest),
        (&a, &newest),
        (&a, &d),
        (&d, &a),
    ] {
        let install = install.copy();
        fs::copy(other_generation.libmspti(), install.libmspti()).unwrap();
        let job = small_trainer("").on(&install).start();
        let outcome = Tracer::attach(&job, CONSENT).run();
        assert!(
            !job.has_mapped("libmspti"),
            "{} was loaded",
            other_generation.libmspti().display()
        );
        expect_notice(outcome, "no_device_data");
        job.finish();
    }
}

fn assert_replays_lead_to_their_kernels(stand_in: &StandIn) {
    let job = small_trainer("--kernels 60 --graph --accumulate 2")
        .on(stand_in)
        .start();
    let attach = |()| {
        Tracer::attach(&job, &format!("{CONSENT} --iterations 3"))
            .run()
            .expect_status(0)
            .trace()
    };
    let traces = [(); 2].map(attach);
    let truth = job.finish();
    for trace in &traces {
        let mut arrows = assert_steps_and_kernels(trace, &truth);
        arrows.retain(|arrow| arrow.launch.name == "ModelExecute");
        assert!(!arrows.is_empty());
        for arrow in arrows {
            assert!(arrow.is_inferred(), "{:?}", arrow.origin);
            assert!(arrow.origin.name.contains("Execute"), "{:?}", arrow.origin);
        }
    }
}

#[test]
fn a_graphs_kernels_are_in_the_step_of_their_replay() {
    require!(Root);
    assert_replays_lead_to_their_kernels(&StandIn::shared());
}

#[test]
fn a_graphs_kernels_are_in_the_step_of_their_replay_on_cann_8_5() {
    require!(Root);
    assert_replays_lead_to_their_kernels(&generation('D'));
}
