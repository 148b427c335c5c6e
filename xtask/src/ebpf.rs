//! `cargo xtask ebpf`: builds the BPF objects, which are committed so that the product builds on stable Rust.
//!
//! With one version of rustc and bpf-linker, they come out byte for byte the same in any checkout.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, heading};
use crate::{paths, setup};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const TARGET: &str = "bpfel-unknown-none";

/// The options of `cargo xtask ebpf`.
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
        let output_directory = target_directory(architecture).join(TARGET);
        let mut built = fs::read(output_directory.join("release/tracer-ebpf"))?;
        blank_checkout_hashes(&mut built);
        let committed = format!("tracer/bpf/{architecture}.o");
        if !fs::read(&committed).is_ok_and(|bytes| bytes == built) {
            ensure!(
                !args.check,
                "{committed} is stale\nRun `cargo xtask ebpf`, and commit the result."
            );
            fs::write(committed, built)?;
        }
    }
    Ok(())
}

/// LLVM calls unnamed constants `anon.HASH.N`, and the hash depends on where the checkout is.
fn blank_checkout_hashes(object: &mut [u8]) {
    const PREFIX: &[u8] = b"\0anon.";
    const DIGITS: usize = 32;
    for start in 0..object.len().saturating_sub(PREFIX.len() + DIGITS) {
        let (prefix, hash) = object[start..][..PREFIX.len() + DIGITS].split_at_mut(PREFIX.len());
        if prefix == PREFIX && hash.iter().all(u8::is_ascii_hexdigit) {
            hash.fill(b'0');
        }
    }
}

pub fn clippy() -> Result<()> {
    setup::bpf_toolchain()?;
    for architecture in ARCHITECTURES {
        cargo_for_bpf("clippy", architecture)
            .args(["--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}

fn cargo_for_bpf(subcommand: &str, architecture: &str) -> Command {
    let mut command = cargo(&format!(
        "{subcommand} --release --locked --target {TARGET} -Z build-std=core"
    ));
    command
        .arg("--target-dir")
        .arg(target_directory(architecture))
        .current_dir("tracer-ebpf");
    command.env("RUSTC_BOOTSTRAP", "1");
    command.env(
        "CARGO_ENCODED_RUSTFLAGS",
        format!("--cfg=bpf_target_arch=\"{architecture}\""),
    );
    command
}

/// The architectures differ in a flag, so in one folder each would undo the other's build.
fn target_directory(architecture: &str) -> PathBuf {
    paths::target().join("ebpf").join(architecture)
}
