//! A trace as plain slices and arrows, decoded with Perfetto's own schema.

mod decode;
mod model;
mod processor;
mod slice;

use std::fs;
use std::path::Path;

pub use self::model::Trace;
pub use self::slice::Slice;
use crate::prerequisites::Prerequisite;

impl Trace {
    /// Decodes a trace file. Also asserts that Google's trace processor loads it without error, and finds the
    /// same in it.
    #[track_caller]
    pub fn load(path: &Path) -> Self {
        let bytes = fs::read(path).expect("the trace can be read");
        let may_be_cut = path.extension().is_some_and(|extension| extension == "partial");
        let packets = if may_be_cut {
            decode::whole_packets(&bytes)
        } else {
            &bytes
        };
        let mut trace = decode::decode(packets);
        if Prerequisite::TraceProcessor.is_met() {
            processor::assert_agrees(path, &trace);
        }
        trace.separate_overlay();
        trace
    }
}
