//! Exporters: the outputs to which `monitor` and `tensors` send their messages.
//!
//! Each exporter has a thread and a queue of its own. An exporter that is slow or fails therefore loses only its own
//! messages, and those are counted. To add one, implement [`Exporter`] and pass it to [`Exporters::add`].

mod csv;
mod directory;
mod exporter;
mod health;
mod jsonl;
mod per_process;
mod prometheus;
mod queue;
mod set;
mod sqlite;
mod tensorboard;
#[cfg(test)]
mod tests;

pub use self::csv::{Csv, python_tuple};
pub use self::directory::{Directory, file_name_part};
pub use self::exporter::Exporter;
pub use self::health::ExporterHealth;
pub use self::jsonl::{Jsonl, Rotation};
pub use self::per_process::{FileFormat, PerProcess};
pub use self::prometheus::Prometheus;
pub use self::set::Exporters;
pub use self::sqlite::Sqlite;
pub use self::tensorboard::{RunsByKind, TensorBoard};
