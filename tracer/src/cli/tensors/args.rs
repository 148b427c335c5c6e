//! The options of `npu-trace tensors`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use tracer_analysis::analysis::tensors::{AlertRule, row_kind};
use tracer_analysis::model::Time;

use crate::cli::alert_rule::parse_rule;
use crate::cli::job_selection::JobSelectionArgs;
use crate::cli::outputs::Force;
use crate::cli::quantities::parse_time;
use crate::commands::tensors::{
    ATTENTION_ORDERS, ConfigFile, Measurements, OutputPaths, STATISTICS, StopConditions, TensorOptions,
    TensorSettings, WindowStart, without_wrappers,
};

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace tensors --pid 1234 --iterations 20
  sudo npu-trace tensors --all --grads --activations --until-alert
  sudo npu-trace tensors --pid 1234 --alert turbulence=0.5 --tensorboard board
  sudo npu-trace tensors --pid 1234 --config monitor_config.json

It runs Python in the job, and removes every hook at its end.
Exit status: 0 done, whatever was found; 1 failed; 2 wrong usage; 3 a rank, a step or a tensor was not seen;
4 an anomaly, with --fail-on-finding.";
const MEASURE_HEADING: &str = "What to measure";
/// msprobe's variable for its output folder, and its default.
const OUTPUT_VARIABLE: &str = "MONITOR_OUTPUT_DIR";
const DEFAULT_OUTPUT: &str = "monitor_output";
/// Step 0 is already under way when we attach.
const FIRST_WHOLE_STEP: u32 = 1;

/// The command line of `npu-trace tensors`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub selectors: JobSelectionArgs,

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
    iterations: Option<u64>,

    /// Sample for a time instead
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, conflicts_with = "iterations")]
    duration: Option<Time>,

    /// Go on until the step with the first anomaly
    #[arg(long, help_heading = "Window")]
    until_alert: bool,

    /// End a step when this Python function returns; such steps have no gradients
    #[arg(long, help_heading = "Window", value_name = "py:FUNCTION", value_parser = parse_marker, conflicts_with = "at_step")]
    step_marker: Option<String>,

    /// Give up when no step has ended for this long
    #[arg(long, help_heading = "Window", value_name = "TIME", value_parser = parse_time, default_value = "10m")]
    timeout: Time,

    #[command(flatten)]
    measure: MeasureArgs,

    /// An msprobe Monitor file, in place of the options above. Edits take effect while it runs
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The folder for msprobe's CSV files [default: $MONITOR_OUTPUT_DIR, or monitor_output]
    #[arg(short, long, help_heading = "Output", value_name = "DIR")]
    output: Option<PathBuf>,

    /// Also write TensorBoard's event files
    #[arg(long, help_heading = "Output", value_name = "DIR")]
    tensorboard: Option<PathBuf>,

    /// Also add to this database
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    sqlite: Option<PathBuf>,

    /// Also add a line of JSON for each tensor and step to this file
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    jsonl: Option<PathBuf>,

    /// Leave out a reduced gradient that an earlier rank of its data-parallel or tensor-parallel group has too
    #[arg(long, help_heading = "Output")]
    skip_duplicates: bool,

    /// Keep the inputs of the first module that makes a NaN or an infinity; slow, and implies --activations
    #[arg(long, help_heading = "Output", value_name = "DIR", conflicts_with = "config")]
    save_inputs: Option<PathBuf>,

    #[command(flatten)]
    force: Force,

    /// Exit with status 4 if there is an anomaly
    #[arg(long, help_heading = "Output")]
    pub fail_on_finding: bool,

    /// Print the result as JSON
    #[arg(long, help_heading = "Output")]
    pub json: bool,
}

// The options that msprobe's file replaces.
#[derive(clap::Args)]
#[group(conflicts_with = "config")]
struct MeasureArgs {
    /// Gradients, before and after reduction; the default, unless the job does not train
    #[arg(long, help_heading = MEASURE_HEADING)]
    grads: bool,

    /// The same, and those before reduction after each micro-batch
    #[arg(long, help_heading = MEASURE_HEADING)]
    micro_batches: bool,

    /// Weights, before and after the update
    #[arg(long, help_heading = MEASURE_HEADING)]
    weights: bool,

    /// Modules' inputs and outputs, and their gradients
    #[arg(long, help_heading = MEASURE_HEADING)]
    activations: bool,

    /// Adam's moments, the distributions of its update and ratio, and the gradient's agreement with the first moment
    #[arg(long, help_heading = MEASURE_HEADING)]
    optimizer: bool,

    /// What goes into and comes out of collectives, sends and receives
    #[arg(long, help_heading = MEASURE_HEADING)]
    collectives: bool,

