//! Encodes a packet that holds a track event, field by field.
//!
//! Nearly every packet is one of these, and the derived encoder spends most of its time measuring what is absent.
//! The numbers are those in [`super::proto`], through which the reader takes it back.

use super::proto::{InternedData, PACKET_FIELD};

const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const BYTES: u8 = 2;

pub enum Annotation {
    Flag(bool),
    Number(i64),
    Pointer(u64),
    Text { iid: u64 },
}

#[derive(Default)]
pub struct Event {
    fields: Vec<u8>,
    /// The strings that it is the first to use.
    pub interned: Option<Box<InternedData>>,
}

#[inline(always)]
fn varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline(always)]
fn key(out: &mut Vec<u8>, field: u32, wire_type: u8) {
    varint(out, u64::from(field) << 3 | u64::from(wire_type));
}

#[inline(always)]
fn number(out: &mut Vec<u8>, field: u32, value: u64) {
    key(out, field, VARINT);
    varint(out, value);
}

/// One byte is left for the length, which is nearly always enough.
#[inline(always)]
fn nested(out: &mut Vec<u8>, field: u32, fill: impl FnOnce(&mut Vec<u8>)) {
    key(out, field, BYTES);
    let at = out.len();
    out.push(0);
    fill(out);
    match out.len() - at - 1 {
        length @ ..0x80 => out[at] = length as u8,
        length => {
            let mut bytes = Vec::new();
            varint(&mut bytes, length as u64);
            out.splice(at..=at, bytes);
        }
    }
}

impl Event {
    #[inline]
    pub fn name(&mut self, category_iid: u64, name_iid: u64) {
        number(&mut self.fields, 3, category_iid);
        number(&mut self.fields, 10, name_iid);
    }

    #[inline]
    pub fn annotate(&mut self, name_iid: u64, value: Annotation) {
        nested(&mut self.fields, 4, |out| {
            number(out, 1, name_iid);
            match value {
                Annotation::Flag(flag) => number(out, 2, flag.into()),
                Annotation::Number(value) => number(out, 4, value as u64),
                Annotation::Pointer(address) => number(out, 7, address),
                Annotation::Text { iid } => number(out, 17, iid),
            }
        });
    }

    #[inline]
    pub fn flow(&mut self, id: u64, ends_here: bool) {
        key(&mut self.fields, if ends_here { 48 } else { 47 }, FIXED_64);
        self.fields.extend(id.to_le_bytes());
    }

    pub fn value(&mut self, value: f64) {
        key(&mut self.fields, 44, FIXED_64);
        self.fields.extend(value.to_le_bytes());
    }

    /// Appends the packet, and starts over.
    pub fn finish(
        &mut self,
        out: &mut Vec<u8>,
        sequence: u32,
        (kind, track_uuid): (i32, u64),
        (timestamp, clock): (u64, Option<u32>),
    ) {
        nested(out, PACKET_FIELD, |out| {
            number(out, 8, timestamp);
            number(out, 10, sequence.into());
            nested(out, 11, |out| {
                number(out, 9, kind as u64);
                number(out, 11, track_uuid);
                out.append(&mut self.fields);
            });
            clock.into_iter().for_each(|clock| number(out, 58, clock.into()));
            if let Some(data) = self.interned.take() {
                prost::encoding::message::encode(12, &*data, out);
            }
        });
    }
}
