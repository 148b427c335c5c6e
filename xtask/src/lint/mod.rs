//! `cargo xtask lint`. The C sources need no more than their build, which treats warnings as errors.

mod imports;

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{Run, cargo, command, heading};
use crate::{ebpf, paths, setup};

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

    heading("ruff and mypy");
    let linters = setup::python_linters()?;
    command(linters.join("ruff"), "check").run()?;
    command(linters.join("ruff"), "format --check").run()?;
    command(linters.join("mypy"), "--python-executable")
        .arg(setup::torch()?)
        .run()
}
