//! The result of `diagnose`: on one screen, as JSON, and as a page for a ticket.

mod examined;
mod json;
mod page;
mod secrets;
mod text;

pub use self::examined::ExaminedJob;
pub use self::json::json;
pub use self::page::page;
pub use self::text::text;
