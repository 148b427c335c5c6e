//! Prints the result of a capture.

use tracer_analysis::analysis::Report;
use tracer_analysis::merge::WrittenTrace;
use tracer_analysis::render::summary::{json, text};

use super::warnings::Warnings;
use super::{Status, terminal};

/// Shows the notices that have not been shown, and then the summary.
pub fn show(recorded: &WrittenTrace, warnings: &mut Warnings, as_json: bool) -> Status {
    warnings.names_ranks |= recorded.ranks.len() > 1;
    recorded
        .outcome
        .notices
        .iter()
        .for_each(|notice| warnings.add(notice));
    warnings.finish();
    let report = Report::of(&recorded.ranks);
    terminal::result(&if as_json {
        json(recorded, &report)
    } else {
        text(recorded, &report, terminal::result_width())
    });
    Status::of(recorded.outcome.is_complete())
}
