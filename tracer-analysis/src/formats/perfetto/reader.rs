//! Reads a trace of npu-trace's, one step at a time.
//!
//! A file that was cut off gives its whole steps, and no [`TraceItem::Outcome`].

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};
use flate2::read::ZlibDecoder;
use foldhash::HashMap;
use prost::Message;

use super::item::{RankId, TraceItem};
use super::layout;
use super::overlay::StoredFinding;
use super::proto::{self, TracePacket, wire_type};
use super::sequence_reader::SequenceReader;
use crate::model::{Name, Track};

/// This is far above what the writer makes. It bounds what a damaged file can make us allocate.
const MAX_PACKET_BYTES: u64 = 64 << 20;
const NOT_OURS: &str = "this is not a trace written by npu-trace";

/// An iterator over the items of a trace. It ends after the first error.
pub struct TraceReader<R> {
    file: R,
    /// What is left of the chunk that is being read.
    chunk: io::Cursor<Vec<u8>>,
    command: Option<String>,
    findings: Option<Vec<StoredFinding>>,
    drawn_pids: HashMap<RankId, i32>,
    has_version: bool,
    has_failed: bool,
    tracks_by_uuid: HashMap<u64, TrackContent>,
    sequences: HashMap<u32, SequenceReader>,
}

/// What the events of a track are.
enum TrackContent {
    Steps,
    Slices(Track),
    Counter(Name),
}

impl<R: BufRead> Iterator for TraceReader<R> {
    type Item = Result<TraceItem>;

    fn next(&mut self) -> Option<Result<TraceItem>> {
        if self.has_failed {
            return None;
        }
        let item = self.read_item();
        self.has_failed = item.is_err();
        item.transpose()
    }
}

impl<R: BufRead> TraceReader<R> {
    /// Reads from the current position of `file`, which must be the start of a trace.
    pub fn new(file: R) -> Self {
        Self {
            file,
            chunk: io::Cursor::default(),
            command: None,
            findings: None,
            drawn_pids: HashMap::default(),
            has_version: false,
            has_failed: false,
            tracks_by_uuid: HashMap::default(),
            sequences: HashMap::default(),
        }
    }

    /// The command that wrote the file, if the file names it. It is known once the provenance has been read.
    pub(crate) fn command(&self) -> Option<&str> {
        self.command.as_deref()
    }

    /// The findings that are drawn in the file, if it has that record. They are known after the last item.
    pub(crate) fn findings(&self) -> Option<&[StoredFinding]> {
        self.findings.as_deref()
    }

    /// The pid under which a rank is drawn. It is known after the rank's first step.
    pub(crate) fn drawn_pid(&self, id: RankId) -> Option<i32> {
        self.drawn_pids.get(&id).copied()
    }

    fn read_item(&mut self) -> Result<Option<TraceItem>> {
        loop {
            let packet = match read_packet(&mut self.chunk)? {
                Some(packet) => Some(packet),
                None => read_packet(&mut self.file)?,
            };
            let Some(packet) = packet else {
                ensure!(self.has_version, NOT_OURS);
                return Ok(None);
            };
            if let Some(compressed) = &packet.compressed_packets {
                self.chunk = io::Cursor::new(decompress(compressed).context("damaged chunk")?);
            } else if let Some(item) = self.handle_packet(packet)? {
                return Ok(Some(item));
            }
        }
    }

    /// Returns the item that the packet completes, if any.
    fn handle_packet(&mut self, mut packet: TracePacket) -> Result<Option<TraceItem>> {
        if let Some(bundle) = &packet.chrome_events
            && let Some(entry) = bundle.metadata.first()
        {
            return self.handle_metadata(entry.name(), entry.value());
        }
        ensure!(self.has_version, NOT_OURS);
        let sequence = self.sequences.entry(packet.sequence_id()).or_default();
        sequence.update_clocks_and_strings(&mut packet);
        if let Some(track) = &packet.track_descriptor {
            if let Some(process) = &track.process {
                self.drawn_pids
                    .insert(RankId(packet.sequence_id()), process.pid());
            } else {
                self.tracks_by_uuid
                    .insert(track.uuid(), TrackContent::named(track.name())?);
            }
        }

        let Some(event) = &packet.track_event else {
            return Ok(None);
        };
        let time = sequence.advance_clock(&packet)?;
        let content = self.tracks_by_uuid.get(&event.track_uuid());
        match content.context("an event is on an undescribed track")? {
            TrackContent::Slices(_) if event.kind() == proto::SLICE_END => sequence.end_slice(event, time),
            TrackContent::Slices(track) => sequence.begin_slice(event, track, time)?,
            TrackContent::Counter(counter) => sequence.add_counter_value(counter, time, event.value()),
            TrackContent::Steps if event.kind() == proto::SLICE_BEGIN => sequence.begin_step(event, time)?,
            TrackContent::Steps => {
                let step = sequence.end_step(time)?;
                return Ok(Some(TraceItem::Step(RankId(packet.sequence_id()), step)));
            }
        }
        Ok(None)
    }

