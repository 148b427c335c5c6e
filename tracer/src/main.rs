//! The `npu-trace` program. Everything that it does is in the library.

use std::process::ExitCode;

use npu_trace::cli;

#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: cli::Allocator = cli::Allocator;

fn main() -> ExitCode {
    cli::main()
}
