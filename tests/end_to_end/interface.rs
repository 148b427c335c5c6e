//! Snapshots of the names that scripts rely on in the commands that need a job: JSON keys, metrics, files and tables.
//!
//! Values change from run to run, so only names are kept. tracer/tests/snapshots.rs has the other commands, and says
//! how to update a snapshot.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use harness::{Host, Job, Process, Stream, Tracer, require, settings, wait_until};
use serde_json::Value;

use crate::support::light_trainer;

/// What is under these keys is named by the job, or depends on what happens in a run.
const VARYING: [&str; 9] = [
    "versions",
    "lost",
    "notices",
    "findings",
    "marker_domains",
    "threads",
    "native_stack",
    "blocked",
    "pending",
];

/// Each key by its path, one on a line.
fn keys_of(values: &[Value]) -> String {
    let mut paths = BTreeSet::new();
    for value in values {
        add_keys(value, "", &mut paths);
    }
    lines(paths)
}

fn add_keys(value: &Value, path: &str, paths: &mut BTreeSet<String>) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                let path = format!("{path}.{key}");
                if !VARYING.contains(&key.as_str()) {
                    add_keys(member, &path, paths);
                }
                paths.insert(path);
            }
        }
        Value::Array(items) => {
            for item in items {
                add_keys(item, &format!("{path}[]"), paths);
            }
        }
        _ => {}
    }
}

fn lines(names: BTreeSet<String>) -> String {
    Vec::from_iter(names).join("\n")
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The files under a folder, with each run of digits as `N`. A table has its header after its name.
fn files_under(folder: &Path) -> String {
    let listing = Process::output_of(
        std::process::Command::new("find")
            .arg(folder)
            .args(["-type", "f"]),
    );
    let describe = |path: &str| {
        let name = Path::new(path).file_name().unwrap().to_str().unwrap();
        let name = if name.contains("-training-") {
            "TIME-training-ID.csv".into()
        } else {
            without_numbers(name)
        };
        let content = if path.ends_with(".csv") {
            fs::read_to_string(path).unwrap()
        } else {
            String::new()
        };
        format!("{name} {}", content.lines().next().unwrap_or_default())
            .trim_end()
            .to_owned()
    };
    lines(listing.lines().map(describe).collect())
}

fn without_numbers(name: &str) -> String {
    let mut characters: Vec<char> = name
        .chars()
        .map(|c| if c.is_ascii_digit() { 'N' } else { c })
        .collect();
    characters.dedup_by(|next, previous| *next == 'N' && *previous == 'N');
    characters.into_iter().collect()
}

fn tables_of(database: &Path) -> String {
    let script = "import sqlite3, sys
for (sql,) in sqlite3.connect(sys.argv[1]).execute('SELECT sql FROM sqlite_master WHERE sql NOT NULL ORDER BY name'):
    print(' '.join(sql.split()))";
    let mut python = std::process::Command::new(settings::tool("tensorboard/bin/python"));
    Process::output_of(python.args(["-c", script]).arg(database))
}

#[test]
fn the_keys_of_attach_list_and_doctor() {
    require!(Root);
    let job = light_trainer("--ranks 2").start();
    for command in ["attach", "list", "doctor"] {
        let result = Tracer::on(job.pid(), command, "--json").run().json();
        insta::assert_snapshot!(command, keys_of(&[result]));
    }
    job.finish();
}

#[test]
fn the_keys_of_hang() {
    require!(Root);
    let job = light_trainer("--ranks 2 --hang-rank 1 --hang-how sleep").start();
    let result = wait_until("the job hangs", || {
        let result = Tracer::on(job.pid(), "hang", "--json").run().json();
        (result["verdict"] == "hung").then_some(result)
    });
    insta::assert_snapshot!("hang", keys_of(&[result]));
}

#[test]
fn the_keys_metrics_and_files_of_monitor() {
    require!(Root, TensorBoard);
    let host = Host::boot("node");
    let job = light_trainer("--ranks 2").inside(&host).start();
    let outputs = "--prometheus 9410 --sqlite monitor.db --jsonl monitor.jsonl --dump-dir dumps";
    let kinds = "--mspti-activity-kind Marker,Kernel,API,Hccl,Memory,MemSet,MemCpy,Communication";
    let on_host = |arguments: &str| Tracer::new(arguments).under(&host.command_prefix());
    let monitor = on_host(&format!(
        "monitor --all --json --report-interval-s 0.5 {kinds} {outputs}"
    ))
    .start();
    let has_device_metrics = |line: &&String| line.contains(r#""Kernel":{"#);
    monitor
        .process()
        .wait_for(Stream::Stdout, "three intervals with kernels", |lines| {
            lines.iter().filter(has_device_metrics).nth(2).map(drop)
        });

    let status = on_host("monitor --dump --json").run().expect_status(0).json();
    let python = settings::tool("tensorboard/bin/python");
    let fetch = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9410); c.request('GET', '/metrics'); \
                 print(c.getresponse().read().decode())";
    let page = host.run(&format!(r#"{} -c "{fetch}""#, python.display()));
    monitor.process().signal_child(libc::SIGTERM);
    let outcome = monitor.wait();
    job.finish();

    let metrics = page
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "))
        .map(String::from);
    let mut events = json_lines(&outcome.stdout);
    events.retain(|event| event["event"] != "notice");
    let records = json_lines(&fs::read_to_string(outcome.directory().join("monitor.jsonl")).unwrap());
    insta::assert_snapshot!("monitor_events", keys_of(&events));
    insta::assert_snapshot!("monitor_status", keys_of(&[status]));
    insta::assert_snapshot!("monitor_metrics", lines(metrics.collect()));
    insta::assert_snapshot!("monitor_jsonl", keys_of(&records));
    insta::assert_snapshot!(
        "monitor_sqlite",
        tables_of(&outcome.directory().join("monitor.db"))
    );
    insta::assert_snapshot!("monitor_dump", files_under(&outcome.directory().join("dumps")));
}

#[test]
fn the_keys_and_files_of_tensors() {
    require!(Root, Torch, TensorBoard);
    let job = Job::tensors(1, "").start();
    let arguments =
        "--json --iterations 2 --weights --grads --activations --optimizer -o output --sqlite tensors.db";
    let outcome = Tracer::on(job.pid(), "tensors", arguments).run().expect_status(0);
    job.stop();

    insta::assert_snapshot!("tensors", keys_of(&[outcome.json()]));
    insta::assert_snapshot!("tensors_files", files_under(&outcome.directory().join("output")));
    insta::assert_snapshot!(
        "tensors_sqlite",
        tables_of(&outcome.directory().join("tensors.db"))
    );
}
