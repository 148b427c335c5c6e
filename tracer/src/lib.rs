//! Traces a running Ascend NPU training job. docs/architecture.md shows how the modules fit together.
//!
//! Tracing needs Linux. On macOS and Windows, only the commands that read and write files are built.

pub mod cli;
pub mod commands;

cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        pub mod capture;
        pub mod exporters;
        pub mod hosts;
        pub mod os;
        pub mod plan;
        pub mod sources;
        pub mod target;
        pub mod worker;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod testing;
