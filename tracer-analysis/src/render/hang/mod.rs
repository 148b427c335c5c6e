//! The result of `hang`, as text and JSON: the verdict, and the ranks grouped by where they are.

mod controllers;
mod json;
mod rank_sets;
mod stacks;
mod text;

pub use self::json::json;
pub use self::text::text;
