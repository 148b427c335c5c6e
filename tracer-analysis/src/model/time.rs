//! Times and their units.

/// A length of time in nanoseconds, or an instant in nanoseconds since the Unix epoch.
///
/// Instants are on a scale that does not jump during a capture.
pub type Time = i64;

/// An interval of time, as `(start, end)`.
pub type Span = (Time, Time);

/// One microsecond.
pub const MICROSECOND: Time = 1_000;
/// One millisecond.
pub const MILLISECOND: Time = 1_000_000;
/// One second.
pub const SECOND: Time = 1_000_000_000;
