//! The command line: a file for each command, and what they share.

mod attach;
mod doctor;
mod progress;
mod quantities;
mod summary;
mod target;
mod terminal;

use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "npu-trace", version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Say what is being done; twice, also every probe and every hit
    #[arg(short, long, action = ArgAction::Count, global = true)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Trace a running trainer for a window of steps or time
    Attach(attach::Args),
    /// Check what works on this host and for a job, and say how to mend what does not
    Doctor(doctor::Args),
}

/// How a command went. Wrong usage, status 2, is reported by the parser.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Complete = 0,
    Failed = 1,
    Incomplete = 3,
}

pub fn main() -> ExitCode {
    std::panic::set_hook(Box::new(|panic| {
        terminal::error(&format!("internal error: {panic}\nThe job is not affected. Please report this."));
        std::process::exit(Status::Failed as i32);
    }));
    let cli = Cli::parse();
    terminal::start_logging(cli.verbose);
    let outcome = match cli.command {
        Command::Attach(args) => attach::run(args),
        Command::Doctor(args) => doctor::run(args),
    };
    let status = outcome.unwrap_or_else(|error| {
        terminal::error(&describe(&error));
        Status::Failed
    });
    ExitCode::from(status as u8)
}

/// Each link of an error's chain is a cause on its first line, and perhaps a remedy on the others.
/// The causes go on one line, and the remedies after it.
fn describe(error: &anyhow::Error) -> String {
    let texts: Vec<String> = error.chain().map(ToString::to_string).collect();
    let (causes, remedies): (Vec<&str>, Vec<&str>) =
        texts.iter().map(|text| text.split_once('\n').unwrap_or((text, ""))).unzip();
    let remedies = remedies.into_iter().filter(|remedy| !remedy.is_empty());
    remedies.fold(causes.join(": "), |text, remedy| format!("{text}\n{}", remedy.trim_end()))
}
