//! Writes times to JSON.

use serde::{Serialize, Serializer};

use crate::model::{MICROSECOND, Time};

/// Serialises a time, or an optional time, as a number of microseconds.
pub(super) fn microseconds<S: Serializer>(
    time: &(impl Copy + Into<Option<Time>>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let time: Option<Time> = (*time).into();
    time.map(|time| time as f64 / MICROSECOND as f64)
        .serialize(serializer)
}
