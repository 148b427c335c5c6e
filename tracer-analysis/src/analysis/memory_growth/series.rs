//! The readings of one kind of memory, over any length of time and in bounded space.
//!
//! Memory rises and falls within a step, so readings are gathered into points that each hold the end of a step. A rise
//! during loading, an evaluation or a checkpoint is then one point, however long it takes.

use crate::model::{MILLISECOND, SECOND, Time};

/// A little less than the time between two readings of the host's memory.
const MIN_POINT_TIME: Time = 900 * MILLISECOND;
/// A job that shows no steps may still be loading. It gets long points, so that only a long rise counts.
const POINT_TIME_WITHOUT_STEPS: Time = 60 * SECOND;
/// With more points of one generation, the oldest two become one point of the next.
const MAX_POINTS_PER_GENERATION: usize = 64;

/// The readings of a span of time.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub start: Time,
    pub end: Time,
    /// The lowest reading.
    pub floor: u64,
    pub floor_time: Time,
    /// The highest floor of the points that were merged into this one.
    pub highest_floor: u64,
    pub peak: u64,
    /// How often points were merged to make this one.
    generation: u32,
}

impl Point {
    /// The point that covers this one and a later one.
    pub fn merged(self, later: Self) -> Self {
        let lower = if later.floor < self.floor { later } else { self };
        Self {
            start: self.start,
            end: later.end,
            highest_floor: self.highest_floor.max(later.highest_floor),
            peak: self.peak.max(later.peak),
            generation: self.generation + 1,
            ..lower
        }
    }
}

/// The history of one kind of memory. Older points are longer.
#[derive(Default)]
pub(super) struct Series {
    /// The oldest is first.
    points: Vec<Point>,
    /// The readings since the newest point.
    open: Option<Point>,
    has_any_step_ended: bool,
    has_step_ended_in_open: bool,
    /// The most that was used before the first point, if that is known.
    earlier_peak: Option<u64>,
    /// The source's record of its peak, at the newest reading.
    last_record: Option<u64>,
}

impl Series {
    /// `peak` is the most that has ever been used, if the source keeps such a record.
    pub fn add(&mut self, time: Time, bytes: u64, peak: Option<u64>) {
        if self.points.is_empty() && self.open.is_none() {
            self.earlier_peak = peak;
        }
        // A record shows what happened between two readings, but only when it changes.
        let new_peak = peak.filter(|_| peak != self.last_record).unwrap_or(0);
        let is_first = self.last_record.is_none();
        self.last_record = peak;
        let reading = Point {
            start: self.points.last().map_or(time, |newest| newest.end),
            end: time,
            floor: bytes,
            floor_time: time,
            highest_floor: 0,
            peak: if is_first { bytes } else { bytes.max(new_peak) },
            generation: 0,
        };
        let open = self.open.take().map_or(reading, |open| open.merged(reading));
        let is_complete = if self.has_any_step_ended {
            self.has_step_ended_in_open && time - open.start >= MIN_POINT_TIME
        } else {
            time - open.start >= POINT_TIME_WITHOUT_STEPS
        };
        if is_complete {
            self.push(open);
        } else {
            self.open = Some(open);
        }
    }

    /// What came before the first step is the job's start, and is forgotten.
    pub fn on_step_ended(&mut self) {
        if !self.has_any_step_ended {
            *self = Self::default();
        }
        self.has_any_step_ended = true;
        self.has_step_ended_in_open = true;
    }

    fn push(&mut self, point: Point) {
        self.has_step_ended_in_open = false;
        self.points.push(Point {
            highest_floor: point.floor,
            generation: 0,
            ..point
        });
        let mut end = self.points.len();
        for generation in 0.. {
            let start = self.points[..end].partition_point(|point| point.generation > generation);
            if end - start <= MAX_POINTS_PER_GENERATION {
                break;
            }
            let second = self.points.remove(start + 1);
            self.points[start] = self.points[start].merged(second);
            end = start + 1;
        }
    }

    pub fn points(&self) -> &[Point] {
        &self.points
    }

    pub fn earlier_peak(&self) -> Option<u64> {
        self.earlier_peak
    }

    /// The most that has been used since a time.
    pub fn peak_since(&self, time: Time) -> Option<u64> {
        let newest_first = self.open.iter().chain(self.points.iter().rev());
        let recent = newest_first.take_while(|point| point.end >= time);
        recent.map(|point| point.peak).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_of_readings_fit_in_few_points_that_leave_no_gap() {
        let mut series = Series::default();
        for second in 0..300_000 {
            series.on_step_ended();
            series.add(second * SECOND, second as u64, None);
        }

        let points = series.points();
        assert!(points.len() < 850, "{}", points.len());
        assert_eq!(points[0].start, 0);
        assert!(points.windows(2).all(|pair| pair[0].end == pair[1].start));
    }
}
