//! The result of `compare`, as text, JSON, HTML and CSV.

mod compared;
mod conclusion;
mod html;
mod json;
mod rows;
mod table;
mod text;

pub use self::compared::{ComparedCaptures, RegressionCheck, Side};
pub use self::html::html;
pub use self::json::json;
pub use self::table::csv;
pub use self::text::text;
