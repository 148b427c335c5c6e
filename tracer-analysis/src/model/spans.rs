//! Sets of instants, as intervals that are in order and do not touch.

use super::Time;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spans(Vec<(Time, Time)>);

impl FromIterator<(Time, Time)> for Spans {
    /// Their union.
    fn from_iter<I: IntoIterator<Item = (Time, Time)>>(spans: I) -> Self {
        let mut spans: Vec<_> = spans.into_iter().collect();
        spans.sort_by_key(|(start, _)| *start);
        spans.dedup_by(|later, earlier| {
            let touches = later.0 <= earlier.1;
            earlier.1 = if touches {
                earlier.1.max(later.1)
            } else {
                earlier.1
            };
            touches
        });
        Self(spans)
    }
}

impl Spans {
    pub fn iter(&self) -> impl Iterator<Item = (Time, Time)> {
        self.0.iter().copied()
    }

    pub fn length(&self) -> Time {
        self.iter().map(|(start, end)| end - start).sum()
    }

    /// The parts of it that lie in an interval.
    pub fn within(&self, (start, end): (Time, Time)) -> impl Iterator<Item = (Time, Time)> {
        let first = self.0.partition_point(|span| span.1 <= start);
        self.0[first..]
            .iter()
            .take_while(move |span| span.0 < end)
            .map(move |span| (span.0.max(start), span.1.min(end)))
    }

    pub fn overlap(&self, other: &Self) -> Time {
        other
            .iter()
            .flat_map(|span| self.within(span))
            .map(|(start, end)| end - start)
            .sum()
    }

    pub fn without(&self, holes: &Self) -> Self {
        let mut rest = Vec::new();
        for (mut start, end) in self.iter() {
            for hole in holes.within((start, end)) {
                rest.extend((start < hole.0).then_some((start, hole.0)));
                start = hole.1;
            }
            rest.extend((start < end).then_some((start, end)));
        }
        Self(rest)
    }

    /// Between its first interval and its last.
    pub fn gaps(&self) -> Self {
        Self(
            self.0
                .array_windows()
                .map(|[before, after]| (before.1, after.0))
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
        assert_eq!(
            (spans.length(), spans.overlap(&holes), spans.gaps().0),
            (42, 15, vec![(22, 30)])
        );
    }
}
