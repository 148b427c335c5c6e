//! Stacks, garbage collections, and the counters of the host and the device.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Host, Job, MILLISECOND, Outcome, Process, Slice, Stream, Time, Trace, Tracer, require};
use serde_json::Value;

use crate::support::{capture, light_trainer};

fn report(outcome: &Outcome) -> Value {
    Tracer::new("report --json").arg(outcome.file()).run().json()
}

fn finding<'a>(report: &'a Value, kind: &str) -> &'a Value {
    let findings = report["findings"].as_array().unwrap();
    findings
        .iter()
        .find(|finding| finding["kind"] == kind)
        .unwrap_or_else(|| panic!("no {kind} among {findings:?}"))
}

/// The share of the whole steps that the slices whose names contain `text` take.
fn share(trace: &Trace, category: &str, text: &str) -> f64 {
    let own: Time = trace
        .in_category(category)
        .iter()
        .filter(|slice| slice.name.contains(text))
        .map(|slice| slice.duration())
        .sum();
    own as f64
        / trace
            .whole_steps()
            .iter()
            .map(|step| step.duration())
            .sum::<Time>() as f64
}

/// The median of the first counter whose name contains `counter`.
#[track_caller]
fn median(trace: &Trace, counter: &str) -> f64 {
    let found = trace.counters.iter().find(|(name, _)| name.contains(counter));
    let (_, values) = found.unwrap_or_else(|| panic!("no {counter} among {:?}", trace.counters.keys()));
    let mut values: Vec<f64> = values.iter().map(|&(_, value)| value).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// How much is sampled depends on the machine's load, so the samples are compared with each other.
#[track_caller]
fn assert_whole_native_stacks(trace: &Trace) {
    let frames = trace.in_category("python");
    let mains: Vec<_> = frames
        .iter()
        .filter(|frame| frame.name == "main (trainer)")
        .collect();
    for name in [
        "wait_for_device (libruntime.so)",
        "torch::autograd::Engine::execute (libtorch_cpu.so)",
    ] {
        let own = frames.iter().filter(|frame| frame.name == name);
        let (under, apart): (Vec<&&Slice>, Vec<_>) = own.partition(|frame| {
            mains
                .iter()
                .any(|main| main.track == frame.track && main.start <= frame.start && frame.end <= main.end)
        });
        assert!(
            under.len() > 2 * apart.len(),
            "{name}: {} under main, {} not",
            under.len(),
            apart.len()
        );
    }
}

/// An attach in which the tracer finds the stand-in's libdcmi.so.
fn with_dcmi(job: &Job, arguments: &str) -> Tracer {
    Tracer::attach(job, arguments).env(
        "LD_LIBRARY_PATH",
        job.stand_in().root().join("Ascend/driver/lib64"),
    )
}

#[test]
fn with_flops_the_report_has_the_peak_of_the_chip_that_the_driver_names() {
    require!(Root, Torch);
    let job = Job::torch("--step-ms 20").start();
    let outcome = with_dcmi(&job, "--iterations 2 --with-flops")
        .run()
        .expect_status(0);
    let report = Tracer::new("report --json").arg(outcome.file()).run().json();

    assert_eq!(report["mfu"]["chip"]["name"], "910B2");
    assert_eq!(report["mfu"]["peak_flops_per_s"], 24.0 * 1800e6 * 8192.0);
    assert_eq!(report["mfu"]["source"], "operators");
    assert!(report["mfu"]["mfu"].as_f64().unwrap() > 0.0, "{report}");
}

#[test]
fn stacks_show_where_a_step_goes_and_the_report_names_the_line_that_idles_the_device() {
    require!(Root, Torch);
    let job = Job::torch("--dawdle-ms 120 --step-ms 40");
    let capture = capture(job, "--iterations 5 --with-native-stack --host-sys osrt", 0);

    capture.compare().assert_everything();
    let trace = &capture.trace;
    for (category, name) in [
        ("python", "dawdle (stand-in/torch_faults.py:"),
        ("system", "clock_nanosleep"),
    ] {
        assert!(
            share(trace, category, name) > 0.5,
            "{name} takes {}",
            share(trace, category, name)
        );
    }
    assert!((0.1..0.4).contains(&share(trace, "python", "Job.forward (")));
    assert!(share(trace, "python", "clock_nanosleep (libc.so") > 0.5);
    let report = report(&capture.outcome);
    let idle_line = report["idle_lines"][0]["name"].as_str().unwrap();
    assert!(idle_line.starts_with("dawdle ("), "{}", report["idle_lines"]);
    let evidence = finding(&report, "host_bound")["evidence"].as_str().unwrap();
    assert!(evidence.contains("the host is at dawdle ("));
    let step = &report["ranks"][0]["steps"][0];
    let phases = ["data_loading_us", "backward_us", "optimizer_us"];
    assert!(phases.iter().all(|key| step[key].as_f64() > Some(0.0)), "{step}");
}

#[test]
fn a_job_with_no_python_is_told_so_and_has_native_stacks() {
    require!(Root);
    let without = capture(light_trainer(""), "--with-stack --gc-detect-threshold 1", 3);
    assert_eq!(without.trace.notice_kinds(), ["no_stacks", "no_gc"]);
    without.compare().assert_everything();

    let native = capture(
        light_trainer(""),
        "--iterations 10 --with-native-stack --sample-rate 500",
        0,
    );
    assert_whole_native_stacks(&native.trace);
}

#[test]
fn native_stacks_get_past_the_return_probes_of_another_jobs_capture() {
    require!(Root);
    let other_job = light_trainer("").start();
    let catalogue = "[[probe]]\nlibrary = 'libacl_rt.so'\nsymbol = 'aclrtSynchronize*'\nend = 'return'";
    let other = Tracer::attach(&other_job, "--iterations 10000 --level 1 --symbols waits.toml");
    let other = other.with_file("waits.toml", catalogue).start();
    other.wait_for("recording step");

    let native = capture(light_trainer(""), "--iterations 10 --with-native-stack", 0);
    assert_whole_native_stacks(&native.trace);
    assert!(share(&native.trace, "python", "(hidden by a return probe)") > 0.0);
}

#[test]
fn a_time_in_which_nothing_could_be_sampled_stays_blank_and_is_reported() {
    require!(Root);
    let job = light_trainer("").start();
    let running = Tracer::attach(&job, "--iterations 40 --with-native-stack").start();
    running.wait_for("recording step");
    running.signal(libc::SIGSTOP);
    let stopped_at = job.truth().steps.len();
    harness::wait_until("the job goes on", || {
        (job.truth().steps.len() > stopped_at + 15).then_some(())
    });
    running.signal(libc::SIGCONT);

    let trace = running.wait().expect_message("no stacks were sampled in").trace();
    assert!(trace.notice_kinds().contains(&"samples_missed"));
    assert!(share(&trace, "python", "main (trainer)") < 0.8);
    job.finish();
}

#[test]
fn the_collections_of_every_python_are_seen_where_they_were_unless_they_are_short() {
    require!(Root, Pythons);
    for minor in 8..=13 {
        let job = Job::script(
            &format!("pythons/3.{minor}/bin/python"),
            "python_job.py",
            "collect",
        )
        .start();
        let trace = |threshold| {
            Tracer::attach(
                &job,
                &format!("--duration 600ms --gc-detect-threshold {threshold}"),
            )
            .run()
            .trace()
        };
        let seen = trace(1);
        job.process()
            .wait_for(Stream::Stdout, "a later collection", |lines| {
                lines
                    .last()?
                    .split(' ')
                    .nth(1)?
                    .parse::<Time>()
                    .ok()
                    .filter(|time| *time > seen.slices.last().unwrap().end)
            });
        let text = job.process().text(Stream::Stdout);
        let times = text
            .lines()
            .filter_map(|line| line.strip_prefix("gc ")?.split_once(' '));
        let real: Vec<(Time, Time)> = times
            .map(|(start, end)| (start.parse().unwrap(), end.parse().unwrap()))
            .collect();

        assert!(seen.named("GC").len() >= 2, "3.{minor}");
        for slice in seen.named("GC") {
            assert!(
                real.iter()
                    .any(|(start, end)| start - MILLISECOND <= slice.start && slice.end <= end + MILLISECOND),
                "{slice:?}"
            );
            assert!(
                slice
                    .number("generation")
                    .is_none_or(|generation| generation == 2)
            );
        }
        assert!(minor > 8 || trace(5000).named("GC").is_empty());
    }
}

#[test]
fn a_rank_that_collects_garbage_is_named_with_that_cause() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::torchrun(2, "--all-reduce --step-ms 100 --faulty-rank 1 --collect")
        .inside(&host)
        .start();
    let summary = Tracer::attach(&job, "--iterations 4 --gc-detect-threshold 1 --json")
        .run()
        .expect_status(0)
        .json();

    assert_eq!(summary["findings"][0]["rank"], 1);
    assert_eq!(summary["findings"][0]["cause"], "garbage_collection");
}

