//! How a capture ended, and what it lacks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::notice::Notice;
use super::time::Time;

/// The last record of a capture. A trace without one was cut off.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct CaptureOutcome {
    /// How many events each source dropped.
    pub lost: BTreeMap<String, u64>,
    /// What the capture missed, lost or guessed.
    pub notices: Vec<Notice>,
    /// What the capture cost the job.
    pub overhead: Overhead,
    /// How well the collectives match, in a trace of several ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collectives: Option<CollectiveMatching>,
    /// How each clock was corrected, in a trace of several hosts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clocks: Vec<HostClock>,
}

/// How many collectives could be matched across ranks. Each counts once, however many ranks have it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct CollectiveMatching {
    /// The collectives on which all their members agree.
    pub matched: u64,
    /// The collectives that a member lacks, or on which members disagree.
    pub unmatched: u64,
    /// The collectives seen on one rank only: the others were not traced, or it is at the edge of a timed window.
    pub alone: u64,
    /// The reason why the first unmatched collective did not match.
    pub example: Option<String>,
}

/// The correction that was applied to one host's times.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct HostClock {
    /// The name of the host.
    pub host: String,
    /// What was added to each time.
    pub offset_ns: Time,
    /// How wrong the offset may be.
    pub error_ns: Option<Time>,
    /// How the offset was found.
    pub basis: ClockBasis,
}

/// How the offset of a host's clock was found. The most reliable way is first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ClockBasis {
    /// The trace is on this host's clock.
    Reference,
    /// From the ends of collectives that the host shares with others.
    Collectives,
    /// From round trips over the connection to the host.
    Connection,
    /// No offset was found, so the host keeps its own clock.
    None,
}

/// An estimate of what the capture cost the job during the window. MSPTI's own cost is not known.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Overhead {
    /// How often the job hit a probe.
    pub probe_hits: u64,
    /// The share of its time that the most affected thread spent in probes.
    pub busiest_thread_share: f64,
    /// The number of probe hits and MSPTI records since the attach.
    pub events: u64,
}

impl CaptureOutcome {
    /// Adds the outcome of a part of the trace. Notices that differ only in their ranks become one.
    pub fn merge(&mut self, part: Self) {
        for (source, count) in part.lost {
            let sum = self.lost.entry(source).or_default();
            *sum = sum.saturating_add(count);
        }
        self.overhead.merge(part.overhead);
        self.clocks.extend(part.clocks);
        for notice in part.notices {
            let same = self
                .notices
                .iter_mut()
                .find(|known| known.says_the_same_as(&notice));
            match same {
                Some(known) => known.merge(notice),
                None => self.notices.push(notice),
            }
        }
    }

    /// Whether the capture has everything that was asked for.
    pub fn is_complete(&self) -> bool {
        self.notices.iter().all(|notice| !notice.incomplete)
    }
}

impl Overhead {
    fn merge(&mut self, other: Self) {
        self.probe_hits = self.probe_hits.saturating_add(other.probe_hits);
        self.events = self.events.saturating_add(other.events);
        self.busiest_thread_share = self.busiest_thread_share.max(other.busiest_thread_share);
    }
}
