//! `cluster_analysis_output`, as we write it beside the real msprof-analyze, and as `report` reads it.

use harness::require;

use super::*;

/// A file's content as JSON. The rows of a table are sorted, because their order means nothing.
fn content(path: &Path) -> Value {
    let sorted = |text: &str| -> Value {
        let cell = |cell: &str| {
            cell.parse::<f64>()
                .map_or(cell.into(), |number| Value::from(format!("{number:.6}")))
        };
        let mut rows: Vec<Value> = text
            .lines()
            .map(|line| line.split(',').map(cell).collect())
            .collect();
        rows.sort_by_key(Value::to_string);
        rows.into()
    };
    match path.extension().unwrap().to_str().unwrap() {
        "json" => serde_json::from_slice(&fs::read(path).unwrap()).unwrap(),
        "csv" => sorted(&fs::read_to_string(path).unwrap()),
        _ => {
            let tables = query(path, "SELECT name FROM sqlite_master WHERE type = 'table'");
            let table = |name: &str| {
                (
                    name.to_owned(),
                    sorted(&query(path, &format!("SELECT * FROM {name}"))),
                )
            };
            tables.lines().skip(1).map(table).collect()
        }
    }
}

/// Sums of the same numbers in another order differ in their last digits.
#[track_caller]
fn assert_same(ours: &Value, theirs: &Value, place: &str) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            assert_eq!(ours.len(), theirs.len(), "{place}");
            for (key, value) in theirs {
                assert_same(&ours[key], value, &format!("{place}/{key}"));
            }
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            assert_eq!(ours.len(), theirs.len(), "{place}");
            ours.iter()
                .zip(theirs)
                .for_each(|(ours, theirs)| assert_same(ours, theirs, place));
        }
        _ => match ours.as_f64().zip(theirs.as_f64()) {
            Some((ours, theirs)) => assert!(
                (ours - theirs).abs() <= 1e-9 * theirs.abs(),
                "{place}: {ours} against {theirs}"
            ),
            None => assert_eq!(ours, theirs, "{place}"),
        },
    }
}

#[test]
#[ignore = "slow tier"]
fn the_summary_equals_the_real_tools_on_real_captures() {
    require!(RealData, MsprofAnalyze);
    for (name, file_count) in [
        ("alexnet-text-level1", 4),
        ("alexnet-db-level1", 1),
        ("pipeline-llm", 2),
    ] {
        let (directory, copy) = copy_of(name);
        let ours = run("convert --to cluster -o .", &[&copy]).expect_status(0);
        // The real tool reads no compressed file.
        Process::output_of(Command::new("gunzip").arg("-rq").arg(&copy));
        let mut real_tool = Command::new(settings::tool("msprof-analyze/bin/msprof-analyze"));
        Process::output_of(
            real_tool
                .args(["cluster", "-d", "capture", "-o", "."])
                .current_dir(directory.path()),
        );

        let mut theirs = entries(&directory.path().join("cluster_analysis_output"));
        theirs.retain(|path| path.is_file());
        assert_eq!(theirs.len(), file_count, "{theirs:?}");
        for path in theirs {
            let own = ours
                .directory()
                .join("cluster_analysis_output")
                .join(path.file_name().unwrap());
            assert_same(&content(&own), &content(&path), &path.to_string_lossy());
        }
        // The real tool's folder is not ours to replace.
        let over_theirs = format!("convert --to cluster -o {}", directory.path().display());
        run(&over_theirs, &[&copy])
            .expect_status(2)
            .expect_message("--force");
    }
}

#[test]
fn a_real_summary_is_reported_with_the_figures_of_its_table() {
    require!(RealData);
    let folder = real("cluster-16-ranks");
    let result = report(&folder);
    let table =
        fs::read_to_string(folder.join("cluster_analysis_output/cluster_step_trace_time.csv")).unwrap();

    assert_eq!(items(&result["ranks"]).len(), 16);
    for row in rows(&table).iter().filter(|row| row["Type"] == "rank") {
        let number = |column: &str| row[column].as_str().unwrap().parse::<f64>().unwrap();
        let step = &result["ranks"][number("Index") as usize]["steps"][0];
        assert!(
            (step["computing_us"].as_f64().unwrap() - number("Computing")).abs() < 1.0,
            "{step}"
        );
    }
    assert_eq!(culprit(&result), None);
    run("convert -o a.pftrace", &[&folder])
        .expect_status(1)
        .expect_message("the ranks' own captures");
}

#[test]
fn a_slow_rank_is_still_named_from_the_summary_and_by_compare() {
    require!(Root);
    let [healthy, slow] = ["", "--slow-rank 2 --slow-cause device"].map(|fault| {
        let job = harness::Job::trainer(&format!("--ranks 4 {fault}")).start();
        let outcome = Tracer::attach(&job, "--iterations 2").run().expect_status(0);
        job.finish();
        outcome
    });
    let summary = run("convert --to cluster -o .", &[&slow.file()]).expect_status(0);
    assert_eq!(report(summary.directory())["findings"][0]["rank"], 2);

    let compared = run(
        "compare --html c.html --csv c.csv",
        &[&healthy.file(), &slow.file()],
    )
    .expect_status(0);
    let page = fs::read_to_string(compared.directory().join("c.html")).unwrap();
    assert!(
        page.contains("What changed is that in B, rank 2 holds the others up"),
        "{}",
        compared.stdout
    );
    assert!(
        fs::read_to_string(compared.directory().join("c.csv"))
            .unwrap()
            .contains("\nkernels,")
    );
}

#[test]
fn an_export_keeps_every_column_of_an_imported_table() {
    require!(RealData);
    let exported = run("convert --to text -o .", &[&real(TEXT)]).expect_status(0);
    let columns = |folder: &Path| -> Vec<String> {
        let table = fs::read_to_string(folder.join(OUTPUT).join("kernel_details.csv")).unwrap();
        table.lines().next().unwrap().split(',').map(Into::into).collect()
    };
    let folder = &entries(exported.directory())[0];

    let lost: Vec<String> = columns(&real(TEXT))
        .into_iter()
        .filter(|name| !columns(folder).contains(name))
        .collect();
    assert_eq!(lost, [""; 0]);
    let [again, original] = [folder, &real(TEXT)].map(|path| report(path));
    for kind in ["idle_cores", "unbound_kernels", "unaligned_shapes"] {
        assert_eq!(
            kinds(&again).contains(&kind),
            kinds(&original).contains(&kind),
            "{kind}"
        );
    }
}
