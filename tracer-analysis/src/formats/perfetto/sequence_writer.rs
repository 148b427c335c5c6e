//! Writes one packet sequence: that of a rank, or that of the report.
//!
//! A step is written as its own slice's begin, its host events, its device events, its counter values and its own
//! slice's end, in that order.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::ops::Range;

use foldhash::HashMap;

use super::event::{AnnotationValue, EventEncoder, EventHeader};
use super::interner::Interner;
use super::lanes::Lanes;
use super::layout::{self, DEVICE_CLOCK, HOST_CLOCK, Side, annotation};
use super::packet_writer::PacketWriter;
use super::proto::{self, StringTable, TracePacket, TrackDescriptor};
use crate::model::{CounterValue, Name, Slice, StepData, Time, Track, Value};

/// How many causes of causes are followed to find where a slice is drawn.
const MAX_CAUSE_DEPTH: u32 = 8;

/// The state of one packet sequence: its tracks, interned strings and clocks.
pub struct SequenceWriter {
    id: u32,
    /// The track that the others are under.
    group_uuid: u64,
    tracks: HashMap<Track, Lanes>,
    counter_uuids: HashMap<Name, u64>,
    /// Indexed by [`StringTable`].
    interners: [Interner; 4],
    /// The time on each incremental clock, indexed by [`Side`].
    clocks: [Time; 2],
    /// The event that is being built.
    event: EventEncoder,
}

/// A slice's times as they are drawn. These sort by start, and the longer first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct DrawnSlice {
    start: Time,
    end: Reverse<Time>,
    index: u32,
}

/// A slice's begin or end. These sort in the order of writing.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Edge {
    time: Time,
    is_begin: bool,
    /// At one instant, ends go from the inside out, then begins in the order in which they were laid out.
    order: i32,
    slice_index: u32,
    track_uuid: u64,
}

/// The ids of a step's arrows, by the index of the slice.
struct Flows {
    incoming: Vec<Option<u64>>,
    outgoing: Vec<Range<u64>>,
}

impl SequenceWriter {
    /// Writes the start of a sequence: its clocks, and the track that its other tracks are under.
    pub fn start<W: Write>(
        packets: &mut PacketWriter<W>,
        id: u32,
        group: TrackDescriptor,
        start: Time,
    ) -> io::Result<Self> {
        packets.write_packet(&first_packet(id, start))?;
        let group = TrackDescriptor {
            child_ordering: Some(proto::ORDER_EXPLICIT),
            ..group
        };
        Ok(Self {
            id,
            group_uuid: packets.add_track(id, group)?,
            tracks: HashMap::default(),
            counter_uuids: HashMap::default(),
            interners: Default::default(),
            clocks: [start; 2],
            event: EventEncoder::default(),
        })
    }

    /// Describes the track of the steps, and returns its uuid.
    pub fn add_step_track<W: Write>(&self, packets: &mut PacketWriter<W>) -> io::Result<u64> {
        packets.add_track(
            self.id,
            child_track(self.group_uuid, layout::STEP_TRACK.into(), 0),
        )
    }

    pub fn write_step<W: Write>(
        &mut self,
        packets: &mut PacketWriter<W>,
        track_uuid: u64,
        step: &StepData,
    ) -> io::Result<()> {
        self.describe_step(step);
        self.emit(packets, proto::SLICE_BEGIN, track_uuid, step.start, None)?;
        self.write_slices(packets, &step.slices, step.step)?;
        for value in &step.counter_values {
            self.write_counter_value(packets, value)?;
        }
        self.emit(packets, proto::SLICE_END, track_uuid, step.end, None)
    }

    pub fn write_slices<W: Write>(
        &mut self,
        packets: &mut PacketWriter<W>,
        slices: &[Slice],
        step_number: Option<u64>,
    ) -> io::Result<()> {
        let shifts: Vec<Time> = slices
            .iter()
            .map(|slice| drawn_start(slices, slice, MAX_CAUSE_DEPTH) - slice.start)
            .collect();
        let flows = Flows::assign(packets, slices);

        for side in [Side::Host, Side::Device] {
            let shown_step = step_number.filter(|_| side == Side::Device);
            for edge in self.lay_out(packets, slices, drawn_slices(slices, &shifts, side))? {
                let index = edge.slice_index as usize;
                let slice = &slices[index];
                let kind = if edge.is_begin {
                    self.describe_slice(slice, shown_step, shifts[index]);
                    flows.add_to(&mut self.event, index);
                    if slice.duration() == 0 {
                        proto::INSTANT
                    } else {
                        proto::SLICE_BEGIN
                    }
                } else {
                    proto::SLICE_END
                };
                self.emit(packets, kind, edge.track_uuid, edge.time, Some(side))?;
            }
        }
        Ok(())
    }

