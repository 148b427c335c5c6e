//! What a capture is asked for.

use crate::plan::catalogue::Row;
use crate::timeline::Time;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` is the next whole step, or for a timed window, now.
    pub start_step: Option<u64>,
    pub iterations: Option<u64>,
    pub duration: Option<Time>,
    /// A range's name, or `LIBRARY:SYMBOL`.
    pub step_marker: Option<String>,
    pub timeout: Option<Time>,
    pub level: u8,
    pub extra_probes: Vec<Row>,
    /// The share of a thread's time above which a probe is dropped. `None` keeps them all.
    pub overhead_budget: Option<f64>,
    pub no_agent: bool,
    /// The user accepts that loading the libmspti of CANN 8 cannot be undone.
    pub allow_old_mspti: bool,
}
