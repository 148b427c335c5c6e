//! `npu-trace compare`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantNames;
use tracer_analysis::analysis::{Pairing, Section};
use tracer_analysis::merge::Selection;
use tracer_analysis::model::language::in_chosen_language;
use tracer_analysis::model::{RangeSet, Usage};
use tracer_analysis::render::comparison;

use super::documents::{self, DocumentArgs};
use super::quantities::parse_increase;
use super::status::Status;
use super::terminal;
use super::trace_selection::TraceSelectionArgs;
use super::warnings::Warnings;
use crate::commands::compare::{Compare, SideSource};

const DEFAULT_TOP_IN_TEXT: usize = 5;
const DEFAULT_TOP_IN_JSON_AND_HTML: usize = 20;

const EXAMPLES: &str = "\
Examples:
  npu-trace compare yesterday.pftrace today.pftrace --fail-above 5%
  npu-trace compare job.pftrace --rank-a 0 --rank-b 5
  npu-trace compare job.pftrace --step-a 10 --step-b 11
  npu-trace compare gpu.pt.trace.json.gz rank0_ascend_pt --by-shape --html changes.html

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

    /// List kernels or operators under other names, such as 'aten::rms_norm=npu::npu_rms_norm,A=B', or as a Python dictionary
    #[arg(long, alias = "op_name_map", value_name = "MAP", value_parser = parse_name_map)]
    name_map: Option<BTreeMap<String, String>>,

    /// Pair kernels and operators only if their inputs have the same shapes
    #[arg(long, alias = "use_input_shape")]
    by_shape: bool,

    /// Show only these lists, beside the parts of a step [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = section_parser())]
    sections: Vec<Section>,

    /// Exit with 4 if B's step is longer than A's by more than this, such as 5%
    #[arg(long, value_name = "PERCENT", value_parser = parse_increase)]
    fail_above: Option<f64>,

    /// How many changes of each kind to list [default: 5, and 20 in JSON and HTML]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    #[command(flatten)]
    documents: DocumentArgs,

    /// Print the comparison as JSON
    #[arg(long)]
    json: bool,
}

fn section_parser() -> impl TypedValueParser<Value = Section> {
    PossibleValuesParser::new(Section::VARIANTS).try_map(|name| name.parse::<Section>())
}

/// msprof-analyze takes the map as Python writes a dictionary of strings.
fn parse_name_map(text: &str) -> Result<BTreeMap<String, String>, &'static str> {
    const EXPECTED: &str = "expected NAME=NAME,NAME=NAME, or {'NAME': 'NAME'}";

    if text.trim_start().starts_with('{') {
        let as_json = serde_json::from_str(text).or_else(|_| serde_json::from_str(&text.replace('\'', "\"")));
        return as_json.map_err(|_| EXPECTED);
    }
    let parse_pair = |pair: &str| {
        let (from, to) = pair.split_once('=').ok_or(EXPECTED)?;
        let names = [from, to].map(|name| name.trim().to_owned());
        if names.iter().any(String::is_empty) {
            Err(EXPECTED)
        } else {
            Ok(names.into())
        }
    };
    text.split(',').map(parse_pair).collect()
}

pub fn run(args: Args) -> Result<Status> {
    let compare = args.request()?;
    let sides = compare.read()?;
    for side in &sides {
        Warnings::show_all(&side.outcome, side.ranks.len() > 1);
    }
    let mut compared = compare.judge(sides)?;
    if !args.sections.is_empty() {
        let is_wanted = |section: &Section| *section == Section::Breakdown || args.sections.contains(section);
        compared
            .comparison
            .update(|comparison| comparison.sections.retain(|(section, _)| is_wanted(section)));
    }

    if args.json {
        terminal::result(&comparison::json(
            &compared,
            args.top.unwrap_or(DEFAULT_TOP_IN_JSON_AND_HTML),
        ));
    } else {
        let top = args.top.unwrap_or(DEFAULT_TOP_IN_TEXT);
        terminal::result(&in_chosen_language(|| {
            comparison::text(&compared, top, terminal::result_width())
        }));
    }
    let top = args.top.unwrap_or(DEFAULT_TOP_IN_JSON_AND_HTML);
    documents::save(
        &compare.documents,
        || in_chosen_language(|| comparison::html(&compared, top)),
        || comparison::csv(&compared),
    )?;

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
            pairing: Pairing {
                name_map: self.name_map.clone().unwrap_or_default(),
                by_shape: self.by_shape,
            },
            documents: self.documents.documents()?,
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
