//! Parses the command line, and runs the command that it names.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use tracer_analysis::model::language::Language;

#[cfg(target_os = "linux")]
use super::linux as platform;
#[cfg(not(target_os = "linux"))]
use super::other_systems as platform;
use super::status::{Status, conclude, print_result};
use super::vendor::{self, Translation};
use super::{compare, convert, headings, open, outputs, postmortem, report, terminal};

const PROGRAM_NAME: &str = "npu-trace";

#[derive(Parser)]
#[command(name = PROGRAM_NAME, version, about, max_term_width = 100)]
#[command(after_help = format!("{}\n\n{}", platform::EXAMPLES, vendor::HELP))]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Say what is being done; twice, also every probe and every hit
    #[arg(short, long, action = ArgAction::Count, global = true)]
    verbose: u8,

    /// The language of verdicts, findings and advice: en or zh. JSON, warnings and errors stay English
    #[arg(long, global = true, value_name = "LANGUAGE", env = "NPU_TRACE_LANG", default_value = "en", value_parser = parse_language)]
    lang: Language,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Job(platform::JobCommand),
    /// Say which rank of a dead job failed first and why, from its logs
    Postmortem(Box<postmortem::Args>),
    /// Say where the time went, which rank is slow and why, in a trace or another profiler's capture
    Report(report::Args),
    /// Show a trace in the Perfetto UI, at a finding
    Open(open::Args),
    /// Say what changed between two runs, two ranks or two steps
    Compare(Box<compare::Args>),
    /// Merge traces or cut them, import other profilers' captures, and export to their formats
    Convert(convert::Args),
    #[command(flatten)]
    Support(platform::SupportCommand),
    /// Print the script that completes commands and options in a shell
    Completions { shell: Shell },
    /// Write the manual pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
}

/// The name of a locale is accepted too, such as `zh_CN.UTF-8`, and so is msprof-analyze's `cn`.
fn parse_language(text: &str) -> Result<Language, &'static str> {
    match text.to_lowercase().split(['_', '-', '.']).next() {
        Some("en" | "") => Ok(Language::English),
        Some("zh" | "cn" | "中文") => Ok(Language::Chinese),
        _ => Err("expected en or zh"),
    }
}

/// Runs the whole program.
pub fn main() -> ExitCode {
    ExitCode::from(platform::report_panics(parse_and_run))
}

fn parse_and_run() -> u8 {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let definition = definition();
    let translation = match vendor::translate(&words, &definition) {
        Ok(translation) => translation,
        Err(usage) => return conclude(Err(usage.into())),
    };
    if let Some(translation) = &translation {
        translation.show_notes();
        if translation.words().is_empty() {
            return conclude(Ok(Status::Complete));
        }
        words = [vec![PROGRAM_NAME.into()], translation.words()].concat();
    }
    let matches = match definition.try_get_matches_from(words) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => error.exit(),
        // clap returns the help and the version as errors too. They are results, and writing them can fail.
        Err(help) => {
            terminal::record_result_write(help.print());
            return conclude(Ok(Status::Complete));
        }
    };
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let Err(error) = prepare(&cli.command, &matches, translation.as_ref()) {
        return conclude(Err(error));
    }
    terminal::start_logging(cli.verbose);
    cli.lang.choose();

    let result = match cli.command {
        Command::Job(command) => return command.run(),
        Command::Postmortem(args) => postmortem::run(*args),
        Command::Report(args) => report::run(args),
        Command::Open(args) => open::run(args),
        Command::Compare(args) => compare::run(*args),
        Command::Convert(args) => convert::run(args),
        Command::Support(command) => command.run(),
        Command::Completions { shell } => print_result(&completions(shell)),
        Command::ManPages { directory } => write_manual(&directory),
    };
    conclude(result)
}

fn prepare(command: &Command, matches: &ArgMatches, translation: Option<&Translation>) -> Result<()> {
    if let Some(translation) = translation {
        translation.prepare()?;
    }
    if let Some((name, arguments)) = matches.subcommand() {
        outputs::prepare(name, arguments)?;
    }
    // A job that we start must inherit the limits and the signals as they are.
    if !matches!(command, Command::Job(command) if command.starts_job()) {
        platform::adjust_limits()?;
    }
    #[cfg(target_os = "linux")]
    if matches!(
        command,
        Command::Report(_) | Command::Compare(_) | Command::Convert(_)
    ) {
        super::allocator::keep_freed_memory();
    }
    Ok(())
}

/// All commands and flags, as clap describes them.
pub(super) fn definition() -> clap::Command {
    Cli::command().mut_subcommands(move_msmonitor_flags_last)
}

/// The help lists headings in the order of their first flags, and `mut_arg` moves a flag to the end.
fn move_msmonitor_flags_last(mut command: clap::Command) -> clap::Command {
    let ids: Vec<clap::Id> = command
        .get_arguments()
        .filter(|argument| argument.get_help_heading() == Some(headings::MSMONITOR))
        .map(|argument| argument.get_id().clone())
        .collect();
    for id in ids {
        command = command.mut_arg(id, |argument| argument);
    }
    command
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition(), PROGRAM_NAME, &mut script);
    String::from_utf8_lossy(&script).into()
}

fn write_manual(directory: &Path) -> Result<Status> {
    clap_mangen::generate_to(definition(), directory)
        .with_context(|| format!("cannot write into {}", directory.display()))?;
    Ok(Status::Complete)
}
