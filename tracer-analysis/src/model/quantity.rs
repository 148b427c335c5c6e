//! Times, sizes and shares, as people read them.

use super::{MICROSECOND, MILLISECOND, SECOND, Time};

pub fn time(time: Time) -> String {
    let (unit, name) = match time.saturating_abs() {
        ..MILLISECOND => (MICROSECOND, "us"),
        MILLISECOND..10_000_000_000 => (MILLISECOND, "ms"),
        _ => (SECOND, "s"),
    };
    let number = time as f64 / unit as f64;
    format!(
        "{number:.*} {name}",
        if number.abs() < 10.0 && unit > MICROSECOND {
            2
        } else {
            1
        }
    )
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x400 => format!("{bytes} B"),
        0x400..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / 1048576.0),
        _ => format!("{:.2} GiB", bytes as f64 / 1073741824.0),
    }
}

pub fn percent(share: f64) -> String {
    format!(
        "{:.*}%",
        usize::from(share != 0.0 && share.abs() < 0.0995),
        100.0 * share
    )
}