    /// Entropy and largest weight, of modules whose first two inputs are the queries and the keys
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "MODULES", value_delimiter = ',')]
    attention: Vec<String>,

    /// The order of their dimensions
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "ORDER", requires = "attention", value_parser = ATTENTION_ORDERS)]
    attention_order: Option<String>,

    /// Stable rank and kernel norm of these modules' weights, or with no list, of all matrices
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "MODULES", value_delimiter = ',', num_args = 0..)]
    linear: Option<Vec<String>>,

    /// Show the modules, with the shapes of their inputs and outputs
    #[arg(long, help_heading = MEASURE_HEADING)]
    print_struct: bool,

    /// Show each place that starts a collective, with its tensors, its group and its stack
    #[arg(long, help_heading = MEASURE_HEADING)]
    print_collectives: bool,

    /// Write the Python stack of each module's first call
    #[arg(long, help_heading = MEASURE_HEADING)]
    stack_info: bool,

    /// The statistics [default: norm]
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(STATISTICS))]
    ops: Vec<String>,

    /// Only these modules or parameters, with all below them, such as layers.7,embedding
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "NAMES", value_delimiter = ',')]
    targets: Vec<String>,

    /// Sample one step in so many
    #[arg(long, visible_alias = "step-interval", help_heading = MEASURE_HEADING, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    interval: Option<u32>,

    /// Besides NaN and infinity: turbulence=0.5 for a rise over the history, nan=1e4 for any statistic above that
    #[arg(long, help_heading = MEASURE_HEADING, value_name = "RULE", value_delimiter = ',', value_parser = parse_rule)]
    alert: Vec<AlertRule>,
}

fn parse_start(text: &str) -> Result<u32, &'static str> {
    if text == "-1" {
        return Ok(FIRST_WHOLE_STEP);
    }
    match text.parse() {
        Ok(step) if step >= FIRST_WHOLE_STEP => Ok(step),
        _ => Err("expected 1 or more, as step 0 is under way"),
    }
}

fn parse_marker(text: &str) -> Result<String, &'static str> {
    let function = text.strip_prefix("py:").filter(|function| !function.is_empty());
    function
        .map(Into::into)
        .ok_or("expected a Python function, such as py:Model.predict")
}

impl Args {
    /// Reads msprobe's file, if one is given.
    pub fn options(&self) -> Result<TensorOptions> {
        let config_file = match &self.config {
            Some(path) => Some(ConfigFile::open(path, self.iterations, self.skip_duplicates)?),
            None => None,
        };
        let settings = match &config_file {
            Some(file) => file.settings(),
            None => self.settings_from_flags(),
        };
        let start = match self.at_step {
            Some(step) => WindowStart::AtJobStep(step.into()),
            None => WindowStart::AfterSteps(self.start_step.unwrap_or(FIRST_WHOLE_STEP).into()),
        };
        Ok(TensorOptions {
            settings,
            config_file,
            start,
            marker: self.step_marker.clone(),
            stop_conditions: StopConditions {
                duration: self.duration,
                until_alert: self.until_alert,
                no_step_timeout: self.timeout,
            },
            outputs: self.output_paths(),
        })
    }

    fn output_paths(&self) -> OutputPaths {
        let from_environment = std::env::var_os(OUTPUT_VARIABLE).map(PathBuf::from);
        OutputPaths {
            root: self
                .output
                .clone()
                .or(from_environment)
                .unwrap_or(DEFAULT_OUTPUT.into()),
            tensorboard: self.tensorboard.clone(),
            sqlite: self.sqlite.clone(),
            jsonl: self.jsonl.clone(),
            saved_inputs: self.save_inputs.clone(),
        }
    }

    fn settings_from_flags(&self) -> TensorSettings {
        let has_other_end = self.duration.is_some() || self.until_alert;
        let default_count = if has_other_end { None } else { Some(1) };
        TensorSettings {
            measurements: Measurements {
                skip_duplicates: self.skip_duplicates,
                ..self.measure.measurements(self.save_inputs.is_some())
            },
            rules: self.measure.alert.clone(),
            interval: self.measure.interval.unwrap_or(1).into(),
            step_count: self.iterations.or(default_count),
            not_before: 0,
            ranks: Vec::new(),
        }
    }
}

impl MeasureArgs {
    fn measurements(&self, save_inputs: bool) -> Measurements {
        let mut measurements = Measurements {
            targets: clean_names(&self.targets),
            weights: self.weights,
            grads: self.grads || self.micro_batches,
            micro_batches: self.micro_batches,
            forward: self.activations || save_inputs,
            backward: self.activations || save_inputs,
            save_inputs,
            moments: self.optimizer,
            updates: self.optimizer,
            direction: self.optimizer,
            attention: clean_names(&self.attention),
            linear: self.linear.as_deref().map(clean_names),
            structure: self.print_struct,
            stacks: self.stack_info,
            collective_sites: self.print_collectives,
            ..Measurements::default()
        };
        if !self.ops.is_empty() {
            measurements.ops = without_repeats(&self.ops);
        }
        if self.collectives {
            measurements.collectives = vec![row_kind::COLLECTIVE_INPUT, row_kind::COLLECTIVE_OUTPUT];
        }
        if let Some(order) = &self.attention_order {
            measurements.attention_order.clone_from(order);
        }
        if measurements.is_empty() {
            measurements.grads = true;
        }
        measurements
    }
}

fn clean_names(names: &[String]) -> Vec<String> {
    names
        .iter()
        .map(|name| without_wrappers(name.trim()))
        .filter(|name| !name.is_empty())
        .collect()
}

fn without_repeats(names: &[String]) -> Vec<String> {
    let mut unique = Vec::new();
    for name in names {
        if !unique.contains(name) {
            unique.push(name.clone());
        }
    }
    unique
}
