//! The metrics that a monitor reports for a job.

use harness::{Cluster, Host, settings};

use super::*;
use crate::support::LIGHT;

#[test]
fn every_kind_is_counted_once_and_the_times_are_those_of_the_truth() {
    require!(Root);
    let job = light_trainer("--markers").start();
    let outcome = monitor(&job, &format!("{ALL_KINDS} --duration 2.5"))
        .run()
        .expect_status(0);
    let truth = job.finish();

    // The first interval also has the rest of the step that was under way.
    let intervals = &rank_metrics(&outcome.stdout, 0)[1..];
    let steps = sum(intervals, "/steps");
    let kinds = [
        "Kernel",
        "Communication",
        "Hccl",
        "Marker",
        "Memory",
        "MemSet",
        "MemCpy",
    ];
    let counts = kinds.map(|kind| sum(intervals, &format!("/kinds/{kind}/count")));
    assert_eq!(counts, [40, 4, 4, 2, 2, 1, 2].map(|count| count * steps));
    assert!(steps > 10);
    assert!(sum(intervals, "/kinds/API/count") >= 40 * steps);

    let before = rank_metrics(&outcome.stdout, 0)[0]["step"].as_i64().unwrap();
    assert_eq!(intervals.last().unwrap()["step"], before + steps);
    let of_step = |step| step == Some(3);
    let copied: i64 = truth
        .copies
        .iter()
        .filter(|copy| of_step(copy.step))
        .map(|copy| copy.bytes)
        .sum();
    let reduced: i64 = truth
        .collectives
        .iter()
        .filter(|collective| of_step(collective.step))
        .map(|collective| collective.bytes)
        .sum();
    let bytes = ["MemCpy", "Communication", "Hccl", "Memory"]
        .map(|kind| sum(intervals, &format!("/kinds/{kind}/bytes")));
    assert_eq!(
        bytes,
        [copied, reduced, reduced, 2 << 20].map(|bytes| bytes * steps)
    );
    let computed: i64 = truth
        .kernels
        .iter()
        .filter(|kernel| of_step(kernel.step))
        .map(|kernel| kernel.end - kernel.start)
        .sum();
    assert!((sum(intervals, "/kinds/Kernel/time_ns") as f64 / (computed * steps) as f64 - 1.0).abs() < 0.02);

    let mut step_times: Vec<i64> = truth
        .steps
        .windows(2)
        .map(|pair| pair[1].end - pair[0].end)
        .collect();
    step_times.sort_unstable();
    for interval in intervals {
        let number = |key: &str| interval[key].as_f64().unwrap();
        let true_range = step_times[0] as f64 - 1e5..step_times[step_times.len() - 1] as f64 + 1e5;
        assert!(
            true_range.contains(&(1e3 * number("step_median_us"))),
            "{interval}"
        );
        assert!(number("step_p99_us") >= number("step_median_us"));
        assert!((number("computing") + number("exposed_communication") + number("idle") - 1.0).abs() < 1e-9);
        let share = interval["kinds"]["Kernel"]["time_ns"].as_f64().unwrap() / 1e3 / number("steps_total_us");
        assert!((number("computing") / share - 1.0).abs() < 0.25, "{interval}");
    }
}

#[test]
fn steps_alone_load_nothing_and_claim_nothing_of_the_device() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = monitor(&job, "--mspti-activity-kind none --duration 1.5")
        .run()
        .expect_status(0);

    let last = rank_metrics(&outcome.stdout, 0).pop().unwrap();
    assert_eq!(last["idle"], Value::Null);
    assert_eq!(last["kinds"], json!({}));
    assert!(!job.has_agent());
    job.finish();
}

