//! The result of `report`, as text, JSON and HTML.

mod analysed;
mod html;
mod json;
mod shape;
mod table;
mod text;

pub use self::analysed::AnalysedCapture;
pub use self::html::html;
pub(super) use self::html::{body as html_body, document as html_document, notices as html_notices};
pub use self::json::json;
pub use self::table::csv;
pub use self::text::text;
