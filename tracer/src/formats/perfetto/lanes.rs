//! Lays a track's slices out so that Perfetto loses none.
//!
//! Perfetto pairs begins and ends like brackets, so slices that overlap without nesting swap their ends, with no
//! error. Such a slice goes to another lane: a sibling track of the same name, which the UI draws as one row.

use crate::timeline::Time;

#[derive(Default)]
pub struct Lanes(Vec<Lane>);

#[derive(Default)]
struct Lane {
    last_start: Time,
    /// The ends of the slices that contain `last_start`, outermost first.
    open_until: Vec<Time>,
}

impl Lanes {
    /// The lane and the depth for a slice. Slices should come by start, and the longer first; one that comes
    /// after its turn is placed correctly too, in a lane that has not got so far.
    pub fn place(&mut self, start: Time, end: Time) -> (usize, usize) {
        let index = self.0.iter().position(|lane| lane.fits(start, end)).unwrap_or_else(|| {
            self.0.push(Lane::default());
            self.0.len() - 1
        });
        let lane = &mut self.0[index];
        lane.last_start = start;
        while lane.open_until.pop_if(|open_until| *open_until <= start).is_some() {}
        lane.open_until.push(end);
        (index, lane.open_until.len() - 1)
    }
}

impl Lane {
    /// Perfetto's viewer stacks no deeper than this with any use.
    const MAX_DEPTH: usize = 128;

    fn fits(&self, start: Time, end: Time) -> bool {
        let parent = self.open_until.iter().rposition(|open_until| *open_until > start);
        start >= self.last_start
            && parent.is_none_or(|depth| end <= self.open_until[depth] && depth < Self::MAX_DEPTH)
    }
}
