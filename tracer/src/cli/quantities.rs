//! Parses times, sizes and percentages as people type them.

use tracer_analysis::model::{MILLISECOND, SECOND, Time};

/// A little more than a year.
const MAX_TIME: Time = 32_000_000 * SECOND;
/// The prefix of each power of 1,024.
const SIZE_PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];

/// A positive number with its unit, such as `1.5 ms`.
struct Quantity {
    number: f64,
    /// In lower case. It is empty if there is no unit.
    unit: String,
}

impl Quantity {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let unit_start = text.find(char::is_alphabetic).unwrap_or(text.len());
        let (number, unit) = text.split_at(unit_start);
        Some(Self {
            number: number.trim().parse().ok().filter(|number| *number > 0.0)?,
            unit: unit.to_lowercase(),
        })
    }

    fn nanoseconds(self) -> Option<f64> {
        let unit = match self.unit.as_str() {
            "ms" => MILLISECOND,
            "" | "s" | "sec" => SECOND,
            "m" | "min" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        Some(self.number * unit as f64)
    }

    /// `k`, `kb` and `kib` all mean 1,024 bytes.
    fn bytes(self) -> Option<u64> {
        let power = SIZE_PREFIXES
            .iter()
            .position(|prefix| match self.unit.strip_prefix(prefix) {
                Some("" | "b") => true,
                Some("ib") => !prefix.is_empty(),
                _ => false,
            })?;
        Some((self.number * 1024f64.powi(power as i32)) as u64)
    }
}

/// Parses a time such as `500ms` or `2m`. A number with no unit is in seconds.
pub fn parse_time(text: &str) -> Result<Time, String> {
    Quantity::parse(text)
        .and_then(Quantity::nanoseconds)
        .filter(|time| (MILLISECOND as f64..=MAX_TIME as f64).contains(time))
        .map(|time| time as Time)
        .ok_or_else(|| "expected a time from 1ms to a year, such as 5, 5s, 500ms, 2m or 1h".into())
}

/// Parses a size such as `500M` or `2GiB` into bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    Quantity::parse(text)
        .and_then(Quantity::bytes)
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| "expected a size such as 500M or 2GiB".into())
}

/// Parses a percentage of a whole into a share of 1.
pub fn parse_share(text: &str) -> Result<f64, String> {
    match percentage(text) {
        Some(percent) if percent > 0.0 && percent <= 100.0 => Ok(percent / 100.0),
        _ => Err("expected a percentage above 0 and up to 100, such as 5%".into()),
    }
}

/// Parses a percentage by which something grows into a share of 1. It may be 0, or more than 100.
pub fn parse_increase(text: &str) -> Result<f64, String> {
    match percentage(text) {
        Some(percent) if percent.is_finite() && percent >= 0.0 => Ok(percent / 100.0),
        _ => Err("expected a percentage, such as 5%".into()),
    }
}

/// The number of a percentage, which may or may not end in `%`.
fn percentage(text: &str) -> Option<f64> {
    text.trim().trim_end_matches('%').trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_without_a_unit_is_in_seconds() {
        assert_eq!(
            ["5", "0.5 s", "250ms", "2m"].map(parse_time),
            [5_000, 500, 250, 120_000].map(|ms| Ok(ms * MILLISECOND))
        );
        for wrong in ["", "0", "-1", "5x", "1,5", "nan", "inf", "1e30", "s"] {
            assert!(parse_time(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn sizes_are_in_powers_of_1024() {
        assert_eq!(
            ["100", "4k", "1.5MB", "2 GiB"].map(parse_size),
            [100, 4096, 3 << 19, 2 << 30].map(Ok)
        );
        assert!(parse_size("5 apples").is_err() && parse_size("0").is_err());
    }
}
