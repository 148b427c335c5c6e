//! `npu-trace compare`.

use std::path::PathBuf;

use anyhow::Result;
use tracer_analysis::merge::Selection;
use tracer_analysis::model::{RangeSet, Usage};
use tracer_analysis::render::comparison;

use super::quantities::parse_increase;
use super::status::Status;
use super::terminal;
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use crate::commands::compare::{Compare, SideSource};

const DEFAULT_TOP_IN_TEXT: usize = 5;
const DEFAULT_TOP_IN_JSON: usize = 20;

const EXAMPLES: &str = "\
Examples:
  npu-trace compare yesterday.pftrace today.pftrace --fail-above 5%
  npu-trace compare job.pftrace --rank-a 0 --rank-b 5
  npu-trace compare job.pftrace --step-a 10 --step-b 11
  npu-trace compare gpu.pt.trace.json.gz rank0_ascend_pt

Exit status: 0 done, 1 failed, 2 wrong usage, 3 a capture is incomplete, 4 B is slower than --fail-above allows.";

/// The arguments of `compare`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The baseline: anything that `report` takes
    #[arg(value_name = "A")]
    a: PathBuf,

    /// What to hold against it [default: other ranks or steps of A]
    #[arg(value_name = "B")]
    b: Option<PathBuf>,

    #[command(flatten)]
    both: TraceSelectionArgs,

    /// Only these ranks of A
    #[arg(long, value_name = "LIST", conflicts_with = "ranks")]
    rank_a: Option<RangeSet>,

    /// Only these ranks of B
    #[arg(long, value_name = "LIST", conflicts_with = "ranks")]
    rank_b: Option<RangeSet>,

    /// Only these steps of A
    #[arg(long, alias = "base_step", value_name = "LIST", conflicts_with = "steps")]
    step_a: Option<RangeSet>,

    /// Only these steps of B
    #[arg(
        long,
        alias = "comparison_step",
        value_name = "LIST",
        conflicts_with = "steps"
    )]
    step_b: Option<RangeSet>,

    /// Exit with 4 if B's step is longer than A's by more than this, such as 5%
    #[arg(long, value_name = "PERCENT", value_parser = parse_increase)]
    fail_above: Option<f64>,

    /// How many changes of each kind to list [default: 5, and 20 in JSON]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// Print the comparison as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let compare = args.request()?;
    let sides = compare.read()?;
    for side in &sides {
        Warnings::show_all(&side.outcome, side.ranks.len() > 1);
    }
    let compared = compare.judge(sides)?;

    if args.json {
        terminal::result(&comparison::json(
            &compared,
            args.top.unwrap_or(DEFAULT_TOP_IN_JSON),
        ));
    } else {
        let top = args.top.unwrap_or(DEFAULT_TOP_IN_TEXT);
        terminal::result(&comparison::text(&compared, top, terminal::result_width()));
    }

    let is_complete = compared.sides.iter().all(|side| side.outcome.is_complete());
    let has_regressed = compared.regression.is_some_and(|check| check.has_failed);
    Ok(Status::of(is_complete).or_finding(has_regressed))
}

impl Args {
    fn request(&self) -> Result<Compare, Usage> {
        let a = SideSource {
            path: self.a.clone(),
            selection: self.selection(self.rank_a.as_ref(), self.step_a.as_ref()),
        };
        let b = SideSource {
            path: self.b.as_ref().unwrap_or(&self.a).clone(),
            selection: self.selection(self.rank_b.as_ref(), self.step_b.as_ref()),
        };
        if self.b.is_none() && a.selection == b.selection {
            return Err(Usage::new(
                "there is nothing to hold A against",
                "Name a second capture, or use --rank-a and --rank-b, or --step-a and --step-b.",
            ));
        }
        Ok(Compare {
            a,
            b,
            limit: self.fail_above,
        })
    }

    /// One side's own ranks and steps, or else those that were given for both sides.
    fn selection(&self, ranks: Option<&RangeSet>, steps: Option<&RangeSet>) -> Selection {
        Selection {
            ranks: ranks.or(self.both.ranks.as_ref()).cloned(),
            steps: steps.or(self.both.steps.as_ref()).cloned(),
        }
    }
}
