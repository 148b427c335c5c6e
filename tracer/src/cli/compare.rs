//! `npu-trace compare`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tracer_analysis::analysis::Comparison;
use tracer_analysis::merge::{Inputs, Selection};
use tracer_analysis::model::{Diagnostic, Notice, NoticeKind, RangeSet, Usage};
use tracer_analysis::render::comparison::{self, Side};

use super::selection::SelectionArgs;
use super::warnings::Warnings;
use super::{Status, terminal};

const EXAMPLES: &str = "\
Examples:
  npu-trace compare yesterday.pftrace today.pftrace --fail-above 5%
  npu-trace compare job.pftrace --rank-a 0 --rank-b 5
  npu-trace compare job.pftrace --step-a 10 --step-b 11
  npu-trace compare gpu.pt.trace.json.gz rank0_ascend_pt

Exit status: 0 done, 1 failed, 2 wrong usage, 3 a capture is incomplete, 4 B is slower than --fail-above allows.";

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
    both: SelectionArgs,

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
    #[arg(long, value_name = "PERCENT", value_parser = parse_limit)]
    fail_above: Option<f64>,

    /// How many changes of each kind to list [default: 5, and 20 in JSON]
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// Print the comparison as JSON
    #[arg(long)]
    json: bool,
}

fn parse_limit(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|it| it.is_finite() && *it >= 0.0);
    percent
        .map(|percent| percent / 100.0)
        .ok_or_else(|| "expected a percentage, such as 5%".into())
}

fn read_side<'a>(label: &str, path: &'a Path, cut: &Selection) -> Result<Side<'a>> {
    let (ranks, mut ending) = Inputs::find(&[path.into()], None)?.summarize(cut)?;
    ensure!(
        ranks.iter().any(|it| !it.summary.steps.is_empty()),
        "{} holds no step and no span of time",
        path.display()
    );
    ending
        .notices
        .iter_mut()
        .for_each(|notice| notice.diagnostic.text = format!("in {label}, {}", notice.diagnostic.text));
    Ok(Side {
        path,
        ranks,
        outcome: ending,
    })
}

fn has_steps(side: &Side) -> bool {
    side.ranks
        .iter()
        .any(|it| it.summary.whole_steps().next().is_some())
}

pub fn run(args: Args) -> Result<Status> {
    let cut = |ranks: Option<RangeSet>, steps: Option<RangeSet>| Selection {
        ranks: ranks.or(args.both.ranks.clone()),
        steps: steps.or(args.both.steps.clone()),
    };
    let cuts = [cut(args.rank_a, args.step_a), cut(args.rank_b, args.step_b)];
    if args.b.is_none() && cuts[0] == cuts[1] {
        bail!(Usage::new(
            "there is nothing to hold A against",
            "Name a second capture, or use --rank-a and --rank-b, or --step-a and --step-b."
        ));
    }
    let mut sides = [
        read_side("A", &args.a, &cuts[0])?,
        read_side("B", args.b.as_ref().unwrap_or(&args.a), &cuts[1])?,
    ];
    let stepless = sides
        .iter()
        .find(|side| !has_steps(side))
        .map(|side| side.path.display().to_string());
    if let Some(name) = &stepless {
        // Two whole runs can be held against each other, but not two windows of a length that the user chose.
        let is_whole_run =
            |side: &Side| !has_steps(side) && side.ranks.iter().all(|it| it.rank.imported.is_some());
        ensure!(
            args.fail_above.is_none() || sides.iter().all(is_whole_run),
            Diagnostic::new(format!(
                "{name} has no whole step, so --fail-above has no step time to judge"
            ))
            .with_advice("Capture steps, if need be with --step-marker.")
        );
        let text = format!("{name} has no whole step, so its figures are those of the whole capture");
        sides[1]
            .outcome
            .notices
            .push(Notice::note(NoticeKind::NoSteps, text));
    }
    sides
        .iter()
        .for_each(|side| Warnings::show_all(&side.outcome, side.ranks.len() > 1));

    let comparison = Comparison::of([&sides[0].ranks, &sides[1].ranks]);
    let ratio = comparison.step.ratio();
    ensure!(
        args.fail_above.is_none() || ratio.is_some(),
        Diagnostic::new("the step time of one side is not known, so --fail-above cannot judge")
            .with_advice("See the warnings.")
    );
    let gate = args.fail_above.zip(ratio).map(|(limit, ratio)| comparison::Gate {
        limit,
        has_failed: ratio > limit + 1e-12,
    });
    terminal::result(&match args.json {
        true => comparison::json(&sides, &comparison, gate, args.top.unwrap_or(20)),
        false => comparison::text(
            &sides,
            &comparison,
            gate,
            args.top.unwrap_or(5),
            terminal::result_width(),
        ),
    });
    Ok(match gate {
        Some(gate) if gate.has_failed => Status::Finding,
        _ => Status::of(sides.iter().all(|side| side.outcome.is_complete())),
    })
}
