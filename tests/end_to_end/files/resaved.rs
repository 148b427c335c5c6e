//! Files that were edited or damaged, and names that are more than letters.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const MEMORY: &str = "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB)
PTA,1736413972354621.125\t,512,1024
PTA,1736413972354700.125\t,1024,2048
";

fn with_sidecar(name: &str, content: &str) -> Workspace {
    let workspace = Workspace::new();
    workspace.write("cap/kernel_details.csv", TABLE);
    workspace.write(&format!("cap/{name}"), content);
    workspace
}

#[test]
fn the_peak_of_memory_is_that_of_the_records() {
    for text in [
        format!("{MEMORY}Total,,1536,3072\n"),
        format!("{MEMORY},,1536,3072\n"),
        MEMORY.replace("1024,2048", "1024 MB,2GiB"),
    ] {
        let rank = &with_sidecar("memory_record.csv", &text).report("cap", 0)["ranks"][0];
        assert_eq!(
            [&rank["peak_allocated_bytes"], &rank["peak_reserved_bytes"]],
            [1u64 << 30, 2 << 30],
            "{text}"
        );
    }
    for (text, cause) in [
        (MEMORY.replace("2048", "much"), "line 3 has \"much\""),
        (
            MEMORY.replace("Total Allocated(MB)", "Used"),
            "no column Total Allocated(MB)",
        ),
    ] {
        with_sidecar("memory_record.csv", &text)
            .run("report cap")
            .expect_status(3)
            .expect_message(cause);
    }
}

#[test]
fn a_transfers_time_may_be_in_quotes() {
    let with_time = |time: &str| {
        let entry = format!(r#"{{"Communication Time Info": {{"Transit Time(ms)": {time}}}}}"#);
        with_sidecar(
            "communication.json",
            &format!(r#"{{"step7": {{"collective": {{"hcom_allReduce__086_1_1@86": {entry}}}}}}}"#),
        )
    };
    let clean = with_time("0.125").report("cap", 0);
    assert_ne!(with_time("null").report("cap", 0), clean);
    assert_eq!(with_time(r#""0.125""#).report("cap", 0), clean);
    with_time(r#""soon""#)
        .run("report cap")
        .expect_status(3)
        .expect_message("\"soon\" as its Transit Time(ms)");
}

#[test]
fn a_table_with_zeros_is_refused_and_one_with_a_control_character_or_totals_is_read() {
    let workspace = Workspace::with_table();
    let from = TABLE.find("hcom").unwrap();
    let to = TABLE.find("Mul").unwrap();
    workspace.write(
        "cap/kernel_details.csv",
        format!("{}{}{}", &TABLE[..from], "\0".repeat(to - from), &TABLE[to..]),
    );
    workspace
        .run("report cap")
        .expect_status(1)
        .expect_message("line 3 has zeros");

    workspace.write("odd.csv", TABLE.replace("Add", "A\x1b[2Jdd"));
    workspace.run("report odd.csv --html odd.html").expect_status(0);
    assert!(!workspace.read("odd.html").contains(&0x1b));

    workspace.write("summed.csv", format!("{TABLE}Total,,,,330.875\n"));
    assert_eq!(workspace.report("summed.csv", 0), workspace.report("t.csv", 0));
}

#[test]
fn names_like_formulas_come_back_from_an_export_as_they_were() {
    let workspace = Workspace::new();
    let event = |(nth, name)| {
        let args = serde_json::json!({ "Task Type": "AI_CORE" });
        serde_json::json!({ "ph": "X", "name": name, "pid": 1, "tid": 1, "ts": 100 * nth, "dur": 10 + nth, "args": args })
    };
    let label = serde_json::json!({ "ph": "M", "name": "process_name", "pid": 1, "args": { "name": "Ascend Hardware" } });
    let events: Value = ["=a", "+b", "-c", "@d", "'=e", "'f"]
        .into_iter()
        .enumerate()
        .map(event)
        .chain([label])
        .collect();
    workspace.write("a.json", events.to_string());
    workspace
        .run("convert a.json --to text -o export")
        .expect_status(0);
    assert_eq!(
        workspace.report("export --top 9", 0)["top_kernels"],
        workspace.report("a.json --top 9", 0)["top_kernels"]
    );
}

#[test]
fn chinese_names_keep_the_columns_in_line() {
    let workspace = Workspace::new();
    workspace.write(
        "t.csv",
        TABLE.replace("Add", "加法").replace("Mul", &"乘".repeat(40)),
    );
    let text = workspace.run("report t.csv").expect_status(0).stdout;
    let table: Vec<&str> = text
        .lines()
        .skip_while(|line| !line.starts_with("top kernels"))
        .take(3)
        .collect();
    let width = |line: &str| line.chars().count() + line.matches(['加', '法', '乘']).count();
    assert_eq!([width(table[1]), width(table[2])], [width(table[0]); 2], "{text}");
}

#[test]
fn too_little_memory_and_a_gzip_that_swells_end_with_advice() {
    let workspace = Workspace::new();
    let limited = |name: &str| {
        let wrapper = ["sh", "-c", r#"ulimit -v 400000; exec "$@""#, "sh"];
        workspace
            .enter(Tracer::new("report").arg(name).under(&wrapper))
            .run()
            .expect_status(1)
    };
    workspace.write("large.json", format!("[{}{{}}]", "{},".repeat(3 << 20)));
    limited("large.json")
        .expect_message("not enough memory")
        .expect_message("ulimit");

    // Each piece grows some 200 times.
    let mut piece = GzEncoder::new(Vec::new(), Compression::default());
    for nth in 0..1000 {
        write!(piece, "[{}{:1000}", nth * 7919 % 1009, "").unwrap();
    }
    workspace.write("swelling.json.gz", piece.finish().unwrap().repeat(2000));
    limited("swelling.json.gz").expect_message("times its size");
}
