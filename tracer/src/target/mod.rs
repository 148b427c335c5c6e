//! Finds trainers and reads their processes. Nothing here changes a job, and nothing that is read from one is trusted.

mod candidate;
pub mod cann;
mod command_line;
pub mod consoles;
pub mod discovery;
pub mod elf;
pub mod engines;
mod environment;
mod exit_watch;
pub mod identity;
mod job_key;
pub mod jobs;
mod log_files;
mod maps;
mod memory;
mod pod_rank;
mod process;
mod rank_table;
mod rank_variables;
mod selection;
mod trainer;
mod trainer_hints;

pub use self::command_line::CommandLine;
pub use self::discovery::Scope;
pub use self::environment::Environment;
pub use self::exit_watch::{Exit, ExitWatch};
pub use self::log_files::{LogFiles, cann_log_folder};
pub use self::maps::{FileId, MappedFile, Mapping, Maps};
pub use self::memory::{Bytes, Memory};
pub use self::process::{Process, Status};
pub use self::trainer::{Controller, Trainer};
