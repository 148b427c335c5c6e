//! `cargo xtask`: everything that is done to this repository, a file for each command.

mod arch;
mod bench;
mod build;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod images;
mod install;
mod lint;
mod paths;
mod screenshot;
mod setup;
mod shell;
mod test;
mod variants;
mod vm;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(
    bin_name = "cargo xtask",
    about = "Builds, demonstrates, lints and tests npu-trace"
)]
enum Task {
    /// Measure what npu-trace costs, beside the alternatives and the targets
    Bench(bench::Args),
    /// Build target/release/npu-trace and the stand-in for CANN, with target/stand-in/bin/trainer
    Build,
    /// Start a job on the stand-in, trace two of its steps, and show the result
    Demo,
    /// Build the tarballs, debs, rpms, wheels and container images, in target/dist/
    Dist(dist::Args),
    /// Build the BPF objects in tracer/bpf/ from tracer-ebpf/
    Ebpf(ebpf::Args),
    /// Pack the binary and the stand-in as the container images of the Kubernetes tests, in target/images/
    Images,
    /// Check the format and the imports of the sources, run the linters, and compile for macOS and Windows
    Lint(lint::Args),
    /// Draw docs/trace.png again
    Screenshot,
    /// Install what the tests need; `test` does so too
    Setup,
    /// Install what is missing, build, and run the tests
    Test(test::Args),
    /// Run the end-to-end tests under QEMU, on aarch64 and on older kernels
    Vm(vm::Args),
}

fn main() -> Result<()> {
    std::env::set_current_dir(paths::repository())?;
    match Task::parse() {
        Task::Bench(args) => bench::run(&args),
        Task::Build => build::run(),
        Task::Demo => demo::run(),
        Task::Dist(args) => dist::run(&args),
        Task::Ebpf(args) => ebpf::run(&args),
        Task::Images => images::run(),
        Task::Lint(args) => lint::run(&args),
        Task::Screenshot => screenshot::run(),
        Task::Setup => setup::for_tests(),
        Task::Test(args) => test::run(&args),
        Task::Vm(args) => vm::run(&args),
    }
}
