//! The diagnosis as a page, followed by the whole result that it rests on.

use maud::html;

use super::examined::ExaminedJob;
use super::text::answer;
use crate::model::language::phrase;
use crate::render::{hang, postmortem, report};

/// The columns to which the text of `hang` and `postmortem` is fitted.
const TEXT_WIDTH: usize = 120;
/// The rows of each table of a report.
const TOP: usize = 20;

/// One self-contained page.
pub fn page(job: &ExaminedJob, next: &str) -> String {
    let diagnosis = &job.diagnosis;
    let hang = job
        .hang
        .iter()
        .map(|(snapshot, hang)| hang::text(snapshot, hang, false, TEXT_WIDTH));
    let runs = job
        .run
        .iter()
        .map(|run| postmortem::text(std::slice::from_ref(&**run), 0, TEXT_WIDTH));
    let body = html! {
        p .aside { "npu-trace diagnose" }
        h1 .(diagnosis.state) { (phrase("State: ")) (phrase(&diagnosis.state.to_string())) }
        p { (diagnosis.text) }
        dl .answer {
            @for (label, value) in answer(job, TEXT_WIDTH).iter().skip(1) { dt { (label) } dd { (value) } }
            @if let Some(advice) = &diagnosis.advice { dt { (phrase("try")) } dd { (advice) } }
            dt { (phrase("next")) } dd { code { (next) } }
        }
        @match &job.capture {
            Some(capture) => (report::html_body(capture, TOP)),
            None => (report::html_notices(&job.outcome.notices)),
        }
        @for text in hang.chain(runs) { pre { (text) } }
    };
    report::html_document(&diagnosis.state.to_string(), &body)
}
