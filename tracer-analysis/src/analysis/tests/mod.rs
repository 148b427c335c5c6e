//! Tests of whole reports, on steps that are built in memory.

mod builder;
mod reports;
mod thresholds;
