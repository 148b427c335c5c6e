//! Builds the data of each step from live events. It does no I/O, and is tested by replaying events.
//!
//! Work belongs to the step that issued it, however late it runs. A step is *sealed*, which makes it final,
//! when all its launches have their device records, or when those can no longer be expected. A record that
//! has not come by then is counted as missing.
//!
//! [`Assembler`] joins four stages:
//!
//! 1. `event_store` takes each event to the part that holds its kind. `call_tracker` has the host's calls,
//!    and feeds `step_finder` and `task_queue`. `launch_table` has MSPTI's launches and the device's work.
//! 2. `window` divides time into *segments* at the ends of steps. A segment is a step, or a stretch of time
//!    with no steps, or a stretch before the window.
//! 3. `readiness` says when the oldest segment has all the records that it will get.
//! 4. `sealer` takes that segment's share out of the store. `end_placer` decides which launches are in it,
//!    and `slice_builder` makes the slices and arrows.
//!
//! Stage 1 runs for every event, a million times a second. The others run at most once for each poll of the
//! sources.

mod assembler;
mod call_tracker;
mod enclosing_calls;
mod end_placer;
mod event_store;
mod held_calls;
mod id_map;
mod issue_order;
mod kernel_names;
mod launch;
mod launch_table;
mod losses;
mod markers;
mod mislabelled;
mod order_pairing;
#[cfg(test)]
mod property_tests;
mod queue_progress;
mod readiness;
mod sealer;
mod sequence_match;
mod slice_builder;
mod step_finder;
mod sync_points;
mod task_queue;
#[cfg(test)]
mod tests;
mod thread_calls;
mod window;
mod window_spec;

pub use self::assembler::{Assembler, SETTLING_TIME, StepPosition};
pub use self::readiness::Watermarks;
pub use self::slice_builder::MissingCounts;
pub use self::step_finder::{FallbackMarker, StepHints};
pub use self::window_spec::{WindowLength, WindowSpec};
