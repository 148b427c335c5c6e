//! Streams units into a Perfetto trace.
//!
//! The file is a series of compressed chunks, so whatever was flushed opens even if the writer is killed.
//! A unit is its own slice's begin, its host events, its device events and its own slice's end, in that order.

use std::cmp::Reverse;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use super::event::{Annotation, Event};
use super::interner::Interner;
use super::lanes::Lanes;
use super::layout::{self, DEVICE_CLOCK, HOST_CLOCK, annotation};
use super::proto::{self, Table, TracePacket, TrackDescriptor};
use crate::formats::authorship::Author;
use crate::model::{
    CaptureOutcome, Category, CounterValue, Name, Notice, Provenance, Rank, Slice, StepData, Time, Track,
    Value,
};

/// Perfetto wants a compressed packet to stay under 512 KB.
const CHUNK_BYTES: usize = 448 << 10;
const METADATA_SEQUENCE: u32 = 1;
/// Above any that Linux gives out.
const MADE_UP_PIDS: u32 = 10_000_000;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct RankId(pub(super) u32);

pub struct Writer<W: Write> {
    sink: Sink<W>,
    ranks: Vec<Sequence>,
    /// Perfetto takes processes with one pid for one, so each is drawn under a pid of its own.
    drawn_pids: HashSet<u32>,
    /// The Perfetto UI sorts processes by their titles, so those are padded for ranks up to this one.
    pub highest_rank: u32,
}

struct Sink<W> {
    out: W,
    is_behind: bool,
    bytes: u64,
    chunk: Vec<u8>,
    last_track_uuid: u64,
    last_flow_id: u64,
}

/// One rank's packet sequence.
struct Sequence {
    id: u32,
    rank: u32,
    process_uuid: u64,
    unit_uuid: u64,
    tracks: HashMap<Track, (Lanes, Vec<u64>)>,
    counters: HashMap<Name, u64>,
    interned: [Interner; 4],
    /// Where the host's and the device's incremental clocks stand.
    clocks: [Time; 2],
    /// The one being built.
    event: Event,
}

