//! Who the job is and what it has mapped. Nothing here touches it, and nothing that it says is trusted.

pub mod cann;
pub mod elf;
mod environment;
pub mod identity;
mod maps;
mod process;
pub mod survey;

pub use environment::Environment;
pub use maps::{MappedFile, Mapping, Maps};
pub use process::{Process, Status};
