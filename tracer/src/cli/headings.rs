//! The headings under which `--help` groups flags that are defined in several files.

pub const JOB: &str = "Job";
pub const WINDOW: &str = "Window";
pub const OUTPUT: &str = "Output";
/// Flags that exist so that msMonitor's command lines work unchanged. The help shows them last.
pub const MSMONITOR: &str = "In msMonitor's spelling";
