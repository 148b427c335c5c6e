//! Detects kernels that MSPTI reports with the name and id of an earlier launch.
//!
//! MSPTI keeps a launch whose kernel it never saw, as at the end of a capture, under the task's 16-bit
//! number. When that number is used again, the old launch takes the new kernel's times, and the slot stays
//! one launch behind from then on.
//!
//! A stream runs its kernels in the order of their launches. So a kernel is mislabelled if its id is from an
//! earlier capture, or if it runs after kernels with much higher ids.

use foldhash::HashMap;
use tracer_analysis::model::Time;
use tracer_analysis::model::event::{Work, WorkKind};

use super::launch::{MAX_ID_DISORDER, StreamId};

#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
struct KernelStart {
    id: u64,
    start: Time,
}

/// Remembers the kernel with the highest id on each stream, to check later kernels against it.
#[derive(Default)]
pub struct MislabelDetector {
    highest: HashMap<StreamId, KernelStart>,
}

impl MislabelDetector {
    /// Takes note of `work`, and returns whether it is mislabelled. Ids up to `last_stale_id` are from
    /// earlier captures.
    pub fn check(&mut self, work: &Work, last_stale_id: u64) -> bool {
        if work.id == 0 || !matches!(work.kind, WorkKind::Kernel { .. }) {
            return false;
        }
        let highest = self.highest.entry(StreamId::of(work)).or_default();
        *highest = (*highest).max(KernelStart {
            id: work.id,
            start: work.start,
        });
        let is_out_of_order = highest.id - work.id > MAX_ID_DISORDER && work.start > highest.start;
        work.id <= last_stale_id || is_out_of_order
    }
}
