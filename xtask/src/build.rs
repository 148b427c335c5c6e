//! `cargo xtask build`: the product and the stand-in.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::shell::{Run, cargo, command, heading};
use crate::{paths, setup};

pub fn run() -> Result<()> {
    setup::compilers()?;
    if paths::given_tracer().is_none() {
        heading("Building npu-trace");
        cargo("build --release --locked --package npu-trace --target-dir")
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

/// Further arguments choose a variant, as tests/stand-in/README.md describes.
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
