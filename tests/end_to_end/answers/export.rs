//! Exports, as we and as the real msprof-analyze read them.

use std::fs;

use harness::{Job, require};

use super::synthetic::{self, RankPlan, USUAL};
use super::*;
use crate::support::light_trainer;

/// Traces a job and exports it into `out`. Returns the outcome, and the report of the export.
fn export(kind: &str) -> (Outcome, Value) {
    let job = Job::trainer("--ranks 4 --slow-rank 2 --slow-cause device").start();
    let options = format!("--iterations 2 --export-type {kind} --log-file out");
    let outcome = Tracer::attach(&job, &options).run().expect_status(0);
    job.finish();
    let report = report(&outcome.directory().join("out"));
    (outcome, report)
}

fn rank_folders(outcome: &Outcome) -> Vec<PathBuf> {
    let folders = entries(&outcome.directory().join("out"));
    let folder_of = |rank| {
        folders
            .iter()
            .find(|folder| folder.join(format!("profiler_info_{rank}.json")).exists())
            .unwrap()
            .clone()
    };
    (0..4).map(folder_of).collect()
}

/// Runs msprof-analyze, and returns what it printed. It exits with 0 whatever happens, so only its output counts.
fn msprof_analyze(outcome: &Outcome, arguments: &str) -> String {
    let mut command = Command::new(settings::tool("msprof-analyze/bin/msprof-analyze"));
    Process::output_of(
        command
            .args(arguments.split(' '))
            .current_dir(outcome.directory()),
    )
}

#[track_caller]
fn assert_cluster_agrees(rows: &[Value], ours: &Value) {
    let rows: Vec<&Value> = rows.iter().filter(|row| row["Type"] == "rank").collect();
    assert_eq!(rows.len(), 8);
    for row in rows {
        let number = |column: &str| row[column].as_str().unwrap().parse::<usize>().unwrap();
        let steps = items(&ours["ranks"][number("Index")]["steps"]);
        assert_step_metrics(
            steps.iter().find(|step| step["step"] == number("Step")).unwrap(),
            row,
        );
    }
}

/// Checks msprof-analyze's `compare` and `advisor`, which compute their metrics from the kernels.
#[track_caller]
fn assert_compare_and_advisor_agree(outcome: &Outcome, ours: &Value) {
    let computing = |rank: usize| -> f64 {
        items(&ours["ranks"][rank]["steps"])
            .iter()
            .map(|step| step["computing_us"].as_f64().unwrap())
            .sum()
    };
    let folders = rank_folders(outcome);
    let printed = msprof_analyze(
        outcome,
        &format!(
            "compare -bp {} -d {} -o cmp",
            folders[0].display(),
            folders[2].display()
        ),
    );
    let table: Vec<Vec<&str>> = printed
        .lines()
        .map(|line| line.split('|').map(str::trim).collect())
        .collect();
    let column = table
        .iter()
        .find_map(|row| row.iter().position(|cell| *cell == "Computing Time"))
        .unwrap();
    let reference = table
        .iter()
        .filter(|row| row.get(1) == Some(&"NPU"))
        .map(|row| row[column]);
    let reference: Vec<f64> = reference
        .map(|cell| cell.trim_end_matches('s').parse().unwrap())
        .collect();
    for (row, rank) in [(0, 0), (1, 2)] {
        assert!(
            (reference[row] - computing(rank) / 1e6).abs() < 0.001,
            "{printed}"
        );
    }

    let advice = msprof_analyze(outcome, "advisor all -l en -d out -o advice");
    let (_, rest) = advice
        .split_once("max difference of Computing time")
        .unwrap_or_else(|| panic!("{advice}"));
    let (_, rest) = rest.split_once("has reached ").unwrap();
    let spread: f64 = rest.split("ms").next().unwrap().parse().unwrap();
    assert!(
        (spread - (computing(2) - computing(0)) / 2e3).abs() < 0.01,
        "{spread} ms"
    );
}

