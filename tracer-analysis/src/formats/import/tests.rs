//! A timeline that is read in parts must give what it gives when it is read at once.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::rank_stream::RankStream;
use super::source::{CaptureForm, ForeignCapture};
use crate::formats::content::Content;
use crate::formats::draft::Detail;
use crate::model::{Category, Notice, NoticeKind, Rank, Slice, StepData, key};

const STEPS: u64 = 40;
const STEP_MICROSECONDS: u64 = 250_000;
const KERNELS_PER_STEP: u64 = 100;
const PART_BYTES: u64 = 200 << 10;

struct Reading {
    rank: Rank,
    steps: Vec<StepData>,
    notices: Vec<Notice>,
}

/// The events of a job, one track after another. The kernel with each number runs `delay(number)` after its launch.
fn timeline(has_steps: bool, delay: impl Fn(u64) -> u64) -> Vec<Value> {
    let slice = |name: &str, pid, start: u64, length: u64, args| json!({"ph": "X", "name": name, "pid": pid, "tid": 1, "ts": start.to_string(), "dur": length, "args": args});
    let arrow = |phase, pid, time: u64, id| json!({"ph": phase, "cat": "async_npu", "id": id, "pid": pid, "tid": 1, "ts": time});
    let [mut operators, mut launches, mut kernels, mut arrows] = [const { Vec::new() }; 4];
    for number in 0..STEPS * KERNELS_PER_STEP {
        let start = 1_000_000 + number * STEP_MICROSECONDS / KERNELS_PER_STEP;
        if has_steps && number.is_multiple_of(KERNELS_PER_STEP) {
            let name = format!("ProfilerStep#{}", number / KERNELS_PER_STEP);
            operators.push(slice(&name, 1, start, STEP_MICROSECONDS - 1, json!({})));
        }
        let link = json!({"connection_id": number, "Task Type": "AI_CORE", "note": "算子"});
        let ran = start + delay(number);
        operators.push(slice("aten::mm", 1, start + 1, 50, json!({})));
        launches.push(slice("Node@launch", 2, start + 10, 5, link.clone()));
        kernels.push(slice("MatMul1", 3, ran, 900, link));
        arrows.extend([arrow("s", 1, start + 1, number), arrow("f", 3, ran, number)]);
    }
    let labels = [(1, "Python"), (2, "CANN"), (3, "Ascend Hardware")]
        .map(|(pid, name)| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
    [operators, labels.to_vec(), launches, kernels, arrows].concat()
}

fn reading(mut stream: RankStream) -> Reading {
    let steps = stream.by_ref().collect();
    let (rank, notices) = stream.finish().unwrap();
    Reading { rank, steps, notices }
}

fn read_in_parts(path: &Path) -> anyhow::Result<Reading> {
    capture(path).read_in_parts_of(PART_BYTES).map(reading)
}

fn capture(path: &Path) -> ForeignCapture {
    ForeignCapture {
        path: path.into(),
        form: CaptureForm::Json,
    }
}

/// Returns the reading in parts, and the one at once.
fn read_both_ways(content: &[u8]) -> (Reading, Reading) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace_view.json");
    fs::write(&path, content).unwrap();
    let whole = capture(&path).read_whole(Detail::Everything).unwrap().remove(0);
    (read_in_parts(&path).unwrap(), reading(whole))
}

/// The steps without the order of their slices, on which nothing depends.
fn unordered(steps: &[StepData]) -> Vec<(StepData, Vec<String>)> {
    let unordered = |step: &StepData| {
        let describe = |slice: &Slice| {
            let cause = slice.cause.map(|index| step.slices[index as usize].start);
            format!(
                "{:?}",
                (
                    &slice.name,
                    &slice.track,
                    slice.start,
                    slice.end,
                    &slice.args,
                    slice.inferred,
                    cause
                )
            )
        };
        let mut slices: Vec<String> = step.slices.iter().map(describe).collect();
        slices.sort();
        let outline = StepData {
            slices: Vec::new(),
            ..step.clone()
        };
        (outline, slices)
    };
    steps.iter().map(unordered).collect()
}

