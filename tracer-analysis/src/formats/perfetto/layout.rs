//! The names and keys by which a trace stores the model. The writer and the reader share them.

use crate::model::{Category, Inferred, Name, Track};

/// The version is raised when a reader of the previous version would misread a file.
pub const FORMAT_VERSION: u32 = 1;

// These keys are names in Perfetto's `metadata` table. Their values are JSON.
pub const FORMAT_KEY: &str = "npu-trace.format";
/// The command that wrote the file.
pub const COMMAND_KEY: &str = "npu-trace.command";
pub const PROVENANCE_KEY: &str = "npu-trace.capture";
/// The rank's sequence id follows this key.
pub const RANK_KEY: &str = "npu-trace.rank.";
/// The same, after the rank's steps. It replaces the first description.
pub const AMENDED_RANK_KEY: &str = "npu-trace.amended-rank.";
pub const OUTCOME_KEY: &str = "npu-trace.end";
/// It follows the outcome and the tracks of the report, so a file that has it has those too.
pub const FINDINGS_KEY: &str = "npu-trace.findings";

/// The category of the slice that stands for a step.
pub const STEP_CATEGORY: &str = "step";
/// The category of the slice that stands for a span of time with no steps.
pub const WINDOW_CATEGORY: &str = "window";
/// The [`annotation::INFERRED`] of a step whose times are those of its device work.
pub const INFERRED_STEP: &str = "start, end";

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

/// Each side has an incremental clock of its own, since a step's device work overlaps the next step's host calls.
pub const HOST_CLOCK: u32 = 64;
pub const DEVICE_CLOCK: u32 = 65;

/// Under a process the Perfetto UI sorts tracks by name, whatever order is asked for. So the names sort as wanted.
pub const STEP_TRACK: &str = "All steps";
/// A counter's name follows this prefix.
pub const COUNTER_TRACK_PREFIX: &str = "System: ";
const HEALTH_TRACK: &str = "Capture health";

/// Whether a slice happened on the host or on the device.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Device,
}

impl Side {
    pub fn of(track: &Track) -> Self {
        match track {
            Track::Stream { .. } | Track::Communicator(_) => Self::Device,
            Track::Health | Track::Thread { .. } | Track::Other(_) => Self::Host,
        }
    }
}

/// The name of the slice that stands for a step.
pub fn step_name(number: Option<u64>) -> String {
    match number {
        Some(number) => format!("Step {number}"),
        None => "No step".into(),
    }
}

/// Undoes [`Category::name`].
pub fn parse_category(name: &str) -> Option<Category> {
    Category::ALL
        .into_iter()
        .find(|category| *category.name() == *name)
}

pub fn track_name(track: &Track) -> String {
    match track {
        Track::Health => HEALTH_TRACK.into(),
        Track::Thread { id, name } => format!("Host {id} {name}"),
        Track::Stream { device, id } => format!("NPU {device} stream {id}"),
        Track::Communicator(name) => format!("NPU collectives {name}"),
        Track::Other(name) => format!("Other: {name}"),
    }
}

/// Undoes [`track_name`].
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

/// A track's position under its process. The track of the steps has position 0.
pub fn track_order(track: &Track) -> i32 {
    match track {
        Track::Health => 1,
        Track::Thread { .. } => 2,
        Track::Stream { .. } => 3,
        Track::Communicator(_) => 4,
        Track::Other(_) => 5,
    }
}

/// Lists what was inferred about a slice, such as `start, link`. Returns `None` if nothing was.
pub fn inferred_text(inferred: Inferred) -> Option<String> {
    if inferred == Inferred::default() {
        return None;
    }
    let parts = [
        (inferred.start, "start"),
        (inferred.end, "end"),
        (inferred.link, "link"),
        (inferred.step, "step"),
    ];
    let words: Vec<&str> = parts
        .into_iter()
        .filter_map(|(is_inferred, word)| is_inferred.then_some(word))
        .collect();
    Some(words.join(", "))
}

/// Undoes [`inferred_text`].
pub fn parse_inferred(text: &str) -> Inferred {
    let has = |word| text.split(", ").any(|part| part == word);
    Inferred {
        start: has("start"),
        end: has("end"),
        link: has("link"),
        step: has("step"),
    }
}