#[test]
fn msprof_analyze_reads_the_text_export_and_agrees() {
    require!(Root, MsprofAnalyze);
    let (outcome, ours) = export("Text");
    msprof_analyze(&outcome, "cluster -d out -o .");
    let read =
        |name| fs::read_to_string(outcome.directory().join("cluster_analysis_output").join(name)).unwrap();
    assert_cluster_agrees(&rows(&read("cluster_step_trace_time.csv")), &ours);
    let groups: Value = serde_json::from_str(&read("communication_group.json")).unwrap();
    assert_eq!(items(&groups["collective"][0]).len(), 4, "{groups}");
    assert_compare_and_advisor_agree(&outcome, &ours);

    let kernels =
        fs::read_to_string(rank_folders(&outcome)[0].join(OUTPUT).join("kernel_details.csv")).unwrap();
    let is_unmeasured = |row: &Value| {
        ["Task ID", "Block Dim", "Input Shapes"]
            .iter()
            .all(|column| row[column] == "")
    };
    assert_eq!(
        rows(&kernels).iter().filter(|row| is_unmeasured(row)).count(),
        2 * (187 + 4)
    );
}

#[test]
#[ignore = "slow tier"]
fn msprof_analyze_reads_the_database_export_and_agrees() {
    require!(Root, MsprofAnalyze);
    let (outcome, ours) = export("Db");
    msprof_analyze(&outcome, "cluster -d out -o .");
    let database = outcome
        .directory()
        .join("cluster_analysis_output/cluster_analysis.db");
    let sql = format!("SELECT type Type, [index] 'Index', {STEP_COLUMNS} FROM ClusterStepTraceTime");
    assert_cluster_agrees(&rows(&query(&database, &sql)), &ours);
    assert_compare_and_advisor_agree(&outcome, &ours);
}

#[test]
fn a_trace_keeps_its_metrics_through_every_export() {
    require!(Root);
    let job = light_trainer("--ranks 2 --pipeline --markers --collective-kernels").start();
    let outcome = Tracer::attach(&job, "--iterations 3 --level 1")
        .run()
        .expect_status(0);
    job.finish();
    let original = report(&outcome.file());

    for format in ["text", "db", "chrome", "msprof"] {
        let export = run(&format!("convert --to {format} -o out"), &[&outcome.file()]).expect_status(0);
        let again = report(&export.directory().join("out"));
        for (rank, step) in [0, 1]
            .into_iter()
            .flat_map(|rank| (0..3).map(move |step| (rank, step)))
        {
            // msprof's tables do not say when a step began on the host.
            for (_, key) in STEP_METRICS
                .iter()
                .filter(|(column, _)| format != "msprof" || *column != "Preparing")
            {
                let [a, b] = [&again, &original].map(|report| &report["ranks"][rank]["steps"][step][key]);
                assert!(a.is_number(), "{key} through {format}: {a} against {b}");
                assert!(a == b, "{key} through {format}: {a} against {b}");
            }
        }
    }
}

#[test]
fn data_simplification_keeps_only_the_export() {
    require!(Root);
    let job = light_trainer("").start();
    Tracer::attach(&job, "--data-simplification true")
        .run()
        .expect_status(2)
        .expect_message("--analyse");
    let outcome = Tracer::attach(&job, "--analyse --data-simplification true")
        .run()
        .expect_status(0);
    job.finish();

    let [folder] = &entries(outcome.directory())[..] else {
        panic!("more than the export is left")
    };
    assert!(folder.to_string_lossy().ends_with("_ascend_pt"));
    assert_eq!(report(folder)["ranks"][0]["kernels"], 40);
}

#[test]
fn a_name_stays_text_in_a_spreadsheet_a_database_and_a_terminal() {
    const NAME: &str = "=cmd|'a',\"b\"); DROP TABLE TASK;--\x1b[2J";
    let job = synthetic::job(&[RankPlan {
        kernel: NAME,
        ..USUAL
    }]);
    let printed = run("report", &[job.path()]).expect_status(0).stdout;
    assert!(printed.contains("DROP TABLE"), "{printed}");
    assert!(!printed.contains('\x1b'), "{printed}");

    let database = run("convert --to db -o out", &[job.path()]).expect_status(0);
    assert_eq!(
        report(&database.directory().join("out"))["top_kernels"][0]["name"],
        NAME
    );
    let tables = run("convert --to msprof -o out", &[job.path()]).expect_status(0);
    let files = entries(&entries(&tables.directory().join("out"))[0].join("mindstudio_profiler_output"));
    let texts: Vec<String> = files
        .iter()
        .filter(|file| file.extension().unwrap() == "csv")
        .map(|file| fs::read_to_string(file).unwrap())
        .filter(|text| text.contains("cmd"))
        .collect();
    assert_eq!(texts.len(), 3);
    assert!(
        texts
            .iter()
            .all(|text| text.contains(",\"'=cmd") && !text.contains("\"=cmd")),
        "{texts:?}"
    );
}