    fn write_counter_value<W: Write>(
        &mut self,
        packets: &mut PacketWriter<W>,
        value: &CounterValue,
    ) -> io::Result<()> {
        if !self.counter_uuids.contains_key(&value.counter) {
            let track = TrackDescriptor {
                name: Some(format!("{}{}", layout::COUNTER_TRACK_PREFIX, value.counter)),
                parent_uuid: Some(self.group_uuid),
                counter: Some(()),
                ..TrackDescriptor::default()
            };
            let uuid = packets.add_track(self.id, track)?;
            self.counter_uuids.insert(value.counter.clone(), uuid);
        }
        let uuid = self.counter_uuids[&value.counter];
        self.event.set_counter_value(value.value);
        self.emit(packets, proto::COUNTER, uuid, value.time, None)
    }

    /// Puts each slice in a lane of its track, and returns the edges in the order of writing.
    fn lay_out<W: Write>(
        &mut self,
        packets: &mut PacketWriter<W>,
        slices: &[Slice],
        drawn: Vec<DrawnSlice>,
    ) -> io::Result<Vec<Edge>> {
        let mut edges = Vec::with_capacity(2 * drawn.len());
        let mut order = 0;
        let track_of = |drawn: &DrawnSlice| &slices[drawn.index as usize].track;
        // Neighbours are mostly on one track, which is then looked up once.
        for run in drawn.chunk_by(|first, second| track_of(first) == track_of(second)) {
            let track = track_of(&run[0]);
            let lanes = self.tracks.entry(track.clone()).or_default();
            for &DrawnSlice {
                start,
                end: Reverse(end),
                index,
            } in run
            {
                let placement = lanes.place(start, end);
                if placement.lane == lanes.ids.len() {
                    let lane = child_track(
                        self.group_uuid,
                        layout::track_name(track),
                        layout::track_order(track),
                    );
                    lanes.ids.push(packets.add_track(self.id, lane)?);
                }
                let track_uuid = lanes.ids[placement.lane];
                edges.push(Edge {
                    time: start,
                    is_begin: true,
                    order,
                    slice_index: index,
                    track_uuid,
                });
                if end > start {
                    edges.push(Edge {
                        time: end,
                        is_begin: false,
                        order: -(placement.depth as i32),
                        slice_index: index,
                        track_uuid,
                    });
                }
                order += 1;
            }
        }
        edges.sort();
        Ok(edges)
    }

    fn describe_step(&mut self, step: &StepData) {
        let category = match step.step {
            Some(_) => layout::STEP_CATEGORY,
            None => layout::WINDOW_CATEGORY,
        };
        self.set_name(category.into(), &layout::step_name(step.step).into());
        if let Some(number) = step.step {
            self.annotate(&annotation::STEP, &number.into());
        }
        if step.partial {
            self.annotate(&annotation::PARTIAL, &true.into());
        }
        if step.is_inferred {
            self.annotate(&annotation::INFERRED, &Value::Text(layout::INFERRED_STEP.into()));
        }
        if let Some(device) = step.device {
            self.annotate(&annotation::MISSING, &device.missing.into());
            if let Some(busy_until) = device.busy_until {
                self.annotate(&annotation::BUSY_UNTIL, &busy_until.into());
            }
        }
    }

