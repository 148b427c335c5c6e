//! The part of Perfetto's schema that npu-trace uses. It is proto2, so every scalar is optional.

use prost::Message;

pub const SEQUENCE_STATE_CLEARED: u32 = 1;
pub const CLOCK_BOOTTIME: u32 = 6;
pub const ORDER_EXPLICIT: i32 = 3;

// The kinds of `TrackEvent`.
pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;
pub const COUNTER: i32 = 4;

/// The field of `Trace` that holds its packets. A file is nothing but this field, repeated.
pub const PACKET_FIELD: u32 = 1;

/// How protobuf encodes a field's value.
pub mod wire_type {
    pub const VARINT: u8 = 0;
    pub const FIXED_64: u8 = 1;
    pub const BYTES: u8 = 2;

    /// The number that stands before a field's value.
    #[inline(always)]
    pub fn key(field: u32, wire_type: u8) -> u64 {
        u64::from(field) << 3 | u64::from(wire_type)
    }
}

/// One record of the file. It holds an event, a description, or a compressed chunk of other packets.
#[derive(Clone, Message)]
pub struct TracePacket {
    #[prost(message, optional, tag = "5")]
    pub chrome_events: Option<MetadataBundle>,
    #[prost(message, optional, tag = "6")]
    pub clock_snapshot: Option<ClockSnapshot>,
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, optional, tag = "10")]
    pub sequence_id: Option<u32>,
    #[prost(message, optional, tag = "11")]
    pub track_event: Option<TrackEvent>,
    #[prost(message, optional, boxed, tag = "12")]
    pub interned_data: Option<Box<InternedData>>,
    #[prost(uint32, optional, tag = "13")]
    pub sequence_flags: Option<u32>,
    #[prost(bytes = "vec", optional, tag = "50")]
    pub compressed_packets: Option<Vec<u8>>,
    #[prost(uint32, optional, tag = "58")]
    pub timestamp_clock_id: Option<u32>,
    #[prost(message, optional, tag = "59")]
    pub defaults: Option<TracePacketDefaults>,
    #[prost(message, optional, boxed, tag = "60")]
    pub track_descriptor: Option<Box<TrackDescriptor>>,
}

/// Perfetto's `ChromeEventBundle`, whose entries appear in its `metadata` table with the prefix `cr-`.
#[derive(Clone, Message)]
pub struct MetadataBundle {
    #[prost(message, repeated, tag = "2")]
    pub metadata: Vec<Metadata>,
}

/// One entry of Perfetto's `metadata` table.
#[derive(Clone, Message)]
pub struct Metadata {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub value: Option<String>,
}

/// The times on several clocks at one instant, which ties those clocks together.
#[derive(Clone, Message)]
pub struct ClockSnapshot {
    #[prost(message, repeated, tag = "1")]
    pub clocks: Vec<Clock>,
}

/// The time on one clock. The timestamps on an incremental clock are differences from the previous one.
#[derive(Clone, Message)]
pub struct Clock {
    #[prost(uint32, optional, tag = "1")]
    pub id: Option<u32>,
    #[prost(uint64, optional, tag = "2")]
    pub timestamp: Option<u64>,
    #[prost(bool, optional, tag = "3")]
    pub is_incremental: Option<bool>,
}

/// What a sequence's packets have where they say nothing else.
#[derive(Clone, Message)]
pub struct TracePacketDefaults {
    #[prost(uint32, optional, tag = "58")]
    pub timestamp_clock_id: Option<u32>,
}

/// The description of a track, which comes before its first event.
#[derive(Clone, Message)]
pub struct TrackDescriptor {
    #[prost(uint64, optional, tag = "1")]
    pub uuid: Option<u64>,
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "3")]
    pub process: Option<ProcessDescriptor>,
    #[prost(uint64, optional, tag = "5")]
    pub parent_uuid: Option<u64>,
    /// An empty message here makes the track a counter.
    #[prost(message, optional, tag = "8")]
    pub counter: Option<()>,
    #[prost(int32, optional, tag = "11")]
    pub child_ordering: Option<i32>,
    #[prost(int32, optional, tag = "12")]
    pub sibling_order_rank: Option<i32>,
}

/// The process that a track stands for.
#[derive(Clone, Message)]
pub struct ProcessDescriptor {
    #[prost(int32, optional, tag = "1")]
    pub pid: Option<i32>,
    #[prost(string, optional, tag = "6")]
    pub name: Option<String>,
}

/// A slice's begin or end, an instant, or a counter's value.
#[derive(Clone, Message)]
pub struct TrackEvent {
    #[prost(uint64, optional, tag = "3")]
    pub category_iid: Option<u64>,
    #[prost(message, repeated, tag = "4")]
    pub annotations: Vec<DebugAnnotation>,
    #[prost(int32, optional, tag = "9")]
    pub kind: Option<i32>,
    #[prost(uint64, optional, tag = "10")]
    pub name_iid: Option<u64>,
    #[prost(uint64, optional, tag = "11")]
    pub track_uuid: Option<u64>,
    #[prost(double, optional, tag = "44")]
    pub value: Option<f64>,
    #[prost(fixed64, repeated, packed = "false", tag = "47")]
    pub flow_ids: Vec<u64>,
    #[prost(fixed64, optional, tag = "48")]
    pub terminating_flow_id: Option<u64>,
}

/// One argument of an event. Exactly one of the fields for its value is set.
#[derive(Clone, Message)]
pub struct DebugAnnotation {
    #[prost(uint64, optional, tag = "1")]
    pub name_iid: Option<u64>,
    #[prost(bool, optional, tag = "2")]
    pub flag: Option<bool>,
    #[prost(int64, optional, tag = "4")]
    pub number: Option<i64>,
    #[prost(uint64, optional, tag = "7")]
    pub pointer: Option<u64>,
    #[prost(uint64, optional, tag = "17")]
    pub text_iid: Option<u64>,
}

/// The strings that a packet is the first of its sequence to use.
#[derive(Clone, Message)]
pub struct InternedData {
    #[prost(message, repeated, tag = "1")]
    pub categories: Vec<InternedString>,
    #[prost(message, repeated, tag = "2")]
    pub names: Vec<InternedString>,
    #[prost(message, repeated, tag = "3")]
    pub annotation_names: Vec<InternedString>,
    #[prost(message, repeated, tag = "29")]
    pub annotation_texts: Vec<InternedString>,
}

/// A string, and the number (`iid`) by which events refer to it.
#[derive(Clone, Message)]
pub struct InternedString {
    #[prost(uint64, optional, tag = "1")]
    pub iid: Option<u64>,
    #[prost(string, optional, tag = "2")]
    pub text: Option<String>,
}

/// The four kinds of interned string.
#[derive(Clone, Copy)]
pub enum StringTable {
    Categories,
    Names,
    AnnotationNames,
    AnnotationTexts,
}

impl StringTable {
    pub const ALL: [Self; 4] = [
        Self::Categories,
        Self::Names,
        Self::AnnotationNames,
        Self::AnnotationTexts,
    ];
}

impl InternedData {
    pub fn table(&mut self, table: StringTable) -> &mut Vec<InternedString> {
        match table {
            StringTable::Categories => &mut self.categories,
            StringTable::Names => &mut self.names,
            StringTable::AnnotationNames => &mut self.annotation_names,
            StringTable::AnnotationTexts => &mut self.annotation_texts,
        }
    }
}
