//! How the timeline's ideas are spelled in the file, in both directions.

use crate::model::{Inferred, Name, Track};

/// Names in Perfetto's `metadata` table. The values are JSON.
pub const FORMAT_KEY: &str = "npu-trace.format";
/// The command that wrote the file.
pub const COMMAND_KEY: &str = "npu-trace.command";
pub const PROVENANCE_KEY: &str = "npu-trace.capture";
/// Followed by the rank's sequence id.
pub const RANK_KEY: &str = "npu-trace.rank.";
pub const ENDING_KEY: &str = "npu-trace.end";

/// The categories of the slice that stands for a unit: a step, or a stretch of time with no steps.
pub const STEP_CATEGORY: &str = "step";
pub const WINDOW_CATEGORY: &str = "window";

/// Annotations that the writer adds, and the reader takes away again.
pub mod annotation {
    use crate::model::{Name, name};

    pub const STEP: Name = name!("step");
    pub const INFERRED: Name = name!("inferred");
    /// How much later than measured a slice is drawn, so that its arrow does not point backwards.
    pub const SHIFTED: Name = name!("shifted_ns");
    pub const PARTIAL: Name = name!("partial");
    pub const MISSING: Name = name!("missing_device_records");
    pub const BUSY_UNTIL: Name = name!("device_busy_until");
}

/// Each side has an incremental clock of its own, since a unit's device work overlaps the next unit's host calls.
pub const HOST_CLOCK: u32 = 64;
pub const DEVICE_CLOCK: u32 = 65;

/// Under a process the Perfetto UI sorts tracks by name, whatever order is asked for. So the names sort as wanted.
pub const UNIT_TRACK: &str = "All steps";
/// A counter's name follows it.
pub const COUNTER_TRACK: &str = "System: ";
const HEALTH_TRACK: &str = "Capture health";

pub fn track_name(track: &Track) -> String {
    match track {
        Track::Health => HEALTH_TRACK.into(),
        Track::Thread { id, name } => format!("Host {id} {name}"),
        Track::Stream { device, id } => format!("NPU {device} stream {id}"),
        Track::Communicator(name) => format!("NPU collectives {name}"),
        Track::Other(name) => format!("Other: {name}"),
    }
}

pub fn parse_track(text: &str) -> Option<Track> {
    if text == HEALTH_TRACK {
        Some(Track::Health)
    } else if let Some(name) = text.strip_prefix("Other: ") {
        Some(Track::Other(Name::new(name)))
    } else if let Some(name) = text.strip_prefix("NPU collectives ") {
        Some(Track::Communicator(Name::new(name)))
    } else if let Some(rest) = text.strip_prefix("NPU ") {
        let (device, id) = rest.split_once(" stream ")?;
        Some(Track::Stream {
            device: device.parse().ok()?,
            id: id.parse().ok()?,
        })
    } else {
        let (id, name) = text.strip_prefix("Host ")?.split_once(' ')?;
        Some(Track::Thread {
            id: id.parse().ok()?,
            name: Name::new(name),
        })
    }
}

pub fn track_order(track: &Track) -> i32 {
    match track {
        Track::Health => 1,
        Track::Thread { .. } => 2,
        Track::Stream { .. } => 3,
        Track::Communicator(_) => 4,
        Track::Other(_) => 5,
    }
}

pub fn is_on_device(track: &Track) -> bool {
    matches!(track, Track::Stream { .. } | Track::Communicator(_))
}

pub fn inferred_text(
    Inferred {
        start,
        end,
        link,
        step,
    }: Inferred,
) -> Option<String> {
    let parts = [(start, "start"), (end, "end"), (link, "link"), (step, "step")];
    let words = parts
        .into_iter()
        .filter_map(|(is_inferred, word)| is_inferred.then_some(word));
    (start || end || link || step).then(|| words.collect::<Vec<_>>().join(", "))
}

pub fn parse_inferred(text: &str) -> Inferred {
    let has = |word| text.split(", ").any(|part| part == word);
    Inferred {
        start: has("start"),
        end: has("end"),
        link: has("link"),
        step: has("step"),
    }
}
