//! The parts of the Python bridge that a capture can start, and which of them are running.

use std::collections::BTreeSet;

/// One feature of the bridge. Each starts, stops and fails by itself.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum BridgePart {
    /// Reports the job's own step count.
    Count,
    /// Marks the steps of an inference engine, and reports their batches.
    Engine,
    /// Reports the calls of the function that marks steps.
    Marker,
    Memory,
    Modules,
    Operators,
    /// Runs the vendor's profiler.
    Profiler,
    /// Reports the ends of steps, in a job whose optimizers take turns.
    Turns,
}

impl BridgePart {
    const ALL: [Self; 8] = [
        Self::Count,
        Self::Engine,
        Self::Marker,
        Self::Memory,
        Self::Modules,
        Self::Operators,
        Self::Profiler,
        Self::Turns,
    ];

    /// The part's name in the bridge's protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Engine => "engine",
            Self::Marker => "marker",
            Self::Memory => "memory",
            Self::Modules => "modules",
            Self::Operators => "operators",
            Self::Profiler => "profiler",
            Self::Turns => "turns",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|part| part.name() == name)
    }

    /// Whether the window depends on the part, so that its failure ends the capture.
    pub fn is_essential(self) -> bool {
        matches!(self, Self::Count | Self::Marker | Self::Profiler)
    }

    /// Whether the part is stopped once the window has closed. It then hands over what it still has.
    pub fn stops_with_window(self) -> bool {
        matches!(
            self,
            Self::Engine | Self::Memory | Self::Modules | Self::Operators
        )
    }
}

/// Which parts of the bridge are in use.
#[derive(Default)]
pub struct PartStates {
    /// The parts that have not yet confirmed that they have started or stopped.
    pub awaited: BTreeSet<BridgePart>,
    pub running: BTreeSet<BridgePart>,
}

impl PartStates {
    pub fn on_started(&mut self, part: BridgePart) {
        self.awaited.remove(&part);
        self.running.insert(part);
    }

    pub fn on_stopped(&mut self, part: BridgePart) {
        self.awaited.remove(&part);
        self.running.remove(&part);
    }

    pub fn is_in_use(&self, part: BridgePart) -> bool {
        self.awaited.contains(&part) || self.running.contains(&part)
    }

    /// Forgets all parts, and returns those that were in use.
    pub fn take_all(&mut self) -> BTreeSet<BridgePart> {
        let mut parts = std::mem::take(&mut self.awaited);
        parts.append(&mut self.running);
        parts
    }
}
