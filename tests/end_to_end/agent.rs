//! The agent: when it is loaded, how it is shared, and what is left when MSPTI cannot be used.

use std::fs;
use std::process::Command;

use harness::{Comparison, JobBuilder, Process, StandIn, Tracer, require, scratch_directory};

use crate::support::{Capture, capture, light_trainer};

const AGENT: &str = "npu-trace-agent";

#[test]
fn a_job_can_be_traced_again_and_again_with_one_agent() {
    require!(Root);
    let job = light_trainer("").start();
    let traces = ["--level 0", "--level 2", "--no-agent", "--level 1"].map(|options| {
        let trace = Tracer::attach(&job, options).run().expect_status(0).trace();
        (options, trace)
    });
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pid())).unwrap();
    let truth = job.finish();

    let agent_mappings = maps
        .lines()
        .filter(|line| line.contains(AGENT) && line.contains("r-xp"))
        .count();
    assert_eq!(agent_mappings, 1);
    for (options, trace) in &traces {
        let comparison = Comparison::new(trace, &truth);
        if *options == "--no-agent" {
            comparison.assert_host_side()
        } else {
            comparison.assert_everything()
        }
    }
}

#[test]
fn a_short_capture_inside_a_long_one_leaves_both_whole() {
    require!(Root);
    let job = light_trainer("").start();
    let long = Tracer::attach(&job, "--iterations 100000").start();
    long.wait_for("recording");
    let short = Tracer::attach(&job, "--iterations 2 --level 1")
        .run()
        .expect_status(0)
        .trace();
    job.wait_for_steps(4);
    long.signal(libc::SIGINT);
    let long = Capture::of(long.wait().expect_status(3), job);

    Comparison::new(&short, &long.truth).assert_everything();
    long.compare().assert_everything();
    assert!(long.trace.whole_steps().last().unwrap().start > short.whole_steps()[1].end);
}

#[test]
fn two_tracers_that_start_together_both_get_everything() {
    require!(Root);
    let job = light_trainer("").start();
    let tracers = [(); 2].map(|()| Tracer::attach(&job, "--iterations 5").start());
    let traces = tracers.map(|tracer| tracer.wait().expect_status(0).trace());
    let truth = job.finish();

    for trace in &traces {
        Comparison::new(trace, &truth).assert_everything();
    }
}

#[test]
fn no_agent_loads_nothing_and_gives_the_host_side() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = Tracer::attach(&job, "--iterations 2 --no-agent")
        .run()
        .expect_status(0);
    assert!(!job.has_agent());
    assert!(!job.has_mapped("libmspti"));
    let capture = Capture::of(outcome, job);

    assert!(capture.truth.profiling.is_empty());
    assert!(capture.outcome.stdout.contains("host side only"));
    assert_host_side_only(&capture);
}

#[track_caller]
fn assert_host_side_only(capture: &Capture) {
    let comparison = capture.compare();
    comparison.assert_host_side();
    assert_eq!(comparison.steps().len(), 2);
    assert!(
        capture
            .trace
            .slices
            .iter()
            .all(|slice| !["kernel", "collective"].contains(&&*slice.category))
    );
    let mut launches = capture.trace.in_category("api");
    launches.retain(|call| call.name.contains("Launch"));
    let first_step = comparison.steps()[0].truth.step;
    // The second step's last launches may still be queued when it ends.
    let mut kernels = comparison.true_kernels();
    kernels.retain(|kernel| kernel.step == Some(first_step));
    for kernel in kernels {
        let launch = capture
            .truth
            .launches
            .iter()
            .find(|launch| launch.launch == kernel.launch)
            .unwrap();
        let tolerance = harness::MICROSECOND * 10;
        let shows = |call: &&harness::Slice| {
            call.start - tolerance <= launch.start && launch.end <= call.end + tolerance
        };
        assert!(launches.iter().any(shows), "no probe saw {launch:?}");
    }
}

#[track_caller]
fn assert_falls_back(capture: &Capture, reason: &str) {
    assert!(
        capture.outcome.stderr.contains(reason),
        "npu-trace did not say {reason:?}"
    );
    capture.assert_notice("no_device_data");
    capture.assert_health_slice(reason);
    assert_host_side_only(capture);
}

#[track_caller]
fn assert_falls_back_without_profiling(job: JobBuilder, reason: &str) {
    let capture = capture(job, "--iterations 2", 3);
    assert_falls_back(&capture, reason);
    assert!(capture.truth.profiling.is_empty());
    assert!(capture.truth.mspti_loads.is_empty());
}

#[test]
fn without_libmspti_the_host_side_is_traced() {
    require!(Root);
    let stand_in = StandIn::private();
    fs::remove_file(stand_in.libmspti()).unwrap();
    assert_falls_back_without_profiling(light_trainer("").on(&stand_in), "there is no libmspti.so");
}

#[test]
fn a_libmspti_that_would_kill_the_job_is_not_loaded() {
    require!(Root);
    let stand_in = StandIn::private();
    let incomplete = stand_in.root().join("spare/incomplete/libprofapi.so");
    fs::copy(incomplete, stand_in.cann().join("lib64/libprofapi.so")).unwrap();
    assert_falls_back_without_profiling(light_trainer("").on(&stand_in), "too old or incomplete");
}

#[test]
fn a_home_path_that_names_another_installation_keeps_libmspti_out() {
    require!(Root);
    let other = StandIn::private();
    assert_falls_back_without_profiling(
        light_trainer("").env("ASCEND_HOME_PATH", other.cann()),
        "ASCEND_HOME_PATH",
    );
}

#[test]
fn a_home_path_that_names_the_jobs_own_installation_is_fine() {
    require!(Root);
    let stand_in = StandIn::shared();
    let job = light_trainer("")
        .on(&stand_in)
        .env("ASCEND_HOME_PATH", stand_in.cann());
    capture(job, "", 0).compare().assert_everything();
}

#[test]
fn the_jobs_own_mspti_client_is_left_running() {
    require!(Root);
    let job = light_trainer("--own-mspti").start();
    let outcome = Tracer::attach(&job, "--iterations 2").run().expect_status(3);
    job.wait_for_steps(2);
    let switches: Vec<bool> = job.truth().profiling.iter().map(|switch| switch.on).collect();
    assert!(!switches.is_empty(), "{switches:?}");
    assert!(switches.iter().all(|on| *on), "{switches:?}");

    let capture = Capture {
        trace: outcome.trace(),
        outcome,
        truth: job.stop(),
    };
    assert_falls_back(&capture, "another client is subscribed");
}

#[test]
fn the_agent_binds_to_no_symbol_version_and_so_loads_under_any_glibc() {
    require!(Root, Program("readelf"));
    let job = light_trainer("").start();
    Tracer::attach(&job, "").run().expect_status(0);
    let mut mappings = fs::read_dir(format!("/proc/{}/map_files", job.pid()))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let agent = mappings
        .find(|mapping| fs::read_link(mapping).is_ok_and(|file| file.to_string_lossy().contains(AGENT)));
    let directory = scratch_directory();
    let copy = directory.path().join("agent.so");
    fs::copy(agent.expect("the agent stays in the job"), &copy).unwrap();
    job.finish();

    let symbols = Process::output_of(Command::new("readelf").args(["--wide", "--dyn-syms"]).arg(copy));
    let imports: Vec<&str> = symbols
        .lines()
        .filter_map(|line| Some(line.split_once(" UND ")?.1.trim()))
        .collect();
    assert!(imports.contains(&"dlopen"), "{imports:?}");
    assert!(imports.iter().all(|name| !name.contains('@')), "{imports:?}");
}
