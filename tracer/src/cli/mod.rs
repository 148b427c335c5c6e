//! The command line: flags, progress, printing and the exit status. The work itself is in [`crate::commands`].
//!
//! Each command has a file of its name, and so has each group of flags that several commands share.

// Some of the shared code is used only by commands that need Linux.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod alert_rule;
mod compare;
mod convert;
mod documents;
mod export_result;
mod headings;
mod open;
mod outputs;
mod postmortem;
mod program;
mod quantities;
mod report;
mod status;
mod stored_tensors;
mod summary;
mod terminal;
mod trace_selection;
mod vendor;
mod warnings;

cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        mod allocator;
        mod attach;
        mod capture;
        mod destination;
        mod diagnose;
        mod doctor;
        mod export;
        mod hang;
        mod host_selection;
        mod linux;
        mod list;
        mod manifest;
        mod monitor;
        mod progress;
        mod provenance;
        mod python;
        mod root;
        mod run;
        mod sampling;
        mod job_selection;
        mod tracing;
        mod tensors;

        pub use self::allocator::Allocator;
    } else {
        mod other_systems;
    }
}

pub use self::program::main;
