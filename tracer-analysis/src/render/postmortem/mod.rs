//! The result of `postmortem`, as text and JSON.

mod json;
mod text;

pub use self::json::json;
pub use self::text::text;