#[test]
fn the_hosts_counters_show_a_neighbour_on_the_jobs_core() {
    require!(Root, Program("taskset"));
    let job = Job::trainer("--host-bound --kernels 2000")
        .env("TASK_QUEUE_ENABLE", "0")
        .under(&["taskset", "-c", "0"])
        .start();
    let neighbour =
        Process::spawn(Command::new("taskset").args(["-c", "0", "sh", "-c", "while :; do :; done"]));
    let outcome = Tracer::attach(
        &job,
        "--duration 1s --no-agent --host-sys cpu,mem,disk,network --overhead-budget 100%",
    )
    .run();
    let outcome = outcome
        .expect_status(0)
        .expect_message("note: no counters of the device: libdcmi.so is not in");
    let status = fs::read_to_string(format!("/proc/{}/statm", job.pid())).unwrap();
    drop(neighbour);
    job.finish();

    let trace = outcome.trace();
    assert!(median(&trace, "run-queue delay") > 25.0);
    assert!(median(&trace, "process CPU") < 75.0);
    let resident = status.split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 4096.0 / 1e6;
    assert!((median(&trace, "process memory") / resident - 1.0).abs() < 0.3);
    assert_eq!(median(&trace, "process disk read"), 0.0);
    assert!(median(&trace, "network sent") >= 0.0);
    assert!(median(&trace, "host memory available") > 100.0);
    let evidence = finding(&report(&outcome), "cpu_contention")["evidence"].to_string();
    assert!(
        evidence.contains("trainer") || evidence.contains("pt_autograd_0"),
        "{evidence}"
    );
}

