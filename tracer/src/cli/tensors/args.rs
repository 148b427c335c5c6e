//! The options of `npu-trace tensors`.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::value_parser;
use tracer_analysis::model::Time;

use crate::cli::outputs::Force;
use crate::cli::quantities::parse_time;
use crate::cli::selectors::Selectors;
use crate::commands::tensors::{Measures, OPS, Rule, Settings, Start, bare};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace tensors --pid 1234 --iterations 20
  sudo npu-trace tensors --all --grads --activations --until-alert
  sudo npu-trace tensors --pid 1234 --alert turbulence=0.5 --tensorboard board
  sudo npu-trace tensors --pid 1234 --config monitor_config.json

It runs Python in the job, and removes every hook at its end.
Exit status: 0 done, whatever was found; 1 failed; 2 wrong usage; 3 a rank, a step or a tensor was not seen;
4 an anomaly, with --fail-on-finding.";
const WHAT: &str = "What to measure";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub selectors: Selectors,

    /// Start when this many steps have ended; -1, the default, is the next whole step
    #[arg(long, help_heading = "Window", value_name = "N", allow_negative_numbers = true, value_parser = parse_start)]
    start_step: Option<u32>,

    /// Start when this many have finished by the job's own count
    #[arg(
        long,
        help_heading = "Window",
        value_name = "N",
        conflicts_with = "start_step"
    )]
    at_step: Option<u32>,

    /// Sample this many steps [default: 1]
    #[arg(long, help_heading = "Window", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,

    /// Sample for a time instead
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, conflicts_with = "iterations")]
    pub duration: Option<Time>,

    /// Go on until the step with the first anomaly
    #[arg(long, help_heading = "Window")]
    pub until_alert: bool,

    /// Give up when no step has ended for this long
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, default_value = "10m")]
    pub timeout: Time,

    #[command(flatten)]
    measure: MeasureArgs,

    /// An msprobe Monitor file, in place of the options above. Edits take effect while it runs
    #[arg(long, help_heading = WHAT, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The folder for msprobe's CSV files [default: $MONITOR_OUTPUT_DIR, or monitor_output]
    #[arg(short, long, help_heading = "Output", value_name = "DIR")]
    pub output: Option<PathBuf>,

    /// Also write TensorBoard's event files
    #[arg(long, help_heading = "Output", value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,

    /// Also add to this database
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    pub sqlite: Option<PathBuf>,

    /// Keep the inputs of the first module that makes a NaN or an infinity; slow, and implies --activations
    #[arg(long, help_heading = "Output", value_name = "DIR", conflicts_with = "config")]
    pub save_inputs: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Exit with status 4 if there is an anomaly
    #[arg(long, help_heading = "Output")]
    pub fail_on_finding: bool,

    /// Print the result as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,
}

#[derive(clap::Args)]
#[group(conflicts_with = "config")]
struct MeasureArgs {
    /// Gradients, before and after reduction; the default
    #[arg(long, help_heading = WHAT)]
    grads: bool,

    /// The same, and those before reduction after each micro-batch
    #[arg(long, help_heading = WHAT)]
    micro_batches: bool,

    /// Weights, before and after the update
    #[arg(long, help_heading = WHAT)]
    weights: bool,

    /// Modules' inputs and outputs, and their gradients
    #[arg(long, help_heading = WHAT)]
    activations: bool,

    /// Adam's moments, the distributions of its update and ratio, and the gradient's agreement with the first moment
    #[arg(long, help_heading = WHAT)]
    optimizer: bool,

    /// What goes into and comes out of collectives, sends and receives
    #[arg(long, help_heading = WHAT)]
    collectives: bool,

    /// Entropy and largest weight, of modules whose first two inputs are the queries and the keys
    #[arg(long, help_heading = WHAT, value_name = "MODULES", value_delimiter = ',')]
    attention: Vec<String>,

    /// The order of their dimensions
    #[arg(long, help_heading = WHAT, value_name = "ORDER", requires = "attention", value_parser = ["s,b,h,d", "b,s,h,d"])]
    attention_order: Option<String>,

