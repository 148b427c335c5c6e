//! Follows Perfetto's rules for packet sequences: interned names, incremental clocks, and slices that nest.

use std::collections::HashMap;
use std::io::Read;

use flate2::read::ZlibDecoder;
use perfetto_protos::debug_annotation::{DebugAnnotation, debug_annotation};
use perfetto_protos::trace_packet::{TracePacket, trace_packet::Data};
use perfetto_protos::track_event::{TrackEvent, track_event::Type};
use protobuf::{CodedInputStream, Message};
use serde_json::Value;

use super::model::Trace;
use super::slice::Slice;
use crate::Time;

const STATE_CLEARED: u32 = 1;

/// The trace so far, and what is needed to understand the packets that follow.
#[derive(Default)]
struct Decoder {
    trace: Trace,
    sequences: HashMap<u32, Sequence>,
    track_names: HashMap<u64, String>,
    /// By track, the ids of the slices that have begun and not ended.
    open: HashMap<u64, Vec<usize>>,
    /// By flow, the id of the slice at which it starts.
    flow_origins: HashMap<u64, usize>,
    /// Each flow that ends, and the id of the slice at which it does.
    flow_targets: Vec<(u64, usize)>,
}

/// The state of one packet sequence: its interned strings and its clocks.
#[derive(Default)]
struct Sequence {
    categories: HashMap<u64, String>,
    names: HashMap<u64, String>,
    annotation_names: HashMap<u64, String>,
    annotation_texts: HashMap<u64, String>,
    default_clock: u32,
    incremental_clocks: HashMap<u32, u64>,
}

/// Decodes a trace, and panics if it breaks one of Perfetto's rules.
pub fn decode(bytes: &[u8]) -> Trace {
    let mut decoder = Decoder::default();
    decoder.read(bytes);
    decoder.finish()
}

/// Leaves out a last packet that was cut off.
pub fn whole_packets(bytes: &[u8]) -> &[u8] {
    let mut input = CodedInputStream::from_bytes(bytes);
    let mut end = 0;
    while input
        .read_raw_varint32()
        .and_then(|_tag| input.read_bytes())
        .is_ok()
    {
        end = input.pos() as usize;
    }
    &bytes[..end]
}

impl Decoder {
    fn read(&mut self, bytes: &[u8]) {
        let file = perfetto_protos::trace::Trace::parse_from_bytes(bytes).expect("a Perfetto trace");
        for packet in &file.packet {
            self.read_packet(packet);
        }
    }

    fn read_packet(&mut self, packet: &TracePacket) {
        let sequence = self
            .sequences
            .entry(packet.trusted_packet_sequence_id())
            .or_default();
        sequence.update(packet);
        match &packet.data {
            Some(Data::CompressedPackets(compressed)) => {
                let mut bytes = Vec::new();
                ZlibDecoder::new(&compressed[..])
                    .read_to_end(&mut bytes)
                    .expect("zlib data");
                self.read(&bytes);
            }
            Some(Data::ChromeEvents(bundle)) => {
                for entry in &bundle.metadata {
                    let value = serde_json::from_str(entry.string_value()).expect("metadata is JSON");
                    self.trace.metadata.insert(entry.name().into(), value);
                }
            }
            Some(Data::TrackDescriptor(track)) => {
                if let Some(process) = track.process.as_ref() {
                    self.trace.titles.push(process.process_name().into());
                    self.trace.displayed_pids.push(process.pid());
                }
                self.track_names.insert(track.uuid(), track.name().into());
            }
            Some(Data::TrackEvent(event)) if event.type_() == Type::TYPE_COUNTER => {
                let values = self
                    .trace
                    .counters
                    .entry(self.track_names[&event.track_uuid()].clone())
                    .or_default();
                values.push((sequence.time_of(packet), event.double_counter_value()));
            }
            Some(Data::TrackEvent(event)) => {
                let time = sequence.time_of(packet);
                if event.type_() == Type::TYPE_SLICE_END {
                    self.end(event, time);
                } else {
                    let slice = Slice {
                        sequence: packet.trusted_packet_sequence_id(),
                        ..sequence.slice(event, time)
                    };
                    self.begin(event, slice);
                }
            }
            _ => {}
        }
    }

