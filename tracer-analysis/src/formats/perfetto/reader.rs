//! Reads back what [`super::Writer`] wrote, one unit at a time.
//!
//! A file that was cut off gives its whole units, and no [`Item::Ending`].

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::ZlibDecoder;
use foldhash::HashMap;
use prost::Message;

use super::layout::{self, HOST_CLOCK, annotation};
use super::proto::{self, Table, TracePacket, TrackEvent};
use super::{FORMAT_VERSION, RankId};
use crate::model::{
    Args, CaptureOutcome, Category, CounterValue, DeviceCoverage, Name, Provenance, Rank, Slice, StepData,
    Time, Track, Value,
};

/// Far above what the writer makes. It bounds what a damaged file can make us allocate.
const MAX_PACKET_BYTES: u64 = 64 << 20;
const NOT_OURS: &str = "this is not a trace written by npu-trace";

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Provenance(Provenance),
    Rank(RankId, Rank),
    Unit(RankId, StepData),
    Ending(CaptureOutcome),
}

pub struct Reader<R> {
    file: R,
    /// What is left of the chunk being read.
    chunk: io::Cursor<Vec<u8>>,
    /// The one that wrote the file. It is known once the provenance has been read.
    pub command: Option<String>,
    has_version: bool,
    has_failed: bool,
    tracks: HashMap<u64, Row>,
    sequences: HashMap<u32, Sequence>,
}

enum Row {
    Units,
    Slices(Track),
    Counter(Name),
}

#[derive(Default)]
struct Sequence {
    interned: [HashMap<u64, Name>; 4],
    clocks: HashMap<u32, Time>,
    unit: Option<StepData>,
    /// Per track, the unit's open slices and how far each was shifted.
    open: HashMap<u64, Vec<(usize, Time)>>,
    arrow_sources: HashMap<u64, u32>,
    arrow_targets: Vec<(usize, u64)>,
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = Result<Item>;

    fn next(&mut self) -> Option<Result<Item>> {
        if self.has_failed {
            return None;
        }
        let item = self.read_item().transpose();
        self.has_failed = matches!(item, Some(Err(_)));
        item
    }
}

impl<R: BufRead> Reader<R> {
    pub fn new(file: R) -> Self {
        let (chunk, command, tracks, sequences) = Default::default();
        Self {
            file,
            chunk,
            command,
            has_version: false,
            has_failed: false,
            tracks,
            sequences,
        }
    }

    fn read_item(&mut self) -> Result<Option<Item>> {
        loop {
            let packet = match read_packet(&mut self.chunk)? {
                Some(packet) => Some(packet),
                None => read_packet(&mut self.file)?,
            };
            let Some(mut packet) = packet else {
                ensure!(self.has_version, NOT_OURS);
                return Ok(None);
            };
            if let Some(compressed) = packet.compressed_packets.take() {
                let mut chunk = Vec::new();
                ZlibDecoder::new(&*compressed)
                    .take(MAX_PACKET_BYTES)
                    .read_to_end(&mut chunk)
                    .context("damaged chunk")?;
                self.chunk = io::Cursor::new(chunk);
            } else if let Some(item) = self.interpret(packet)? {
                return Ok(Some(item));
            }
        }
    }

