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
mod tree;

pub use discovery::{Scope, Trainer};
pub use environment::Environment;
pub use maps::{MappedFile, Mapping, Maps};
pub use memory::{Bytes, Memory};
pub use process::{Process, Status};
pub use tree::Tree;