#[test]
fn a_process_on_the_ranks_core_is_named_and_one_on_another_core_is_not() {
    require!(Root, Program("taskset"));
    let busy_loop_on =
        |core| Process::spawn(Command::new("taskset").args(["-c", core, "sh", "-c", "while :; do :; done"]));
    let job = Job::trainer("--host-bound --kernels 2000")
        .env("TASK_QUEUE_ENABLE", "0")
        .under(&["taskset", "-c", "0"])
        .start();
    let competitor = busy_loop_on("0");
    let bystander = busy_loop_on("1");
    let outcome = Tracer::attach(
        &job,
        "--duration 2s --no-agent --host-sys cpu --overhead-budget 100%",
    )
    .run()
    .expect_status(0);
    let competitor_pid = competitor.pid().to_string();
    let bystander_pid = bystander.pid().to_string();
    drop(competitor);
    drop(bystander);
    job.finish();

    let report = report(&outcome);
    let evidence = finding(&report, "cpu_contention")["evidence"].as_str().unwrap();
    let (_, named) = evidence
        .split_once("That core is used by ")
        .unwrap_or_else(|| panic!("{evidence}"));
    let words: Vec<&str> = named.split([' ', ',', ')']).collect();
    assert!(
        words.contains(&"sh") && words.contains(&competitor_pid.as_str()),
        "{evidence}"
    );
    assert!(!words.contains(&bystander_pid.as_str()), "{evidence}");
}

/// A control group of a test's own, with a fifth of a core.
struct CpuLimit {
    path: PathBuf,
}

