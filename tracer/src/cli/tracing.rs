//! The options about a job that every command which captures one shares.

use std::io::{self, IsTerminal};

use clap::builder::NonEmptyStringValueParser;

use super::headings::JOB;
use super::terminal;
use crate::capture::{OLD_MSPTI_COST, TracedProcess};
use crate::target::Trainer;

/// The flags that say how to treat the job.
#[derive(clap::Args)]
pub struct TracingArgs {
    /// What ends a step instead of the optimizer: a record_function or mstx range, py:FUNCTION, engine:NAME, or LIBRARY:SYMBOL
    #[arg(long, help_heading = JOB, value_name = "MARKER", value_parser = NonEmptyStringValueParser::new())]
    pub step_marker: Option<String>,

    /// On CANN 8, load libmspti although the job's own profiler then lacks host records until it restarts
    #[arg(long, help_heading = JOB)]
    pub allow_old_mspti: bool,
}

impl TracingArgs {
    /// Whether libmspti may be loaded into these trainers of this host even on CANN 8.
    ///
    /// Without the flag, the user is asked, if a trainer has that version and there is a terminal to answer on.
    pub fn allows_old_mspti(&self, trainers: &[Trainer]) -> bool {
        if self.allow_old_mspti {
            return true;
        }
        let can_ask = io::stdin().is_terminal() && io::stderr().is_terminal();
        if !can_ask || !trainers.iter().any(needs_consent) {
            return false;
        }
        terminal::note(&format!(
            "{OLD_MSPTI_COST}.\nWithout it, the trace has no kernels."
        ));
        terminal::confirm("Load libmspti? (--allow-old-mspti says yes) [y/N] ")
    }
}

fn needs_consent(trainer: &Trainer) -> bool {
    TracedProcess::of(trainer).is_ok_and(|process| process.needs_consent())
}
