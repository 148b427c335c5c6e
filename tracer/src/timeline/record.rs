//! What a capture says about itself: whose it is, how it ended and what it lacks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Time;

/// How a capture was made.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Provenance {
    pub tool_version: String,
    /// By the option's long name.
    pub options: BTreeMap<String, String>,
}

/// One traced process.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rank {
    /// 0 for a process that names no rank.
    pub rank: u32,
    pub device: Option<u32>,
    pub host: String,
    pub pid: u32,
    /// The pid as the job sees it, which differs in a container.
    pub inner_pid: u32,
    /// By component, such as `CANN` or `torch`.
    pub versions: BTreeMap<String, String>,
}

impl Rank {
    pub fn title(&self) -> String {
        let device = self.device.map(|device| format!(" · npu:{device}")).unwrap_or_default();
        format!("rank {}{device} · {} · pid {}", self.rank, self.host, self.pid)
    }
}

/// The end-of-capture record. A trace without one was cut off.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Ending {
    /// How many events each source dropped.
    pub lost: BTreeMap<String, u64>,
    pub notices: Vec<Notice>,
    pub overhead: Overhead,
}

/// What the capture is estimated to have cost the job during the window. MSPTI's own cost is not known.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Overhead {
    pub probe_hits: u64,
    /// Of the time of the thread that paid most for those hits.
    pub busiest_thread_share: f64,
    /// Hits and MSPTI's records, from the attach on.
    pub events: u64,
}

impl Ending {
    pub fn is_complete(&self) -> bool {
        self.notices.iter().all(|notice| !notice.incomplete)
    }
}

/// Something missing, lost or guessed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Notice {
    /// A stable word for programs, such as `no_device_data`.
    pub kind: String,
    pub text: String,
    pub advice: Option<String>,
    /// Something that was asked for is not there.
    pub incomplete: bool,
    /// Where to draw it, unless the units show it already.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span: Option<(Time, Time)>,
}

impl Notice {
    pub fn remark(kind: &str, text: impl Into<String>) -> Self {
        Self { kind: kind.into(), text: text.into(), ..Self::default() }
    }

    pub fn missing(kind: &str, text: impl Into<String>) -> Self {
        Self { incomplete: true, ..Self::remark(kind, text) }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}
