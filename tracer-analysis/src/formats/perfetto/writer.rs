//! Streams steps into a Perfetto trace.

use std::io::{self, Write};

use foldhash::HashSet;

use super::item::RankId;
use super::layout;
use super::overlay::{REPORT_GROUP, StoredFinding};
use super::packet_writer::{METADATA_SEQUENCE, PacketWriter};
use super::proto::{ProcessDescriptor, TrackDescriptor};
use super::sequence_writer::SequenceWriter;
use crate::model::{CaptureOutcome, Category, Name, Notice, Provenance, Rank, Slice, StepData, Time, Track};

const FIRST_RANK_SEQUENCE: u32 = METADATA_SEQUENCE + 1;
/// This is above any pid that Linux gives out.
const FIRST_MADE_UP_PID: u32 = 10_000_000;

/// Writes one Perfetto trace with any number of ranks.
pub struct PerfettoWriter<W: Write> {
    packets: PacketWriter<W>,
    /// One for each rank, in the order of their ids.
    sequences: Vec<RankSequence>,
    /// Perfetto joins processes that have the same pid, so each rank is drawn under a pid of its own.
    drawn_pids: HashSet<u32>,
    highest_rank: u32,
}

struct RankSequence {
    rank: u32,
    step_track_uuid: u64,
    writer: SequenceWriter,
}

impl<W: Write> PerfettoWriter<W> {
    /// Writes and flushes the head of the trace. `command` is the one that is writing it, such as `attach`.
    pub fn new(out: W, command: &str, provenance: &Provenance) -> io::Result<Self> {
        let mut packets = PacketWriter::new(out);
        packets.write_metadata(layout::FORMAT_KEY, &layout::FORMAT_VERSION)?;
        packets.write_metadata(layout::COMMAND_KEY, &command)?;
        packets.write_metadata(layout::PROVENANCE_KEY, provenance)?;
        packets.flush()?;
        Ok(Self {
            packets,
            sequences: Vec::new(),
            drawn_pids: HashSet::default(),
            highest_rank: 0,
        })
    }

    /// The Perfetto UI sorts processes by their titles, so the titles are padded for the highest expected rank.
    pub fn expect_rank(&mut self, rank: u32) {
        self.highest_rank = self.highest_rank.max(rank);
    }

    /// `start` should be about when the rank's first step starts. Earlier events cost more bytes.
    pub fn add_rank(&mut self, rank: &Rank, start: Time) -> io::Result<RankId> {
        let id = FIRST_RANK_SEQUENCE + self.sequences.len() as u32;
        let pid = if self.drawn_pids.insert(rank.pid) {
            rank.pid
        } else {
            FIRST_MADE_UP_PID + id
        };
        let process = ProcessDescriptor {
            pid: Some(pid as i32),
            name: Some(rank.title_among(self.highest_rank)),
        };
        let group = TrackDescriptor {
            process: Some(process),
            ..TrackDescriptor::default()
        };
        self.packets
            .write_metadata(&format!("{}{id}", layout::RANK_KEY), rank)?;
        let writer = SequenceWriter::start(&mut self.packets, id, group, start)?;
        self.sequences.push(RankSequence {
            rank: rank.rank,
            step_track_uuid: writer.add_step_track(&mut self.packets)?,
            writer,
        });
        Ok(RankId(id))
    }

    /// Stores a description that replaces a rank's first one. The rank's title stays.
    pub fn amend_rank(&mut self, RankId(id): RankId, rank: &Rank) -> io::Result<()> {
        self.packets
            .write_metadata(&format!("{}{id}", layout::AMENDED_RANK_KEY), rank)
    }

    /// A rank's steps must come in order, and must not overlap.
    pub fn write_step(&mut self, RankId(id): RankId, step: &StepData) -> io::Result<()> {
        let sequence = &mut self.sequences[(id - FIRST_RANK_SEQUENCE) as usize];
        sequence
            .writer
            .write_step(&mut self.packets, sequence.step_track_uuid, step)
    }

    /// Hands everything written so far to the file.
    pub fn flush(&mut self) -> io::Result<()> {
        self.packets.flush()
    }

    /// While steps wait to be written, the file is compressed less.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.packets.is_behind = is_behind;
    }

    /// How many bytes have been handed to the file.
    pub fn bytes_written(&self) -> u64 {
        self.packets.bytes_written()
    }

    /// Draws the notices that have a span on the ranks that they concern, and marks the trace as whole.
    pub fn finish(&mut self, outcome: &CaptureOutcome) -> io::Result<()> {
        for sequence in &mut self.sequences {
            let slices: Vec<Slice> = outcome
                .notices
                .iter()
                .filter(|notice| notice.ranks.is_empty() || notice.ranks.contains(&sequence.rank))
                .filter_map(notice_as_slice)
                .collect();
            sequence.writer.write_slices(&mut self.packets, &slices, None)?;
        }
        self.packets.write_metadata(layout::OUTCOME_KEY, outcome)?;
        self.packets.flush()
    }

    /// After [`Self::finish`], draws a report and records its findings.
    ///
    /// The Perfetto UI sorts processes by their number of slices before their titles. So the report is a group of its
    /// own, and leaves the order of the ranks as it is.
    pub fn write_report(&mut self, slices: &[Slice], findings: &[StoredFinding]) -> io::Result<()> {
        if let Some(start) = slices.iter().map(|slice| slice.start).min() {
            let id = FIRST_RANK_SEQUENCE + self.sequences.len() as u32;
            let group = TrackDescriptor {
                name: Some(layout::track_name(&Track::Other(REPORT_GROUP))),
                ..TrackDescriptor::default()
            };
            let mut sequence = SequenceWriter::start(&mut self.packets, id, group, start)?;
            sequence.write_slices(&mut self.packets, slices, None)?;
        }
        self.packets.write_metadata(layout::FINDINGS_KEY, &findings)?;
        self.packets.flush()
    }
}

fn notice_as_slice(notice: &Notice) -> Option<Slice> {
    let (start, end) = notice.span?;
    let name = Name::new(&notice.diagnostic.text);
    let mut slice = Slice::new(Category::Health, name, Track::Health, start, end);
    if let Some(advice) = &notice.diagnostic.advice {
        slice.set("advice".into(), Name::new(advice));
    }
    Some(slice)
}
