//! Encodes a packet that holds a track event, field by field.
//!
//! Nearly every packet is one of these, and the derived encoder spends most of its time measuring what is absent.
//! The field numbers are those in [`super::proto`], through which the reader decodes the packet.

use super::proto::{InternedData, PACKET_FIELD, wire_type};

/// The field numbers of `TracePacket`.
mod packet_field {
    pub const TIMESTAMP: u32 = 8;
    pub const SEQUENCE_ID: u32 = 10;
    pub const TRACK_EVENT: u32 = 11;
    pub const INTERNED_DATA: u32 = 12;
    pub const TIMESTAMP_CLOCK_ID: u32 = 58;
}

/// The field numbers of `TrackEvent`.
mod event_field {
    pub const CATEGORY_IID: u32 = 3;
    pub const ANNOTATIONS: u32 = 4;
    pub const KIND: u32 = 9;
    pub const NAME_IID: u32 = 10;
    pub const TRACK_UUID: u32 = 11;
    pub const VALUE: u32 = 44;
    pub const FLOW_IDS: u32 = 47;
    pub const TERMINATING_FLOW_ID: u32 = 48;
}

/// The field numbers of `DebugAnnotation`.
mod annotation_field {
    pub const NAME_IID: u32 = 1;
    pub const FLAG: u32 = 2;
    pub const NUMBER: u32 = 4;
    pub const POINTER: u32 = 7;
    pub const TEXT_IID: u32 = 17;
}

/// The value of one of an event's annotations. An `iid` is the number of an interned string.
pub enum AnnotationValue {
    Flag(bool),
    Number(i64),
    Pointer(u64),
    Text { iid: u64 },
}

/// The fields that every event has.
pub struct EventHeader {
    pub sequence_id: u32,
    /// Such as [`super::proto::SLICE_BEGIN`].
    pub kind: i32,
    pub track_uuid: u64,
    pub timestamp: u64,
    /// `None` for the sequence's default clock.
    pub clock_id: Option<u32>,
}

/// Collects the fields of one event after another.
#[derive(Default)]
pub struct EventEncoder {
    fields: Vec<u8>,
    /// The strings that this event is the first to use.
    pub interned: Option<Box<InternedData>>,
}

impl EventEncoder {
    #[inline]
    pub fn set_name(&mut self, category_iid: u64, name_iid: u64) {
        put_number(&mut self.fields, event_field::CATEGORY_IID, category_iid);
        put_number(&mut self.fields, event_field::NAME_IID, name_iid);
    }

    #[inline]
    pub fn annotate(&mut self, name_iid: u64, value: AnnotationValue) {
        put_message(&mut self.fields, event_field::ANNOTATIONS, |out| {
            put_number(out, annotation_field::NAME_IID, name_iid);
            match value {
                AnnotationValue::Flag(flag) => put_number(out, annotation_field::FLAG, flag.into()),
                AnnotationValue::Number(number) => put_number(out, annotation_field::NUMBER, number as u64),
                AnnotationValue::Pointer(address) => put_number(out, annotation_field::POINTER, address),
                AnnotationValue::Text { iid } => put_number(out, annotation_field::TEXT_IID, iid),
            }
        });
    }

    /// Starts an arrow at this event. Perfetto calls an arrow a flow.
    #[inline]
    pub fn start_flow(&mut self, id: u64) {
        put_fixed(&mut self.fields, event_field::FLOW_IDS, id);
    }

    #[inline]
    pub fn end_flow(&mut self, id: u64) {
        put_fixed(&mut self.fields, event_field::TERMINATING_FLOW_ID, id);
    }

    pub fn set_counter_value(&mut self, value: f64) {
        put_fixed(&mut self.fields, event_field::VALUE, value.to_bits());
    }

    /// Appends the event's packet to `out`. The encoder is then ready for the next event.
    pub fn finish(&mut self, out: &mut Vec<u8>, header: EventHeader) {
        put_message(out, PACKET_FIELD, |out| {
            put_number(out, packet_field::TIMESTAMP, header.timestamp);
            put_number(out, packet_field::SEQUENCE_ID, header.sequence_id.into());
            put_message(out, packet_field::TRACK_EVENT, |out| {
                put_number(out, event_field::KIND, header.kind as u64);
                put_number(out, event_field::TRACK_UUID, header.track_uuid);
                out.append(&mut self.fields);
            });
            if let Some(clock_id) = header.clock_id {
                put_number(out, packet_field::TIMESTAMP_CLOCK_ID, clock_id.into());
            }
            if let Some(data) = self.interned.take() {
                prost::encoding::message::encode(packet_field::INTERNED_DATA, &*data, out);
            }
        });
    }
}

#[inline(always)]
fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
fn put_number(out: &mut Vec<u8>, field: u32, value: u64) {
    put_varint(out, wire_type::key(field, wire_type::VARINT));
    put_varint(out, value);
}

#[inline(always)]
fn put_fixed(out: &mut Vec<u8>, field: u32, value: u64) {
    put_varint(out, wire_type::key(field, wire_type::FIXED_64));
    out.extend(value.to_le_bytes());
}

/// Appends a nested message, whose fields `fill` writes. One byte is left for its length, which is nearly always enough.
#[inline(always)]
fn put_message(out: &mut Vec<u8>, field: u32, fill: impl FnOnce(&mut Vec<u8>)) {
    put_varint(out, wire_type::key(field, wire_type::BYTES));
    let length_index = out.len();
    out.push(0);
    fill(out);
    let length = out.len() - length_index - 1;
    if length < 0x80 {
        out[length_index] = length as u8;
    } else {
        let mut encoded_length = Vec::new();
        put_varint(&mut encoded_length, length as u64);
        out.splice(length_index..=length_index, encoded_length);
    }
}
