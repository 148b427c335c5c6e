//! Checks the names of every command's outputs, before the command does anything.

use std::path::Path;

use clap::ArgMatches;
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::formats::fs::is_same_file;
use tracer_analysis::model::Usage;

use super::headings::OUTPUT;
use crate::commands::overwrite::input_overwritten;

/// The ids of the arguments, in any command, that name a file or a directory to write.
const OUTPUT_ARGUMENTS: [&str; 11] = [
    "output",
    "anomalies",
    "detach",
    "html",
    "csv",
    "jsonl",
    "sqlite",
    "tensorboard",
    "save_inputs",
    "log_file",
    "dump_dir",
];
/// The ids of the arguments, in any command, that may name a file to read.
const INPUT_ARGUMENTS: [&str; 5] = ["captures", "symbols", "config", "hosts", "command"];

const COMPRESSED_EXTENSIONS: [&str; 7] = ["gz", "tgz", "zip", "tar", "zst", "xz", "bz2"];
const NON_TRACE_EXTENSIONS: [&str; 9] = [
    "json", "jsonl", "csv", "tsv", "xlsx", "db", "sqlite", "html", "htm",
];

/// The flag `--force`. A command only declares it, and [`prepare`] reads it.
#[derive(clap::Args)]
pub struct Force {
    /// Replace a file even if this command did not write it
    #[arg(long, help_heading = OUTPUT)]
    force: bool,
}

/// Declares which command writes this process's files, and checks the name of each output.
pub fn prepare(command: &str, arguments: &ArgMatches) -> Result<(), Usage> {
    let author = Author {
        command: command.into(),
        is_forced: matches!(arguments.try_get_one("force"), Ok(Some(true))),
    };
    author.declare();

    let inputs: Vec<&Path> = INPUT_ARGUMENTS
        .iter()
        .flat_map(|id| paths_of(arguments, id))
        .collect();
    for id in OUTPUT_ARGUMENTS {
        let option = format!("--{}", id.replace('_', "-"));
        for output in paths_of(arguments, id) {
            check_output(output, &option, &inputs)?;
        }
    }
    Ok(())
}

/// The values of an argument. There are none if the command does not have that argument.
fn paths_of<'a>(arguments: &'a ArgMatches, id: &str) -> Vec<&'a Path> {
    match arguments.try_get_raw(id) {
        Ok(Some(values)) => values.map(Path::new).collect(),
        _ => Vec::new(),
    }
}

fn check_output(output: &Path, option: &str, inputs: &[&Path]) -> Result<(), Usage> {
    if output == "-" {
        return Err(Usage::new(
            format!("{option} cannot write to standard output"),
            "Give it a name.",
        ));
    }
    if has_extension(output, &COMPRESSED_EXTENSIONS) && !output.is_dir() {
        return Err(Usage::new(
            format!(
                "{} names a compressed file, and npu-trace writes none",
                output.display()
            ),
            "Leave out that ending, and compress it afterwards.",
        ));
    }
    if output.is_file() && inputs.iter().any(|input| is_same_file(input, output)) {
        return Err(input_overwritten(output, option));
    }
    Ok(())
}

/// Whether the path has one of these extensions, in upper or lower case.
pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|actual| {
        extensions
            .iter()
            .any(|extension| actual.eq_ignore_ascii_case(extension))
    })
}

/// Refuses a name such as `x.csv` for a Perfetto trace, because no program would open that file.
pub fn check_name_of_trace(path: &Path, advice: &str) -> Result<(), Usage> {
    if has_extension(path, &NON_TRACE_EXTENSIONS) && !path.is_dir() {
        let text = format!(
            "{} would be a Perfetto trace, but its name is that of another format",
            path.display()
        );
        return Err(Usage::new(text, advice));
    }
    Ok(())
}
