//! The options that choose ranks and steps of a capture that is read.

use tracer_analysis::merge::Selection;
use tracer_analysis::model::RangeSet;

/// The flags `--ranks` and `--steps`.
#[derive(clap::Args)]
pub struct TraceSelectionArgs {
    /// Only these ranks, such as 0,4-7
    #[arg(long, alias = "rank", value_name = "LIST")]
    pub ranks: Option<RangeSet>,

    /// Only these steps; of several traces, by their numbers once they are merged
    #[arg(long, alias = "step", value_name = "LIST")]
    pub steps: Option<RangeSet>,
}

impl From<TraceSelectionArgs> for Selection {
    fn from(args: TraceSelectionArgs) -> Self {
        Self {
            ranks: args.ranks,
            steps: args.steps,
        }
    }
}
