//! The vendor's `Overlap Analysis` rows, from which its tools take their totals.

use super::Row;
use crate::model::Spans;

pub const NAMES: [&str; 4] = [
    "Computing",
    "Communication",
    "Communication(Not Overlapped)",
    "Free",
];

/// In the order of [`NAMES`]. With records missing, a gap is not known to be free.
pub fn of(rows: &[Row], is_whole: bool) -> [Spans; 4] {
    let union = |is_wanted: &dyn Fn(bool) -> bool| -> Spans {
        rows.iter()
            .filter(|row| is_wanted(row.slice.is_computing()))
            .map(|row| (row.slice.start, row.slice.end))
            .collect()
    };
    let (computing, communication) = (union(&|computes| computes), union(&|computes| !computes));
    let exposed = communication.without(&computing);
    [computing, communication, exposed, union(&|_| is_whole).gaps()]
}