    fn interpret(&mut self, packet: TracePacket) -> Result<Option<Item>> {
        if let Some(entry) = packet
            .chrome_events
            .as_ref()
            .and_then(|bundle| bundle.metadata.first())
        {
            return self.read_metadata(entry.name(), entry.value());
        }
        ensure!(self.has_version, NOT_OURS);
        let (id, timestamp) = (packet.sequence_id(), packet.timestamp() as Time);
        let sequence = self.sequences.entry(id).or_default();
        for clock in packet.clock_snapshot.iter().flat_map(|snapshot| &snapshot.clocks) {
            if clock.is_incremental() {
                sequence.clocks.insert(clock.id(), clock.timestamp() as Time);
            }
        }
        if let Some(mut data) = packet.interned_data {
            for table in Table::ALL {
                let entries = data
                    .table(table)
                    .iter()
                    .map(|entry| (entry.iid(), Name::new(entry.text())));
                sequence.interned[table as usize].extend(entries);
            }
        }
        if let Some(track) = packet.track_descriptor.filter(|track| track.process.is_none()) {
            let row = match (track.name(), track.name().strip_prefix(layout::COUNTER_TRACK)) {
                (layout::UNIT_TRACK, _) => Row::Units,
                (_, Some(counter)) => Row::Counter(counter.into()),
                (name, None) => {
                    Row::Slices(layout::parse_track(name).with_context(|| format!("unknown track {name:?}"))?)
                }
            };
            self.tracks.insert(track.uuid(), row);
        }

        let Some(event) = packet.track_event else {
            return Ok(None);
        };
        let time = match sequence
            .clocks
            .get_mut(&packet.timestamp_clock_id.unwrap_or(HOST_CLOCK))
        {
            Some(clock) => {
                *clock = clock.saturating_add(timestamp);
                *clock
            }
            None => timestamp,
        };
        ensure!(time >= 0, "an event's time is out of range");
        match self
            .tracks
            .get(&event.track_uuid())
            .context("an event is on an undescribed track")?
        {
            Row::Slices(track) => sequence.read_slice(&event, track, time).map(|()| None),
            Row::Counter(counter) => {
                let reading = CounterValue {
                    counter: counter.clone(),
                    time,
                    value: event.value(),
                };
                sequence
                    .unit
                    .iter_mut()
                    .for_each(|unit| unit.counter_values.push(reading.clone()));
                Ok(None)
            }
            Row::Units => Ok(sequence
                .read_unit_edge(&event, time)?
                .map(|unit| Item::Unit(RankId(id), unit))),
        }
    }

    fn read_metadata(&mut self, name: &str, value: &str) -> Result<Option<Item>> {
        if name == layout::FORMAT_KEY {
            let version: u32 = value.parse().context(NOT_OURS)?;
            ensure!(
                version <= FORMAT_VERSION,
                "this trace has format {version}: use a newer npu-trace to read it"
            );
            self.has_version = true;
            return Ok(None);
        } else if name == layout::COMMAND_KEY {
            self.command = serde_json::from_str(value).ok();
            return Ok(None);
        }
        let item = match (name, name.strip_prefix(layout::RANK_KEY)) {
            (layout::PROVENANCE_KEY, _) => serde_json::from_str(value).map(Item::Provenance),
            (layout::ENDING_KEY, _) => serde_json::from_str(value).map(Item::Ending),
            (_, Some(id)) => {
                let id = RankId(id.parse().context("a rank has no sequence")?);
                serde_json::from_str(value).map(|rank| Item::Rank(id, rank))
            }
            _ => return Ok(None),
        };
        item.map(Some).with_context(|| format!("damaged record {name:?}"))
    }
}

impl Sequence {
    fn text(&self, table: Table, iid: u64) -> Result<Name> {
        self.interned[table as usize]
            .get(&iid)
            .cloned()
            .context("an event uses a name that was never defined")
    }

    fn args(&self, event: &TrackEvent) -> Result<Args> {
        let read = |annotation: &proto::DebugAnnotation| {
            let value = match *annotation {
                proto::DebugAnnotation {
                    number: Some(number), ..
                } => Value::Number(number),
                proto::DebugAnnotation {
                    pointer: Some(address),
                    ..
                } => Value::Address(address),
                proto::DebugAnnotation { flag: Some(flag), .. } => Value::Flag(flag),
                _ => Value::Text(self.text(Table::AnnotationTexts, annotation.text_iid())?),
            };
            Ok((self.text(Table::AnnotationNames, annotation.name_iid())?, value))
        };
        event.annotations.iter().map(read).collect()
    }

