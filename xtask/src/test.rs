//! `cargo xtask test`: from a fresh machine to the tests' results.

use std::env::consts::ARCH;
use std::process::Command;

use anyhow::Result;

use crate::setup::python;
use crate::shell::{Run, cargo, heading, is_root};
use crate::{build, dist, ebpf, images, paths, setup, variants, vm};

const END_TO_END_PACKAGE: &str = "npu-trace-tests";
/// The slow tests with this in their names share out the cores, so no other test may run beside them.
const RUN_ALONE: &str = "::alone::";

/// The options of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Args {
    /// Run only the unit tests and the file-based tests, which need no root and no download
    #[arg(long, conflicts_with = "full")]
    quick: bool,

    /// Also run the slow tier
    #[arg(long)]
    full: bool,

    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    if args.quick {
        return run_quick_tier(args);
    }
    prepare(args)?;

    // Each part runs even if an earlier one fails.
    heading("Unit tests and file-based tests");
    let unit_result = unit_tests().args(selection(args)).run();
    heading("End-to-end tests");
    let end_to_end_result = run_end_to_end_tests(args);
    let vm_result = match args.filter {
        None => vm::for_tests(args.full),
        Some(_) => Ok(()),
    };
    unit_result.and(end_to_end_result).and(vm_result)
}

fn run_end_to_end_tests(args: &Args) -> Result<()> {
    // Each test runs a job and a tracer, whose timing means little on a machine that is overloaded.
    let mut in_pairs = end_to_end_tests(2);
    in_pairs.args(selection(args));
    if !args.full || args.filter.is_some() {
        return in_pairs.run();
    }
    let result = in_pairs.args(["--skip", RUN_ALONE]).run();
    result.and(end_to_end_tests(1).args(["--ignored", RUN_ALONE]).run())
}

fn run_quick_tier(args: &Args) -> Result<()> {
    heading("Unit tests and file-based tests");
    // A test that does not find its tool skips itself, except in CI. So the result is the same on every machine.
    unit_tests()
        .args(selection(args))
        .env("NPU_TRACE_TOOLS", paths::target().join("no-tools"))
        .env_remove("CI")
        .run()?;
    heading("SKIPPED: the unit tests that need downloaded tools, and the end-to-end tests");
    Ok(())
}

/// Installs and builds what the tests need.
fn prepare(args: &Args) -> Result<()> {
    setup::for_tests()?;
    if args.full {
        setup::for_slow_tests()?;
    }
    if args.filter.is_none() {
        ebpf::run(&ebpf::Args { check: true })?;
    }
    build::run()?;
    build::stand_in_for_torch(&python::torch()?)?;
    variants::build()?;
    if args.full {
        images::run()?;
    }
    let selects_packages = args
        .filter
        .as_deref()
        .is_none_or(|filter| filter.contains("packages"));
    if args.full && selects_packages {
        dist::run(&dist::Args::default())?;
    }
    Ok(())
}

/// The arguments that tell a test program which tests to run.
fn selection(args: &Args) -> Vec<&str> {
    let mut arguments = Vec::new();
    if args.full {
        arguments.push("--include-ignored");
    }
    arguments.extend(args.filter.as_deref());
    arguments
}

fn unit_tests() -> Command {
    cargo(&format!(
        "test --locked --no-fail-fast --workspace --exclude {END_TO_END_PACKAGE} --"
    ))
}

fn end_to_end_tests(threads: usize) -> Command {
    let mut tests = cargo(&format!(
        "test --locked --package {END_TO_END_PACKAGE} -- --test-threads {threads}"
    ));
    if !is_root() {
        let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", ARCH.to_uppercase());
        tests.env(runner, "sudo --preserve-env");
    }
    tests
}