    fn handle_metadata(&mut self, name: &str, value: &str) -> Result<Option<TraceItem>> {
        let item = match name {
            layout::FORMAT_KEY => {
                let version: u32 = value.parse().context(NOT_OURS)?;
                ensure!(
                    version <= layout::FORMAT_VERSION,
                    "this trace has format {version}: use a newer npu-trace to read it"
                );
                self.has_version = true;
                return Ok(None);
            }
            layout::COMMAND_KEY => {
                self.command = serde_json::from_str(value).ok();
                return Ok(None);
            }
            layout::FINDINGS_KEY => {
                self.findings = serde_json::from_str(value).ok();
                return Ok(None);
            }
            layout::PROVENANCE_KEY => serde_json::from_str(value).map(TraceItem::Provenance),
            layout::OUTCOME_KEY => serde_json::from_str(value).map(TraceItem::Outcome),
            _ if let Some(id) = name.strip_prefix(layout::RANK_KEY) => {
                let id = parse_rank_id(id)?;
                serde_json::from_str(value).map(|rank| TraceItem::Rank(id, rank))
            }
            _ if let Some(id) = name.strip_prefix(layout::AMENDED_RANK_KEY) => {
                let id = parse_rank_id(id)?;
                serde_json::from_str(value).map(|rank| TraceItem::AmendedRank(id, rank))
            }
            _ => return Ok(None),
        };
        item.map(Some).with_context(|| format!("damaged record {name:?}"))
    }
}

impl TrackContent {
    fn named(name: &str) -> Result<Self> {
        if name == layout::STEP_TRACK {
            return Ok(Self::Steps);
        }
        if let Some(counter) = name.strip_prefix(layout::COUNTER_TRACK_PREFIX) {
            return Ok(Self::Counter(counter.into()));
        }
        let track = layout::parse_track(name).with_context(|| format!("unknown track {name:?}"))?;
        Ok(Self::Slices(track))
    }
}

fn parse_rank_id(text: &str) -> Result<RankId> {
    Ok(RankId(text.parse().context("a rank has no sequence")?))
}

fn decompress(compressed: &[u8]) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::new();
    ZlibDecoder::new(compressed)
        .take(MAX_PACKET_BYTES)
        .read_to_end(&mut chunk)?;
    Ok(chunk)
}

/// Returns the next packet, or `None` where the input ends, even in the middle of a packet.
fn read_packet(input: &mut impl BufRead) -> Result<Option<TracePacket>> {
    let Some(key) = read_varint(input)? else {
        return Ok(None);
    };
    ensure!(
        key == wire_type::key(proto::PACKET_FIELD, wire_type::BYTES),
        NOT_OURS
    );
    let Some(length) = read_varint(input)? else {
        return Ok(None);
    };
    ensure!(
        length <= MAX_PACKET_BYTES,
        "a packet of {length} bytes is too large"
    );

    // Nearly every packet is in the buffer already, and needs no copy.
    if let Some(bytes) = input.fill_buf()?.get(..length as usize) {
        let packet = TracePacket::decode(bytes).context("damaged packet")?;
        input.consume(length as usize);
        return Ok(Some(packet));
    }
    let mut bytes = Vec::new();
    input.take(length).read_to_end(&mut bytes)?;
    if (bytes.len() as u64) < length {
        return Ok(None);
    }
    TracePacket::decode(&*bytes).map(Some).context("damaged packet")
}

fn read_varint(input: &mut impl BufRead) -> Result<Option<u64>> {
    let mut value = 0;
    for (byte, shift) in input.bytes().zip((0..u64::BITS).step_by(7)) {
        let byte = byte?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(value));
        }
    }
    Ok(None)
}
