//! The layouts in which ranks can be exported.

/// Which of the vendor's profilers an export imitates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Ascend PyTorch Profiler's files, as CSV and JSON.
    Text,
    /// The same profiler's files, as SQLite.
    Db,
    /// msprof's timeline, database and tables.
    Msprof,
}
