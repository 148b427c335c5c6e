//! The end-to-end tests: the real binary, with real uprobes and a real injection, on jobs that run on the stand-in.
//!
//! They are one program, so that they are linked once. Those marked `#[ignore = "slow tier"]` run under
//! `cargo xtask test --full`.

mod agent;
mod answers;
mod compatibility;
mod convert;
mod device;
mod diagnose;
mod engines;
mod errors;
mod files;
mod flood;
mod frameworks;
mod hang;
mod hosts;
mod interface;
mod interruptions;
mod language;
mod levels;
mod main_command;
mod manual;
mod memory;
mod monitor;
mod msmonitor;
mod open;
mod packages;
mod postmortem;
mod python_options;
mod ranks;
mod run;
mod safety;
mod sampling;
mod serving;
mod stacks;
mod summary;
mod support;
mod symbols;
mod tensors;
mod torch;
mod ui;
mod vendor_commands;
mod window;
