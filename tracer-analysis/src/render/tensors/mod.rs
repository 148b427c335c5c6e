//! The report on stored statistics of tensors.

mod html;
mod json;
mod sentences;
mod text;

pub use self::html::html;
pub use self::json::{first_anomalies, json};
pub use self::sentences::{first_anomaly, verdict};
pub use self::text::text;
