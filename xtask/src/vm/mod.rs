//! `cargo xtask vm`: the end-to-end tests under QEMU, on Debian's kernels.
//!
//! A VM shows what the machine at hand cannot: another architecture, old verifiers, and probes without `uprobe_multi`.
//! One more VM runs the monitor's unit under [`systemd`].

pub mod image;
mod machine;
mod systemd;

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;

pub use self::machine::MACHINES;
use self::machine::Machine;
use crate::arch::Arch;
use crate::debian;
use crate::shell::heading;

/// Emulation is slow, so these are the tests that depend on the kernel or the architecture.
const TESTS: &[&str] = &[
    "levels::level_1_links_each_enqueue",
    "levels::every_kind_of_collective",
    "levels::exceptions_pass",
    "borrowing::a_running_thread_keeps",
    "torture::a_short_series_of_disruptions_harms_no_native_job",
    "containers::a_job_in_its_own_namespaces_is_traced_from_the_host",
];
/// These are left out of the one machine that every `cargo xtask test` boots. The first needs a quiet host.
const SLOW_TESTS: &[&str] = &[
    "main_command::the_two_steps_asked_for",
    "no_bpf::accumulation_exceptions_and_forks",
    "levels::level_2_shows_the_runtimes_calls",
    "levels::markers_match",
    "hang::native::a_rank_that_never_entered",
    "sampling::a_job_with_no_python",
    "borrowing::an_idle_thread_survives",
    "containers::a_job_in_its_own_namespaces_is_traced_from_inside",
    "containers::libraries_that_were_deleted",
    "job_faults::a_seccomp_filter_that_allows",
    "job_faults::a_seccomp_filter_that_kills",
];

/// The options of `cargo xtask vm`.
#[derive(clap::Args, Default)]
pub struct Args {
    /// The machines to boot [default: all]
    #[arg(value_name = "NAME", value_parser = PossibleValuesParser::new(MACHINES.iter().map(|machine| machine.name).chain([systemd::NAME])))]
    names: Vec<String>,

    /// Run the tests whose names contain this, instead of the usual ones; may be repeated
    #[arg(long = "test", value_name = "FILTER")]
    filters: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let is_named = |wanted: &str| args.names.iter().any(|name| name == wanted);
    let is_chosen = |machine: &&Machine| args.names.is_empty() || is_named(machine.name);
    ensure!(
        args.filters.is_empty() || !is_named(systemd::NAME),
        "--test does not apply to {}, which runs one script",
        systemd::NAME
    );
    let mut filters: Vec<&str> = args.filters.iter().map(String::as_str).collect();
    if filters.is_empty() {
        filters = [TESTS, SLOW_TESTS].concat();
    }
    let result = test_on(MACHINES.iter().filter(is_chosen), &filters);
    if is_named(systemd::NAME) || (args.names.is_empty() && args.filters.is_empty()) {
        return result.and(systemd::run());
    }
    result
}

/// Runs the part of `cargo xtask test`: on all machines, or on the first that needs no cross-compiling, which would
/// take ten minutes.
pub fn for_tests(all: bool) -> Result<()> {
    if all {
        run(&Args::default())
    } else {
        let native = MACHINES.iter().filter(|machine| machine.arch == Arch::HOST);
        test_on(native.take(1), TESTS)
    }
}

fn test_on<'a>(machines: impl Iterator<Item = &'a Machine>, filters: &[&str]) -> Result<()> {
    let mut failures = Vec::new();
    for machine in machines {
        let qemu = debian::qemu(machine.arch)?;
        let kernel = debian::kernel(machine.arch, machine.release)?;
        let initramfs = image::assemble(machine.arch, filters)?;
        heading(&format!("Booting {} on CPU {}", machine.name, machine.cpu));
        let started = Instant::now();
        match machine.boot(qemu, &kernel, &initramfs) {
            Ok(()) => heading(&format!("{} passed in {:.0?}", machine.name, started.elapsed())),
            Err(error) => failures.push(format!("{}: {error:#}", machine.name)),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
