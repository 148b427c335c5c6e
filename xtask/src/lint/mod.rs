//! `cargo xtask lint`. The C sources need no more than their build, which treats warnings as errors.

mod imports;

use std::path::PathBuf;

use anyhow::Result;

use crate::setup::python;
use crate::shell::{Run, cargo, command, heading};
use crate::{ebpf, install, paths};

/// The systems on which the binary offers only the commands that read files.
const LAPTOP_TARGETS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// The options of `cargo xtask lint`.
#[derive(clap::Args)]
pub struct Args {
    /// Check only the imports, of this checkout or of the given one
    #[arg(long, value_name = "CHECKOUT")]
    imports: Option<Option<PathBuf>>,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(checkout) = &args.imports {
        return imports::check(checkout.as_deref().unwrap_or(paths::repository()));
    }

    heading("rustfmt");
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path tracer-ebpf/Cargo.toml").run()?;

    heading("Imports");
    imports::check(paths::repository())?;

    heading("clippy");
    cargo("clippy --locked --workspace --all-targets -- --deny warnings").run()?;
    ebpf::clippy()?;

    // Beside other crates, it would get features of its dependencies that it does not ask for.
    heading("tracer-analysis by itself");
    cargo("check --locked --package tracer-analysis").run()?;

    heading("macOS and Windows");
    check_laptop_targets()?;

    heading("ruff and mypy");
    let linters = python::linters()?;
    command(linters.join("ruff"), "check").run()?;
    command(linters.join("ruff"), "format --check").run()?;
    command(linters.join("mypy"), "--python-executable")
        .arg(python::torch()?)
        .run()
}

/// SQLite is left out, because its C code would need a compiler for each system.
fn check_laptop_targets() -> Result<()> {
    let mut check = cargo("check --locked --package npu-trace --bin npu-trace --no-default-features");
    for target in LAPTOP_TARGETS {
        install::rust_target(target)?;
        check.args(["--target", target]);
    }
    check.run()
}
