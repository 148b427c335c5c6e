//! The options of `npu-trace diagnose`.

use std::path::PathBuf;

use tracer_analysis::model::{MILLISECOND, Provenance, Time, Usage};

use crate::capture::CaptureOptions;
use crate::cli::headings::OUTPUT;
use crate::cli::job_selection::JobSelectionArgs;
use crate::cli::provenance::RecordedFlags;
use crate::cli::quantities::parse_time;
use crate::cli::sampling::DEFAULT_SAMPLE_RATE;
use crate::cli::tracing::TracingArgs;
use crate::sources::sampler::SamplingOptions;
use crate::sources::system::device::DeviceCounterGroup;
use crate::sources::system::host::HostCounterGroup;

const EXAMPLES: &str = "\
Examples:
  sudo npu-trace diagnose                the job on this host
  npu-trace diagnose --slurm-job 4711    also --hosts and --kube
  sudo npu-trace diagnose --tensors      also finds the layer of a NaN
  npu-trace diagnose slurm-4711.out      logs or captures, with no root

Exit status: 0 whatever the state, 1 failed, 2 wrong usage, 3 a host, a rank or some data is missing,
4 the job is slow, hung, diverging or dead, with --fail-on-finding.";

/// The same as the default of `attach`.
const OVERHEAD_BUDGET: f64 = 0.05;

/// The arguments of `diagnose`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Logs or captures. Together with a job, they are its console output
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,

    /// If the loss diverges, find the layer; this runs Python in the job
    #[arg(long, conflicts_with = "no_agent")]
    pub tensors: bool,

    /// Wait this long for a job that stands, or for a whole step [default: less than a minute]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub wait: Option<Time>,

    /// Load no agent into the job: the host side only
    #[arg(long, conflicts_with = "allow_old_mspti")]
    no_agent: bool,

    #[command(flatten)]
    pub selectors: JobSelectionArgs,

    #[command(flatten)]
    pub tracing: TracingArgs,

    /// A new or empty folder for the report and the trace [default: npu-trace-diagnosis-TIME]
    #[arg(short, long, help_heading = OUTPUT, value_name = "DIR")]
    pub output: Option<PathBuf>,

    /// Exit with status 4 if the job is slow, hung, diverging or dead
    #[arg(long, help_heading = OUTPUT)]
    pub fail_on_finding: bool,

    /// Print the result as JSON
    #[arg(long, help_heading = OUTPUT)]
    pub json: bool,
}

impl Args {
    pub fn reads_only_files(&self) -> bool {
        !self.paths.is_empty() && !self.selectors.names_any()
    }

    pub fn check(&self) -> Result<(), Usage> {
        let of_running_job = [
            ("--tensors", self.tensors),
            ("--wait", self.wait.is_some()),
            ("--no-agent", self.no_agent),
            ("--step-marker", self.tracing.step_marker.is_some()),
            ("--allow-old-mspti", self.tracing.allow_old_mspti),
        ];
        if let Some((flag, _)) = of_running_job
            .iter()
            .find(|(_, is_given)| *is_given && self.reads_only_files())
        {
            return Err(Usage::new(
                format!("{flag} needs a running job"),
                "Name it with --pid, --all, --hosts, --slurm-job or --kube.",
            ));
        }
        if self.no_agent && self.capture_options().needs_python() {
            return Err(Usage::new(
                "a Python function is marked through the agent",
                "Leave out --no-agent.",
            ));
        }
        Ok(())
    }

    /// Level 0, with everything that is sampled from outside and can explain a slow rank.
    pub fn capture_options(&self) -> CaptureOptions {
        CaptureOptions {
            step_marker: self.tracing.step_marker.clone(),
            overhead_budget: Some(OVERHEAD_BUDGET),
            no_agent: self.no_agent,
            allow_old_mspti: self.tracing.allow_old_mspti,
            sampled: SamplingOptions {
                stacks: true,
                rate: DEFAULT_SAMPLE_RATE,
                collections: Some(MILLISECOND),
                host: vec![
                    HostCounterGroup::Cpu,
                    HostCounterGroup::Memory,
                    HostCounterGroup::Disk,
                ],
                device: vec![DeviceCounterGroup::State],
                state_is_extra: true,
                ..SamplingOptions::default()
            },
            ..CaptureOptions::default()
        }
    }

    /// The flags with which `attach` would record the same.
    pub fn provenance(&self) -> Provenance {
        let mut flags = RecordedFlags::default();
        flags.value("level", Some(0));
        flags.value("step-marker", self.tracing.step_marker.as_ref());
        flags.switch("no-agent", self.no_agent);
        flags.switch("with-stack", true);
        flags.value("gc-detect-threshold", Some(1));
        flags.list("host-sys", ["cpu", "mem", "disk"]);
        flags.into_provenance()
    }
}
