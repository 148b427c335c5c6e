//! JSON as profilers leave it.

use std::fs;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tempfile::tempdir;
use tracer_analysis::model::{MICROSECOND, NoticeKind};

use super::files::*;
use super::{Summarized, summarize};

/// The file's name does not say that it is a trace.
fn summarize_folder_with(content: &[u8]) -> Result<Summarized> {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("rank0.json"), content).unwrap();
    summarize(directory.path())
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn spare_commas_an_open_list_and_late_events_are_complete() {
    let trace = kineto_trace(0, 0..3, 0);
    let events = trace["traceEvents"].to_string();
    let open_list = events.strip_suffix(']').unwrap();
    let late = format!(
        r#"{{"notes": "{}", "traceEvents": {events}}}"#,
        "n".repeat(100_000)
    );
    for content in [
        format!(r#"{{"traceEvents": {open_list},],}}"#).into_bytes(),
        open_list.into(),
        format!("{open_list},\n").into(),
        gzipped(open_list),
        gzipped(&late),
        late.into(),
    ] {
        let read = summarize_folder_with(&content).unwrap();
        assert_eq!(read.whole_steps(0), [0, 1, 2]);
        assert_eq!(read.notice_kinds(), []);
    }
}

#[test]
fn after_a_cut_the_result_is_incomplete_and_each_whole_step_has_all_its_work() {
    let in_order = kineto_trace(0, 0..5, 0);
    let mut by_track = in_order.clone();
    let events = by_track["traceEvents"].as_array_mut().unwrap();
    events.sort_by_key(|event| (event["cat"] == "kernel", event["tid"].as_i64()));
    let texts = [in_order, by_track].map(|trace| trace.to_string());
    for content in [texts[0].as_bytes(), texts[1].as_bytes(), &gzipped(&texts[0])] {
        let mut most_steps = 0;
        for length in (content.len() / 2..content.len() - 12).step_by(7) {
            let read = match summarize_folder_with(&content[..length]) {
                Ok(read) => read,
                Err(error) => {
                    assert_eq!(most_steps, 0, "{error:#}");
                    continue;
                }
            };
            assert!(read.notice_kinds().contains(&NoticeKind::CutOff) && !read.outcome.is_complete());
            for step in read.ranks[0].summary.whole_steps() {
                if let Some(computing) = step.computing {
                    assert_eq!(computing, 790 * MICROSECOND);
                    assert_eq!(step.communication, Some(100 * MICROSECOND));
                    most_steps = most_steps.max(read.whole_steps(0).len());
                }
            }
        }
        assert!(most_steps >= 3, "{most_steps}");
    }
}

#[test]
fn a_kernel_table_makes_up_for_the_work_that_a_cut_timeline_lacks() {
    let directory = tempdir().unwrap();
    let folder = directory.path().join("a_ascend_pt");
    let kernel = |start: i64| event("Add", "", STREAM, start..start + 20, json!({}));
    let events = vec![
        step_range(1, 0),
        step_range(2, STEP),
        kernel(10),
        kernel(STEP + 10),
    ];
    write_vendor_folder(&folder, 0, events);
    let timeline = folder.join("ASCEND_PROFILER_OUTPUT/trace_view.json");
    let text = fs::read_to_string(&timeline).unwrap();
    fs::write(&timeline, &text[..text.len() - 10]).unwrap();
    let table = "Step Id,Name,Start Time(us),Duration(us)\n1,Add,10,20\n2,Add,1010,20\n";
    fs::write(timeline.with_file_name("kernel_details.csv"), table).unwrap();

    let read = summarize(&folder).unwrap();
    assert_eq!(read.whole_steps(0), [1, 2]);
    assert_eq!(read.ranks[0].summary.kernels, 2);
    assert_eq!(read.notice_kinds(), [NoticeKind::CutOff]);
}
