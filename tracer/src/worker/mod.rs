//! The worker: all that one host does on request.
//!
//! Each kind of work is a [`Request`]. On this host it runs in this process. On another host it runs in
//! `npu-trace serve`, which [`server`] implements and which speaks the [`protocol`].

pub mod capture;
pub mod discover;
pub mod doctor;
pub mod hang;
pub mod logs;
pub mod monitor;
pub mod protocol;
mod rank_captures;
mod request;
pub mod server;
pub mod tensors;

pub use self::request::{ForRank, NoCommand, Replies, Request};
