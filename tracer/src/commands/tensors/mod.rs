//! `tensors`: statistics of a job's tensors.
//!
//! Each rank's Python computes the statistics. This command chooses the same steps on all ranks, checks the values
//! against the alert rules, and writes the files. `run.rs` is the place to start reading.

mod alignment;
mod config;
mod config_file;
mod files;
mod gaps;
mod observer;
mod rank;
mod rows;
mod run;
mod sampler;
mod samples;
mod saved_inputs;
mod settings;
#[cfg(test)]
mod tests;
mod training;
mod watch;
mod window;

pub use self::config_file::ConfigFile;
pub use self::observer::TensorObserver;
pub use self::run::{OutputPaths, PreparedRun, TensorOptions, TensorResult};
pub use self::sampler::TensorSampler;
pub use self::samples::TensorSamples;
pub use self::settings::{ATTENTION_ORDERS, Measurements, STATISTICS, TensorSettings, without_wrappers};
pub use self::training::{METRIC_NAMES, StepMetrics};
pub use self::watch::StopConditions;
pub use self::window::{Numbering, TensorWindow, WindowStart};
