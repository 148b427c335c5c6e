//! The report from the summaries that hosts send equals the report from all their traces, on real captures.

use std::path::PathBuf;

use tracer_analysis::analysis::{RankSummary, Report, Summary};
use tracer_analysis::merge::{HostOutline, Inputs, Selection, SummaryPlan, TraceWriter, merge, summarise};
use tracer_analysis::model::language::Bilingual;
use tracer_analysis::model::{CaptureOutcome, Provenance};
use tracer_analysis::render::report::{AnalysedCapture, json};

fn report_as_json(ranks: Vec<RankSummary>) -> String {
    let capture = AnalysedCapture {
        report: Bilingual::of(|| Report::of(&ranks)),
        ranks,
        outcome: CaptureOutcome::default(),
    };
    json(&capture, 20)
}

#[test]
fn each_real_capture_gives_the_same_report_in_both_ways() {
    let Some(folder) = std::env::var_os("NPU_TRACE_REAL_DATA").map(PathBuf::from) else {
        assert!(std::env::var_os("CI").is_none(), "NPU_TRACE_REAL_DATA is not set");
        return eprintln!("SKIPPED: NPU_TRACE_REAL_DATA is not set");
    };
    for name in [
        "alexnet-text-level1",
        "graph-mode",
        "pipeline-llm",
        "stage-imbalance",
    ] {
        let parts = Inputs::find(&[folder.join(name)], None)
            .unwrap()
            .into_parts()
            .unwrap();
        let mut writer =
            TraceWriter::streaming_to(Box::new(std::io::sink()), u64::MAX, &Provenance::default()).unwrap();
        let outcome = merge(&parts, &Selection::default())
            .unwrap()
            .write(&mut writer)
            .unwrap();
        let whole = writer.finish(outcome).unwrap().ranks;

        let outlines = parts
            .iter()
            .map(|part| (HostOutline::read(part).unwrap(), (0, i64::MAX / 4)));
        let plan = SummaryPlan::of(outlines.collect()).unwrap();
        let mut sent = Vec::new();
        for (part, offset) in parts.iter().zip(plan.offsets) {
            for RankSummary { rank, summary } in summarise(part, plan.steps.clone(), offset).unwrap() {
                let summary = Summary::unpack(&summary.pack().unwrap()).unwrap();
                sent.push(RankSummary { rank, summary });
            }
        }
        sent.sort_by_key(|summary| summary.rank.rank);

        let [sent, whole] = [sent, whole].map(report_as_json);
        assert_eq!(
            sent.lines()
                .zip(whole.lines())
                .find(|(sent, whole)| sent != whole),
            None,
            "{name}"
        );
        assert_eq!(sent.len(), whole.len(), "{name}");
    }
}
