//! Sets of instants.

use super::time::{Span, Time};

/// A set of instants, stored as intervals that are in order and do not touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spans(Vec<Span>);

impl FromIterator<Span> for Spans {
    /// The union of intervals, which may overlap and come in any order.
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut spans: Vec<Span> = spans.into_iter().collect();
        spans.sort_by_key(|(start, _)| *start);
        spans.dedup_by(|(later_start, later_end), (_, earlier_end)| {
            let touches = *later_start <= *earlier_end;
            if touches {
                *earlier_end = (*earlier_end).max(*later_end);
            }
            touches
        });
        Self(spans)
    }
}

impl Spans {
    /// The intervals, in order.
    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    /// The total length of the intervals.
    pub fn length(&self) -> Time {
        self.iter().map(|(start, end)| end - start).sum()
    }

    /// The parts of the set that lie in an interval.
    pub fn within(&self, (from, to): Span) -> impl Iterator<Item = Span> {
        let first = self.0.partition_point(|&(_, end)| end <= from);
        self.0[first..]
            .iter()
            .take_while(move |&&(start, _)| start < to)
            .map(move |&(start, end)| (start.max(from), end.min(to)))
    }

    /// The total length of the parts that lie in an interval.
    pub(crate) fn length_within(&self, span: Span) -> Time {
        self.within(span).map(|(start, end)| end - start).sum()
    }

    /// Whether any part of the set lies in an interval.
    pub(crate) fn intersects(&self, span: Span) -> bool {
        self.within(span).next().is_some()
    }

    /// The length of the time that is in both sets.
    pub fn overlap(&self, other: &Self) -> Time {
        other.iter().map(|span| self.length_within(span)).sum()
    }

    /// The time that is in this set and not in `holes`.
    pub fn without(&self, holes: &Self) -> Self {
        let mut rest = Vec::new();
        for (mut start, end) in self.iter() {
            for (hole_start, hole_end) in holes.within((start, end)) {
                if start < hole_start {
                    rest.push((start, hole_start));
                }
                start = hole_end;
            }
            if start < end {
                rest.push((start, end));
            }
        }
        Self(rest)
    }

    /// The gaps between the first interval and the last.
    pub fn gaps(&self) -> Self {
        let neighbours = self.0.array_windows();
        Self(
            neighbours
                .map(|&[(_, end), (next_start, _)]| (end, next_start))
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_are_joined_cut_and_measured() {
        let spans: Spans = [(30, 50), (0, 10), (5, 20), (20, 22)].into_iter().collect();
        let holes: Spans = [(8, 12), (21, 40)].into_iter().collect();
        assert_eq!(spans.0, [(0, 22), (30, 50)]);
        assert_eq!(spans.without(&holes).0, [(0, 8), (12, 21), (40, 50)]);
        assert_eq!(spans.length(), 42);
        assert_eq!(spans.overlap(&holes), 15);
        assert_eq!(spans.gaps().0, [(22, 30)]);
    }
}
