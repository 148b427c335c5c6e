//! Captures from real Ascend machines.

use std::fs;

use harness::require;
use serde_json::Value;

use super::*;

#[test]
fn the_metrics_equal_the_vendors_without_its_table_of_steps() {
    require!(RealData);
    let (_guard, copy) = copy_of("alexnet-text-level1");
    let take_step_row = |rank: PathBuf| {
        let table = rank.join(OUTPUT).join("step_trace_time.csv");
        let row = rows(&fs::read_to_string(&table).unwrap()).remove(0);
        fs::remove_file(table).unwrap();
        row
    };
    let reference: Vec<Value> = entries(&copy).into_iter().map(take_step_row).collect();
    let ours = report(&copy);

    assert_eq!(items(&ours["ranks"]).len(), 2);
    assert_eq!(reference.len(), 2);
    for (rank, row) in items(&ours["ranks"]).iter().zip(&reference) {
        assert_eq!(rank["kernels"], 187);
        assert_eq!(rank["steps"][0]["step"], 50);
        assert_step_metrics(&rank["steps"][0], row);
    }
    let communicator = &ours["communicators"][0];
    assert_eq!(
        communicator["bytes"],
        4 * (4_097_000 + 16_781_312 + 37_752_832 + 2_469_696)
    );
    assert!(communicator["waiting_us"].as_f64() > communicator["transfer_us"].as_f64());
    // They are two of a larger job's ranks, and both wait.
    assert_eq!(ours["verdict"]["kind"], "not_enough_data");
    assert_eq!(kinds(&ours)[0], "host_bound");
}

#[test]
fn the_metrics_of_a_database_equal_the_vendors_too() {
    require!(RealData, Torch);
    let (_guard, copy) = copy_of(DB);
    let analysis = copy.join(OUTPUT).join("analysis.db");
    let reference = rows(&query(
        &analysis,
        &format!("SELECT {STEP_COLUMNS} FROM StepTraceTime"),
    ));
    fs::remove_file(analysis).unwrap();

    assert_step_metrics(&report(&copy)["ranks"][0]["steps"][0], &reference[0]);
    assert_eq!(entries(&copy.join(OUTPUT)).len(), 1, "reading left a file behind");
}

#[test]
fn the_table_and_the_timeline_each_give_the_metrics_alone() {
    require!(RealData);
    let whole = report(&real(TEXT));
    for name in ["kernel_details.csv", "trace_view.json"] {
        let alone = report(&real(TEXT).join(OUTPUT).join(name));
        for key in ["computing_us", "communication_us", "free_us"] {
            let [a, b] = [&alone, &whole].map(|report| report["ranks"][0]["steps"][0][key].as_f64().unwrap());
            assert!((a - b).abs() < 1.0, "{key} of {name}: {a} against {b}");
        }
    }
}

#[test]
fn converted_to_perfetto_no_slice_is_lost() {
    require!(RealData);
    let text = fs::read_to_string(real(TEXT).join(OUTPUT).join("trace_view.json")).unwrap();
    let events: Vec<Value> = serde_json::from_str(&text).unwrap();
    let slice = |event: &Value| {
        (
            event["name"].as_str().unwrap().to_owned(),
            event["dur"].as_f64().unwrap(),
        )
    };
    let mut reference: Vec<_> = events
        .iter()
        .filter(|event| event["ph"] == "X")
        .map(slice)
        .collect();

    let converted = run("convert -o real.pftrace", &[&real(TEXT)]).expect_status(0);
    let trace = converted.trace();
    let ours = trace.slices.iter().filter(|slice| slice.category != "step");
    let mut ours: Vec<_> = ours
        .map(|slice| (slice.name.clone(), slice.duration() as f64 / 1e3))
        .collect();
    for slices in [&mut ours, &mut reference] {
        slices.sort_by(|a, b| a.partial_cmp(b).unwrap());
    }

    assert_eq!(ours.len(), 4384);
    assert_eq!(reference.len(), 4384);
    let mismatch =
        ours.iter()
            .zip(&reference)
            .find(|((name, duration), (reference_name, reference_duration))| {
                name != reference_name || (duration - reference_duration).abs() > 0.001
            });
    assert_eq!(mismatch, None);
    assert_eq!(report(&converted.file()), report(&real(TEXT)));
}

#[test]
fn a_real_capture_keeps_its_metrics_through_every_export() {
    require!(RealData);
    for capture in [TEXT, DB].map(real) {
        let original = report(&capture);
        for format in ["text", "db", "chrome"] {
            let export = run(&format!("convert --to {format} -o out"), &[&capture]).expect_status(0);
            let again = report(&export.directory().join("out"));
            assert_eq!(
                again["ranks"][0]["steps"], original["ranks"][0]["steps"],
                "{format}"
            );
            assert_eq!(again["top_kernels"], original["top_kernels"], "{format}");
        }
    }
}
