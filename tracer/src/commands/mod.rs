//! The commands. Each coordinates the hosts and returns a typed result. None prints, and none knows of flags.

pub mod attach;
mod captures;
pub mod doctor;
pub mod hang;
pub mod job;
pub mod monitor;
pub mod run;
pub mod tensors;
#[cfg(test)]
mod tests;
