//! Describes a growth of memory for people.

use super::candidate::{Candidate, Outlook};
use super::reading::LimitId;
use super::trend::Trend;
use crate::model::language::{phrase, tr};
use crate::model::metrics::{MemoryGrowth, MemoryKind, RankLabel};
use crate::model::quantity::{rough_time, size};
use crate::model::{Notice, NoticeKind, SECOND};

pub(super) fn growth(candidate: &Candidate) -> MemoryGrowth {
    let Candidate { kind, trend, .. } = *candidate;
    let outlook = candidate.outlook.as_ref();
    let subject = match kind {
        MemoryKind::Tensors => phrase("the memory of its tensors"),
        MemoryKind::Device => phrase("the memory of its device, outside of torch_npu's allocator,"),
        MemoryKind::Host => phrase("its host memory"),
        MemoryKind::Workers => phrase("the host memory of its child processes"),
        MemoryKind::Shared => phrase("the host memory that it shares with other processes"),
    };
    let seconds_observed = trend.duration as f64 / SECOND as f64;
    let consequence = outlook.map_or_else(
        || phrase("the time left is not known, because the driver does not give the device's size").into(),
        |outlook| consequence(outlook, trend),
    );
    MemoryGrowth {
        kind,
        bytes_per_second: trend.bytes_per_second,
        seconds_observed,
        seconds_left: outlook.map(Outlook::seconds_left),
        text: tr!(
            "{subject} has grown by {rate} for {time}; {consequence}",
            subject,
            rate = rate(trend.bytes_per_second),
            time = rough_time(seconds_observed),
            consequence
        ),
    }
}

fn consequence(outlook: &Outlook, trend: Trend) -> String {
    /// The other processes under a limit are mentioned if they make the rate this many times as high.
    const MIN_MENTIONED_FACTOR: f64 = 1.2;
    let owner = match &outlook.limit {
        None => phrase("the device's"),
        Some(LimitId::Host) => phrase("the host's"),
        Some(LimitId::ControlGroup(_)) => phrase("the cgroup's"),
    };
    let pace = if outlook.bytes_per_second > MIN_MENTIONED_FACTOR * trend.bytes_per_second {
        tr!(
            "at {rate} for all processes",
            rate = rate(outlook.bytes_per_second)
        )
    } else {
        phrase("at this rate").into()
    };
    let left = rough_time(outlook.seconds_left());
    tr!(
        "{pace}, {owner} {size} are full in {left}",
        pace,
        owner,
        size = size(outlook.total),
        left
    )
}

fn rate(bytes_per_second: f64) -> String {
    const MIN_BYTES_A_MINUTE: f64 = (16 << 20) as f64;
    let bytes_a_minute = 60.0 * bytes_per_second;
    if bytes_a_minute >= MIN_BYTES_A_MINUTE {
        tr!("{size} a minute", size = size(bytes_a_minute as u64))
    } else {
        tr!("{size} an hour", size = size((60.0 * bytes_a_minute) as u64))
    }
}

/// The notice of a growth that has just been found, with the next thing to do.
pub fn notice(label: &RankLabel, growth: &MemoryGrowth) -> Notice {
    let advice = match growth.kind {
        MemoryKind::Tensors => tr!(
            "To find the lines that keep tensors, run on {host}: npu-trace attach --pid {pid} --profile-memory",
            host = label.host,
            pid = label.pid
        ),
        MemoryKind::Device => phrase(
            "Look for process groups or graphs that are made again and again, \
                               and for other processes in `npu-smi info`.",
        )
        .into(),
        MemoryKind::Host => phrase(
            "Look for a list or a cache that the training loop adds to, \
                             and save a checkpoint before the time is up.",
        )
        .into(),
        MemoryKind::Workers => phrase(
            "Look for a cache in the dataset. Fewer workers, or persistent_workers=False, \
                                make the memory last longer.",
        )
        .into(),
        MemoryKind::Shared => phrase(
            "Look at /dev/shm and at the other processes. A data loader's workers also copy \
                               each page of the dataset whose Python objects they read.",
        )
        .into(),
    };
    Notice::note(NoticeKind::MemoryGrows, growth.text.as_str())
        .with_advice(advice)
        .for_ranks([label.rank])
}
