//! What holds for the outputs of every command, checked before the command does anything.

use std::path::Path;

use clap::ArgMatches;
use tracer_analysis::formats::authorship::Author;
use tracer_analysis::merge::is_same_file;
use tracer_analysis::model::Usage;

/// The arguments that name a file or a directory to write.
const OUTPUTS: [&str; 8] = [
    "output",
    "html",
    "jsonl",
    "sqlite",
    "tensorboard",
    "save_inputs",
    "log_file",
    "dump_dir",
];
/// Those that may name a file to read.
const INPUTS: [&str; 5] = ["captures", "symbols", "config", "hosts", "command"];

const COMPRESSED: [&str; 7] = ["gz", "tgz", "zip", "tar", "zst", "xz", "bz2"];
const OTHER_FORMATS: [&str; 9] = [
    "json", "jsonl", "csv", "tsv", "xlsx", "db", "sqlite", "html", "htm",
];

#[derive(clap::Args)]
pub struct Force {
    /// Replace a file even if this command did not write it
    #[arg(long, help_heading = "Output")]
    force: bool,
}

pub fn prepare(command: &str, arguments: &ArgMatches) -> Result<(), Usage> {
    let is_forced = matches!(arguments.try_get_one("force"), Ok(Some(true)));
    Author {
        command: command.into(),
        is_forced,
    }
    .declare();

    let paths = |id: &str| {
        arguments
            .try_get_raw(id)
            .ok()
            .flatten()
            .into_iter()
            .flatten()
            .map(Path::new)
    };
    for (id, output) in OUTPUTS
        .into_iter()
        .flat_map(|id| paths(id).map(move |path| (id, path)))
    {
        let option = format!("--{}", id.replace('_', "-"));
        if output == "-" {
            return Err(Usage::new(
                format!("{option} cannot write to standard output"),
                "Give it a name.",
            ));
        } else if has_ending(output, &COMPRESSED) && !output.is_dir() {
            return Err(Usage::new(
                format!(
                    "{} names a compressed file, and npu-trace writes none",
                    output.display()
                ),
                "Leave out that ending, and compress it afterwards.",
            ));
        } else if output.is_file()
            && INPUTS
                .into_iter()
                .flat_map(paths)
                .any(|it| is_same_file(it, output))
        {
            return Err(input_overwritten(output, &option));
        }
    }
    Ok(())
}

pub fn input_overwritten(path: &Path, option: &str) -> Usage {
    Usage::new(
        format!("{} is an input, and would be overwritten", path.display()),
        format!("Choose another name with {option}."),
    )
}

/// In either case of letters.
pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| endings.iter().any(|it| own.eq_ignore_ascii_case(it)))
}

/// Nothing would open a Perfetto trace that is called `x.csv`.
pub fn check_name_of_trace(path: &Path, remedy: &str) -> Result<(), Usage> {
    if has_ending(path, &OTHER_FORMATS) && !path.is_dir() {
        let name = path.display();
        return Err(Usage::new(
            format!("{name} would be a Perfetto trace, which its name belies"),
            remedy,
        ));
    }
    Ok(())
}