    fn describe_slice(&mut self, slice: &Slice, step_number: Option<u64>, shift: Time) {
        self.set_name(slice.category.name(), &slice.name);
        if let Some(number) = step_number {
            self.annotate(&annotation::STEP, &number.into());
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

    fn set_name(&mut self, category: Name, name: &Name) {
        let category_iid = self.intern(StringTable::Categories, &category);
        let name_iid = self.intern(StringTable::Names, name);
        self.event.set_name(category_iid, name_iid);
    }

    fn annotate(&mut self, name: &Name, value: &Value) {
        let name_iid = self.intern(StringTable::AnnotationNames, name);
        let value = match value {
            Value::Number(number) => AnnotationValue::Number(*number),
            Value::Address(address) => AnnotationValue::Pointer(*address),
            Value::Flag(flag) => AnnotationValue::Flag(*flag),
            Value::Text(text) => AnnotationValue::Text {
                iid: self.intern(StringTable::AnnotationTexts, text),
            },
        };
        self.event.annotate(name_iid, value);
    }

    #[inline]
    fn intern(&mut self, table: StringTable, text: &Name) -> u64 {
        let id = self.interners[table as usize].get(text);
        if id.is_new {
            let entry = proto::InternedString {
                iid: Some(id.iid),
                text: Some(text.to_string()),
            };
            self.event
                .interned
                .get_or_insert_default()
                .table(table)
                .push(entry);
        }
        id.iid
    }

    /// Writes the event that has been built. Its time is a difference on its side's clock, unless it has no side or
    /// that clock has passed it.
    fn emit<W: Write>(
        &mut self,
        packets: &mut PacketWriter<W>,
        kind: i32,
        track_uuid: u64,
        time: Time,
        side: Option<Side>,
    ) -> io::Result<()> {
        let mut header = EventHeader {
            sequence_id: self.id,
            kind,
            track_uuid,
            timestamp: time as u64,
            clock_id: Some(proto::CLOCK_BOOTTIME),
        };
        if let Some(side) = side
            && time >= self.clocks[side as usize]
        {
            let previous = std::mem::replace(&mut self.clocks[side as usize], time);
            header.timestamp = (time - previous) as u64;
            header.clock_id = (side == Side::Device).then_some(DEVICE_CLOCK);
        }
        packets.write_event(&mut self.event, header)
    }
}

impl Flows {
    /// Numbers the arrows in the order of their causes' starts, so that ids rise in the file and compress well.
    fn assign<W: Write>(packets: &mut PacketWriter<W>, slices: &[Slice]) -> Self {
        let mut arrows: Vec<(u32, u32)> = slices
            .iter()
            .zip(0..)
            .filter_map(|(slice, effect)| Some((slice.cause?, effect)))
            .collect();
        arrows.sort_unstable_by_key(|&(cause, effect)| (slices[cause as usize].start, cause, effect));
        let mut incoming = vec![None; slices.len()];
        let mut outgoing = vec![0..0; slices.len()];
        for (cause, effect) in arrows {
            let id = packets.next_flow_id();
            incoming[effect as usize] = Some(id);
            let ids = &mut outgoing[cause as usize];
            if ids.end == 0 {
                ids.start = id;
            }
            ids.end = id + 1;
        }
        Self { incoming, outgoing }
    }

    #[inline]
    fn add_to(&self, event: &mut EventEncoder, slice_index: usize) {
        for id in self.outgoing[slice_index].clone() {
            event.start_flow(id);
        }
        if let Some(id) = self.incoming[slice_index] {
            event.end_flow(id);
        }
    }
}

/// The packet that starts a sequence, and sets its incremental clocks to `start`.
fn first_packet(sequence_id: u32, start: Time) -> TracePacket {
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
    TracePacket {
        sequence_id: Some(sequence_id),
        sequence_flags: Some(proto::SEQUENCE_STATE_CLEARED),
        clock_snapshot: Some(proto::ClockSnapshot { clocks }),
        defaults: Some(proto::TracePacketDefaults {
            timestamp_clock_id: Some(HOST_CLOCK),
        }),
        ..TracePacket::default()
    }
}

fn child_track(parent_uuid: u64, name: String, order: i32) -> TrackDescriptor {
    TrackDescriptor {
        name: Some(name),
        parent_uuid: Some(parent_uuid),
        sibling_order_rank: Some(order),
        ..TrackDescriptor::default()
    }
}

/// The slices of one side, sorted. They come nearly in order, which makes sorting them cheap.
fn drawn_slices(slices: &[Slice], shifts: &[Time], side: Side) -> Vec<DrawnSlice> {
    let mut drawn = Vec::new();
    for (index, (slice, shift)) in slices.iter().zip(shifts).enumerate() {
        if Side::of(&slice.track) == side {
            drawn.push(DrawnSlice {
                start: slice.start + shift,
                end: Reverse(slice.end + shift),
                index: index as u32,
            });
        }
    }
    drawn.sort();
    drawn
}

/// Perfetto draws arrows forwards in time only, and drops or reverses one whose target starts first. Host and
/// device clocks differ by some microseconds, so such a target is drawn just after its cause begins.
fn drawn_start(slices: &[Slice], slice: &Slice, depth_left: u32) -> Time {
    match slice.cause {
        Some(cause) if depth_left > 0 => {
            let cause_start = drawn_start(slices, &slices[cause as usize], depth_left - 1);
            slice.start.max(cause_start + 1)
        }
        _ => slice.start,
    }
}
