//! The exporters. The real TensorBoard, SQLite and Prometheus read what they write.

use std::fs;
use std::path::Path;

use harness::Host;

use super::prometheus::Prometheus;
use super::*;
use crate::support::read_with;

fn read_json_lines(path: &Path) -> Vec<Value> {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn tensorboard_sqlite_and_jsonl_hold_what_was_reported_in_msmonitors_layouts() {
    require!(Root, TensorBoard);
    let job = light_trainer("--ranks 2 --markers").start();
    let exporters = "--tensorboard board --sqlite all.db --jsonl all.jsonl --log-file each";
    let outcome = monitor(&job, &format!("{ALL_KINDS} {exporters} --duration 2"))
        .run()
        .expect_status(0);
    let truth = job.finish();
    let directory = outcome.directory();
    let intervals = events(&outcome.stdout, "interval");
    let all: Vec<Value> = intervals
        .iter()
        .flat_map(|interval| interval["ranks"].as_array().unwrap().clone())
        .collect();
    let count = |kind: &str| sum(&all, &format!("/kinds/{kind}/count"));

    // TensorBoard has the metrics of each interval.
    let board = read_with("tensorboard", &directory.join("board"), &[]);
    let last = rank_metrics(&outcome.stdout, 1).pop().unwrap();
    for (tag, value) in [
        ("Kernel", &last["kinds"]["Kernel"]["time_ns"]),
        ("Step/idle", &last["idle"]),
    ] {
        let values = board["device_1"][tag]
            .as_array()
            .unwrap()
            .iter()
            .map(|point| point[1].as_f64().unwrap() as f32);
        assert!(
            values
                .clone()
                .any(|scalar| scalar == value.as_f64().unwrap() as f32),
            "{tag}: {board}"
        );
    }
    assert!(board["device_host"]["API"].is_array(), "{board}");
    assert!(board["device_host"]["Marker/default"].is_array(), "{board}");

    // The JSON lines have msMonitor's keys, and the kernels of the truth.
    let records = read_json_lines(&directory.join("all.jsonl"));
    let records_of = |kind: &str| {
        records
            .iter()
            .filter(|record| record["kind"] == kind)
            .collect::<Vec<_>>()
    };
    let keys = |kind: &str| {
        records_of(kind)[0]
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        keys("Kernel"),
        "correlationId deviceId endNs kind name rank startNs streamId type"
    );
    assert_eq!(
        keys("Communication"),
        "algType commName correlationId count dataType deviceId endNs kind name rank startNs streamId"
    );
    assert_eq!(
        keys("API"),
        "correlationId endNs kind name processId rank startNs threadId"
    );
    assert_eq!(
        [
            records_of("Kernel").len(),
            records_of("Interval").len(),
            records_of("rank_device_map").len()
        ],
        [count("Kernel") as usize, all.len(), 2]
    );
    for record in records_of("Kernel").into_iter().step_by(97) {
        let is_match = |real: &harness::truth::Kernel| {
            record["name"] == real.name
                && record["rank"] == real.rank
                && (record["startNs"].as_i64().unwrap() - real.start).abs() < 50_000
        };
        assert!(truth.kernels.iter().any(is_match), "{record}");
    }

    // The one database, and the databases of the ranks, have as many rows as were reported.
    let query = |file: &Path, sql| read_with("sqlite", file, &[sql])[0].clone();
    let counts = "SELECT (SELECT count(*) FROM TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId) JOIN STRING_IDS ON id = name),
        (SELECT count(*) FROM COMMUNICATION_OP JOIN STRING_IDS ON id = opName WHERE value LIKE 'hcom_allReduce__%'),
        (SELECT count(*) FROM MSTX_EVENTS), (SELECT count(*) FROM CANN_API), (SELECT sum(steps) FROM INTERVALS)";
    let expected = json!([
        count("Kernel"),
        count("Communication"),
        count("Marker"),
        count("API"),
        sum(&all, "/steps")
    ]);
    assert_eq!(query(&directory.join("all.db"), counts), expected);
    let files: Vec<_> = fs::read_dir(directory.join("each"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let kernels_in_files = files
        .iter()
        .map(|file| query(file, counts)[0].as_i64().unwrap())
        .sum::<i64>();
    assert_eq!(kernels_in_files, count("Kernel"));
    for file in &files {
        let name = file.file_name().unwrap().to_str().unwrap();
        let timestamp = name.split('_').nth(2).unwrap();
        assert_eq!(timestamp.len(), 17);
    }
}

#[test]
fn a_real_prometheus_scrapes_it_and_the_example_rules_find_the_straggler() {
    require!(Root, Prometheus, TensorBoard);
    let host = Host::boot("node");
    let job = Job::trainer("--ranks 3 --step-ms 100 --kernels 40 --slow-rank 2")
        .inside(&host)
        .start();
    let running = Tracer::new("monitor --all --json --report-interval-s 1 --prometheus 9410")
        .under(&host.command_prefix())
        .start();
    running.wait_for("http://127.0.0.1:9410/metrics");
    let prometheus = Prometheus::start(&host);

    let alert = prometheus.await_alert("Straggler");
    assert_eq!(alert["labels"]["rank"], "2");
    let rules = prometheus.query("rules");
    assert!(
        rules["groups"][0]["rules"]
            .as_array()
            .unwrap()
            .iter()
            .all(|rule| rule["health"] != "err")
    );
    let ratios = prometheus.query(
        "query?query=npu_trace_activity_total%7Bkind=%22Communication%22%7D/ignoring(kind)npu_trace_step_seconds_count",
    );
    let ratios: Vec<f64> = ratios["result"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sample| sample["value"][1].as_str().unwrap().parse().unwrap())
        .collect();
    assert!(ratios.len() == 3, "{ratios:?}");
    assert!(
        ratios.iter().all(|ratio| (4.0..5.0).contains(ratio)),
        "{ratios:?}"
    );
    Tracer::new("monitor --all --prometheus 9410")
        .under(&host.command_prefix())
        .run()
        .expect_status(1)
        .expect_message("cannot listen");
    running.process().signal_child(libc::SIGTERM);
    running.wait().expect_status(0);
    job.finish();
}

#[test]
fn an_exporter_that_fails_or_stalls_loses_only_its_own_data_and_says_so() {
    require!(Root);
    let job = Job::trainer("--step-ms 50 --kernels 400").start();
    let with_pipe = ["sh", "-c", r#"mkfifo unread; exec "$@""#, "sh"];
    let tracer = monitor(
        &job,
        "--jsonl unread --jsonl /dev/full --jsonl good.jsonl --duration 2",
    )
    .under(&with_pipe);
    let outcome = tracer
        .run()
        .expect_status(3)
        .expect_message("/dev/full is losing data: No space")
        .expect_message("unread is losing data");
    job.finish();

    let kernels = read_json_lines(&outcome.directory().join("good.jsonl"))
        .iter()
        .filter(|record| record["kind"] == "Kernel")
        .count();
    let reported: Vec<Value> = events(&outcome.stdout, "interval")
        .iter()
        .map(|interval| interval["ranks"][0].clone())
        .collect();
    assert!(kernels > 4000);
    assert!(kernels as i64 == sum(&reported, "/kinds/Kernel/count"));
}

#[test]
fn a_kill_loses_at_most_the_last_interval_and_the_next_monitor_adds_to_the_files() {
    require!(Root, TensorBoard);
    let job = light_trainer("").start();
    let directory = harness::scratch_directory();
    let exporters = format!(
        "--sqlite {0}/a.db --jsonl {0}/a.jsonl --tensorboard {0}/board",
        directory.path().display()
    );
    let mut min_kernels = 0;
    for _ in 0..2 {
        let running = monitor(&job, &exporters).start();
        await_intervals(&running, 3);
        running.signal(libc::SIGKILL);
        min_kernels += sum(
            &rank_metrics(&running.wait().stdout, 0)[..2],
            "/kinds/Kernel/count",
        );

        let named = "SELECT count(*) FROM COMPUTE_TASK_INFO JOIN STRING_IDS ON id = name";
        let rows = read_with("sqlite", &directory.path().join("a.db"), &[named]);
        assert!(rows[0][0].as_i64().unwrap() >= min_kernels);
        let text = fs::read_to_string(directory.path().join("a.jsonl")).unwrap();
        assert!(text.matches("{\"kind\":\"Kernel\"").count() as i64 >= min_kernels);
    }
    let board = read_with("tensorboard", &directory.path().join("board"), &[]);
    assert!(board["device_0"]["Kernel"].as_array().unwrap().len() >= 2);
    job.finish();
}

#[test]
fn jsonl_files_are_rotated_and_the_oldest_removed() {
    require!(Root);
    let job = light_trainer("").start();
    let outcome = monitor(
        &job,
        "--jsonl a.jsonl --json-rotate-log-lines 100 --json-rotate-log-files 3 --duration 1.5",
    )
    .run()
    .expect_status(0);
    job.finish();

    let mut lengths: Vec<usize> = fs::read_dir(outcome.directory())
        .unwrap()
        .map(|entry| read_json_lines(&entry.unwrap().path()).len())
        .collect();
    lengths.sort_unstable();
    assert!(matches!(lengths[..], [1..=100, 100, 100]), "{lengths:?}");
    assert!(!outcome.directory().join("a.1.jsonl").exists(), "{lengths:?}");
}
