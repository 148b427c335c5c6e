//! A folder is read whole, or what was passed over is named.

use super::*;

fn ranks(report: &Value) -> Vec<u64> {
    report["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["rank"].as_u64().unwrap())
        .collect()
}

#[track_caller]
fn assert_names(report: &Value, name: &str) {
    let names = |it: &Value| it["kind"] == "passed_over" && it["text"].as_str().unwrap().contains(name);
    assert!(
        report["notices"].as_array().unwrap().iter().any(names),
        "{name}: {}",
        report["notices"]
    );
}

/// With the vendor's folders of three ranks in `job`.
fn with_ranks() -> Place {
    let place = Place::new();
    for rank in 0..3 {
        place.write(
            &format!("job/w{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"),
            TABLE,
        );
    }
    place
}

#[test]
fn a_file_for_each_rank_gives_every_rank() {
    let place = with_ranks();
    for (folder, start) in [("a", "op_summary_rank"), ("b", "kernels rank_")] {
        [1, 2, 10]
            .iter()
            .for_each(|rank| place.write(&format!("{folder}/{start}{rank}.csv"), TABLE));
        place.write(&format!("{folder}/losses.csv"), "step,loss\n1,2.5\n");
        assert_eq!(ranks(&place.report(folder, 0)), [1, 2, 10]);
    }
    ["kernel_details.csv", "kernel_details (1).csv"]
        .iter()
        .for_each(|name| place.write(&format!("c/{name}"), TABLE));
    assert_eq!(ranks(&place.report("c", 0)), [0, 1]);

    let export = place
        .run("convert job --to db -o db --json")
        .expect_status(0)
        .json();
    for (rank, folder) in export["files"].as_array().unwrap().iter().enumerate() {
        let name = format!("ascend_pytorch_profiler_{rank}.db");
        let database = place.read(&format!(
            "{}/ASCEND_PROFILER_OUTPUT/{name}",
            folder.as_str().unwrap()
        ));
        place.write(&format!("flat/{name}"), &database);
        place.write(&format!("renamed/{rank}.db"), &database);
    }
    assert_eq!(
        ["flat", "renamed"].map(|it| ranks(&place.report(it, 0))),
        [[0, 1, 2]; 2]
    );
}

#[test]
fn what_was_made_from_the_captures_does_not_hide_them() {
    let place = with_ranks();
    for _ in 0..2 {
        place.run("convert job --to db -o job/db").expect_status(0);
    }
    fs::remove_dir_all(place.path("job/db")).unwrap();
    place.run("convert job --to db -o db").expect_status(0);
    for folder in ["job", "db"] {
        place
            .run(&format!("convert {folder} --ranks 0 -o {folder}/rank0.pftrace"))
            .expect_status(0);
        let report = place.report(folder, 0);
        assert_eq!(ranks(&report), [0, 1, 2]);
        assert_names(&report, "rank0.pftrace");
    }
}

#[test]
fn another_capture_that_is_not_read_is_named() {
    let place = with_ranks();
    place.write("job/rank3.tar.gz", "");
    assert_names(&place.report("job", 0), "rank3.tar.gz");
    place.write("job/stray.csv", TABLE);
    assert_names(&place.report("job", 3), "stray.csv");
    place.write("job/old.pftrace", unsigned_capture());
    assert_names(&place.report("job", 3), "w2_ascend_pt");

    place.write("own/a.pftrace", unsigned_capture());
    place.run("convert own --to text -o own").expect_status(0);
    assert_eq!(
        place.report("own", 0)["ranks"],
        place.report("own/a.pftrace", 0)["ranks"]
    );
    place.write("own/earlier/b.pftrace", unsigned_capture());
    assert_names(&place.report("own", 3), "b.pftrace");

    for (folder, status) in [("PROF_1/mindstudio_profiler_output", 0), ("copied", 3)] {
        place.write(&format!("{folder}/op_summary_20260101000000.csv"), TABLE);
        place.write(&format!("{folder}/op_summary_20260101000007.csv"), TABLE);
        assert_names(&place.report(folder, status), "op_summary_20260101000000.csv");
    }
}

#[test]
fn what_a_killed_capture_left_is_read() {
    let (place, whole) = (Place::new(), unsigned_capture());
    place.write("left/k.pftrace.partial", &whole[..whole.len() - 9]);
    place
        .run("report left")
        .expect_status(3)
        .expect_message("k.pftrace.partial was cut off");
    place.write("left/k.pftrace", whole);
    assert_names(&place.report("left", 0), "k.pftrace.partial");
}

#[test]
fn a_file_for_each_iteration_gives_every_step() {
    let place = Place::new();
    for step in [9, 10] {
        let ts = 1000 * step;
        let events = serde_json::json!([
            { "ph": "M", "name": "process_name", "pid": 3, "args": { "name": "Ascend Hardware" } },
            { "ph": "M", "name": "thread_name", "pid": 3, "tid": 99, "args": { "name": "Step Trace(Model ID:2)" } },
            { "ph": "X", "name": format!("Iteration {step}"), "cat": "Iteration Time", "pid": 3, "tid": 99, "ts": ts, "dur": 900,
              "args": { "Iteration ID": step } },
            { "ph": "X", "name": "Add", "pid": 3, "tid": 2, "ts": ts + 5, "dur": step, "args": { "Task Type": "AI_CORE" } },
        ]);
        place.write(
            &format!("PROF_1/device_0/timeline/msprof_0_2_{step}.json"),
            events.to_string(),
        );
    }
    let report = place.report("PROF_1", 0);
    let steps = report["ranks"][0]["steps"].as_array().unwrap().iter();
    let figures: Vec<_> = steps
        .map(|it| (it["step"].as_u64(), it["computing_us"].as_f64()))
        .collect();
    assert_eq!(figures, [(Some(9), Some(9.0)), (Some(10), Some(10.0))]);
}
