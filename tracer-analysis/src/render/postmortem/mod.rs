//! The result of `postmortem`, as text and JSON.

mod json;
mod text;

pub use self::json::{json, local_time};
pub(super) use self::text::evidence;
pub use self::text::text;
