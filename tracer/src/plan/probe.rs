//! A probed function, and the instructions in it at which the kernel places probes.

use std::sync::Arc;

use tracer_analysis::model::Name;
use tracer_analysis::model::event::{ExitSeen, ProbeRole};

use super::catalogue::CatalogueRow;
use super::code::ReturningBranch;

/// One function of a catalogue row, as found in one file.
#[derive(Debug)]
pub struct Probe {
    pub row: Arc<CatalogueRow>,
    pub name: Name,
    pub role: ProbeRole,
    pub exit: ExitSeen,
    pub ends_step: bool,
    /// An index into the plan's `files`.
    pub file: usize,
    /// The function's entry, and then each of its exits or its return probe.
    pub sites: Vec<Site>,
}

impl Probe {
    /// Whether this is one of the probes that see every operator go through the task queue.
    pub fn follows_operators(&self) -> bool {
        matches!(
            self.role,
            ProbeRole::Enqueue | ProbeRole::NameNext | ProbeRole::Operator
        ) && self.row.level > 0
    }
}

/// One instruction at which the kernel places a probe.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub kind: SiteKind,
    /// An index into the plan's `files`.
    pub file: usize,
    /// The instruction's offset in that file.
    pub offset: u64,
    /// The instruction's address in the process.
    pub address: u64,
    /// The kernel runs its instruction without a second trap.
    pub is_emulated: bool,
}

/// What a hit at a site means. Sites are attached in this order, so that no call is entered whose exit
/// would go unseen.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum SiteKind {
    /// The kernel's return probe, which is placed at the function's entry.
    ReturnProbe,
    /// A return instruction.
    Return,
    /// The last branch before a return instruction, where that is cheaper to probe.
    Branch(ReturningBranch),
    /// A jump out of the function, which may be a tail call.
    Jump,
    Entry,
}
