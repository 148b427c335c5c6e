//! Tests of whole reports, on steps that are built in memory.

mod advice;
mod builder;
mod critical_path;
mod false_alarms;
mod replays;
mod reports;
mod rl;
mod server_builder;
mod servers;
mod thresholds;
