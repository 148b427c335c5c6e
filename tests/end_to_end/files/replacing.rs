//! A command replaces what it wrote before, and nothing else.

use std::os::unix::fs::PermissionsExt;

use harness::{Job, require};

use super::*;
use crate::support::light_trainer;

#[test]
fn a_mistake_on_the_command_line_destroys_nothing() {
    let workspace = Workspace::with_table();
    workspace.write("run1.pftrace", unsigned_capture());
    workspace.write("train.py", "import torch\n");
    workspace.write("theirs.json", r#"{"traceEvents":[]}"#);
    workspace.write("index.html", "<!DOCTYPE html><title>mine</title>");
    workspace
        .run("convert t.csv -o imported.pftrace")
        .expect_status(0);

    for (name, arguments) in [
        ("run1.pftrace", "report --html run1.pftrace t.csv"),
        ("run1.pftrace", "convert -o run1.pftrace t.csv"),
        ("imported.pftrace", "report --html imported.pftrace t.csv"),
        ("train.py", "convert t.csv -o train.py"),
        ("theirs.json", "convert t.csv -o theirs.json"),
        ("index.html", "report t.csv --html index.html"),
    ] {
        workspace.assert_spares(name, arguments, "--force");
    }
}

#[test]
fn a_script_can_be_run_again_and_force_replaces_the_rest() {
    let workspace = Workspace::with_table();
    workspace.write("cap/kernel_details.csv", TABLE);
    workspace.write("empty", "");
    for arguments in [
        "convert t.csv -o a.pftrace",
        "convert t.csv -o a.json",
        "convert t.csv -o empty",
        "convert cap -o cap/a.json",
        "convert cap -o cap/a.pftrace",
        "report t.csv --html a.html",
    ] {
        workspace.run(arguments).expect_status(0);
        workspace.run(arguments).expect_status(0);
    }

    workspace.write("private", "notes");
    fs::set_permissions(workspace.path("private"), fs::Permissions::from_mode(0o600)).unwrap();
    workspace
        .run("report t.csv --html private --force")
        .expect_status(0);
    assert_eq!(workspace.read("private"), workspace.read("a.html"));
    assert_eq!(
        workspace.path("private").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn not_even_force_replaces_an_input() {
    let workspace = Workspace::with_table();
    workspace.write("cap/kernel_details.csv", TABLE);
    workspace.write("traces/a.pftrace", unsigned_capture());
    workspace.write("settings", "mine");
    for (name, arguments) in [
        ("t.csv", "report t.csv --html t.csv"),
        (
            "cap/kernel_details.csv",
            "report cap --html cap/kernel_details.csv",
        ),
        ("traces/a.pftrace", "convert traces t.csv -o traces/a.pftrace"),
        ("settings", "attach --all --symbols settings -o settings"),
        ("settings", "attach --hosts settings -o settings"),
        ("settings", "tensors --all --config settings --sqlite settings"),
    ] {
        workspace.assert_spares(name, &format!("{arguments} --force"), "is an input");
    }
    workspace.assert_spares(
        "settings",
        "run -o settings --force -- sh settings",
        "is an input",
    );
}

#[test]
fn a_trace_that_names_no_command_is_replaced_by_a_conversion_only_if_it_was_made_from_the_inputs() {
    let workspace = Workspace::new();
    workspace.write("a.pftrace", unsigned_capture());
    workspace.write("copy.pftrace", unsigned_capture());
    workspace
        .run("convert a.pftrace --ranks 0 -o copy.pftrace")
        .expect_status(0);
    assert!(workspace.read("copy.pftrace") != unsigned_capture());
}

#[test]
fn a_capture_replaces_an_earlier_capture_only_with_something() {
    require!(Root);
    let workspace = Workspace::with_table();
    let job = light_trainer("").start();
    let attach =
        |arguments: &str| workspace.enter(Tracer::attach(&job, &format!("-o k.pftrace {arguments}")));
    workspace.write("k.pftrace", unsigned_capture());
    attach("").run().expect_status(0);
    attach("").run().expect_status(0);
    workspace.assert_spares("k.pftrace", "convert -o k.pftrace t.csv", "--force");
    for option in ["--jsonl", "--sqlite"] {
        let monitor = Tracer::on(job.pid(), "monitor", &format!("--duration 1s {option} t.csv"));
        workspace
            .enter(monitor)
            .run()
            .expect_status(1)
            .expect_message("--force");
        assert_eq!(workspace.read("t.csv"), TABLE.as_bytes());
    }

    let kept = workspace.read("k.pftrace");
    workspace.write("k.pftrace.partial", &kept[..kept.len() - 9]);
    let waiting = attach("--start-step 100000").start();
    waiting.wait_for("waiting");
    waiting.signal(libc::SIGINT);
    waiting
        .wait()
        .expect_status(1)
        .expect_message("nothing was recorded, so k.pftrace stays");
    attach("--start-step 100000 --timeout 0.3s")
        .run()
        .expect_status(1);
    assert!(workspace.read("k.pftrace") == kept);
    assert!(workspace.read("k.pftrace.partial") == kept[..kept.len() - 9]);

    workspace.write("k.pftrace.2.partial", "not a trace");
    attach("").run().expect_status(0);
    assert!(workspace.read("k.pftrace") != kept);
    assert!(!workspace.path("k.pftrace.partial").exists());
    assert_eq!(workspace.read("k.pftrace.2.partial"), b"not a trace");
    job.finish();
}

#[test]
fn a_monitor_drops_an_unfinished_line_and_rotates_away_only_its_own_files() {
    require!(Root);
    let workspace = Workspace::new();
    let job = light_trainer("").start();
    let monitor = |arguments: &str| {
        let arguments = format!("--duration 0.5s --report-interval-s 0.1 {arguments}");
        workspace
            .enter(Tracer::on(job.pid(), "monitor", &arguments))
            .run()
            .expect_status(0)
    };
    workspace.write(
        "a.jsonl",
        "{\"kind\":\"rank_device_map\",\"rank\":0,\"device\":[0]}\n{\"kind\":\"Kern",
    );
    monitor("--jsonl a.jsonl");
    let text = String::from_utf8(workspace.read("a.jsonl")).unwrap();
    assert!(text.lines().count() > 2);
    for line in text.lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).is_ok(), "{line}");
    }

    workspace.write("a.2024.jsonl", "{\"loss\": 1}\n");
    workspace.write("b.db", "notes");
    monitor("--jsonl a.jsonl --json-rotate-log-lines 2 --json-rotate-log-files 2 --sqlite b.db --force");
    assert_eq!(workspace.read("a.2024.jsonl"), b"{\"loss\": 1}\n");
    assert!(!workspace.path("a.2025.jsonl").exists());
    assert!(workspace.read("b.db").starts_with(b"SQLite"));
    job.finish();
}

#[test]
fn tensors_spares_a_file_that_has_the_name_of_one_of_its_own() {
    require!(Root, Torch);
    let workspace = Workspace::new();
    let job = Job::tensors(1, "").start();
    let name = "out/module_struct/rank0/module_struct.json";
    let arguments = format!("tensors --pid {} --print-struct -o out", job.pid());
    workspace.write(name, r#"{"mine": 1}"#);
    workspace.assert_spares(name, &arguments, "--force");
    workspace.run(&format!("{arguments} --force")).expect_status(0);
    workspace.run(&arguments).expect_status(0);
    job.stop();
}
