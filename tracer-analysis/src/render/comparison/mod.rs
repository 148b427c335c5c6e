//! The result of `compare`, as text and JSON.

mod compared;
mod conclusion;
mod json;
mod text;

pub use self::compared::{ComparedCaptures, RegressionCheck, Side};
pub use self::json::json;
pub use self::text::text;