/// A slice's begin or end, in the order of writing.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Edge {
    time: Time,
    is_begin: bool,
    /// At one instant, ends go from the inside out, then begins in the order in which they were laid out.
    order: i32,
    slice: u32,
    track_uuid: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, provenance: &Provenance) -> io::Result<Self> {
        let mut sink = Sink {
            out,
            is_behind: false,
            bytes: 0,
            chunk: Vec::new(),
            last_track_uuid: 0,
            last_flow_id: 0,
        };
        sink.metadata(layout::FORMAT_KEY, &super::FORMAT_VERSION)?;
        sink.metadata(layout::COMMAND_KEY, &Author::current().command)?;
        sink.metadata(layout::PROVENANCE_KEY, provenance)?;
        sink.flush()?;
        Ok(Self {
            sink,
            ranks: Vec::new(),
            drawn_pids: HashSet::default(),
            highest_rank: 0,
        })
    }

    /// `start` should be about when the rank's first unit starts; earlier events cost more bytes.
    pub fn add_rank(&mut self, rank: &Rank, start: Time) -> io::Result<RankId> {
        let id = METADATA_SEQUENCE + 1 + self.ranks.len() as u32;
        let clock = |id, is_incremental| proto::Clock {
            id: Some(id),
            timestamp: Some(start as u64),
            is_incremental,
        };
        let clocks = vec![
            clock(proto::CLOCK_BOOTTIME, None),
            clock(HOST_CLOCK, Some(true)),
            clock(DEVICE_CLOCK, Some(true)),
        ];
        self.sink.write(&TracePacket {
            sequence_id: Some(id),
            sequence_flags: Some(proto::SEQUENCE_STATE_CLEARED),
            clock_snapshot: Some(proto::ClockSnapshot { clocks }),
            defaults: Some(proto::TracePacketDefaults {
                timestamp_clock_id: Some(HOST_CLOCK),
            }),
            ..TracePacket::default()
        })?;
        self.sink.metadata(&format!("{}{id}", layout::RANK_KEY), rank)?;

        let pid = if self.drawn_pids.insert(rank.pid) {
            rank.pid
        } else {
            MADE_UP_PIDS + id
        };
        let process = Some(proto::ProcessDescriptor {
            pid: Some(pid as i32),
            name: Some(rank.title_among(self.highest_rank)),
        });
        let child_ordering = Some(proto::ORDER_EXPLICIT);
        let process_uuid = self.sink.describe(
            id,
            TrackDescriptor {
                process,
                child_ordering,
                ..Default::default()
            },
        )?;
        let unit_uuid = self
            .sink
            .describe_child(id, process_uuid, layout::UNIT_TRACK.into(), 0)?;
        self.ranks.push(Sequence {
            id,
            rank: rank.rank,
            process_uuid,
            unit_uuid,
            tracks: HashMap::default(),
            counters: HashMap::default(),
            interned: Default::default(),
            clocks: [start; 2],
            event: Event::default(),
        });
        Ok(RankId(id))
    }

    /// A rank's units must come in order, and must not overlap.
    pub fn write_unit(&mut self, rank: RankId, unit: &StepData) -> io::Result<()> {
        let sequence = &mut self.ranks[(rank.0 - METADATA_SEQUENCE - 1) as usize];
        match unit.step {
            Some(step) => {
                sequence.begin(layout::STEP_CATEGORY.into(), &format!("Step {step}").into());
                sequence.annotate(&annotation::STEP, &step.into());
            }
            None => sequence.begin(layout::WINDOW_CATEGORY.into(), &"No step".into()),
        }
        let (missing, busy_until) = unit
            .device
            .map(|device| (device.missing, device.busy_until))
            .unzip();
        let annotations = [
            (annotation::PARTIAL, unit.partial.then_some(Value::Flag(true))),
            (
                annotation::INFERRED,
                unit.is_inferred.then(|| Value::Text("start, end".into())),
            ),
            (annotation::MISSING, missing.map(Value::from)),
            (annotation::BUSY_UNTIL, busy_until.flatten().map(Value::from)),
        ];
        for (name, value) in annotations {
            value
                .into_iter()
                .for_each(|value| sequence.annotate(&name, &value));
        }
        sequence.emit(
            &mut self.sink,
            proto::SLICE_BEGIN,
            sequence.unit_uuid,
            unit.start,
            None,
        )?;
        sequence.write_slices(&mut self.sink, &unit.slices, unit.step)?;
        unit.counter_values
            .iter()
            .try_for_each(|reading| sequence.write_reading(&mut self.sink, reading))?;
        sequence.emit(
            &mut self.sink,
            proto::SLICE_END,
            sequence.unit_uuid,
            unit.end,
            None,
        )
    }

    /// Hands everything written so far to the file.
    pub fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }

    /// While units wait to be written, the file is compressed less.
    pub fn set_behind(&mut self, is_behind: bool) {
        self.sink.is_behind = is_behind;
    }

    /// How many have been handed to the file.
    pub fn bytes(&self) -> u64 {
        self.sink.bytes
    }

    /// Draws the notices that have a span on the ranks that they concern, and marks the trace as whole.
    pub fn finish(&mut self, ending: &CaptureOutcome) -> io::Result<()> {
        let draw = |notice: &Notice| {
            let (start, end) = notice.span?;
            let mut slice = Slice::new(
                Category::Health,
                Name::new(&notice.diagnostic.text),
                Track::Health,
                start,
                end,
            );
            notice
                .diagnostic
                .advice
                .iter()
                .for_each(|advice| slice.set("advice".into(), Name::new(advice)));
            Some(slice)
        };
        for sequence in &mut self.ranks {
            let concerns =
                |notice: &&Notice| notice.ranks.is_empty() || notice.ranks.contains(&sequence.rank);
            let slices: Vec<Slice> = ending.notices.iter().filter(concerns).filter_map(draw).collect();
            sequence.write_slices(&mut self.sink, &slices, None)?;
        }
        self.sink.metadata(layout::ENDING_KEY, ending)?;
        self.sink.flush()
    }
}

impl<W: Write> Sink<W> {
    fn write(&mut self, packet: &TracePacket) -> io::Result<()> {
        prost::encoding::message::encode(proto::PACKET_FIELD, packet, &mut self.chunk);
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> io::Result<()> {
        if self.chunk.len() >= CHUNK_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.chunk.is_empty() {
            return Ok(());
        }
        // A chunk that fills up means a busy job, and then keeping up matters more than a tenth of the size.
        let level = if self.is_behind {
            1
        } else if self.chunk.len() >= CHUNK_BYTES {
            2
        } else {
            6
        };
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(level));
        encoder.write_all(&self.chunk)?;
        self.chunk.clear();
        let packet = TracePacket {
            compressed_packets: Some(encoder.finish()?),
            ..TracePacket::default()
        };
        let mut bytes = Vec::new();
        prost::encoding::message::encode(proto::PACKET_FIELD, &packet, &mut bytes);
        self.out.write_all(&bytes)?;
        self.bytes += bytes.len() as u64;
        self.out.flush()
    }

