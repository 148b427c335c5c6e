//! Who the job is and what it has mapped. Nothing here touches it, and nothing that it says is trusted.

pub mod cann;
pub mod discovery;
pub mod elf;
mod environment;
pub mod identity;
pub mod jobs;
mod maps;
mod memory;
mod pod_rank;
mod process;
mod rank_table;

pub use self::discovery::{Scope, Trainer};
pub use self::environment::Environment;
pub use self::maps::{MappedFile, Mapping, Maps};
pub use self::memory::{Bytes, Memory};
pub use self::process::{Process, Status};
