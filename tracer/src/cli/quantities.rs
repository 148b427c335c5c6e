//! Times and sizes, as people type them.

use tracer_analysis::model::{MILLISECOND, SECOND, Time};

/// Splits `1.5 ms` into its number and its unit, in lower case.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    Some((
        number.trim().parse().ok().filter(|number| *number > 0.0)?,
        unit.to_lowercase(),
    ))
}

pub fn parse_time(text: &str) -> Result<Time, String> {
    let nanoseconds = split(text).and_then(|(number, unit)| {
        let unit = match unit.as_str() {
            "ms" => MILLISECOND,
            "" | "s" | "sec" => SECOND,
            "m" | "min" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        Some(number * unit as f64)
    });
    let a_millisecond_to_a_year = MILLISECOND as f64..=3.2e7 * SECOND as f64;
    let time = nanoseconds.filter(|time| a_millisecond_to_a_year.contains(time));
    time.map(|time| time as Time)
        .ok_or_else(|| "expected a time from 1ms to a year, such as 5, 5s, 500ms, 2m or 1h".into())
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = split(text).and_then(|(number, unit)| {
        let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
            unit.strip_prefix(prefix)
                .is_some_and(|rest| ["", "b"].contains(&rest) || (rest == "ib" && !prefix.is_empty()))
        })?;
        Some((number * 1024f64.powi(power as i32)) as u64)
    });
    bytes
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| "expected a size such as 500M or 2GiB".into())
}

/// A percentage, with or without its sign, as a share of 1.
pub fn parse_share(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|it| *it > 0.0 && *it <= 100.0);
    percent
        .map(|percent| percent / 100.0)
        .ok_or_else(|| "expected a percentage above 0 and up to 100, such as 5%".into())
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
