//! The one answer for any job: its state, the ranks, the cause, the line, the cost and what to do next.
//!
//! Nothing is analysed here. Each module reads the result of one analysis, and says what that means for the job.

mod diverging;
mod result;
mod running;
mod stopped;

pub use self::result::{Diagnosis, NextStep, State};
