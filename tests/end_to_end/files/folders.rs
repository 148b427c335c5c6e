//! A folder is read whole, or what was passed over is named.

use super::*;

fn ranks(report: &Value) -> Vec<u64> {
    report["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rank["rank"].as_u64().unwrap())
        .collect()
}

#[track_caller]
fn assert_passed_over(report: &Value, name: &str) {
    let is_named =
        |notice: &Value| notice["kind"] == "passed_over" && notice["text"].as_str().unwrap().contains(name);
    assert!(
        report["notices"].as_array().unwrap().iter().any(is_named),
        "{name}: {}",
        report["notices"]
    );
}

/// A workspace that has the vendor's folders of three ranks in `job`.
fn with_ranks() -> Workspace {
    let workspace = Workspace::new();
    for rank in 0..3 {
        workspace.write(
            &format!("job/w{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"),
            TABLE,
        );
    }
    workspace
}

#[test]
fn a_file_for_each_rank_gives_every_rank() {
    let workspace = with_ranks();
    for (folder, start) in [("a", "op_summary_rank"), ("b", "kernels rank_")] {
        for rank in &[1, 2, 10] {
            workspace.write(&format!("{folder}/{start}{rank}.csv"), TABLE);
        }
        workspace.write(&format!("{folder}/losses.csv"), "step,loss\n1,2.5\n");
        assert_eq!(ranks(&workspace.report(folder, 0)), [1, 2, 10]);
    }
    for name in &["kernel_details.csv", "kernel_details (1).csv"] {
        workspace.write(&format!("c/{name}"), TABLE);
    }
    assert_eq!(ranks(&workspace.report("c", 0)), [0, 1]);

    let export = workspace
        .run("convert job --to db -o db --json")
        .expect_status(0)
        .json();
    for (rank, folder) in export["files"].as_array().unwrap().iter().enumerate() {
        let name = format!("ascend_pytorch_profiler_{rank}.db");
        let database = workspace.read(&format!(
            "{}/ASCEND_PROFILER_OUTPUT/{name}",
            folder.as_str().unwrap()
        ));
        workspace.write(&format!("flat/{name}"), &database);
        workspace.write(&format!("renamed/{rank}.db"), &database);
    }
    assert_eq!(
        ["flat", "renamed"].map(|folder| ranks(&workspace.report(folder, 0))),
        [[0, 1, 2]; 2]
    );
}

#[test]
fn what_was_made_from_the_captures_does_not_hide_them() {
    let workspace = with_ranks();
    for _ in 0..2 {
        workspace.run("convert job --to db -o job/db").expect_status(0);
    }
    fs::remove_dir_all(workspace.path("job/db")).unwrap();
    workspace.run("convert job --to db -o db").expect_status(0);
    for folder in ["job", "db"] {
        workspace
            .run(&format!("convert {folder} --ranks 0 -o {folder}/rank0.pftrace"))
            .expect_status(0);
        let report = workspace.report(folder, 0);
        assert_eq!(ranks(&report), [0, 1, 2]);
        assert_passed_over(&report, "rank0.pftrace");
    }
}

#[test]
fn another_capture_that_is_not_read_is_named() {
    let workspace = with_ranks();
    workspace.write("job/rank3.tar.gz", "");
    assert_passed_over(&workspace.report("job", 0), "rank3.tar.gz");
    workspace.write("job/stray.csv", TABLE);
    assert_passed_over(&workspace.report("job", 3), "stray.csv");
    workspace.write("job/old.pftrace", unsigned_capture());
    assert_passed_over(&workspace.report("job", 3), "w2_ascend_pt");

    workspace.write("own/a.pftrace", unsigned_capture());
    workspace.run("convert own --to text -o own").expect_status(0);
    assert_eq!(
        workspace.report("own", 0)["ranks"],
        workspace.report("own/a.pftrace", 0)["ranks"]
    );
    workspace.write("own/earlier/b.pftrace", unsigned_capture());
    assert_passed_over(&workspace.report("own", 3), "b.pftrace");

    for (folder, status) in [("PROF_1/mindstudio_profiler_output", 0), ("copied", 3)] {
        workspace.write(&format!("{folder}/op_summary_20260101000000.csv"), TABLE);
        workspace.write(&format!("{folder}/op_summary_20260101000007.csv"), TABLE);
        assert_passed_over(&workspace.report(folder, status), "op_summary_20260101000000.csv");
    }
}

#[test]
fn what_a_killed_capture_left_is_read() {
    let workspace = Workspace::new();
    let whole = unsigned_capture();
    workspace.write("left/k.pftrace.partial", &whole[..whole.len() - 9]);
    workspace
        .run("report left")
        .expect_status(3)
        .expect_message("k.pftrace.partial was cut off");
    workspace.write("left/k.pftrace", whole);
    assert_passed_over(&workspace.report("left", 0), "k.pftrace.partial");
}

#[test]
fn a_file_for_each_iteration_gives_every_step() {
    let workspace = Workspace::new();
    for step in [9, 10] {
        let ts = 1000 * step;
        let events = serde_json::json!([
            { "ph": "M", "name": "process_name", "pid": 3, "args": { "name": "Ascend Hardware" } },
            { "ph": "M", "name": "thread_name", "pid": 3, "tid": 99, "args": { "name": "Step Trace(Model ID:2)" } },
            { "ph": "X", "name": format!("Iteration {step}"), "cat": "Iteration Time", "pid": 3, "tid": 99, "ts": ts, "dur": 900,
              "args": { "Iteration ID": step } },
            { "ph": "X", "name": "Add", "pid": 3, "tid": 2, "ts": ts + 5, "dur": step, "args": { "Task Type": "AI_CORE" } },
        ]);
        workspace.write(
            &format!("PROF_1/device_0/timeline/msprof_0_2_{step}.json"),
            events.to_string(),
        );
    }
    let report = workspace.report("PROF_1", 0);
    let steps = report["ranks"][0]["steps"].as_array().unwrap().iter();
    let computing_times: Vec<_> = steps
        .map(|step| (step["step"].as_u64(), step["computing_us"].as_f64()))
        .collect();
    assert_eq!(computing_times, [(Some(9), Some(9.0)), (Some(10), Some(10.0))]);
}
