//! The summary that `attach`, `run` and `convert` show when they have written a trace.

mod json;
mod steps;
mod text;
mod viewer;

pub use self::json::json;
pub use self::text::text;
pub use self::viewer::MAX_BROWSER_SLICES;
