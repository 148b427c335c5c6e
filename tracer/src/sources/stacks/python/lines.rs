//! From an instruction to its line, in each of CPython's three encodings.

/// How a code object's table of lines is encoded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LineEncoding {
    /// Up to 3.9: pairs of how far the next line's code starts, and how far on that line is.
    Starts,
    /// 3.10: pairs of a range's length, and how far on its line is.
    Ranges,
    /// From 3.11: entries of varying length, with columns too.
    Locations,
}

/// A range of bytecode that is all of one line. It starts where the range before it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LineRange {
    /// The offset in bytes at which the range ends.
    pub end: u32,
    pub line: u32,
}

/// The ranges that have been decoded so far, and the current position.
struct RangeBuilder {
    ranges: Vec<LineRange>,
    end: u32,
    line: i32,
}

impl RangeBuilder {
    fn add_range(&mut self, length: u32) {
        self.end = self.end.saturating_add(length);
        self.ranges.push(LineRange {
            end: self.end,
            line: self.line.max(0) as u32,
        });
    }

    fn move_line(&mut self, change: i32) {
        self.line = self.line.saturating_add(change);
    }
}

/// Decodes a table of lines. Code that has no line gets the line before it.
pub fn decode(encoding: LineEncoding, bytes: &[u8], first_line: i32) -> Vec<LineRange> {
    const NO_LINE: i8 = i8::MIN;
    let mut builder = RangeBuilder {
        ranges: Vec::new(),
        end: 0,
        line: first_line,
    };
    let (pairs, _) = bytes.as_chunks::<2>();
    match encoding {
        LineEncoding::Starts => {
            for &[length, change] in pairs {
                builder.add_range(length.into());
                builder.move_line((change as i8).into());
            }
            builder.add_range(u32::MAX);
        }
        LineEncoding::Ranges => {
            for &[length, change] in pairs {
                if change as i8 != NO_LINE {
                    builder.move_line((change as i8).into());
                }
                builder.add_range(length.into());
            }
        }
        LineEncoding::Locations => {
            // Only an entry's first byte has its top bit set. That byte has the entry's form and its length.
            for entry in bytes.chunk_by(|_, next| next & 0x80 == 0) {
                let change = match entry[0] >> 3 & 15 {
                    form @ 10..=12 => i32::from(form) - 10,
                    13 | 14 => signed_number(&entry[1..]),
                    _ => 0,
                };
                let instructions = u32::from(entry[0] & 7) + 1;
                builder.move_line(change);
                builder.add_range(2 * instructions);
            }
        }
    }
    builder.ranges
}

/// Reads a number of six bits a byte, the lowest first. The lowest bit of all is the sign.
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

#[cfg(test)]
mod tests {
    use super::*;

    fn ends_and_lines(encoding: LineEncoding, bytes: &[u8]) -> Vec<[u32; 2]> {
        let ranges = decode(encoding, bytes, 10);
        ranges.iter().map(|range| [range.end, range.line]).collect()
    }

    #[test]
    fn each_encoding_gives_the_line_of_each_range() {
        assert_eq!(
            ends_and_lines(LineEncoding::Starts, &[4, 1, 6, 0xff]),
            [[4, 10], [10, 11], [u32::MAX, 10]]
        );
        assert_eq!(
            ends_and_lines(LineEncoding::Ranges, &[4, 1, 6, 0x80]),
            [[4, 11], [10, 11]]
        );
        // Two instructions one line on, with columns; then one instruction three lines back.
        assert_eq!(
            ends_and_lines(LineEncoding::Locations, &[0xd9, 0, 5, 0xe8, 7]),
            [[4, 11], [6, 8]]
        );
    }
}