    fn metadata(&mut self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let entry = proto::Metadata {
            name: Some(name.into()),
            value: Some(serde_json::to_string(value)?),
        };
        let chrome_events = Some(proto::MetadataBundle {
            metadata: vec![entry],
        });
        self.write(&TracePacket {
            sequence_id: Some(METADATA_SEQUENCE),
            chrome_events,
            ..TracePacket::default()
        })
    }

    fn describe(&mut self, sequence: u32, track: TrackDescriptor) -> io::Result<u64> {
        self.last_track_uuid += 1;
        let track_descriptor = Some(Box::new(TrackDescriptor {
            uuid: Some(self.last_track_uuid),
            ..track
        }));
        self.write(&TracePacket {
            sequence_id: Some(sequence),
            track_descriptor,
            ..TracePacket::default()
        })?;
        Ok(self.last_track_uuid)
    }

    fn describe_child(&mut self, sequence: u32, parent: u64, name: String, order: i32) -> io::Result<u64> {
        let (name, parent_uuid, sibling_order_rank) = (Some(name), Some(parent), Some(order));
        self.describe(
            sequence,
            TrackDescriptor {
                name,
                parent_uuid,
                sibling_order_rank,
                ..Default::default()
            },
        )
    }
}

impl Sequence {
    fn write_slices<W: Write>(
        &mut self,
        sink: &mut Sink<W>,
        slices: &[Slice],
        step: Option<u64>,
    ) -> io::Result<()> {
        let shifts: Vec<Time> = slices
            .iter()
            .map(|slice| drawn_start(slices, slice, 8) - slice.start)
            .collect();

        // An arrow's id is its place in this list, so that ids rise in the file and compress well.
        let mut arrows: Vec<(u32, u32)> = slices
            .iter()
            .zip(0..)
            .filter_map(|(it, to)| Some((it.cause?, to)))
            .collect();
        arrows.sort_unstable_by_key(|&(from, to)| (slices[from as usize].start, from, to));
        let (mut incoming, mut outgoing) = (vec![None; slices.len()], vec![0..0; slices.len()]);
        for (from, to) in arrows {
            sink.last_flow_id += 1;
            incoming[to as usize] = Some(sink.last_flow_id);
            let ids = &mut outgoing[from as usize];
            *ids = if ids.end == 0 {
                sink.last_flow_id
            } else {
                ids.start
            }..sink.last_flow_id + 1;
        }

        for is_on_device in [false, true] {
            // A side's slices come nearly in order, which makes sorting them cheap.
            let side = slices.iter().zip(&shifts).zip(0..);
            let side = side.filter(|((slice, _), _)| layout::is_on_device(&slice.track) == is_on_device);
            let drawn = side.map(|((it, shift), index)| (it.start + shift, Reverse(it.end + shift), index));
            for edge in self.lay_out(sink, slices, drawn.collect())? {
                let index = edge.slice as usize;
                let mut kind = proto::SLICE_END;
                if edge.is_begin {
                    let slice = &slices[index];
                    kind = if slice.duration() == 0 {
                        proto::INSTANT
                    } else {
                        proto::SLICE_BEGIN
                    };
                    self.begin_slice(slice, step.filter(|_| is_on_device), shifts[index]);
                    outgoing[index].clone().for_each(|id| self.event.flow(id, false));
                    incoming[index]
                        .into_iter()
                        .for_each(|id| self.event.flow(id, true));
                }
                self.emit(sink, kind, edge.track_uuid, edge.time, Some(is_on_device))?;
            }
        }
        Ok(())
    }

    fn write_reading<W: Write>(&mut self, sink: &mut Sink<W>, reading: &CounterValue) -> io::Result<()> {
        if !self.counters.contains_key(&reading.counter) {
            let name = Some(format!("{}{}", layout::COUNTER_TRACK, reading.counter));
            let track = TrackDescriptor {
                name,
                parent_uuid: Some(self.process_uuid),
                counter: Some(()),
                ..Default::default()
            };
            self.counters
                .insert(reading.counter.clone(), sink.describe(self.id, track)?);
        }
        self.event.value(reading.value);
        self.emit(
            sink,
            proto::COUNTER,
            self.counters[&reading.counter],
            reading.time,
            None,
        )
    }

