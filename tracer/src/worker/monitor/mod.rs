//! Monitors the trainers of one host continuously. docs/monitoring.md says what users see.
//!
//! Each rank has a capture that never ends. [`host_monitor`] receives the steps of all ranks. [`meter`] sums them up
//! for each interval, and [`history`] keeps the newest for the [`flight_recorder`], which decides when to write a
//! [`dump`].

mod deaths;
mod dump;
mod dump_files;
mod event;
mod flight_recorder;
mod handover;
mod history;
mod host_monitor;
mod interval;
mod meter;
mod rank;
mod request;
mod restart;
mod serving_meter;
mod settings;
mod slow_step;
#[cfg(test)]
mod testing;
mod trainer_watcher;
mod usual_times;

pub use self::request::MonitorHost;
pub use self::settings::{
    FlightRecorderSettings, LiveSettings, MonitorCommand, MonitorSettings, SlowStepRule, TrainerFilter,
};