    /// Stable rank and kernel norm of these modules' weights, or with no list, of all matrices
    #[arg(long, help_heading = WHAT, value_name = "MODULES", value_delimiter = ',', num_args = 0..)]
    linear: Option<Vec<String>>,

    /// Show the modules, with the shapes of their inputs and outputs
    #[arg(long, help_heading = WHAT)]
    print_struct: bool,

    /// Write the Python stack of each module's first call
    #[arg(long, help_heading = WHAT)]
    stack_info: bool,

    /// The statistics [default: norm]
    #[arg(long, help_heading = WHAT, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(OPS))]
    ops: Vec<String>,

    /// Only these modules or parameters, with all below them, such as layers.7,embedding
    #[arg(long, help_heading = WHAT, value_name = "NAMES", value_delimiter = ',')]
    targets: Vec<String>,

    /// Sample one step in so many
    #[arg(long, visible_alias = "step-interval", help_heading = WHAT, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    interval: Option<u32>,

    /// Besides NaN and infinity: turbulence=0.5 for a rise over the history, nan=1e4 for any statistic above that
    #[arg(long, help_heading = WHAT, value_name = "RULE", value_delimiter = ',', value_parser = parse_rule)]
    alert: Vec<Rule>,
}

fn parse_start(text: &str) -> Result<u32, &'static str> {
    if text == "-1" {
        Ok(1)
    } else {
        text.parse()
            .ok()
            .filter(|it| *it > 0)
            .ok_or("expected 1 or more, as step 0 is under way")
    }
}

fn parse_rule(text: &str) -> Result<Rule, &'static str> {
    let (name, number) = text.split_once('=').unwrap_or((text, "inf"));
    match (
        name.to_lowercase().trim_start_matches("anomaly"),
        number.parse::<f64>(),
    ) {
        ("turbulence", Ok(share)) if share.is_finite() && share >= 0.0 => Ok(Rule::Turbulence(share)),
        ("nan", Ok(limit)) if limit >= 0.0 => Ok(Rule::Limit(limit)),
        _ => Err("expected a rule with its threshold, such as turbulence=0.5 or nan=1e4"),
    }
}

impl Args {
    pub fn start(&self) -> Start {
        self.at_step
            .map_or(Start::After(self.start_step.unwrap_or(1).into()), |step| {
                Start::At(step.into())
            })
    }

    /// Without `--config`.
    pub fn settings(&self) -> Settings {
        let (it, usual) = (&self.measure, Measures::default());
        let names = |list: &Vec<String>| {
            list.iter()
                .map(|it| bare(it.trim()))
                .filter(|it| !it.is_empty())
                .collect()
        };
        let (mut ops, save_inputs) = (Vec::new(), self.save_inputs.is_some());
        it.ops
            .iter()
            .for_each(|op| ops.extend((!ops.contains(op)).then(|| op.clone())));
        let mut measures = Measures {
            ops: if ops.is_empty() { usual.ops.clone() } else { ops },
            targets: names(&it.targets),
            weights: it.weights,
            grads: it.grads || it.micro_batches,
            micro_batches: it.micro_batches,
            forward: it.activations || save_inputs,
            backward: it.activations || save_inputs,
            save_inputs,
            moments: it.optimizer,
            updates: it.optimizer,
            direction: it.optimizer,
            collectives: if it.collectives {
                vec!["cc_pre", "cc_post"]
            } else {
                Vec::new()
            },
            attention: names(&it.attention),
            attention_order: it
                .attention_order
                .clone()
                .unwrap_or(usual.attention_order.clone()),
            linear: it.linear.as_ref().map(names),
            structure: it.print_struct,
            stacks: it.stack_info,
            ..usual
        };
        measures.grads |= measures.kinds().is_empty() && !it.print_struct && !it.stack_info;
        let count = self
            .iterations
            .or((self.duration.is_none() && !self.until_alert).then_some(1));
        Settings {
            measures,
            rules: it.alert.clone(),
            interval: it.interval.unwrap_or(1).into(),
            count,
            not_before: 0,
            ranks: Vec::new(),
        }
    }
}