    /// `drawn` has the start, the end and the index of each slice.
    fn lay_out<W: Write>(
        &mut self,
        sink: &mut Sink<W>,
        slices: &[Slice],
        mut drawn: Vec<(Time, Reverse<Time>, u32)>,
    ) -> io::Result<Vec<Edge>> {
        drawn.sort();
        let (mut edges, mut orders) = (Vec::with_capacity(2 * drawn.len()), 0..);
        let track_of = |it: &(_, _, u32)| &slices[it.2 as usize].track;
        for run in drawn.chunk_by(|a, b| track_of(a) == track_of(b)) {
            let track = track_of(&run[0]);
            let (lanes, uuids) = self.tracks.entry(track.clone()).or_default();
            for (&(start, Reverse(end), slice), order) in run.iter().zip(&mut orders) {
                let (lane, depth) = lanes.place(start, end);
                if lane == uuids.len() {
                    let (name, order) = (layout::track_name(track), layout::track_order(track));
                    uuids.push(sink.describe_child(self.id, self.process_uuid, name, order)?);
                }
                let track_uuid = uuids[lane];
                edges.push(Edge {
                    time: start,
                    is_begin: true,
                    order,
                    slice,
                    track_uuid,
                });
                if end > start {
                    edges.push(Edge {
                        time: end,
                        is_begin: false,
                        order: -(depth as i32),
                        slice,
                        track_uuid,
                    });
                }
            }
        }
        edges.sort();
        Ok(edges)
    }

    fn begin(&mut self, category: Name, name: &Name) {
        let iids = (
            self.intern(Table::Categories, &category),
            self.intern(Table::Names, name),
        );
        self.event.name(iids.0, iids.1);
    }

    fn begin_slice(&mut self, slice: &Slice, step: Option<u64>, shift: Time) {
        self.begin(slice.category.name(), &slice.name);
        if let Some(step) = step {
            self.annotate(&annotation::STEP, &step.into());
        }
        for (name, value) in &slice.args {
            self.annotate(name, value);
        }
        if let Some(text) = layout::inferred_text(slice.inferred) {
            self.annotate(&annotation::INFERRED, &Value::Text(text.into()));
        }
        if shift != 0 {
            self.annotate(&annotation::SHIFTED, &shift.into());
        }
    }

    fn annotate(&mut self, name: &Name, value: &Value) {
        let name_iid = self.intern(Table::AnnotationNames, name);
        let value = match value {
            Value::Number(number) => Annotation::Number(*number),
            Value::Address(address) => Annotation::Pointer(*address),
            Value::Flag(flag) => Annotation::Flag(*flag),
            Value::Text(text) => Annotation::Text {
                iid: self.intern(Table::AnnotationTexts, text),
            },
        };
        self.event.annotate(name_iid, value);
    }

    #[inline]
    fn intern(&mut self, table: Table, text: &Name) -> u64 {
        let (iid, is_new) = self.interned[table as usize].get(text);
        if is_new {
            let entry = proto::Interned {
                iid: Some(iid),
                text: Some(text.to_string()),
            };
            self.event
                .interned
                .get_or_insert_default()
                .table(table)
                .push(entry);
        }
        iid
    }

    /// Writes the event that has been built. Its time is a delta on the host's or the device's clock,
    /// unless it has no side or that clock has passed it.
    fn emit<W: Write>(
        &mut self,
        sink: &mut Sink<W>,
        kind: i32,
        track_uuid: u64,
        time: Time,
        is_on_device: Option<bool>,
    ) -> io::Result<()> {
        let (timestamp, clock) = match is_on_device {
            Some(is_on_device) if time >= self.clocks[usize::from(is_on_device)] => {
                let previous = std::mem::replace(&mut self.clocks[usize::from(is_on_device)], time);
                (time - previous, is_on_device.then_some(DEVICE_CLOCK))
            }
            _ => (time, Some(proto::CLOCK_BOOTTIME)),
        };
        self.event.finish(
            &mut sink.chunk,
            self.id,
            (kind, track_uuid),
            (timestamp as u64, clock),
        );
        sink.flush_if_full()
    }
}

/// Perfetto draws arrows forwards in time only, and drops or reverses one whose target starts first. Host and
/// device clocks differ by some microseconds, so such a target is drawn just after its cause begins.
fn drawn_start(slices: &[Slice], slice: &Slice, depth: u32) -> Time {
    match slice.cause.filter(|_| depth > 0) {
        Some(cause) => slice
            .start
            .max(drawn_start(slices, &slices[cause as usize], depth - 1) + 1),
        None => slice.start,
    }
}
