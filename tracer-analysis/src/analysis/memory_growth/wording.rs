//! Describes a growth of memory for people.

use super::candidate::{Candidate, Outlook};
use super::reading::LimitId;
use super::trend::Trend;
use crate::model::metrics::{MemoryGrowth, MemoryKind, RankLabel};
use crate::model::quantity::{rough_time, size};
use crate::model::{Notice, NoticeKind, SECOND};

pub(super) fn growth(candidate: &Candidate) -> MemoryGrowth {
    let Candidate { kind, trend, .. } = *candidate;
    let outlook = candidate.outlook.as_ref();
    let subject = match kind {
        MemoryKind::Tensors => "the memory of its tensors",
        MemoryKind::Device => "the memory of its device, outside of torch_npu's allocator,",
        MemoryKind::Host => "its host memory",
        MemoryKind::Workers => "the host memory of its child processes",
        MemoryKind::Shared => "the host memory that it shares with other processes",
    };
    let seconds_observed = trend.duration as f64 / SECOND as f64;
    let consequence = outlook.map_or_else(
        || "the time left is not known, because the driver does not give the device's size".into(),
        |outlook| consequence(outlook, trend),
    );
    MemoryGrowth {
        kind,
        bytes_per_second: trend.bytes_per_second,
        seconds_observed,
        seconds_left: outlook.map(Outlook::seconds_left),
        text: format!(
            "{subject} has grown by {} for {}; {consequence}",
            rate(trend.bytes_per_second),
            rough_time(seconds_observed)
        ),
    }
}

fn consequence(outlook: &Outlook, trend: Trend) -> String {
    /// The other processes under a limit are mentioned if they make the rate this many times as high.
    const MIN_MENTIONED_FACTOR: f64 = 1.2;
    let owner = match &outlook.limit {
        None => "the device's",
        Some(LimitId::Host) => "the host's",
        Some(LimitId::ControlGroup(_)) => "the cgroup's",
    };
    let pace = if outlook.bytes_per_second > MIN_MENTIONED_FACTOR * trend.bytes_per_second {
        format!("at {} for all processes", rate(outlook.bytes_per_second))
    } else {
        "at this rate".into()
    };
    let left = rough_time(outlook.seconds_left());
    format!("{pace}, {owner} {} are full in {left}", size(outlook.total))
}

fn rate(bytes_per_second: f64) -> String {
    const MIN_BYTES_A_MINUTE: f64 = (16 << 20) as f64;
    let bytes_a_minute = 60.0 * bytes_per_second;
    if bytes_a_minute >= MIN_BYTES_A_MINUTE {
        format!("{} a minute", size(bytes_a_minute as u64))
    } else {
        format!("{} an hour", size((60.0 * bytes_a_minute) as u64))
    }
}

/// The notice of a growth that has just been found, with the next thing to do.
pub fn notice(label: &RankLabel, growth: &MemoryGrowth) -> Notice {
    let advice = match growth.kind {
        MemoryKind::Tensors => format!(
            "To find the lines that keep tensors, run on {}: npu-trace attach --pid {} --profile-memory",
            label.host, label.pid
        ),
        MemoryKind::Device => "Look for process groups or graphs that are made again and again, \
                               and for other processes in `npu-smi info`."
            .into(),
        MemoryKind::Host => "Look for a list or a cache that the training loop adds to, \
                             and save a checkpoint before the time is up."
            .into(),
        MemoryKind::Workers => {
            "Look for a cache in the dataset. Fewer workers, or persistent_workers=False, \
                                make the memory last longer."
                .into()
        }
        MemoryKind::Shared => {
            "Look at /dev/shm and at the other processes. A data loader's workers also copy \
                               each page of the dataset whose Python objects they read."
                .into()
        }
    };
    Notice::note(NoticeKind::MemoryGrows, growth.text.as_str())
        .with_advice(advice)
        .for_ranks([label.rank])
}