    fn begin(&mut self, event: &TrackEvent, slice: Slice) {
        let id = self.trace.slices.len();
        self.trace.slices.push(Slice {
            id,
            track: self.track_names[&event.track_uuid()].clone(),
            ..slice
        });
        if event.type_() == Type::TYPE_SLICE_BEGIN {
            self.open.entry(event.track_uuid()).or_default().push(id);
        }
        for &flow in &event.flow_ids {
            assert!(
                self.flow_origins.insert(flow, id).is_none(),
                "two arrows have the id {flow}"
            );
        }
        self.flow_targets
            .extend(event.terminating_flow_ids.iter().map(|&flow| (flow, id)));
    }

    fn end(&mut self, event: &TrackEvent, time: Time) {
        let id = self
            .open
            .get_mut(&event.track_uuid())
            .and_then(Vec::pop)
            .expect("an end follows a begin");
        self.trace.slices[id].end = time;
    }

    fn finish(mut self) -> Trace {
        assert!(self.open.values().all(Vec::is_empty), "a slice never ends");
        let slices = &mut self.trace.slices;
        slices.sort_by_key(|slice| slice.start);
        let indices: HashMap<usize, usize> = slices.iter().map(|slice| slice.id).zip(0..).collect();
        for (flow, target) in self.flow_targets {
            let origin = self
                .flow_origins
                .remove(&flow)
                .expect("an arrow has one origin and one target");
            let earlier = slices[indices[&target]].cause.replace(indices[&origin]);
            assert!(earlier.is_none(), "two arrows end at one slice");
        }
        assert!(self.flow_origins.is_empty(), "an arrow has no target");
        self.trace
    }
}

impl Sequence {
    fn update(&mut self, packet: &TracePacket) {
        if packet.sequence_flags() & STATE_CLEARED != 0 {
            *self = Self::default();
        }
        if let Some(defaults) = packet.trace_packet_defaults.as_ref() {
            self.default_clock = defaults.timestamp_clock_id();
        }
        if packet.has_clock_snapshot() {
            let clocks = packet
                .clock_snapshot()
                .clocks
                .iter()
                .filter(|clock| clock.is_incremental());
            self.incremental_clocks
                .extend(clocks.map(|clock| (clock.clock_id(), clock.timestamp())));
        }
        if let Some(data) = packet.interned_data.as_ref() {
            self.categories.extend(
                data.event_categories
                    .iter()
                    .map(|category| (category.iid(), category.name().into())),
            );
            self.names.extend(
                data.event_names
                    .iter()
                    .map(|name| (name.iid(), name.name().into())),
            );
            let names = &data.debug_annotation_names;
            let texts = &data.debug_annotation_string_values;
            self.annotation_names
                .extend(names.iter().map(|name| (name.iid(), name.name().into())));
            self.annotation_texts.extend(
                texts
                    .iter()
                    .map(|text| (text.iid(), String::from_utf8_lossy(text.str()).into())),
            );
        }
    }

    fn time_of(&mut self, packet: &TracePacket) -> Time {
        let time = match self
            .incremental_clocks
            .get_mut(&packet.timestamp_clock_id.unwrap_or(self.default_clock))
        {
            Some(clock) => {
                *clock += packet.timestamp();
                *clock
            }
            None => packet.timestamp(),
        };
        time.try_into().expect("a time that Perfetto can hold")
    }

    fn slice(&self, event: &TrackEvent, time: Time) -> Slice {
        let argument = |annotation: &DebugAnnotation| {
            (
                self.annotation_names[&annotation.name_iid()].clone(),
                self.value(annotation),
            )
        };
        Slice {
            category: self.categories[&event.category_iids[0]].clone(),
            name: self.names[&event.name_iid()].clone(),
            start: time,
            end: time,
            args: event.debug_annotations.iter().map(argument).collect(),
            ..Slice::default()
        }
    }

    fn value(&self, annotation: &DebugAnnotation) -> Value {
        use debug_annotation::Value::*;
        match annotation.value.as_ref().expect("an annotation has a value") {
            BoolValue(flag) => (*flag).into(),
            IntValue(number) => (*number).into(),
            UintValue(number) | PointerValue(number) => (*number).into(),
            DoubleValue(number) => (*number).into(),
            StringValue(text) => text.as_str().into(),
            StringValueIid(iid) => self.annotation_texts[iid].as_str().into(),
            other => panic!("an annotation of an unexpected kind: {other:?}"),
        }
    }
}