#[test]
fn a_pipe_gets_plain_lines_and_a_terminal_a_table_with_the_straggler_marked() {
    require!(Root, Program("script"));
    let job = Job::trainer("--ranks 3 --step-ms 100 --kernels 40 --slow-rank 1").start();
    let arguments = format!("monitor --pid {} --report-interval-s 1 --duration 3", job.pid());
    let piped = Tracer::new(&arguments)
        .run()
        .expect_status(0)
        .expect_message("Monitoring rank");
    let on_terminal = [
        "sh",
        "-c",
        r#"exec script -qec "stty cols 80 rows 24; $*" /dev/null"#,
        "sh",
    ];
    let shown = Tracer::new(&arguments)
        .env("TERM", "xterm")
        .env("NO_COLOR", "1")
        .under(&on_terminal)
        .run()
        .expect_status(0);
    job.finish();

    let straggler_lines = |text: &str| {
        text.lines()
            .filter(|line| line.contains("STRAGGLER"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    assert!(!piped.stdout.contains('\x1b'), "{}", piped.stdout);
    assert!(!straggler_lines(&piped.stdout).is_empty(), "{}", piped.stdout);
    assert!(
        straggler_lines(&piped.stdout)
            .iter()
            .all(|line| line.contains(" rank 1: ") && line.contains("slow to launch"))
    );
    assert!(shown.stdout.contains("A\x1b[J"), "{}", shown.stdout);
    assert!(!straggler_lines(&shown.stdout).is_empty(), "{}", shown.stdout);
    assert!(
        straggler_lines(&shown.stdout)
            .iter()
            .all(|line| line.starts_with("1 ") && line.trim_end().len() <= 80),
        "{}",
        shown.stdout
    );
}

#[test]
fn a_closed_pipe_or_the_jobs_end_ends_it() {
    require!(Root);
    let job = light_trainer("").start();
    let through_head = ["bash", "-c", r#"set -o pipefail; "$@" | head -1"#, "bash"];
    let head = monitor(&job, "").under(&through_head).run().expect_status(0);
    assert_eq!(head.stdout.lines().count(), 1);

    let running = monitor(&job, "").start();
    await_intervals(&running, 1);
    job.stop();
    assert_eq!(events(&running.wait().expect_status(0).stdout, "left").len(), 1);
}

/// The words of the command that the systemd unit runs.
fn systemd_unit_arguments() -> String {
    let unit =
        std::fs::read_to_string(settings::repository().join("deploy/npu-trace-monitor.service")).unwrap();
    let value = |key| {
        unit.lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap()
            .trim_end_matches('"')
    };
    let command = value("ExecStart=/usr/bin/npu-trace ").replace("$OPTIONS", value("Environment=\"OPTIONS="));
    let container = Tracer::new("manifest --monitor")
        .run()
        .expect_status(0)
        .stdout
        .replace([',', '"'], "");
    assert!(
        command.split(' ').all(|word| container.contains(word)),
        "{container}"
    );
    command.replace("/var/lib", "/var/tmp")
}

#[test]
fn the_systemd_units_command_waits_for_trainers_and_picks_up_a_restart() {
    require!(Root);
    let host = Host::boot("node");
    let running = Tracer::new(&format!(
        "{} --json --report-interval-s 0.5",
        systemd_unit_arguments()
    ))
    .under(&host.command_prefix())
    .start();
    running.wait_for("Waiting for one");
    let mut pids = Vec::new();
    for round in 1..=2 {
        let job = light_trainer("--ranks 2").inside(&host).start();
        let is_new = |metrics: &&Value| !pids.contains(&metrics["pid"]);
        let both = await_output(&running, |text| {
            [0, 1]
                .map(|rank| rank_metrics(text, rank).iter().find(is_new).cloned())
                .into_iter()
                .collect::<Option<Vec<_>>>()
        });
        pids.extend(both.iter().map(|metrics| metrics["pid"].clone()));
        job.stop();
        await_output(&running, |text| events(text, "left").get(2 * round - 1).map(drop));
    }
    running.process().signal_child(libc::SIGTERM);
    running.wait().expect_status(0);
}

#[test]
fn other_hosts_send_their_metrics_here_and_keep_their_dumps() {
    require!(Root, Cluster);
    let cluster = Cluster::boot(2).with_ssh();
    let ranks = cluster.start_job(1, &format!("{LIGHT} --stall-every 30"));
    let arguments = "monitor --hosts node[1-2] --json --report-interval-s 0.5 --jsonl all.jsonl --on-slow-step 3x --dump-dir /var/tmp/d";
    let running = cluster.tracer(arguments).start();
    await_output(&running, |text| {
        (events(text, "dump").len() == 2 && rank_metrics(text, 1).len() > 1).then_some(())
    });
    running.process().signal_child(libc::SIGTERM);
    let outcome = running.wait().expect_status(0);
    Job::finish_all(ranks);

    assert_eq!(rank_metrics(&outcome.stdout, 1)[0]["host"], "node2");
    let records = std::fs::read_to_string(outcome.directory().join("all.jsonl")).unwrap();
    assert!(
        records
            .lines()
            .any(|line| line.contains("\"Kernel\",") && line.contains("\"rank\":1"))
    );
    let dumps = cluster.nodes[1].run("ls /var/tmp/d/*node2*slow-step.pftrace");
    assert_eq!(dumps.lines().count(), 1);
}

#[test]
fn what_cannot_work_is_refused_before_the_job_is_touched() {
    require!(Root);
    let job = light_trainer("").start();
    for (arguments, status, message) in [
        ("--mspti-activity-kind Kernal", 2, "is no kind"),
        ("--filter MatMul", 2, "such as 'Kernel:"),
        ("--on-slow-step 1.5", 2, "such as 1.5x"),
        ("--no-agent --mspti-activity-kind Kernel", 2, "without --no-agent"),
        ("--jsonl a --sqlite ./a", 2, "the same file"),
        ("--sqlite notes", 1, "is no database of this npu-trace's"),
        ("--jsonl notes/a", 1, "cannot use the directory"),
        ("--on-hang 5 --dump-dir /proc", 1, "cannot write in the directory"),
        ("--status --jsonl a", 2, "cannot be used with"),
    ] {
        let tracer =
            Tracer::new(&format!("monitor --pid {} {arguments}", job.pid())).with_file("notes", "keep me");
        let outcome = tracer.run().expect_status(status).expect_message(message);
        assert_eq!(
            std::fs::read_to_string(outcome.directory().join("notes")).unwrap(),
            "keep me"
        );
    }
    assert!(!job.has_agent());
    let other = harness::Process::spawn(std::process::Command::new("sleep").arg("100"));
    Tracer::on(other.pid(), "monitor", "")
        .run()
        .expect_status(1)
        .expect_message("nothing to trace");
}
