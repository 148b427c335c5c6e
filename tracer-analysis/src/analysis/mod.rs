//! Where the time went. Each rank's units are folded into a summary, so that a live capture, a stored trace and an
//! imported one are served alike. Reports and comparisons are made from summaries. docs/report.md has every rule.

mod advice;
mod breakdown;
mod comparison;
mod copies;
mod finding;
pub mod hang;
mod phases;
mod ranks;
mod report;
mod summary;

pub use self::breakdown::Breakdown;
pub use self::comparison::{Change, Comparison, Section};
pub use self::finding::{Cause, Finding, FindingKind, Verdict, VerdictKind};
pub use self::ranks::{Communicator, Waiting};
pub use self::report::Report;
pub use self::summary::{Arithmetic, Listing, RankSummary, Row, Summary, memory};
use crate::model::Time;

fn microseconds<S: serde::Serializer>(
    time: &(impl Copy + Into<Option<Time>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&(*time).into().map(|time| time as f64 / 1e3), serializer)
}

/// Of an even number, the upper of the two in the middle.
fn median(times: impl IntoIterator<Item = Time>) -> Option<Time> {
    let mut times: Vec<Time> = times.into_iter().collect();
    let middle = times.len() / 2;
    (!times.is_empty()).then(|| *times.select_nth_unstable(middle).1)
}

fn lower_median(times: impl IntoIterator<Item = Time>) -> Option<Time> {
    median(times.into_iter().map(|time| -time)).map(|time| -time)
}

fn share(part: Time, whole: Time) -> f64 {
    part as f64 / whole.max(1) as f64
}