impl CpuLimit {
    fn on(pid: u32) -> Self {
        let root = Path::new("/sys/fs/cgroup");
        let (root, file, text) = if root.join("cpu/cpu.cfs_quota_us").exists() {
            (root.join("cpu"), "cpu.cfs_quota_us", "20000")
        } else {
            (root.into(), "cpu.max", "20000 100000")
        };
        let group = Self {
            path: root.join(format!("npu-trace-test-{pid}")),
        };
        fs::create_dir(&group.path).unwrap();
        fs::write(group.path.join(file), text).unwrap();
        fs::write(group.path.join("cgroup.procs"), pid.to_string()).unwrap();
        group
    }
}

impl Drop for CpuLimit {
    fn drop(&mut self) {
        let members = fs::read_to_string(self.path.join("cgroup.procs")).unwrap_or_default();
        for pid in members.lines() {
            let _ = fs::write(self.path.with_file_name("cgroup.procs"), pid);
        }
        let _ = fs::remove_dir(&self.path);
    }
}

#[test]
fn a_throttled_rank_is_named_with_its_cgroup_as_the_evidence() {
    require!(Root, CpuController);
    let job = Job::trainer("--ranks 2 --step-ms 100 --kernels 600").start();
    // Its threads use about a tenth of a core, and the neighbour all the rest that the group may.
    let limit = CpuLimit::on(job.pid_of_rank(1));
    let neighbour = Process::spawn(Command::new("sh").args(["-c", "while :; do :; done"]));
    fs::write(limit.path.join("cgroup.procs"), neighbour.pid().to_string()).unwrap();
    let summary = Tracer::attach(
        &job,
        "--iterations 6 --host-sys cpu --json --overhead-budget 100%",
    )
    .run()
    .json();
    drop(neighbour);
    drop(limit);
    job.finish();

    let slow = finding(&summary, "slow_rank");
    assert_eq!(slow["rank"], 1);
    assert_eq!(
        finding(&summary, "cpu_throttling")["ranks"],
        serde_json::json!([1])
    );
    let evidence = slow["evidence"].as_str().unwrap();
    assert!(evidence.contains("Its cgroup is throttled"), "{slow}");
}

#[test]
fn the_devices_counters_are_those_of_the_ranks_own_device() {
    require!(Root);
    let job = light_trainer("").env("LOCAL_RANK", "3").start();
    let all = with_dcmi(&job, "--iterations 8 --sys-io --sys-interconnection")
        .run()
        .expect_status(0)
        .trace();
    let names = [
        "utilisation",
        "HBM used",
        "HBM bandwidth",
        "clock",
        "power",
        "temperature",
        "HCCS received",
        "PCIe posted, received",
        "RoCE retries",
    ];
    assert_eq!(
        names.map(|name| median(&all, name)),
        [53.0, 30003.0, 23.0, 1800.0, 303.5, 63.0, 13.5, 4.0, 0.0]
    );
    assert!((median(&all, "NPU network received") / 2000.0 - 1.0).abs() < 0.2);

    let state = |name, value: &str| with_dcmi(&job, "--npu-sys").env(name, value).run();
    let by_pid = state("STAND_IN_DCMI_PID", &job.pid().to_string()).trace();
    assert_eq!(median(&by_pid, "temperature"), 67.0);
    let of_950 = state("STAND_IN_DCMI_950", "1")
        .expect_status(3)
        .expect_message("has no dcmiv2_get_device_frequency");
    assert_eq!(median(&of_950.trace(), "utilisation"), 53.0);
    let blind = state("STAND_IN_DCMI_UTILISATION", "0").trace();
    assert!(blind.counters.keys().all(|name| !name.contains("utilisation")));
    assert!(!blind.counters.is_empty());
    Tracer::attach(&job, "--npu-sys")
        .run()
        .expect_status(3)
        .expect_message("warning: no counters of the device");
    job.finish();
}

#[test]
fn a_slow_devices_clock_and_heat_are_given_as_evidence() {
    require!(Root);
    let job = Job::trainer("--ranks 3 --slow-rank 1 --slow-cause device").start();
    let summary = with_dcmi(&job, "--iterations 2 --npu-sys --json")
        .env("STAND_IN_DCMI_HOT_DEVICE", "1")
        .run()
        .json();
    job.finish();

    let evidence = finding(&summary, "slow_rank")["evidence"].as_str().unwrap();
    assert!(
        evidence.contains("Its clock is 1000 MHz against their 1800, at 97 C"),
        "{evidence}"
    );
}
