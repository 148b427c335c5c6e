//! `cargo xtask test`: from a fresh machine to the tests' results.

use std::env::consts::ARCH;

use anyhow::Result;

use crate::shell::{Run, cargo, heading, is_root};
use crate::{build, dist, ebpf, setup, variants, vm};

const END_TO_END: &str = "npu-trace-tests";

#[derive(clap::Args)]
pub struct Args {
    /// Also run the slow tier
    #[arg(long)]
    full: bool,

    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    setup::for_tests()?;
    if args.full {
        setup::for_slow_tests()?;
    }
    if args.filter.is_none() {
        ebpf::run(&ebpf::Args { check: true })?;
    }
    build::run()?;
    build::stand_in_for_torch(&setup::torch()?)?;
    variants::build()?;
    if args.full && args.filter.as_deref().is_none_or(|it| it.contains("packages")) {
        dist::run(&dist::Args::default())?;
    }

    let selection: Vec<&str> = args
        .full
        .then_some("--include-ignored")
        .into_iter()
        .chain(args.filter.as_deref())
        .collect();
    heading("Unit tests");
    let unit = cargo(&format!(
        "test --locked --no-fail-fast --workspace --exclude {END_TO_END} --"
    ))
    .args(&selection)
    .run();
    heading("End-to-end tests");
    unit.and(end_to_end(&selection)).and(if args.filter.is_none() {
        vm::for_tests(args.full)
    } else {
        Ok(())
    })
}

fn end_to_end(selection: &[&str]) -> Result<()> {
    // Each test runs a job and a tracer, whose timing means little on a machine that is overloaded.
    let mut tests = cargo(&format!(
        "test --locked --package {END_TO_END} -- --test-threads 2"
    ));
    if !is_root() {
        let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", ARCH.to_uppercase());
        tests.env(runner, "sudo --preserve-env");
    }
    tests.args(selection).run()
}
