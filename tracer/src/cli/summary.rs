//! Prints the summary of a trace that has been written.

use tracer_analysis::merge::WrittenTrace;
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::render::summary;

use super::status::Status;
use super::terminal;
use super::warnings::Warnings;

/// Shows the notices that have not been shown, and then the summary.
pub fn show(trace: &WrittenTrace, warnings: &mut Warnings, as_json: bool) -> Status {
    warnings.names_ranks |= trace.ranks.len() > 1;
    warnings.add_all(&trace.outcome.notices);
    warnings.finish();

    if as_json {
        terminal::result(&summary::json(trace, trace.report()));
    } else {
        terminal::result(&in_chosen_language(|| {
            summary::text(trace, trace.report(), terminal::result_width())
        }));
    }
    Status::of(trace.outcome.is_complete())
}
