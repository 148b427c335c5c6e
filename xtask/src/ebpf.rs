//! `cargo xtask ebpf`: builds the BPF objects, which are committed so that the product builds on stable Rust.
//!
//! The objects must come out the same in any checkout. So source paths are remapped, and the symbol table, whose
//! local names hold hashes of such paths, plays no part in deciding whether an object is stale.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, heading};
use crate::{paths, setup};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Args {
    /// Change nothing, and fail if the committed objects are stale
    #[arg(long)]
    pub check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    setup::bpf_toolchain()?;
    for architecture in ARCHITECTURES {
        heading(&format!("Building the BPF programs for {architecture}"));
        cargo_for_bpf("build", architecture).run()?;
        let built = fs::read(target_directory(architecture).join(TARGET).join("release/tracer-ebpf"))?;
        let committed = format!("tracer/bpf/{architecture}.o");
        if !fs::read(&committed).is_ok_and(|bytes| bytes == built) {
            ensure!(!args.check, "{committed} is stale\nRun `cargo xtask ebpf`, and commit the result.");
            fs::write(committed, built)?;
        }
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    setup::bpf_toolchain()?;
    ARCHITECTURES
        .iter()
        .try_for_each(|it| cargo_for_bpf("clippy", it).args(["--", "--deny", "warnings"]).run())
}

fn cargo_for_bpf(subcommand: &str, architecture: &str) -> Command {
    let mut command = cargo(&format!("{subcommand} --release --locked --target {TARGET} -Z build-std=core"));
    command.arg("--target-dir").arg(target_directory(architecture)).current_dir("tracer-ebpf");
    command.env("RUSTC_BOOTSTRAP", "1");
    command.env("CARGO_ENCODED_RUSTFLAGS", format!("--cfg=bpf_target_arch=\"{architecture}\""));
    command
}

/// The architectures differ in a flag, so in one folder each would undo the other's build.
fn target_directory(architecture: &str) -> PathBuf {
    paths::target().join("ebpf").join(architecture)
}
