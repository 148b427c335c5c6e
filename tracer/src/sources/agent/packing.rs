//! Packs the agent's records to about a tenth of their size, for the time that they wait.
//!
//! Apart from its times and its id, nearly every record repeats an earlier one. The first such record is the *template* of the
//! others. A packed record is four varints: the number of its template, the time since the start of the record before,
//! its duration, and the difference from the id before.

use std::mem::offset_of;

use foldhash::HashMap;
use prost::encoding::{decode_varint, encode_varint};
use tracer_common::ring::Record;

use super::records::{RawRecord, split};

/// A job may put a counter in its names. Once the templates have this size, further ones are not kept.
const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// Instead of a template's number, this says that the template itself follows, after its length.
const WRITTEN_OUT: u64 = 0;
/// A record's times and its id lie between these two offsets.
const HEAD_BYTES: usize = offset_of!(Record, start);
const TAIL_OFFSET: usize = offset_of!(Record, count);

/// The templates of all records that have been packed. Batches can be unpacked in any order.
#[derive(Default)]
pub struct RecordPacker {
    /// The template with number 1 comes first.
    templates: Vec<Box<[u8]>>,
    /// By the bytes before the times, and then by those after the id.
    numbers: HashMap<[u8; HEAD_BYTES], HashMap<Box<[u8]>, u64>>,
    template_bytes: usize,
}

/// What the next record is stored as a difference from.
#[derive(Default)]
struct Position {
    start: u64,
    id: u64,
}

/// Makes a small difference of either sign a small number.
fn zigzag(difference: u64) -> u64 {
    (difference << 1) ^ ((difference as i64 >> 63) as u64)
}

fn unzigzag(number: u64) -> u64 {
    (number >> 1) ^ (number & 1).wrapping_neg()
}

impl RecordPacker {
    /// Appends one batch of records to `packed`.
    pub fn pack(&mut self, records: &[u8], packed: &mut Vec<u8>) {
        let mut previous = Position::default();
        for record in split(records) {
            let Record { start, end, id, .. } = record.header;
            self.write_template(record.bytes, packed);
            encode_varint(zigzag(start.wrapping_sub(previous.start)), packed);
            encode_varint(end.wrapping_sub(start), packed);
            encode_varint(zigzag(id.wrapping_sub(previous.id)), packed);
            previous = Position { start, id };
        }
    }

    fn write_template(&mut self, record: &[u8], packed: &mut Vec<u8>) {
        let head = record.first_chunk().expect("a record has a whole header");
        let tail = &record[TAIL_OFFSET..];
        if let Some(number) = self.numbers.get(head).and_then(|by_tail| by_tail.get(tail)) {
            encode_varint(*number, packed);
        } else if self.template_bytes < MAX_TEMPLATE_BYTES {
            self.template_bytes += record.len();
            self.templates.push(record.into());
            let number = self.templates.len() as u64;
            self.numbers.entry(*head).or_default().insert(tail.into(), number);
            encode_varint(number, packed);
        } else {
            encode_varint(WRITTEN_OUT, packed);
            encode_varint(record.len() as u64, packed);
            packed.extend(record);
        }
    }

    /// The records of one batch that [`Self::pack`] has made.
    pub fn unpack<'a>(&'a self, mut packed: &'a [u8]) -> impl Iterator<Item = RawRecord<'a>> {
        let mut previous = Position::default();
        std::iter::from_fn(move || {
            let template: &[u8] = match next_number(&mut packed)? {
                WRITTEN_OUT => {
                    let length = next_number(&mut packed)? as usize;
                    packed.split_off(..length)?
                }
                number => self.templates.get(number as usize - 1)?,
            };
            let mut record = split(template).next()?;
            let header = &mut record.header;
            header.start = previous.start.wrapping_add(unzigzag(next_number(&mut packed)?));
            header.end = header.start.wrapping_add(next_number(&mut packed)?);
            header.id = previous.id.wrapping_add(unzigzag(next_number(&mut packed)?));
            previous = Position {
                start: header.start,
                id: header.id,
            };
            Some(record)
        })
    }
}

fn next_number(packed: &mut &[u8]) -> Option<u64> {
    decode_varint(packed).ok()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;

    fn as_written<'a>(records: impl Iterator<Item = RawRecord<'a>>) -> Vec<Vec<u8>> {
        let bytes = |RawRecord { header, texts, .. }| [header.as_bytes(), &texts.concat()].concat();
        records.map(bytes).collect()
    }

    fn record(name: &str, start: u64, id: u64) -> Vec<u8> {
        let header = Record {
            text_bytes: [name.len() as u16, 0, 0],
            start,
            end: start.wrapping_add(3000),
            id,
            ..Record::default()
        };
        [header.as_bytes(), name.as_bytes()].concat()
    }

    #[test]
    fn records_that_repeat_take_a_few_bytes_each() {
        let name = "Axpy_233851a3505389e43928a8bba133a74d_high_performance_210000000";
        let records: Vec<u8> = (0..1000)
            .flat_map(|id| record(name, (1 << 60) + 5000 * id, id))
            .collect();
        let mut packed = Vec::new();
        RecordPacker::default().pack(&records, &mut packed);
        assert!(packed.len() < 7 * 1000, "{}", packed.len());
    }

    #[test]
    fn names_without_end_fill_no_memory_and_still_come_back() {
        let records: Vec<u8> = (0..40_000)
            .flat_map(|id| record(&format!("mark {id}"), id, id))
            .collect();
        let mut packer = RecordPacker::default();
        let mut packed = Vec::new();
        packer.pack(&records, &mut packed);
        assert!(packer.templates.len() < 20_000);
        assert!(as_written(packer.unpack(&packed)) == as_written(split(&records)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn whatever_the_job_writes_comes_back(
            records in vec(prop_oneof![
                20 => ("[ab]{0,2}", any::<u64>(), any::<u64>()).prop_map(|(name, start, id)| record(&name, start, id)),
                1 => vec(any::<u8>(), 0..80),
            ], 0..40),
        ) {
            let records = records.concat();
            let mut packer = RecordPacker::default();
            let mut packed = Vec::new();
            packer.pack(&records, &mut packed);
            prop_assert_eq!(as_written(packer.unpack(&packed)), as_written(split(&records)));
        }
    }
}
