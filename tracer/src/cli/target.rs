//! The options about a job that every command which captures one shares.

use std::io::{self, IsTerminal};

use clap::builder::NonEmptyStringValueParser;

use super::terminal;
use crate::capture::{OLD_MSPTI_COST, TracedProcess};
use crate::target::Trainer;

#[derive(clap::Args)]
pub struct TargetArgs {
    /// What ends a step instead of the optimizer: a record_function or mstx range, py:FUNCTION, or LIBRARY:SYMBOL
    #[arg(long, help_heading = "Job", value_name = "MARKER", value_parser = NonEmptyStringValueParser::new())]
    pub step_marker: Option<String>,

    /// On CANN 8, load libmspti although the job's own profiler then lacks host records until it restarts
    #[arg(long, help_heading = "Job")]
    pub allow_old_mspti: bool,
}

impl TargetArgs {
    /// Asks, if it matters for these trainers of this host and somebody is there to answer.
    pub fn allows_old_mspti(&self, trainers: &[Trainer]) -> bool {
        let matters = || {
            trainers
                .iter()
                .any(|trainer| TracedProcess::of(trainer).is_ok_and(|job| job.needs_consent()))
        };
        if self.allow_old_mspti || !(io::stdin().is_terminal() && io::stderr().is_terminal() && matters()) {
            return self.allow_old_mspti;
        }
        terminal::note(&format!(
            "{OLD_MSPTI_COST}.\nWithout it, the trace has no kernels."
        ));
        terminal::confirm("Load libmspti? (--allow-old-mspti says yes) [y/N] ")
    }
}
