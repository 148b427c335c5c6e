//! `cargo xtask build`: the product and the stand-in.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::shell::{Run, cargo, command, heading};
use crate::{paths, setup};

/// Cargo's options for a build that is optimised, but quick to repeat. Unlike variables, they do not reach the
/// second Cargo, which builds the agent.
pub const QUICK_RELEASE: &str =
    "--release --config profile.release.lto=false --config profile.release.incremental=true";
/// Cargo's options for the binary that users get, whose link-time optimisation takes minutes after every edit.
pub const FULL_RELEASE: &str = "--release";

pub fn run() -> Result<()> {
    product_and_stand_in(QUICK_RELEASE)
}

/// Leaves the binary at [`paths::tracer`].
///
/// Cargo keeps the files of each set of options under names of their own, so one kind of build does not undo the other.
pub fn product_and_stand_in(cargo_options: &str) -> Result<()> {
    setup::compilers()?;
    if paths::given_tracer().is_none() {
        heading("Building npu-trace");
        cargo(&format!(
            "build {cargo_options} --locked --package npu-trace --target-dir"
        ))
        .arg(paths::target())
        .run()?;
    }
    heading("Building the stand-in for CANN");
    make_stand_in(&paths::stand_in()).run()
}

/// Adds the libraries that only real torch_npu needs, which are generated from its imports.
pub fn stand_in_for_torch(python: &Path) -> Result<()> {
    make_stand_in(&paths::stand_in())
        .arg("torch")
        .arg(assignment("PYTHON", python))
        .run()
}

/// Returns the command that builds the stand-in. Further arguments choose a variant, as
/// tests/stand-in/README.md describes.
pub fn make_stand_in(out: &Path) -> Command {
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let mut make = command(
        "make",
        &format!("--silent --jobs {jobs} --directory tests/stand-in"),
    );
    make.arg(assignment("OUT", out));
    make
}

fn assignment(name: &str, path: &Path) -> OsString {
    let mut text = OsString::from(format!("{name}="));
    text.push(path);
    text
}
