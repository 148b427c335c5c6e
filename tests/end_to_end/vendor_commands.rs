//! The command lines of the vendor's tools, as their guides type them, with only the program's name replaced.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use harness::{Host, Outcome, StandIn, Tracer, require, scratch_directory, settings};
use serde_json::Value;

use crate::support::light_trainer;

const DYNO: &str = "--certs-dir /home/client_certs";

/// The paths below a directory whose names have this text.
fn found_below(directory: &Path, text: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            found.extend(found_below(&path, text));
        }
        if path.file_name().unwrap().to_string_lossy().contains(text) {
            found.push(path);
        }
    }
    found
}

fn count_in(outcome: &Outcome, text: &str) -> usize {
    found_below(outcome.directory(), text).len()
}

/// These commands name no process, so they run on a host of their own.
fn on_host(host: &Host, arguments: &str) -> Outcome {
    Tracer::new(arguments).under(&host.command_prefix()).run()
}

#[test]
fn dynos_traces_work_without_a_daemon_or_a_pid() {
    require!(Root);
    let host = Host::boot("node");
    let job = light_trainer("--ranks 2").inside(&host).start();
    let trace =
        |options: &str| on_host(&host, &format!("{DYNO} {options} --log-file profile_data")).expect_status(0);

    on_host(&host, "--enable-ipc-monitor --certs-dir /home/server_certs")
        .expect_status(0)
        .expect_message("no daemon");
    let kept = trace(
        "nputrace --start-step 10 --iterations 2 --activities CPU,NPU --analyse --data-simplification false",
    );
    assert_eq!(
        (count_in(&kept, ".pftrace"), count_in(&kept, "kernel_details.csv")),
        (1, 2)
    );
    let simplified = trace(
        "nputrace --start-step 10 --iterations 2 --activities NPU --analyse --data-simplification true",
    );
    assert_eq!(
        (
            count_in(&simplified, ".pftrace"),
            count_in(&simplified, "kernel_details.csv")
        ),
        (0, 2)
    );
    let timed = trace(
        "--hostname localhost --port 1778 nputrace --job-id 0 --pids 0 --iterations -1 --duration-ms 300 \
         --msprof-tx --mstx-domain-exclude domain1, domain2 --json",
    );
    assert_eq!(timed.json()["ranks"].as_array().unwrap().len(), 2);
    assert!(
        on_host(&host, &format!("{DYNO} status"))
            .expect_status(0)
            .stdout
            .contains("2 ranks")
    );
    assert!(
        on_host(&host, &format!("{DYNO} version"))
            .stdout
            .starts_with("npu-trace 0.")
    );
    job.finish();
}

#[test]
fn dynos_monitor_returns_at_once_and_is_changed_and_stopped_by_later_commands() {
    require!(Root);
    let host = Host::boot("node");
    let job = light_trainer("").inside(&host).start();
    let monitor = |options: &str| on_host(&host, &format!("{DYNO} npu-monitor {options}")).expect_status(0);
    let running = || on_host(&host, "monitor --status --json").json()["monitors"].take();

    let started = monitor("--npu-monitor-start");
    assert_eq!(running()[0]["report_interval_s"], 60.0);
    monitor("--report-interval-s 30 --mspti-activity-kind Marker,Kernel");
    assert_eq!(running()[0]["report_interval_s"], 30.0);
    monitor("--npu-monitor-start --report-interval-s 1 --mspti-activity-kind Marker,Kernel");
    assert_eq!(running().as_array().unwrap().len(), 1);
    let log = found_below(started.directory(), ".log").remove(0);
    harness::wait_until("an interval is in the log", || {
        fs::read_to_string(&log).unwrap().contains("rank 0").then_some(())
    });
    monitor("--npu-monitor-stop");
    assert_eq!(running(), Value::Array(Vec::new()));

    on_host(
        &host,
        &format!("{DYNO} npu-monitor --npu-monitor-start --log-file /proc/none"),
    )
    .expect_status(1)
    .expect_message("/proc/none");
    job.finish();
}

#[test]
fn msprofs_and_mindspeeds_options_start_a_job_and_write_their_folders() {
    require!(Root);
    let trainer = StandIn::shared().trainer();
    let run = |options: &str| {
        Tracer::new(&format!(
            "{options} {} --steps 8 --step-ms 50 --kernels 40",
            trainer.display()
        ))
    };

    let switches =
        "--ascendcl=on --runtime-api=on --task-time=on --aicpu=on --ai-core=on --overhead-budget 100%";
    let profiled = run(&format!("--output=output {switches}"))
        .run()
        .expect_status(0)
        .expect_message(" --export-type=Msprof --level=2 -- ");
    for name in [
        "op_summary_",
        "api_statistic_",
        "task_time_",
        "step_trace_",
        "communication_statistic_",
    ] {
        assert_eq!(count_in(&profiled, name), 1, "{name}");
    }
    assert_eq!(count_in(&profiled, "msprof_"), 2);
    let exported =
        Tracer::new("--export=on").arg(format!("--output={}/output", profiled.directory().display()));
    exported.run().expect_status(0);

    let window = "--profile --profile-step-start 5 --profile-step-end 6 --profile-ranks -1 --profile-level level1 \
                  --profile-with-cpu --profile-save-path ./profile_dir";
    let windowed = run(&format!("run {window}")).run().expect_status(0);
    let table = fs::read_to_string(&found_below(windowed.directory(), "step_trace_time.csv")[0]).unwrap();
    assert_eq!(table.lines().count(), 2, "{table}");
    assert!(
        table
            .lines()
            .last()
            .unwrap()
            .split(',')
            .take(2)
            .any(|cell| cell == "5"),
        "{table}"
    );

    let to_the_end = run("run --profile-step-start 5 --profile-step-end -1 --task-time=l0 -o t.pftrace")
        .run()
        .expect_status(0);
    assert_eq!(to_the_end.trace().step_numbers(), [5, 6, 7]);
}

#[test]
fn msprof_analyzes_commands_work_under_its_own_name_too() {
    require!(RealData);
    let real = |name: &str| settings::real_data().unwrap().join(name).display().to_string();
    let (text, database) = (real("alexnet-text-level1"), real("alexnet-db-level1"));
    let links = scratch_directory();
    let link = links.path().join("msprof-analyze");
    symlink(settings::tracer(), &link).unwrap();

    for (arguments, result) in [
        (
            format!("cluster -m all -d {text} -o out"),
            "cluster_step_trace_time.csv",
        ),
        (format!("-d {database} -o out"), "cluster_analysis.db"),
        (format!("advisor all -d {text} -o out"), ".html"),
        (format!("advisor schedule -d {text} -l en"), ".csv"),
        (
            format!("compare -d {text} -bp {database} --enable_kernel_compare --use_input_shape -o out"),
            ".html",
        ),
    ] {
        for tracer in [
            Tracer::new(&arguments),
            Tracer::new(&arguments).with_binary(link.clone()),
        ] {
            assert_eq!(count_in(&tracer.run().expect_status(0), result), 1, "{arguments}");
        }
    }
    for (arguments, expected) in [
        ("-v", "npu-trace 0."),
        ("-H", "Usage"),
        ("cluster -h", "--to"),
        ("auto-completion", "complete -F"),
    ] {
        assert!(
            Tracer::new(arguments)
                .run()
                .expect_status(0)
                .stdout
                .contains(expected),
            "{arguments}"
        );
    }
}
