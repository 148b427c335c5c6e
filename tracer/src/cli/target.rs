//! The options about a job that every command which captures one shares.

use std::io::{self, IsTerminal};

use clap::builder::{NonEmptyStringValueParser, RangedI64ValueParser};

use super::terminal;
use crate::capture::{Job, OLD_MSPTI_COST};

pub fn pid_parser() -> RangedI64ValueParser<u32> {
    RangedI64ValueParser::new().range(1..=i32::MAX.into())
}

#[derive(clap::Args)]
pub struct TargetArgs {
    /// What ends a step instead of the optimizer: a record_function or mstx range, or a call of LIBRARY:SYMBOL
    #[arg(long, help_heading = "Job", value_name = "MARKER", value_parser = NonEmptyStringValueParser::new())]
    pub step_marker: Option<String>,

    /// On CANN 8, load libmspti although the job's own profiler then lacks host records until it restarts
    #[arg(long, help_heading = "Job")]
    pub allow_old_mspti: bool,
}

impl TargetArgs {
    /// Asks, if it matters and somebody is there to answer.
    pub fn allows_old_mspti(&self, job: &Job) -> bool {
        if self.allow_old_mspti
            || !(io::stdin().is_terminal() && io::stderr().is_terminal() && job.needs_consent())
        {
            return self.allow_old_mspti;
        }
        terminal::note(&format!("{OLD_MSPTI_COST}.\nWithout it, the trace has no kernels."));
        terminal::confirm("Load libmspti? (--allow-old-mspti says yes) [y/N] ")
    }
}
