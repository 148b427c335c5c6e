//! Times as decimal microseconds. At the size of an epoch time a float resolves only 250 ns, so digits are used.

use std::fmt;

use crate::model::Time;

/// The latest time that a capture may have. It is in the year 2096, so that two times can be added.
pub const MAX_TIME: Time = 4_000_000_000_000_000_000;

/// Parses microseconds into nanoseconds. Returns `None` for what is no number, or is out of range.
pub fn parse(text: &str) -> Option<Time> {
    let text = text.trim_ascii();
    let time = parse_decimal(text.as_bytes()).or_else(|| {
        // It has a sign or an exponent, if it is a number in range at all.
        let microseconds = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
        Some((microseconds * 1e3).round() as Time)
    })?;
    (-MAX_TIME..=MAX_TIME).contains(&time).then_some(time)
}

/// Parses digits, with or without a fraction.
fn parse_decimal(text: &[u8]) -> Option<Time> {
    let mut microseconds: Time = 0;
    let mut rest = text;
    while let [digit @ b'0'..=b'9', after @ ..] = rest
        && microseconds <= MAX_TIME / 1000
    {
        microseconds = 10 * microseconds + Time::from(digit - b'0');
        rest = after;
    }
    let fraction = match rest {
        _ if rest.len() == text.len() => return None,
        [] => rest,
        [b'.', fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => fraction,
        _ => return None,
    };
    microseconds
        .checked_mul(1000)?
        .checked_add(rounded_nanoseconds(fraction))
}

/// `fraction` holds the digits after the decimal point of a number of microseconds.
fn rounded_nanoseconds(fraction: &[u8]) -> Time {
    let digit = |index: usize| fraction.get(index).map_or(0, |byte| Time::from(byte - b'0'));
    100 * digit(0) + 10 * digit(1) + digit(2) + Time::from(digit(3) >= 5)
}

/// Displays nanoseconds as microseconds with three decimals.
#[derive(Clone, Copy)]
pub struct Microseconds(pub Time);

impl fmt::Display for Microseconds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.0 < 0 { "-" } else { "" };
        let nanoseconds = self.0.unsigned_abs();
        write!(
            formatter,
            "{sign}{}.{:03}",
            nanoseconds / 1000,
            nanoseconds % 1000
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_time_keeps_its_nanoseconds() {
        assert_eq!(parse("1736408883704643.212\t"), Some(1_736_408_883_704_643_212));
        assert_eq!(
            Microseconds(1_736_408_883_704_643_012).to_string(),
            "1736408883704643.012"
        );
        assert_eq!(
            ["7", "0.0005", "2e-2", "-1.5"].map(parse),
            [7000, 1, 20, -1500].map(Some)
        );
        assert_eq!(
            ["", "N/A", "nan", "1e30", "99999999999999999", "1,5"].map(parse),
            [None; 6]
        );
    }
}
