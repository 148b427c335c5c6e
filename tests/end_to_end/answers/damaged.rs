//! Re-saved and damaged files give the same result as clean ones, or a message that names the file and the cause.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use harness::require;

use super::*;

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn report_of(name: &str, content: &[u8]) -> Outcome {
    let directory = scratch_directory();
    fs::write(directory.path().join(name), content).unwrap();
    run("report --json", &[&directory.path().join(name)])
}

const TABLE: &str = "Step Id,Name,Accelerator Core,Start Time(us),Duration(us)
7,Add,AI_CORE,1736413972354621.125\t,10.5
7,hcom_allReduce__086_1_1,HCCL,1736413972354640.250\t,300.25
7,Mul,AI_CORE,1736413972354700.500\t,20.125
";

#[test]
fn a_table_that_was_saved_again_gives_the_same_report() {
    let clean = report_of("t.csv", TABLE.as_bytes()).expect_status(0).json();
    assert_eq!(clean["ranks"][0]["steps"][0]["overlapped_us"], 20.125);
    let each_line = |change: &dyn Fn(&str) -> String| TABLE.lines().map(change).collect::<String>();
    let texts = [
        format!("\u{feff}{}", TABLE.replace('\n', "\r\n")),
        TABLE.replace(',', ";").replace('.', ","),
        TABLE.replace('\t', "").replace(',', "\t"),
        format!("sep=,\n{}\n,,,,\n", TABLE.trim_end()),
        each_line(&|line| format!("note,{},\n", line.rsplit(',').collect::<Vec<_>>().join(","))),
        each_line(&|line| format!("\"{}\"\n", line.replace(',', "\",\""))),
    ];
    let utf16 = format!("\u{feff}{TABLE}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in texts
        .map(String::into_bytes)
        .into_iter()
        .chain([utf16, gzipped(TABLE.as_bytes())])
    {
        assert_eq!(
            report_of("t.csv", &bytes).expect_status(0).json(),
            clean,
            "{}",
            bytes.escape_ascii()
        );
    }
}

#[test]
fn a_file_that_cannot_give_the_same_is_refused_with_its_name_and_the_cause() {
    let packed = gzipped(TABLE.as_bytes());
    let cases: [(Vec<u8>, &str); 10] = [
        (Vec::new(), "it is empty"),
        (TABLE[..TABLE.len() - 20].into(), "cut off in line 4"),
        (packed[..packed.len() - 12].into(), "it is cut off"),
        (
            TABLE.replace("1736413972354621.125\t", "1.73641E+15").into(),
            "have been rounded",
        ),
        (
            TABLE.replace("10.5", "soon").into(),
            "line 2 has \"soon\" as its Duration(us)",
        ),
        (
            TABLE.replace("Duration(us)", "Length").into(),
            "no column Duration(us)",
        ),
        (
            br#"[{"ph": "X", "name": "a", "ts": 1, "dur"#.into(),
            "it is cut off",
        ),
        (
            format!(
                r#"[{{"ph": "X", "args": {{"a": {}{}}}}}]"#,
                "[".repeat(1 << 20),
                "]".repeat(1 << 20)
            )
            .into(),
            "limit",
        ),
        (
            [gzipped(b"["), gzipped(&vec![b' '; 1 << 20]).repeat(5000)].concat(),
            "limit",
        ),
        (
            [b"SQLite format 3\0" as &[u8], &[7; 4096]].concat(),
            "cut off or damaged",
        ),
    ];
    for (content, cause) in cases {
        report_of("mine.dat", &content)
            .expect_status(1)
            .expect_message("mine.dat")
            .expect_message(cause);
    }
}

#[test]
fn a_folder_whose_files_are_gzipped_gives_the_same_report() {
    require!(RealData);
    for name in [TEXT, DB] {
        let (_guard, copy) = copy_of(name);
        let clean = report(&copy);
        for path in entries(&copy.join(OUTPUT)) {
            fs::write(
                path.with_added_extension("gz"),
                gzipped(&fs::read(&path).unwrap()),
            )
            .unwrap();
            fs::remove_file(path).unwrap();
        }
        assert_eq!(report(&copy), clean);
    }
}

#[test]
fn a_cut_timeline_or_a_lost_rank_is_named_and_the_rest_is_used() {
    require!(RealData);
    let (_guard, copy) = copy_of("alexnet-text-level1");
    let output = copy.join("rank1_ascend_pt").join(OUTPUT);
    let timeline = fs::read(output.join("trace_view.json")).unwrap();
    fs::write(output.join("trace_view.json"), &timeline[..timeline.len() / 2]).unwrap();
    let cut = run("report --json", &[&copy])
        .expect_status(3)
        .expect_message("trace_view.json: it is cut off");
    assert_eq!(cut.json()["ranks"][1]["kernels"], 187);

    fs::remove_dir_all(output).unwrap();
    let lost = run("report --json", &[&copy])
        .expect_status(3)
        .expect_message("rank1_ascend_pt");
    assert_eq!(items(&lost.json()["ranks"]).len(), 1);
}