#[test]
fn work_that_runs_two_steps_late_stays_in_its_step_however_the_file_is_written() {
    let events = timeline(true, |_| 600_000);
    let list = serde_json::to_string(&events).unwrap();
    let object = json!({"before": [1, {"a": 2}], "traceEvents": events, "z": 1.5});
    let (before_name, after_name) = list.split_once("算").unwrap();
    for content in [
        list.clone().into_bytes(),
        serde_json::to_vec_pretty(&object).unwrap(),
        format!(
            "\u{feff}{}",
            list.trim_end_matches(']').replace("},{", "},,\r\n{")
        )
        .into_bytes(),
        [before_name.as_bytes(), b"\xcb\xe3", after_name.as_bytes()].concat(),
    ] {
        let (parts, whole) = read_both_ways(&content);

        assert_eq!(whole.steps.len() as u64, STEPS);
        assert!(unordered(&parts.steps) == unordered(&whole.steps));
        assert_eq!((parts.rank, parts.notices), (whole.rank, whole.notices));
    }
}

#[test]
fn each_part_of_a_folders_timeline_gets_its_rows_of_the_table_and_the_folders_rank() {
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("ASCEND_PROFILER_OUTPUT");
    fs::create_dir(&output).unwrap();
    let events = timeline(true, |_| 30_000);
    // A spreadsheet has saved it with a title, in another order, and with no end to its last line.
    let mut table =
        String::from("Kernels\r\nName;Start Time(us);Duration(us);Input Shapes;Note\r\nTotal;;9;;");
    for kernel in events.iter().rev().filter(|event| event["name"] == "MatMul1") {
        table += &format!(
            "\r\nMatMul1;{0};900;{0};\"a;\r\nb\"",
            kernel["ts"].as_str().unwrap()
        );
    }
    let path = output.join("trace_view.json");
    fs::write(&path, serde_json::to_vec(&events).unwrap()).unwrap();
    fs::write(output.join("kernel_details.csv"), table).unwrap();
    fs::write(directory.path().join("profiler_info_5.json"), "{}").unwrap();
    let folder = ForeignCapture {
        path: directory.path().into(),
        form: CaptureForm::Folder,
    };

    let stream = folder.read_in_parts(
        &path,
        Content::open(&path).unwrap(),
        PART_BYTES,
        Detail::Everything,
    );
    let parts = reading(stream.unwrap());
    let whole = reading(folder.read_whole(Detail::Everything).unwrap().remove(0));

    assert_eq!(parts.rank.rank, 5);
    assert!(
        parts.steps[9]
            .slices
            .iter()
            .any(|slice| slice.arg(key::INPUT_SHAPES).is_some())
    );
    assert!(unordered(&parts.steps) == unordered(&whole.steps));
    assert_eq!((parts.rank, parts.notices), (whole.rank, whole.notices));
}

#[test]
fn a_file_with_no_steps_gives_a_span_for_each_part_and_each_kernel_once() {
    let (parts, _) = read_both_ways(&serde_json::to_vec(&timeline(false, |_| 30_000)).unwrap());

    assert!(parts.steps.len() > 3);
    assert!(parts.steps.iter().all(|span| span.step.is_none()));
    assert!(
        parts
            .steps
            .array_windows()
            .all(|[span, next]| span.end == next.start)
    );
    let slices = parts.steps.iter().flat_map(|span| &span.slices);
    let linked_kernels =
        slices.filter(|slice| slice.category == Category::Kernel && slice.arg(key::OPERATOR).is_some());
    assert_eq!(linked_kernels.count() as u64, STEPS * KERNELS_PER_STEP);
    assert_eq!(parts.notices, []);
}

#[test]
fn work_that_is_counted_twice_because_no_arrow_shows_its_delay_gives_a_warning() {
    let mut events = timeline(
        true,
        |number| if number.is_multiple_of(2) { 100 } else { 300_000 },
    );
    events.retain(|event| event["cat"] != "async_npu");

    let (parts, whole) = read_both_ways(&serde_json::to_vec(&events).unwrap());

    let count = |reading: &Reading| reading.steps.iter().map(|step| step.slices.len()).sum::<usize>();
    assert_ne!(count(&parts), count(&whole));
    assert_eq!(parts.notices[0].kind, NoticeKind::PartsDiffer);
}

#[test]
fn damage_is_named_with_its_place() {
    let mut content = serde_json::to_vec(&timeline(true, |_| 100)).unwrap();
    content[1_500_000..1_504_096].fill(0);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();

    let error = format!("{:#}", read_in_parts(file.path()).err().unwrap());

    assert!(error.contains("the value at byte 1499"), "{error}");
}