    fn read_unit_edge(&mut self, event: &TrackEvent, time: Time) -> Result<Option<StepData>> {
        if event.kind() == proto::SLICE_BEGIN {
            let args = &mut self.args(event)?;
            let busy_until = take_number(args, annotation::BUSY_UNTIL);
            self.unit = Some(StepData {
                step: take_number(args, annotation::STEP).map(|step| step as u64),
                start: time,
                end: time,
                partial: take(args, annotation::PARTIAL).is_some(),
                is_inferred: take(args, annotation::INFERRED).is_some(),
                device: take_number(args, annotation::MISSING).map(|n| DeviceCoverage {
                    missing: n as u64,
                    busy_until,
                }),
                ..StepData::default()
            });
            (self.open, self.arrow_sources, self.arrow_targets) = Default::default();
            return Ok(None);
        }
        let mut unit = self.unit.take().context("a step ends that never began")?;
        unit.end = time.max(unit.start);
        for (target, id) in self.arrow_targets.drain(..) {
            unit.slices[target].cause = self.arrow_sources.get(&id).copied();
        }
        Ok(Some(unit))
    }

    /// Slices outside any unit are the drawn notices, which the ending holds too.
    fn read_slice(&mut self, event: &TrackEvent, track: &Track, time: Time) -> Result<()> {
        if event.kind() == proto::SLICE_END {
            let open = self.open.get_mut(&event.track_uuid()).and_then(Vec::pop);
            if let Some(((index, shift), unit)) = open.zip(self.unit.as_mut()) {
                unit.slices[index].end = (time - shift).max(unit.slices[index].start);
            }
            return Ok(());
        }
        let category = self.text(Table::Categories, event.category_iid())?;
        let Some(category) = Category::ALL.into_iter().find(|known| known.name() == category) else {
            bail!("unknown category {category:?}");
        };
        let (name, mut args) = (self.text(Table::Names, event.name_iid())?, self.args(event)?);
        let Some(unit) = &mut self.unit else { return Ok(()) };

        take(&mut args, annotation::STEP);
        let shift = take_number(&mut args, annotation::SHIFTED).unwrap_or(0).max(0);
        let mut slice = Slice::new(category, name, track.clone(), time - shift, time - shift);
        if let Some(Value::Text(text)) = take(&mut args, annotation::INFERRED) {
            slice.inferred = layout::parse_inferred(&text);
        }
        args.shrink_to_fit();
        slice.args = args;

        let index = unit.slices.len();
        unit.slices.push(slice);
        self.arrow_sources
            .extend(event.flow_ids.iter().map(|id| (*id, index as u32)));
        self.arrow_targets
            .extend(event.terminating_flow_id.map(|id| (index, id)));
        if event.kind() == proto::SLICE_BEGIN {
            self.open
                .entry(event.track_uuid())
                .or_default()
                .push((index, shift));
        }
        Ok(())
    }
}

fn take(args: &mut Args, name: Name) -> Option<Value> {
    args.iter()
        .position(|(key, _)| *key == name)
        .map(|index| args.remove(index).1)
}

fn take_number(args: &mut Args, name: Name) -> Option<i64> {
    match take(args, name)? {
        Value::Number(number) => Some(number),
        _ => None,
    }
}

/// The next packet, or `None` where the input ends, even in mid-packet.
fn read_packet(input: &mut impl BufRead) -> Result<Option<TracePacket>> {
    let Some(key) = read_varint(input)? else {
        return Ok(None);
    };
    ensure!(key == u64::from(proto::PACKET_FIELD) << 3 | 2, NOT_OURS);
    let Some(length) = read_varint(input)? else {
        return Ok(None);
    };
    ensure!(
        length <= MAX_PACKET_BYTES,
        "a packet of {length} bytes is too large"
    );

    if let Some(bytes) = input.fill_buf()?.get(..length as usize) {
        let packet = TracePacket::decode(bytes).context("damaged packet")?;
        input.consume(length as usize);
        return Ok(Some(packet));
    }
    let mut bytes = Vec::new();
    input.take(length).read_to_end(&mut bytes)?;
    (bytes.len() as u64 == length)
        .then(|| TracePacket::decode(&*bytes).context("damaged packet"))
        .transpose()
}

fn read_varint(input: &mut impl BufRead) -> Result<Option<u64>> {
    let mut value = 0;
    for (byte, shift) in input.bytes().zip((0..64).step_by(7)) {
        let byte = byte?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(value));
        }
    }
    Ok(None)
}
