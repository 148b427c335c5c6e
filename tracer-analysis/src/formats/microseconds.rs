//! Times as decimal microseconds. At the size of an epoch time a float resolves only 250 ns, so digits are used.

use std::fmt;

use crate::model::Time;

/// Up to the year 2096, so that two times can be added.
pub const LATEST: Time = 4_000_000_000_000_000_000;

pub fn parse(text: &str) -> Option<Time> {
    let text = text.trim_ascii();
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let time = if whole
        .bytes()
        .chain(fraction.bytes())
        .all(|byte| byte.is_ascii_digit())
        && !whole.is_empty()
    {
        let digit = |place| {
            fraction
                .as_bytes()
                .get(place)
                .map_or(0, |byte| Time::from(byte - b'0'))
        };
        let nanoseconds = 100 * digit(0) + 10 * digit(1) + digit(2) + Time::from(digit(3) >= 5);
        whole
            .parse::<Time>()
            .ok()?
            .checked_mul(1000)?
            .checked_add(nanoseconds)?
    } else {
        (text.parse::<f64>().ok().filter(|number| number.is_finite())? * 1e3).round() as Time
    };
    (-LATEST..=LATEST).contains(&time).then_some(time)
}

#[derive(Clone, Copy)]
pub struct Microseconds(pub Time);

impl fmt::Display for Microseconds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, size) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        write!(formatter, "{sign}{}.{:03}", size / 1000, size % 1000)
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
