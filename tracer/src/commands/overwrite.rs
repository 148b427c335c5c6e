//! Keeps a command from writing its output over one of its inputs.

use std::path::Path;

use anyhow::{Result, ensure};
use tracer_analysis::formats::authorship::{Author, has_written};
use tracer_analysis::formats::fs::is_same_file;
use tracer_analysis::formats::output::is_partial_of;
use tracer_analysis::model::Usage;

/// The error for an output that is also an input. `option` is the one with which the user named the output.
pub fn input_overwritten(path: &Path, option: &str) -> Usage {
    Usage::new(
        format!("{} is an input, and would be overwritten", path.display()),
        format!("Choose another name with {option}."),
    )
}

/// Refuses a name that must not be written, whether an input or another program's file has it.
///
/// Call it before the inputs are read, which can take minutes.
pub fn check_output<'a>(inputs: impl Iterator<Item = &'a Path>, output: &Path, option: &str) -> Result<()> {
    check_inputs_survive(inputs, output, option)?;
    Ok(Author::current().check(output)?)
}

/// It is an error if writing `output` would replace or remove an input.
///
/// Every file in a capture's folder counts as an input, except those that this command wrote.
pub(super) fn check_inputs_survive<'a>(
    inputs: impl Iterator<Item = &'a Path>,
    output: &Path,
    option: &str,
) -> Result<()> {
    let is_own = |path: &Path| has_written(&Author::current().command, path);
    let replaced_file = output
        .canonicalize()
        .ok()
        .filter(|path| path.is_file() && !is_own(path));
    for input in inputs {
        let holds_output = replaced_file
            .as_ref()
            .is_some_and(|file| input.canonicalize().is_ok_and(|folder| file.starts_with(folder)));
        ensure!(!holds_output, input_overwritten(output, option));

        let is_output = input.is_file() && is_same_file(input, output);
        // Finishing an output removes the partial files that killed runs of this command left beside it.
        let would_be_removed = is_partial_of(input, output) && is_beside(input, output) && is_own(input);
        ensure!(!is_output && !would_be_removed, input_overwritten(input, option));
    }
    Ok(())
}

/// Whether `file` is in the same directory as `other`.
fn is_beside(file: &Path, other: &Path) -> bool {
    is_same_file(file, &other.with_file_name(file.file_name().unwrap_or_default()))
}
