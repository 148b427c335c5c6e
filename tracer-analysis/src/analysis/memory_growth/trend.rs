//! Finds a straight rise at the end of a series.
//!
//! A window is cut into equal parts, and only the floor of each part counts. Saw teeth that are shorter than a part
//! then vanish, and a leak under them shows. Windows of all lengths are tried.

use super::series::{Point, Series};
use crate::model::{SECOND, Time};

const PARTS: usize = 8;
const MIN_POINTS_PER_PART: usize = 2;
const SHORTEST_WINDOW: Time = 20 * SECOND;
/// Each window is this much shorter than the one before.
const WINDOW_FACTOR: f64 = 0.85;
const MIN_GROWN_BYTES: f64 = (32 << 20) as f64;
/// Each floor must be above the one before by this share of the mean rise. That rules out single jumps.
const MIN_SHARE_OF_MEAN_RISE: f64 = 0.25;
/// How far a floor may lie from the straight line, as a share of the whole rise.
const MAX_DEVIATION: f64 = 0.08;
/// The later half must rise at this share of the earlier half's rate. That rules out growth that levels off.
const MIN_SHARE_OF_EARLIER_RATE: f64 = 0.9;
/// With less than this share of it above all earlier floors, a rise is taken for a tooth of a saw.
const MIN_SHARE_ABOVE_EARLIER_FLOORS: f64 = 0.7;
/// A leak raises the peak of the later half by half of the whole rise. This share of the rise counts as a record.
const MIN_SHARE_ABOVE_EARLIER_PEAKS: f64 = 0.25;

/// A steady rise that lasts until now.
#[derive(Clone, Copy)]
pub(super) struct Trend {
    pub bytes_per_second: f64,
    /// The length of the window.
    pub duration: Time,
    /// For how long the floors have been above all earlier ones.
    pub rising_seconds: f64,
    /// The peaks rise too, above all that the process has ever used. Otherwise the rise may be one long tooth of a saw.
    pub sets_records: bool,
}

/// The floor of a part, with its time counted from the start of the window.
#[derive(Clone, Copy)]
struct Floor {
    seconds: f64,
    bytes: f64,
}

/// The trend of the longest window that has one.
pub(super) fn find(series: &Series, now: Time) -> Option<Trend> {
    let points = series.points();
    let end = points.last()?.end;
    let shorter = |duration: &Time| Some((*duration as f64 * WINDOW_FACTOR) as Time);
    std::iter::successors(Some(end - points[0].start), shorter)
        // A rise that was last seen long ago, because steps have stopped, is no longer known to go on.
        .take_while(|duration| *duration >= SHORTEST_WINDOW.max(2 * (now - end)))
        .find_map(|duration| in_window(series, end - duration, duration))
        .filter(|trend| trend.bytes_per_second * trend.rising_seconds >= MIN_GROWN_BYTES)
}

/// Whether the newest floors rise fast enough to become a trend.
pub(super) fn may_begin(series: &Series) -> bool {
    let Some([first, _, middle, _, last]) = series.points().last_chunk() else {
        return false;
    };
    let min_rate = MIN_GROWN_BYTES / SHORTEST_WINDOW as f64;
    let rises = |from: &Point, to: &Point| {
        to.floor.saturating_sub(from.floor) as f64 > min_rate * (to.end - from.end) as f64 / 2.0
    };
    rises(first, middle) && rises(middle, last)
}

fn in_window(series: &Series, start: Time, duration: Time) -> Option<Trend> {
    let points = series.points();
    let (before, window) = points.split_at(points.partition_point(|point| point.floor_time < start));
    let parts = cut_into_parts(window, start, duration)?;
    let floors = parts.map(|part| Floor {
        seconds: (part.floor_time - start) as f64 / SECOND as f64,
        bytes: part.floor as f64,
    });
    let grown = floors[PARTS - 1].bytes - floors[0].bytes;
    if grown < MIN_GROWN_BYTES || !is_straight(&floors, grown) {
        return None;
    }

    // A tooth of a saw only returns to where an earlier tooth was.
    let earlier_floors = before.iter().chain(&parts[..1]).map(|point| point.highest_floor);
    let above_earlier_floors = parts[PARTS - 1]
        .highest_floor
        .saturating_sub(earlier_floors.max()?);
    let new_share = (above_earlier_floors as f64 / grown).min(1.0);
    let is_tooth = new_share < MIN_SHARE_ABOVE_EARLIER_FLOORS;

    let (earlier_half, later_half) = parts.split_at(PARTS / 2);
    let seen_peak = before.iter().chain(earlier_half).map(|point| point.peak).max()?;
    let later_peak = later_half.iter().map(|point| point.peak).max()?;
    let is_far_above =
        |peak: u64| later_peak.saturating_sub(peak) as f64 >= MIN_SHARE_ABOVE_EARLIER_PEAKS * grown;
    Some(Trend {
        bytes_per_second: slope(&floors),
        duration,
        rising_seconds: new_share * (floors[PARTS - 1].seconds - floors[0].seconds),
        sets_records: !is_tooth && is_far_above(seen_peak) && series.earlier_peak().is_some_and(is_far_above),
    })
}

/// Returns `None` if a part has too few points.
fn cut_into_parts(mut window: &[Point], start: Time, duration: Time) -> Option<[Point; PARTS]> {
    let mut parts = [*window.first()?; PARTS];
    for (index, part) in parts.iter_mut().enumerate() {
        let end = start + duration - (PARTS - 1 - index) as Time * (duration / PARTS as Time);
        let (points, rest) = window.split_at(window.partition_point(|point| point.floor_time <= end));
        if points.len() < MIN_POINTS_PER_PART {
            return None;
        }
        *part = points.iter().copied().reduce(Point::merged)?;
        window = rest;
    }
    Some(parts)
}

fn is_straight(floors: &[Floor; PARTS], grown: f64) -> bool {
    let min_rise = MIN_SHARE_OF_MEAN_RISE * grown / (PARTS - 1) as f64;
    if floors
        .windows(2)
        .any(|pair| pair[1].bytes - pair[0].bytes < min_rise)
    {
        return false;
    }
    let rate = slope(floors);
    let centre = mean(floors);
    let deviation = |floor: &Floor| floor.bytes - centre.bytes - rate * (floor.seconds - centre.seconds);
    let (earlier_half, later_half) = floors.split_at(PARTS / 2);
    floors
        .iter()
        .all(|floor| deviation(floor).abs() <= MAX_DEVIATION * grown)
        && slope(later_half) >= MIN_SHARE_OF_EARLIER_RATE * slope(earlier_half)
}

fn mean(floors: &[Floor]) -> Floor {
    let count = floors.len() as f64;
    Floor {
        seconds: floors.iter().map(|floor| floor.seconds).sum::<f64>() / count,
        bytes: floors.iter().map(|floor| floor.bytes).sum::<f64>() / count,
    }
}

/// The slope of the line of least squares, in bytes a second.
fn slope(floors: &[Floor]) -> f64 {
    let centre = mean(floors);
    let mut covariance = 0.0;
    let mut variance = 0.0;
    for floor in floors {
        let seconds = floor.seconds - centre.seconds;
        covariance += seconds * (floor.bytes - centre.bytes);
        variance += seconds * seconds;
    }
    covariance / variance
}
