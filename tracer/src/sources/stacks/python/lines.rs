//! From an instruction to its line, in each of CPython's three encodings.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Table {
    /// Up to 3.9: pairs of how far the next line's code starts, and how far on that line is.
    Starts,
    /// 3.10: pairs of a range's length, and how far on its line is.
    Ranges,
    /// From 3.11: entries of varying length, with columns too.
    Locations,
}

/// Each range of bytecode by its end, in bytes, with its line. Code that has no line gets the one before it.
pub fn decode(table: Table, bytes: &[u8], first_line: i32) -> Vec<(u32, u32)> {
    let (mut ranges, mut end, mut line) = (Vec::new(), 0u32, first_line);
    let mut add = |length: u32, before: i32, after: i32| {
        (end, line) = (end.saturating_add(length), line.saturating_add(before));
        ranges.push((end, line.max(0) as u32));
        line = line.saturating_add(after);
    };
    let pairs = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&[length, change]| (u32::from(length), change as i8));
    match table {
        Table::Starts => {
            pairs.for_each(|(length, change)| add(length, 0, change.into()));
            add(u32::MAX, 0, 0);
        }
        Table::Ranges => {
            pairs.for_each(|(length, it)| add(length, if it == i8::MIN { 0 } else { it.into() }, 0))
        }
        // Only an entry's first byte has its top bit set.
        Table::Locations => {
            for entry in bytes.chunk_by(|_, next| next & 0x80 == 0) {
                let change = match entry[0] >> 3 & 15 {
                    form @ 10..=12 => i32::from(form) - 10,
                    13 | 14 => signed_number(&entry[1..]),
                    _ => 0,
                };
                add(2 * (u32::from(entry[0] & 7) + 1), change, 0);
            }
        }
    }
    ranges
}

/// Six bits a byte, the lowest first; the very lowest is the sign.
fn signed_number(bytes: &[u8]) -> i32 {
    let length = bytes
        .iter()
        .position(|byte| byte & 0x40 == 0)
        .map_or(0, |last| last + 1)
        .min(5);
    let number = bytes[..length]
        .iter()
        .rev()
        .fold(0, |number, byte| number << 6 | i32::from(byte & 0x3f));
    if number & 1 == 1 {
        -(number >> 1)
    } else {
        number >> 1
    }
}
