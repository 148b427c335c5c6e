//! `cargo xtask lint`. The C sources need no more than their build, which treats warnings as errors.

use anyhow::Result;

use crate::shell::{Run, cargo, command, heading};
use crate::{ebpf, setup};

pub fn run() -> Result<()> {
    heading("rustfmt");
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path tracer-ebpf/Cargo.toml").run()?;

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
