//! Formats times, sizes and shares for people.

use super::text::counted;
use super::time::{MICROSECOND, MILLISECOND, SECOND, Time};

const KIBIBYTE: u64 = 1 << 10;
const MEBIBYTE: u64 = 1 << 20;
const GIBIBYTE: u64 = 1 << 30;
/// Shorter times are shown in milliseconds.
const MIN_TIME_IN_SECONDS: Time = 10 * SECOND;
/// The smallest share that rounds to 10.0%.
const MIN_TWO_DIGIT_SHARE: f64 = 0.0995;

/// A length of time in a suitable unit, such as `3.25 ms`.
pub fn time(time: Time) -> String {
    let (unit, symbol) = match time.saturating_abs() {
        ..MILLISECOND => (MICROSECOND, "us"),
        MILLISECOND..MIN_TIME_IN_SECONDS => (MILLISECOND, "ms"),
        _ => (SECOND, "s"),
    };
    let number = time as f64 / unit as f64;
    let decimals = if number.abs() < 10.0 && unit > MICROSECOND {
        2
    } else {
        1
    };
    format!("{number:.decimals$} {symbol}")
}

/// A long or estimated time as a whole number of a suitable unit, such as `12 minutes`.
pub fn rough_time(seconds: f64) -> String {
    const UNITS: [(f64, &str); 3] = [(86400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let fitting = UNITS.into_iter().find(|(length, _)| seconds >= 3.0 * length);
    let (length, unit) = fitting.unwrap_or((1.0, "second"));
    counted((seconds / length).round() as usize, unit)
}

/// A size in a suitable unit, such as `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    let in_unit = |unit: u64| bytes as f64 / unit as f64;
    match bytes {
        ..KIBIBYTE => format!("{bytes} B"),
        KIBIBYTE..MEBIBYTE => format!("{:.1} KiB", in_unit(KIBIBYTE)),
        MEBIBYTE..GIBIBYTE => format!("{:.1} MiB", in_unit(MEBIBYTE)),
        _ => format!("{:.2} GiB", in_unit(GIBIBYTE)),
    }
}

/// A share of 1 as a percentage. It has a decimal only below 10%.
pub fn percent(share: f64) -> String {
    let decimals = usize::from(share != 0.0 && share.abs() < MIN_TWO_DIGIT_SHARE);
    format!("{:.decimals$}%", 100.0 * share)
}
